import asyncio
import copy
import json

import pytest
from click.testing import CliRunner

import tlstore
from tests.maintenance.files import found, stored_bytes
from tests.messages import user
from tlstore import aio
from tlstore.cli import maintain

OWNER = "app/zq@example.com"
NEIGHBOURS = ["app", f"{OWNER}.au/1", f"{OWNER}0", f"{OWNER}munity/1"]


def ids(repo):
    return sorted(summary.id for summary in repo.list(limit=1000))


def test_erase_takes_an_owners_sessions_state_and_names_out_of_the_files(repo, path):
    for id in (OWNER, f"{OWNER}/1", f"{OWNER}/earlier", "bob"):
        repo.durable(id).append([user("hello" if id == "bob" else "zqwords")])
    repo.create("zqchild", parent_id=f"{OWNER}/1")
    repo.update(f"{OWNER}/1", lambda session: setattr(session, "pinned", True))
    for number in range(500):
        repo.state.set(OWNER if number else f"{OWNER}/more", f"zqkey{number}", "zqvalue")
    repo.state.set("bob", "key", "kept")
    repo.search("anything")
    repo.delete(f"{OWNER}/earlier")
    expected = ([OWNER, f"{OWNER}/1", "zqchild"], 2, [], None)
    assert repo.erase(OWNER, dry_run=True) == expected
    assert (len(ids(repo)), len(repo.state.items(OWNER))) == (4, 499)
    assert repo.erase(OWNER) == expected
    assert not any(text in stored_bytes(path) for text in (b"zq@", b"zqwords", b"zqchild", b"zqkey", b"zqvalue"))
    assert [change.id for change in repo.watch(0, timeout=0) if change.deleted] == [""] * 4
    assert (found(repo, "hello"), repo.state.items("bob"), repo.check()) == (["bob"], {"key": "kept"}, [])


def test_erase_spares_names_that_only_begin_like_the_owners(repo):
    for id in (*NEIGHBOURS, f"{OWNER}/1"):
        repo.create(id, metadata={"self": id})
        repo.state.set(id, "key", 1)
    assert repo.erase(OWNER) == ([f"{OWNER}/1"], 0, [], None)
    assert ids(repo) == sorted(NEIGHBOURS)
    assert all(repo.state.get(id, "key") for id in NEIGHBOURS)


@pytest.mark.parametrize(
    ("where", "matching"),
    [
        ({"user": "u1"}, ["list", "text"]),
        ({"user": "u1", "tier": 1}, ["text"]),
        ({"user": 1}, ["int"]),
        ({"user": 1.0}, ["float"]),
        ({"user": True}, ["true"]),
        ({"user": None}, ["absent", "null"]),
        ({"user": "U1"}, []),
    ],
)
def test_where_matches_an_equal_value_or_a_list_that_holds_it(repo, where, matching):
    stored = {"list": ["u2", "u1"], "nested": [["u1"]], "dict": {"u1": "u1"}, "empty": []}
    for id, value in (stored | {"int": 1, "float": 1.0, "true": True, "null": None}).items():
        repo.create(id, metadata={"user": value})
    repo.create("text", metadata={"user": "u1", "tier": 1})
    repo.create("absent")
    assert repo.erase(where=where).ids == matching
    assert len(ids(repo)) == 10 - len(matching)


def test_erase_by_where_takes_descendants_and_the_ids_of_earlier_lifetimes(repo, path):
    repo.delete(repo.create("zqchat").id)
    repo.create("zqchat", metadata={"user": "u1"})
    repo.create("zqchild", parent_id="zqchat", metadata={"user": "u1"})
    repo.state.set("u1", "key", "kept")
    assert repo.erase(where={"user": "u1"}, dry_run=True) == (["zqchat", "zqchild"], 0, [], None)
    assert repo.erase(where={"user": "u1"}) == (["zqchat", "zqchild"], 0, [], None)
    assert (b"zqch" in stored_bytes(path), repo.state.get("u1", "key")) == (False, "kept")


@pytest.mark.parametrize(
    "selector",
    [
        {},
        {"owner": ""},
        {"where": {}},
        {"owner": 0},
        {"owner": "a/"},
        {"where": "a"},
        {"where": {"a": [1]}},
        {"where": {1: 1}},
        {"owner": "a", "where": {"a": None}},
    ],
)
def test_erase_refuses_anything_but_one_valid_selector(repo, selector):
    repo.create("a")
    with pytest.raises(tlstore.InvalidInput):
        repo.erase(**selector)
    assert ids(repo) == ["a"]


def test_erase_fences_a_run_and_ends_every_snapshot_and_watch(repo):
    unsaved = tlstore.Session(f"{OWNER}/1")
    twin = copy.deepcopy(unsaved)
    repo.save(unsaved)
    changes = repo.watch(id=twin.id, timeout=0)
    repo.create(f"{OWNER}/2")
    with repo.acquire(twin.id, "run") as run:
        chat = run.durable(twin.id)
        repo.erase(OWNER)
        assert run.interrupted
        with pytest.raises(tlstore.Fenced):
            chat.append([user("late")])
    with pytest.raises(tlstore.SessionDeleted):
        repo.save(twin)
    assert [(change.id, change.uuid, change.deleted) for change in changes] == [("", twin.uuid, True)]
    assert ids(repo) == []


@pytest.mark.parametrize("dry_run", [True, False])
def test_residue_names_each_survivor_that_refers_to_an_erased_name(repo, dry_run):
    for id in ("waiting", "quoting", "recording", "unrelated"):
        repo.create(id)
    repo.create("tagged", metadata={"from": "zqchild"})
    for id, parent in [(f"{OWNER}/1", "waiting"), ("sibling", "waiting"), ("zqchild", f"{OWNER}/1")]:
        repo.create(id, parent_id=parent)
    repo.children.wait("waiting", [f"{OWNER}/1", "sibling"])
    repo.durable("quoting").append([user("filler")] * 450 + [user(f"see\n{OWNER}.")])
    repo.durable("unrelated").append([user("zqchildren and azqchild")])
    repo.records.put("recording", "space", {"key": json.dumps(OWNER).replace("/", "\\/").encode()})
    repo.state.set("app", "admin", OWNER)
    places = repo.erase(OWNER, dry_run=dry_run).residue.partition(": ")[2]
    sessions = [f"session {id!r}" for id in ("waiting", "quoting", "recording", "tagged")]
    assert places.split(", ") == [*sessions, "state 'admin' of 'app'"]


def test_a_readonly_store_only_previews_an_erase(repo, path):
    repo.create(OWNER)
    with tlstore.open(path, readonly=True) as reader:
        assert reader.erase(OWNER, dry_run=True).ids == [OWNER]
        with pytest.raises(tlstore.Unsupported):
            reader.erase("nobody")


def test_erase_can_be_awaited(path):
    async def main():
        async with aio.open(path) as repo:
            await repo.create(OWNER)
            return await repo.erase(OWNER)

    assert asyncio.run(main()).ids == [OWNER]
    assert OWNER.encode() not in stored_bytes(path)


def test_the_erase_command_previews_asks_and_tells_text_from_json(repo, path):
    def run(*arguments):
        return CliRunner().invoke(maintain.erase, [str(path), *arguments])

    repo.create("as text", metadata={"user": "7"})
    repo.create("as number", metadata={"user": 7})
    repo.state.set(OWNER, "key", "zqvalue")
    assert [run(*bad).exit_code for bad in ([], ["--where", "user"], ["--where", "user:=x"])] == [2] * 3
    assert json.loads(run("--where", "user:=7", "--dry-run", "--json").stdout)["ids"] == ["as number"]
    run(OWNER)
    assert repo.state.get(OWNER, "key") == "zqvalue"
    assert run("--where", "user=7", "--yes").stdout == "Erased 1 session with 0 messages.\n"
    run(OWNER, "--yes")
    assert (ids(repo), b"zqvalue" in stored_bytes(path)) == (["as number"], False)
