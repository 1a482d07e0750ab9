"""Claude Code transcripts."""

import os
import re
from typing import Any

from tlstore.errors import InvalidInput
from tlstore.model.codec import digest
from tlstore.model.dialects.base import field, sequence
from tlstore.model.limits import TITLE_CHARACTERS, check_id
from tlstore.transfer.foreign import claude_links, ingest, other_kinds
from tlstore.transfer.foreign._fields import block_texts, moment, text_in
from tlstore.transfer.foreign.claude_links import Entry, Preserved
from tlstore.transfer.foreign.claude_queue import Prompt, Queue, attached_prompt
from tlstore.transfer.foreign.storing import store
from tlstore.transfer.foreign.tree import Bodies, Tree, spent
from tlstore.transfer.job import Job

_TITLE_KEYS = {"custom-title": "customTitle", "ai-title": "aiTitle"}
_NAMED_BY_UUID = re.compile(rf"({other_kinds.UUID})\.jsonl")


def recognises(entry: dict[str, Any]) -> bool:
    return text_in(entry, "type") is not None and (
        "leafUuid" in entry
        or ("sessionId" in entry and "role" not in entry)
        or ("messageId" in entry and "snapshot" in entry)
    )


class Summaries:
    """A folder's summary lines. Each titles the conversation that has a given message, often in another file."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self.lines: list[tuple[str, int, str, str]] = []
        # The sessions of each file, and those that have a title of their own.
        self.sessions: dict[str, list[str]] = {}
        self.titled: set[str] = set()

    def apply(self) -> None:
        if not self.lines:
            return
        job, latest = self._job, dict[str, tuple[int, str]]()
        job.flush()
        everywhere = (id for ids in self.sessions.values() for id in ids)
        located = ingest.locate(job.access, list({leaf for _, _, leaf, _ in self.lines}), everywhere)
        for path, line, leaf, title in self.lines:
            positions = located.get(leaf, {})
            id = next((id for id in (*self.sessions.get(path, ()), *positions) if id in positions), None)
            if id is None:
                job.leave_out(line, "summary of a conversation that is not here", harmless=True, path=path)
            elif id not in self.titled and positions[id] >= latest.get(id, (0, ""))[0]:
                latest[id] = positions[id], title
        for id, (_, title) in latest.items():
            ingest.retitle(job.access, id, job.access.filtered_text(title)[:TITLE_CHARACTERS])


class _Transcript:
    """The entries of one session or subagent, in file order."""

    def __init__(self, tree: Tree, line: int) -> None:
        self.tree, self.line = tree, line
        self.entries: claude_links.Entries = {}
        self.preserved: list[Preserved] = []
        self.queue: Queue | None = None
        self.last: str | None = None
        self.last_response: str | None = None

    def put(self, entry: Entry) -> None:
        self.entries.pop(entry.id, None)
        self.entries[entry.id] = entry
        self.last = entry.id

    def adopt(self, other: "_Transcript", id: str) -> None:
        """Take over the other's entries, from the first of the conversation that leads to one of them."""
        *_, root = claude_links.ancestors(other.entries, id)
        ids = list(other.entries)
        for each in ids[ids.index(root.id) :]:
            self.put(other.entries.pop(each))
        self.preserved += other.preserved
        self.tree.usage |= {key: each for key, each in other.tree.usage.items() if each.message_id in self.entries}


def _preserved(id: str, metadata: object) -> Preserved:
    listed, segment = field(metadata, "preservedMessages"), field(metadata, "preservedSegment")
    ids = [each for each in sequence(listed, "uuids") if isinstance(each, str)]
    anchor = text_in(listed if ids else segment, "anchorUuid")
    return Preserved(id, anchor, ids, text_in(segment, "headUuid"), text_in(segment, "tailUuid"))


class Reader:
    """Each line's `message` is stored under the line's uuid. A subagent's lines go to a child session."""

    def __init__(self, job: Job, bodies: Bodies, summaries: Summaries) -> None:
        self._job, self._bodies, self._summaries = job, bodies, summaries
        self._transcripts: dict[str, _Transcript] = {}
        self._last_main: _Transcript | None = None
        # Older versions write subagents into the main file, told apart only by their chains of uuids.
        self._chains: dict[str, str] = {}
        self._titles: dict[str, dict[str, str]] = {}
        self._has_lost_a_line = False

    def lost(self) -> None:
        self._has_lost_a_line = True

    def feed(self, line: int, entry: dict[str, Any]) -> None:
        kind, session_id = text_in(entry, "type"), text_in(entry, "sessionId")
        if kind is None:
            self.lost()
            raise InvalidInput("not a Claude Code entry: it has no type")
        message = entry.get("message")
        if other_kinds.is_model_call(entry):
            self._job.leave_out(line, "side log of a model call", harmless=True)
            return
        if isinstance(message, dict) and "content" not in message:
            other_kinds.refuse_known(entry)
        if kind in ("user", "assistant"):
            if session_id is None:
                self.lost()
                raise InvalidInput("the message has no sessionId")
            self._add(self._transcript(line, session_id, entry), entry, message)
        elif session_id and (prompt := attached_prompt(entry)):
            self._add(self._transcript(line, session_id, entry), entry, prompt)
        elif kind == "summary" and (leaf := text_in(entry, "leafUuid")) and (title := text_in(entry, "summary")):
            self._summaries.lines.append((self._job.path, line, leaf, title))
        elif kind in _TITLE_KEYS and session_id and (title := text_in(entry, _TITLE_KEYS[kind])):
            self._titles.setdefault(session_id, {})[kind] = title
        else:
            if session_id and kind == "queue-operation":
                transcript = self._transcript(line, session_id, entry)
                transcript.queue = transcript.queue or Queue()
                transcript.queue.apply(entry)
            elif session_id and (id := text_in(entry, "uuid")):
                self._link(self._transcript(line, session_id, entry), entry, id)
            if text_in(message, "role"):
                raise InvalidInput(f"a message in an entry of the unknown type {kind!r:.40}")
            self._job.leave_out(line, f"{kind:.40} entry", harmless=True)

    def _agent(self, entry: dict[str, Any]) -> str:
        if agent := text_in(entry, "agentId"):
            return agent
        uuid, parent = text_in(entry, "uuid") or "", text_in(entry, "parentUuid") or text_in(entry, "logicalParentUuid")
        chain = self._chains[uuid] = self._chains.get(parent or "-", uuid)
        return chain

    def _transcript(self, line: int, session_id: str, entry: dict[str, Any]) -> _Transcript:
        agent = self._agent(entry) if entry.get("isSidechain") is True else None
        id, parent_id = (session_id, None) if agent is None else (f"{session_id}/agent-{agent}", session_id)
        if (transcript := self._transcripts.get(id)) is None:
            tree = Tree(self._job.access, self._bodies, "claude-code", check_id(id), parent_id)
            transcript = self._transcripts[id] = _Transcript(tree, line)
        if agent is None and "uuid" in entry:
            # The file of an accepted plan, or of a resumed session, starts with lines that have the old id.
            if (other := self._last_main) is not None and other is not transcript:
                parent = text_in(entry, "parentUuid")
                if parent in other.entries and parent not in transcript.entries:
                    transcript.adopt(other, parent)
            self._last_main = transcript
        return transcript

    def _link(self, transcript: _Transcript, entry: dict[str, Any], id: str) -> Entry:
        parent = text_in(entry, "parentUuid")
        if compacts := entry.get("subtype") == "compact_boundary":
            parent = text_in(entry, "logicalParentUuid")
            transcript.preserved.append(_preserved(id, entry.get("compactMetadata")))
        may_be_lost = compacts or "parentUuid" not in entry or (parent is not None and self._has_lost_a_line)
        if may_be_lost and parent not in transcript.entries:
            parent = transcript.last
        transcript.put(linked := Entry(id, parent, compacts))
        return linked

    def _add(self, transcript: _Transcript, entry: dict[str, Any], message: object) -> None:
        tree, at = transcript.tree, moment(entry.get("timestamp"))
        linked = self._link(transcript, entry, text_in(entry, "uuid") or digest(entry).hex())
        if not isinstance(message, dict):
            raise InvalidInput("the entry has no message object")
        linked.saved, linked.is_message = self._bodies.save(linked.id, message, at), True
        if "git_branch" not in tree.metadata or "cwd" not in tree.metadata:
            tree.note("cwd", text_in(entry, "cwd"))
            tree.note("git_branch", text_in(entry, "gitBranch"))
        if entry["type"] == "assistant":
            linked.response, linked.calls = text_in(message, "id"), block_texts(message, "tool_use", "id")
            if transcript.queue and (linked.response is None or linked.response != transcript.last_response):
                self._add_absorbed(transcript, transcript.queue.absorbed(), linked)
            transcript.last_response = linked.response
            self._count(tree, entry, linked, at)
        else:
            linked.answers = block_texts(message, "tool_result", "tool_use_id")
            linked.summary = entry.get("isCompactSummary") is True
            linked.may_title = not (linked.answers or linked.summary or entry.get("isMeta"))
            if transcript.queue:
                transcript.queue.written(message)

    def _add_absorbed(self, transcript: _Transcript, prompts: list[Prompt], response: Entry) -> None:
        for prompt in prompts:
            while prompt.id in transcript.entries:
                prompt.id += "+"
            saved = self._bodies.save(prompt.id, prompt.message, prompt.at)
            transcript.put(Entry(prompt.id, response.parent, is_message=True, saved=saved))
            response.parent = prompt.id
            transcript.put(response)

    def _count(self, tree: Tree, entry: dict[str, Any], linked: Entry, at: float | None) -> None:
        model, usage = text_in(entry["message"], "model"), entry["message"].get("usage")
        if model == "<synthetic>":
            return
        tree.used(model)
        if not isinstance(usage, dict):
            return
        key = check_id(linked.response or linked.id, "usage key")
        if "forkedFrom" in entry or entry.get("requestSessionId") not in (None, entry["sessionId"]):
            tree.not_spent[key] = None
        else:
            # A response is written as one line for each block, and the last has its final usage.
            first = tree.usage.get(key)
            tree.usage[key] = spent(tree.access, model, usage, at, linked.id if first is None else first.message_id)

    def finish(self) -> None:
        found = [each for each in self._transcripts.values() if any(one.is_message for one in each.entries.values())]
        named = _NAMED_BY_UUID.fullmatch(os.path.basename(self._job.path))
        if named and len(found) == 1 and found[0].tree.parent_id is None and found[0].last_response is None:
            found[0].tree.id = named[1]  # An accepted plan that has no reply yet.
        for transcript in sorted(found, key=lambda each: each.tree.parent_id is not None):
            tree = transcript.tree
            claude_links.relink(transcript.entries, transcript.preserved)
            claude_links.fill(tree, transcript.entries)
            transcript.entries.clear()
            if titles := self._titles.get(tree.id):
                tree.title = titles.get("custom-title") or titles["ai-title"]
                self._summaries.titled.add(tree.id)
            if store(self._job, tree, transcript.line):
                self._summaries.sessions.setdefault(self._job.path, []).append(tree.id)
