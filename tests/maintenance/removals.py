"""Random writes, searches and removals, beside a model of which text the store should still hold."""

import random
import re
from contextlib import closing
from pathlib import Path

import apsw

import tlstore
from tests.maintenance.files import stored_bytes
from tests.messages import assistant, user

_MARK = re.compile(r"zq\d+qz")
# Words in a message. The largest is too long to be indexed whole.
_SIZES = [1] * 12 + [5] * 8 + [40] * 6 + [300] * 3 + [3000]


def _marks(value):
    return set(_MARK.findall(repr(value)))


class _Run:
    """Each text has a mark of its own. `held` has every session's marks by place, and `state` the shared values'."""

    def __init__(self, folder, seed):
        self.path, self.chance, self.serial = Path(folder) / "store.db", random.Random(seed), 0
        self.held, self.state, self.past_ids, self.faults, self.checks = {}, {}, set(), [], 0
        self.owners = [self.mark(), self.mark()]
        # The second repository keeps the WAL from going when the first closes.
        self.repo, self.other = self.open(), self.open()

    def open(self):
        return tlstore.open(self.path, durability="process")

    def mark(self):
        self.serial += 1
        return f"zq{self.serial}qz"

    def text(self):
        """A mark and a text. Words that differ only at the end make whole words the keys of the index's pages."""
        mark, count = self.mark(), self.chance.choice(_SIZES)
        words = (f"w{self.chance.randrange(500)}{mark}" for _ in range(count // 4 + 1))
        return mark, f"{mark} common " + " ".join(word + end for word in words for end in "abcd"[:count])

    def messages(self, id):
        return [key for kind, key in self.held[id] if kind == "message"]

    def append(self, id):
        texts = [self.text() for _ in range(self.chance.choice([1, 2, 6]))]
        bodies = [self.chance.choice([user, assistant])(text) for _, text in texts]
        for entry, (mark, _) in zip(self.repo.durable(id).append(bodies).entry_ids, texts, strict=True):
            self.held[id]["message", entry] = mark

    def pop(self, id):
        if active := [message for message in self.repo.load(id).messages if not message.archived]:
            self.repo.durable(id).pop()
            del self.held[id]["message", active[-1].id]

    def rewind(self, id):
        if entries := self.messages(id):
            cut = self.chance.randrange(len(entries))
            self.repo.rewind(id, before=entries[cut])
            for entry in entries[cut:]:
                del self.held[id]["message", entry]

    def edit(self, id):
        session = self.repo.load(id)
        if active := [index for index, message in enumerate(session.messages) if not message.archived]:
            index = self.chance.choice(active)
            old = session.messages[index]
            if self.chance.random() < 0.5:
                del session.messages[index], self.held[id]["message", old.id]
            else:
                self.held[id]["message", old.id], text = self.text()
                session.messages[index] = old.replace(content=text)
            self.repo.save(session)

    def archive(self, id):
        session = self.repo.load(id)
        if active := [message for message in session.messages if not message.archived][:-1]:
            staged = session.copy()
            staged.archive(through=active[-1].id)
            self.repo.checkpoint_retrieval_window(session, staged)

    def rename(self, id):
        self.held[id]["copied", "title"] = mark = self.mark()
        self.repo.rename(id, mark)

    def metadata(self, id):
        self.held[id]["copied", "metadata"], text = self.text()
        self.repo.update(id, lambda session: session.metadata.update(note=text))

    def draft(self, id):
        turns = [key for kind, key in self.held[id] if kind == "draft"]
        if turns:
            self.repo.durable(id).abort_turn(turns[0])
            del self.held[id]["draft", turns[0]]
        else:
            turn = f"turn{self.serial}"
            self.held[id]["draft", turn], text = self.text()
            self.repo.durable(id).append_draft(turn, text)

    def input(self, id):
        pending = [key for kind, key in self.held[id] if kind == "input"]
        if pending:
            self.repo.inbox.cancel(id, pending[0])
            del self.held[id]["input", pending[0]]
        else:
            mark, text = self.text()
            self.held[id]["input", self.repo.inbox.deliver(id, user(text)).message_id] = mark

    def record(self, id):
        self.held[id]["record", ""], text = self.text()
        self.repo.records.put(id, "space", {"key": text.encode()})

    def shared(self, id):
        owner = id.partition("/")[0]
        if self.state.pop(owner, None) and self.chance.random() < 0.5:
            self.repo.state.delete(owner, "key")
        else:
            self.state[owner], text = self.text()
            self.repo.state.set(owner, "key", text)

    def fork(self, id):
        copy = self.repo.fork(id, self.new_id()).id
        self.held[copy] = {place: mark for place, mark in self.held[id].items() if place[0] in ("message", "copied")}

    def search(self, id):
        """A message's mark finds it in every session that has it, and a removed mark finds nothing."""
        wanted = self.chance.choice(
            [*filter(None, self.held[id].values()), f"zq{self.chance.randrange(self.serial)}qz"]
        )
        places = ((one, place, mark) for one, held in self.held.items() for place, mark in held.items())
        expected = {(one, key) for one, (kind, key), mark in places if kind == "message" and mark == wanted}
        hits = self.chance.choice([self.repo, self.other]).search(wanted, limit=1000)
        if {(hit.session_id, hit.entry_id) for hit in hits} != expected:
            self.faults.append(f"a search for {wanted} found {len(hits)} messages, not {len(expected)}")

    def merge(self, id):
        """Leave the index in the middle of a merge, as a larger store's often is."""
        if self.repo.stats().search_indexed:
            with closing(apsw.Connection(str(self.path))) as connection:
                connection.execute(
                    "PRAGMA secure_delete = ON; PRAGMA synchronous = OFF; "
                    "INSERT INTO search (search, rank) VALUES ('usermerge', 4), ('merge', 3)"
                ).fetchall()

    def delete(self, id):
        del self.held[id]
        self.past_ids.add(id)
        self.audit("delete", stored_bytes, self.repo.delete(id).residue)

    def erase(self, id):
        owner = id.partition("/")[0]
        self.held = {one: held for one, held in self.held.items() if not one.startswith(owner)}
        self.past_ids = {one for one in self.past_ids if not one.startswith(owner)}
        self.state.pop(owner, None)
        self.audit("erase", stored_bytes, self.repo.erase(owner).residue)

    def scrub(self, id):
        mark = self.chance.choice([*filter(None, self.held[id].values()), self.mark()])
        for held in self.held.values():
            held.update({place: None for place in held if held[place] == mark})
        self.audit("scrub", stored_bytes, self.repo.scrub(mark).residue)

    def close(self, id):
        self.repo.close()
        self.audit("close", stored_bytes)
        self.repo = self.open()

    def backup(self, id):
        copy = self.path.with_name(f"backup{self.mark()[2:-2]}")
        with tlstore.open(self.path, readonly=self.chance.random() < 0.5) as source:
            source.backup(copy)
            self.audit("backup", lambda _: stored_bytes(copy))

    def audit(self, call, read, residue=None):
        """Nothing here holds a lease or a long read, so no call has a reason to leave a residue."""
        self.checks += 1
        live = _marks([self.held, self.state, self.past_ids])
        stored = set(_MARK.findall(read(self.path).decode("latin-1")))
        if stored - live or residue:
            self.faults.append(f"after {call} the files still hold {sorted(stored - live)}; residue: {residue}")

    def new_id(self):
        return f"{self.chance.choice(self.owners)}/{self.mark()}"

    def step(self):
        if len(self.held) < 2 or self.chance.random() < 0.05:
            self.held[self.repo.create(self.new_id()).id] = {}
        writes = [self.pop, self.rewind, self.edit, self.edit, self.archive, self.rename, self.metadata, self.draft]
        writes += [self.input, self.record, self.shared, self.fork, self.merge] + [self.append, self.search] * 7
        purges = [self.delete, self.delete, self.erase, self.scrub, self.close, self.backup]
        self.chance.choice(purges if self.chance.random() < 0.1 else writes)(self.chance.choice(list(self.held)))


def run(folder, seed, steps=60):
    """The faults of one run, and how many times it examined the files."""
    job = _Run(folder, seed)
    try:
        for _ in range(steps):
            job.step()
        job.delete(next(iter(job.held))) if job.held else job.close(None)
        job.faults += [str(problem) for problem in job.repo.check()]
    finally:
        job.repo.close()
        job.other.close()
    return [f"seed {seed}: {fault}" for fault in job.faults], job.checks
