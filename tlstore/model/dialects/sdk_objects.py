"""An SDK's pydantic object as the JSON that the SDK would send."""

from typing import Any


def dump(model: Any) -> Any:
    """The fields that were set, and each default that says something, such as a role."""
    options = {"mode": "json", "by_alias": True, "exclude": getattr(model, "__api_exclude__", None)}
    # Google's helpers set fields to None, and its client sends no null.
    if any(cls.__module__.startswith("google.genai.") for cls in type(model).__mro__):
        return model.model_dump(exclude_none=True, **options)
    given = model.model_dump(exclude_unset=True, **options)
    has_defaults = hasattr(model, "model_fields_set")
    return _with_defaults(given, model.model_dump(exclude_none=True, **options)) if has_defaults else given


def _with_defaults(given: Any, filled: Any) -> Any:
    if given == filled:
        return given
    if isinstance(given, dict) and isinstance(filled, dict):
        defaults = {key: value for key, value in filled.items() if key not in given and value}
        return {key: _with_defaults(value, filled.get(key)) for key, value in given.items()} | defaults
    if isinstance(given, list) and isinstance(filled, list) and len(given) == len(filled):
        return list(map(_with_defaults, given, filled))
    return given
