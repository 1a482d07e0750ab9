import contextlib
import os
import subprocess
import sys

import tlstore
from tests.messages import assistant, user
from tests.systems import needs_terminal

KEY = "sk-ant-api03-" + "aB3dE5gH7jK9mN1p" * 6


def test_show_marks_alternatives_and_failed_turns(run, repo, path):
    chat = repo.durable("s")
    _, first = chat.commit_turn("t1", [user("Name a city"), assistant("Oslo")]).entry_ids
    repo.branch("s", before=first)
    (second,) = chat.finalize_turn("t2", [assistant("Li")], outcome=tlstore.TurnOutcome.ERROR).entry_ids
    chat.annotate(second, {"rating": -1})
    marked = [line for line in run("show", path, "s").out.splitlines() if "alternative" in line or "failed" in line]
    assert [line.endswith("turn failed · alternative 2 of 2") for line in marked] == [True]
    entry = run("show", path, "s", "--json").json[-1]
    assert (entry["alternatives"], entry["outcome"], entry["notes"]) == ([first, second], "error", {"rating": -1})


def test_show_prints_what_is_not_in_the_transcript_yet_masked_and_harmless(run, repo, path):
    repo.durable("s").append_draft("t", f"Half a reply \x07 {KEY}")
    repo.questions.ask("s", "q1", {"run": "rm", "password": "hunter2hunter2"})
    repo.questions.ask("s", "q2", "Settled already")
    repo.questions.answer("s", "q2", True)
    repo.inbox.deliver("s", user(f"Also {KEY}"))
    out = run("show", path, "s").out
    for text in ("draft of turn t ──\n  Half a reply", 'answer to q1 ──\n  {"run": "rm"', "unread input ──\n  Also"):
        assert text in out
    assert not any(text in out for text in (KEY, "hunter2", "\x07", "Settled"))
    assert run("show", path, "s", "--reveal").out.count(KEY) == 2


@needs_terminal
def test_show_pages_in_a_terminal_unless_told_not_to(db):
    def shown(*options):
        ours, theirs = os.openpty()
        environment = os.environ | {"PAGER": "sed s/^/paged:/", "TERM": "xterm"}
        command = [sys.executable, "-m", "tlstore", "show", db, "notes", *options]
        subprocess.run(command, stdin=theirs, stdout=theirs, env=environment, check=True, timeout=60)
        os.close(theirs)
        printed = b""
        with contextlib.closing(open(ours, "rb", buffering=0)) as terminal, contextlib.suppress(OSError):
            while chunk := terminal.read(4096):
                printed += chunk
        return printed.decode()

    assert "paged:\x1b[2m  \x1b[0mBuy milk" in shown()
    assert "paged:" not in shown("--no-pager")


def test_show_names_a_regenerate_that_failed_before_its_first_message(run, repo, path):
    chat = repo.durable("s")
    _, first = chat.commit_turn("t1", [user("Name a city"), assistant("Oslo")]).entry_ids
    repo.branch("s", before=first)
    chat.finalize_turn("t2", [], outcome=tlstore.TurnOutcome.ERROR)
    chat.commit_turn("t3", [])
    out = run("show", path, "s").out
    assert "1 message · 1 line set aside" in out
    assert out.endswith("Name a city\n\n── turn failed and stored no message: t2 ──\n")
