# A list of messages that is cheap to change and to compare.

cdef enum:
    CHUNK = 256


cdef int _add_chunks(list chunks, list messages) except -1:
    """Add a private list, in pieces if it is long."""
    cdef Py_ssize_t start
    if len(messages) >= 2 * CHUNK:
        for start in range(0, len(messages), CHUNK):
            chunks.append(messages[start:start + CHUNK])
    elif messages:
        chunks.append(messages)
    return 0


cdef int _copy_chunks(list live, Py_ssize_t start, Py_ssize_t stop, list chunks, list fresh) except -1:
    while start < stop:
        chunks.append(live[start:min(start + CHUNK, stop)])
        fresh.append((start, chunks[-1]))
        start += CHUNK
    return 0


cdef Log _log_of(list chunks):
    cdef Log log = Log.__new__(Log)
    cdef list chunk
    log.chunks = chunks
    for chunk in chunks:
        log.length += len(chunk)
    return log


cdef list _joined(list chunks):
    cdef list messages = []
    for chunk in chunks:
        messages.extend(chunk)
    return messages


@cython.final
cdef class Log:
    """An immutable sequence of messages, held in chunks.

    A changed log shares the chunks that did not change. Copying a plain list would touch every message in it.
    """

    cdef list chunks  # none is empty
    cdef Py_ssize_t length

    def __cinit__(self, list messages=None):
        self.chunks = []
        if messages:
            self.length = len(messages)
            _add_chunks(self.chunks, messages if self.length >= 2 * CHUNK else messages[:])

    def __reduce__(self):
        return Log, (_joined(self.chunks),)

    def __len__(self):
        return self.length

    def __iter__(self):
        return chain.from_iterable(self.chunks)

    def __reversed__(self):
        return chain.from_iterable(map(reversed, reversed(self.chunks)))

    def __getitem__(self, Py_ssize_t index):
        cdef list chunk
        if index < 0:
            index += self.length
        for chunk in self.chunks:
            if 0 <= index < len(chunk):
                return chunk[index]
            index -= len(chunk)
        raise IndexError("the index is outside the log")

    def to_list(self, Py_ssize_t start=0):
        """A new list of the messages from an index on."""
        cdef list messages = [], chunk
        for chunk in self.chunks:
            if start < len(chunk):
                messages.extend(chunk[start:] if start > 0 else chunk)
            start -= len(chunk)
        return messages

    cdef Py_ssize_t _chunk_for(self, long long position) except -2:
        """The last chunk that starts at or before a position, or else the first; -1 if there is none."""
        cdef Py_ssize_t low = 1, high = len(self.chunks), middle
        while low < high:
            middle = (low + high) // 2
            if (<Envelope?>self.chunks[middle][0]).position <= position:
                low = middle + 1
            else:
                high = middle
        return high - 1

    def locate(self, long long position):
        """The index of the first stored message at or after a position."""
        cdef Py_ssize_t number = self._chunk_for(position), index = 0, earlier
        if number < 0:
            return 0
        for earlier in range(number):
            index += len(<list>self.chunks[earlier])
        return index + _locate(self.chunks[number], len(self.chunks[number]), position)

    def at(self, long long position):
        """The stored message at a position, or None."""
        cdef list chunk = self.chunks[self._chunk_for(position)] if self.chunks else []
        cdef Py_ssize_t index = _locate(chunk, len(chunk), position)
        return chunk[index] if index < len(chunk) and (<Envelope?>chunk[index]).position == position else None

    def extended(self, list added not None):
        if not added:
            return self
        cdef list chunks = self.chunks[:]
        _add_chunks(chunks, (chunks.pop() if chunks and len(chunks[-1]) < CHUNK else []) + added)
        return _log_of(chunks)

    def changed(self, dict delta not None):
        """The log with each given position holding its message, or for None nothing."""
        cdef list chunks = [], positions = sorted(delta), old, new
        cdef Py_ssize_t done = 0, i = 0, number, start, index
        while i < len(positions):
            number = max(self._chunk_for(positions[i]), 0)
            if number < done:
                raise ValueError("the log is out of order")
            chunks += self.chunks[done:number]
            old, new, start, done = self.chunks[number] if self.chunks else [], [], 0, number + 1
            while i < len(positions) and max(self._chunk_for(positions[i]), 0) == number:
                index = _locate(old, len(old), positions[i])
                new += old[start:index]
                start = index + (index < len(old) and (<Envelope?>old[index]).position == positions[i])
                if delta[positions[i]] is not None:
                    new.append(delta[positions[i]])
                i += 1
            _add_chunks(chunks, new + old[start:])
        return _log_of(chunks + self.chunks[done:])

    def capture(self, list live not None):
        """A caller's list as a log, which shares each chunk that is as far from the list's start, or end, as before.

        With it come the new chunks, each after its index. The caller turns their other items into messages, in place.
        """
        cdef list chunks = [], fresh = [], chunk
        cdef Py_ssize_t start = 0, done = 0, at
        # A collection could let another thread change the list.
        cdef int collecting = PyGC_Disable()
        try:
            for chunk in self.chunks:
                for at in (start, start + len(live) - self.length):
                    if at >= done and _identical(live, at, chunk, len(chunk)):
                        _copy_chunks(live, done, at, chunks, fresh)
                        chunks.append(chunk)
                        done = at + len(chunk)
                        break
                start += len(chunk)
            _copy_chunks(live, done, len(live), chunks, fresh)
        finally:
            if collecting:
                PyGC_Enable()
        return _log_of(chunks), fresh

    def differences(self, Log other not None):
        """(index, old, new) for each run of chunks that another log does not share.

        Both lists end in the first shared message after the run, if there is one.
        """
        cdef list mine = self.chunks, theirs = other.chunks, found = [], old, new
        cdef Py_ssize_t i = 0, j = 0, first, start = 0, match
        cdef dict numbers = None
        while i < len(mine) or j < len(theirs):
            if i < len(mine) and j < len(theirs) and mine[i] is theirs[j]:
                start += len(<list>mine[i])
                i += 1
                j += 1
                continue
            if numbers is None:
                numbers = {<size_t>_item(theirs, match): match for match in range(j, len(theirs))}
            first = i
            while i < len(mine) and numbers.get(<size_t>_item(mine, i), -1) < j:
                i += 1
            match = numbers[<size_t>_item(mine, i)] if i < len(mine) else len(theirs)
            old, new, j = _joined(mine[first:i]), _joined(theirs[j:match]), match
            found.append((start, old, new))
            start += len(old)
            if i < len(mine):
                old.append(mine[i][0])
                new.append(mine[i][0])
        return found
