"""The readable words of a JSON tree. Search, and estimates of tokens, take them from every message."""

cimport cython

from tlstore.model.codec import decode

cdef extern from "Python.h":
    Py_ssize_t PyUnicode_GET_LENGTH(object text)
    int PyUnicode_KIND(object text)
    void* PyUnicode_DATA(object text)
    Py_UCS4 PyUnicode_READ(int kind, void* data, Py_ssize_t index)

cdef enum:
    DEEPEST = 200
    MOST_BLANKS = 64


cdef bint _looks_like_json(text):
    cdef Py_ssize_t i
    cdef Py_UCS4 character
    for i in range(min(PyUnicode_GET_LENGTH(text), MOST_BLANKS)):
        character = PyUnicode_READ(PyUnicode_KIND(text), PyUnicode_DATA(text), i)
        if not character.isspace():
            return character in "{["
    return False


cdef bint _is_plain(str text):
    return len(text) > 0 and text[0] not in "{[ \n\r\t"


@cython.final
cdef class Gatherer:
    """`skipped` gives the keys of an object whose strings are left out, and is asked only if it has one of `hints`."""

    cdef frozenset _hints
    cdef object _skipped

    def __init__(self, frozenset hints not None, skipped):
        self._hints, self._skipped = hints, skipped

    cpdef gather(self, value, list pieces, int depth=0):
        """Append the strings and numbers in a tree, looking inside JSON that is held in a string."""
        cdef tuple skipped = ()
        if pieces is None:
            raise TypeError("pieces must be a list")
        if isinstance(value, str) and _looks_like_json(value):
            try:
                value = decode(value)
            except (ValueError, RecursionError):
                pass
        if isinstance(value, dict):
            if not self._hints.isdisjoint(value):
                skipped = self._skipped(value)
            for key, item in (<dict>value).items():
                if not skipped or type(item) is not str or key not in skipped:
                    self._add(item, pieces, depth)
        elif isinstance(value, list):
            for item in <list>value:
                self._add(item, pieces, depth)
        elif type(value) is str:
            pieces.append(value)
        else:
            self._add(value, pieces, DEEPEST)

    cdef _add(self, item, list pieces, int depth):
        if type(item) is str and _is_plain(<str>item):
            pieces.append(item)
        elif type(item) is int or type(item) is float:
            pieces.append(repr(item) if abs(item) < 1e300 else _huge(item))
        elif depth < DEEPEST:
            self.gather(item, pieces, depth + 1)


cdef str _huge(number):
    from tlstore.model.dialects.base import as_json

    return as_json(number)


def has_base64_run(str text not None, Py_ssize_t length):
    """Whether a text has this many ASCII letters, digits and `_+/-` in a row."""
    cdef int kind = PyUnicode_KIND(text)
    cdef void* data = PyUnicode_DATA(text)
    cdef Py_ssize_t start = 0, i
    cdef unsigned int code
    # Each stretch is read from its end, so ordinary text is passed over after a word or so.
    while length > 0 and length <= PyUnicode_GET_LENGTH(text) - start:
        for i in range(start + length - 1, start - 1, -1):
            code = PyUnicode_READ(kind, data, i)
            if not (97 <= (code | 32) <= 122 or 47 <= code <= 57 or code in (43, 45, 95)):
                start = i + 1
                break
        else:
            return True
    return False


def is_plain_ascii(str text not None):
    """Whether a text has only printable ASCII, newlines and tabs."""
    cdef const unsigned char* data = <const unsigned char*>PyUnicode_DATA(text)
    cdef Py_ssize_t i
    cdef unsigned char other = PyUnicode_KIND(text) > 1
    if not other:
        for i in range(PyUnicode_GET_LENGTH(text)):
            other |= (data[i] > 126) | ((data[i] < 32) & (data[i] != 9) & (data[i] != 10))
    return not other
