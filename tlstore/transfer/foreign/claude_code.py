"""Claude Code transcripts."""

from typing import Any

from tlstore.errors import InvalidInput
from tlstore.model.codec import digest
from tlstore.model.limits import TITLE_CHARACTERS, check_id
from tlstore.transfer.foreign import ingest
from tlstore.transfer.foreign.conversation import Conversation, moment, text_in
from tlstore.transfer.job import Job
from tlstore.transfer.spool import BATCH_BYTES

_ORIGIN = "claude-code"
_TITLE_KEYS = {"custom-title": "customTitle", "ai-title": "aiTitle"}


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
        job, latest = self._job, dict[str, tuple[int, str]]()
        everywhere = [id for ids in self.sessions.values() for id in ids]
        for path, line, leaf, title in self.lines:
            found = ingest.locate(job.access, leaf, [*self.sessions.get(path, ()), *everywhere])
            if found is None:
                job.leave_out(line, "summary of a conversation that is not here", harmless=True, path=path)
            elif found[0] not in self.titled and found[1] >= latest.get(found[0], (0, ""))[0]:
                latest[found[0]] = found[1], title
        for id, (_, title) in latest.items():
            ingest.retitle(job.access, id, job.access.filtered_text(title)[:TITLE_CHARACTERS])


class Reader:
    """Each line's `message` is stored under the line's uuid. A subagent's lines go to a child session."""

    def __init__(self, job: Job, summaries: Summaries) -> None:
        self._job, self._summaries = job, summaries
        self._conversations: dict[str, Conversation] = {}
        # Older versions write subagents into the main file, told apart only by their chains of uuids.
        self._chains: dict[str, str] = {}
        self._titles: dict[str, dict[str, str]] = {}
        self._unflushed: dict[str, Conversation] = {}
        self._pending_bytes = 0

    def feed(self, line: int, entry: dict[str, Any]) -> None:
        kind, session_id = text_in(entry, "type"), text_in(entry, "sessionId")
        agent = self._agent(entry)
        if kind in ("user", "assistant"):
            if session_id is None:
                raise InvalidInput("the message has no sessionId")
            self._add(self._conversation(line, check_id(session_id), agent), entry)
        elif kind == "summary" and (leaf := text_in(entry, "leafUuid")) and (title := text_in(entry, "summary")):
            self._summaries.lines.append((self._job.path, line, leaf, title))
        elif kind in _TITLE_KEYS and session_id and (title := text_in(entry, _TITLE_KEYS[kind])):
            self._titles.setdefault(session_id, {})[kind] = title
        elif kind is None:
            raise InvalidInput("not a Claude Code entry: it has no type")
        else:
            self._job.leave_out(line, f"{kind:.40} entry", harmless=True)

    def _agent(self, entry: dict[str, Any]) -> str | None:
        if entry.get("isSidechain") is not True:
            return None
        if agent := text_in(entry, "agentId"):
            return agent
        uuid = text_in(entry, "uuid") or ""
        chain = self._chains[uuid] = self._chains.get(text_in(entry, "parentUuid") or "-", uuid)
        return chain

    def _conversation(self, line: int, session_id: str, agent: str | None) -> Conversation:
        id, parent_id = (session_id, None) if agent is None else (f"{session_id}/agent-{agent}", session_id)
        if id not in self._conversations:
            self._conversations[id] = Conversation(self._job, _ORIGIN, id, line, parent_id=parent_id)
        return self._conversations[id]

    def _add(self, conversation: Conversation, entry: dict[str, Any]) -> None:
        message, before = entry.get("message"), conversation.pending_bytes
        if not isinstance(message, dict):
            raise InvalidInput("the entry has no message object")
        model = text_in(message, "model")
        if model != "<synthetic>":
            conversation.model = model or conversation.model
        conversation.note("cwd", text_in(entry, "cwd"))
        conversation.note("git_branch", text_in(entry, "gitBranch"))
        id = text_in(entry, "uuid") or digest(entry).hex()
        conversation.add(id, message, moment(entry.get("timestamp")), may_title=not entry.get("isMeta"))
        # A response is written as one line for each block, and every one of them repeats its usage.
        if isinstance(usage := message.get("usage"), dict) and model != "<synthetic>":
            conversation.count(text_in(message, "id") or id, model, usage, moment(entry.get("timestamp")))
        self._unflushed[conversation.id] = conversation
        self._pending_bytes += conversation.pending_bytes - before
        if self._pending_bytes > 2 * BATCH_BYTES:
            for waiting in self._unflushed.values():
                waiting.flush()
            self._unflushed, self._pending_bytes = {}, 0

    def finish(self) -> None:
        for id, conversation in self._conversations.items():
            if titles := self._titles.get(id):
                conversation.title = titles.get("custom-title") or titles["ai-title"]
                self._summaries.titled.add(id)
            conversation.finish()
            if not conversation.refused:
                self._summaries.sessions.setdefault(self._job.path, []).append(id)
