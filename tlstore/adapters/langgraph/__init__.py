"""A LangGraph checkpointer that stores each message once. It needs the `langgraph` extra."""

from tlstore.adapters.interface import missing_extra

try:
    from tlstore.adapters.langgraph.saver import TLStoreSaver
except ImportError as error:
    raise missing_extra("langgraph", error, "langgraph") from error

__all__ = ["TLStoreSaver"]
