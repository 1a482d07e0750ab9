"""A snapshot's contents, frozen, and their three-way merges in memory."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from tlstore._fastmerge import ABSENT, Log, copy_tree, diff, merge, same, swap
from tlstore.errors import Conflict, InvalidInput
from tlstore.model.codec import digest, freeze
from tlstore.model.control import METADATA, Fields
from tlstore.model.header import Header
from tlstore.model.limits import check_dict
from tlstore.model.message import Body, Message
from tlstore.model.transcript import Transcript

SCALARS = ("title", "pinned", "model", "status")

# The only key of a base message whose body a restored snapshot knows by its digest alone.
DIGEST_ONLY = "tlstore:digest"


class LostEdit(NamedTuple):
    """Two writers changed one thing differently. `...` stands for a removal.

    `path` is `("title",)`, `("metadata", key, ...)` or `("messages", message_id)`, for example.
    """

    path: tuple[str, ...]
    kept: Any
    lost: Any


class Content(NamedTuple):
    """The merged fields of a snapshot at one moment."""

    scalars: tuple[Any, ...]
    metadata: dict[str, Any]
    log: Log

    def messages(self) -> list[Message]:
        return self.log.to_list()


class State(NamedTuple):
    """A session as stored at one revision: the base of a snapshot."""

    header: Header
    fields: Fields
    transcript: Transcript

    def content(self) -> Content:
        return Content(scalars_of(self.header), self.fields.get(METADATA, {}), self.transcript.log)


class Pending(NamedTuple):
    """A save whose transaction has not committed yet: what it saw, and how to get what it made."""

    seen: Content
    result: Callable[[], State]


# What `diff` returns: the edited, removed, inserted and appended messages.
Changes = tuple[list[tuple[Message, Message]], list[Message], list[tuple[Message, list[Message]]], list[Message]]


def changes(old: Log, new: Log) -> Changes:
    """`diff` of the parts in which two logs differ.

    A new message may repeat an id from the other parts. If it has never been stored, only the store finds that out.
    """
    before, after = list[Message](), list[Message]()
    for _, was, now in old.differences(new):
        before += was
        after += now
    with suppress(InvalidInput):  # The whole diff names the right index.
        found = _, _, inserted, appended = diff(before, len(before), after)
        if not before or not any(one.position for _, run in (*inserted, (None, appended)) for one in run):
            return found
    return diff(old.to_list(), len(old), new.to_list())


def rewound(header: Header) -> Conflict:
    """The error for adding messages to a history that has been cut since."""
    return Conflict(f"session {header.id!r} was rewound after this snapshot was loaded; load it again")


def scalars_of(header: Header) -> tuple[Any, ...]:
    return header.title, bool(header.pinned), header.model, header.status


def merge_scalars(
    base: tuple[Any, ...], ours: tuple[Any, ...], stored: tuple[Any, ...], lost: list[LostEdit], *, keep_title: bool
) -> tuple[Any, ...]:
    """A change on one side survives. If both changed, the caller wins the model and the store the rest.

    With `keep_title` the stored title wins even if the base had it.
    """
    merged = []
    for name, old, mine, other in zip(SCALARS, base, ours, stored, strict=True):
        if mine not in (old, other) and (other != old or (keep_title and name == "title")):
            kept, loser = (mine, other) if name == "model" else (other, mine)
            lost.append(LostEdit((name,), kept, loser))
            merged.append(kept)
        else:
            merged.append(other if mine == old else mine)
    return tuple(merged)


def digest_of(message: Message) -> str:
    """The fingerprint of a base message's body."""
    known: str | None = message._body.get(DIGEST_ONLY) if len(message._body) == 1 else None
    return known or digest(message._body).hex()


def has_body(old: Message, body: Body) -> bool:
    """Whether a base message has this body."""
    return same(old._body, body) or (DIGEST_ONLY in old._body and digest_of(old) == digest(body).hex())


def replay_messages(old: list[Message], new: list[Message], current: list[Any], ours_win: bool) -> list[Any]:
    """Redo on `new` the edits, removals and insertions that turned `old` into `current`."""
    before = {message.id: message for message in old}
    after = {message.id: message for message in new}
    kept: dict[str, Message] = {}
    runs: dict[str, list[Any]] = {}
    run: list[Any] = []
    for item in current:
        if isinstance(item, Message) and item.id in after:
            kept[item.id] = item
            if run:
                runs[item.id], run = run, []
        elif not (isinstance(item, Message) and item.id in before):
            run.append(item)
    merged: list[Any] = []
    for message in new:
        merged += runs.get(message.id, ())
        original, mine = before.get(message.id), kept.get(message.id)
        untouched = original is None or (mine is not None and same(mine._body, original._body))
        if untouched or (original is not None and not ours_win and not has_body(original, message._body)):
            merged.append(message)
        elif mine is not None:
            merged.append(message._with(content=mine))
    return merged + run


def lost_message(id: str, stored: Message | None, mine: Message | None) -> LostEdit:
    """The stored side has won a message. None stands for a removal."""
    return LostEdit(("messages", id), *(ABSENT if side is None else side.to_dict() for side in (stored, mine)))


def message_conflicts(old: list[Message], new: list[Message], current: list[Message]) -> list[LostEdit]:
    """The messages that `new` and `current` have each changed from `old`, differently."""
    before, after, held = ({message.id: message for message in side} for side in (old, new, current))
    lost = []
    for id in before | held:
        original, stored, mine = before.get(id), after.get(id), held.get(id)
        if not (_agree(original, stored) or _agree(original, mine) or _agree(stored, mine)):
            lost.append(lost_message(id, stored, mine))
    return lost


def _agree(a: Message | None, b: Message | None) -> bool:
    return a is b or (a is not None and b is not None and has_body(a, b._body))


def checked_metadata(metadata: object) -> dict[str, Any]:
    """A private copy of a caller's metadata."""
    frozen: dict[str, Any] = freeze(check_dict(metadata, "metadata"), "metadata")
    return frozen


def _in_stored_form(live: Any, frozen: Any) -> Any:
    """Replace the tuples and SDK objects in a value, or they would look edited for ever.

    Its dicts and lists stay the same objects, since the caller may go on changing them.
    """
    if type(live) is dict and type(frozen) is dict:
        live.update({key: _in_stored_form(live[key], item) for key, item in frozen.items() if key in live})
    elif type(live) is list and type(frozen) is list:
        for index in range(min(len(live), len(frozen))):
            live[index] = _in_stored_form(live[index], frozen[index])
    elif type(live) not in (str, int, float, bool, type(None)):
        return copy_tree(frozen)
    return live


def captured_metadata(base: dict[str, Any], live: dict[str, Any]) -> dict[str, Any]:
    """A private copy of live metadata. It shares each unchanged value with the base, and is the base if all are."""
    now = live.copy()
    changed = {key: value for key, value in now.items() if key not in base or not same(base[key], value)}
    if not changed and len(now) == len(base):
        return base
    frozen = checked_metadata(changed)
    for key, value in frozen.items():
        if live.get(key) is changed[key] and not same(value, changed[key]):
            live[key] = _in_stored_form(changed[key], value)
    return {key: base[key] for key in now if key in base} | frozen


def lost_metadata(conflicts: list[tuple[tuple[str, ...], Any, Any]]) -> list[LostEdit]:
    """The conflicts of a metadata merge, as private copies."""
    return [LostEdit(("metadata", *path), copy_tree(kept), copy_tree(loser)) for path, kept, loser in conflicts]


def replay(old: Content, new: Content, current: Content) -> Content:
    """Redo on `new` what one snapshot changed between `old` and `current`."""
    scalars = tuple(
        after if mine == before else mine
        for before, after, mine in zip(old.scalars, new.scalars, current.scalars, strict=True)
    )
    messages = replay_messages(old.messages(), new.messages(), current.messages(), ours_win=True)
    return Content(scalars, merge(old.metadata, current.metadata, new.metadata)[0], Log(messages))


def carry_messages(live: list[Any], seen: Content, stored: Transcript) -> None:
    """Bring a live list up to a committed transcript, in place, keeping what was edited since `seen`."""
    for start, old, new in reversed(seen.log.differences(stored.log)):
        if start and not old:
            # The message before an append must still be in place.
            start, old, new = start - 1, [seen.log[-1]], [seen.log[-1], *new]
        is_done = len(new) > len(old) and swap(live, start, new, new)  # by a call that was interrupted
        if not (is_done or swap(live, start, old, new)):
            break
    else:
        return
    before, after = seen.messages(), stored.messages()
    while not swap(live, 0, now := live[:], replay_messages(before, after, now, ours_win=True)):
        pass
