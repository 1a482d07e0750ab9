"""Cutting a stream into lines, of which only a piece is held at a time."""

cimport cython

from codecs import BOM_UTF8
from collections import deque

from tlstore.errors import InvalidInput
from tlstore.model.limits import MESSAGE_BYTES

PIECE_BYTES = 1 << 20
# The largest value in base64, and room for what surrounds it.
LINE_BYTES = MESSAGE_BYTES * 4 // 3 + PIECE_BYTES

cdef enum:
    MOST_AHEAD = 32
    REPORT_BYTES = 64 << 10


@cython.final
cdef class Lines:
    """A binary stream as pieces of lines. `number` is the line that the last piece came from.

    Iterating gives the first piece of each line that is not blank. What the caller leaves of a line is passed over.
    """

    cdef object _readline, _advance, _ahead
    cdef Py_ssize_t _unreported
    cdef bint _started, _inside
    cdef readonly long long number

    def __init__(self, stream, advance):
        self._readline, self._advance, self._ahead = stream.readline, advance, deque()

    cdef bytes _read(self):
        cdef bytes piece = self._readline(PIECE_BYTES)
        self._unreported += len(piece)
        if self._unreported > REPORT_BYTES or not piece:
            self._advance(self._unreported)
            self._unreported = 0
        if not self._started:
            self._started = True
            return piece.removeprefix(BOM_UTF8)
        return piece

    def preview(self, count):
        """The first few pieces that are not blank, which will still be read."""
        while not self._ahead and (piece := self._read()):
            if piece.isspace():
                self.number += piece.endswith(b"\n")
            else:
                self._ahead.append(piece)
        found = list(self._ahead)
        while len(found) < count and len(self._ahead) < MOST_AHEAD and (piece := self._read()):
            self._ahead.append(piece)
            if not piece.isspace():
                found.append(piece)
        return found

    cpdef bytes piece(self):
        """The next piece, on whichever line. It is empty at the end."""
        cdef bytes piece = self._ahead.popleft() if self._ahead else self._read()
        self.number += len(piece) > 0 and not self._inside
        self._inside = len(piece) > 0 and not piece.endswith(b"\n")
        return piece

    cpdef bytes more_of_line(self):
        return self.piece() if self._inside else b""

    def __iter__(self):
        while piece := self.piece():
            if not piece.isspace():
                yield piece
                while self._inside:
                    self.piece()

    def whole(self, first):
        """The line that starts with a piece. Raises `InvalidInput` as soon as it passes the limit."""
        if not self._inside:
            return first
        pieces, size = [first], len(first)
        while piece := self.more_of_line():
            pieces.append(piece)
            size += len(piece)
            if size > LINE_BYTES:
                pieces.clear()
                raise InvalidInput(f"the line is longer than the limit of {LINE_BYTES >> 20} MiB")
        return b"".join(pieces)
