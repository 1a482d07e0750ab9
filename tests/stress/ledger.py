"""The record of what was attempted and acknowledged, and the audit of a store against it."""

import asyncio
import hashlib
import re
from collections import Counter, defaultdict
from typing import NamedTuple

# How many marks each kind of operation leaves.
PARTS = {
    "turn": 4,
    "undone": 2,
    "save": 3,
    "update": 1,
    "rewrite": 3,
    "run": 2,
    "deliver": 1,
    "transfer": 2,
    "group": 2,
    "family": 2,
    "regenerate": 4,
    "stream": 1,
    "delete": 0,
}
PARTS |= {"openai": 2, "claude": 2, "adk": 2, "langgraph": 2, "pydantic": 2}

_MARK = re.compile(r"<<([\w.]+) (\d) (\d+) (x*)>>")


class Entry(NamedTuple):
    event: str  # began, acknowledged or refused
    token: str
    kind: str
    target: str
    seconds: float = 0.0

    def encode(self):
        return (" ".join(map(str, self)) + "\n").encode()

    @classmethod
    def decode(cls, line):
        *words, seconds = line.split()
        return cls(*words, float(seconds))


def mark(token, part, size):
    return f"<<{token} {part} {size} {'x' * size}>>"


def _marks(value):
    """The (token, part) of each undamaged mark in a value."""
    return [(token, int(part)) for token, part, size, text in _MARK.findall(repr(value)) if len(text) == int(size)]


def audit(repo, entries, adapters=None, known=None):
    """Everything in which the store differs from the record. It is empty if the store is right.

    `known` keeps what was found in each store, so that one with the very same pages is not read again.
    """
    places = tuple(sorted({(entry.kind, entry.target) for entry in entries if entry.kind in (adapters or {})}))
    known, key = ({}, None) if known is None else (known, (_digest_of_pages(repo), places))
    if key not in known:
        problems = [f"check: {problem}" for problem in repo.check()]
        known[key] = _stored_marks(repo, problems) + _adapter_marks(repo, places, adapters), problems
    faults, found = known[key][1].copy(), defaultdict(list)
    for token, part in known[key][0]:
        found[token].append(part)
    latest = {entry.token: entry for entry in entries}
    deletes = {entry.target: entry.event for entry in latest.values() if entry.kind == "delete"}
    faults += [f"never written: {token}" for token in found.keys() - latest.keys()]
    for token, entry in latest.items():
        parts, whole = sorted(found.get(token, [])), list(range(PARTS[entry.kind]))
        if len(set(parts)) < len(parts):
            faults.append(f"repeated: {entry}")
        elif parts not in ([], whole):
            faults.append(f"partial: {entry} left {parts}")
        elif parts and (entry.event == "refused" or deletes.get(token) == "acknowledged"):
            faults.append(f"refused or deleted, yet stored: {entry}")
        elif parts != whole and entry.event == "acknowledged" and token not in deletes:
            faults.append(f"lost: {entry}")
    return faults


def _digest_of_pages(repo):
    return hashlib.sha256(repo._access.database.read(lambda tx: tx.connection.serialize("main"))).digest()


def _stored_marks(repo, faults):
    marks = []
    for kind in ("chat", "document", "counter", "job", "debit", "credit", "parent", "child"):
        for summary in repo.list(prefix=f"{kind} ", limit=10**9):
            session = repo.load(summary.id)
            bodies = [message.to_dict() for message in session.messages]
            waiting = [item.message.to_dict() for item in repo.inbox.pending(session.id)] if kind == "job" else []
            marks += _marks([bodies, session.metadata, waiting])
            faults += [f"{session.id}: {fault}" for fault in _disorder(kind, session, bodies)]
    for summary in repo.list(prefix="tree ", limit=10**9):
        chat, entries = repo.durable(summary.id), {}
        for line in (None, *(branch.entry_id for branch in chat.branches())):
            entries |= {entry.entry_id: entry for entry in chat.transcript(limit=10**9, line=line)}
        marks += _marks([(entry.content, entry.notes) for entry in entries.values()])
        faults += [
            f"{chat.id}: a reply has lost its alternative" for e in entries.values() if e.notes and not e.alternatives
        ]
    return marks + _marks([repo.durable(one.id).drafts() for one in repo.list(prefix="draft ", limit=10**9)])


def _disorder(kind, session, bodies):
    if kind == "counter" and session.metadata.get("count", 0) != len(bodies):
        yield "an update was lost"
    if kind == "job" and (epochs := [body["epoch"] for body in bodies if "epoch" in body]) != sorted(epochs):
        yield "a fenced run wrote after its successor"
    if kind == "chat":
        marks = _marks(bodies)
        sizes = Counter(token for token, _ in marks)
        if marks != [(token, part) for token, size in sizes.items() for part in range(size)]:
            yield "turns are interleaved"
    if kind == "document":
        # Only a rewrite's summary is a message with a mark numbered 2.
        summaries = [index for index, body in enumerate(bodies) if [part for _, part in _marks(body)] == [2]]
        if len(summaries) != len(session.archives):
            yield "summaries and archive events differ"
        if not all(session.messages[index - 1].archived for index in summaries):
            yield "a summary covers a message that is not archived"


def _adapter_marks(repo, places, adapters):
    async def read():
        return [await adapters[kind].read(repo, target) for kind, target in places]

    return _marks(asyncio.run(read()))
