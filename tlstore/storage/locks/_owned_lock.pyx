# cython: binding=False
"""A thread lock that knows its owner. It is native, so that Ctrl-C cannot come between locking and recording that."""

from cpython.pythread cimport PyThread_get_thread_ident

from threading import RLock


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

    def __exit__(self, kind, error, traceback):
        self.release()
