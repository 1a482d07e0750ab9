"""Writes the samples of the present format, when it is released: `python -m tests.format.freeze`.

They are a store that uses every table, what it reads back as, its export, and a `Session.to_dict()` document.
The files of a released format never change.
"""

import json
import shutil
import tempfile
from pathlib import Path
from unittest import mock

import tlstore
from tests.format import sample
from tests.messages import assistant, user
from tlstore import transfer
from tlstore.maintenance import leftovers
from tlstore.model.serial import VERSION
from tlstore.storage.schema import LADDER
from tlstore.storage.tables import detached

YEAR_3000 = 32_503_680_000


def write_format_2(repo):
    repo.create("long", metadata={"tenant": "red"})
    repo.durable("long").append([user("word " * 10_000 + "okapi")])
    for id in ("urgent", "timed", "parked"):
        repo.create(id)
        repo.queue.assign(id, queue="other", priority=5 if id == "urgent" else 0)
        repo.inbox.deliver(id, user(id), at=YEAR_3000 if id == "timed" else None)
    repo.queue.park("parked", "needs a person")
    repo.durable("tree").commit_turn("t2", [assistant("in its place")])
    repo.durable("half deleted").append([user("gone")])


def format_2_contents(repo):
    """What format 1 could not hold."""
    tree = repo.durable("tree")
    found = {
        "branches": tree.branches(),
        "alternatives": [entry.alternatives for entry in tree.transcript()],
        "queue": [entry._replace(since=None) for entry in repo.queue.list(queue="other")],
        "where": [summary.id for summary in repo.list(where={"tenant": "red"})],
        "order": [summary.id for summary in repo.list(order="message")],
        "search": [hit.session_id for hit in repo.search("okapi")],
    }
    with repo.acquire("tree", "reader") as run:
        run.switch("tree", to=found["alternatives"][-1][0])
    found["other line"] = [[entry.content, entry.notes] for entry in tree.transcript()]
    return found


def contents(repo, version):
    """All that the public calls say of a sample of that format, as JSON values. Reading it switches a branch."""
    found = sample.contents(repo)
    return found | json.loads(json.dumps({"format 2": format_2_contents(repo)} if version > 1 else {}))


def write(path):
    """Leaves a deletion unfinished, as a crash would."""
    sample.write(path)
    with mock.patch.object(leftovers, "remove"), mock.patch.object(detached, "_SWEEP_SECONDS", -1):
        with tlstore.open(path, require_lease=False) as repo:
            write_format_2(repo)
            repo.search("okapi")
            repo.delete("half deleted")
        tlstore.open(path, require_lease=True).close()


def edited(repo):
    session = repo.load("chat")
    session.title, session.metadata["added"] = "Unsaved title", 1
    session.messages[8] = session.messages[8].replace(content="unsaved edit")
    del session.messages[7]
    session.messages.append(tlstore.Message({"role": "user", "content": "unsaved message"}, id="new"))
    return session


def main():
    target = sample.FOLDER / f"format-{len(LADDER)}.db"
    with tempfile.TemporaryDirectory() as folder:
        write(path := Path(folder, "store.db"))
        with open(target, "xb") as out:
            out.write(path.read_bytes())
        with tlstore.open(path) as repo:
            transfer.export(repo, target.with_suffix(".jsonl"))
            target.with_suffix(".json").write_text(json.dumps(contents(repo, len(LADDER)), indent=1) + "\n")
        if not (document := sample.FOLDER / f"session-{VERSION}.json").exists():
            with tlstore.open(shutil.copy(sample.FOLDER / "format-1.db", folder)) as repo:
                document.write_text(json.dumps(edited(repo).to_dict(), indent=1) + "\n")


if __name__ == "__main__":
    main()
