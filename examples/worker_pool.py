"""Four workers answer people's requests with the help of child agents, while being killed at random.

    python examples/worker_pool.py pool.db

A worker remembers nothing. Each run looks at what is stored and takes the next step, so any worker can carry on
from wherever another died, and every request is answered exactly once.
"""

import json
import multiprocessing
import random
import sys
import time

import tlstore

PEOPLE = ["user:1", "user:2", "user:3"]
REQUESTS_EACH = 4


def model(history):
    """Stands in for a provider. It delegates each request to two children, and answers when they have reported."""
    time.sleep(0.05)
    said = [message["content"] for message in history if message["role"] == "user"]
    if said[0].startswith("Research"):
        return {"role": "assistant", "content": f"Notes on: {said[0]}"}
    requests = [text for text in said if text.startswith("Request")]
    new = [text for text in requests if not any(note.endswith(f"({text})") for note in said)]
    if new:
        jobs = [f"Research {side} ({text})" for text in new for side in ("pros", "cons")]
        function = {"name": "delegate", "arguments": json.dumps(jobs)}
        return {
            "role": "assistant",
            "tool_calls": [{"id": f"call-{len(history)}", "type": "function", "function": function}],
        }
    answers = "\n".join(message.get("content", "") for message in history if message["role"] == "assistant")
    return {"role": "assistant", "content": "\n".join(f"Answer to {text}" for text in requests if text not in answers)}


def delegate(run, call):
    """Start a child for each job, and return whether any is still at work. Repeating this starts nothing twice."""
    jobs = {f"{run.id}/{call.id}/{number}": job for number, job in enumerate(json.loads(call.arguments))}
    with run.transaction():
        for child, job in jobs.items():
            run.load_or_create(child, parent_id=run.id)
            run.inbox.deliver(child, {"role": "user", "content": job}, message_id="job")
        return run.children.wait(run.id, list(jobs), call_id=call.id)


def advance(run):
    """Take a session forward until it has answered everything, or has to wait for its children."""
    session = run.load(run.id)
    session.status = "running"
    while True:
        for call in session.open_calls():
            if delegate(run, call):
                run.finalize(session)
                return
            session.messages.append({"role": "tool", "tool_call_id": call.id, "content": "Their reports follow."})
        run.inbox.admit(session)
        if session.messages[-1].role == "assistant":
            break
        session.messages.append(model(session.read_messages()))
        run.checkpoint(session)
    if session.parent_id is not None:
        run.children.finish(run.id, "completed", {"role": "user", "content": session.messages[-1].text})
    run.finalize(session)


def work(path):
    tlstore.Worker(path, advance, ttl=1).run()


def start_worker(path):
    worker = multiprocessing.get_context("spawn").Process(target=work, args=(path,), daemon=True)
    worker.start()
    return worker


def answers(repo):
    entries = (entry for person in PEOPLE for entry in repo.durable(person).transcript())
    return [line for entry in entries if entry.role == "assistant" for line in entry.content.splitlines()]


def main(path):
    requests = [(person, f"Request {number} of {person}") for number in range(REQUESTS_EACH) for person in PEOPLE]
    with tlstore.open(path, require_lease=True) as repo:
        workers = [start_worker(path) for _ in range(4)]
        for person, text in requests:
            repo.load_or_create(person)
            repo.inbox.deliver(person, {"role": "user", "content": text}, message_id=text)
            time.sleep(random.uniform(0, 0.3))
            slot = random.randrange(4)
            workers[slot].kill()
            workers[slot] = start_worker(path)
        while len(answers(repo)) < len(requests):
            time.sleep(0.05)
        print(*answers(repo), sep="\n")


if __name__ == "__main__":
    main(sys.argv[1])
