"""`list` and `count`: filters, orders, summaries and their cost."""

import asyncio
import shutil

import pytest

import tlstore
from tests.format import sample
from tests.maintenance.files import KEY, sql
from tests.messages import assistant, call, result, system, user
from tests.model import histories
from tests.sql import traced
from tests.transcript.disk import all_bytes, pages_written
from tlstore import InvalidInput, PersistencePolicy, transfer

DIALECTS = [kind() for kind in vars(histories).values() if isinstance(kind, type) and hasattr(kind, "say")]


def ids(repo, **filters):
    found = [one.id for one in repo.list(limit=10_000, **filters)]
    assert repo.count(**filters) == len(found)
    return sorted(found)


def preview(repo):
    return repo.list()[0].preview


@pytest.mark.parametrize(
    ("wanted", "expected"),
    [
        (1, ["int", "list", "long list"]),
        (1.0, ["float"]),
        (True, ["bool"]),
        ("1", ["text"]),
        (None, ["absent", "list", "null"]),
        (float("nan"), ["nan"]),
        ("x" * 5000, ["long text"]),
        ("\ud800\0'", ["odd"]),
        (1 << 70, ["huge"]),
        ("none of them", []),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_where_matches_type_for_type_at_any_size(repo, wanted, expected):
    stored = {"int": 1, "float": 1.0, "bool": True, "text": "1", "null": None, "list": [1, None], "dict": {"k": 1}}
    stored |= {"nested": [[1]], "empty": [], "nan": float("nan"), "odd": "\ud800\0'", "huge": 1 << 70}
    stored |= {"long list": list(range(3000)), "long text": "x" * 5000, "other long text": "x" * 5001}
    for id, value in stored.items():
        repo.create(id, metadata={"k\udc00": value})
    repo.create("absent", metadata={"other": 1})
    assert ids(repo, where={"k\udc00": wanted}) == expected
    assert repo.check() == []


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("CAFE", ["a", "b"]),
        ("fé s", ["a"]),
        ("strasse", ["a"]),
        ("%", ["b"]),
        ("_", []),
        ("京", ["c"]),
        ("", [*"abcd"]),
    ],
)
def test_title_matches_a_part_in_any_case_or_accent(repo, text, expected):
    for id, title in {"a": "Cafe\u0301 Straße", "b": "100% CAFÉ", "c": "東京へ", "d": None}.items():
        repo.create(id)
        repo.rename(id, title)
    assert ids(repo, title=text) == expected


@pytest.mark.parametrize(
    "arguments",
    [
        {"where": "user"},
        {"where": {"k": [1]}},
        {"where": {"k": {}}},
        {"where": {1: 1}},
        {"where": {str(n): n for n in range(2000)}},
        {"status": "busy"},
        {"status": ["idle"]},
        {"title": 7},
        {"prefix": 7},
        {"metadata_keys": "folder"},
        {"metadata_keys": [7]},
        {"order": "message", "cursor": 7},
    ],
    ids=lambda arguments: str(arguments)[:30],
)
def test_a_bad_listing_argument_is_refused_by_name(store, arguments):
    with pytest.raises(InvalidInput, match=[*arguments][-1]):
        store.list(**arguments)


def test_a_hundred_conditions_are_allowed(repo):
    metadata = {str(n): n for n in range(100)}
    repo.create("s", metadata=metadata)
    assert [one.id for one in repo.list(where=metadata, order="message")] == ids(repo, where=metadata) == ["s"]


def test_a_summary_has_only_the_asked_keys_as_its_own_copy_and_can_be_hashed(repo):
    repo.create("s", metadata={"tags": ["a"], "null": None, "other": 1})
    repo.list(metadata_keys=["tags"])[0].metadata["tags"].append("b")
    (summary,) = repo.list(metadata_keys=iter(["tags", "null", "absent"]))
    assert summary.metadata == {"tags": ["a"], "null": None}
    assert repo.list()[0].metadata == {} and summary in {summary}


@pytest.mark.parametrize("dialect", DIALECTS, ids=lambda dialect: type(dialect).__name__)
def test_the_preview_is_the_last_text_of_a_person_or_the_assistant(repo, chat, dialect):
    chat.append([dialect.user("What is\n the weather?"), *dialect.calls("c"), *dialect.results("c")])
    assert preview(repo) == "What is the weather?"
    chat.append([dialect.say("Wet"), system("Be brief"), {"unknown": "body"}])
    assert preview(repo) == "Wet"


@pytest.mark.parametrize("lead", ["", "a " * 75, " " * 4080, " " * 50_000], ids=len)
def test_the_preview_shows_no_part_of_a_credential(repo, chat, lead):
    chat.append([user(f"{lead}{KEY} {'word ' * 100}")])
    assert KEY[:6] not in preview(repo) and len(preview(repo)) == 160


def test_a_scrub_leaves_its_text_in_no_preview_index_or_file(repo, other, path):
    repo.create("s", metadata={"zqcanary": 1, "k": "zqcanary"})
    repo.durable("s").append([user("say zqcanary")])
    assert preview(other) == "say zqcanary"
    repo.scrub("zqcanary")
    assert preview(repo) == preview(other) == "say [REDACTED]"
    assert ids(other, where={"k": "zqcanary"}) == ids(other, where={"zqcanary": 1}) == []
    assert ids(other, where={"k": "[REDACTED]"}) == ["s"]
    assert b"zqcanary" not in all_bytes(path) and repo.check() == []


def test_a_preview_seen_in_a_transaction_goes_with_its_rollback(repo, chat):
    with pytest.raises(KeyError), repo.transaction():
        chat.append([user("undone")])
        assert preview(repo) == "undone"
        raise KeyError
    chat.append([user("kept")])
    assert preview(repo) == "kept"


def test_a_damaged_message_hides_no_session_from_the_listing(repo, chat, path):
    chat.append([user("text")])
    sql(path, "UPDATE messages SET body = '{'")
    assert [(one.id, one.preview) for one in repo.list()] == [("s", None)]


def test_a_redacting_repository_finds_a_key_that_it_masked_and_indexes_its_forks_as_stored(repo, path):
    repo.create("plain", metadata={"k": KEY})
    with tlstore.open(path, policy=PersistencePolicy(redact_secrets=True)) as strict:
        strict.create("s", metadata={KEY: 1})
        strict.fork("plain", "fork")
        assert [one.metadata for one in strict.list(where={KEY: 1}, metadata_keys=[KEY])] == [{KEY: 1}]
    assert ids(repo, where={"k": "[REDACTED]"}) == ["fork"] and repo.check() == []


@pytest.mark.parametrize("readonly", [False, True])
def test_an_upgraded_store_has_its_times_previews_and_index(path, readonly):
    shutil.copyfile(sample.FOLDER / "format-1.db", path)
    with tlstore.open(path, readonly=readonly) as repo:
        found, indexed = repo.list(order="message"), 0
        for one in found:
            session = repo.load(one.id)
            assert one.last_message_at == (session.messages[-1] if session.messages else session).created_at
            for key, value in session.metadata.items():
                if not isinstance(value, list | dict):
                    assert one.id in ids(repo, where={key: value})
                    indexed += 1
        assert indexed and any(one.preview for one in found) and len(found) == repo.count()


def test_an_import_that_extends_a_session_moves_it_in_the_listing(repo, chat, tmp_path):
    with tlstore.open(tmp_path / "copy.db") as copy:
        for text in ("first", "second"):
            repo.update("s", lambda session, text=text: session.metadata.update(k=text))
            chat.append([user(text)])
            transfer.export(repo, tmp_path / f"{text}.jsonl")
            transfer.import_paths(copy, tmp_path / f"{text}.jsonl")
            (found,) = copy.list(where={"k": text})
            assert (found.preview, found.last_message_at) == (text, chat.transcript()[-1].timestamp)
        assert copy.check() == []


@pytest.mark.parametrize(
    "damage",
    [
        "UPDATE sessions SET last_message_at = 1",
        "DELETE FROM metadata_index",
        "UPDATE metadata_index SET term = 1",
        "INSERT INTO metadata_index VALUES (1, 'gone', 1)",
    ],
)
def test_check_finds_a_wrong_listing_entry(repo, path, damage):
    repo.create("s", metadata={"user": "u1"})
    sql(path, damage)
    assert [(problem.kind, problem.session_id) for problem in repo.check()] == [("listing", "s")]


def test_a_stray_index_row_never_shows_another_tenants_session(repo, path):
    repo.create("mine", metadata={"user": "u1"})
    repo.create("theirs", metadata={"user": "u2"})
    sql(path, "INSERT INTO metadata_index SELECT 2, key, term FROM metadata_index WHERE sid = 1")
    assert ids(repo, where={"user": "u1"}) == ["mine"]


def fill(repo, first, last):
    with repo.transaction():
        for number in range(first, last):
            repo.create(f"s{number}", metadata={"app": "chat", "user": f"u{number // 60}", "team": [number // 60]})
            repo.durable(f"s{number}").append([user("hello")])


def steps(repo, query):
    """How many instructions SQLite runs for a call, in hundreds."""
    ticks = []

    def counted(tx):
        tx.connection.set_progress_handler(lambda: ticks.append(1) or False, 100)
        query()
        tx.connection.set_progress_handler(None)

    query()
    with repo.transaction():
        repo._access.read(counted)
    return len(ticks)


def test_a_page_and_a_tenants_count_take_no_more_steps_in_a_larger_store(repo):
    tenants = [{"user": "u1"}, {"app": "chat", "user": "u1"}, {"hidden": None, "user": "u1"}, {"team": 1}]
    pages = [*tenants, {}, {"app": "chat"}, {"hidden": None}]

    def costs():
        found = [steps(repo, lambda w=where: repo.list(where=w, order="message")) for where in pages]
        return found + [steps(repo, lambda w=where: repo.count(where=w)) for where in tenants]

    fill(repo, 0, 768)
    small = costs()
    fill(repo, 768, 3840)
    assert [0 < large <= 1.3 * cost for cost, large in zip(small, costs(), strict=True)] == [True] * len(small)


def test_commits_to_a_session_in_use_write_no_page_of_the_order_index(repo, chat, path):
    fill(repo, 0, 400)
    for _ in range(2):
        chat.append([user("back in use")])
    # The message, the turn, the header and the change feed.
    assert min(pages_written(path, lambda id=id: chat.commit_turn(id, [user("x")])) for id in "abc") == 4


def test_a_listing_reads_only_the_messages_that_its_previews_need(repo, chat):
    chat.append([user("old")] * 100 + [assistant("last words")])
    with traced() as trace:
        assert preview(repo) == preview(repo) == "last words"
        assert trace.fetched('"role"') == 1
        chat.append([call("c"), result("c")])
        assert preview(repo) == "last words"
        assert trace.fetched('"role"') == 3


def test_a_large_metadata_value_adds_one_index_row_at_most(repo, path):
    repo.create("s", metadata={"list": list(range(100_000)), "text": "x" * 100_000, "dict": {"a": 1}})
    assert sql(path, "SELECT key FROM metadata_index") == [("list",), ("text",)]


async def awaited_listing(path):
    async with tlstore.aio.open(path) as repo:
        return await repo.list(where={"k": 1}, order="message", metadata_keys=["k"]), await repo.count(where={"k": 1})


def test_list_and_count_give_the_same_when_awaited(store, path):
    store.create("t", metadata={"k": 1})
    assert asyncio.run(awaited_listing(path)) == (store.list(where={"k": 1}, metadata_keys=["k"]), 1)
