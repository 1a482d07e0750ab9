"""Cleanup that Ctrl-C cannot skip.

Python runs signal handlers as a function begins, so a cleanup written in Python can be interrupted before its
first line, with the write lock still held. Native code has no such moment.
"""

cdef enum:
    RETRIES = 8


cpdef complete(step):
    """Call a repeatable function until it returns. If a call was interrupted, raise that afterwards."""
    try:
        step()
    except BaseException:
        for _ in range(RETRIES):
            try:
                step()
            except BaseException:
                continue
            break
        raise


cdef class Block:
    """A `with` block over the (begin, commit, end) that `plan` returns. The repeatable `end` always runs."""

    cdef object plan, check, commit, end

    def __init__(self, plan, check=None):
        self.plan, self.check = plan, check

    def __enter__(self):
        if self.end is not None:
            raise RuntimeError("this block is already entered; call transaction() again")
        begin, self.commit, self.end = self.plan()
        try:
            begun = begin()
            return begun if self.check is None else self.check(begun)
        except BaseException:
            self.finish()
            raise

    def __exit__(self, kind, error, traceback):
        try:
            if kind is None:
                self.commit()
        finally:
            self.finish()

    cdef finish(self):
        end = self.end
        self.commit = self.end = None
        complete(end)
