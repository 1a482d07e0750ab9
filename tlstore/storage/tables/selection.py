"""The SQL that chooses, orders and counts sessions. Its cost follows the narrowest filter, not the store's size."""

from collections.abc import Iterator
from types import EllipsisType
from typing import Any, NamedTuple

from tlstore.model.codec import encode
from tlstore.model.control import METADATA
from tlstore.model.header import COLUMNS, Header
from tlstore.model.where import Where, matches
from tlstore.storage import metadata_terms
from tlstore.storage.engine.connection import Tx, decoded

# The columns that each order of a listing sorts by. Together they are unique, and a summary has them.
ORDERS = {"change": ("revision",), "updated": ("updated_at", "id"), "message": ("last_message_at", "id")}
# How many index entries the planner looks at first. It goes on with four times as many.
_FIRST_BUDGET = 512
_HEADER = ", ".join(COLUMNS)


class Selection(NamedTuple):
    """Checked filters, all of which must hold. A `parent_id` of `...` is any."""

    prefix: str | None = None
    parent_id: str | EllipsisType | None = ...
    pinned: bool | None = None
    status: str | None = None
    title: str | None = None
    where: Where = {}  # noqa: RUF012


class Sql(NamedTuple):
    """A piece of a statement, and the values of its placeholders."""

    text: str
    values: tuple[Any, ...] = ()


def joined(separator: str, pieces: list[Sql]) -> Sql:
    return Sql(separator.join(piece.text for piece in pieces), tuple(v for piece in pieces for v in piece.values))


def id_range(prefix: str, first: str | None = None) -> Sql:
    """The ids that have a prefix, from one of them on."""
    # No UTF-8 string has the byte FF, so this bounds everything that starts with the prefix.
    return Sql("s.id >= ? AND s.id < ? || x'ff'", (first or prefix, prefix))


def _value_matches(id: str, key: str, raw: bytes, wanted: bytes) -> bool:
    stored = decoded(raw, f"{METADATA}[{key!r}] of session {id!r}")
    return matches({key: decoded(wanted, "where")}, lambda _: stored)


def _filters(tx: Tx, chosen: Selection) -> Iterator[tuple[Sql, Sql | None]]:
    """Each condition on `sessions s`, cheapest first, with an indexed query for its candidates' sids if it has one."""

    def indexed(condition: Sql, index: str) -> tuple[Sql, Sql]:
        return condition, Sql(f"SELECT sid FROM sessions s INDEXED BY {index} WHERE {condition.text}", condition.values)

    if chosen.parent_id is None:
        yield Sql("s.parent_id IS NULL"), None
    elif chosen.parent_id is not ...:
        yield indexed(Sql("s.parent_id = ?", (chosen.parent_id,)), "sessions_by_parent")
    if chosen.prefix:
        yield indexed(id_range(chosen.prefix), "sqlite_autoindex_sessions_1")
    if chosen.pinned is not None:
        yield indexed(Sql("s.pinned = 1"), "sessions_pinned") if chosen.pinned else (Sql("s.pinned = 0"), None)
    if chosen.status is not None:
        yield Sql("s.status = ?", (chosen.status,)), None
    if chosen.title is not None:
        from tlstore.model.folding import contains

        tx.define("text_contains", contains)
        # As a subquery it is tested last, and so only on the rows that the plain conditions leave.
        yield Sql("(SELECT text_contains(CAST(s.title AS TEXT), ?))", (chosen.title,)), None
    for key, wanted in chosen.where.items():
        tx.define("value_matches", _value_matches)
        raw, if_absent = encode(wanted), matches({key: wanted}, lambda _: None)
        test = (
            "coalesce((SELECT iif(value = ?, TRUE, value_matches(s.id, key, value, ?)) FROM fields "
            f"WHERE sid = s.sid AND space = '{METADATA}' AND key = ?), {int(if_absent)})"
        )
        candidates = Sql(
            "SELECT sid FROM metadata_index WHERE term IN (?, ?)", metadata_terms.of_condition(key, wanted)
        )
        yield Sql(test, (raw, raw, key)), None if if_absent else candidates


def _plan(tx: Tx, chosen: Selection) -> tuple[list[Sql], list[Sql]]:
    filters = list(_filters(tx, chosen))
    return [condition for condition, _ in filters], [query for _, query in filters if query is not None]


def _narrowest(tx: Tx, candidates: list[Sql], budget: int) -> Sql | None:
    """A condition that limits the sessions to the fewest candidates, if those are fewer than the budget."""
    best = None
    for query in candidates:
        if (size := tx.value(f"SELECT count(*) FROM ({query.text} LIMIT ?)", *query.values, budget)) < budget:
            best, budget = Sql(f"s.sid IN ({query.text})", query.values), size
    return best


def _query(columns: str, source: str, conditions: list[Sql]) -> Sql:
    where = joined(" AND ", conditions or [Sql("TRUE")])
    return Sql(f"SELECT {columns} FROM sessions s {source} WHERE {where.text}", where.values)


def includes(tx: Tx, chosen: Selection, sid: str) -> Sql:
    """A condition for another table's query: that the session whose number is the expression `sid` is chosen."""
    conditions, candidates = _plan(tx, chosen)
    if (narrowest := _narrowest(tx, candidates, _FIRST_BUDGET)) is not None:
        query = _query("sid", "NOT INDEXED", [narrowest, *conditions])
        return Sql(f"+{sid} IN ({query.text})", query.values)
    query = _query("1", "NOT INDEXED", [Sql(f"s.sid = {sid}"), *conditions])
    return Sql(f"EXISTS ({query.text})", query.values)


def count(tx: Tx, chosen: Selection) -> int:
    (conditions, candidates), budget, narrowest = _plan(tx, chosen), _FIRST_BUDGET, None
    while candidates and (narrowest := _narrowest(tx, candidates, budget)) is None:
        budget *= 4
    if narrowest is None:
        query = _query("count(*)", "", conditions)
    else:
        query = _query("count(*)", "NOT INDEXED", [narrowest, *conditions])
    return int(tx.value(query.text, *query.values))


# Where to read sessions in an order: a sorted index, and for the rest of them, if there is a rest, a small one.
_Source = tuple[str, list[Sql]]
_SORTED: dict[str, list[_Source]] = {
    "change": [("INDEXED BY sessions_by_revision", [])],
    "message": [
        ("INDEXED BY sessions_by_message", [Sql("s.recent = 0")]),
        ("INDEXED BY sessions_recent", [Sql("s.recent > 0")]),
    ],
}
_BY_SID: list[_Source] = [("NOT INDEXED", [])]


def page(tx: Tx, chosen: Selection, order: str, before: tuple[Any, ...], limit: int) -> list[Header]:
    """Headers by the falling columns of an order, from below `before` if it has any.

    It can sort one filter's candidates, or walk the order's index until the page is full. Either may be the long way,
    so it tries both within a budget that grows.
    """
    columns, (conditions, candidates) = ORDERS[order], _plan(tx, chosen)
    key, marks, falling = ", ".join(columns), ", ".join("?" * len(columns)), f"{' DESC, '.join(columns)} DESC"
    tested = f"+{', +'.join(columns)}"  # As in `keys.sql_beyond`.
    cursor = [Sql(f"({names}) < ({marks})", before) for names in (key, tested)] if before else []

    def read(sources: list[_Source], more: list[Sql]) -> list[Header]:
        parts = [_query(_HEADER, source, [*own, *more, *cursor, *conditions]) for source, own in sources]
        found = joined(" UNION ALL ", parts)
        return [Header(*row) for row in tx.rows(f"{found.text} ORDER BY {falling} LIMIT ?", *found.values, limit)]

    budget, sources = _FIRST_BUDGET, _SORTED.get(order)
    while candidates:
        if (narrowest := _narrowest(tx, candidates, budget)) is not None:
            return read(_BY_SID, [narrowest])
        if sources is not None and limit <= budget:
            walk = _query(key, sources[0][0], [*sources[0][1], *cursor])
            if (last := tx.row(f"{walk.text} ORDER BY {falling} LIMIT 1 OFFSET ?", *walk.values, budget)) is None:
                break
            if len(headers := read(sources, [Sql(f"({key}) >= ({marks})", last)])) == limit:
                return headers
        budget *= 4
    return read(sources or _BY_SID, [])
