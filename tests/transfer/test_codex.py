import sys

import pytest

from tests.transfer.programs import SESSION, Codex, item
from tests.transfer.samples import jsonl, problems
from tlstore import transfer

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd


def thread(turns=2):
    source = Codex()
    for _ in range(turns):
        source.turn(announced=True)
    return source


def texts(repo, id=SESSION):
    return [body["content"][0]["text"].split(">")[0].split()[0] for body in repo.durable(id).read_messages()]


@pytest.mark.parametrize(("turns", "left"), [(0, 8), (1, 4), (2, 2), (9, 2)])
def test_a_rollback_undoes_prompts_with_their_context_but_not_the_first_context(load_files, target, turns, left):
    source = thread()
    source.line("event_msg", type="thread_rolled_back", num_turns=turns)
    load_files(source.files())
    assert texts(target) == (["<model_switch", "<environment_context", "question", "answer"] * 2)[:left]
    assert sum(one.message_count for one in target.durable(SESSION).branches()) == 8 - left


def test_what_codex_writes_in_the_users_name_is_no_preview(load_files, target):
    source = thread()
    source.say("user", "Stop there")
    source.say("user", "<turn_aborted>The user interrupted</turn_aborted>")
    load_files(source.files())
    assert [row.preview for row in target.list()] == ["Stop there"]


def test_a_compaction_that_lists_no_history_keeps_the_recent_prompts(load_files, target):
    source = Codex()
    source.say("user", "long " * 20_000)
    for summary in ("first", "second"):
        source.turn(announced=True)
        source.line("compacted", message=summary)
    load_files(source.files())
    assert texts(target) == ["question", "question", "second"]


def fork_of(parent):
    _, ordinal, context, total = parent.marks[-1]
    fork = Codex("fork", forked_from_id=SESSION, history_base={"thread_id": SESSION, "end_ordinal_exclusive": ordinal})
    fork.context, fork.total, fork.numbers = context, total, parent.numbers
    fork.turn()
    return fork


def test_a_fork_has_its_inherited_history_and_only_its_own_usage(load_files, target):
    fork = fork_of(parent := thread())
    assert problems(load_files(parent.files() | fork.files())) == []
    assert target.durable("fork").read_messages() == fork.context
    assert target.durable(SESSION).read_messages() == parent.context
    assert {id: one["output_tokens"] for id, one in target.usage.totals(by="session").items()} == {
        SESSION: 14,
        "fork": 7,
    }


def test_a_fork_without_its_parent_is_reported_and_completed_later(load_files, target):
    fork = fork_of(parent := thread())
    ((_, reason),) = problems(load_files(fork.files()))
    assert SESSION in reason
    assert target.durable("fork").read_messages() == fork.context[-2:]
    assert problems(load_files(parent.files())) == []
    assert target.durable("fork").read_messages() == fork.context


def test_a_reverted_threads_last_file_alone_is_not_added_after_the_undone_turn(load_files, load, target):
    source = thread()
    load_files(source.files())
    before = target.durable(SESSION).read_messages()
    source.revert(1)
    source.turn()
    name, raw = source.files().popitem()
    assert len(problems(load(raw, name=name))) == 2
    assert target.durable(SESSION).read_messages() == before


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_usage_that_a_fork_copied_is_counted_once(load, target, order):
    parent, fork = thread(), Codex("fork", forked_from_id=SESSION)
    for line in parent.rollouts[SESSION][: parent.marks[1][1]]:
        fork.line(line["type"], **line["payload"])
    fork.total, fork.numbers = 7, parent.numbers
    fork.turn()
    for index in order * 2:
        assert problems(load(*(parent, fork)[index].files().values())) == []
    assert target.usage.totals()["output_tokens"] == 21


def test_the_size_estimate_after_a_compaction_is_no_usage(load_files, target):
    source = thread(1)
    source.compact()
    load_files(source.files())
    assert target.usage.totals() == {"input_tokens": 0, "output_tokens": 7}


def test_compressed_rollouts_are_read_also_as_a_base(load_files, target):
    source = thread()
    source.revert(1)
    source.turn()
    assert problems(load_files({f"{name}.zst": zstd.compress(raw) for name, raw in source.files().items()})) == []
    assert target.durable(SESSION).read_messages() == source.context


@pytest.mark.parametrize("kept", [10, -3])
def test_a_torn_compressed_rollout_is_a_problem(load_files, kept):
    ((name, raw),) = thread().files().items()
    imported = load_files({f"{name}.zst": zstd.compress(raw)[:kept]})
    assert ["torn or damaged" in reason for _, reason in problems(imported)] == [True]


def test_two_rollouts_in_one_file_are_not_merged(load, target):
    other = Codex("other")
    other.turn()
    first = thread()
    assert "another rollout" in problems(load(jsonl(first.rollouts[SESSION] + other.rollouts["other"])))[0][1]
    assert target.durable(SESSION).read_messages() == first.context


def test_equal_items_at_one_moment_are_all_kept(load, target):
    source = Codex()
    for _ in range(3):
        source.say("user", "again")
        source.roll_back(1)
    source.say("user", "again")
    imported = load(jsonl(line | {"timestamp": "2026-01-01T00:00:00Z"} for line in source.rollouts[SESSION]))
    assert (imported.messages, target.durable(SESSION).read_messages()) == (4, [item("user", "again")])


def test_rollouts_that_codex_wrote_resume_as_they_did(real_data, target):
    if not (folder := real_data.parent / "faults" / "imports" / "files" / "codex").is_dir():
        pytest.skip("no rollouts with a revert, a fork and a compaction")
    assert transfer.import_paths(target, folder)[::3] == (4, 0)
    assert sorted(" ".join(texts(target, one.id)[2:]) for one in target.list()) == [
        "INHERITED answer",
        "INHERITED answer forked answer",
        "PRECOMPACT Another after answer",
        "first answer REPLACEMENT answer",
    ]
    assert target.usage.totals()["total_tokens"] == 8 * 110
