"""A conversation store for Pydantic AI. It needs the `pydantic-ai` extra."""

from tlstore.adapters.interface import missing_extra

try:
    from tlstore.adapters.pydantic_ai.store import TLStoreConversationStore
except ImportError as error:
    raise missing_extra("pydantic-ai", error, "pydantic_ai") from error

__all__ = ["TLStoreConversationStore"]
