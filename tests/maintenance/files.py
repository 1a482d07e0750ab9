"""Looking at a store's files, and damaging them."""

import random
import re
import shutil
import tempfile
import zlib
from contextlib import closing, suppress

import apsw

from tests.messages import user
from tests.systems import readable

KEY = "sk-ant-" + "Zq7x" * 8


def stored_bytes(path):
    """The bytes of a store's files, and the text of the index's compressed word lists."""
    raw = b"".join(file.read_bytes() for file in readable(path.parent.glob(path.name + "*")))
    return raw + b"".join(_word_lists(path, raw)) if b"search_words" in raw else raw


def _word_lists(path, raw):
    for start in re.finditer(b"\x78\x01", raw):  # Those that fit a page, whether or not a row still holds them.
        with suppress(zlib.error):
            yield zlib.decompress(raw[start.start() : start.start() + 4096])
    with tempfile.TemporaryDirectory() as folder, suppress(apsw.Error, zlib.error):
        for file in readable(path.parent.glob(path.name + "*")):  # Opening the store itself could change its files.
            shutil.copy(file, folder)
        for (packed,) in sql(f"{folder}/{path.name}", "SELECT words FROM search_words"):
            yield zlib.decompress(packed)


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
