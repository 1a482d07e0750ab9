"""Mask credentials, or a given string, in text, JSON trees and streams."""

from tlstore.model.redaction.rule import MASK
from tlstore.model.redaction.streams import split_stream, stream_context
from tlstore.model.redaction.text import credential_spans, redact_text
from tlstore.model.redaction.trees import marks_credential, mask_key, redact

__all__ = [
    "MASK",
    "credential_spans",
    "marks_credential",
    "mask_key",
    "redact",
    "redact_text",
    "split_stream",
    "stream_context",
]
