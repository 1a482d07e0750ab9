"""What a store should hold, in plain lists and dicts. A message is known by the unique number in its body."""

from copy import deepcopy
from dataclasses import dataclass, field

from tests.transcript import reference
from tlstore import Conflict, Message, SessionDeleted


@dataclass
class View:
    """The merged fields of a session. `messages` maps numbers to bodies, in order."""

    messages: dict = field(default_factory=dict)
    metadata: dict = field(default_factory=dict)
    scalars: dict = field(default_factory=lambda: {"title": None, "pinned": False, "model": None, "status": "idle"})

    @classmethod
    def of(cls, session):
        bodies = [item.to_dict() if isinstance(item, Message) else dict(item) for item in session.messages]
        assert len({body["n"] for body in bodies}) == len(bodies)
        scalars = {name: getattr(session, name) for name in cls().scalars}
        return cls({body["n"]: body for body in bodies}, deepcopy(session.metadata), scalars)

    def __eq__(self, other):
        return (
            list(self.messages.values()) == list(other.messages.values())
            and reference.same(self.metadata, other.metadata)
            and self.scalars == other.scalars
        )

    def insert(self, index, body):
        items = list(self.messages.items())
        items.insert(index, (body["n"], body))
        self.messages = dict(items)


@dataclass
class Base:
    """What a snapshot knows of the store."""

    lifetime: int
    view: View
    archived: dict
    rewinds: int
    forgotten: set


@dataclass
class Stored:
    """One lifetime of a session."""

    lifetime: int
    view: View = field(default_factory=View)
    ever: set = field(default_factory=set)
    archived: dict = field(default_factory=dict)  # each archived message's event, known by its summary's number
    events: dict = field(default_factory=dict)  # the last message that each event covers
    turns: dict = field(default_factory=dict)  # the bodies that each turn was committed with
    rewound_turns: set = field(default_factory=set)
    rewinds: int = 0
    title_by_person: bool = False
    saved_by_run: bool = False

    def active(self):
        return [body for n, body in self.view.messages.items() if n not in self.archived]

    def base(self, forgotten=frozenset()):
        view = deepcopy(self.view)
        view.messages = {n: body for n, body in view.messages.items() if n not in forgotten}
        archived = {n: event for n, event in self.archived.items() if n in view.messages}
        return Base(self.lifetime, view, archived, self.rewinds, set(forgotten))

    def add(self, body, before=None):
        numbers = list(self.view.messages)
        self.view.insert(len(numbers) if before is None else numbers.index(before), body)
        self.ever.add(body["n"])

    def remove(self, n):
        del self.view.messages[n]
        self.archived.pop(n, None)

    def refusal(self, base, ours):
        """The error that saving would raise, if any."""
        if base.lifetime != self.lifetime:
            return SessionDeleted
        return Conflict if base.rewinds < self.rewinds and ours.messages.keys() - base.view.messages.keys() else None

    def has_changed_a_message_of(self, base):
        return any(
            self.view.messages.get(n) != body or self.archived.get(n) != base.archived.get(n)
            for n, body in base.view.messages.items()
        )

    def save(self, base, ours, keep):
        """Merge, and return the snapshot's new base."""
        old, stored = base.view, self.view
        trimmed = old.messages.keys() - ours.messages.keys()
        for n, body in old.messages.items():
            if stored.messages.get(n) == body:
                if n in ours.messages:
                    stored.messages[n] = ours.messages[n]
                elif not keep:
                    self.remove(n)
        numbers = list(ours.messages)
        for index, n in enumerate(numbers):
            if n not in self.ever:
                self.add(ours.messages[n], next((m for m in numbers[index:] if m in self.view.messages), None))
        stored.metadata = deepcopy(reference.merge(old.metadata, ours.metadata, stored.metadata)[0])
        for name, value in ours.scalars.items():
            if value != old.scalars[name] and (name == "model" or stored.scalars[name] == old.scalars[name]):
                if name == "title":
                    if self.saved_by_run and self.title_by_person:
                        continue
                    self.title_by_person = value is not None and not self.saved_by_run
                stored.scalars[name] = value
        return self.base(base.forgotten | (trimmed if keep else set()))

    def cut(self, before):
        """Drop a message and all later ones, and return their numbers."""
        numbers = list(self.view.messages)
        gone = set(numbers[numbers.index(before) :])
        undone = {event for event, last in self.events.items() if (event if event in numbers else last) in gone}
        for n in gone:
            self.remove(n)
        self.archived = {n: event for n, event in self.archived.items() if event not in undone}
        return gone

    def turns_touching(self, numbers):
        return {id for id, bodies in self.turns.items() if any(body["n"] in numbers for body in bodies)}


def replay(seen, saved, now):
    """A saved view, with the edits, removals and appends that turned `seen` into `now`."""
    view = deepcopy(saved)
    for n in seen.messages.keys() - now.messages.keys():
        view.messages.pop(n, None)
    for n, body in now.messages.items():
        if n not in seen.messages or (body != seen.messages[n] and n in view.messages):
            view.messages[n] = body
    view.metadata = reference.merge(seen.metadata, now.metadata, view.metadata)[0]
    view.scalars |= {name: value for name, value in now.scalars.items() if value != seen.scalars[name]}
    return view
