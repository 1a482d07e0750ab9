# cython: boundscheck=False, wraparound=False
"""Finds the few messages of a history that repair has to parse, from the shapes that dialects declare.

A shape is a kind and a pattern, whose first field is a literal. In a pattern, a string matches itself, None a
missing or empty value, NULL_ONLY a missing or null one, TEXT a string that is not blank, and ID a non-empty one that
pairs a call with its result. A dict matches an object's fields, and a tuple any of its members. `[each]` matches a
non-empty list, and `[each, last]` one whose last item matches `last` instead.
"""

cimport cython
from cpython.dict cimport PyDict_GetItemWithError
from cpython.object cimport PyObject

cpdef enum:
    PROMPT  # from a user or the system
    SPEECH
    REASONING
    CALLS  # all the calls of a response
    MORE_CALLS  # calls that others of the same shape may follow
    RESULTS
    ALL_RESULTS  # results that must answer every open call

cdef enum Test:
    IS_EMPTY, IS_NULL, IS_TEXT, IS_ID, EQUALS, HAS_FIELDS, IS_ANY_OF, IS_LIST

cdef enum:
    MOST_CALLS = 64

NULL_ONLY, TEXT, ID = object(), object(), object()


cdef struct Ids:
    PyObject* found[MOST_CALLS]
    Py_ssize_t count


@cython.final
cdef class Pattern:
    cdef Test test
    cdef str literal
    cdef tuple keys, children
    cdef int kind, table  # of a whole shape

    def __cinit__(self, source):
        if source is None or source is TEXT or source is ID:
            self.test = IS_EMPTY if source is None else IS_TEXT if source is TEXT else IS_ID
        elif source is NULL_ONLY:
            self.test = IS_NULL
        elif isinstance(source, str):
            self.test, self.literal = EQUALS, source
        elif isinstance(source, dict):
            self.test, self.keys, self.children = HAS_FIELDS, tuple(source), tuple(map(Pattern, source.values()))
        elif isinstance(source, (list, tuple)) and source:
            self.test, self.children = IS_LIST if isinstance(source, list) else IS_ANY_OF, tuple(map(Pattern, source))
        else:
            raise TypeError(f"{source!r} is not a pattern")

    cdef bint matches(self, object value, Ids* ids) except -1:
        cdef Py_ssize_t index, size, count = ids.count
        cdef PyObject* item
        if self.test == HAS_FIELDS:
            if type(value) is not dict:
                return False
            for index in range(len(self.keys)):
                item = PyDict_GetItemWithError(value, self.keys[index])
                if not (<Pattern>self.children[index]).matches(None if item is NULL else <object>item, ids):
                    return False
            return True
        if self.test == IS_EMPTY:
            return value is None or value is False or (type(value) is list and not <list>value)
        if self.test == IS_NULL:
            return value is None
        if self.test == IS_ANY_OF:
            for index in range(len(self.children)):
                if (<Pattern>self.children[index]).matches(value, ids):
                    return True
                ids.count = count
            return False
        if self.test == IS_LIST:
            size = len(<list>value) if type(value) is list else 0
            for index in range(size - 1):
                if not (<Pattern>self.children[0]).matches((<list>value)[index], ids):
                    return False
            return size and (<Pattern>self.children[len(self.children) - 1]).matches((<list>value)[size - 1], ids)
        if self.test == EQUALS:
            return type(value) is str and <str>value == self.literal
        if type(value) is not str or not <str>value:
            return False
        if self.test == IS_TEXT:
            return not (<str>value)[0].isspace() or not value.isspace()
        if count == MOST_CALLS:
            return False
        ids.found[count] = <PyObject*>value
        ids.count += 1
        return True


@cython.final
cdef class Scanner:
    cdef list index  # pairs of a first field, and the shapes for each of its values
    cdef unsigned long unique  # a bit for each table whose call ids are wanted

    def __cinit__(self, tables, unique=()):
        cdef Pattern shape
        self.unique = sum([1 << number for number in unique])
        by_field = {}
        for number, table in enumerate(tables):
            for kind, source in table:
                (key, value), *rest = source.items()
                shape = Pattern(dict(rest))
                shape.kind, shape.table = kind, number
                by_field.setdefault(key, {}).setdefault(value, []).append(shape)
        self.index = list(by_field.items())

    cdef Pattern shape_of(self, object body, Ids* ids):
        cdef PyObject* found
        cdef tuple pair
        if type(body) is not dict:
            return None
        for pair in self.index:
            found = PyDict_GetItemWithError(body, pair[0])
            if found is not NULL and <object>found is not None:
                found = PyDict_GetItemWithError(pair[1], <object>found) if isinstance(<object>found, str) else NULL
                for shape in () if found is NULL else <list>found:
                    ids.count = 0
                    if (<Pattern>shape).matches(body, ids):
                        return <Pattern>shape
                break
        return None

    def scan(self, list bodies not None, Py_ssize_t wanted=-1):
        """The positions in each step that is not plainly valid, and in the step that holds `wanted`.

        With them come the call ids of the other steps, for the tables in `unique`, and a bit for each table seen.
        A step ends with a prompt or with its results. A plain one has known shapes, and each call answered in order.
        """
        cdef list positions = [], call_ids = []
        cdef unsigned long tables = 0
        cdef Ids ids, calls
        cdef Py_ssize_t position, index, other, start = 0, answered = 0
        cdef int kind, previous = PROMPT
        cdef bint plain = True
        cdef Pattern shape, caller = None
        calls.count = 0
        bodies = bodies.copy()  # keeps alive what `calls` borrows
        for position in range(len(bodies)):
            shape = self.shape_of(bodies[position], &ids)
            kind = -1 if shape is None else shape.kind
            tables |= 0 if shape is None else 1 << shape.table
            if not plain and (previous == PROMPT or (previous >= RESULTS and PROMPT <= kind < RESULTS)):
                positions.extend(range(start, position))
                plain, start, calls.count, answered = True, position, 0, 0
            if shape is None or position == wanted:
                plain = False
            elif not plain:
                pass
            elif kind >= RESULTS:
                plain = 0 < ids.count <= calls.count - answered and shape.table == caller.table
                for index in range(ids.count if plain else 0):
                    plain = plain and <str>ids.found[index] == <str>calls.found[answered + index]
                answered += ids.count
                plain = plain and (kind == RESULTS or answered == calls.count)
            elif kind >= CALLS:
                plain = not calls.count or (kind == MORE_CALLS and shape is caller and not answered)
                plain = plain and 0 < ids.count <= MOST_CALLS - calls.count
                for index in range(ids.count if plain else 0):
                    for other in range(calls.count):
                        plain = plain and <str>ids.found[index] != <str>calls.found[other]
                    calls.found[calls.count] = ids.found[index]
                    calls.count += 1
                caller = shape
            else:
                plain = not calls.count and not (kind == PROMPT and previous == REASONING)
            if plain and (kind == PROMPT or (kind >= RESULTS and answered == calls.count)):
                for index in range(calls.count if calls.count and self.unique >> caller.table & 1 else 0):
                    call_ids.append(<object>calls.found[index])
                start, calls.count, answered = position + 1, 0, 0
            previous = kind
        if not plain or calls.count or previous == REASONING:
            positions.extend(range(start, len(bodies)))
        return positions, call_ids, tables
