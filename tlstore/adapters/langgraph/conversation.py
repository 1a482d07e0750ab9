"""Keeping the session's transcript equal to the thread's current conversation."""

from langgraph.graph.message import REMOVE_ALL_MESSAGES

from tlstore.adapters.interface import Encoded, Message, copy_tree, encode_dated, encode_message, shared_body
from tlstore.adapters.langgraph import bodies
from tlstore.adapters.langgraph.frames import POOL
from tlstore.adapters.langgraph.pool import InternPool


def show(pool: InternPool, numbers: list[int]) -> None:
    """Make these entries the transcript, moving bodies between rows and records. Others' rows are left alone."""
    old = pool.unfold(pool.state["shown"])
    if old == numbers:
        return
    pool.state["shown"] = pool.fold(numbers)
    places = {number: place for place, number in enumerate(old)}
    kept, last = set(), -1
    for number in numbers:
        if places.get(number, -1) > last:
            kept.add(number)
            last = places[number]
    with pool.frames.session.edit() as editor:
        for number in old:
            if number not in kept and (row := _row(pool, number)) is not None:
                if row.id == pool.row_id(number):
                    pool.entries([number])
                    pool.keep_as_record(number, shared_body(row))
                editor.remove(row)
        arrivals: list[Encoded] = []
        for number in numbers:
            if number not in kept:
                arrivals += _take(pool, number)
            elif arrivals and (row := _row(pool, number)) is not None:
                editor.insert(row.position, arrivals)
                arrivals = []
        editor.append(arrivals)


def _row(pool: InternPool, number: int) -> Message | None:
    find = pool.frames.session.message
    return find(pool.row_id(number)) or find(pool.row_id(number, view=True))


def _take(pool: InternPool, number: int) -> list[Encoded]:
    """The row for an entry, if it may have one. A body leaves its record."""
    ((_, body, blob),) = pool.entries([number])
    if blob is None and body is not None:
        pool.unwritten.pop(number, None)
        pool.frames.remove(POOL, [str(number)])
    elif blob is not None:
        body = bodies.view_of(pool.encoder.serde.loads_typed(blob)) if pool.encoder.readable else None
    if body is None:
        return []
    id = pool.row_id(number, blob is not None)
    if pool.now is not None:
        return [encode_dated(copy_tree(body), id, pool.now, None)]
    return [encode_message(Message(body, id=id), "message", None)]


def merged(pool: InternPool, numbers: list[int], written: list[int]) -> list[int]:
    """A conversation after some writes, as `add_messages` would have it.

    A DeltaChannel's own reducer is out of a saver's reach, so this decides what people see, never what a graph loads.
    """
    by_id: dict[object, int] = {}
    for number, (_, body, _) in zip(numbers + written, pool.entries(numbers + written), strict=True):
        id = None if body is None else body.get("id")
        if body is None or body.get("type") != "remove":
            by_id[id if type(id) is str else number] = number
        elif id == REMOVE_ALL_MESSAGES:
            by_id.clear()
        else:
            by_id.pop(id, None)
    return list(by_id.values())
