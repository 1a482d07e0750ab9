"""One pass over a text for many short prefixes, so that redaction tries a pattern only where it could match."""

cimport cython
from libc.stdint cimport uint64_t

cdef extern from "Python.h":
    Py_ssize_t PyUnicode_GET_LENGTH(object text)
    int PyUnicode_KIND(object text)
    void* PyUnicode_DATA(object text)
    unsigned int PyUnicode_READ(int kind, void* data, Py_ssize_t index)

cdef enum:
    _SLOTS = 1021


cdef inline unsigned int _folded(unsigned int character) noexcept:
    """Six bits that are the same for both cases of a letter. Other characters may share them."""
    return (character & 31) | (character >> 1 & 32)


cdef unsigned char _FOLDED[128]
_FOLDED = [_folded(character) for character in range(128)]


cdef inline unsigned int _lowered(unsigned int character) noexcept:
    return character + 32 if 65 <= character <= 90 else character


@cython.final
cdef class PrefixFinder:
    """Finds ASCII prefixes, each of three characters or more, in any case."""

    cdef dict _by_start
    cdef unsigned char _starts[1 << 15]  # a bit for each folded start of three characters
    cdef uint64_t _fourths[_SLOTS]  # for the starts that share a slot, a bit for each folded character that may follow

    def __init__(self, prefixes):
        cdef unsigned int key
        self._by_start = {}
        for number, prefix in enumerate(prefixes):
            key = _folded(ord(prefix[0])) << 12 | _folded(ord(prefix[1])) << 6 | _folded(ord(prefix[2]))
            self._starts[key >> 3] |= 1 << (key & 7)
            self._fourths[key % _SLOTS] |= <uint64_t>1 << _folded(ord(prefix[3])) if len(prefix) > 3 else ~<uint64_t>0
            self._by_start.setdefault(key, []).append((prefix.lower(), number))

    cpdef find(self, str text, size_t start):
        """The first offset from `start` on that has a prefix, and the numbers of all those there; or None."""
        if text is None:
            raise TypeError("text must be a string")
        cdef int kind = PyUnicode_KIND(text)
        cdef void* data = PyUnicode_DATA(text)
        cdef size_t size = PyUnicode_GET_LENGTH(text)
        # With a constant kind, the compiler makes a tighter loop for the commonest texts.
        return _find(self, 1, data, start, size) if kind == 1 else _find(self, kind, data, start, size)

    def occurs_in(self, value, confirm):
        """Whether any key or string of a JSON tree may have a terminal code, or has a prefix that `confirm` takes.

        It is given the text and the two results of `find`.
        """
        return self._occurs_in(value, confirm, 0)

    cdef bint _occurs_in(self, value, confirm, int depth) except -1:
        if type(value) is str:
            found = self.find(<str>value, 0)
            while found is not None and not confirm(value, found[0], found[1]):
                found = self.find(<str>value, found[0] + 1)
            return found is not None or _may_have_code(<str>value)
        if depth > 100:
            return True
        if type(value) is dict:
            for key, item in (<dict>value).items():
                if self._occurs_in(key, confirm, depth + 1) or self._occurs_in(item, confirm, depth + 1):
                    return True
            return False
        if type(value) is list:
            for item in <list>value:
                if self._occurs_in(item, confirm, depth + 1):
                    return True
            return False
        return isinstance(value, (str, dict, list))


cdef inline object _find(PrefixFinder finder, int kind, void* data, size_t start, size_t size):
    cdef unsigned int key = 0, character
    cdef size_t i
    cdef list found
    for i in range(start, size):
        character = PyUnicode_READ(kind, data, i)
        key = (key << 6 | _FOLDED[character & 127]) & 0x3FFFF
        if not finder._starts[key >> 3] >> (key & 7) & 1 or i < start + 2 or character > 127:
            continue
        if i + 1 == size or finder._fourths[key % _SLOTS] >> _folded(PyUnicode_READ(kind, data, i + 1)) & 1:
            found = _confirmed(<list>finder._by_start[key], kind, data, i - 2, size)
            if found is not None:
                return i - 2, found
    return None


cdef bint _may_have_code(str text) except -1:
    return "\x1b" in text or ("\\" in text and ("\\u001" in text or "\\x1" in text))


cdef list _confirmed(list entries, int kind, void* data, Py_ssize_t start, Py_ssize_t size):
    cdef Py_ssize_t i
    cdef str prefix
    cdef tuple entry
    cdef list found = None
    for entry in entries:
        prefix = <str>entry[0]
        if start + len(prefix) <= size:
            for i in range(len(prefix)):
                if _lowered(PyUnicode_READ(kind, data, start + i)) != <unsigned int>prefix[i]:
                    break
            else:
                if found is None:
                    found = []
                found.append(entry[1])
    return found
