"""Usage records."""

import contextlib
import math
from collections.abc import Iterator, Mapping
from datetime import datetime
from functools import partial
from typing import Any, Literal

from tlstore.errors import InvalidInput
from tlstore.model import codec
from tlstore.model.limits import KEY_CHARACTERS, METADATA_BYTES, check_id, check_moment, check_text, shown
from tlstore.model.message import SDKObject
from tlstore.storage.engine.connection import Tx, decoded
from tlstore.storage.tables import sessions, usage
from tlstore.transaction.access import Handle
from tlstore.transaction.session import SessionTx

_PAGE = 500
# The field of a stored record that each value of `by` groups on.
_GROUPS = {"session": "session_id", "model": "model", "day": "day"}


def _parse_record(record: object) -> dict[str, Any]:
    if isinstance(record, str):
        line = check_text(record, "a usage record", METADATA_BYTES).removeprefix("\ufeff")
        try:
            record = codec.decode(line)
        except (ValueError, RecursionError) as error:
            raise InvalidInput(f"the usage record is not one line of JSON: {error}") from None
    parsed = codec.freeze(dict(record) if isinstance(record, Mapping) else record, "record")
    if not isinstance(parsed, dict):
        raise InvalidInput(f"a usage record is a JSON object, not {type(parsed).__name__}")
    return parsed


def _sum(a: float, b: float) -> float:
    """A sum that no float can hold is an integer."""
    with contextlib.suppress(OverflowError):
        if math.isfinite(total := a + b):
            return total
    return round(a) + round(b)


def _add_numbers(totals: dict[str, Any], record: dict[str, Any], prefix: str = "") -> None:
    for key, value in record.items():
        if type(value) is dict:
            _add_numbers(totals, value, f"{prefix}{key}.")
        elif type(value) is int or (type(value) is float and math.isfinite(value)):
            totals[prefix + key] = _sum(totals.get(prefix + key, 0), value)


class Usage(Handle):
    """Each session's append-only log of token usage and cost."""

    def append(self, id: str, record: Mapping[str, Any] | SDKObject | str, *, key: str | None = None) -> bool:
        """Add a dict or a line of JSON. Returns False, and adds nothing, if the session already has the `key`.

        The record counts toward its own `"model"`, or else the session's.
        """
        parsed = self._access.filtered(_parse_record(record))
        raw, model = codec.encode(parsed, "record"), parsed.get("model")
        if key is not None:
            check_id(key, "usage key")

        def body(session: SessionTx) -> bool:
            tx, header = session.tx, session.header
            added = usage.add(tx, header, key, model if isinstance(model, str) else header.model, raw, tx.now)
            if added:
                session.touch()
            return added

        return self._access.write_session(id, body)

    def _scan(self, scope: usage.Scope) -> Iterator[tuple[usage.Record, dict[str, Any]]]:
        def page(after: usage.Record | None, tx: Tx) -> list[usage.Record]:
            if scope.id is not None:
                sessions.get(tx, scope.id)
            return usage.page(tx, scope, after, _PAGE)

        after = None
        while True:
            rows = self._access.read(partial(page, after))
            for row in rows:
                yield row, decoded(row.raw, f"a usage record of session {row.session_id!r}")
            if len(rows) < _PAGE:
                return
            after = rows[-1]

    def records(self, id: str) -> list[dict[str, Any]]:
        """A session's records, oldest first."""
        return [record for _, record in self._scan(usage.Scope(check_id(id)))]

    def totals(
        self,
        id: str | None = None,
        *,
        by: Literal["session", "model", "day"] | None = None,
        prefix: str | None = None,
        since: float | datetime | None = None,
        until: float | datetime | None = None,
    ) -> dict[Any, Any]:
        """The sum of each numeric field, for one session or the whole store. Nested fields get dotted names.

        It counts the sessions whose ids have `prefix`, and the records from `since` up to but not including `until`.
        With `by`, a dict of such sums for each session id, model or UTC day, as in "2027-01-31". NaN and infinities
        are left out.
        """
        if by not in (None, *_GROUPS):
            raise InvalidInput(f"by must be 'session', 'model', 'day' or None, not {shown(by)}")
        scope = usage.Scope(
            None if id is None else check_id(id),
            "" if prefix is None else check_text(prefix, "prefix", KEY_CHARACTERS),
            check_moment(since, "since"),
            check_moment(until, "until"),
        )
        totals: dict[Any, Any] = {}
        for row, record in self._scan(scope):
            _add_numbers(totals if by is None else totals.setdefault(getattr(row, _GROUPS[by]), {}), record)
        return dict(sorted(totals.items(), key=lambda item: item[0] or "")) if by == "day" else totals
