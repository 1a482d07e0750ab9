"""Importing a folder of small conversations, which share transactions."""

import pytest

import tlstore
from tests.messages import user
from tests.transfer.samples import claude_line, exported, jsonl
from tlstore import transfer
from tlstore.storage.engine.writer import Writer


def transcript(id, **more):
    return jsonl([claude_line(f"u-{id}", 1, user(f"In {id}"), sessionId=id, **more)])


def test_small_sessions_share_commits(load_files, target, monkeypatch):
    commits, commit = [], Writer.commit
    monkeypatch.setattr(Writer, "commit", lambda self: (commits.append(1), commit(self)))
    assert load_files({f"{n}.jsonl": transcript(f"s{n}") for n in range(50)})[:4] == (50, 50, 0, 0)
    assert 1 < len(commits) < 10
    assert [target.durable(f"s{n}").read_messages() for n in range(50)] == [[user(f"In s{n}")] for n in range(50)]
    assert target.check() == []


def test_a_refusal_names_its_own_file_and_spares_the_others(target, tmp_path):
    target.durable("taken").append([user("Mine")])
    files = {"a": transcript("a"), "b": transcript("taken", isSidechain=True, agentId="x"), "c": transcript("c")}
    for name, raw in files.items():
        (tmp_path / name).write_bytes(raw)
    seen = []

    def report(item):
        with tlstore.open(target.path, timeout=0.1) as other:  # It would time out under the import's write lock.
            other.durable("taken").append([user("Again")])
        seen.append(item.path)

    assert transfer.import_paths(target, [tmp_path / name for name in files], report=report)[:4] == (2, 2, 0, 1)
    assert seen == [str(tmp_path / "b")]
    assert {session.id for session in target.list()} == {"a", "c", "taken"}
    assert target.check() == []


@pytest.mark.parametrize("kind", ["messages", "export"])
def test_the_earlier_file_keeps_an_id(load_files, target, repo, kind):
    repo.durable("same").append([user("Later")])
    later = exported(repo) if kind == "export" else jsonl([{"id": "same", "messages": [user("Later")]}])
    assert load_files({"a.jsonl": transcript("same"), "b.jsonl": later})[:4] == (1, 1, 0, 1)
    assert target.durable("same").read_messages() == [user("In same")]


@pytest.mark.parametrize("count", [1, 6000])
def test_a_store_that_requires_leases_refuses_a_transcript(load, tmp_path, count):
    lines = [claude_line(f"m{n}", 1, user("Hello"), parentUuid=f"m{n - 1}") for n in range(count)]
    with tlstore.open(tmp_path / "leased.db", require_lease=True) as leased:
        imported = load(jsonl(lines), leased)
        assert imported[:4] == (0, 0, 0, 1)
        assert "requires a lease" in imported.left_out[0].reason
        assert leased.count() == 0
        assert leased.check() == []
