"""The file format, and the ladder that brings an older file up to it."""

from collections.abc import Callable, Iterator
from typing import Any

from tlstore.errors import Unsupported
from tlstore.log import INFO, log
from tlstore.storage import metadata_terms
from tlstore.storage._checksum import of_message, of_record
from tlstore.storage.engine._cursor import Cursor

APPLICATION_ID = 0x544C5354  # "TLST"
_PAGE = 500

# `at` is (sid << 32) + position, so a session's rows are contiguous and in order.
_MESSAGE_COLUMNS = """
    at INTEGER PRIMARY KEY, id TEXT NOT NULL, created_at REAL NOT NULL, turn_id TEXT, born INTEGER NOT NULL,
    archived INTEGER NOT NULL, summary INTEGER NOT NULL, blob INTEGER, body TEXT
"""

_FORMAT_1 = f"""
CREATE TABLE settings (name TEXT PRIMARY KEY, value) WITHOUT ROWID;

CREATE TABLE sessions (
    sid INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, uuid TEXT NOT NULL, parent_id TEXT, root_id TEXT NOT NULL,
    created_at REAL, updated_at REAL, born INTEGER, revision INTEGER, head INTEGER, control INTEGER,
    rewound INTEGER, context_epoch INTEGER, last_position INTEGER, message_count INTEGER, archived_count INTEGER,
    title TEXT, title_by_person INTEGER, title_version INTEGER, metadata_version INTEGER, pinned INTEGER,
    model TEXT, status TEXT, holds INTEGER, drafting INTEGER, delivered INTEGER,
    woken_at REAL, ready_at REAL, due_at REAL, epoch INTEGER, run_id TEXT, attempt INTEGER, interrupted INTEGER
);
CREATE INDEX sessions_by_revision ON sessions (revision);
CREATE INDEX sessions_by_parent ON sessions (parent_id) WHERE parent_id IS NOT NULL;
CREATE INDEX sessions_pinned ON sessions (pinned) WHERE pinned = 1;
CREATE INDEX sessions_ready ON sessions (ready_at) WHERE ready_at IS NOT NULL;
CREATE INDEX sessions_due ON sessions (due_at) WHERE due_at IS NOT NULL;
CREATE TABLE deletions (revision INTEGER PRIMARY KEY, id TEXT NOT NULL, uuid TEXT NOT NULL);
CREATE INDEX deletions_by_id ON deletions (id);

CREATE TABLE messages ({_MESSAGE_COLUMNS});
CREATE TABLE archive ({_MESSAGE_COLUMNS});
CREATE VIEW history AS SELECT * FROM messages UNION ALL SELECT * FROM archive;
CREATE TABLE message_ids (
    sid INTEGER, id TEXT, position INTEGER, removed INTEGER, PRIMARY KEY (sid, id)
) WITHOUT ROWID;
CREATE TABLE edits (at INTEGER PRIMARY KEY, sid INTEGER NOT NULL, revision INTEGER NOT NULL);
CREATE INDEX edits_by_revision ON edits (sid, revision);
CREATE TABLE blobs (id INTEGER PRIMARY KEY, body TEXT NOT NULL);
CREATE TABLE blob_refs (hash INTEGER PRIMARY KEY, blob INTEGER NOT NULL, refs INTEGER NOT NULL);

CREATE TABLE turns (
    sid INTEGER, id TEXT, outcome TEXT NOT NULL, head INTEGER, digest BLOB, entries BLOB, PRIMARY KEY (sid, id)
) WITHOUT ROWID;
CREATE TABLE drafts (
    sid INTEGER, turn_id TEXT, sequence INTEGER, text TEXT NOT NULL, PRIMARY KEY (sid, turn_id, sequence)
) WITHOUT ROWID;

CREATE TABLE fields (
    sid INTEGER, space TEXT, key TEXT, revision INTEGER NOT NULL, value BLOB NOT NULL, UNIQUE (sid, space, key)
);
CREATE TABLE inbox (
    at INTEGER PRIMARY KEY, sid INTEGER NOT NULL, kind TEXT NOT NULL, id TEXT NOT NULL, state TEXT NOT NULL,
    wake INTEGER NOT NULL, delivered_at REAL NOT NULL, digest BLOB NOT NULL, body BLOB, UNIQUE (sid, kind, id)
);
CREATE INDEX inbox_pending ON inbox (sid, kind, at, wake, delivered_at, state) WHERE state = 'pending';
CREATE TABLE usage (
    at INTEGER PRIMARY KEY, sid INTEGER NOT NULL, key TEXT, model TEXT, created_at REAL, record BLOB NOT NULL
);
CREATE UNIQUE INDEX usage_by_key ON usage (sid, key) WHERE key IS NOT NULL;
CREATE TABLE state (namespace TEXT, key TEXT, value BLOB NOT NULL, UNIQUE (namespace, key));
CREATE TABLE records (sid INTEGER, space TEXT, key TEXT, value BLOB NOT NULL, UNIQUE (sid, space, key));
"""

_FORMAT_2 = """
-- With the key first, an import finds the other sessions that have counted a response.
DROP INDEX usage_by_key;
CREATE UNIQUE INDEX usage_by_key ON usage (key, sid) WHERE key IS NOT NULL;
CREATE TABLE lease_holders (
    id INTEGER PRIMARY KEY, ttl REAL NOT NULL, clock TEXT NOT NULL, awake REAL NOT NULL, wall REAL NOT NULL
);
ALTER TABLE sessions ADD COLUMN holder INTEGER;
CREATE INDEX sessions_by_holder ON sessions (holder, epoch) WHERE holder IS NOT NULL;
-- A run of format 1 can no longer write, so its lease has expired.
INSERT INTO lease_holders SELECT 0, 0, '', 0, due_at FROM sessions WHERE run_id NOT NULL ORDER BY due_at LIMIT 1;
UPDATE sessions SET holder = 0, due_at = NULL WHERE run_id NOT NULL;

ALTER TABLE sessions ADD COLUMN rewinding INTEGER NOT NULL DEFAULT 0;
CREATE INDEX sessions_rewinding ON sessions (rewinding) WHERE rewinding > 0;
CREATE TABLE detached (
    sid INTEGER PRIMARY KEY, token INTEGER, touched_at REAL, source_id TEXT, source_uuid TEXT, source_epoch INTEGER
);

ALTER TABLE messages ADD COLUMN checksum INTEGER;
ALTER TABLE archive ADD COLUMN checksum INTEGER;
ALTER TABLE records ADD COLUMN checksum INTEGER;

ALTER TABLE sessions ADD COLUMN branched INTEGER NOT NULL DEFAULT 0;
CREATE TABLE set_aside (
    at INTEGER PRIMARY KEY, sid INTEGER NOT NULL, line INTEGER NOT NULL, id TEXT NOT NULL, created_at REAL NOT NULL,
    turn_id TEXT, archived INTEGER NOT NULL, summary INTEGER NOT NULL, after TEXT, archives BLOB NOT NULL,
    body BLOB NOT NULL, checksum INTEGER, UNIQUE (sid, id)
);
CREATE INDEX set_aside_by_line ON set_aside (sid, line);
CREATE INDEX set_aside_by_fork ON set_aside (sid, after) WHERE line = (at & 4294967295);
CREATE TABLE notes (sid INTEGER, id TEXT, value BLOB NOT NULL, UNIQUE (sid, id));
CREATE INDEX turns_sealed ON turns (sid) WHERE digest NOT NULL;

ALTER TABLE sessions ADD COLUMN last_message_at REAL;
ALTER TABLE sessions ADD COLUMN recent INTEGER NOT NULL DEFAULT 0;
UPDATE sessions SET last_message_at = coalesce((SELECT created_at FROM history WHERE at = max(
    coalesce((SELECT max(at) FROM messages WHERE at BETWEEN sid << 32 AND (sid << 32) + 4294967295), 0),
    coalesce((SELECT max(at) FROM archive WHERE at BETWEEN sid << 32 AND (sid << 32) + 4294967295), 0)
)), created_at);
CREATE INDEX sessions_by_message ON sessions (last_message_at, id) WHERE recent = 0;
CREATE INDEX sessions_recent ON sessions (recent) WHERE recent > 0;
CREATE INDEX sessions_holding ON sessions (holds) WHERE holds > 0;
CREATE TABLE metadata_index (sid INTEGER, key TEXT, term INTEGER, PRIMARY KEY (sid, key, term)) WITHOUT ROWID;
CREATE INDEX metadata_by_term ON metadata_index (term);

ALTER TABLE sessions ADD COLUMN queue TEXT NOT NULL DEFAULT 'default';
ALTER TABLE sessions ADD COLUMN priority INTEGER NOT NULL DEFAULT 0;
ALTER TABLE sessions ADD COLUMN parked INTEGER NOT NULL DEFAULT 0;
ALTER TABLE sessions ADD COLUMN error TEXT;
ALTER TABLE sessions ADD COLUMN timer_at REAL;
ALTER TABLE sessions ADD COLUMN retry_at REAL;
ALTER TABLE sessions ADD COLUMN queued_at REAL;
ALTER TABLE sessions ADD COLUMN alone INTEGER NOT NULL DEFAULT 0;
UPDATE sessions SET due_at = NULL WHERE ready_at NOT NULL;
UPDATE sessions SET queued_at = updated_at WHERE due_at NOT NULL;
DROP INDEX sessions_due;
CREATE INDEX sessions_due ON sessions (queue, due_at, id) WHERE due_at IS NOT NULL;
CREATE INDEX sessions_ready_by_queue ON sessions (queue, priority DESC, ready_at, id)
    WHERE ready_at IS NOT NULL AND run_id IS NULL;
CREATE INDEX sessions_parked ON sessions (queue, queued_at, id) WHERE parked = 1 AND run_id IS NULL;
ALTER TABLE inbox ADD COLUMN due_at REAL;
DROP INDEX inbox_pending;
CREATE INDEX inbox_pending ON inbox (sid, kind, at, wake, due_at, state) WHERE state = 'pending';

ALTER TABLE sessions ADD COLUMN framework TEXT;
-- Only a UUID of version 7, which starts with the time, so that a commit's new ids share a page.
CREATE INDEX message_ids_by_uuid ON message_ids (id) WHERE id GLOB '????????-????-7*';
CREATE INDEX records_indexed ON records (space, key) WHERE space GLOB '*.index';
"""

# Format 1 and its exports do not say whose a session is, so that is told from what the adapters of that time wrote.
MARK_FRAMEWORKS = """
UPDATE sessions SET framework = CASE
    WHEN EXISTS (SELECT 1 FROM records WHERE sid = sessions.sid AND space = 'lg.h') THEN 'langgraph'
    WHEN id GLOB 'claude/*/*' AND EXISTS (
        SELECT 1 FROM sessions root JOIN fields USING (sid)
        WHERE root.id = sessions.root_id AND space = 'metadata' AND key = 'claude_summary'
    ) THEN 'claude'
    WHEN id GLOB 'adk/*/*/*' AND EXISTS (
        SELECT 1 FROM messages
        WHERE at BETWEEN sid << 32 AND (sid << 32) + 4294967295 AND instr(body, '"invocation_id"')
    ) THEN 'adk'
END
"""


def _pages(cursor: Cursor, table: str, columns: str, where: str = "TRUE") -> Iterator[list[Any]]:
    """A table's rows, each with its rowid first."""
    # The plus has SQLite test every row, so that keys which damage has put out of order cannot make a cycle.
    later = f"rowid > ?1 AND +rowid > ?1 AND {where}"
    sql, after = f"SELECT rowid, {columns} FROM {table} NOT INDEXED WHERE {later} ORDER BY 1 LIMIT {_PAGE}", 0
    while page := cursor.rows(sql, after):
        yield page
        after = page[-1][0]


def _add_checksums(cursor: Cursor) -> None:
    large = "SELECT CAST(body AS BLOB) FROM blob_refs JOIN blobs ON id = blob WHERE hash = ?"
    for table in ("messages", "archive"):
        columns = "id, created_at, turn_id, archived, summary, blob, CAST(body AS BLOB)"
        for page in _pages(cursor, table, columns):
            sums = [
                (of_message(at, id, created_at, turn_id, archived, summary, body or cursor.value(large, blob)), at)
                for at, id, created_at, turn_id, archived, summary, blob, body in page
            ]
            cursor.run_many(f"UPDATE {table} SET checksum = ? WHERE at = ?", sums)
    value = "SELECT CAST(value AS BLOB) FROM records WHERE rowid = ?"
    for page in _pages(cursor, "records", "coalesce(CAST(sid AS INTEGER), 0), space, key"):
        sums = [(of_record(sid, space, key, cursor.value(value, rowid)), rowid) for rowid, sid, space, key in page]
        cursor.run_many("UPDATE records SET checksum = ? WHERE rowid = ?", sums)


def _index_metadata(cursor: Cursor) -> None:
    for page in _pages(cursor, "fields", f"sid, key, {metadata_terms.SQL_VALUE}", "space = 'metadata'"):
        terms = [(sid, key, term) for _, sid, key, raw in page for term in metadata_terms.of_stored(key, raw)]
        cursor.run_many(metadata_terms.INSERT, terms)


# SQL scripts and functions, which run in order inside one transaction. A function fills in what SQL cannot compute.
Step = tuple[str | Callable[[Cursor], object], ...]

# Step n turns format n into format n + 1. A released step never changes.
LADDER: tuple[Step, ...] = (
    (_FORMAT_1,),
    (_FORMAT_2, _add_checksums, _index_metadata, MARK_FRAMEWORKS),
)


def version_of(cursor: Cursor, path: str) -> int:
    """The file's format, 0 if it is empty. Raises `Unsupported` for a foreign or newer file."""
    ((application, version, tables),) = cursor.rows(
        "SELECT *, (SELECT count(*) FROM sqlite_schema) FROM pragma_application_id, pragma_user_version"
    )
    if application != APPLICATION_ID and (application or version or tables):
        raise Unsupported(
            f"{path} is another program's SQLite database; give tlstore a file of its own. "
            "To bring an agent framework's sessions, run `tlstore import NEW OLD`"
        )
    if version > len(LADDER):
        raise Unsupported(
            f"{path} has format {version}, newer than this tlstore's format {len(LADDER)}; upgrade tlstore"
        )
    return int(version)


def upgrade(cursor: Cursor, path: str, to: int | None = None) -> None:
    """Climb the ladder inside the caller's write transaction, from wherever the file is by now."""
    found = version_of(cursor, path)
    for version in range(found, to or len(LADDER)):
        if found:
            log(INFO, "upgrading %s from format %d to %d", path, version, version + 1)
        for part in LADDER[version]:
            if isinstance(part, str):
                cursor.rows(part)
            else:
                part(cursor)
        cursor.rows(f"PRAGMA application_id = {APPLICATION_ID}; PRAGMA user_version = {version + 1}")
