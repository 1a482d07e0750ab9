"""The invariants that SQL can state. Each is one statement, so each sees one consistent store."""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

import apsw

from tlstore.storage import schema
from tlstore.storage.engine.connection import DAMAGE, Tx, scratch
from tlstore.storage.tables import registry
from tlstore.storage.tables.keys import MAX_POSITION, sql_at, sql_in_span, sql_position, sql_sid

# Damage tends to come in runs, and the first of them tell enough.
MOST = 100


class Rule(NamedTuple):
    """`query` finds breaches as (sid, values for `detail`...).

    A rule that reads every message has a `sign`: a condition on `_MESSAGES` that holds for any row that breaks it.
    """

    kind: str
    detail: str
    query: str
    sign: str | None = None


_SPAN = sql_in_span("s.sid")
_POSITION, _SID = sql_position(), sql_sid()
_LISTED = f"WHERE at = {sql_at('sid', 'position')} AND id = i.id"
_HEADERS = "SELECT sid FROM sessions s WHERE"
_MESSAGES = (
    "FROM (SELECT *, FALSE AS in_archive FROM messages UNION ALL SELECT *, TRUE FROM archive) m "
    f"LEFT JOIN sessions s ON s.sid = {_SID} WHERE"
)
# Those that the shape of an exported session does not cover, or that other rules compute with.
_COUNTERS = (
    "born revision head control rewound last_position message_count archived_count holds delivered drafting "
    "interrupted recent"
)
_SIZES = f"(SELECT count(*) FROM messages WHERE {_SPAN}) AS a, (SELECT count(*) FROM archive WHERE {_SPAN}) AS b"


def orphan_rules() -> Iterator[Rule]:
    for table in registry.of_sessions():
        for name in table.parts:
            unowned = (
                f"{_SID if table.by_at else 'sid'} NOT IN (SELECT sid FROM sessions UNION SELECT sid FROM detached)"
            )
            query = f"SELECT NULL, count(*) n FROM {name} WHERE {unowned} HAVING n"
            sign = "s.sid IS NULL" if table.name == "history" else None
            yield Rule("orphan", f"{{}} rows of {name} belong to no session", query, sign)
            if table.owner == "at, sid":
                query = f"SELECT {_SID}, {_POSITION} FROM {name} WHERE sid IS NOT {_SID}"
                yield Rule("orphan", f"row {{}} of {name} names another session", query)


def _of_each_message(kind: str, detail: str, breach: str) -> Rule:
    return Rule(kind, detail, f"SELECT {_SID}, m.id {_MESSAGES} {breach}", breach)


RULES = (
    Rule(
        "header",
        "a counter has an impossible value",
        f"{_HEADERS} " + " OR ".join(f"typeof({name}) != 'integer' OR {name} < 0" for name in _COUNTERS.split()),
    ),
    Rule(
        "header",
        "its lease, deadline or root has an impossible value",
        f"{_HEADERS} typeof(root_id) != 'text' OR typeof(run_id) NOT IN ('null', 'text') "
        "OR typeof(due_at) NOT IN ('null', 'real')",
    ),
    Rule(
        "header",
        "it is marked as being rewound to where no message is",
        f"{_HEADERS} rewinding IS NOT 0 AND NOT EXISTS (SELECT 1 FROM history WHERE at = {sql_at('sid', 'rewinding')})",
    ),
    Rule(
        "header",
        "its rows are marked for deletion",
        f"{_HEADERS} sid IN (SELECT sid & {MAX_POSITION} FROM detached)",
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
    _of_each_message("revision", "message {!r} is newer than the head", "m.born > head"),
    Rule(
        "revision",
        "field {!r} is newer than the control plane",
        "SELECT sid, key FROM fields f JOIN sessions USING (sid) WHERE f.revision > control",
    ),
    _of_each_message(
        "position",
        "message {!r} is outside the transcript's positions",
        f"s.sid NOT NULL AND {_POSITION} NOT BETWEEN 1 AND last_position",
    ),
    Rule(
        "position",
        "message {!r} shares its position with an active one",
        f"SELECT {_SID}, archive.id FROM archive JOIN messages USING (at)",
    ),
    Rule(
        "message_id",
        "the id {!r} does not lead to its message",
        "SELECT sid, id FROM message_ids i WHERE sid NOT IN (SELECT sid FROM detached) "
        "AND iif(position IS NULL, removed IS NULL, removed NOT NULL OR NOT "
        f"(EXISTS (SELECT 1 FROM messages {_LISTED}) OR EXISTS (SELECT 1 FROM archive {_LISTED})))",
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
    _of_each_message(
        "blob",
        "message {!r} has no body, or two",
        "iif(blob IS NULL, typeof(body) = 'null', typeof(body) != 'null' "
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
    _of_each_message("archive", "message {!r} is in the wrong table", "iif(in_archive, NOT archived, archived)"),
    Rule(
        "archive",
        "message {!r} is under archive {}, which is not recorded",
        f"SELECT {_SID}, id, archived FROM archive WHERE {_SID} NOT IN (SELECT sid FROM detached) "
        "AND NOT EXISTS (SELECT 1 FROM fields "
        f"WHERE sid = {_SID} AND space = 'archives' AND key = CAST(archived AS TEXT))",
    ),
    Rule(
        "archive",
        "archive {} is newer than the context epoch",
        "SELECT sid, key FROM fields JOIN sessions USING (sid) WHERE space = 'archives' AND key + 0 > context_epoch",
    ),
    Rule(
        "turn",
        "turn {!r} has an impossible head",
        "SELECT sid, t.id FROM turns t JOIN sessions s USING (sid) WHERE t.head > s.head OR t.head IS NULL",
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
        "listing",
        "the time of its last message is recorded wrongly",
        f"{_HEADERS} last_message_at IS NOT coalesce((SELECT created_at FROM (SELECT created_at, at FROM history "
        f"WHERE {_SPAN} ORDER BY at DESC LIMIT 1)), created_at)",
    ),
    Rule(
        "listing",
        "the metadata key {!r} is indexed, but not stored",
        "SELECT DISTINCT sid, key FROM metadata_index i JOIN sessions USING (sid) WHERE NOT EXISTS "
        "(SELECT 1 FROM fields WHERE sid = i.sid AND space = 'metadata' AND key = i.key)",
    ),
    Rule(
        "inbox",
        "it counts {} deliveries, but has {}",
        f"SELECT sid, delivered, (SELECT count(*) FROM inbox WHERE {_SPAN}) n FROM sessions s "
        f"WHERE delivered IS NOT n OR delivered < (SELECT {sql_position('max(at)')} FROM inbox WHERE {_SPAN})",
    ),
    Rule(
        "ready",
        "its run and its lease do not match",
        f"{_HEADERS} (run_id NOT NULL) != EXISTS (SELECT 1 FROM lease_holders WHERE id = holder)",
    ),
    Rule(
        "parent",
        "its parent {!r} is missing or younger, or has another root",
        "SELECT s.sid, s.parent_id FROM sessions s LEFT JOIN sessions p ON p.id = s.parent_id "
        "WHERE s.parent_id NOT NULL AND (p.sid IS NULL OR p.root_id != s.root_id OR p.born >= s.born)",
    ),
    Rule(
        "integrity",
        "a setting, or a lease's clock, has a garbled name",
        "SELECT NULL FROM (SELECT name FROM settings UNION ALL SELECT clock FROM lease_holders) "
        "WHERE typeof(name) != 'text' OR name GLOB '*[^ -~]*'",
    ),
    Rule("parent", "it has no parent, but is not its own root", f"{_HEADERS} parent_id IS NULL AND root_id != id"),
)


def all_rules() -> list[Rule]:
    return [*orphan_rules(), *RULES]


def rules_to_apply(tx: Tx) -> list[Rule]:
    """Every rule, but for those that one pass over the messages shows to hold."""
    rules = all_rules()
    signs = " OR ".join(f"({rule.sign})" for rule in rules if rule.sign)
    with suppress(*DAMAGE):  # Each rule then reports what it cannot read.
        if tx.value(f"SELECT 1 {_MESSAGES} {signs} LIMIT 1") is None:
            return [rule for rule in rules if rule.sign is None]
    return rules


def breaches(tx: Tx, rule: Rule) -> list[tuple[str | None, str]]:
    """The session and the description of each."""
    rows = tx.rows(f"{rule.query} LIMIT {MOST}")
    name = "SELECT id FROM sessions WHERE sid = ?"
    return [(tx.value(name, sid), rule.detail.format(*found)) for sid, *found in rows]


def _definitions(tx: Tx) -> dict[str, str]:
    rows = tx.rows("SELECT name, sql FROM sqlite_schema WHERE sql NOT NULL AND name NOT LIKE 'sqlite%'")
    return {name: "".join(sql.split()) for name, sql in rows}


def schema_differences(tx: Tx, create: str | None = None) -> list[str]:
    """How the file differs from what the statements in `create` make, or else from a new store."""
    with scratch(create or "") as model:
        if create is None:
            schema.upgrade(model, model.path)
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


def may_hide_rows(tx: Tx) -> bool:
    """Whether going through the sessions could miss rows, and raise no error."""
    tables = [part for table in registry.TABLES if table.name != "search" for part in table.parts]
    return bool(table_integrity(tx, tables)) or any(breaches(tx, rule) for rule in orphan_rules())


@contextmanager
def time_limit(tx: Tx, deadline: float) -> Iterator[None]:
    """End the block quietly if a statement is running at a time of `time.monotonic`."""
    tx.connection.set_progress_handler(lambda: time.monotonic() > deadline, 10_000)
    try:
        with suppress(apsw.InterruptError):
            yield
    finally:
        tx.connection.set_progress_handler(None)


def table_integrity(tx: Tx, names: Iterable[str]) -> list[str]:
    found = []
    for name in names:
        try:
            quoted = name.replace("'", "''")
            found += [text for (text,) in tx.rows(f"PRAGMA integrity_check('{quoted}')") if text != "ok"]
        except DAMAGE as error:
            found.append(f"table {name} cannot be read: {error}")
    return found
