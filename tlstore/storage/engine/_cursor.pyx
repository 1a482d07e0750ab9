"""Running statements. Every string survives the trip through SQLite, lone surrogates and all."""

from apsw import CorruptError

cdef extern from "Python.h":
    int PyUnicode_KIND(object text)

# SQLite text cannot hold a surrogate, so one is stored as this noncharacter and four hex digits.
cdef str MARK = "\uffff"


cdef inline bint _is_wide(value):
    return isinstance(value, str) and PyUnicode_KIND(value) > 1


cdef inline bint _needs_mark(Py_UCS4 character) noexcept:
    return 0xD800 <= character <= 0xDFFF or character == 0xFFFF


cdef object _escape(value):
    cdef Py_UCS4 character
    cdef str text
    if not _is_wide(value):
        return value
    text = str.__str__(value)
    for character in text:
        if _needs_mark(character):
            return "".join([f"{MARK}{ord(one):04x}" if _needs_mark(one) else one for one in text])
    return text


cdef object _unescape(value):
    if not _is_wide(value) or MARK not in value:
        return value
    first, *rest = value.split(MARK)
    try:
        return first + "".join([chr(int(part[:4], 16)) + part[4:] for part in rest])
    except ValueError:
        raise CorruptError("a stored text has a broken escape") from None


cdef tuple _escaped(tuple values):
    for value in values:
        if _is_wide(value):
            return tuple([_escape(each) for each in values])
    return values


cdef tuple _unescaped(tuple row):
    for value in row:
        if _is_wide(value):
            return tuple([_unescape(each) for each in row])
    return row


cdef inline Py_ssize_t _size(value):
    return len(value) if isinstance(value, (bytes, str)) else 0


cdef class Cursor:
    """Each call ends its statement, so none can pin the WAL. Bind and select JSON as bytes."""

    cdef object _execute, _execute_many, _changes

    def __init__(self, connection):
        cursor = connection.cursor()
        self._execute, self._execute_many, self._changes = cursor.execute, cursor.executemany, connection.changes

    cdef list _fetch(self, sql, tuple values):
        try:
            return self._execute(sql, _escaped(values)).fetchall()
        except UnicodeDecodeError:
            raise CorruptError("a stored text is not UTF-8") from None

    def rows(self, sql, *values):
        """Every row of the result."""
        return [_unescaped(row) for row in self._fetch(sql, values)]

    def first_rows(self, Py_ssize_t size, sql, *values):
        """The rows of the result up to the one with which their text and bytes pass a size."""
        cdef list rows = []
        cdef tuple row
        try:
            for row in self._execute(sql, _escaped(values)):
                rows.append(_unescaped(row))
                for value in row:
                    size -= _size(value)
                if size < 0:
                    break
        except UnicodeDecodeError:
            raise CorruptError("a stored text is not UTF-8") from None
        finally:
            self._execute("")  # Ends the statement.
        return rows

    def row(self, sql, *values):
        """The first row, or None."""
        cdef list rows = self._fetch(sql, values)
        return _unescaped(rows[0]) if rows else None

    def value(self, sql, *values):
        """The first column of the first row, or None."""
        cdef list rows = self._fetch(sql, values)
        return _unescape(rows[0][0]) if rows else None

    def run(self, sql, *values):
        """Run a statement that returns no rows, and return how many it changed."""
        self._execute(sql, _escaped(values))
        return self._changes()

    def run_many(self, sql, rows):
        """Run a statement that returns no rows, once for each tuple."""
        cdef list escaped = [_escaped(row) for row in rows]
        if escaped:
            self._execute_many(sql, escaped)


def size_of(dict row not None):
    """The length of a row's text and bytes."""
    cdef Py_ssize_t size = 0
    for value in row.values():
        size += _size(value)
    return size
