"""Giving every salvaged session a sound header, since without one none of its rows can be reached."""

from collections.abc import Iterable
from typing import Any

from tlstore.errors import InvalidInput
from tlstore.model.header import COLUMNS, Header, new_header
from tlstore.model.limits import check_id
from tlstore.results import Problem
from tlstore.storage.engine.connection import Tx
from tlstore.storage.tables import registry, sessions
from tlstore.storage.tables.keys import MAX_SID, span, sql_sid

_INSERT = f"INSERT OR IGNORE INTO sessions ({', '.join(COLUMNS)}) VALUES ({', '.join('?' * len(COLUMNS))})"


def _is_id(value: object) -> bool:
    try:
        return bool(check_id(value))
    except InvalidInput:
        return False


def _is_sid(value: object) -> bool:
    return isinstance(value, int) and 0 < value <= MAX_SID


def identify(tx: Tx, index: Iterable[tuple[Any, Any]], rows_lost: bool, index_lost: bool) -> list[Problem]:
    """Settle each session's id and sid with the (id, sid) pairs of the index, and replace the missing headers."""
    sids = {id: sid for id, sid in index if _is_id(id) and _is_sid(sid)}
    ids, lost = {sid: id for id, sid in sids.items()}, []
    for sid, stored, root_id, parent_id in tx.rows("SELECT sid, id, root_id, parent_id FROM sessions"):
        if sids.get(stored) == sid:
            continue
        if sid in ids and (not _is_id(stored) or parent_id is not None or root_id == ids[sid]):
            if _is_id(stored) and root_id != ids[sid]:
                lost.append(Problem("header", ids[sid], f"its id may have been {stored!r:.80}"))
            tx.run("UPDATE OR IGNORE sessions SET id = ? WHERE sid = ?", ids[sid], sid)
        elif stored in sids and sid not in ids and not _has_messages(tx, sid):
            tx.run("UPDATE OR IGNORE sessions SET sid = ? WHERE sid = ?", sids[stored], sid)
    for sid, id in tx.rows("SELECT sid, id FROM sessions"):
        if not (_is_id(id) and _is_sid(sid)):
            tx.run("DELETE FROM sessions WHERE sid = ?", sid)
            rows_lost = index_lost = True
    if rows_lost and index_lost:
        ids = {sid: f"recovered-{sid}" for sid in _owners(tx) if _is_sid(sid)} | ids
    for (sid,) in tx.rows("SELECT sid FROM detached"):  # Its rows are being deleted, or have never been published.
        ids.pop(sid, None)
    for sid, id in ids.items():
        header = new_header(id)
        header.sid = sid
        if tx.run(_INSERT, *header.row()):
            what = "title" if id in sids else "id, title"
            lost.append(Problem("header", id, f"its {what}, parent, times, status, model and pin cannot be read"))
    return lost


def _has_messages(tx: Tx, sid: int) -> bool:
    return _is_sid(sid) and tx.row("SELECT 1 FROM history WHERE at BETWEEN ? AND ? LIMIT 1", *span(sid)) is not None


def _owners(tx: Tx) -> set[Any]:
    tables = [table for table in registry.with_rows() if table is not sessions.TABLE]
    queries = [f"SELECT DISTINCT {sql_sid() if table.by_at else 'sid'} FROM {table.name}" for table in tables]
    return {sid for query in queries for (sid,) in tx.rows(query)}


def _accepts(header: Header, values: dict[str, Any]) -> bool:
    try:
        sessions.TABLE.validate({name: getattr(header, name) for name in COLUMNS} | {"parent_uuid": None} | values)
    except InvalidInput:
        return False
    return True


def reset_bad_columns(tx: Tx) -> list[Problem]:
    """Give each impossible value its default."""
    lost = []
    for (sid,) in tx.rows("SELECT sid FROM sessions"):
        (row,) = tx.rows(f"SELECT {', '.join(COLUMNS)} FROM sessions WHERE sid = ?", sid)
        stored = dict(zip(COLUMNS, row, strict=True))
        default = new_header(stored["id"])
        default.sid = sid
        if not _accepts(default, stored):
            bad = [name for name, value in stored.items() if not _accepts(default, {name: value})]
            lost.append(Problem("header", default.id, f"its {', '.join(bad)} cannot be read"))
            sessions.update(tx, default, **{name: getattr(default, name) for name in bad})
    return lost
