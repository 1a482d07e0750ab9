"""The registry of tables. Delete, export, import, scrub, check and fork know a table only by its entry here."""

from collections.abc import Callable, Iterator, Mapping, Set
from functools import cached_property, lru_cache
from itertools import islice, repeat
from types import GenericAlias
from typing import Any, Literal, NamedTuple, TypeVar

import apsw
import msgspec

from tlstore.errors import InvalidInput, StorageError
from tlstore.model.codec import decode, encode
from tlstore.model.header import Header
from tlstore.model.limits import LARGEST_INTEGER, check_id
from tlstore.storage.engine._cursor import size_of as size_of
from tlstore.storage.engine.connection import Tx, decoded
from tlstore.storage.tables.keys import MAX_POSITION, at_of, sql_at, sql_beyond, sql_in_span, sql_position
from tlstore.storage.tables.shapes import Content, Row, Structure, conform, is_json, marks

# A row's values by column. JSON is encoded, unless a function says otherwise.
Values = dict[str, Any]
Contents = Mapping[str, Content | Structure]
RowKey = tuple[Any, ...]
# Consecutive rows, as each column's values. A test of a whole column costs much less than one of each row.
Page = dict[str, tuple[Any, ...]]

_KEYS_PAGE = 400
_PAGE_BYTES = 256 << 10
# Names cannot change, and bodies and bytes have filters of their own.
UNFILTERED = Content.NAME, Content.BODY, Content.BYTES


class Fork(NamedTuple):
    """One step of a fork, which gives `target` the transcript of `source` below the position `before`.

    This step copies the positions above `after`, up to `through`. Other rows are copied in the first, from 0.
    """

    tx: Tx
    source: Header
    target: Header
    before: int
    after: int
    through: int

    @property
    def keys(self) -> tuple[int, int]:
        """`after` and `through` as keys of the source's rows."""
        return at_of(self.source.sid, self.after), at_of(self.source.sid, self.through)


class Table(msgspec.Struct, eq=False, dict=True):
    """One table. A subclass overrides the methods that do not suit it. A `sid` of 0 is the store."""

    name: str
    owner: Literal["sid", "at", "at, sid", "store"]  # the columns that tie a row to its session
    fork: Callable[["Table", Fork], object] | None  # `copy_rows`, another function, or None to copy nothing
    row: type[Row] | None = None  # None if it has nothing to export or to scrub
    key: str = "at"  # the columns that identify and order one owner's rows
    sequence: str | None = None  # the field of `row` that is the low half of `at`
    stamp: str | None = None  # the column that takes the session's revision when a row is written
    label: str = ""  # a format string that names a row in a report
    problem: str = "json"  # the kind of `Problem` that a row of the wrong shape is
    rank: int = 100  # its place among a session's lines in an export
    exported: str = "TRUE"  # which rows an export has, as SQL
    parts: tuple[str, ...] = ()  # the tables of the schema that it is made of, if not just `name`
    source: str = ""  # what its rows are selected from, if not `name`
    computed: Mapping[str, str] = {}  # SQL for the fields that are not plain columns
    checksum: Callable[[int, Values], int] | None = None  # computes its `checksum` column from a sid and a row
    local: Mapping[str, Content | None] = {}  # columns that are read, but not exported

    def __post_init__(self) -> None:
        self.parts = self.parts or (self.name,)
        self.local = self.local if self.checksum is None else {**self.local, "checksum": None}
        self.kind = self.name if self.row is None else str(self.row.__struct_config__.tag)
        self.columns = () if self.row is None else self.row.__struct_fields__
        self.by_at = self.owner.startswith("at")
        # SQL with the sid as ?1: a session's rows, and what a key needs beside it to be unique.
        self._scope = "sid = ?1" if self.owner == "sid" else "?1 NOT NULL"
        self._owned = sql_in_span("?1") if self.by_at else self._scope
        self._marks = ", ".join("?" * len(self.key.split()))

    def marked(self, mark: object) -> list[str]:
        """The columns whose annotation has a mark."""
        return [name for name, found in self._annotations.items() if mark in found]

    @cached_property
    def _annotations(self) -> dict[str, list[object]]:
        return {name: marks(self.row.__annotations__[name]) for name in self.columns}

    @cached_property
    def contents(self) -> Contents:
        """The kind of content that each column is declared to have."""
        declared = self._annotations | {name: [content] for name, content in self.local.items()}
        return {name: mark for name in declared for mark in declared[name] if isinstance(mark, Content | Structure)}

    @cached_property
    def json_columns(self) -> list[str]:
        return [name for name, content in self.contents.items() if is_json(content)]

    @cached_property
    def nullable(self) -> list[str]:
        return self.marked(type(None))

    def contents_of(self, values: Values) -> Contents:
        """`contents`, for a table where they depend on the row."""
        return self.contents

    def describe(self, values: Values) -> str:
        return self.label.format_map(values) or f"a row of {self.name}"

    def validate(self, values: Values) -> Values:
        """The exported columns of a row whose JSON is decoded. Raises `InvalidInput` unless it has the right shape."""
        row = msgspec.structs.asdict(conform(values, self.row, f"the {self.kind}"))
        for name in self._ids:
            if row[name] is not None:
                check_id(row[name], name)
        return row

    @cached_property
    def _ids(self) -> list[str]:
        return self.marked(check_id)

    def has_shape(self, page: Page) -> bool:
        """Whether `validate` would pass all the rows of a page whose JSON is decoded, or left out."""
        try:
            for name in page.keys() & self.columns:
                conform(page[name], self._column_shapes[name], name)
            for name in self._ids:
                ids = [id for id in page[name] if id is not None]
                # Only its length can make a string a bad id, and ASCII's is its length in bytes.
                for id in (min(ids, key=len), max(ids, key=len)) if ids and "".join(ids).isascii() else ids:
                    check_id(id)
        except InvalidInput:
            return False
        return True

    @cached_property
    def _column_shapes(self) -> dict[str, Any]:
        return {name: GenericAlias(list, self.row.__annotations__[name]) for name in self.columns}

    def matches_checksum(self, sid: int, values: Values) -> bool:
        """Whether a stored row is as it was written, as far as the table can tell."""
        return self.checksum is None or 0 <= self.checksum(sid, values) == values["checksum"]

    def require_sound(self, tx: Tx, header: Header, after: RowKey, where: str = "TRUE") -> None:
        """Raise `StorageError` for a row that is about to get a new checksum and does not match its own."""
        for _, values in self.scan(tx, header.sid, after, where):
            if not self.matches_checksum(header.sid, values):
                raise StorageError(f"{self.describe(values)} of session {header.id!r} is damaged; run `tlstore check`")

    def fault(self, sid: int, values: Values) -> tuple[str, str] | None:
        """The kind and the description of what is wrong with a stored row by itself."""
        try:
            self.validate(self.decode(values))
        except StorageError:
            kind = self.problem if Content.OWN_JSON in self.contents.values() else "json"
            return kind, f"{self.describe(values)} is not JSON"
        except InvalidInput as error:
            return self.problem, f"{self.describe(values)}: {error}"
        if not self.matches_checksum(sid, values):
            return "checksum", f"{self.describe(values)} does not match its checksum"
        return None

    def problems(self, tx: Tx, header: Header, values: Values) -> Iterator[tuple[str, str]]:
        """The kind and the description of what else is wrong with a session's row that has the right shape."""
        yield from ()

    def is_intact(self, sid: int, page: Page) -> bool:
        """Whether the rows are all as they were written. This and the next two are shortcuts: False says nothing."""
        return False

    def has_no_fault(self, sid: int, page: Page) -> bool:
        return False

    def has_no_problems(self, tx: Tx, header: Header, page: Page, stored: Set[str]) -> bool:
        """`stored` has some of the ids of the session's messages."""
        return False

    def decode(self, values: Values) -> Values:
        """Raises `StorageError` if the row's JSON is damaged."""
        values = values.copy()
        for name in self.json_columns:
            if (raw := values[name]) is not None or name not in self.nullable:
                try:
                    values[name] = decode(raw)
                except (ValueError, TypeError, RecursionError):
                    decoded(raw, self.describe(values))
        return values

    def encode(self, values: Values, limit: int = LARGEST_INTEGER) -> Values:
        """Encode the JSON in some or all of a row's columns."""
        values = values.copy()
        for name in self.json_columns:
            if name in values and (values[name] is not None or name not in self.nullable):
                values[name] = encode(values[name], name, limit)
        return values

    def filtered(self, values: Values, redact: Callable[[Any], Any]) -> Values:
        """`masked` for a policy."""
        return self.masked(values, lambda content, value: value if content in UNFILTERED else redact(value))

    def masked(self, values: Values, mask: Callable[[Content | Structure, Any], Any]) -> Values:
        """A row whose JSON is decoded, with each column of users' text passed through `mask`."""
        masked, contents = dict(values), self.contents_of(values)
        keyed = Content.KEY in contents.values()
        for name, content in contents.items():
            if content is Content.KEY:
                ((masked[name], masked["value"]),) = mask(Content.JSON, {values[name]: values["value"]}).items()
            elif content is not Content.OWN_JSON and values.get(name) is not None and not (keyed and name == "value"):
                masked[name] = mask(content, values[name])
        return masked

    def scan(
        self, tx: Tx, sid: int, after: RowKey | None = None, where: str = "TRUE"
    ) -> Iterator[tuple[RowKey, Values]]:
        """The rows after a key, in order."""
        (names, columns), width = self._select, len(self.key.split())
        for page in self._pages(tx, sid, after, where, columns):
            for row in page:
                yield row[:width], dict(zip(names, row[width:], strict=True))

    def pages(self, tx: Tx, sid: int, where: str = "TRUE") -> Iterator[Page]:
        """`scan`, a page at a time."""
        (names, columns), width = self._select, len(self.key.split())
        for rows in filter(None, self._pages(tx, sid, None, where, columns)):
            yield dict(zip(names, islice(zip(*rows, strict=True), width, None), strict=True))

    def contents_page(
        self, tx: Tx, sid: int, after: RowKey | None, names: list[str]
    ) -> list[tuple[RowKey, tuple[bytes, ...]]]:
        """The key and some columns, as bytes, of the next few rows. It costs much less than `scan`."""
        columns = ", ".join(f"CAST(coalesce({self.computed.get(name, name)}, '') AS BLOB)" for name in names)
        width = len(self.key.split())
        return [(row[:width], row[width:]) for row in next(self._pages(tx, sid, after, "TRUE", columns), [])]

    def _pages(self, tx: Tx, sid: int, after: RowKey | None, where: str, columns: str) -> Iterator[list[Any]]:
        """Rows of the key and then the columns, in pages of a bounded size, as any one row may be huge."""
        read = self._pages_by_at if self.by_at else self._pages_by_sizes
        return read(tx, sid, after, where, columns)

    def _pages_by_at(self, tx: Tx, sid: int, after: RowKey | None, where: str, columns: str) -> Iterator[list[Any]]:
        """Such rows are stored in order, so a read can stop at any of them."""
        sql = (
            f"SELECT at, {columns} FROM {self.source or self.name} m WHERE {sql_beyond('at', '>', '?1')} AND at <= ?2 "
            f"AND {where} ORDER BY at LIMIT {_KEYS_PAGE}"
        )
        last = after[0] if after else at_of(sid) - 1
        while rows := tx.first_rows(_PAGE_BYTES, sql, last, at_of(sid, MAX_POSITION)):
            yield rows
            last = rows[-1][0]

    def _pages_by_sizes(self, tx: Tx, sid: int, after: RowKey | None, where: str, columns: str) -> Iterator[list[Any]]:
        """Other rows may need sorting, which would hold them all, so their sizes are read first."""
        first_sizes, later_sizes, fetch = self._page_queries(where, columns)
        while True:
            keys, first, total = tx.rows(later_sizes if after else first_sizes, sid, *(after or ()) * 2), 0, 0
            for end, sized in enumerate(keys, 1):
                total += sized[-1]
                if total > _PAGE_BYTES or end == len(keys):
                    yield tx.rows(fetch, sid, *keys[first][:-1], *sized[:-1], *keys[first][:-1])
                    first, total = end, 0
            if len(keys) < _KEYS_PAGE:
                return
            after = keys[-1][:-1]

    @lru_cache(256)  # noqa: B019 (a table lives as long as the process)
    def _page_queries(self, where: str, columns: str) -> tuple[str, str, str]:
        # The plus keeps SQLite from walking every session's rows to save a sort.
        key = "+rowid" if (self.owner, self.key) == ("sid", "rowid") else self.key
        large = (f"coalesce(octet_length({name}), 0)" for name in (*self.json_columns, *self.marked(bytes)))
        size, source = " + ".join(large) or "0", self.source or self.name
        tested = f"(+{key.replace(', ', ', +')})"  # As in `keys.sql_beyond`.
        between = f"{self._scope} AND ({key}) >= ({self._marks}) AND ({key}) <= ({self._marks})"
        between += f" AND {tested} >= ({self._marks})"
        later = f"{self._scope} AND ({key}) > ({self._marks}) AND {tested} > ({self._marks})"
        fetch = f"SELECT {key}, {columns} FROM {source} m WHERE {between} AND {where} ORDER BY {key}"
        sizes = f"SELECT {key}, {size} FROM {source} WHERE", f"AND {where} ORDER BY {key} LIMIT {_KEYS_PAGE}"
        return f" {self._owned} ".join(sizes), f" {later} ".join(sizes), fetch

    def get(self, tx: Tx, sid: int, key: RowKey) -> Values | None:
        names, columns = self._select
        by_key = f"{self._scope} AND ({self.key}) = ({self._marks})"
        row = tx.row(f"SELECT {columns} FROM {self.source or self.name} m WHERE {by_key}", sid, *key)
        return None if row is None else dict(zip(names, row, strict=True))

    @cached_property
    def _select(self) -> tuple[list[str], str]:
        sql = {name: name for name in (*self.columns, *self.local)}
        for name in (*self.json_columns, *self.marked(bytes)):
            sql[name] = f"CAST({name} AS BLOB)"
        sql |= self.computed if self.sequence is None else {**self.computed, self.sequence: sql_position()}
        return list(sql), ", ".join(sql.values())

    def export(self, tx: Tx, sid: int) -> Iterator[tuple[str, Values]]:
        """The kind and the exported columns of each exported row."""
        for page in self.pages(tx, sid, self.exported):
            for values in rows_of({name: page[name] for name in self.columns}):
                yield self.kind, values

    def insert(self, tx: Tx, header: Header, values: Values) -> None:
        """One row of `insert_many`, unless a subclass overrides that. Raises `InvalidInput` if its key is taken."""
        stored = values | self._own_columns(header)
        if self.checksum is not None:
            stored["checksum"] = self.checksum(header.sid, values)
        if self.sequence is not None:
            stored["at"] = at_of(header.sid, stored.pop(self.sequence))
        sql = f"INSERT INTO {self.name} ({', '.join(stored)}) VALUES ({', '.join('?' * len(stored))})"
        try:
            tx.run(sql, *stored.values())
        except apsw.ConstraintError:
            raise InvalidInput(f"{self.describe(values)} is repeated") from None

    def insert_many(self, tx: Tx, header: Header, rows: list[Values]) -> None:
        """Store exported rows."""
        for values in rows:
            self.insert(tx, header, values)

    def _own_columns(self, header: Header) -> dict[str, int]:
        own = {"sid": header.sid} if "sid" in self.owner else {}
        return own if self.stamp is None else own | {self.stamp: header.control}

    def rewrite(self, tx: Tx, header: Header | None, key: RowKey, changes: Values) -> None:
        """Change columns in place. A key that masks to another row's stood for the same, and replaces it."""
        stored = changes if header is None else changes | self._own_columns(header)
        if self.checksum is not None and header is not None and (old := self.get(tx, header.sid, key)) is not None:
            # A damaged row must not come out of a scrub looking sound.
            sound = self.matches_checksum(header.sid, old)
            stored["checksum"] = self.checksum(header.sid, old | changes) if sound else -1
        first = 2 + len(key)
        assignments = ", ".join(f"{name} = ?{number}" for number, name in enumerate(stored, first))
        where = f"{self._scope} AND ({self.key}) = ({', '.join(f'?{number}' for number in range(2, first))})"
        arguments = [0 if header is None else header.sid, *key, *stored.values()]
        tx.run(f"UPDATE OR REPLACE {self.name} SET {assignments} WHERE {where}", *arguments)

    def delete_some(self, tx: Tx, sid: int, limit: int) -> int:
        """Delete about `limit` of a session's rows, and return how many. Fewer means that none is left."""
        some = f"SELECT {self.key} FROM {{0}} WHERE {self._owned} LIMIT ?2"
        sql = f"DELETE FROM {{0}} WHERE {self._scope} AND ({self.key}) IN ({some})"
        return sum(tx.run(sql.format(part), sid, limit) for part in self.parts)


def copy_rows(table: Table, fork: Fork, where: str = "TRUE") -> None:
    """Give a fork the source's rows, in their order."""
    if fork.after:
        return
    sql = {name: name for name in table.columns if name != table.sequence}
    sql |= {name: str(number) for name, number in table._own_columns(fork.target).items()}
    if table.by_at:
        sql["at"] = sql_at(str(fork.target.sid), sql_position())
    fork.tx.run(
        f"INSERT INTO {table.name} ({', '.join(sql)}) SELECT {', '.join(sql.values())} FROM {table.name} "
        f"WHERE {table._owned} AND {where} ORDER BY {table.key}",
        fork.source.sid,
    )


def rows_of(page: Page) -> list[Values]:
    return list(map(dict, map(zip, repeat(page), zip(*page.values(), strict=True))))


_T = TypeVar("_T", bound=Table)

TABLES: list[Table] = []
_BY_KIND: dict[str, Table] = {}


def register(table: _T) -> _T:
    TABLES.append(table)
    TABLES.sort(key=lambda each: (each.rank, each.name))
    if table.row and table.exported != "FALSE":
        _BY_KIND[table.kind] = table
    return table


def of_sessions() -> list[Table]:
    return [table for table in TABLES if table.owner != "store"]


def with_rows(*, of_store: bool = False) -> list[Table]:
    """The tables of a session, or else of the store, that declare a row."""
    return [table for table in TABLES if table.row is not None and (table.owner == "store") == of_store]


def by_kind(kind: object) -> Table | None:
    """The table whose rows are exported as lines of this type."""
    return _BY_KIND.get(kind) if isinstance(kind, str) else None
