"""The lines of an export: how a row is written, and how one is checked and filtered on its way back."""

import base64
from functools import cache
from typing import Any

from tlstore.errors import InvalidInput
from tlstore.model import codec
from tlstore.model.limits import LARGEST_INTEGER, MESSAGE_BYTES, METADATA_BYTES
from tlstore.model.message import encode_message
from tlstore.scheduling.leases import RUN_ENDED
from tlstore.storage.tables import inbox, message_rows, registry, set_aside, turns
from tlstore.storage.tables.registry import Table, Values
from tlstore.storage.tables.shapes import Content, is_json
from tlstore.transaction.access import Access

HEADER, SESSION_END, END = "tlstore-export", "end-session", "end"
FORMAT = 1


@cache
def _layout(kind: str) -> tuple[list[str], list[str], bytes]:
    """A line's columns of JSON and of bytes, and a format that adds the former to the others."""
    table = registry.by_kind(kind)
    embedded = [] if table is None else table.json_columns
    binary = [] if table is None else [name for name in table.marked(bytes) if name not in embedded]
    return embedded, binary, b"%%b%b}\n" % b"".join(b',"%b":%%b' % name.encode() for name in embedded)


def line_of(kind: str, values: Values) -> bytes:
    """Stored JSON is written as it is, after the other columns."""
    (embedded, binary, template), plain, stored = _layout(kind), {"type": kind, **values}, []
    for name in embedded:
        stored.append(plain.pop(name) or b"null")
    for name in binary:
        if isinstance(plain[name], bytes):
            plain[name] = base64.b64encode(plain[name]).decode()
    return template % (codec.encode(plain, kind, LARGEST_INTEGER)[:-1], *stored)


def checked_row(entry: dict[str, Any]) -> tuple[Table, Values]:
    """The row on a line, with its JSON still decoded. Raises `InvalidInput`."""
    table = registry.by_kind(entry.get("type"))
    if table is None:
        raise InvalidInput(f"unknown type {entry.get('type')!r:.60}")
    return table, table.validate(entry)


def storable_row(access: Access, table: Table, values: Values) -> tuple[str, Values] | None:
    """A checked row as the store's policy lets it reach the disk, with its JSON encoded; None if it drops the row."""
    if table is inbox.TABLE and (values["kind"], values["state"]) == (inbox.LOOP, "pending"):
        values |= {"state": "rejected", "body": RUN_ENDED}  # A command is bound to one run, which has not come along.
    if access.policy is None and table in (message_rows.TABLE, turns.TABLE):  # Nearly every row is one of these.
        return table.kind, table.encode(values, MESSAGE_BYTES)
    contents, bodies = table.contents_of(values), {}
    limit = METADATA_BYTES if Content.KEY in contents.values() else MESSAGE_BYTES
    for name, content in contents.items():
        if content is Content.BODY and values[name] is not None:
            _, kept, raw = encode_message(values[name], name, access.policy)
            if kept is None:
                return _without_body(table, values)
            bodies[name] = raw
            if table is inbox.TABLE and access.policy is not None:
                values["digest"] = codec.digest(kept)
        elif is_json(content):
            values[name] = codec.freeze(values[name], name, limit)
    if access.policy is not None:
        values = table.filtered(values, access.filtered)
    return table.kind, table.encode({name: values[name] for name in values if name not in bodies}, limit) | bodies


def _without_body(table: Table, values: Values) -> tuple[str, Values] | None:
    """What stands in for a row whose message the policy drops."""
    if table is message_rows.TABLE:
        return message_rows.IDS.kind, {"id": values["id"]}
    if table is set_aside.TABLE:
        return table.kind, table.encode(values | {"body": set_aside.EMPTY_BODY})
    return (table.kind, values | {"state": "cancelled", "body": None}) if table is inbox.TABLE else None
