"""The invariants that SQL can state. Each is one statement, so each sees one consistent store."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from tlstore.model.header import STATUSES
from tlstore.storage import schema
from tlstore.storage.engine.connection import DAMAGE, Tx, scratch
from tlstore.storage.tables.keys import MAX_POSITION

# Damage tends to come in runs, and the first of them tell enough.
MOST = 100


class Rule(NamedTuple):
    """`query` finds breaches as (sid, values for `detail`...)."""

    kind: str
    detail: str
    query: str


_SPAN = f"at BETWEEN s.sid << 32 AND (s.sid << 32) + {MAX_POSITION}"
_POSITION = f"(at & {MAX_POSITION})"
_HEADERS = "SELECT sid FROM sessions s WHERE"
_PLACED = "FROM history JOIN sessions s ON s.sid = at >> 32 WHERE"
_COUNTERS = (
    *("born", "revision", "head", "control", "rewound", "context_epoch", "last_position", "message_count"),
    *("archived_count", "title_version", "metadata_version", "holds", "delivered", "epoch", "attempt"),
)
_SIZES = f"(SELECT count(*) FROM messages WHERE {_SPAN}) AS a, (SELECT count(*) FROM archive WHERE {_SPAN}) AS b"


def _orphans(table: str, sid: str) -> Rule:
    query = f"SELECT NULL, count(*) n FROM {table} WHERE {sid} NOT IN (SELECT sid FROM sessions) HAVING n"
    return Rule("orphan", f"{{}} rows of {table} belong to no session", query)


def _misfiled(table: str) -> Rule:
    query = f"SELECT at >> 32, {_POSITION} FROM {table} WHERE sid IS NOT at >> 32"
    return Rule("orphan", f"row {{}} of {table} names another session", query)


RULES = (
    *(_orphans(table, "at >> 32") for table in schema.TABLES_BY_AT),
    *(_orphans(table, "sid") for table in schema.TABLES_BY_SID if table != "sessions"),
    *(_misfiled(table) for table in ("edits", "inbox", "usage")),
    Rule(
        "header",
        "a counter, a time or the status has an impossible value",
        f"{_HEADERS} coalesce(status, '') NOT IN {STATUSES!r} OR coalesce(pinned, 2) NOT IN (0, 1) "
        "OR typeof(created_at) != 'real' OR typeof(updated_at) != 'real' OR "
        + " OR ".join(f"typeof({name}) != 'integer' OR {name} < 0" for name in _COUNTERS),
    ),
    Rule(
        "counter",
        "it counts {} messages and {} archived, but holds {} and {}",
        f"SELECT sid, message_count, archived_count, a + b, b FROM (SELECT *, {_SIZES} FROM sessions s) "
        "WHERE message_count IS NOT a + b OR archived_count IS NOT b",
    ),
    Rule(
        "revision",
        "its revisions are out of order",
        f"{_HEADERS} NOT (born <= min(head, control) AND max(head, control) <= revision AND rewound <= head)",
    ),
    Rule(
        "revision",
        "revision {} is used twice",
        "SELECT sid, revision FROM sessions s WHERE revision IN (SELECT revision FROM deletions) "
        "OR EXISTS (SELECT 1 FROM sessions o WHERE o.revision = s.revision AND o.sid != s.sid)",
    ),
    Rule(
        "revision", "revision {} began two sessions", "SELECT sid, born FROM sessions GROUP BY born HAVING count(*) > 1"
    ),
    Rule("revision", "message {!r} is newer than the head", f"SELECT sid, history.id {_PLACED} history.born > head"),
    Rule(
        "revision",
        "field {!r} is newer than the control plane",
        "SELECT sid, key FROM fields f JOIN sessions USING (sid) WHERE f.revision > control",
    ),
    Rule(
        "position",
        "message {!r} is outside the transcript's positions",
        f"SELECT sid, history.id {_PLACED} {_POSITION} NOT BETWEEN 1 AND last_position",
    ),
    Rule(
        "position",
        "message {!r} shares its position with an active one",
        "SELECT at >> 32, archive.id FROM archive JOIN messages USING (at)",
    ),
    Rule(
        "message_id",
        "the id {!r} does not lead to its message",
        "SELECT sid, id FROM message_ids i WHERE iif(position IS NULL, removed IS NULL, removed NOT NULL OR NOT "
        "(EXISTS (SELECT 1 FROM messages WHERE at = (sid << 32) + position AND id = i.id) "
        "OR EXISTS (SELECT 1 FROM archive WHERE at = (sid << 32) + position AND id = i.id)))",
    ),
    Rule(
        "message_id",
        "the removal of {!r} is newer than the head",
        "SELECT sid, i.id FROM message_ids i JOIN sessions USING (sid) WHERE removed > head",
    ),
    Rule(
        "edit",
        "the edit at position {} is outside the transcript's history",
        f"SELECT sid, {_POSITION} FROM edits e JOIN sessions USING (sid) "
        f"WHERE e.revision NOT BETWEEN born AND head OR {_POSITION} > last_position",
    ),
    Rule(
        "blob",
        "message {!r} has no body, or two",
        "SELECT at >> 32, id FROM history m WHERE iif(blob IS NULL, typeof(body) = 'null', typeof(body) != 'null' "
        "OR NOT EXISTS (SELECT 1 FROM blob_refs r JOIN blobs ON blobs.id = r.blob WHERE hash = m.blob))",
    ),
    Rule(
        "blob",
        "large body {} counts {} uses, but has {}",
        "SELECT NULL, hash, sum(refs), sum(uses) FROM (SELECT hash, refs, 0 AS uses FROM blob_refs UNION ALL "
        "SELECT blob, 0, 1 FROM history WHERE blob NOT NULL) "
        "GROUP BY hash HAVING sum(refs) != sum(uses) OR NOT sum(uses)",
    ),
    Rule("blob", "large body {} is unused", "SELECT NULL, id FROM blobs WHERE id NOT IN (SELECT blob FROM blob_refs)"),
    Rule(
        "archive",
        "message {!r} is in the wrong table",
        "SELECT at >> 32, id FROM messages WHERE archived "
        "UNION ALL SELECT at >> 32, id FROM archive WHERE NOT archived",
    ),
    Rule(
        "archive",
        "message {!r} is under archive {}, which is not recorded",
        "SELECT at >> 32, id, archived FROM archive WHERE NOT EXISTS (SELECT 1 FROM fields "
        "WHERE sid = at >> 32 AND space = 'archives' AND key = CAST(archived AS TEXT))",
    ),
    Rule(
        "archive",
        "archive {} is newer than the context epoch",
        "SELECT sid, key FROM fields JOIN sessions USING (sid) WHERE space = 'archives' AND key + 0 > context_epoch",
    ),
    Rule(
        "turn",
        "turn {!r} has an impossible outcome or head",
        "SELECT sid, t.id FROM turns t JOIN sessions s USING (sid) WHERE t.head > s.head OR t.head IS NULL "
        "OR outcome NOT IN ('success', 'error', 'cancelled', 'aborted', 'rewound')",
    ),
    Rule(
        "draft",
        "the draft of turn {!r} is unflagged, or has outlived its turn",
        "SELECT DISTINCT sid, turn_id FROM drafts d JOIN sessions USING (sid) WHERE NOT drafting "
        "OR sequence > revision OR EXISTS (SELECT 1 FROM turns t WHERE t.sid = d.sid AND t.id = turn_id)",
    ),
    Rule(
        "hold",
        "it counts {} questions and waits, but has {}",
        "SELECT sid, holds, (SELECT count(*) FROM fields f WHERE f.sid = s.sid AND "
        "(space = 'questions' OR (space = 'guarded' AND key = 'child_wait'))) n FROM sessions s WHERE holds IS NOT n",
    ),
    Rule(
        "inbox",
        "it counts {} deliveries, but has {}",
        f"SELECT sid, delivered, (SELECT count(*) FROM inbox WHERE {_SPAN}) n FROM sessions s "
        f"WHERE delivered IS NOT n OR delivered < (SELECT max(at) & {MAX_POSITION} FROM inbox WHERE {_SPAN})",
    ),
    Rule(
        "inbox",
        "item {!r} has an impossible state",
        "SELECT sid, id FROM inbox WHERE (state = 'pending' AND body IS NULL) OR kind || ' ' || state NOT IN ("
        "'input pending', 'input admitted', 'input cancelled', 'loop pending', 'loop applied', 'loop rejected')",
    ),
    Rule(
        "ready",
        "it is leased, but has no expiry or is in the ready queue",
        f"{_HEADERS} run_id NOT NULL AND (due_at IS NULL OR ready_at NOT NULL)",
    ),
    Rule(
        "parent",
        "its parent {!r} is missing or younger, or has another root",
        "SELECT s.sid, s.parent_id FROM sessions s LEFT JOIN sessions p ON p.id = s.parent_id "
        "WHERE s.parent_id NOT NULL AND (p.sid IS NULL OR p.root_id != s.root_id OR p.born >= s.born)",
    ),
    Rule("parent", "it has no parent, but is not its own root", f"{_HEADERS} parent_id IS NULL AND root_id != id"),
)


def breaches(tx: Tx, rule: Rule) -> list[tuple[str | None, str]]:
    """The session and the description of each."""
    rows = tx.rows(f"{rule.query} LIMIT {MOST}")
    name = "SELECT id FROM sessions WHERE sid = ?"
    return [(tx.value(name, sid), rule.detail.format(*found)) for sid, *found in rows]


def _definitions(tx: Tx) -> dict[str, str]:
    rows = tx.rows("SELECT name, sql FROM sqlite_schema WHERE sql NOT NULL AND name NOT LIKE 'sqlite%'")
    return {name: "".join(sql.split()) for name, sql in rows}


def schema_differences(tx: Tx, create: str = ";".join(schema.LADDER)) -> list[str]:
    """How the file differs from what the statements in `create` make."""
    with scratch(create) as model:
        expected, found = _definitions(model), _definitions(tx)
    changed = [name for name, sql in expected.items() if found.get(name) != sql]
    return [f"{name} {'has been altered' if name in found else 'is missing'}" for name in changed]


def integrity(tx: Tx) -> list[str]:
    """SQLite's own findings."""
    try:
        return [text for (text,) in tx.rows(f"PRAGMA integrity_check({MOST})") if text != "ok"]
    except DAMAGE:
        # An index that cannot be opened stops the whole check, so go through the tables one by one.
        return table_integrity(tx, [name for (name,) in tx.rows("SELECT name FROM sqlite_schema WHERE type = 'table'")])


def table_integrity(tx: Tx, names: Iterable[str]) -> list[str]:
    found = []
    for name in names:
        try:
            quoted = name.replace("'", "''")
            found += [text for (text,) in tx.rows(f"PRAGMA integrity_check('{quoted}')") if text != "ok"]
        except DAMAGE as error:
            found.append(f"table {name} cannot be read: {error}")
    return found


def envelopes(tx: Tx, after: int, through: int) -> dict[int, tuple[Any, ...]]:
    """The (id, blob key, position listed for the id) of each row in a range."""
    rows = tx.rows(
        "SELECT at, m.id, blob, position FROM history m "
        "LEFT JOIN message_ids i ON i.sid = at >> 32 AND i.id = m.id WHERE at > ? AND at <= ?",
        *(after, through),
    )
    return {row[0]: row[1:] for row in rows}


def turn_rows(tx: Tx, sid: int) -> Iterator[tuple[Any, ...]]:
    """The (id, entries, whether it has a digest) of each turn."""
    sql = "SELECT id, CAST(entries AS BLOB), digest NOT NULL FROM turns WHERE sid = ? AND id > ? ORDER BY id LIMIT 500"
    after = ""
    while page := tx.rows(sql, sid, after):
        yield from page
        after = page[-1][0]
