"""Cleanup that Ctrl-C cannot skip.

Python runs signal handlers as a function begins, so a cleanup written in Python can be interrupted before its
first line, with the write lock still held. Native code has no such moment.
"""

cdef enum:
    ATTEMPTS = 9


cpdef complete(step):
    """Call a repeatable function until it returns, then raise what the earlier calls raised.

    A signal handler can raise anything, so any error earns another call. One that repeats is the step's own.
    """
    try:
        return step()
    except BaseException as error:
        errors = [error]
    while len(errors) < ATTEMPTS:
        try:
            step()
            break
        except BaseException as error:
            errors.append(error)
            if isinstance(error, Exception) and type(error) is type(errors[-2]):
                break
    raise combined(errors)


cpdef combined(list errors):
    """The first interrupt, or else the first error, with a note for each of the others."""
    first = ([error for error in errors if not isinstance(error, Exception)] or errors)[0]
    for error in errors:
        if error is not first:
            first.add_note(f"Cleaning up also raised {error!r}")
    return first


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
