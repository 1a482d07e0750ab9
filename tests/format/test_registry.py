import sqlite3
from contextlib import closing

import pytest

import tlstore
from tests.maintenance.files import KEY, sql
from tests.messages import user
from tlstore import PersistencePolicy, transfer
from tlstore.model.codec import digest
from tlstore.storage import schema
from tlstore.storage.tables import registry
from tlstore.storage.tables.registry import Table, copy_rows
from tlstore.storage.tables.shapes import JsonObject, Name, Position, Row, Text

ROWS = "SELECT s.id, b.name, note, CAST(data AS TEXT) FROM bookmarks b JOIN sessions s USING (sid) ORDER BY s.id"


class BookmarkRow(Row, tag="bookmark"):
    name: Name
    note: Text
    data: JsonObject


class NumberedBookmarkRow(Row, tag="bookmark"):
    name: Name
    note: Text
    data: JsonObject
    number: Position


@pytest.fixture(params=["sid", "at, sid"])
def store(request, monkeypatch, path):
    """A store with one more table, made of a schema step and an entry, and one row in it."""
    step = "CREATE TABLE bookmarks (at INTEGER PRIMARY KEY, sid INTEGER, name TEXT, note TEXT, data BLOB)"
    monkeypatch.setattr(schema, "LADDER", (*schema.LADDER, (step,)))
    monkeypatch.setattr(registry, "TABLES", list(registry.TABLES))
    if request.param == "sid":
        registry.register(Table("bookmarks", owner="sid", fork=copy_rows, row=BookmarkRow, key="name"))
    else:
        registry.register(
            Table("bookmarks", owner="at, sid", fork=copy_rows, row=NumberedBookmarkRow, sequence="number")
        )
    with tlstore.open(path) as repo:
        repo.create("a")
        sql(path, f"""INSERT INTO bookmarks VALUES ((1 << 32) + 1, 1, 'first', '{KEY}', '{{"k":"{KEY}"}}')""")
        yield repo


def bookmark(id, text=KEY):
    return id, "first", text, f'{{"k":"{text}"}}'


def test_every_table_of_the_schema_is_in_the_registry(repo, path):
    repo.durable("a").append([user("indexed")])
    repo.search("indexed")
    with closing(sqlite3.connect(path)) as connection:
        names = [name for (name,) in connection.execute("SELECT name FROM sqlite_schema WHERE type = 'table'")]
    names += ["search_content", "search_terms"]  # only an index that 0.1.0 made has these
    assert sorted(names) == sorted(part for table in registry.TABLES for part in table.parts)


def test_a_new_table_is_forked_and_deleted(store, path):
    store.fork("a", "b")
    with tlstore.open(path, policy=PersistencePolicy(redact_secrets=True)) as strict:
        strict.fork("a", "c")
    store.delete("a")
    assert sql(path, ROWS) == [bookmark("b"), bookmark("c", "[REDACTED]")]
    assert sql(path, "SELECT count(*) FROM bookmarks") == [(2,)]
    assert store.check() == []


@pytest.mark.parametrize(("policy", "text"), [(None, KEY), (PersistencePolicy(redact_secrets=True), "[REDACTED]")])
def test_a_new_table_is_exported_and_imported(store, tmp_path, policy, text):
    transfer.export(store, tmp_path / "out.jsonl")
    with tlstore.open(tmp_path / "new.db", policy=policy) as target:
        assert transfer.import_paths(target, tmp_path / "out.jsonl").problems == 0
    assert sql(tmp_path / "new.db", ROWS) == [bookmark("a", text)]


def test_a_new_table_is_scrubbed(store, path):
    assert store.scrub() == (["a"], 1, None)
    assert sql(path, ROWS) == [bookmark("a", "[REDACTED]")]
    assert "cannot change" in store.scrub("first").residue


@pytest.mark.parametrize(("kind", "damage"), [("json", "data = '[]'"), ("json", "data = '{'"), ("orphan", "sid = 9")])
def test_a_new_table_is_checked(store, path, kind, damage):
    sql(path, f"UPDATE bookmarks SET {damage}")
    (problem,) = store.check()
    assert (problem.kind, "bookmarks" in problem.detail) == (kind, True)


def test_a_credential_key_that_is_set_again_after_a_scrub_replaces_its_masked_self(repo):
    for value in (1, 2):
        repo.state.set("app", KEY, value)
        repo.scrub()
    assert repo.state.items("app") == {f"[REDACTED]#{digest(KEY).hex()}": 2}
