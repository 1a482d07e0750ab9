import base64
import json
import random

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import tlstore
from tests.maintenance.files import KEY, churn, found, mark, sql, stored_bytes
from tests.messages import assistant, call, result, user
from tests.sql import traced
from tlstore.search import index as indexing

HOLD_THE_LOCK = """
    import sys, tlstore
    with tlstore.open(sys.argv[1]) as repo, repo.transaction():
        print("held")
        input()
"""


@pytest.mark.parametrize(
    ("text", "query"),
    [
        ("I don't know", "don't"),
        ("open src/a.py now", "src/a.py"),
        ("mail a@b today", "a@b"),
        ("about 50% done", "50%"),
        ("never rm -rf it", "rm -rf"),
        ("this AND that", "AND"),
        ("stay near( home)", "NEAR( home"),
        ('say "hello"', '"hello'),
        ("a column:value* b", "column:value*"),
        ("这个项目很好", "项目"),
        ("这个项目很好", "好"),
        ("用Python写", "python"),
        ("これはデータです", "データ"),
        ("프로젝트가 좋다", "프로젝트"),
        ("ภาษาไทยง่าย", "ไทย"),
        ("Crème BRÛLÉE", "creme brulee"),
        ("cafe", "CAFÉ"),
        ("Straße", "STRASSE"),
        ("καλημέρα", "ΚΑΛΗΜΕΡΑ"),
        ("ship it🚀", "🚀"),
        ("before\0after \ud83d end", "after\0\ud83d"),
    ],
)
def test_a_literal_query_finds_its_message_alone(repo, text, query):
    ids = repo.durable("a").append([user("unrelated 目项 src b"), user(text)]).entry_ids
    (hit,) = repo.search(query)
    assert (hit.session_id, hit.entry_id, hit.role, hit.snippet) == ("a", ids[1], "user", text)


@pytest.mark.parametrize(
    ("query", "holding", "lacking"),
    [
        ("50%", "up 50% today", "50 50 of 150%"),
        ("a@b", "mail A@B.", "a b, a@bc"),
        ("C++", "in c++17", "plan c, abc++"),
        ("rm -rf", "rm -rf /", "rm rf"),
        ("don't", "I don\u2019t", "don t"),
        ("=>", "x=>y", "x = y > z"),
        ("项目#1", "这个项目#1好", "项目 1"),
    ],
)
def test_punctuation_in_a_word_must_be_in_the_message(repo, path, query, holding, lacking):
    repo.durable("holding").append([user(holding + " filler" * 30)])
    repo.durable("lacking").append([user(lacking)] * 30)
    with tlstore.open(path, readonly=True) as reader:
        for store in (reader, repo, reader):
            assert found(store, query) == found(store, query, limit=1) == ["holding"]
            assert found(store, query, id="lacking") == []


@pytest.mark.parametrize("query", ['"flaky test"', "flaky test?"])
def test_quotes_and_the_end_of_a_sentence_only_rank(repo, query):
    repo.durable("as typed").append([user(query + " filler" * 30)])
    repo.durable("bare").append([user("flaky test")])
    assert found(repo, query) == ["as typed", "bare"]


def test_every_word_must_match_and_operators_are_words(repo):
    repo.durable("a").append([user("apples"), user("pears")])
    for query in ("apples pears", "apples OR pears", "app*", '"', "", "  ", "-"):
        assert repo.search(query) == []


def test_any_query_is_safe_and_finds_itself():
    @given(st.text(st.characters(exclude_categories=()) | st.sampled_from(list("\"'*^:(){}-+ \0AND")), max_size=24))
    @example("\uffff\ud800")
    def run(query):
        (id,) = chat.append([user(f"anchor {query}")]).entry_ids
        repo.search(query)
        assert [hit.entry_id for hit in repo.search(f"anchor {query}")] == [id]
        chat.pop()

    with tlstore.open(":memory:") as repo:
        chat = repo.durable("a")
        run()
        assert repo.check() == []


@pytest.mark.parametrize("arguments", [{"query": None}, {"query": "x" * 5000}, {"limit": -1}, {"id": 3}])
def test_search_refuses_bad_arguments(repo, arguments):
    with pytest.raises(tlstore.InvalidInput):
        repo.search(**{"query": "x", **arguments})


def test_keys_signatures_and_base64_are_not_indexed(repo):
    data = base64.b64encode(random.Random(1).randbytes(600)).decode()
    blocks = [
        {"type": "thinking", "thinking": "pondering", "signature": "sealedword"},
        {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}},
    ]
    repo.durable("a").append([assistant(blocks), call("c", "weather", '{"town": "Oslo"}'), result("c", "sleet")])
    assert [len(repo.search(word)) for word in ("pondering", "weather", "oslo", "sleet")] == [1, 1, 1, 1]
    for word in ("sealedword", data, "town", "content", "signature"):
        assert repo.search(word) == []


def test_credentials_are_neither_shown_nor_indexed(repo, path):
    repo.durable("a").append([user(f"deploy with {KEY}"), call("c", "deploy", json.dumps({"password": "hunter22"}))])
    repo.rename("a", f"about {KEY}")
    hits = repo.search("deploy")
    assert len(hits) == 2
    assert "Zq7x" not in repr(hits)
    assert "hunter22" not in repr(hits)
    assert repo.search(KEY) == repo.search("hunter22") == []
    assert KEY[7:].lower().encode() not in stored_bytes(path)


def test_hits_are_ranked_limited_and_narrowed(repo):
    repo.durable("dense").append([user("otter otter otter")])
    repo.durable("sparse").append([user("otter " + "filler " * 50)])
    assert found(repo, "otter") == ["dense", "sparse"]
    assert found(repo, "otter", limit=1) == ["dense"]
    assert found(repo, "otter", id="sparse") == ["sparse"]
    with pytest.raises(tlstore.NotFound):
        repo.search("otter", id="nobody")


@pytest.mark.parametrize("filler", ["scatter ", "很长的文字", "éßﬁ "])
def test_a_snippet_shows_the_match_in_a_long_message(repo, filler):
    repo.durable("a").append([user(filler * 3000 + " the\nCAT sat " + filler * 3000)])
    (hit,) = repo.search("cat")
    assert "the CAT sat" in hit.snippet
    assert len(hit.snippet) < 200


def test_search_follows_edits_insertions_archives_rewinds_and_forks(repo):
    ids = repo.durable("a").append([user("one"), assistant("two"), user("three"), assistant("four")]).entry_ids
    assert found(repo, "one") == ["a"]
    session = repo.load("a")
    session.messages[0] = session.messages[0].replace(content="uno")
    session.messages.insert(1, user("between"))
    repo.save(session)
    assert (found(repo, "one"), found(repo, "uno"), found(repo, "between")) == ([], ["a"], ["a"])
    staged = session.copy()
    staged.archive(through=ids[1], summary="recap")
    repo.checkpoint_retrieval_window(session, staged)
    repo.fork("a", "b")
    repo.rewind("a", before=ids[3])
    assert sorted(found(repo, "two")) == sorted(found(repo, "recap")) == ["a", "b"]
    assert found(repo, "four") == ["b"]
    assert repo.check() == []


def test_a_new_session_inherits_nothing_from_the_one_whose_number_it_takes(repo, path, monkeypatch):
    repo.durable("a").append([user("old words")])
    repo.search("old")
    monkeypatch.setattr("tlstore.maintenance.delete.purge", lambda *_, **__: None)  # As if the process died here.
    repo.delete("a")
    repo.durable("b").append([user("new words")])
    with tlstore.open(path, readonly=True) as reader:
        assert (found(reader, "old"), found(reader, "new")) == ([], ["b"])
    assert repo.check() == []
    assert (found(repo, "old"), found(repo, "words")) == ([], ["b"])


@pytest.mark.parametrize("seed", range(3))
def test_small_batches_and_readers_that_cannot_write_agree_with_the_transcripts(repo, path, seed, monkeypatch):
    monkeypatch.setattr("tlstore.search.index.BATCH_BYTES", 2000)
    churn(repo, seed, sessions=3, steps=60)
    repo.search("anything")
    for id in ("s0", "s1", "s2"):
        session = repo.load(id)
        session.messages[::2] = [old.replace(content=f"{old.text} shared") for old in session.messages[::2]]
        del session.messages[0]
        session.messages += [user(f"shared {mark(9)} " * 40) for _ in range(9)]
        repo.save(session)
    expected = {
        message.id for id in ("s0", "s1", "s2") for message in repo.load(id).messages if "shared" in message.text
    }
    with tlstore.open(path, readonly=True) as reader:
        for store in (reader, repo, reader):
            hits = store.search("shared", limit=1000)
            assert sorted(hit.entry_id for hit in hits) == sorted(expected)
            assert store.check() == []


def test_a_readonly_search_writes_nothing(repo, path):
    repo.durable("a").append([user("walrus")])
    repo.durable("b").append([user("walrus")])
    with tlstore.open(path, readonly=True) as reader:
        assert found(reader, "walrus", id="a") == ["a"]
        assert not reader.stats().search_indexed


def test_search_finds_new_messages_while_another_process_holds_the_lock(repo, path, spawn):
    repo.durable("a").append([user("walrus")])
    repo.search("walrus")
    repo.durable("b").append([user("walrus")])
    assert spawn(HOLD_THE_LOCK, path).stdout.readline() == "held\n"
    assert sorted(found(repo, "walrus")) == ["a", "b"]


def test_search_in_a_transaction_sees_its_writes_and_keeps_none_of_them(repo):
    repo.search("walrus")
    with pytest.raises(KeyError), repo.transaction():
        repo.durable("a").append([user("walrus")])
        assert found(repo, "walrus") == ["a"]
        raise KeyError
    assert found(repo, "walrus") == []


def test_others_write_between_the_batches_of_a_catch_up(repo, path, monkeypatch):
    repo.durable("a").append([user(f"word {n}") for n in range(4500)])
    repo.durable("doomed").append([user("zqcanary")])
    texts, sizes = indexing.IndexBatch.texts, []

    def meddle(batch):
        sizes.append(len(prepared := texts(batch)))
        if len(sizes) < 3:
            other.durable("b").append([user("latecomer")])
        if any("zqcanary" in each.text for each in prepared):
            other.delete("doomed")
        return prepared

    with tlstore.open(path, timeout=0) as other:
        monkeypatch.setattr(indexing.IndexBatch, "texts", meddle)
        assert found(repo, "latecomer") == ["b", "b"]
    assert max(sizes) <= 2 * indexing.BATCH_ROWS
    assert b"zqcanary" not in stored_bytes(path)


def test_an_indexed_search_runs_the_same_statements_in_a_store_of_any_size(repo):
    def statements():
        repo.search("walrus")
        with traced() as trace:
            assert found(repo, "walrus") == ["a"]
        return trace.statements

    repo.durable("a").append([user("walrus")])
    small = statements()
    for number in range(100):
        repo.durable(f"s{number}").append([user("filler")] * 10)
    assert statements() == small
    assert "BEGIN IMMEDIATE" not in small


@pytest.mark.parametrize(
    "damage",
    [
        "DELETE FROM search_data WHERE id > 10",
        "UPDATE search_data SET block = x'ffffffffffffffffff'",
        "DROP TABLE search_config",
        "DROP TABLE search_rows",
        "DROP TABLE search_words",
        "DELETE FROM search_words",
        "UPDATE search_words SET words = substr(words, 1, 9)",
        "DROP TABLE search_marks",
        "DROP TABLE search",
        "DELETE FROM search_marks",
        "UPDATE search_rows SET digest = x'00'",
        "DELETE FROM search_rows WHERE at >> 32 = 1",
        "INSERT INTO search (search, rowid, text) VALUES ('delete', 1, 'walrus')",
        "INSERT INTO search (rowid, text) VALUES (3, 'ghost')",
        "UPDATE search_state SET revision = 1000",
        "DELETE FROM search_state",
        "DROP TABLE search_state",
    ],
)
@pytest.mark.parametrize("mend", ["rebuild", "delete"])
def test_a_damaged_index_fails_no_write_and_is_reported_and_mended(path, damage, mend):
    with tlstore.open(path, durability="process") as repo:
        repo.durable("a").append([user("walrus")])
        repo.durable("b").append([user("zqcanary")])
        repo.search("walrus")
    sql(path, damage)
    with tlstore.open(path, durability="process") as repo:
        repo.durable("c").append([user("walrus")])
        assert {problem.kind for problem in repo.check()} == {"search"}
        if mend == "delete":
            assert repo.delete("b") == (["b"], 1, [], None)
            assert b"zqcanary" not in stored_bytes(path)
        repo.search("walrus")
        assert repo.check(rebuild_index=True) == []
        assert sorted(found(repo, "walrus")) == ["a", "c"]
        repo.delete("b")
        assert b"zqcanary" not in stored_bytes(path)


def test_real_transcripts_are_searchable(repo, real_data):
    with open(real_data / "chats.jsonl", encoding="utf-8") as lines:
        for number, line in zip(range(10), lines, strict=False):
            repo.durable(f"s{number}").append(json.loads(line)["messages"])
    for summary in repo.list():
        message = next(message for message in repo.load(summary.id).messages if message.role == "user")
        hits = repo.search(" ".join(message.text.split()[:8]), id=summary.id, limit=1000)
        assert message.id in [hit.entry_id for hit in hits]
    assert repo.check() == []
