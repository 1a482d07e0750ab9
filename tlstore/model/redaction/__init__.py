"""Mask credentials, or a given string, in text, JSON trees and streams."""

from tlstore.model.redaction.streams import split_stream
from tlstore.model.redaction.text import MASK, credential_spans, redact_text
from tlstore.model.redaction.trees import escaped_forms, marks_credential, mask_key, redact, replace_text

__all__ = [
    "MASK",
    "credential_spans",
    "escaped_forms",
    "marks_credential",
    "mask_key",
    "redact",
    "redact_text",
    "replace_text",
    "split_stream",
]
