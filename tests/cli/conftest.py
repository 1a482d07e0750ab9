import io
import json
import sys
from typing import NamedTuple

import pytest

from tests.messages import assistant, call, result, user
from tlstore import cli


class Outcome(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def run(capsys, monkeypatch):
    """Run a command in this process, with `input` as its standard input."""

    def command(*arguments, input=""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(input.encode()), encoding="utf-8"))
        return Outcome(cli.run([str(argument) for argument in arguments]), *capsys.readouterr())

    return command


@pytest.fixture
def db(repo, path):
    """A store with a parent, its child, and a newer session."""
    output = "\n".join(f"row {number}" for number in range(30))
    repo.durable("trip").commit_turn("t", [user("Find flights"), call("c"), result("c", output), assistant("Found")])
    repo.rename("trip", "Lisbon")
    repo.usage.append("trip", {"model": "m", "tokens": 1200})
    repo.create("scout", parent_id="trip")
    repo.durable("notes").append([user("Buy milk")])
    return path
