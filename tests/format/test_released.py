"""A file of each released format keeps opening, whole."""

import contextlib
import gzip
import itertools
import json
import os
import shutil
import sqlite3

import pytest

import tlstore
from tests.format import freeze, sample
from tests.messages import user
from tlstore import cli, transfer
from tlstore.storage import schema

VERSIONS = sorted(int(file.stem.removeprefix("format-")) for file in sample.FOLDER.glob("format-*.db"))


def query(path, sql):
    with contextlib.closing(sqlite3.connect(path)) as connection:
        return connection.execute(sql).fetchall()


def copy_of(version, path):
    shutil.copyfile(sample.FOLDER / f"format-{version}.db", path)
    return json.loads((sample.FOLDER / f"format-{version}.json").read_text(encoding="utf-8"))


@pytest.mark.parametrize("version", VERSIONS)
def test_a_file_of_a_released_format_opens_whole(version, path):
    expected = copy_of(version, path)
    with tlstore.open(path) as repo:
        assert freeze.contents(repo, version) == expected
        assert repo.check() == []


@pytest.mark.parametrize("version", VERSIONS)
def test_a_released_step_still_makes_the_schema_of_its_sample(version, path, tmp_path):
    copy_of(version, path)
    with contextlib.closing(sqlite3.connect(tmp_path / "new.db")) as connection:
        for part in itertools.chain(*schema.LADDER[:version]):
            if isinstance(part, str):
                connection.executescript(part)
    definitions = "SELECT name, sql FROM sqlite_schema WHERE tbl_name NOT GLOB 'search*' ORDER BY name"
    assert query(path, definitions) == query(tmp_path / "new.db", definitions)


@pytest.mark.parametrize("version", VERSIONS)
def test_a_released_file_recognises_retries_and_takes_new_work(version, path):
    copy_of(version, path)
    with tlstore.open(path) as repo:
        with pytest.raises(tlstore.SessionBusy, match="requires a lease"):
            repo.durable("chat").append([user("more")])
        assert repo.inbox.deliver("child", user("go"), message_id="input-1").sequence == 1
        assert not repo.usage.append("chat", {"input_tokens": 7}, key="request-1")
        assert not repo.questions.ask("chat", "claimed", {"text": "sure?"})
        with repo.acquire_next("worker") as run:
            chat, first = run.durable("chat"), [user("to be removed"), user("to be edited")]
            assert not chat.finalize_turn("t3", first, outcome=tlstore.TurnOutcome.ERROR).newly_committed
            assert [message.text for message in run.inbox.admit(chat.session())] == ["report"]
        assert repo.check() == []


@pytest.mark.parametrize("readonly", [False, True])
def test_a_backup_made_by_0_1_0_opens_whole(path, readonly):
    expected = copy_of(1, path)
    path.write_bytes(gzip.decompress((sample.FOLDER / "format-1.backup.gz").read_bytes()))
    with tlstore.open(path, readonly=readonly) as repo:
        assert sample.contents(repo) == expected
        assert repo.check() == []


def without_revisions(contents):
    """An import gives sessions new revisions, and starts the change feed anew."""
    for session in contents["sessions"].values():
        for name in ("revision", "head"):
            session.pop(name, None)
        for message in session["messages"]:
            message.pop("born", None)
    return contents | {"changes": None, "turns": [[turn and turn[:2], ids] for turn, ids in contents["turns"]]}


@pytest.mark.parametrize("version", VERSIONS)
def test_an_export_of_a_released_format_imports_whole(version, path, repo):
    transfer.import_paths(repo, sample.FOLDER / f"format-{version}.jsonl")
    expected = json.loads((sample.FOLDER / f"format-{version}.json").read_text(encoding="utf-8"))
    assert without_revisions(freeze.contents(repo, version)) == without_revisions(expected)
    assert repo.check() == []


def test_reading_an_older_store_changes_nothing_and_makes_no_file(path, capsys):
    expected, before = copy_of(1, path), path.read_bytes()
    with tlstore.open(path, readonly=True) as repo:
        assert sample.contents(repo) == expected
        assert repo.stats().format == 1
        assert os.listdir(path.parent) == [path.name]
    for command in (["ls"], ["show", "chat"], ["stats"], ["check"], ["search", "zebra"]):
        assert cli.run([command[0], str(path), *command[1:]]) == 0
    assert "zebra" in capsys.readouterr().out
    assert path.read_bytes() == before


def test_a_backup_of_an_older_store_keeps_its_format(path, tmp_path):
    expected = copy_of(1, path)
    assert cli.run(["backup", str(path), str(tmp_path / "backup.db")]) == 0
    assert query(tmp_path / "backup.db", "PRAGMA user_version") == [(1,)]
    with tlstore.open(tmp_path / "backup.db") as repo:
        assert sample.contents(repo) == expected


def test_a_reader_of_an_older_store_follows_its_writers_and_its_upgrade(path):
    copy_of(1, path)
    with tlstore.open(path, readonly=True) as reader:
        for theme in ("red", "blue"):
            with contextlib.closing(sqlite3.connect(path)) as old_writer, old_writer:
                old_writer.execute("UPDATE state SET value = ? WHERE key = 'theme'", [json.dumps(theme).encode()])
            assert reader.state.get("app", "theme") == theme
        with tlstore.open(path) as writer:
            writer.state.set("app", "theme", "green")
        assert reader.state.get("app", "theme") == "green"
        assert reader.stats().format == len(schema.LADDER)


def test_a_new_sample_uses_every_table_and_has_the_schema_of_an_upgraded_file(path, tmp_path):
    freeze.write(path)
    copy_of(1, tmp_path / "old.db")
    with tlstore.open(tmp_path / "old.db") as repo:
        repo.search("word")  # The index is outside the ladder, and a search brings it to the present version.
    definitions = "SELECT type, name, sql FROM sqlite_schema ORDER BY name"
    assert query(path, definitions) == query(tmp_path / "old.db", definitions)
    tables = [name for kind, name, sql in query(path, definitions) if kind == "table" and "VIRTUAL" not in sql]
    assert [name for name in tables if not query(path, f"SELECT 1 FROM {name} LIMIT 1")] == []


def test_a_schema_migration_applies_whole_or_not_at_all(path, monkeypatch):
    expected, released = copy_of(1, path), schema.LADDER
    monkeypatch.setattr(schema, "LADDER", (*released, ("CREATE TABLE later (x)", "SELECT broken()")))
    with pytest.raises(tlstore.StorageError):
        tlstore.open(path)
    assert query(path, "SELECT name FROM sqlite_schema WHERE name = 'later'") == []
    monkeypatch.setattr(
        schema, "LADDER", (*released, ("CREATE TABLE later (x)", lambda tx: tx.run("INSERT INTO later VALUES (7)")))
    )
    with tlstore.open(path) as repo:
        assert sample.contents(repo) == expected
    assert query(path, "PRAGMA user_version") == [(len(released) + 1,)]
    assert query(path, "SELECT x FROM later") == [(7,)]


def test_a_lease_of_format_1_has_expired_after_the_upgrade(path):
    copy_of(1, path)
    with contextlib.closing(sqlite3.connect(path)) as connection, connection:
        connection.execute("UPDATE sessions SET run_id = 'old', due_at = 1e12, attempt = 1 WHERE id = 'fork'")
    with tlstore.open(path) as repo:
        assert repo.check() == []
        runs = [repo.acquire_next("worker") for _ in range(2)]
        assert ("fork", 2) in [(run.id, run.attempt) for run in runs]


def test_an_upgrade_is_logged_and_keeps_each_sessions_place_in_the_queue(path, caplog):
    copy_of(1, path)
    with contextlib.closing(sqlite3.connect(path)) as connection, connection:
        connection.execute("UPDATE sessions SET woken_at = 5, ready_at = 5, due_at = 1e12 WHERE id = 'fork'")
    with caplog.at_level("INFO", "tlstore"), tlstore.open(path) as repo:
        assert [entry[:4] for entry in repo.queue.list()] == [(id, "default", 0, "ready") for id in ("fork", "chat")]
        assert repo.check() == []
    assert "from format 1 to 2" in caplog.text


def test_an_upgrade_marks_the_sessions_of_frameworks_and_no_others(path):
    copy_of(1, path)
    tlstore.open(path).close()
    assert dict(query(path, "SELECT id, framework FROM sessions WHERE framework NOT NULL")) == {
        "thread": "langgraph",
        "claude/project/session": "claude",
        "claude/project/session/subagents%2Fa": "claude",
        "adk/app/user/session": "adk",
    }
