"""What moves `updated_at`, and what goes by it."""

import asyncio
import json
import time

import pytest
from click.testing import CliRunner

import tlstore
from tests.maintenance.files import KEY
from tests.messages import user
from tlstore import aio, transfer
from tlstore.cli import inspect

YEAR = 365 * 86400


@pytest.fixture
def long_ago(monkeypatch):
    def call(function, *arguments):
        then = time.time() - YEAR
        with monkeypatch.context() as patch:
            patch.setattr(time, "time", lambda: then)
            function(*arguments)

    return call


def fill(repo):
    repo.durable("old").append([user(KEY), user("hello")])
    repo.rename("old", KEY)
    repo.create("child", parent_id="old")
    repo.children.wait("old", ["child"], deadline=time.time() + 60)


def migrate(session):
    session.metadata["schema"] = 2
    session.messages.append(user("migrated"))


def lease(repo):
    with repo.acquire("old", "run"):
        repo.interrupt("old")


def failed_lease(repo):
    with pytest.raises(KeyError), repo.acquire("old", "run"):
        raise KeyError


LEAVE = {
    "scrub": lambda repo: repo.scrub(),
    "untouched update": lambda repo: repo.update("old", migrate, touch=False),
    "save of nothing": lambda repo: repo.save(repo.load("old")),
    "lease and interrupt": lease,
    "failed run": failed_lease,
    "fork from it": lambda repo: repo.fork("old", "copy"),
    "deletion of an awaited child": lambda repo: repo.delete("child"),
    "search and check": lambda repo: (repo.search("hello"), repo.check(rebuild_index=True)),
}
MOVE = {
    "update": lambda repo: repo.update("old", migrate),
    "append": lambda repo: repo.durable("old").append([user("more")]),
    "pop": lambda repo: repo.durable("old").pop(),
    "draft": lambda repo: repo.durable("old").append_draft("turn", "text"),
    "rename": lambda repo: repo.rename("old", "title"),
    "input": lambda repo: repo.inbox.deliver("old", user("more")),
    "usage": lambda repo: repo.usage.append("old", {"tokens": 1}),
    "record": lambda repo: repo.records.put("old", "space", {"key": b"value"}),
}


@pytest.mark.parametrize("name", LEAVE | MOVE)
def test_only_a_programs_change_moves_updated_at(repo, long_ago, name):
    long_ago(fill, repo)
    before = repo.load("old").updated_at
    (LEAVE | MOVE)[name](repo)
    (summary,) = repo.list(prefix="old")
    assert repo.load("old").updated_at == summary.updated_at
    assert summary.updated_at == before if name in LEAVE else summary.updated_at > before + YEAR - 1


def test_an_awaited_update_without_touch_is_stored_and_watched_but_keeps_the_time(repo, path, long_ago):
    async def main():
        async with aio.open(path) as awaited:
            return await awaited.update("old", migrate, touch=False)

    long_ago(fill, repo)
    before, changes = repo.load("old").updated_at, repo.watch(timeout=0)
    assert asyncio.run(main()).updated_at == before
    assert (repo.load("old").metadata["schema"], [change.id for change in changes]) == (2, ["old"])


@pytest.mark.parametrize("maintenance", ["scrub", "import"])
def test_prune_and_ls_go_by_updated_at_after_maintenance(repo, path, tmp_path, long_ago, maintenance):
    repo.durable("today").append([user("current work")])
    if maintenance == "scrub":
        long_ago(fill, repo)
        assert repo.scrub().ids == ["old"]
    else:
        with tlstore.open(":memory:") as source:
            long_ago(fill, source)
            transfer.export(source, tmp_path / "old.jsonl")
        transfer.import_paths(repo, tmp_path / "old.jsonl")
    listed = json.loads(CliRunner().invoke(inspect.ls, [str(path), "--json", "--roots"]).stdout)
    assert [summary["id"] for summary in listed] == ["today", "old"]
    assert repo.prune(older_than=86400, dry_run=True).ids == repo.prune(keep_last=1).ids == ["old", "child"]


def test_pages_by_updated_at_skip_and_repeat_nothing_among_equal_times(repo, long_ago):
    repo.create("new")
    long_ago(lambda: [repo.create(f"old{number}") for number in (2, 0, 4, 1, 3)])
    seen = []
    while page := repo.list(order="updated", cursor=seen[-1] if seen else None, limit=2):
        seen += page
    assert [summary.id for summary in seen] == ["new", "old4", "old3", "old2", "old1", "old0"]
    assert [summary.id for summary in repo.list(order="updated", prefix="old", cursor=seen[3])] == ["old1", "old0"]


@pytest.mark.parametrize("arguments", [{"order": "size"}, {"order": []}, {"order": "updated", "cursor": 3}])
def test_list_refuses_an_unknown_order_and_a_number_as_its_cursor(repo, arguments):
    with pytest.raises(tlstore.InvalidInput, match="order"):
        repo.list(**arguments)
