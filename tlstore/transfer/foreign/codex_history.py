"""The history that Codex rebuilds on resume, from its items, rollbacks and compactions."""

import re
from collections.abc import Iterator
from typing import Any

from tlstore.errors import InvalidInput
from tlstore.model import codec, dialects
from tlstore.model.dialects import notices
from tlstore.transfer.foreign._fields import block_texts, moment, text_in
from tlstore.transfer.foreign.tree import Node, Tree

# The developer messages that announce a turn's settings, and are undone with it.
_DEVELOPER_CONTEXT = re.compile(
    r"\s*<(?:permissions instructions|model_switch|(?:apps|environments|plugins|skills)_instructions|git_attribution"
    r"|(?:collaboration|multi_agent)_mode|realtime_conversation|tools|personality_spec|(?:token|rollout)_budget"
    r"|context_window(?:_guidance)?)>",
    re.IGNORECASE,
)
# Such a message starts no turn.
_CONTEXT = {"user": notices.CODEX, "developer": _DEVELOPER_CONTEXT}
# The prompts that a compaction keeps when it lists none: 20,000 tokens of four bytes.
_KEPT_BYTES = 80_000


def _is_context(item: dict[str, Any]) -> bool:
    pattern = _CONTEXT.get(text_in(item, "role") or "")
    return pattern is not None and any(map(pattern.match, block_texts(item, None, "text")))


def _user(text: str) -> dict[str, Any]:
    return {"type": "message", "role": "user", "content": [{"type": "input_text", "text": text}]}


class History:
    """Replays rollouts into a tree. `tip` is the history's last node, and `prompt` a digest of the last prompt."""

    def __init__(self, tree: Tree) -> None:
        self._tree = tree
        self.tip: Node | None = None
        self.prompt = ""
        self._turns: set[Node] = set()
        self._context: set[Node] = set()
        self._timestamp: str | None = None
        self._seen: dict[str, int] = {}

    def start(self, tip: Node | None, prompt: str) -> None:
        """Begin a rollout that continues from a node."""
        self.tip, self.prompt, self._seen = tip, prompt, {}

    def _node(self, timestamp: str | None, content: object) -> tuple[Node, bool]:
        """The next node, and whether it is new. Its time and content make an id that a lost line does not shift."""
        if timestamp != self._timestamp:
            self._timestamp, self._seen = timestamp, {}
        name = codec.digest([timestamp, content]).hex()[:24]
        while True:
            count = self._seen[name] = self._seen.get(name, 0) + 1
            id = f"{name}.{count}"
            if (known := self._tree.nodes.get(id)) is None:
                return Node(id, self.tip, None), True
            if known.parent is self.tip:
                return known, False

    def add(self, timestamp: str | None, item: object, *, summary: bool = False) -> None:
        if not isinstance(item, dict):
            raise InvalidInput("an item is not a JSON object")
        # A copy in a compaction must not take the id of an item that follows it.
        node, is_new = self._node(timestamp, ["compacted", item] if summary else item)
        if is_new:
            node.saved, node.summary = self._tree.bodies.save(node.id, item, moment(timestamp)), summary
            self._tree.add(node)
        if _is_context(item):
            self._context.add(node)
        elif item.get("role") == "user" or item.get("type") == "agent_message":
            self._turns.add(node)
            node.may_title, self.prompt = not summary, codec.digest(item.get("content")).hex()
        self.tip = node

    def _active(self) -> Iterator[Node]:
        """The history since the last compaction, newest first."""
        node = self.tip
        while node is not None and not node.compacts:
            yield node
            node = node.parent

    def roll_back(self, count: int) -> None:
        """Undo the last turns. The context that announced them goes too, but not that before the first turn."""
        turns = (node for node in self._active() if node in self._turns)
        if undone := [node for _, node in zip(range(count), turns, strict=False)]:
            self.tip, has_earlier_turn = undone[-1].parent, next(turns, None) is not None
            while has_earlier_turn and self.tip is not None and self.tip in self._context:
                self.tip = self.tip.parent

    def compact(self, timestamp: str | None, payload: dict[str, Any]) -> None:
        if not isinstance(items := payload.get("replacement_history"), list):
            items = [*self._recent_prompts(), _user(text_in(payload, "message") or "(no summary available)")]
        boundary, _ = self._node(timestamp, "compacted")
        boundary.compacts = True
        self.tip = self._tree.add(boundary)
        for item in items:
            if text_in(item, "type") != "ghost_snapshot":
                self.add(timestamp, item, summary=True)

    def _recent_prompts(self) -> list[dict[str, Any]]:
        prompts, room, has_passed_summary = list[dict[str, Any]](), _KEPT_BYTES, False
        for node in self._active():
            if node.summary and not has_passed_summary:
                has_passed_summary = True  # The last item of a compaction is its summary.
            elif node in self._turns and node.saved is not None:
                text = dialects.text(codec.decode(self._tree.bodies.read(node.saved)))
                if (room := room - len(text.encode(errors="replace"))) < 0:
                    break
                prompts.append(_user(text))
        return prompts[::-1]
