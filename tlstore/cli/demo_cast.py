"""The processes of `tlstore demo`. Each tells the director what it did, and waits for a cue to go on."""

from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

import tlstore

SESSION = "trip"
TITLE = "A weekend in Lisbon"


def _exchange(question: str, tool: str, arguments: str, result: str, answer: str) -> list[dict[str, Any]]:
    call = {"id": tool, "type": "function", "function": {"name": tool, "arguments": arguments}}
    return [
        {"role": "user", "content": question},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": tool, "content": result},
        {"role": "assistant", "content": answer},
    ]


SEARCH = _exchange(
    "Find me a flight to Lisbon on Friday.",
    "find_flights",
    '{"to": "LIS", "day": "Friday"}',
    "08:05, 89 EUR\n17:40, 132 EUR",
    "The 08:05 is the cheapest, at 89 EUR.",
)
BOOKING = _exchange(
    "Book the early one.", "book_flight", '{"departure": "08:05"}', "booked, seat 14A", "Booked: you are in seat 14A."
)
THANKS = [
    {"role": "user", "content": "Thanks! What time should I be at the airport?"},
    {"role": "assistant", "content": "By 06:30."},
]


def _agent(repo: tlstore.SessionRepository, tell: Callable[[str], None]) -> None:
    session = repo.load_or_create(SESSION)
    session.messages.extend(SEARCH)
    repo.save(session)
    tell(f"saves {len(session.messages)} messages, and keeps its copy of the session")
    held = len(session.messages)
    session.messages.extend(THANKS)
    repo.save(session)
    tell(f"adds {len(THANKS)} to its stale copy of {held}; the save merges, and it has {len(session.messages)}")


def _ui(repo: tlstore.SessionRepository, tell: Callable[[str], None]) -> None:
    repo.rename(SESSION, TITLE)
    tell(f"renames the session to {TITLE!r}")


def _worker(repo: tlstore.SessionRepository, tell: Callable[[str], None]) -> None:
    chat = repo.durable(SESSION)
    with repo.transaction():
        commit = chat.commit_turn("booking", BOOKING)
        if commit.newly_committed:
            tell("writes the booking turn, and has not committed yet")
    tell("commits it, and has not acknowledged the job" if commit.newly_committed else "retries: already stored")


def act(role: str, db: str, director: Connection) -> None:
    def tell(news: str) -> None:
        director.send(news)
        director.recv()

    with suppress(EOFError, ConnectionError, KeyboardInterrupt), tlstore.open(db) as repo:
        {"agent": _agent, "ui": _ui, "worker": _worker}[role](repo, tell)
