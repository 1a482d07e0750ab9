# The fields of a message, and work on long lists of messages.

@cython.no_gc
cdef class Envelope:
    """The storage of `Message`. Its body is a private tree that nothing mutates."""

    cdef readonly str id
    cdef readonly object created_at
    cdef readonly object turn_id
    cdef readonly dict _body
    cdef readonly long long position  # 0 until stored
    cdef readonly long long _archived  # the archive event that covers it, or 0
    cdef readonly long long _summary  # the archive event that it summarises, or 0
    cdef readonly long long _born  # the revision that first stored it
    cdef readonly bint _needs_stdlib_json
    cdef readonly Py_ssize_t _size
    cdef Py_hash_t _id_hash  # here so that a search by id touches no other object

    def _fill(self, str id, created_at, dict body, bint needs_stdlib_json):
        self.id, self.created_at, self._body, self._needs_stdlib_json = id, created_at, body, needs_stdlib_json
        self._size, self._id_hash = 200 + _footprint(body, 0), hash(id)

    def _with(self, *, Envelope content=None, turn_id=None, position=None, archived=None, summary=None, born=None):
        """A twin with the given fields changed."""
        cdef Envelope twin = Envelope.__new__(type(self))
        if content is None:
            content = self
        twin.id, twin._id_hash, twin.created_at = self.id, self._id_hash, self.created_at
        twin._body, twin._needs_stdlib_json, twin._size = content._body, content._needs_stdlib_json, content._size
        twin.turn_id = self.turn_id if turn_id is None else turn_id or None
        twin.position = self.position if position is None else position
        twin._archived = self._archived if archived is None else archived
        twin._summary = self._summary if summary is None else summary
        twin._born = self._born if born is None else born
        return twin


cdef tuple _NO_ARGUMENTS = ()


cdef Envelope _holding(type cls, body):
    """A new message around a private body. Neither can be part of a cycle, so the collector is spared both."""
    if type(body) is not dict or not PyType_IsSubtype(cls, Envelope):
        raise TypeError("the body is not an object")
    cdef Envelope message = <Envelope?>(<PyTypeObject*>cls).tp_new(cls, <PyObject*>_NO_ARGUMENTS, NULL)
    message._body, message._size = body, 200 + _footprint(body, 0)
    _untrack(message)
    return message


def decode_rows(type cls not None, list rows, decode, decode_stdlib):
    """Build messages from rows of (position, body, summary[, archived, born, id, created_at, turn_id]).

    A body is JSON bytes, or a private dict already decoded. A row that does not decode raises ValueError(position).
    """
    cdef Envelope message
    cdef tuple row
    cdef list messages = []
    cdef int collecting = PyGC_Disable()
    try:
        for row in rows:
            try:
                try:
                    message = _holding(cls, decode(row[1]) if type(row[1]) is bytes else row[1])
                except ValueError:
                    message = _holding(cls, decode_stdlib(row[1]))
                    message._needs_stdlib_json = True
                message.position, message._summary = row[0], row[2]
                if len(row) > 3:
                    message._archived, message._born, message.id = row[3], row[4], row[5]
                    message.created_at, message.turn_id, message._id_hash = row[6], row[7], hash(row[5])
            except (ValueError, TypeError, RecursionError) as error:
                raise ValueError(row[0]) from error
            messages.append(message)
    finally:
        if collecting:
            PyGC_Enable()
    return messages


def decode_arrays(type cls not None, positions, bodies, decode):
    """Build body-only messages from two encoded lists. Returns them, and the (index, position) of each null body."""
    cdef Envelope message
    cdef list messages = [], missing = []
    cdef int collecting = PyGC_Disable()
    try:
        for position, body in zip(decode(positions), decode(bodies), strict=True):
            if body is None:
                missing.append((len(messages), position))
                messages.append(None)
            else:
                message = _holding(cls, body)
                message.position = position
                messages.append(message)
    finally:
        if collecting:
            PyGC_Enable()
    return messages, missing


def bodies(list messages, mend=None):
    """The private bodies of the active messages. Those with NaN or a lone surrogate go through `mend`, if given."""
    cdef Envelope message
    cdef list found = []
    for item in messages:
        message = <Envelope?>item
        if not message._archived:
            found.append(mend(message._body) if message._needs_stdlib_json and mend is not None else message._body)
    return found


def total_size(list messages):
    """Estimate the bytes of memory that the messages hold."""
    cdef Py_ssize_t size = 0
    for message in messages:
        size += (<Envelope?>message)._size
    return size


def unwrapped(list items):
    """The indexes of the items that are not messages yet."""
    cdef Py_ssize_t i
    return [i for i in range(len(items)) if not isinstance(items[i], Envelope)]


cdef Py_ssize_t _locate(list log, Py_ssize_t count, long long position) except -1:
    """The index of the first of `count` stored messages at or after a position."""
    cdef Py_ssize_t low = 0, middle
    while low < count:
        middle = (low + count) // 2
        if (<Envelope?>log[middle]).position < position:
            low = middle + 1
        else:
            count = middle
    return low


cdef inline PyObject* _item(list items, Py_ssize_t index) noexcept:
    return PySequence_Fast_ITEMS(items)[index]


cdef Py_ssize_t _index_of(list log, Py_ssize_t count, Envelope wanted) except -2:
    cdef Py_ssize_t i
    cdef PyObject* item
    for i in range(count):
        item = _item(log, i)
        if Py_TYPE(<object>item) != Py_TYPE(wanted) and not isinstance(<object>item, Envelope):
            raise TypeError("the log holds something other than a message")
        if (<Envelope>item)._id_hash == wanted._id_hash and (<Envelope>item).id == wanted.id:
            return i
    return -1


cdef inline bint _identical(list a, Py_ssize_t start, list b, Py_ssize_t count) noexcept:
    """Whether a[start:start + count] holds the very objects of b[:count]."""
    if start < 0 or count < 0 or PyList_GET_SIZE(a) - start < count or PyList_GET_SIZE(b) < count:
        return False
    return count == 0 or (a is b and start == 0) or memcmp(
        PySequence_Fast_ITEMS(a) + start, PySequence_Fast_ITEMS(b), count * sizeof(PyObject*)
    ) == 0


def swap(list items not None, Py_ssize_t start, list expected not None, list replacement not None):
    """Replace the slice at `start` if it still holds the expected objects. For other threads, that is atomic."""
    cdef Py_ssize_t old = len(expected), new = len(replacement), first = 0
    if not _identical(items, start, expected, old):
        return False
    # Leaving the shared ends alone spares two reference counts for each of their messages.
    while first < old and first < new and _item(expected, first) == _item(replacement, first):
        first += 1
    while first < old and first < new and _item(expected, old - 1) == _item(replacement, new - 1):
        old -= 1
        new -= 1
    items[start + first:start + old] = replacement[first:new]
    return True
