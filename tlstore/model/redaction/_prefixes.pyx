"""One pass over a text for many short prefixes, so that redaction runs only the patterns that could match."""

cimport cython

cdef extern from "Python.h":
    Py_ssize_t PyUnicode_GET_LENGTH(object text)
    int PyUnicode_KIND(object text)
    void* PyUnicode_DATA(object text)
    unsigned int PyUnicode_READ(int kind, void* data, Py_ssize_t index)


cdef inline unsigned int _folded(unsigned int character) noexcept:
    """Six bits that are the same for both cases of a letter. Other characters may share them."""
    return (character & 31) | (character >> 1 & 32)


cdef inline unsigned int _lowered(unsigned int character) noexcept:
    return character + 32 if 65 <= character <= 90 else character


@cython.final
cdef class PrefixFinder:
    """Finds groups of ASCII prefixes, each of three characters or more, in any case."""

    cdef list _prefixes
    cdef unsigned char _starts[1 << 15]  # a bit for each folded start of three characters

    def __init__(self, groups):
        cdef unsigned int key
        self._prefixes = [(prefix.lower(), number) for number, group in enumerate(groups) for prefix in group]
        for prefix, _ in self._prefixes:
            key = _folded(ord(prefix[0])) << 12 | _folded(ord(prefix[1])) << 6 | _folded(ord(prefix[2]))
            self._starts[key >> 3] |= 1 << (key & 7)

    def groups_in(self, str text not None):
        """The numbers of the groups that have a prefix somewhere in the text, in order."""
        cdef Py_ssize_t i, size = PyUnicode_GET_LENGTH(text)
        cdef int kind = PyUnicode_KIND(text)
        cdef void* data = PyUnicode_DATA(text)
        cdef unsigned int key = 0
        cdef list found = []
        for i in range(size):
            key = (key << 6 | _folded(PyUnicode_READ(kind, data, i))) & 0x3FFFF
            if i >= 2 and self._starts[key >> 3] >> (key & 7) & 1 and PyUnicode_READ(kind, data, i) < 128:
                self._confirm(kind, data, i - 2, size, found)
        found.sort()
        return found

    cdef _confirm(self, int kind, void* data, Py_ssize_t start, Py_ssize_t size, list found):
        cdef Py_ssize_t i
        cdef str prefix
        cdef tuple entry
        for entry in self._prefixes:
            prefix = <str>entry[0]
            if start + len(prefix) <= size:
                for i in range(len(prefix)):
                    if _lowered(PyUnicode_READ(kind, data, start + i)) != <unsigned int>prefix[i]:
                        break
                else:
                    if entry[1] not in found:
                        found.append(entry[1])
