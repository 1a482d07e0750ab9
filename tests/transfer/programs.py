"""Small models of Claude Code, Codex and ChatGPT. Each writes its file, and keeps the history it would resume with."""

import json
from datetime import UTC, datetime
from itertools import count

from tests.messages import assistant, user
from tests.transfer.samples import START, jsonl

SESSION = "11111111-2222-4333-8444-555555555555"


class Program:
    """`context` has the bodies that the model would get, `said` every body ever written, and `spent` the tokens."""

    id = SESSION

    def __init__(self):
        self.numbers, self.said, self.spent = count(1), [], 0

    def stamp(self):
        return datetime.fromtimestamp(START + next(self.numbers), UTC).isoformat()

    def words(self, what):
        return f"{what} {next(self.numbers)}"


class ClaudeCode(Program):
    def __init__(self):
        super().__init__()
        self.lines, self.tip, self.active, self.marks = [], None, [], []

    @property
    def context(self):
        return [body for _, body in self.active]

    def line(self, kind, **more):
        uuid = f"e{next(self.numbers)}"
        entry = {"type": kind, "uuid": uuid, "parentUuid": self.tip, "sessionId": self.id, "timestamp": self.stamp()}
        self.lines.append(entry | more)
        self.tip = uuid
        return uuid

    def say(self, body, **more):
        self.active.append((self.line(body["role"], message=body, **more), body))
        self.said.append(body)
        return self.tip

    def reply(self, *blocks):
        id, self.spent = self.words("msg"), self.spent + len(blocks)
        bodies = [assistant([each]) | {"id": id, "usage": {"output_tokens": n}} for n, each in enumerate(blocks, 1)]
        return [self.say(body | {"model": f"m-{len(self.marks) // 3}"}) for body in bodies]

    def queue(self, operation, **more):
        entry = {"type": "queue-operation", "operation": operation, "sessionId": self.id, "timestamp": self.stamp()}
        self.lines.append(entry | more)

    def turn(self, calls=0, typed=None):
        """`typed` is how a prompt typed during the calls is recorded: "attachment", "queue" or "both"."""
        self.marks.append((self.tip, list(self.active)))
        self.say(user(self.words("question")))
        self.line("attachment", attachment={"type": "date"})
        if calls:
            ids = [self.words("call") for _ in range(calls)]
            lines = self.reply(*({"type": "tool_use", "id": id, "name": "Read", "input": {}} for id in ids))
            for id, line in zip(ids, lines, strict=True):
                self.say(user([{"type": "tool_result", "tool_use_id": id, "content": "read"}]), parentUuid=line)
        if typed:
            body = user(text := self.words("meanwhile"))
            if typed != "attachment":
                self.queue("enqueue", content=text)
                self.queue("remove")
            if typed != "queue":
                self.line("attachment", attachment={"type": "queued_command", "commandMode": "prompt", "prompt": text})
            self.active.append((None, body))
            self.said.append(body)
        self.reply({"type": "text", "text": self.words("answer")})

    def rewind(self, to):
        """Go back to before any prompt, also one that was undone or compacted. Only the next turn shows it."""
        self.tip, active = self.marks[to]
        self.active = list(active)

    def compact(self, keep=0):
        kept = self.active[len(self.active) - keep :]
        self.line("system", subtype="compact_boundary", parentUuid=None, logicalParentUuid=self.tip)
        boundary, self.active = self.lines[-1], []
        anchor = self.say(user(self.words("summary")), isCompactSummary=True)
        if kept:
            boundary["compactMetadata"] = {"preservedMessages": {"anchorUuid": anchor, "uuids": [id for id, _ in kept]}}
            self.active += kept
            self.marks.clear()

    def step(self, random, plain=False):
        """With `plain`, it writes nothing that the SDK's reader leaves out."""
        roll = random.random()
        if roll < 0.3 and self.marks:
            self.rewind(random.randrange(len(self.marks)))
        elif roll < 0.5 and self.active:
            self.compact(0 if plain else random.randrange(2))
        self.turn(random.randrange(4), None if plain else random.choice([None, None, "attachment", "queue", "both"]))

    def files(self):
        return {f"{self.id}.jsonl": jsonl(self.lines)}


def item(role, text):
    kind = "output_text" if role == "assistant" else "input_text"
    return {"type": "message", "role": role, "content": [{"type": kind, "text": text}]}


class Codex(Program):
    def __init__(self, id=SESSION, **meta):
        super().__init__()
        self.id, self.rollouts, self.context, self.marks, self.total = id, {}, [], [], 0
        self.ordinal = meta.get("history_base", {}).get("end_ordinal_exclusive", 0)
        self.open(id, **meta)

    def open(self, rollout, **meta):
        self.rollout, self.rollouts[rollout] = rollout, []
        self.line("session_meta", id=self.id, **meta)

    def line(self, kind, **payload):
        entry = {"timestamp": self.stamp(), "ordinal": self.ordinal, "type": kind, "payload": payload}
        self.rollouts[self.rollout].append(entry)
        self.ordinal += 1

    def say(self, role, text):
        self.line("response_item", **item(role, text))
        self.context = [*self.context, item(role, text)]
        self.said.append(item(role, text))

    def count(self, **last):
        info = {"total_token_usage": {"total_tokens": self.total}, "last_token_usage": last}
        self.line("event_msg", type="token_count", info=info)

    def turn(self, announced=False):
        self.marks.append((self.rollout, self.ordinal, self.context, self.total))
        if announced:
            self.say("developer", "<model_switch>Another model</model_switch>")
            self.say("user", "<environment_context>/app</environment_context>")
        self.say("user", self.words("question"))
        self.say("assistant", self.words("answer"))
        self.spent, self.total = self.spent + 7, self.total + 7
        for _ in range(2):
            self.count(input_tokens=0, output_tokens=7)

    def roll_back(self, turns):
        self.line("event_msg", type="thread_rolled_back", num_turns=turns)
        texts = [each["content"][0]["text"] for each in self.context]
        if prompts := [n for n, text in enumerate(texts) if not text.startswith(("<", "answer"))]:
            cut = prompts[max(0, len(prompts) - turns)]
            while cut > prompts[0] and texts[cut - 1].startswith("<"):
                cut -= 1
            self.context = self.context[:cut]

    def revert(self, to):
        base, self.ordinal, self.context, self.total = self.marks[to]
        self.open(f"r{next(self.numbers)}", history_base={"thread_id": base, "end_ordinal_exclusive": self.ordinal})

    def compact(self):
        self.context = [item("user", self.words("kept")), item("user", self.words("summary"))]
        self.said += self.context
        self.line("compacted", message="", replacement_history=self.context)
        self.count(input_tokens=0, output_tokens=0, total_tokens=6000)

    def step(self, random):
        roll = random.random()
        if roll < 0.2 and self.marks:
            self.roll_back(random.randrange(1, 4))
        elif roll < 0.35 and self.marks:
            self.revert(random.randrange(len(self.marks)))
        elif roll < 0.5 and self.marks:
            self.compact()
        else:
            self.turn(random.random() < 0.3)

    def files(self):
        names = {id: self.id if id == self.id else f"{self.id}_{id}" for id in self.rollouts}
        return {f"rollout-{names[id]}.jsonl": jsonl(lines) for id, lines in self.rollouts.items()}


class ChatGPT(Program):
    def __init__(self):
        super().__init__()
        self.mapping, self.current, self.paths = {"root": {"parent": None, "message": None}}, "root", {"root": []}
        self.updated = START

    @property
    def context(self):
        return self.paths[self.current]

    def node(self, role, content, name=None, **more):
        id, self.updated = f"n{next(self.numbers)}", self.updated + 1
        message = {"author": {"role": role, "name": name}, "create_time": self.updated, "content": content} | more
        self.mapping[id] = {"id": id, "parent": self.current, "message": message}
        self.paths[id], self.current = self.context, id

    def say(self, role, text):
        self.node(role, {"content_type": "text", "parts": [text]})
        self.said.append({"role": role, "content": text})
        self.paths[self.current] = [*self.context, self.said[-1]]

    def step(self, random):
        if (roll := random.random()) < 0.5:
            self.current, self.updated = random.choice(list(self.mapping)), self.updated + 1
        if roll > 0.2 or not self.said:
            self.say("user", self.words("question"))
            self.say("assistant", self.words("answer"))

    def conversation(self):
        times = {"create_time": START, "update_time": self.updated}
        return {"id": self.id, "title": "A chat", "mapping": self.mapping, "current_node": self.current} | times

    def files(self):
        return {"conversations.json": json.dumps([self.conversation()]).encode()}


def shape(repo, id=SESSION):
    """All that an import decides about a session, with each line as it would be after a switch to it."""
    chat, session = repo.durable(id), repo.load(id)

    def line(through):
        return [(one.entry_id, one.archived) for one in chat.transcript(line=through, limit=1000)]

    return {
        "header": (session.title, session.model, session.created_at, session.updated_at, dict(session.metadata)),
        "messages": [(one.id, one.created_at, one.archived, one.is_summary, one.to_dict()) for one in chat.messages()],
        "branches": {one.entry_id: (one.after, one.message_count, line(one.entry_id)) for one in chat.branches()},
        "usage": repo.usage.totals(id, by="day"),
    }


def stored_count(repo, id=SESSION):
    return len(list(repo.durable(id).messages())) + sum(one.message_count for one in repo.durable(id).branches())
