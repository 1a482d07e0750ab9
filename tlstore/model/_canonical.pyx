"""The JSON that digests are taken of. Stored digests depend on every byte of it, so it never changes."""

cimport cython
from cpython.bytes cimport PyBytes_FromStringAndSize
from cpython.mem cimport PyMem_Free, PyMem_Realloc
from libc.math cimport isfinite
from libc.string cimport memcpy

from tlstore.errors import InvalidInput

cdef extern from "Python.h":
    Py_ssize_t PyUnicode_GET_LENGTH(object text)
    int PyUnicode_KIND(object text)
    void* PyUnicode_DATA(object text)
    unsigned int PyUnicode_READ(int kind, void* data, Py_ssize_t index)

cdef enum:
    MAX_DEPTH = 1000  # guards the C stack; the limit on a stored value is much lower
    RUN = 256  # the characters that room is made for at a time
    LONGEST_ESCAPE = 12

cdef const char* HEX = b"0123456789abcdef"
# For each of the first 256 characters, what follows the backslash in its escape, or 0 if it has none.
cdef char[256] ESCAPES
for _code in range(256):
    ESCAPES[_code] = 0 if 32 <= _code < 127 else ord("u")
for _code, _letter in zip(b'"\\\b\f\n\r\t', b'"\\bfnrt'):
    ESCAPES[_code] = _letter


cdef inline char* _put_unit(char* out, unsigned int unit) noexcept:
    out[0], out[1] = b"\\", b"u"
    out[2], out[3], out[4], out[5] = HEX[unit >> 12], HEX[unit >> 8 & 15], HEX[unit >> 4 & 15], HEX[unit & 15]
    return out + 6


cdef inline Py_ssize_t _plain_run(const unsigned char* at, Py_ssize_t count) noexcept:
    """How many of some characters come before the first that has an escape."""
    cdef Py_ssize_t i = 0
    while i + 4 <= count and not (ESCAPES[at[i]] | ESCAPES[at[i + 1]] | ESCAPES[at[i + 2]] | ESCAPES[at[i + 3]]):
        i += 4
    while i < count and not ESCAPES[at[i]]:
        i += 1
    return i


@cython.final
cdef class _Writer:
    cdef char* start
    cdef Py_ssize_t size, capacity

    def __dealloc__(self):
        PyMem_Free(self.start)

    cdef char* room(self, Py_ssize_t count) except NULL:
        """Where the next bytes go."""
        cdef char* moved
        if self.size + count > self.capacity:
            moved = <char*>PyMem_Realloc(self.start, 2 * (self.size + count) + 2048)
            if moved == NULL:
                raise MemoryError
            self.start, self.capacity = moved, 2 * (self.size + count) + 2048
        return self.start + self.size

    cdef inline int put(self, bytes raw) except -1:
        memcpy(self.room(len(raw)), <const char*>raw, len(raw))
        self.size += len(raw)
        return 0

    cdef int text(self, text) except -1:
        cdef Py_ssize_t i = 0, end, plain, length = PyUnicode_GET_LENGTH(text)
        cdef int kind = PyUnicode_KIND(text)
        cdef void* data = PyUnicode_DATA(text)
        cdef unsigned int code
        cdef char* out
        self.put(b'"')
        while i < length:
            end = min(i + RUN, length)
            out = self.room((end - i) * LONGEST_ESCAPE)
            while i < end:
                if kind == 1:
                    plain = _plain_run(<const unsigned char*>data + i, end - i)
                    memcpy(out, <const char*>data + i, plain)
                    out, i = out + plain, i + plain
                    if i == end:
                        break
                code = PyUnicode_READ(kind, data, i)
                i += 1
                if code < 128 and not ESCAPES[code]:
                    out[0] = <char>code
                    out += 1
                elif code < 128 and ESCAPES[code] != b"u":
                    out[0], out[1] = b"\\", ESCAPES[code]
                    out += 2
                elif code < 0x10000:
                    out = _put_unit(out, code)
                else:
                    out = _put_unit(_put_unit(out, 0xD7C0 + (code >> 10)), 0xDC00 + (code & 0x3FF))
            self.size = out - self.start
        return self.put(b'"')

    cdef int value(self, value, int depth) except -1:
        cdef bytes separator = b""
        cdef list keys
        if isinstance(value, str):
            return self.text(value)
        if depth > MAX_DEPTH:
            raise InvalidInput("nested too deeply")
        if isinstance(value, dict):
            self.put(b"{")
            keys = list(value)
            keys.sort()
            for key in keys:
                if not isinstance(key, str):
                    raise TypeError(f"a key of type {type(key).__name__} is not a string")
                self.put(separator)
                self.text(key)
                self.put(b": ")
                self.value(value[key], depth + 1)
                separator = b", "
            return self.put(b"}")
        if isinstance(value, (list, tuple)):
            self.put(b"[")
            for item in value:
                self.put(separator)
                self.value(item, depth + 1)
                separator = b", "
            return self.put(b"]")
        return self.put(_scalar(value))


cdef bytes _scalar(value):
    if value is None or value is True or value is False:
        return b"null" if value is None else b"true" if value else b"false"
    if isinstance(value, int):
        return b"%d" % value
    if not isinstance(value, float):
        raise TypeError(f"{type(value).__name__} is not JSON")
    if isfinite(value):
        return float.__repr__(value).encode()
    return b"Infinity" if value > 0 else b"-Infinity" if value < 0 else b"NaN"


def canonical(tree):
    """The bytes of `json.dumps(tree, sort_keys=True)`, which is several times slower."""
    cdef _Writer writer = _Writer.__new__(_Writer)
    writer.value(tree, 0)
    return PyBytes_FromStringAndSize(writer.start, writer.size)
