# cython: binding=False
"""A thread lock that knows its owner. It is native, so that Ctrl-C cannot come between locking and recording that."""

cimport cython
from cpython.pythread cimport PyThread_get_thread_ident

from _thread import RLock


cdef class OwnedLock:
    cdef object lock_acquire, lock_release
    cdef unsigned long owner, depth

    def __cinit__(self):
        lock = RLock()
        self.lock_acquire, self.lock_release = lock.acquire, lock.release

    cpdef bint is_mine(self):
        return self.depth > 0 and self.owner == <unsigned long>PyThread_get_thread_ident()

    cpdef bint is_held(self):
        return self.depth > 0

    cpdef bint acquire(self, timeout=None) except -1:
        """Wait up to `timeout` seconds, or for ever, and return whether the lock was taken. It is reentrant."""
        if not (self.lock_acquire(False) or self.lock_acquire(True, -1 if timeout is None else max(timeout, 0))):
            return False
        self.owner = PyThread_get_thread_ident()
        self.depth += 1
        return True

    cpdef release(self):
        """Undo one `acquire`, if the calling thread has made one."""
        if self.is_mine():
            self.depth -= 1
            self.lock_release()

    def __enter__(self):
        self.acquire()

    @property
    def __exit__(self):
        cdef Exit exit = Exit.__new__(Exit)
        exit.lock, exit.depth = self, self.depth if self.is_mine() else 0
        return exit


@cython.no_gc
cdef class Exit:
    """The end of one `with` block, which Python fetches before it calls `__enter__`.

    Python 3.14 can raise Ctrl-C just after that call. It then drops this object uncalled, which releases the lock too.
    """

    cdef OwnedLock lock
    cdef unsigned long depth

    def __call__(self, kind, error, traceback):
        lock, self.lock = self.lock, None
        lock.release()

    def __dealloc__(self):
        if self.lock is not None and self.lock.depth > self.depth:
            self.lock.release()
