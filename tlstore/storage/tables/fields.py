"""The `fields` table: a session's keyed JSON values, a row each so that one changes without the rest."""

from collections.abc import Iterator
from typing import Annotated, Any, NamedTuple

from tlstore.errors import InvalidInput
from tlstore.model import control
from tlstore.model.codec import encode
from tlstore.model.control import GUARDED, METADATA, QUESTIONS, SNAPSHOT_SPACES, Fields
from tlstore.model.header import Header
from tlstore.storage import metadata_terms
from tlstore.storage.engine.connection import DamageError, Tx, decoded
from tlstore.storage.tables import metadata_index, sessions
from tlstore.storage.tables.registry import Contents, Fork, RowKey, Table, Values, copy_rows, register
from tlstore.storage.tables.shapes import Content, Id, Json, Row, Structure, conform, object_of

_LOAD = (
    "SELECT rowid, space, key, iif(revision > ?, value, NULL) FROM fields WHERE sid = ? "
    f"AND space IN {SNAPSHOT_SPACES!r}"
)


class Space(NamedTuple):
    """What the values of a space are, what its keys are, and whether a fork gets it."""

    type: Any = Any
    content: Content | Structure = Content.JSON
    keys: Content = Content.NAME
    forked: bool = False

    @property
    def shape(self) -> Any:
        """The type of its JSON, in which a NamedTuple is an object."""
        return object_of(self.type) if hasattr(self.type, "_fields") else self.type


# By space, or for a guarded value by space and key. Any other holds users' JSON.
SPACES: dict[str | tuple[str, str], Space] = {
    control.METADATA: Space(keys=Content.KEY, forked=True),
    control.ARCHIVES: Space(control.ArchiveEvent, Structure(), forked=True),
    control.CONSUMED: Space(str, Structure(), forked=True),
    control.QUESTIONS: Space(control.Question, Structure({"payload", "answer"})),
    control.CLOSED_QUESTIONS: Space(tuple[str, int], Structure()),
    control.REUSED_QUESTIONS: Space(int, Content.OWN_JSON),
    control.WAIT_CURSOR: Space(int, Content.OWN_JSON),
    control.IMPORTED: Space(tuple[float, int, str], Content.OWN_JSON),
    control.POSTURE_SOURCE: Space(int, Content.OWN_JSON),
    (GUARDED, "child_wait"): Space(control.ChildWait, Structure()),
    (GUARDED, "permission"): Space(control.Posture, Structure({"executor_mapping"})),
    (GUARDED, "loop"): Space(control.Loop, Structure({"goal"})),
    (GUARDED, "outcome"): Space(control.ChildStatus, Content.OWN_JSON),
    (GUARDED, "tasks"): Space(list),
    (GUARDED, "task_version"): Space(int, Content.OWN_JSON),
}


class FieldRow(Row, tag="field"):
    space: Id
    key: Annotated[str, Content.NAME]
    value: Json


def _space_of(values: Values) -> Space:
    return SPACES.get(values["space"]) or SPACES.get((values["space"], values["key"]), Space())


class _Fields(Table):
    def contents_of(self, values: Values) -> Contents:
        space = _space_of(values)
        return {"key": space.keys, "value": space.content}

    def validate(self, values: Values) -> Values:
        row = super().validate(values)
        conform(row["value"], _space_of(row).shape, "the value")
        return row

    def insert(self, tx: Tx, header: Header, values: Values) -> None:
        super().insert(tx, header, values)
        if values["space"] == METADATA:
            metadata_index.put(tx, header.sid, values["key"], values["value"])

    def rewrite(self, tx: Tx, header: Header | None, key: RowKey, changes: Values) -> None:
        sql = f"SELECT sid, key, {metadata_terms.SQL_VALUE} FROM fields WHERE rowid = ? AND space = '{METADATA}'"
        for sid, name, _ in tx.rows(sql, *key):
            metadata_index.remove(tx, sid, name)
        super().rewrite(tx, header, key, changes)
        for sid, name, raw in tx.rows(sql, *key):
            metadata_index.put(tx, sid, name, raw)

    def problems(self, tx: Tx, header: Header, values: Values) -> Iterator[tuple[str, str]]:
        if values["space"] != METADATA:
            return
        key, raw = values["key"], values["value"]
        if metadata_index.stored(tx, header.sid, key) != metadata_terms.of_stored(key, raw):
            yield "listing", f"the index of {self.describe(values)} does not match its value"


def _fork(table: Table, fork: Fork) -> None:
    forked = ", ".join(repr(name) for name, space in SPACES.items() if space.forked)
    copy_rows(table, fork, f"space IN ({forked})")


register(
    _Fields(
        "fields",
        owner="sid",
        fork=_fork,
        row=FieldRow,
        key="rowid",
        stamp="revision",
        label="{space}[{key!r:.60}]",
        problem="field",
        rank=4,
    )
)


def _decode(header: Header, space: str, key: str, raw: bytes) -> Any:
    """The store relies on the shape of its own values, often after the transaction has ended."""
    what = f"{space}[{key!r}] of session {header.id!r}"
    value, shape = decoded(raw, what), _space_of({"space": space, "key": key}).shape
    if shape is not Any:
        try:
            conform(value, shape, "it")
        except InvalidInput as error:
            raise DamageError(f"{what} is damaged: {error}; run `tlstore check`") from None
    return value


def load(tx: Tx, header: Header, known: Fields, known_revision: int) -> Fields:
    """The fields that a snapshot holds. Values unchanged since `known_revision` are taken from `known`."""
    if known_revision == header.control:
        return known
    fields: Fields = {}
    for _, space, key, raw in sorted(tx.rows(_LOAD, known_revision, header.sid)):
        if raw is not None:
            value = _decode(header, space, key, raw)
        elif key in known.get(space, ()):
            value = known[space][key]
        else:
            value = get(tx, header, space, key)
        fields.setdefault(space, {})[key] = value
    return fields


def get(tx: Tx, header: Header, space: str, key: str, default: Any = None) -> Any:
    raw = tx.value("SELECT value FROM fields WHERE sid = ? AND space = ? AND key = ?", header.sid, space, key)
    return default if raw is None else _decode(header, space, key, raw)


def items(tx: Tx, header: Header, space: str) -> dict[str, Any]:
    rows = tx.rows("SELECT rowid, key, value FROM fields WHERE sid = ? AND space = ?", header.sid, space)
    return {key: _decode(header, space, key, raw) for _, key, raw in sorted(rows)}


def metadata_among(tx: Tx, sids: list[int]) -> list[tuple[int, str, bytes]]:
    """The (sid, key, JSON) of some sessions' metadata, in the order in which it was stored."""
    sql = f"SELECT rowid, sid, key, value FROM fields WHERE space = '{METADATA}' AND sid IN"
    return [row[1:] for row in sorted(tx.rows_among(sql, among=sids))]


def holds(tx: Tx, header: Header) -> Fields:
    """The session's questions and child wait, without the rest of its fields."""
    if not header.holds:
        return {}
    wait = get(tx, header, GUARDED, "child_wait")
    return {QUESTIONS: items(tx, header, QUESTIONS), GUARDED: {"child_wait": wait}}


def put(tx: Tx, header: Header, space: str, key: str, value: object) -> None:
    """Store a value. Call `sessions.touch_control` first: readers find the change by that revision."""
    put_encoded(tx, header, space, key, encode(value, key))


def put_encoded(tx: Tx, header: Header, space: str, key: str, raw: bytes) -> None:
    tx.run(
        "INSERT INTO fields VALUES (?, ?, ?, ?, ?) "
        "ON CONFLICT DO UPDATE SET revision = excluded.revision, value = excluded.value",
        header.sid,
        space,
        key,
        header.control,
        raw,
    )
    if space == METADATA:
        metadata_index.put(tx, header.sid, key, raw)


def remove(tx: Tx, header: Header, space: str, key: str) -> None:
    tx.run("DELETE FROM fields WHERE sid = ? AND space = ? AND key = ?", header.sid, space, key)
    if space == METADATA:
        metadata_index.remove(tx, header.sid, key)


def all_questions(tx: Tx) -> list[tuple[Header, Any]]:
    """Every session's stored questions, oldest first."""
    rows = tx.rows(
        "SELECT id, key, value FROM sessions INDEXED BY sessions_holding CROSS JOIN fields USING (sid) "
        f"WHERE holds > 0 AND space = '{QUESTIONS}' ORDER BY fields.rowid"
    )
    return [(header := sessions.get(tx, id), _decode(header, QUESTIONS, key, raw)) for id, key, raw in rows]


def size(tx: Tx, header: Header, space: str) -> int:
    sql = "SELECT total(octet_length(key) + length(value)) FROM fields WHERE sid = ? AND space = ?"
    return int(tx.value(sql, header.sid, space))
