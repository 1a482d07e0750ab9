import json
import pickle
import re
import zlib

import msgspec
import pytest

import tlstore
from tests.maintenance.files import KEY, churn, found, mark, sql, stored_bytes
from tests.messages import assistant, call, contents, result, user
from tlstore.maintenance import scrub
from tlstore.model.codec import digest
from tlstore.search import index

MASK = "[REDACTED]"


def fill(repo, secret):
    """Put a secret wherever a user's text can go."""
    text = f"see {secret} here"
    repo.create("a", model=text, metadata={"note": [text], text: 1, "other": 2})
    chat = repo.durable("a")
    chat.commit_turn("t1", [user(text), assistant(text + " long" * 2000)])
    chat.commit_turn("t2", [user("go"), call("c", arguments=json.dumps({"q": text})), result("c", text)])
    session = repo.load("a")
    staged = session.copy()
    staged.archive(through=session.messages[1].id, summary=text)
    repo.checkpoint_retrieval_window(session, staged)
    repo.fork("a", "fork")
    repo.rename("a", text)
    chat.append_draft("t3", text[:8])
    chat.append_draft("t3", text[8:])
    repo.tasks.set("a", [text], 1)
    repo.questions.ask("a", "q", {"ask": text})
    repo.questions.answer("a", "q", text)
    repo.inbox.deliver("a", user(text))
    repo.usage.append("a", {"note": text, "tokens": 3})
    repo.state.set("app", text, {"value": text})
    repo.records.put("a", "graph", {"k": msgspec.msgpack.encode([secret, {"n": 1}, text])})
    repo.create("child", parent_id="a")
    with repo.acquire("child", "run") as run:
        repo.loops.start("child", "start", {"steps": 3}, by="a", goal=text)
        run.loops.checkpoint(run.load("child"), run.loops.claim()[0])
    repo.search("here")


@pytest.mark.parametrize(
    ("secret", "text"), [(KEY, None), ("zqcanary-Zq7x", "zqcanary-Zq7x"), ('é"Zq7x\\/\n项', 'é"Zq7x\\/\n项')]
)
def test_scrub_reaches_every_table_and_leaves_no_byte(repo, path, secret, text):
    fill(repo, secret)
    preview = repo.scrub(text, dry_run=True)
    assert b"Zq7x" in stored_bytes(path)
    assert repo.scrub(text) == preview
    assert (preview.ids, preview.residue) == (["a", "fork", "child"], None)
    assert b"zq7x" not in stored_bytes(path).lower()
    masked, session = f"see {MASK} here", repo.load("a")
    assert (session.title, session.tasks, session.questions[0].answer) == (masked, [masked], masked)
    (key,) = repo.state.items("app")
    assert re.fullmatch(re.escape(masked) + "#[0-9a-f]+", key)
    assert session.metadata == {"note": [masked], key: 1, "other": 2}
    assert (session.messages[0].text, session.messages[0].archived) == (masked, True)
    assert repo.durable("a").drafts() == {"t3": masked}
    assert repo.state.items("app") == {key: {"value": masked}}
    assert msgspec.msgpack.decode(repo.records.get("a", "graph", ["k"])["k"]) == [MASK, {"n": 1}, masked]
    assert repo.check() == []
    assert repo.scrub(text) == ([], 0, None)


def test_caches_and_snapshots_elsewhere_follow_a_scrub(repo, path, spawn):
    repo.create("a", metadata={"note": "zqcanary"})
    chat = repo.durable("a")
    ids = chat.commit_turn("t", [user("my zqcanary")]).entry_ids
    stale = repo.load("a")
    chat.read_messages()
    assert spawn("import sys, tlstore; tlstore.open(sys.argv[1]).scrub('zqcanary')", path).wait() == 0
    assert contents(chat.read_messages()) == [f"my {MASK}"]
    assert chat.commit_turn("t", [user("my zqcanary")]).entry_ids == ids
    stale.messages.append(assistant("noted"))
    repo.save(stale)
    assert (contents(stale.messages), stale.metadata) == ([f"my {MASK}", "noted"], {"note": MASK})
    assert stale.context_epoch == 1
    assert b"zqcanary" not in stored_bytes(path)


@pytest.mark.parametrize("seed", range(4))
def test_no_copy_of_an_edited_or_removed_message_outlives_a_scrub(repo, path, seed):
    churn(repo, seed, steps=150)
    repo.search("anything")
    for number in range(3):
        repo.durable(f"s{number}").pop()
        assert repo.scrub(mark(number)).residue is None
        assert mark(number).encode() not in stored_bytes(path)
    assert repo.check() == []


def test_a_leased_session_is_reported_and_left_alone(repo):
    for id in ("busy", "idle"):
        repo.durable(id).append([user("zqcanary")])
    with repo.acquire("busy", "run"):
        scrubbed = repo.scrub("zqcanary")
    assert scrubbed.ids == ["idle"]
    assert "leased" in scrubbed.residue
    assert "'busy'" in scrubbed.residue
    assert repo.scrub("zqcanary") == (["busy"], 1, None)


@pytest.mark.parametrize(
    "store",
    [
        lambda repo: repo.create("id 4242"),
        lambda repo: repo.create("id 4242") and repo.delete("id 4242"),
        lambda repo: repo.durable("a").commit_turn("turn 4242", []),
        lambda repo: repo.durable("a").append([tlstore.Message(user("hi"), id="m4242")]),
        lambda repo: repo.durable("a").append([{"pin": 4242}]),
        lambda repo: repo.questions.ask("a", "q", "ok?", call_id="c4242"),
        lambda repo: repo.inbox.deliver("a", user("hi"), message_id="m4242"),
        lambda repo: repo.records.put("a", "graph", {"k4242": b""}),
        lambda repo: repo.state.set("user 4242", "k", 1),
    ],
)
def test_what_cannot_be_masked_is_reported_without_repeating_it(repo, store):
    repo.create("a")
    store(repo)
    assert "4242" not in repo.scrub("4242").residue
    assert repo.check() == []


def test_scrubbing_a_common_word_breaks_none_of_the_stores_own_structures(repo):
    repo.create("a")
    repo.questions.ask("a", "q", "is it pending?")
    repo.scrub("pending")
    repo.scrub("payload")
    (question,) = repo.questions.pending("a")
    assert (question.payload, question.state) == (f"is it {MASK}?", "pending")


def test_keys_that_mask_alike_keep_both_values(repo):
    repo.create("a", metadata={"zqcanary": 1, MASK: 2, "password": "hunter22"})
    repo.scrub("zqcanary")
    repo.scrub()
    assert list(repo.load("a").metadata.values()) == [1, 2, MASK]


def test_a_credential_that_only_its_key_marks_is_masked_in_a_record(repo):
    repo.create("a")
    repo.records.put(
        "a", "graph", {"k": msgspec.msgpack.encode({"password": "é" * 30, "api_key": "k", "country": "fr"})}
    )
    repo.scrub()
    stored = msgspec.msgpack.decode(repo.records.get("a", "graph", ["k"])["k"])
    assert stored == {"password": MASK, "api_key": MASK, "country": "fr"}


@pytest.mark.parametrize("key", ["db.password", "the_replica_of_the_orders_database_password"])
@pytest.mark.parametrize("size", [1, 40, 10_000])
def test_a_credential_in_a_record_is_masked_at_any_key_or_value_length(repo, key, size):
    repo.create("a")
    repo.records.put("a", "graph", {"k": msgspec.msgpack.encode([{key: "hunter22" * size}, [key, "hunter22"]])})
    repo.scrub()
    stored = msgspec.msgpack.decode(repo.records.get("a", "graph", ["k"])["k"])
    assert stored == [{key: MASK}, [key, MASK]]


def test_a_record_string_that_only_follows_a_secret_name_is_kept(repo):
    numbers = [0, -1, 200, -200, 1 << 20, 1 << 40, 0.5, None, True, b"\0" * 300]
    value = {"numbers": numbers * 2, "name": "reset_password", "args": {}, "required": ["password", "email"]}
    wrapped = msgspec.msgpack.Ext(5, msgspec.msgpack.encode(value))
    raw = msgspec.msgpack.encode([value, wrapped, value])
    repo.create("a")
    repo.records.put("a", "graph", {"k": raw})
    assert repo.scrub() == ([], 0, None)


@pytest.mark.parametrize("text", [None, "hunter22"])
@pytest.mark.parametrize("pack", [pickle.dumps, lambda value: zlib.compress(json.dumps(value).encode())])
def test_a_record_that_cannot_be_opened_stays_whole_and_is_reported(repo, pack, text):
    raw = pack({"password": "hunter22"})
    repo.create("a")
    repo.records.put("a", "graph", {"k": raw})
    assert "compressed, pickled" in repo.scrub(text).residue
    assert repo.records.get("a", "graph", ["k"]) == {"k": raw}


@pytest.mark.parametrize(
    ("raw", "expected"),
    [
        (msgspec.msgpack.encode({"n": 49, "s": "a1"}), msgspec.msgpack.encode({"n": 49, "s": f"a{MASK}"})),
        (b'{"n": 1, "s": "\\u0031"}', b'{"n": "[REDACTED]", "s": "[REDACTED]"}'),
        (b"5:pin 1", b"5:pin *"),
        (b"\x89PNG\r\n\x1a\n1111", b"\x89PNG\r\n\x1a\n1111"),
    ],
    ids=["msgpack", "json", "text", "image"],
)
def test_a_record_stays_valid_in_its_format(repo, raw, expected):
    repo.create("a")
    repo.records.put("a", "graph", {"k": raw})
    assert (repo.scrub("1").residue is None) == (b"1" not in expected)
    assert repo.records.get("a", "graph", ["k"]) == {"k": expected}


def test_an_installed_adapter_opens_the_records_of_its_own_spaces(repo, path, tmp_path, spawn):
    (tmp_path / "zipped.py").write_text(
        "import zlib\n"
        "class Records:\n"
        "    def masked(self, space, key, raw, masker, scan):\n"
        "        return zlib.compress(masker.text(zlib.decompress(raw).decode()).encode())\n"
    )
    (info := tmp_path / "zipped-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: zipped\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[tlstore.records]\nzip = zipped:Records\n")
    repo.create("a")
    repo.records.put("a", "zip.notes", {"k": zlib.compress(b"I am Bob")})
    source = (
        "import sys, tlstore; sys.path.append(sys.argv[2]); assert not tlstore.open(sys.argv[1]).scrub('Bob').residue"
    )
    assert spawn(source, path, tmp_path).wait() == 0
    assert zlib.decompress(repo.records.get("a", "zip.notes", ["k"])["k"]) == b"I am [REDACTED]"


def test_nothing_that_a_scrub_leaves_can_confirm_a_guess(repo, path):
    said, waiting, checkpointed = user("PIN 4821x"), user("again 4821x"), tlstore.Message(user("early 4821x"))
    repo.create("a", metadata={"4821x": 1})
    repo.durable("a").commit_turn("t", [said])
    repo.durable("a").append([checkpointed])
    repo.durable("a").commit_turn("adopting", [checkpointed])
    repo.inbox.deliver("a", said, message_id="admitted")
    with repo.acquire("a", "run") as run:
        run.inbox.admit(run.load("a"))
    repo.inbox.deliver("a", waiting, message_id="pending")
    repo.backup(path.with_name("twin.db"))
    repo.scrub("4821x")
    for guess in ("4821x", said, [said], waiting, [checkpointed.to_dict()]):
        assert digest(guess) not in stored_bytes(path)
    with tlstore.open(path.with_name("twin.db")) as twin:
        twin.scrub("4821x")
        assert twin.load("a").metadata.keys() != repo.load("a").metadata.keys()
    repo.durable("a").commit_turn("t", [said])
    repo.inbox.deliver("a", waiting, message_id="pending")
    assert len(repo.inbox.pending("a")) == 1
    assert b"4821x" not in stored_bytes(path)


def test_scrubbed_text_cannot_be_guessed_from_a_closed_question_or_cancelled_input(repo, path):
    repo.durable("a").append([user("my pin is 4821x")])
    repo.questions.ask("a", "q", "Is it 4821x?")
    repo.questions.cancel("a", "q")
    repo.inbox.deliver("a", user("4821x"), message_id="m")
    repo.inbox.cancel("a", "m")
    guesses = [digest(["Is it 4821x?", None, False]).hex().encode(), digest(user("4821x"))]
    assert all(guess in stored_bytes(path) for guess in guesses)
    assert repo.scrub("4821x").residue is None
    assert not any(guess in stored_bytes(path) for guess in guesses)
    assert repo.questions.ask("a", "q", "Another question")
    assert repo.check() == []


def test_a_value_that_masks_would_make_too_large_is_reported(repo):
    repo.create("a", metadata={"k": "q " * (1 << 20)})
    assert "size limit" in repo.scrub("q").residue
    assert repo.check() == []


def test_scrub_can_be_narrowed_and_works_where_writers_need_a_lease(repo, path):
    for id in ("a", "b"):
        repo.durable(id).append([user("zqcanary")] * 500)
    with tlstore.open(path, require_lease=True) as strict:
        assert strict.scrub("zqcanary", id="a") == (["a"], 500, None)
        with pytest.raises(tlstore.SessionBusy):
            strict.durable("a").append([user("unleased")])
    assert set(found(repo, "zqcanary")) == {"b"}
    assert repo.load("a").context_epoch == 1


def test_a_scrub_in_a_transaction_purges_after_the_commit(repo, path):
    repo.durable("a").append([user("zqcanary")])
    repo.search("zqcanary")
    with repo.transaction():
        assert "transaction" in repo.scrub("zqcanary").residue
    assert b"zqcanary" not in stored_bytes(path)


def test_a_damaged_row_is_reported_and_the_rest_scrubbed(repo, path):
    repo.durable("a").append([user("zqcanary"), user("zqcanary too")])
    sql(path, "UPDATE messages SET body = '{zqcanary' WHERE body LIKE '%too%'")
    scrubbed = repo.scrub("zqcanary")
    assert scrubbed.values == 1
    assert "damaged" in scrubbed.residue


@pytest.mark.parametrize("text", ["", b"x", 7])
def test_scrub_refuses_text_that_is_not_a_string(repo, text):
    with pytest.raises(tlstore.InvalidInput):
        repo.scrub(text)


def test_a_catch_up_that_read_before_a_scrub_does_not_bring_the_text_back(repo, path, monkeypatch):
    repo.durable("a").append([user("zqcanary")])
    texts = index.IndexBatch.texts

    def meddle(batch):
        monkeypatch.setattr(index.IndexBatch, "texts", texts)
        # The scrub commits, and the search goes on before the scrub's purge has reached the index.
        with monkeypatch.context() as patch:
            patch.setattr("tlstore.search.stale.remove_deleted_text", lambda *_, **__: None)
            assert repo.scrub("zqcanary").values == 1
        return texts(batch)

    monkeypatch.setattr(index.IndexBatch, "texts", meddle)
    repo.search("anything")
    assert b"zqcanary" not in stored_bytes(path)


@pytest.mark.parametrize(
    ("given", "stored"),
    [
        ("zqcolour", "zq\x1b[01;31m\x1b[Kcolour"),
        ("zqcolour", "z\x1b[1mqcol\x1b[0mour and zqcolour"),
        ("Zqjos\u00e9", "Zqjose\u0301"),
        ("Zqjose\u0301", "Zqjos\u00e9"),
    ],
)
def test_a_text_is_scrubbed_wherever_a_person_would_read_it(repo, path, given, stored):
    chat = repo.durable("s")
    chat.append([user(f"see {stored}."), call("c", arguments=json.dumps({"q": stored})), result("c", stored)])
    repo.rename("s", stored)
    assert repo.search(given)
    assert repo.scrub(given).residue is None
    assert chat.transcript()[0].content.startswith(f"see {MASK}")
    assert json.loads(chat.transcript()[1].tool_calls[0].arguments)["q"].startswith(MASK)
    assert not repo.search(given)
    assert not any(part in stored_bytes(path) for part in (b"qjos", b"qcol", b"Kcolour"))


def test_a_message_that_is_edited_while_a_scrub_waits_for_the_lock_keeps_its_edit(repo, monkeypatch):
    def edit_first(*arguments, search=scrub._Scrub._search):
        keys, last = search(*arguments)
        if keys:
            session.messages[0] = session.messages[0].replace(content="new walrus")
            repo.save(session)
        return keys, last

    chat = repo.durable("edited")
    chat.append([user("old walrus")])
    session = chat.session()
    monkeypatch.setattr(scrub._Scrub, "_search", edit_first)
    repo.scrub("walrus")
    assert chat.read_messages() == [user("new [REDACTED]")]
