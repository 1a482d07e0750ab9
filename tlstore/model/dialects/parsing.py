"""Finding a body's dialect, and parsing it into blocks."""

from typing import NamedTuple

from tlstore.model.dialects import anthropic, chat, envelopes, gemini, langchain, responses
from tlstore.model.dialects.base import Block, Dialect, Kind, Node

# The first that claims a message has it. Chat is last, since the others share its roles.
DIALECTS = (
    langchain.LangChain(),
    gemini.Gemini(),
    anthropic.Anthropic(),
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

    def is_empty(self) -> bool:
        """Whether this is an assistant message with no content and no calls."""
        return self.role == "assistant" and all(
            not block.value if block.kind == "text" else block.kind == "reasoning" and block.node is None
            for block in self.blocks
        )

    def with_message(self, message: Node) -> Node:
        """The body with another message in it."""
        key = envelopes.message_field(self.body)
        return message if key is None else {**self.body, key: message}


def parse(body: Node) -> Parsed:
    message = body
    if isinstance(body.get("content"), str) and "type" not in body and CHAT.claims(body):
        dialect: Dialect = CHAT  # most messages, and no other dialect would claim them
    else:
        if key := envelopes.message_field(body):
            message = body[key]
        for dialect in DIALECTS:
            if dialect.claims(message):
                break
        else:
            dialect = UNKNOWN
    blocks = dialect.blocks(message)
    answers = blocks and blocks[0].kind == "result" and all(block.kind == "result" for block in blocks)
    return Parsed(body, message, dialect, "tool" if answers else dialect.role(message), blocks)
