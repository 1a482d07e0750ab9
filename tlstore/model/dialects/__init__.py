"""What a message means in each provider's format.

Every function takes a JSON object of any shape, never changes it and never raises on it. Each format has a module
that implements `base.Dialect`; `views` and `edits` work on the blocks that those parse.
"""

from tlstore.model.dialects.edits import (
    summary_message,
    with_error_result,
    without_content,
)
from tlstore.model.dialects.views import (
    is_instruction,
    is_message,
    is_user_turn,
    opaque_keys,
    role,
    searchable,
    text,
    tool_calls,
    tool_results,
)

__all__ = [
    "is_instruction", "is_message", "is_user_turn", "opaque_keys", "role", "searchable", "summary_message", "text",
    "tool_calls", "tool_results", "with_error_result", "without_content",
]  # fmt: skip
