"""Session ids for a framework's keys, and the error for a framework that is missing."""

from tlstore.errors import InvalidInput
from tlstore.model.limits import check_id


def join_key(*parts: str) -> str:
    """One session id for a framework's composite key. Different keys never give the same id."""
    for part in parts:
        if not isinstance(part, str):
            raise InvalidInput(f"each part of a session's key must be a string, not {part!r:.60}")
    return check_id("/".join([part.replace("%", "%25").replace("/", "%2F") for part in parts]))


def split_key(id: str) -> list[str]:
    """The parts that `join_key` was given."""
    return [part.replace("%2F", "/").replace("%25", "%") for part in id.split("/")]


def missing_extra(extra: str, error: ImportError) -> ImportError:
    return ImportError(
        f"this adapter needs its framework ({error}); install tlstore[{extra}]: "
        f'in a clone of tlstore, run pip install ".[{extra}]"'
    )
