import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

import tlstore

EXAMPLES = Path(__file__).parents[2] / "examples"
LONG = " ".join(f"word{n}" for n in range(600))


class Example(subprocess.Popen):
    def __init__(self, name, path):
        environment = os.environ | {"PYTHONPATH": str(Path(tlstore.__file__).parents[1])}
        command = [sys.executable, EXAMPLES / name, path]
        super().__init__(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment)
        self.shown = ""

    def type(self, line):
        self.stdin.write(f"{line}\n")
        self.stdin.flush()

    def expect(self, text):
        start = len(self.shown)
        while not self.shown.endswith(text, start):
            character = self.stdout.read(1)
            assert character, f"it ended without showing {text!r}, after {self.shown[start:]!r}"
            self.shown += character

    def finish(self):
        self.stdin.close()
        self.shown += self.stdout.read()
        assert self.wait(60) == 0
        return self.shown


@pytest.fixture
def launch(path):
    started = []

    def start(name="desktop_agent.py"):
        if started:
            started[-1].kill()
            started[-1].wait()
        started.append(Example(name, path))
        return started[-1]

    yield start
    for example in started:
        with example:
            example.kill()


def said(repo):
    return [entry.content.strip() for entry in repo.durable("chat").transcript()]


def test_the_pool_answers_every_request_once_while_its_workers_are_killed(launch, repo):
    printed = launch("worker_pool.py").finish().splitlines()
    requests = [f"Request {n} of user:{person}" for n in range(4) for person in (1, 2, 3)]
    assert sorted(printed) == [f"Answer to {request}" for request in requests]
    heard = []
    for root in repo.list(parent_id=None):
        chat = repo.durable(root.id)
        assert chat.read_messages() == chat.read_messages(repair=False)
        heard += [entry.content for entry in chat.transcript() if entry.role == "user"]
        for child, outcome in repo.children.outcomes(root.id).items():
            assert (outcome, [message.role for message in repo.load(child).messages]) == (
                "completed",
                ["user", "assistant"],
            )
    notes = [f"Notes on: Research {side} ({request})" for request in requests for side in ("pros", "cons")]
    assert sorted(heard) == sorted(requests + notes)


def test_the_desktop_agent_streams_stops_and_then_answers_what_was_typed_meanwhile(launch, repo):
    app = launch()
    app.type(LONG)
    app.expect("word1 ")
    app.type("and milk")
    app.type("/stop")
    app.expect("[stopped]")
    app.finish()
    request, partial, *rest = said(repo)
    assert (request, rest) == (LONG, ["and milk", "Noted: and milk"])
    assert partial.startswith("Noted: word0 word1") and len(partial) < len(LONG)
    assert repo.durable("chat").get_turn(repo.load("chat").messages[1].turn_id).outcome == "cancelled"


def test_the_desktop_agent_recovers_after_a_kill_the_draft_that_a_second_window_saw(launch, repo):
    app = launch()
    with Example("desktop_window.py", repo.path) as second_window:
        try:
            second_window.expect("[watching chat]")
            app.type(LONG)
            second_window.expect("Noted: word0 word1 word2 ")
        finally:
            second_window.kill()
    assert "[recovered] Noted: word0 word1 word2 " in launch().finish()
    assert (len(said(repo)), repo.durable("chat").drafts()) == (2, {})


@pytest.mark.parametrize(("answer", "outcome"), [("/yes", "Deleted."), ("/no", "Not allowed.")])
def test_an_approval_survives_a_kill(launch, repo, answer, outcome):
    app = launch()
    app.type("delete the logs")
    app.expect("/yes or /no")
    app = launch()
    app.expect("Run delete_files?")
    app.type(answer)
    assert app.finish().count("[deleting files]") == (answer == "/yes")
    assert said(repo)[-2:] == [outcome, f"Noted: {outcome}"]


def test_a_tool_that_was_running_at_a_kill_does_not_run_again(launch, repo):
    app = launch()
    app.type("delete the logs")
    app.expect("/yes or /no")
    app.type("/yes")
    app.expect("[deleting files]")
    assert "[deleting files]" not in launch().finish()
    assert [message.role for message in repo.load("chat").messages] == ["user", "assistant", "tool", "assistant"]


def test_the_desktop_agent_compacts_a_long_conversation(launch, repo):
    app = launch()
    for n in range(7):
        app.type(f"note{n}")
        app.expect(f"note{n} \n")
    assert app.finish().count("[compacted]") == 1
    history = repo.durable("chat").read_messages()
    assert (len(history), len(said(repo))) == (6, 15)
    assert "Summary" in history[0]["content"]


def converse(app, repo, *steps):
    """Type each line once the assistant is idle, and wait for the text that goes with it."""
    for line, expected in steps:
        while repo.queue.list():
            time.sleep(0.01)
        app.type(line)
        app.expect(expected)


def test_the_desktop_agent_regenerates_edits_switches_back_and_finds_what_was_set_aside(launch, repo):
    converse(
        launch(),
        repo,
        ("buy milk", "milk \n"),
        ("/again", "milk \n"),
        ("/back", "  assistant (1/2): Noted: buy milk"),
        ("/edit buy bread", "bread \n"),
        ("/back", "  user (1/2): buy milk\n  assistant (1/2): Noted: buy milk"),
        ("/find brea", "> "),
        ("/open", "buy milk"),
    )
    assert said(repo) == ["buy milk", "Noted: buy milk"]
    assert sorted(line.preview for line in repo.durable("chat").branches()) == ["Noted: buy milk", "buy bread"]


def test_the_desktop_agent_keeps_a_sidebar_an_image_and_a_change_of_provider(launch, repo, tmp_path):
    (picture := tmp_path / "dot.png").write_bytes(b"12345")
    converse(
        launch(),
        repo,
        ("/again", "no assistant message yet]"),
        ("/provider anthropic\n/move home\nhello", "hello \n"),
        (f"/provider openai\n/image {picture}", "an image \n"),
        ("/open work\nreport", "report \n"),
        ("/open chat", "user: [image/png, 5 bytes]"),
        ("/chats", "1 unread\n* /work: Noted: report\n  home/chat: Noted: an image\n"),
        ("/chats home", "0 unread\n  home/chat"),
    )
    notes = [entry.notes for entry in repo.durable("chat").transcript() if entry.role == "assistant"]
    assert notes == [{"provider": "anthropic"}, {"provider": "openai"}]
