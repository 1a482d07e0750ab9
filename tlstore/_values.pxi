# JSON trees: checking, copying, comparing and sizing.

cdef enum:
    MAX_DEPTH = 200
    MAX_INT_BITS = 14000  # CPython refuses to print an integer of more than 4,300 digits
    NEEDS_STDLIB_JSON = 1  # holds NaN, an infinity or a lone surrogate, which the fast codec mangles
    FOREIGN = 2  # holds a tuple, a subclass or an SDK object

cdef object _new_tuple = tuple.__new__


class _Refusal(Exception):
    """Collects the path to a bad value on the way out, so that good values pay nothing for it."""

    def __init__(self, reason, located=True):
        self.reason = reason
        self.steps = [] if located else None

    def step(self, key):
        if self.steps is not None:
            self.steps.append(key)

    def at(self, root):
        steps = "".join([f"[{key!r:.60}]" for key in reversed(self.steps or ())])
        return InvalidInput(f"{root}{steps}: {self.reason}")


cdef int _too_deep() except -1:
    raise _Refusal(f"nested more than {<int>MAX_DEPTH} levels deep, or contains itself", False)


cdef inline int _spend(Py_ssize_t* budget, Py_ssize_t size) except -1:
    budget[0] -= size
    if budget[0] < 0:
        raise OverflowError
    return 0


cdef int _inspect_text(text, Py_ssize_t* budget) except -1:
    cdef Py_ssize_t i, size = PyUnicode_GET_LENGTH(text)
    cdef int kind = PyUnicode_KIND(text)
    cdef void* data = PyUnicode_DATA(text)
    cdef int found = 0
    _spend(budget, size + 2)
    if kind == PyUnicode_2BYTE_KIND:
        for i in range(size):
            found |= ((<Py_UCS2*>data)[i] & 0xF800) == 0xD800
    elif kind == PyUnicode_4BYTE_KIND:
        for i in range(size):
            found |= ((<uint32_t*>data)[i] >> 11) == 0x1B
    return NEEDS_STDLIB_JSON if found else 0


cdef int _inspect(value, int depth, Py_ssize_t* budget) except -1:
    """Return NEEDS_STDLIB_JSON and FOREIGN flags. The budget bounds the walk when one list is shared many times."""
    cdef int flags = 0
    cdef Py_ssize_t index = 0
    if type(value) is str:
        return _inspect_text(value, budget)
    _spend(budget, 1)
    if value is None or value is True or value is False:
        return 0
    if type(value) is int:
        if value.bit_length() > MAX_INT_BITS:
            raise _Refusal("the integer has too many digits; store it as a string")
        return 0
    if type(value) is float:
        return 0 if isfinite(<double>value) else NEEDS_STDLIB_JSON
    if isinstance(value, dict):
        if depth >= MAX_DEPTH:
            _too_deep()
        flags = 0 if type(value) is dict else FOREIGN
        for key, item in dict.items(<dict>value):
            if not isinstance(key, str):
                raise _Refusal(f"a key of type {type(key).__name__} is not a string")
            flags |= _inspect_text(key, budget) if type(key) is str else FOREIGN
            try:
                flags |= _inspect(item, depth + 1, budget)
            except _Refusal as refusal:
                refusal.step(key)
                raise
        return flags
    if isinstance(value, (list, tuple)):
        if depth >= MAX_DEPTH:
            _too_deep()
        flags = 0 if type(value) is list else FOREIGN
        for item in value:
            try:
                flags |= _inspect(item, depth + 1, budget)
            except _Refusal as refusal:
                refusal.step(index)
                raise
            index += 1
        return flags
    if isinstance(value, (str, int, float, Envelope)) or hasattr(type(value), "model_dump"):
        return FOREIGN
    raise _Refusal(f"{type(value).__name__} is not JSON; use a dict, list, string, number, boolean or None")


cdef object _dump(model):
    from tlstore.model.dialects.sdk_objects import dump  # the model package imports this module

    try:
        return dump(model)
    except Exception as error:
        raise _Refusal(f"{type(model).__name__}.model_dump failed: {error}") from error


cdef object _plain(value, int depth):
    """Rebuild an inspected value from built-in types alone."""
    if depth > MAX_DEPTH:
        _too_deep()
    # Over copies, because a model_dump is foreign code that may change its container.
    if isinstance(value, dict):
        return {_plain(key, depth): _plain(item, depth + 1) for key, item in list(value.items())}
    if isinstance(value, (list, tuple)):
        return [_plain(item, depth + 1) for item in list(value)]
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, float):
        return float.__float__(value)
    if isinstance(value, int) and type(value) is not bool:
        return int.__int__(value)
    if isinstance(value, Envelope):
        return _copy((<Envelope>value)._body, 0)
    return _plain(_dump(value), depth + 1) if hasattr(type(value), "model_dump") else value


def checked(value, path, Py_ssize_t limit):
    """Return the value as built-in JSON types, itself if it already is, and whether it needs the stdlib codec."""
    cdef Py_ssize_t budget = limit
    cdef int flags
    try:
        flags = _inspect(value, 0, &budget)
        if flags & FOREIGN:
            value = _plain(value, 0)
            budget = limit
            flags = _inspect(value, 0, &budget)
    except _Refusal as refusal:
        raise refusal.at(path) from refusal.__cause__
    except OverflowError:
        raise too_large(path, limit) from None
    return value, (flags & NEEDS_STDLIB_JSON) != 0


def plain_entries(list bodies not None, type entry not None, encode, Py_ssize_t limit):
    """An `entry` of (None, body, its JSON) for each; or None unless all are dicts that `checked` would leave alone."""
    cdef list entries = []
    cdef Py_ssize_t budget
    for body in bodies:
        budget = limit
        try:
            if type(body) is not dict or _inspect(body, 0, &budget):
                return None
        except (_Refusal, OverflowError):
            return None
        raw = encode(body)
        if len(raw) > limit:
            return None
        entries.append(_new_tuple(entry, (None, body, raw)))
    return entries


def too_large(path, limit):
    """The error for a value past its size limit."""
    return InvalidInput(f"{path}: larger than the limit of {limit:,} bytes; keep it in a file and store the path")


cdef inline bint _is_container(PyObject* value) noexcept:
    return Py_TYPE(<object>value) == <PyTypeObject*>dict or Py_TYPE(<object>value) == <PyTypeObject*>list


cdef object _copy(value, int depth):
    cdef list items
    cdef Py_ssize_t i = 0
    cdef PyObject* key
    cdef PyObject* item
    if depth > 2 * MAX_DEPTH:
        raise InvalidInput(f"a value is nested more than {<int>MAX_DEPTH} levels deep")
    if type(value) is dict:
        fresh = PyDict_Copy(value)
        while PyDict_Next(value, &i, &key, &item):
            if _is_container(item):
                PyDict_SetItem(fresh, <object>key, _copy(<object>item, depth + 1))
        return fresh
    if type(value) is list:
        items = (<list>value)[:]  # of the exact size, which a comprehension's is not
        for i in range(len(items)):
            if _is_container(_item(items, i)):
                items[i] = _copy(items[i], depth + 1)
        return items
    return value


def copy_tree(value):
    """Copy the dicts and lists of a checked tree. Strings and numbers are shared."""
    # A tree has no cycles, so the collections that its allocations would trigger find nothing.
    cdef int collecting = PyGC_Disable()
    try:
        return _copy(value, 0)
    finally:
        if collecting:
            PyGC_Enable()


cdef int _same(a, b, int depth) except -1:
    cdef Py_ssize_t i = 0, j = 0
    cdef PyObject* key
    cdef PyObject* item
    cdef PyObject* other_key
    cdef PyObject* other
    cdef double x, y
    if a is b:
        return True
    if type(a) is not type(b) or depth > 2 * MAX_DEPTH:
        return False
    if type(a) is dict:
        if len(<dict>a) != len(<dict>b):
            return False
        while PyDict_Next(a, &i, &key, &item):
            # A copy has the same keys in the same order, and then needs no lookups.
            if not PyDict_Next(b, &j, &other_key, &other) or other_key != key:
                if type(<object>key) is not str:
                    return False
                other = PyDict_GetItemWithError(b, <object>key)
            if other == NULL or (other != item and not _same(<object>item, <object>other, depth + 1)):
                return False
        return True
    if type(a) is list:
        if len(<list>a) != len(<list>b):
            return False
        for i in range(len(<list>a)):
            if (<list>a)[i] is not (<list>b)[i] and not _same((<list>a)[i], (<list>b)[i], depth + 1):
                return False
        return True
    if type(a) is float:
        x, y = a, b
        # Not isnan(), whose true may be -1, which here would mean an exception.
        return (x != x and y != y) or (x == y and (signbit(x) != 0) == (signbit(y) != 0))
    return (type(a) is str or type(a) is int) and PyObject_RichCompareBool(a, b, Py_EQ)


def same(a, b):
    """Type-exact equality in any key order, with NaN equal to itself."""
    return <bint>_same(a, b, 0)


cdef inline void _untrack(value) noexcept:
    if PyObject_GC_IsTracked(value):
        PyObject_GC_UnTrack(<void*>value)


cdef Py_ssize_t _footprint(value, int depth) except -1:
    """Size a tree that will never change. It has no cycles, so the collector is told not to walk it."""
    cdef Py_ssize_t i = 0, size
    cdef PyObject* key
    cdef PyObject* item
    if type(value) is str:
        return 56 + PyUnicode_GET_LENGTH(value) * PyUnicode_KIND(value)
    if depth > 2 * MAX_DEPTH:
        raise ValueError("nested too deeply")
    if type(value) is dict:
        _untrack(value)
        size = 96 + 32 * len(<dict>value)
        while PyDict_Next(value, &i, &key, &item):
            size += _footprint(<object>item, depth + 1)
            if type(<object>key) is str:
                size += PyUnicode_GET_LENGTH(<object>key)
        return size
    if type(value) is list:
        _untrack(value)
        size = 72
        for element in <list>value:
            size += 8 + _footprint(element, depth + 1)
        return size
    return 32


def footprint(value):
    """Estimate the bytes of memory that a private, unchanging tree holds."""
    return _footprint(value, 0)
