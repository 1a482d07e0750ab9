"""Which format a damaged file has, and where its tables are. Its own header and schema may be what is damaged."""

from collections import Counter
from typing import NamedTuple

from tlstore.errors import Unsupported
from tlstore.storage import schema
from tlstore.storage.engine.connection import Tx, scratch
from tlstore.storage.salvage.trees import Trees
from tlstore.storage.tables import registry


class Layout(NamedTuple):
    """`roots` has the first page of each table and index."""

    version: int
    roots: dict[str, int]


class Columns(NamedTuple):
    """A table's columns in the order of its records. `rowid` is the one that stands for the rowid, if it has one."""

    names: list[str]
    types: list[str]
    rowid: str | None


def create(tx: Tx, version: int) -> None:
    """Make the tables of a format in an empty database."""
    tx.rows("PRAGMA auto_vacuum = INCREMENTAL; BEGIN")
    schema.upgrade(tx, tx.path, version)


def _definitions(version: int) -> dict[str, tuple[int, str | None]]:
    with scratch("ROLLBACK") as model:
        create(model, version)
        rows = model.rows("SELECT name, rootpage, sql FROM sqlite_schema WHERE rootpage")
    return {name: (root, sql) for name, root, sql in rows}


def layout_of(path: str, header: bytes, trees: Trees) -> Layout:
    """Raises `Unsupported` for a foreign or newer file."""
    rows = trees.schema_rows()
    found = {name: (root, sql) for _, name, _, root, sql in rows if isinstance(root, int)}
    models = {version: _definitions(version) for version in range(1, len(schema.LADDER) + 1)}
    statements = {version: {sql for _, sql in model.values() if sql} for version, model in models.items()}
    stated = int.from_bytes(header[60:64])

    def likeness(version: int) -> tuple[int, bool, int]:
        return len(statements[version] & {sql for _, sql in found.values()}), version == stated, version

    alike, _, version = max(map(likeness, models))
    if not alike and int.from_bytes(header[68:72]) != schema.APPLICATION_ID:
        raise Unsupported(f"{path} is not a tlstore file, or has too little left of one to recover")
    known = {part for table in registry.TABLES for part in table.parts}
    unknown = any(kind == "table" and name not in known for kind, name, *_ in rows)
    if stated > len(models) and (unknown or alike < len(statements[version])):
        raise Unsupported(f"{path} has format {stated}, newer than this tlstore's; upgrade tlstore")
    uses = Counter(root for root, _ in found.values())
    roots = {name: root for name, (root, _) in found.items() if uses[root] == 1 and root > 2}
    roots = {name: root for name, root in roots.items() if root not in trees.parents}
    # Every store makes its tables in the same order, so a new one shows where the others were.
    taken = {root for name, root in roots.items() if name in known or name in models[version]}
    usual = {name: root for name, (root, _) in models[version].items() if root not in taken}
    return Layout(version, usual | roots)


def columns_of(tx: Tx, table: str) -> Columns:
    rows = tx.rows("SELECT name, upper(type), pk FROM pragma_table_info(?) ORDER BY cid", table)
    rowid = None
    if tx.value("SELECT wr FROM pragma_table_list(?)", table):
        rows.sort(key=lambda row: (not row[2], row[2]))
    else:
        keys = [(name, kind) for name, kind, in_key in rows if in_key]
        rowid = keys[0][0] if len(keys) == 1 and keys[0][1] == "INTEGER" else "rowid"
    return Columns([row[0] for row in rows], [row[1] for row in rows], rowid)
