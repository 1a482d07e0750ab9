"""Writes and reads of shapes unlike the corpus, beside the OpenAI session."""

import base64
import random

import pytest

import tlstore
from benchmarks.timing import names

TABLE = "Other shapes: tlstore, the OpenAI session, and the ratio"


def tool_output(rng):
    text = "\n".join(f'{n:5} | x = f("{rng.getrandbits(128):x}")' for n in range(1050))
    return {"role": "user", "content": text}


def image(rng):
    url = "data:image/png;base64," + base64.b64encode(rng.randbytes(1_500_000)).decode()
    return {"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}


def cjk(rng):
    return {"role": "user", "content": "".join(chr(rng.randrange(0x4E00, 0x6000)) for _ in range(400))}


def tiny(rng):
    return {"role": "user", "content": f"ok {rng.random()}"}


SHAPES = {"50 KB output": (tool_output, 10), "2 MB image": (image, 1), "CJK text": (cjk, 50), "tiny": (tiny, 50)}


@pytest.mark.parametrize("operation", ["write", "first read", "read again"])
@pytest.mark.parametrize("shape", SHAPES)
def test_shape(race, record, block, repo, peer, shape, operation):
    (make, calls), rng, chat, turn_id = SHAPES[shape], random.Random(1), repo.durable("chat"), names("turn-")

    def turn():
        return [make(rng), {"role": "assistant", "content": "Done."}]

    sides = (
        block(lambda messages: chat.commit_turn(turn_id(), messages), calls, turn),
        block(peer.add_items, calls, turn),
    )
    if operation != "write":
        for side in sides * 10:
            side()
        source = (lambda: chat) if operation == "read again" else lambda: tlstore.open(repo.path).durable("chat")
        sides = block(lambda chat: chat.read_messages(), 1, source), block(peer.get_items)
    record(f"{shape}: {operation}", *race(*sides, rounds=20), table=TABLE, must=1, goal=2)


@pytest.mark.parametrize("together", [False, True], ids=["two commits", "one commit"])
def test_short_sessions(race, record, block, corpus, repo, peer, together):
    name = names("chat-")

    def theirs(turn):
        peer.session_id = name()
        return peer.add_items(turn)

    def ours(turn):
        repo.durable(name()).commit_turn("first", turn)

    def in_one_commit(turn):
        with repo.transaction():
            ours(turn)

    calls = in_one_commit if together else ours, theirs
    times = race(*(block(call, 100, corpus.turns().__next__) for call in calls), rounds=30)
    label = "  the same, in one transaction" if together else "3,000 sessions: create and write one turn"
    record(label, *times, table=TABLE, must=1, goal=2)


def test_large_metadata(race, record, block, repo):
    def contender(id, metadata):
        session = repo.create(id, metadata=metadata)

        def save():
            session.metadata["step"] = session.metadata.get("step", 0) + 1
            repo.save(session)

        return block(save, 10)

    large = {"files": {f"src/{number}.py": {"lines": number, "text": "x" * 900} for number in range(4000)}}
    times = race(contender("large", large), contender("small", {}), rounds=20)
    record("save one key beside 4 MB of metadata / beside none", *times, table="Own costs", ceiling=True)


def test_mostly_archived(race, record, block, corpus, repo):
    corpus.fill(repo.durable("small"), 100)
    base = corpus.fill(repo.durable("archived"), 50_000).session()
    staged = base.copy()
    staged.archive(through=staged.messages[-100].id, summary="Earlier.")
    repo.checkpoint_retrieval_window(base, staged)

    def contender(id):
        return block(lambda chat: chat.read_messages(), 3, lambda: tlstore.open(repo.path).durable(id))

    times = race(contender("archived"), contender("small"), rounds=20)
    record("first read of 100 after 49,900 archived / of 100", *times, table="Own costs", ceiling=True)
