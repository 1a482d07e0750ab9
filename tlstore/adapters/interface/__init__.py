"""All that an adapter needs of tlstore. Those in this package use nothing else; docs/adapters.md is the guide."""

from tlstore._fastmerge import copy_tree, footprint, same
from tlstore.adapters.interface.arguments import MEMORY, no_connection, one_store
from tlstore.adapters.interface.backend import Backend, Done, StoreTx, in_asyncio
from tlstore.adapters.interface.naming import join_key, message_id, missing_extra, split_key
from tlstore.adapters.interface.session import StoredSession
from tlstore.adapters.interface.sharing import Store
from tlstore.aio.dispatch import Uncancellable
from tlstore.model.codec import decode as decode_json
from tlstore.model.codec import encode as encode_json
from tlstore.model.codec import exact_copy
from tlstore.model.limits import MESSAGE_BYTES, TITLE_CHARACTERS, check_id, check_key
from tlstore.model.message import Body, Encoded, Message, encode_dated, encode_message, shared_body
from tlstore.model.policy import PersistencePolicy, filter_message
from tlstore.model.redaction import marks_credential, redact, redact_text
from tlstore.model.redaction.masker import Embedded, Left, Masker
from tlstore.storage.tables.records import Summary

__all__ = [
    "MEMORY", "MESSAGE_BYTES", "TITLE_CHARACTERS", "Backend", "Body", "Done", "Embedded", "Encoded", "Left", "Masker",
    "Message", "PersistencePolicy", "Store", "StoreTx", "StoredSession", "Summary", "Uncancellable", "check_id",
    "check_key", "copy_tree", "decode_json", "encode_dated", "encode_json", "encode_message", "exact_copy",
    "filter_message", "footprint", "in_asyncio", "join_key", "marks_credential", "message_id", "missing_extra",
    "no_connection", "one_store", "redact", "redact_text", "same", "shared_body", "split_key",
]  # fmt: skip
