"""Ids for a framework's keys, and the error for a framework that cannot be imported."""

from importlib.util import find_spec

from tlstore.errors import InvalidInput
from tlstore.model.codec import digest
from tlstore.model.limits import ID_BYTES, check_id


def join_key(*parts: str) -> str:
    """One session id for a framework's composite key. Different keys never give the same id."""
    for part in parts:
        if not isinstance(part, str):
            raise InvalidInput(f"each part of a session's key must be a string, not {part!r:.60}")
    return check_id("/".join([part.replace("%", "%25").replace("/", "%2F") for part in parts]))


def split_key(id: str) -> list[str]:
    """The parts that `join_key` was given."""
    return [part.replace("%2F", "/").replace("%25", "%") for part in id.split("/")]


def message_id(id: str) -> str:
    """The id under which a message is stored, given a framework's own."""
    return id if id.isascii() and len(id) <= ID_BYTES else digest(id).hex()


def missing_extra(extra: str, error: ImportError, package: str | None = None) -> ImportError:
    """The error for a failed import of a framework. If its `package` is there, a name that the adapter needs is not."""
    if package is not None and _is_installed(package) and _is_installed((error.name or package).partition(".")[0]):
        return ImportError(
            f"this version of {package} is not supported ({error}); "
            f"upgrade tlstore, or install the version that tlstore[{extra}] names"
        )
    return ImportError(f'this adapter needs its framework ({error}); run pip install "tlstore[{extra}]"')


def _is_installed(package: str) -> bool:
    try:
        return find_spec(package) is not None
    except ImportError:
        return False
