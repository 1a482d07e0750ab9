"""The types that a table's row is declared with: what a column may hold, and which kind of users' text that is."""

import sys
from enum import Enum, auto
from functools import cache
from typing import Annotated, Any, get_args

import msgspec
from msgspec import Meta

from tlstore.errors import InvalidInput
from tlstore.model.limits import KEY_CHARACTERS, LARGEST_INTEGER, MESSAGE_BYTES, PRIORITY, check_id
from tlstore.storage.tables.keys import MAX_POSITION


class Row(msgspec.Struct):
    """A row without the store's own numbering. Its tag is the `type` of its line in an export."""


class Content(Enum):
    TEXT = auto()  # plain text
    JSON = auto()  # any JSON value
    BODY = auto()  # a message body, which a policy may also trim or drop
    BYTES = auto()  # bytes in a framework's format
    NAME = auto()  # an id or a key that cannot change, so a scrub can only report it
    KEY = auto()  # a key that is masked together with the row's `value`, which it may mark as a credential
    OWN_JSON = auto()  # JSON with no users' text


class Structure(frozenset[str]):
    """The content of JSON that the store relies on. Users' values are under these keys, and the rest are names."""


def is_json(content: Content | Structure) -> bool:
    return isinstance(content, Structure) or content in (Content.JSON, Content.BODY, Content.OWN_JSON)


Id = Annotated[str, check_id]
Name = Annotated[Id, Content.NAME]
Key = Annotated[str, Meta(max_length=KEY_CHARACTERS)]
Text = Annotated[str, Meta(max_length=MESSAGE_BYTES), Content.TEXT]
Json = Annotated[Any, Content.JSON]
JsonObject = Annotated[dict[str, Any], Content.JSON]
MessageBody = Annotated[dict[str, Any], Content.BODY]
Opaque = Annotated[bytes, Content.BYTES]
Time = Annotated[float, Meta(gt=-1e15, lt=1e15)]
Flag = Annotated[int, Meta(ge=0, le=1)]
# Counters go on rising after an import, and must never overflow.
Counter = Annotated[int, Meta(ge=0, le=1 << 53)]
Priority = Annotated[int, Meta(ge=-PRIORITY, le=PRIORITY)]
Position = Annotated[int, Meta(ge=1, lt=MAX_POSITION)]
LastPosition = Annotated[int, Meta(ge=0, lt=MAX_POSITION)]

# What SQLite can compare: no NaN, and no integer past 64 bits.
_Number = Annotated[int, Meta(ge=-LARGEST_INTEGER, le=LARGEST_INTEGER)] | Annotated[float, Meta(ge=-sys.float_info.max)]
_NUMBERS: dict[object, Any] = {float: _Number, float | None: _Number | None, dict[str, float]: dict[str, _Number]}


@cache
def object_of(record: type) -> Any:
    """The shape of a NamedTuple that is stored as a JSON object. Call it at the point of use: it is slow."""
    defaults = vars(record)["_field_defaults"]
    fields = [
        (name, _NUMBERS.get(hint, hint), defaults.get(name, msgspec.NODEFAULT))
        for name, hint in record.__annotations__.items()
    ]
    return msgspec.defstruct(record.__name__, fields, forbid_unknown_fields=True)


def marks(hint: object) -> list[object]:
    """Everything that a type annotation is made of."""
    return [hint, *(mark for part in get_args(hint) for mark in marks(part))]


def conform(value: object, shape: Any, what: str) -> Any:
    """The value as that type. Raises `InvalidInput` if it does not fit."""
    try:
        return msgspec.convert(value, shape)
    except (msgspec.ValidationError, UnicodeError, OverflowError) as error:
        raise InvalidInput(f"{what} does not have the form that tlstore writes ({error!s:.200})") from None
