"""The `at` key: a session's number in the high half and a position in the low, so its rows are contiguous."""

_BITS = 32
MAX_POSITION = (1 << _BITS) - 1
MAX_SID = MAX_POSITION >> 1


def at_of(sid: int, position: int = 0) -> int:
    return (sid << _BITS) + position


def sid_of(at: int) -> int:
    return at >> _BITS


def position_at(at: int) -> int:
    return at & MAX_POSITION


def span(sid: int, first: int = 0) -> tuple[int, int]:
    """The lowest and highest key of a session's rows from a position on."""
    return at_of(sid, first), at_of(sid, MAX_POSITION)


def sql_at(sid: str, position: object = 0) -> str:
    """`at_of` as an SQL expression."""
    return f"(({sid} << {_BITS}) + {position})"


def sql_sid(at: str = "at") -> str:
    return f"({at} >> {_BITS})"


def sql_position(at: str = "at") -> str:
    return f"({at} & {MAX_POSITION})"


def sql_beyond(column: str, operator: str, cursor: str) -> str:
    """The condition of a query that pages. SQLite trusts a seek, so keys that damage has disordered would cycle."""
    return f"{column} {operator} {cursor} AND +{column} {operator} {cursor}"


def sql_in_span(sid: str) -> str:
    return f"at BETWEEN {sql_at(sid)} AND {sql_at(sid, MAX_POSITION)}"
