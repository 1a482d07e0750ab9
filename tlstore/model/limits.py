"""The stated limits, and the checks of simple arguments."""

from collections.abc import Iterable, Mapping
from datetime import datetime
from typing import Any

from tlstore.errors import InvalidInput

MESSAGE_BYTES = 64 << 20
METADATA_BYTES = 8 << 20
NOTES_BYTES = 64 << 10
ID_BYTES = 1024
TITLE_CHARACTERS = 4096
KEY_CHARACTERS = 8192
PENDING_INPUTS = 1024
PRIORITY = 1 << 53
LARGEST_INTEGER = (1 << 63) - 1


def shown(value: object) -> str:
    """A caller's value for an error message: short, and safe however large or deep it is."""
    if isinstance(value, str):
        return repr(value[:60])
    simple = value is None or isinstance(value, float) or (isinstance(value, int) and value.bit_length() <= 64)
    return repr(value) if simple else f"a value of type {type(value).__name__}"


def check_id(value: object, what: str = "session id") -> str:
    """Return a non-empty string of at most `ID_BYTES` bytes."""
    if not isinstance(value, str) or not value:
        raise InvalidInput(f"the {what} must be a non-empty string, not {shown(value)}")
    size = len(value)
    if size > ID_BYTES or (size * 4 > ID_BYTES and len(value.encode(errors="surrogatepass")) > ID_BYTES):
        raise InvalidInput(f"the {what} {value[:40]!r}... is longer than {ID_BYTES} bytes; use a hash of it")
    return value if type(value) is str else str.__str__(value)


def check_text(value: object, what: str, limit: int = TITLE_CHARACTERS) -> str:
    """Return a string of at most `limit` characters."""
    if not isinstance(value, str):
        raise InvalidInput(f"{what} must be a string, not {type(value).__name__}")
    if len(value) > limit:
        raise InvalidInput(f"{what} is longer than the limit of {limit:,} characters")
    return str.__str__(value)


def check_count(value: object, what: str, least: int = 0) -> int:
    """Return an integer that is at least `least` and fits a column."""
    if type(value) is not int or not least <= value <= LARGEST_INTEGER:
        raise InvalidInput(f"{what} must be an integer from {least} to 2**63 - 1")
    return value


def check_flag(value: object, what: str) -> bool:
    """Return a truth value. Text such as "false" would otherwise count as true."""
    if value not in (True, False):
        raise InvalidInput(f"{what} must be True or False, not {shown(value)}")
    return bool(value)


def check_choice(value: object, choices: tuple[str, ...], what: str) -> None:
    if value not in choices:
        raise InvalidInput(f"{what} must be one of {', '.join(map(repr, choices))}, not {shown(value)}")


def check_seconds(value: object, what: str) -> float:
    """Return a duration, which may be infinite."""
    if isinstance(value, bool) or not isinstance(value, int | float) or not value >= 0:
        raise InvalidInput(f"{what} must be a number of seconds, zero or more, not {shown(value)}")
    return float(min(value, 1e9))


def check_moment(value: object, what: str = "deadline") -> float | None:
    """Return seconds since the epoch, from a number or a datetime. None passes through."""
    if isinstance(value, datetime):
        return value.timestamp()
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, int | float) or not -1e15 < value < 1e15:
        raise InvalidInput(f"{what} must be a datetime or seconds since the epoch, not {shown(value)}")
    return float(value)


def check_list(value: object, what: str) -> list[Any]:
    """Return the items of an iterable. A string or a mapping is refused: its characters or keys are not the items."""
    if isinstance(value, str | bytes | bytearray | Mapping) or not isinstance(value, Iterable):
        raise InvalidInput(f"{what} must be a list, not {type(value).__name__}")
    return list(value)


def check_dict(value: object, what: str) -> dict[Any, Any]:
    if not isinstance(value, dict):
        raise InvalidInput(f"{what} must be a dict, not {type(value).__name__}")
    return value


def check_key(value: object) -> str:
    """Return a string that may be empty and has at most `KEY_CHARACTERS` characters."""
    return check_text(value, "a key", KEY_CHARACTERS)
