"""Finding what still refers to erased names, a short read at a time."""

import re
from collections.abc import Callable, Collection
from functools import partial
from itertools import groupby, takewhile

from tlstore.maintenance.walk import each_session
from tlstore.model.redaction import redact_text
from tlstore.model.redaction.exact import escaped_forms
from tlstore.storage.engine.connection import Tx
from tlstore.storage.tables import registry, sessions
from tlstore.storage.tables.messages import BATCH_BYTES, BATCH_ROWS
from tlstore.storage.tables.registry import RowKey, Table, Values, size_of
from tlstore.transaction.access import Access

# A name is not referred to by a longer one, as `ann` is not by `anna`, `ann-marie` or `ann.b@example.com`.
_GOES_ON = rb"(?![-.@]?\w)"
# A letter before it may also be the end of a JSON escape, or the length of a msgpack string.
_BEGAN_EARLIER = re.compile(rb"\w[-.@]?\Z")
_NOT_A_WORD = re.compile(rb"(?s)(?:\\[bfnrt]|\\u\w{4}|\xd9.|\xda..)\Z")
_LOOK_BEHIND = 6


def _any_of(words: list[bytes]) -> bytes:
    """A pattern for sorted words, nested by their prefixes so that thousands cost little more than one."""
    shared = bytes(low for low, _ in takewhile(lambda pair: pair[0] == pair[1], zip(words[0], words[-1], strict=False)))
    if len(words) == 1:
        return re.escape(shared)
    groups = groupby((word[len(shared) :] for word in words), lambda rest: rest[:1])
    return b"%b(?:%b)" % (re.escape(shared), b"|".join(_any_of(list(group)) for _, group in groups))


def _mentions(pattern: re.Pattern[bytes], value: object) -> bool:
    raw = value.encode(errors="surrogatepass") if isinstance(value, str) else value
    if not isinstance(raw, bytes):
        return False
    leads = (raw[max(0, found.start() - _LOOK_BEHIND) : found.start()] for found in pattern.finditer(raw))
    return any(not _BEGAN_EARLIER.search(lead) or _NOT_A_WORD.search(lead) for lead in leads)


def _rows_where(access: Access, table: Table, sid: int, test: Callable[[Values], bool]) -> list[Values]:
    """The rows that pass a test. Of a session's, one is enough."""
    found: list[Values] = []

    def batch(after: RowKey | None, tx: Tx) -> RowKey | None:
        size = 0
        for count, (key, values) in enumerate(table.scan(tx, sid, after), 1):
            if test(values):
                found.append(values)
                if sid:
                    break
            if (size := size + size_of(values)) >= BATCH_BYTES or count >= BATCH_ROWS:
                return key
        return None

    after = access.read(partial(batch, None))
    while after is not None:
        after = access.read(partial(batch, after))
    return found


def referring_to(access: Access, owner: str | None, ids: Collection[str], *, pending: bool) -> list[str]:
    """The sessions and the store's own rows that hold the owner's name or one of the ids.

    With `pending`, nothing has been erased yet, and what would be is left out.
    """

    def is_owned(name: str) -> bool:
        return owner is not None and f"{name}/".startswith(f"{owner}/")

    def is_erased(name: str) -> bool:
        return is_owned(name) or name in ids

    def refers(table: Table, values: Values) -> bool:
        # A row's own name, such as `bob/alice`, is no reference to `alice`, unless it is one that should have gone.
        own = (
            "namespace" if "namespace" in values else "id" if table is sessions.TABLE or table.owner == "store" else ""
        )
        if own and (is_owned if own == "namespace" else is_erased)(values[own]):
            return not pending
        named = [name for name in table.contents if name not in (own, "parent_id", "root_id")]
        return any(_mentions(pattern, values[name]) for name in named)

    names = [id for id in ids if not is_owned(id)] + ([owner] if owner else [])
    if not names:
        return []
    forms = {form.encode(errors="surrogatepass") for name in names for form in escaped_forms(name)}
    pattern = re.compile(_any_of(sorted(forms)) + _GOES_ON)
    places = [
        f"session {header.id!r}"
        for header in each_session(access, None)
        if not (pending and header.id in ids)
        and any(_rows_where(access, table, header.sid, partial(refers, table)) for table in registry.with_rows())
    ]
    for table in registry.with_rows(of_store=True):
        places += map(table.describe, _rows_where(access, table, 0, partial(refers, table)))
    return [redact_text(place) for place in places]
