"""Writing a commit's WAL frames together. SQLite makes two system calls for each, and this makes two for all.

From the start of a `COMMIT`, the WAL's file has methods that hold back adjacent frames. The header that marks the
commit ends that, and is written only once all before it has been. So a write that fails still fails the commit, and
leaves nothing that recovery would accept. SQLite calls in without the GIL.
"""

from libc.stdint cimport int64_t, uintptr_t
from libc.string cimport memcpy

from apsw import SQLITE_FCNTL_JOURNAL_POINTER

cdef enum:
    HEADER = 24  # of a frame, ahead of its page
    SMALLEST_PAGE = 512
    CAPACITY = 96 << 10  # The VFS takes less than 128 KB at a time.

cdef char BLANK[HEADER]

cdef struct File:  # sqlite3_file
    Methods *methods

cdef struct Methods:  # sqlite3_io_methods, version 1. The later ones add what only a database's own file uses.
    int version
    void *close
    int (*read)(File *, void *, int, int64_t) noexcept nogil
    int (*write)(File *, const void *, int, int64_t) noexcept nogil
    int (*truncate)(File *, int64_t) noexcept nogil
    int (*sync)(File *, int) noexcept nogil
    int (*size)(File *, int64_t *) noexcept nogil
    void *others[6]

cdef struct Batch:
    Methods methods  # First, so that a file's methods lead to its batch.
    Methods *real
    int64_t start  # where in the file `data` belongs
    int length  # of the whole frames in `data`
    int page  # the size of a page that follows them and still lacks its header, or 0
    int error  # of a write that was held back. It fails all that follows, since it may have surfaced in a mere read.
    char data[CAPACITY]


cdef int flush(File *file) noexcept nogil:
    cdef Batch *batch = <Batch *>file.methods
    cdef int length = batch.length, page = batch.page
    batch.length = batch.page = 0
    if length and not batch.error:
        batch.error = batch.real.write(file, batch.data, length, batch.start)
    if page and not batch.error:
        batch.error = batch.real.write(file, batch.data + length + HEADER, page, batch.start + length + HEADER)
    return batch.error


cdef int write_header(File *file, const char *header, int64_t offset) noexcept nogil:
    cdef Batch *batch = <Batch *>file.methods
    cdef bint commits = header[4] or header[5] or header[6] or header[7]  # Only a commit gives the database's size.
    cdef int error
    if batch.page and offset == batch.start + batch.length:
        memcpy(batch.data + batch.length, <const char *>BLANK if commits else header, HEADER)
        batch.length += HEADER + batch.page
        batch.page = 0
        if not commits:
            return 0
    error = flush(file)
    if commits:
        file.methods = batch.real
    return error or batch.real.write(file, header, HEADER, offset)


cdef int batched_write(File *file, const void *data, int size, int64_t offset) noexcept nogil:
    """SQLite writes a frame's page, and then its header. Writes in any other order go through one by one."""
    cdef Batch *batch = <Batch *>file.methods
    cdef int error, used = batch.length + HEADER
    if size == HEADER:
        return write_header(file, <const char *>data, offset)
    # Only a bare page may wait. If SQLite ever wrote a whole frame at once, that could be the one that commits.
    if not SMALLEST_PAGE <= size <= CAPACITY - HEADER or size & (size - 1):
        return flush(file) or batch.real.write(file, data, size, offset)
    if batch.page or offset != batch.start + used or used + size > CAPACITY:
        error = flush(file)
        if error:
            return error
        batch.start, used = offset - HEADER, HEADER
    memcpy(batch.data + used, data, size)
    batch.page = size
    return 0


cdef int flush_and_read(File *file, void *data, int size, int64_t offset) noexcept nogil:
    return flush(file) or (<Batch *>file.methods).real.read(file, data, size, offset)


cdef int flush_and_truncate(File *file, int64_t size) noexcept nogil:
    return flush(file) or (<Batch *>file.methods).real.truncate(file, size)


cdef int flush_and_sync(File *file, int flags) noexcept nogil:
    return flush(file) or (<Batch *>file.methods).real.sync(file, flags)


cdef int flush_and_size(File *file, int64_t *size) noexcept nogil:
    return flush(file) or (<Batch *>file.methods).real.size(file, size)


cdef class Committer:
    """Commits for a connection in WAL mode."""

    cdef Batch _batch
    cdef object _control, _run

    def __init__(self, tx):
        self._control, self._run = tx.connection.file_control, tx.run

    def commit(self):
        cdef File *file = NULL
        cdef Batch *batch = &self._batch
        self._control("main", SQLITE_FCNTL_JOURNAL_POINTER, <uintptr_t>&file)
        if not file or not file.methods:
            self._run("COMMIT")
            return
        batch.real, batch.methods = file.methods, file.methods[0]
        batch.methods.version, batch.methods.write, batch.methods.read = 1, batched_write, flush_and_read
        batch.methods.truncate, batch.methods.sync = flush_and_truncate, flush_and_sync
        batch.methods.size = flush_and_size
        batch.length = batch.page = batch.error = 0  # What a failed commit has left is never written.
        file.methods = &batch.methods
        try:
            self._run("COMMIT")
        finally:
            if file.methods == &batch.methods:
                file.methods = batch.real
