"""Opening a file as lines, and cutting JSON into values, holding only one at a time."""

import contextlib
import io
import re
import sys
from collections.abc import Callable, Iterator
from typing import IO, Any

from tlstore.errors import InvalidInput
from tlstore.model import codec
from tlstore.model.limits import MESSAGE_BYTES
from tlstore.transfer._lines import Lines

_BUFFER_BYTES = 64 << 10
_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"

_STRING = rb'"(?:[^"\\]++|\\.)*+"'
_UP_TO_BRACKET = re.compile(rb'(?:[^"\[\]{}]++|' + _STRING + rb")*+", re.DOTALL)
_SCALAR = re.compile(_STRING + rb'|[^\s,:"\[\]{}]++', re.DOTALL)
_SPACE = re.compile(rb"\s*+")


def parse(raw: bytes) -> Any:
    """Decode JSON, or raise `InvalidInput` with the reason."""
    try:
        return codec.decode(raw)
    except UnicodeDecodeError:
        raise InvalidInput("not UTF-8 text; save the file as UTF-8") from None
    except ValueError as error:
        raise InvalidInput(f"torn or invalid JSON ({getattr(error, 'msg', error)})".replace(" at)", ")")) from None
    except RecursionError:
        raise InvalidInput("nested too deeply") from None


def parse_object(raw: bytes) -> dict[str, Any]:
    try:
        parsed = codec.decode_plain(raw)  # Nearly every line of a file ends here, two calls sooner.
    except (ValueError, RecursionError):
        parsed = parse(raw)
    if not isinstance(parsed, dict):
        raise InvalidInput("the line is not a JSON object")
    return parsed


class _Decompressed(io.RawIOBase):
    """Zstandard data. Damage ends the stream, so that what came before it is read, and leaves a `fault`."""

    def __init__(self, source: IO[bytes]) -> None:
        if sys.version_info >= (3, 14):
            from compression import zstd
        else:
            from backports import zstd
        self._file, self._errors = zstd.ZstdFile(source), (zstd.ZstdError, EOFError)
        self.fault: str | None = None

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            return 0 if self.fault else self._file.readinto1(buffer)
        except self._errors as error:
            self.fault = f"the compressed file is torn or damaged ({error})"
            return 0


@contextlib.contextmanager
def open_lines(path: str, advance: Callable[[int], object]) -> Iterator[Lines]:
    """The lines of a file, which may be compressed with Zstandard, or of standard input for "-".

    Raises `InvalidInput` if it cannot be opened, and at the end if it could not be decompressed.
    """
    if path == "-":
        yield Lines(sys.stdin.buffer, advance)
        return
    try:
        file = io.BufferedReader(io.FileIO(path), _BUFFER_BYTES)
    except OSError as error:
        raise InvalidInput(error.strerror or str(error)) from None
    with file:
        if not file.peek().startswith(_ZSTD_MAGIC):
            yield Lines(file, advance)
            return
        with io.BufferedReader(raw := _Decompressed(file), _BUFFER_BYTES) as stream:
            yield Lines(stream, lambda _: advance(0))
        if raw.fault:
            raise InvalidInput(raw.fault)


class Scanner:
    """Walks the outer lists and objects of JSON of any size, and hands out what is inside undecoded.

    Every method raises `InvalidInput` if the structure is broken. `line` is the line that it has reached.
    """

    def __init__(self, read: Callable[[], bytes], first: bytes, line: int) -> None:
        self._read, self._buffer, self.line = read, bytearray(first), line

    def _fill(self, wanted: int = 1) -> bool:
        if len(self._buffer) > MESSAGE_BYTES:
            self._buffer.clear()
            raise InvalidInput(f"a value is larger than the limit of {MESSAGE_BYTES >> 20} MiB")
        before = len(self._buffer)
        goal = min(before + max(wanted, 1 << 16), MESSAGE_BYTES + 1)
        while len(self._buffer) < goal and (piece := self._read()):
            self._buffer += piece
        return len(self._buffer) > before

    def _take(self, count: int) -> bytes:
        taken = bytes(self._buffer[:count])
        del self._buffer[:count]
        self.line += taken.count(b"\n")
        return taken

    def _end_of(self, pattern: re.Pattern[bytes], start: int = 0) -> int:
        match = pattern.match(self._buffer, start)
        return start if match is None else match.end()

    def peek(self) -> bytes:
        """The next byte that is not white space. It is empty at the end."""
        while True:
            if spaces := self._end_of(_SPACE):
                self._take(spaces)
            if self._buffer or not self._fill():
                return bytes(self._buffer[:1])

    def _broken(self, expected: str) -> InvalidInput:
        return InvalidInput(f"invalid JSON (expected {expected})" if self.peek() else "torn JSON (it ends too soon)")

    def _skip(self, mark: bytes) -> bool:
        return self.peek() == mark and bool(self._take(1))

    def value(self) -> bytes:
        """The text of the next value."""
        if self.peek() not in (b"{", b"["):
            while (end := self._end_of(_SCALAR)) == len(self._buffer) or (not end and self.peek() == b'"'):
                if not self._fill(len(self._buffer)):
                    break
            if not end:
                raise self._broken("a value")
            return self._take(end)
        depth, end = 1, 1
        while depth:
            end = self._end_of(_UP_TO_BRACKET, end)
            mark = self._buffer[end : end + 1]
            if mark and mark != b'"':
                depth, end = depth + (1 if mark in b"[{" else -1), end + 1
            elif not self._fill(len(self._buffer) - end):  # Doubling keeps a long string from being quadratic.
                raise InvalidInput("torn JSON (it ends too soon)")
        return self._take(end)

    def elements(self) -> Iterator[None]:
        """Enter the list or object that is next, and stop before each element, which the caller must read."""
        closing = b"]" if self.peek() == b"[" else b"}"
        self._take(1)
        if self._skip(closing):
            return
        while True:
            self.peek()
            yield
            if self._skip(closing):
                return
            if not self._skip(b","):
                raise self._broken(f"a comma or {closing.decode()}")

    def key(self) -> str:
        if self.peek() != b'"':
            raise self._broken("a key")
        key: str = parse(self.value())
        if not self._skip(b":"):
            raise self._broken("a colon")
        return key
