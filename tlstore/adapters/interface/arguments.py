"""The ways in which frameworks' own stores are told where their data is."""

import os
import re
from typing import NamedTuple, NoReturn, TypeVar
from urllib.parse import parse_qsl, unquote

from tlstore.errors import Error, InvalidInput, Unsupported

T = TypeVar("T")

MEMORY = ":memory:"

# A scheme has at least two letters, unlike a Windows drive.
_URL = re.compile(r"([a-z][a-z0-9+]+)://", re.IGNORECASE)
_SQLITE_URL = re.compile(r"sqlite(?:\+(?:aiosqlite|pysqlite))?://(?:/([^?]*))?(?:\?(.*))?", re.DOTALL)
# These only tune a driver's connection, and tlstore has its own.
_TUNING = {"cache", "check_same_thread", "timeout", "uri"}


class Location(NamedTuple):
    path: str
    readonly: bool = False


class Absent(Unsupported, AttributeError):
    """An attribute of a framework's own store that has no counterpart. `hasattr` is False for it."""


def one_store(default: T | None = None, /, **given: T | None) -> T:
    """The one argument that is not None among several names for the store, or else the default."""
    stores = [store for store in given.values() if store is not None]
    if len(stores) > 1:
        raise InvalidInput(f"pass only one of {', '.join(given)}")
    if stores:
        return stores[0]
    if default is None:
        raise InvalidInput(f"pass a path, a repository or a run as one of {', '.join(given)}")
    return default


def locate(name: str | os.PathLike[str]) -> Location:
    """The file that a path or a SQLite URL names. As in SQLite, an empty name is a private store."""
    if not isinstance(name, str) or (scheme := _URL.match(name)) is None:
        return Location(os.fspath(name) or MEMORY)
    if (url := _SQLITE_URL.fullmatch(name)) is None:
        # The rest of it may hold a password.
        raise Unsupported(f"tlstore cannot use this {scheme[1]}:// URL; pass a path, or sqlite:/// and a path")
    path, options = unquote(url[1] or ""), dict(parse_qsl(url[2] or ""))
    if options.get("uri") == "true":
        path = path.removeprefix("file:")
    mode = options.pop("mode", "rwc")
    if unknown := sorted(options.keys() - _TUNING) or ([] if mode in ("rwc", "ro", "memory") else [f"mode={mode}"]):
        raise Unsupported(f"tlstore has no URL option {unknown[0]!r:.40}; pass a repository from tlstore.open(path)")
    return Location(MEMORY) if mode == "memory" else Location(path or MEMORY, mode == "ro")


def refusal(store: object) -> Error:
    """The error for an argument that is no path, repository or run."""
    kind = type(store)
    if hasattr(kind, "cursor") or hasattr(kind, "connect"):
        return Unsupported(
            f"tlstore opens its own file, and cannot use this {kind.__name__}; pass the path of a new file, "
            "and bring the old one's conversations with `tlstore import NEW OLD`"
        )
    return InvalidInput(f"store must be a path, a repository or a run, not {kind.__name__}")


def no_connection(adapter: object) -> NoReturn:
    """The body of a property that gives a connection or an engine on the framework's own store."""
    raise Absent(
        f"{type(adapter).__name__} has no SQL connection; use its close(), and tlstore.open(path) to read the sessions"
    )
