"""The policy covers every write path."""

import pytest

import tlstore
from tests.messages import assistant, call, contents, result, system, user
from tests.transcript.disk import all_bytes
from tlstore import PersistencePolicy

CANARY = "Zq8Xw3Lm9Tb2Vc7Rn4Hy6Kd1Pf5Gs0Ja"
KEY = f"sk-ant-api03-{CANARY}"
DASHES = "-" * 5
SECRETS = [
    KEY,
    f"Authorization: Bearer {CANARY}",
    f"postgres://admin:{CANARY}@db.example/app",
    f"{DASHES}BEGIN PRIVATE KEY{DASHES}\n{CANARY * 2}\n{DASHES}END PRIVATE KEY{DASHES}",
]
THOUGHT = {"type": "reasoning", "id": "rs_1", "summary": [{"type": "summary_text", "text": CANARY}]}


@pytest.fixture
def repo(path):
    with tlstore.open(path, policy=PersistencePolicy(redact_secrets=True, keep_reasoning=False)) as repository:
        yield repository


def rewrite(repo, method, change):
    base = repo.load("s")
    staged = base.copy()
    change(staged)
    getattr(repo, method)(base, staged)


def edit_first(session, text):
    session.messages[0] = session.messages[0].replace(content=text)


WRITES = {
    "turn": lambda repo, text: repo.durable("s").commit_turn("t", [user(text), THOUGHT], PersistencePolicy()),
    "append": lambda repo, text: repo.durable("s").append([tlstore.Message(user(text))]),
    "save": lambda repo, text: repo.update("s", lambda s: s.messages.extend([user(text), THOUGHT])),
    "insert": lambda repo, text: repo.update("s", lambda s: s.messages.insert(0, user(text))),
    "edit": lambda repo, text: repo.update("s", lambda s: edit_first(s, text)),
    "metadata": lambda repo, text: repo.update("s", lambda s: s.metadata.update({"k": [text], text: 1})),
    "named secret": lambda repo, text: repo.update("s", lambda s: s.metadata.update(password=CANARY)),
    "title": lambda repo, text: repo.update("s", lambda s: setattr(s, "title", text)),
    "rename": lambda repo, text: repo.rename("s", text),
    "create": lambda repo, text: repo.create("new", model=text, metadata={"k": text}),
    "first save": lambda repo, text: repo.save(tlstore.Session("new", metadata={"k": text}, messages=[user(text)])),
    "summary": lambda repo, text: rewrite(
        repo, "checkpoint_retrieval_window", lambda s: s.archive(s.messages[1].id, text)
    ),
    "prompt": lambda repo, text: rewrite(repo, "checkpoint_prompt_rewrite", lambda s: edit_first(s, text)),
    "rejection": lambda repo, text: rewrite(
        repo, "checkpoint_manual_archive_rejection", lambda s: s.reject_archive_request("c", text)
    ),
    "abort": lambda repo, text: repo.durable("s").abort_turn("t", text),
    "draft": lambda repo, text: [repo.durable("s").append_draft("t", text[i : i + 7]) for i in range(0, len(text), 7)],
}


@pytest.mark.parametrize("write", WRITES)
def test_no_credential_reaches_any_file(path, repo, chat, write):
    chat.append([system("rules"), user("a"), call("c", "archive_context"), result("c")])
    WRITES[write](repo, " and ".join(SECRETS) + " end.")
    stored = all_bytes(path)
    assert not [piece for i in range(len(CANARY) - 6) if (piece := CANARY[i : i + 7]).encode() in stored]
    assert (b"[REDACTED]" in stored) == (write != "abort")


def test_redaction_leaves_everything_else_alone(path, chat):
    plain = user("task-list disk-usage max_tokens=100 da39a3ee5e6b4b0d3255bfef95601890afd80709") | {"max_tokens": 5}
    chat.commit_turn("t", [plain, user(f"use {KEY} now")])
    assert chat.read_messages() == [plain, user("use [REDACTED] now")]
    assert not chat.commit_turn("t", [plain, user(f"use {KEY} now"), THOUGHT]).newly_committed
    signed = assistant([{"type": "thinking", "thinking": "hm", "signature": KEY}, {"type": "text", "text": "Hi"}])
    with tlstore.open(path, policy=PersistencePolicy(redact_secrets=True)) as repo:
        repo.durable("signed").append([signed])
        assert repo.durable("signed").read_messages() == [signed]


def test_a_call_can_tighten_the_policy(chat):
    chat.commit_turn("t", [call("c"), result("c", "private")], PersistencePolicy(keep_tool_output=False))
    assert chat.read_messages() == [call("c"), result("c", "[tool output not stored]")]


def test_the_default_stores_exactly_and_masks_only_the_persons_view():
    with tlstore.open(":memory:") as repo:
        chat, bodies = repo.durable("s"), [user(KEY), call("c", arguments=f'{{"k": "{KEY}"}}'), result("c")]
        chat.append(bodies)
        assert chat.read_messages() == bodies and CANARY not in repr(chat.transcript())


def test_a_redacted_draft_reads_back_whole(chat):
    for chunk in ("use sk-ant", f"-api03-{CANARY[:9]}", CANARY[9:], " now, ta", "sk"):
        chat.append_draft("t", chunk)
    assert chat.drafts() == {"t": "use [REDACTED] now, task"}


@pytest.fixture
def live(repo, chat):
    session = chat.session()
    session.messages += [user(KEY), THOUGHT, assistant("a"), user(KEY), THOUGHT, assistant("b")]
    session.metadata["k"] = KEY
    repo.save(session)
    return session


def test_a_live_snapshot_keeps_its_unfiltered_values_and_the_cache_never_has_them(repo, chat, live):
    before = live.read_messages(repair=False)
    chat.append([user("late")])
    repo.rename("s", "T")
    assert repo.save(live).conflicts == []
    assert live.read_messages(repair=False) == [*before, user("late")] and live.metadata == {"k": KEY}
    assert CANARY not in repr((repo.load("s").to_dict(), chat.read_messages()))


@pytest.mark.parametrize("index", range(6))
def test_an_insertion_displaces_no_unstored_message(repo, live, index):
    live.messages.insert(index, user("new"))
    before = live.read_messages(repair=False)
    repo.save(live)
    assert live.read_messages(repair=False) == before


def test_a_moved_message_stays_unfiltered(repo, live):
    repo.update("s", lambda theirs: theirs.messages.__setitem__(slice(0), [user("-") for _ in range(100)]))
    repo.save(live)
    assert contents(live.messages).count(KEY) == 2


def test_an_archive_and_a_rewind_cover_unstored_messages(repo, live):
    staged = live.copy()
    staged.archive(through=live.messages[3].id, summary=user("summary"))
    repo.checkpoint_retrieval_window(live, staged)
    assert live.read_messages(repair=False) == [user("summary"), THOUGHT, assistant("b")]
    repo.rewind("s", before=live.messages[0].id)
    repo.save(live)
    assert live.messages == []


def test_an_edit_can_take_a_message_past_the_policy_in_either_direction(repo, chat, live):
    live.messages[1] = tlstore.Message(assistant("said"), id=live.messages[1].id)
    live.messages[2] = tlstore.Message(THOUGHT, id=live.messages[2].id)
    before = live.read_messages(repair=False)
    assert repo.save(live).conflicts == [] and live.read_messages(repair=False) == before
    assert contents(chat.read_messages()) == ["[REDACTED]", "said", "[REDACTED]", "b"]


def test_a_fork_filters_what_a_looser_writer_stored(path, repo, other):
    other.create("s", model=KEY, metadata={"note": KEY, "password": CANARY, "plain": 1})
    other.rename("s", f"about {KEY}")
    other.durable("s").commit_turn("t", [user(KEY), THOUGHT, assistant("plain"), user(f"{'x' * 100_000} {KEY}")])
    rewrite(other, "checkpoint_retrieval_window", lambda staged: staged.archive(staged.messages[1].id, "summary"))
    fork = repo.fork("s", "fork")
    assert fork == other.load("fork") and fork.metadata["plain"] == 1
    assert [message.text[-10:] for message in fork.messages] == ["[REDACTED]", "summary", "plain", "[REDACTED]"]
    assert other.load("s").messages[0].text == KEY
    other.delete("s")
    assert CANARY.encode() not in all_bytes(path) and repo.check() == []


def test_metadata_keys_that_mask_alike_keep_a_value_each(path):
    with tlstore.open(path, policy=tlstore.PersistencePolicy(redact_secrets=True)) as repo:
        repo.create("s")
        one, two = repo.load("s"), repo.load("s")
        one.metadata["sk-" + "a1" * 16], two.metadata["sk-" + "b2" * 16] = 1, 2
        repo.save(one)
        repo.save(two)
        stored = repo.load("s", cached=False).metadata
    assert list(stored.values()) == [1, 2]
    assert all(key.startswith("[REDACTED]#") for key in stored)
