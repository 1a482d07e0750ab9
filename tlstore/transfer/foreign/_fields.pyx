"""Taking values from another program's JSON, which may have any shape. Every line of a file needs several."""

from datetime import UTC, datetime

# Seconds until the year 5138. A larger number is in milliseconds.
cdef double LATEST_SECONDS = 1e11

cdef object _from_iso = datetime.fromisoformat
cdef object _EPOCH = datetime(1970, 1, 1, tzinfo=UTC), _NAIVE_EPOCH = datetime(1970, 1, 1)


def moment(value):
    """Seconds since the epoch from a number or ISO 8601 text, which is UTC unless it says otherwise."""
    if isinstance(value, str):
        try:
            parsed = _from_iso(value)
            value = (parsed - (_NAIVE_EPOCH if parsed.tzinfo is None else _EPOCH)).total_seconds()
        except (ValueError, OverflowError):
            return None
    if (type(value) is not float and type(value) is not int) or not 0 < value < LATEST_SECONDS * 1000:
        return None
    return float(value if value < LATEST_SECONDS else value / 1000)


cpdef text_in(entry, key):
    """The non-empty string under a key, if there is one."""
    value = (<dict>entry).get(key) if type(entry) is dict else None
    return value if type(value) is str and <str>value else None


def block_texts(dict message not None, kind, key):
    """`text_in` for each of a message's content blocks that has it, and that has the type `kind` unless that is None."""
    cdef list found = []
    blocks = message.get("content")
    if type(blocks) is list:
        for block in <list>blocks:
            if (kind is None or text_in(block, "type") == kind) and (text := text_in(block, key)) is not None:
                found.append(text)
    return tuple(found)
