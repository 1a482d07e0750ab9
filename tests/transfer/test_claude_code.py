import json
from random import Random

import pytest

import tlstore
from tests.messages import assistant, user
from tests.transfer.programs import SESSION, ClaudeCode
from tests.transfer.samples import SECRET, THINKING, claude_line, exported, jsonl, lines_of, problems
from tlstore import transfer


def active(repo, id):
    return [(one.id, one.to_dict()) for one in repo.durable(id).messages() if not one.archived]


@pytest.fixture
def by_the_sdk(tmp_path, monkeypatch):
    sdk = pytest.importorskip("claude_agent_sdk")
    monkeypatch.setenv("CLAUDE_CONFIG_DIR", str(tmp_path / "claude"))
    (folder := tmp_path / "claude" / "projects" / "one").mkdir(parents=True)

    def read(raw):
        (folder / f"{SESSION}.jsonl").write_bytes(raw)
        return [(one.uuid, one.message) for one in sdk.get_session_messages(SESSION)]

    return read


def sent_but_not_listed(entries):
    """The ids of what Claude Code sends on resume and the SDK's reader leaves out."""
    for entry in entries:
        if entry.get("isMeta") or entry.get("attachment", {}).get("type") == "queued_command":
            yield entry["uuid"]
        yield from entry.get("compactMetadata", {}).get("preservedMessages", {}).get("uuids", ())


@pytest.mark.parametrize("seed", range(10))
def test_the_active_history_is_the_sdks_wherever_the_file_ends(load, by_the_sdk, seed):
    source, random = ClaudeCode(), Random(seed)
    for _ in range(10):
        source.step(random, plain=True)
    for end in [len(source.lines), *random.sample(range(1, len(source.lines)), 4)]:
        with tlstore.open(":memory:") as repo:
            load(raw := jsonl(source.lines[:end]), repo)
            assert active(repo, SESSION) == by_the_sdk(raw)


def test_the_active_history_of_real_transcripts_is_the_sdks(real_data, target, by_the_sdk):
    folders = [real_data / "claude-code", real_data.parent / "faults" / "imports" / "files" / "claude-code"]
    files = [file for folder in folders for file in folder.rglob("????????-*.jsonl") if file.stat().st_size > 1000]
    assert files
    for file in files:
        assert problems(transfer.import_paths(target, file)) == []
        extra = set(sent_but_not_listed(lines_of(file.read_bytes())))
        ours = [(id, body) for id, body in active(target, file.stem) if id not in extra]
        assert ours == by_the_sdk(file.read_bytes()), file.name


def test_an_undone_turn_is_a_branch_and_a_compacted_one_is_archived(load_files, target):
    source = ClaudeCode()
    source.turn()
    source.turn()
    undone = source.active[2][0]
    source.rewind(1)
    source.turn()
    source.compact(keep=1)
    source.turn()
    assert load_files(source.files())[:4] == (1, 9, 0, 0)
    chat = target.durable(SESSION)
    assert [(one.entry_id, one.message_count) for one in chat.branches()] == [(undone, 2)]
    marks = [(one.text.split()[0], one.archived, one.is_summary) for one in chat.messages()]
    assert marks[2:5] == [("question", True, False), ("summary", False, True), ("answer", False, False)]
    assert chat.read_messages() == source.context


def test_a_preserved_segment_follows_the_summary(load, target):
    source = ClaudeCode()
    source.turn()
    source.turn()
    (head, question), (tail, answer) = source.active[2:]
    source.compact()
    segment = {"headUuid": head, "tailUuid": tail, "anchorUuid": source.tip}
    source.lines[-2]["compactMetadata"] = {"preservedSegment": segment}
    source.turn()
    load(jsonl(source.lines))
    assert target.durable(SESSION).read_messages() == [source.context[0], question, answer, *source.context[1:]]
    assert target.durable(SESSION).branches() == []


@pytest.mark.parametrize("typed", ["attachment", "queue", "both"])
def test_a_prompt_typed_mid_turn_is_stored_once_after_the_results(load_files, target, typed):
    source = ClaudeCode()
    source.turn(2, typed)
    load_files(source.files())
    assert target.durable(SESSION).read_messages(repair=False) == source.context
    assert len(target.search("meanwhile")) == 1


@pytest.mark.parametrize("ending", [{"operation": "popAll"}, {"operation": "remove", "reason": "cancelled"}])
def test_a_queued_prompt_that_was_taken_back_is_not_stored(load_files, target, ending):
    source = ClaudeCode()
    source.queue("enqueue", content="never mind")
    source.queue(**ending)
    source.turn()
    load_files(source.files())
    assert target.durable(SESSION).read_messages() == source.context


def test_an_accepted_plan_starts_the_new_session_even_before_its_reply(load_files, target):
    plan = claude_line("p", 1, user("Carry out the plan"), sessionId="old")
    reply = claude_line("r", 2, assistant("Done"), sessionId=SESSION, parentUuid="p")
    for lines in ([plan], [plan, reply]):
        assert problems(load_files({f"{SESSION}.jsonl": jsonl(lines)})) == []
        assert [one.id for one in target.list()] == [SESSION]
        assert target.durable(SESSION).read_messages() == [line["message"] for line in lines]


@pytest.mark.parametrize("order", [("parent", "fork"), ("fork", "parent")])
@pytest.mark.parametrize("mark", [{}, {"requestSessionId": SESSION}, {"forkedFrom": {"sessionId": SESSION}}])
def test_what_a_fork_inherited_is_counted_once(load, target, order, mark):
    source = ClaudeCode()
    source.turn(3)
    files = {"parent": jsonl(source.lines)}
    source.id, source.lines = "fork", [line | mark | {"sessionId": "fork"} for line in source.lines]
    source.turn()
    files["fork"] = jsonl(source.lines)
    for name in order * 2:
        load(files[name])
    assert target.usage.totals() == {"output_tokens": 5}
    assert target.usage.totals("fork") == {"output_tokens": 1 if mark or order[0] == "parent" else 5}
    assert target.durable("fork").read_messages(repair=False) == source.context


def test_unrelated_sessions_with_one_response_id_both_count(load, target):
    reply = assistant("Hi") | {"id": "msg_1", "usage": {"output_tokens": 2}}
    load(jsonl([claude_line(id, 1, reply, sessionId=id) for id in "ab"]))
    assert target.usage.totals() == {"output_tokens": 4}


def test_a_count_of_tokens_that_is_text_is_reported(load):
    imported = load(jsonl([claude_line("a", 1, assistant("Hi") | {"usage": {"output_tokens": "2"}})]))
    assert (imported.messages, ["not a number" in reason for _, reason in problems(imported)]) == (1, [True])


def test_the_policy_filters_every_line_and_a_dropped_message_breaks_none(load):
    source = ClaudeCode()
    for _ in range(2):
        source.tip, source.active = None, []
        source.say(user(SECRET), cwd=SECRET)
        source.reply(THINKING, {"type": "text", "text": "Seen"})
    policy = tlstore.PersistencePolicy(redact_secrets=True, keep_reasoning=False)
    with tlstore.open(":memory:", policy=policy) as strict:
        assert load(jsonl(source.lines), strict) == (1, 4, 0, 0, [])
        assert [one.text for one in strict.durable(SESSION).messages()] == ["[REDACTED]", "Seen"]
        assert SECRET.encode() not in exported(strict)


def test_a_torn_line_does_not_cut_off_what_came_before(load, target):
    source = ClaudeCode()
    source.turn()
    source.turn()
    lines = [json.dumps(line) for line in source.lines]
    lines[3] = lines[3][:30]
    assert [line for line, _ in problems(load("\n".join(lines).encode()))] == [4]
    assert target.durable(SESSION).read_messages(repair=False) == source.context[:2] + source.context[3:]


@pytest.mark.parametrize(
    ("arguments", "title"), [("", "Thanks"), ("\n<command-args>a < b\nplease</command-args>", "/review a < b please")]
)
def test_a_slash_command_gives_the_title_and_what_the_program_wrote_gives_no_preview(load, target, arguments, title):
    caveat = user("Caveat: The messages below were generated by the user while running local commands.")
    local = user("<command-name>/model</command-name>\n<command-args>opus</command-args>")
    command = user(
        f"<command-message>review is running…</command-message>\n<command-name>/review</command-name>{arguments}"
    )
    blocks = [{"type": "text", "text": text} for text in ("<system-reminder>Be brief</system-reminder>", "Bye")]
    output = user("<local-command-stdout>Set</local-command-stdout>")
    bodies = [local, command, assistant("Done"), user("Thanks"), user(blocks), caveat, local, output]
    load(jsonl([claude_line(str(n), n, body, parentUuid=str(n - 1)) for n, body in enumerate(bodies)]))
    assert [(row.title, row.preview) for row in target.list()] == [(title, "Bye")]


def test_lines_that_follow_each_other_in_a_circle_are_all_kept(load, target):
    load(jsonl([claude_line("a", 1, user("One"), parentUuid="b"), claude_line("b", 2, user("Two"), parentUuid="a")]))
    assert target.durable("s1").read_messages() == [user("One"), user("Two")]
