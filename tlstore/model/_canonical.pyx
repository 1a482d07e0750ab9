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
# How each of the first 256 characters is written: eight bytes that begin with it, and its length.
cdef char[256][8] FORMS
cdef unsigned char[256] LENGTHS


cdef inline char* _put_unit(char* out, unsigned int unit) noexcept:
    out[0], out[1] = b"\\", b"u"
    out[2], out[3], out[4], out[5] = HEX[unit >> 12], HEX[unit >> 8 & 15], HEX[unit >> 4 & 15], HEX[unit & 15]
    return out + 6


cdef int _fill_forms() except -1:
    cdef dict short = dict(zip(b'"\\\b\f\n\r\t', b'"\\bfnrt'))
    cdef bytes form
    for code in range(256):
        form = b"\\%c" % short[code] if code in short else (b"%c" if 32 <= code < 127 else b"\\u%04x") % code
        memcpy(FORMS[code], <const char*>form, len(form))
        LENGTHS[code] = len(form)
    return 0


_fill_forms()


cdef inline char* _put_run(char* out, int kind, void* data, Py_ssize_t start, Py_ssize_t end) noexcept:
    """Escapes are too common in tool output to branch on. Each character needs room for the longest."""
    cdef unsigned int code
    cdef Py_ssize_t i
    for i in range(start, end):
        code = PyUnicode_READ(kind, data, i)
        if code < 256:
            memcpy(out, FORMS[code], 8)
            out += LENGTHS[code]
        elif code < 0x10000:
            out = _put_unit(out, code)
        else:
            out = _put_unit(_put_unit(out, 0xD7C0 + (code >> 10)), 0xDC00 + (code & 0x3FF))
    return out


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
        cdef Py_ssize_t i = 0, end, length = PyUnicode_GET_LENGTH(text)
        cdef int kind = PyUnicode_KIND(text)
        cdef void* data = PyUnicode_DATA(text)
        cdef char* out
        self.put(b'"')
        while i < length:
            end = min(i + RUN, length)
            out = self.room((end - i) * LONGEST_ESCAPE)
            # With a constant kind, the compiler makes a tighter loop for the commonest texts.
            out = _put_run(out, 1, data, i, end) if kind == 1 else _put_run(out, kind, data, i, end)
            self.size, i = out - self.start, end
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
