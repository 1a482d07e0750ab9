"""Finding a body's dialect, and parsing it into blocks."""

from typing import NamedTuple

from tlstore.model.dialects import (
    anthropic,
    bedrock,
    chat,
    envelopes,
    gemini,
    interactions,
    langchain,
    pydantic_ai,
    responses,
)
from tlstore.model.dialects.base import Block, Dialect, Kind, Node, new_tuple, string

# The first that claims a message has it. Chat is last, since the others share its roles.
DIALECTS = (
    pydantic_ai.PydanticAI(),
    langchain.LangChain(),
    gemini.Gemini(),
    interactions.Interactions(),
    anthropic.Anthropic(),
    bedrock.Bedrock(),
    responses.Responses(),
    CHAT := chat.Chat(),
)
UNKNOWN = Dialect()


class Parsed(NamedTuple):
    """A body, the provider's message in it, and what that message holds."""

    body: Node
    message: Node
    dialect: Dialect
    role: str | None  # "tool" if it holds nothing but results
    blocks: list[Block]

    def of(self, kind: Kind) -> list[Block]:
        return [block for block in self.blocks if block.kind == kind]

    def is_bookkeeping(self) -> bool:
        """Whether this is a framework's own record, which no model reads."""
        return self.dialect is UNKNOWN and not self.of("unknown")

    def is_empty(self) -> bool:
        """Whether this is an assistant message with no content and no calls."""
        if self.role != "assistant":
            return False
        return all(
            not (block.value if block.node else block.value.strip())
            if block.kind == "text"
            else block.kind == "reasoning" and block.node is None
            for block in self.blocks
        )

    def with_message(self, message: Node) -> Node:
        """The body with another message in it."""
        return envelopes.with_message(self.body, envelopes.path_to_message(self.body), message)

    def describe(self, block: Block) -> str:
        """A block in an error message, which must not quote its content."""
        label = string(block.node, "type") or string(block.node, "role")
        what = "message" if block.node is self.message else "content block"
        return f"a {what} of type {label!r:.60}" if label else f"a {what} of no known type"


def parse(body: Node) -> Parsed:
    message, content, role = body, body.get("content"), body.get("role")
    dialect: Dialect = CHAT
    if type(content) is str and len(body) == 2 and role in ("user", "assistant", "system"):
        text = new_tuple(Block, ("text", None, content, None, "", False, False))
        return new_tuple(Parsed, (body, body, dialect, role, [text]))
    # No other dialect claims these, which are most of the rest.
    if not ((role == "tool" and "tool_call_id" in body) or (role == "assistant" and body.get("tool_calls"))):
        for key in envelopes.path_to_message(body):
            message = message[key]
        for dialect in DIALECTS:
            if dialect.claims(message):
                break
        else:
            dialect = UNKNOWN
            if message is body and envelopes.is_bookkeeping(body):
                texts = [block.value for block in dialect.content_blocks(content)]
                return Parsed(body, body, dialect, None, [Block("text", None, text) for text in texts if text])
    blocks = dialect.blocks(message)
    if message is not body and (ids := envelopes.open_ended_calls(body)):
        blocks = [block._replace(open_ended=block.id in ids) for block in blocks]
    answers = blocks and blocks[0].kind == "result" and (len(blocks) == 1 or all(b.kind == "result" for b in blocks))
    return new_tuple(Parsed, (body, message, dialect, "tool" if answers else dialect.role(message), blocks))
