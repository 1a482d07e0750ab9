"""`tlstore demo`: real processes write one conversation, and some are killed."""

import contextlib
import os

import click

import tlstore
from tlstore.cli.terminal import Exit, styled, warn
from tlstore.cli.transcript import Printer, Tail

_STYLES = {"agent": "blue", "ui": "green", "worker": "magenta"}


class _Actor:
    """One process, which acts once when it starts and once more on each cue."""

    def __init__(self, stack: contextlib.ExitStack, role: str, db: str) -> None:
        import multiprocessing

        from tlstore.cli.demo_cast import act

        context = multiprocessing.get_context("spawn")  # Unlike `python -m`, this works in a frozen app.
        self._role, (self._pipe, theirs) = role, context.Pipe()
        self._process = context.Process(target=act, args=(role, db, theirs))
        stack.enter_context(self._pipe)
        with theirs:
            self._process.start()
        stack.callback(self._end)
        self._listen()

    def _say(self, news: str, style: str = "") -> None:
        name = f"{self._role:<6} pid {self._process.pid:<7}"
        print(f"  {styled(name, _STYLES[self._role])} {styled(news, style)}", flush=True)

    def _listen(self) -> None:
        try:
            news = self._pipe.recv()
        except (EOFError, ConnectionError):
            self._process.join()
            raise tlstore.Error(f"the demo's {self._role} process ended with code {self._process.exitcode}") from None
        self._say(news)

    def _end(self) -> None:
        self._process.kill()
        self._process.join()

    def cue(self) -> None:
        self._pipe.send(None)
        self._listen()

    def kill(self) -> None:
        self._end()
        self._say("is killed", "bold red")


def _play(repo: tlstore.SessionRepository) -> dict[str, bool]:
    """Run the processes, and return each claim about the store with whether it holds."""
    from tlstore.cli.demo_cast import BOOKING, SEARCH, SESSION, THANKS, TITLE

    with contextlib.ExitStack() as stack:
        agent = _Actor(stack, "agent", repo.path)
        chat = repo.durable(SESSION, create=False)
        _Actor(stack, "ui", repo.path)
        _Actor(stack, "worker", repo.path).kill()
        after_crash = chat.read_messages(repair=False)
        second = _Actor(stack, "worker", repo.path)
        second.cue()
        second.kill()
        _Actor(stack, "worker", repo.path)
        agent.cue()
    stored, turn = chat.read_messages(repair=False), chat.get_turn("booking")
    return {
        "the turn that was cut off left nothing behind": after_crash == SEARCH,
        "three tries stored the booking once": turn is not None and [*map(stored.count, BOOKING)] == [1] * len(BOOKING),
        "no message was lost or repeated": stored == SEARCH + BOOKING + THANKS,
        "the rename survived the agent's stale save": chat.session().title == TITLE,
        "the file passes its consistency check": not repo.check(),
    }


@click.command()
@click.argument("db", required=False)
def demo(db: str | None) -> int:
    """Watch several processes write one conversation.

    It uses a temporary store, or creates DB, with some more made-up sessions, for you to look at afterwards.
    """
    import tempfile

    from tlstore.cli import demo_samples
    from tlstore.cli.demo_cast import SESSION

    if db is not None and (db == ":memory:" or os.path.lexists(os.path.expanduser(db))):
        raise click.UsageError(f"the demo needs the name of a new file, not {db}")
    with tempfile.TemporaryDirectory() as folder, tlstore.open(db or os.path.join(folder, "demo.db")) as repo:
        print(styled("An agent loop, a UI and a worker share one conversation, each in its own process.\n", "bold"))
        if db is not None:
            demo_samples.add_to(repo)
        claims = _play(repo)
        print()
        tail, printer = Tail(repo, SESSION, None), Printer()
        printer.heading(tail.header, tail.lines_set_aside())
        for shown in tail.unread():
            printer.message(shown)
    print()
    for claim, holds in claims.items():
        print(f"{styled('ok    ', 'green') if holds else styled('FAILED', 'bold red')} {claim}")
    if all(claims.values()):
        if db is not None:
            print(f"\nTo look at the store: tlstore ui {db}")
        return Exit.OK
    warn("the demo's check failed")
    return Exit.INCOMPLETE
