"""Looking at a store's files, and damaging them."""

import random
from contextlib import closing

import apsw

from tests.messages import user

KEY = "sk-ant-" + "Zq7x" * 8


def stored_bytes(path):
    return b"".join(file.read_bytes() for file in path.parent.glob(path.name + "*"))


def sql(path, statement):
    with closing(apsw.Connection(str(path))) as connection:
        connection.set_busy_timeout(30_000)
        return connection.execute(statement).fetchall()


def found(repo, query, **options):
    return [hit.session_id for hit in repo.search(query, **options)]


def mark(number):
    """The text that only session `number` of `churn` has."""
    return f"zq{number:02}canary"


def churn(repo, seed, sessions=8, steps=250):
    """Interleave appends, edits, removals, drafts and metadata, so that cells move from page to page."""
    chance = random.Random(seed)
    chats = [repo.durable(f"s{number}") for number in range(sessions)]
    for step in range(steps):
        number = chance.randrange(sessions)
        chat, action = chats[number], chance.random()
        text = " ".join(f"{mark(number)}{chance.randrange(10**6)}" for _ in range(chance.choice([1, 3, 10, 40, 90])))
        if action < 0.55:
            chat.commit_turn(f"t{step}", [user(text), user(text[: len(text) // 3])])
        elif action < 0.65:
            chat.pop()
        elif action < 0.72:
            chat.append_draft("open", text)
        else:
            session = chat.session()
            session.metadata[f"k{chance.randrange(4)}"] = text
            if session.messages:
                index = chance.randrange(len(session.messages))
                session.messages[index] = session.messages[index].replace(content=text)
            repo.save(session)
