"""A fair lock between processes, made of byte locks on a file and a few shared words in it.

The holder locks byte 0. A waiter takes a ticket and locks the byte of that number, so the kernel
removes dead processes from the queue. The shared state only says who goes next and when: whatever it
holds, there is never more than one holder.
"""

from cpython.exc cimport PyErr_CheckSignals
from libc.errno cimport EACCES, EAGAIN, EEXIST, EINVAL, errno
from libc.stdint cimport int64_t, uint32_t

import os
from time import sleep

include "_queue_file.pxi"

cdef enum:  # microseconds
    # A handoff costs a wake-up and the next writer's page cache. So a writer that comes back within
    # REACQUIRE_WINDOW of each release may go ahead of the queue, until its turn has lasted QUANTUM.
    REACQUIRE_WINDOW = 250
    QUANTUM = 1200
    # A waiter that leaves the lock free for this long is taken to be stopped, and is skipped.
    STALL_LIMIT = 10000
    # The longest sleep. No wake-up comes when a holder dies, or when another thread catches a signal.
    MAX_SLEEP = 20000
    # Without a futex a waiter polls, at an interval that grows from the first of these to the second.
    MIN_POLL = 250
    MAX_POLL = 2000

cdef int64_t TICKET_MASK = (<int64_t>1 << 62) - 1  # keeps a damaged counter a valid offset

cdef struct SharedState:
    int64_t last_ticket  # the last ticket given out
    int64_t served  # tickets up to this one have had their turn, or were skipped
    int64_t free_at  # when the first waiter may take the lock
    uint32_t futex_word  # changes whenever a waiter should check the lock again


cdef inline uint32_t wake_bit(int64_t ticket) noexcept nogil:
    """The futex bit that wakes this ticket's waiter and leaves the rest asleep."""
    return <uint32_t>1 << (ticket & 31)


cdef class TicketLock:
    cdef bytes database, path
    cdef File file
    cdef int faults_seen
    cdef SharedState *shared  # NULL while closed
    cdef bint usable, held
    cdef bint reacquiring  # the last acquire came right after a release
    cdef bint waiter_woken  # the first waiter has been woken during this turn
    cdef int64_t turn_ends, released_at

    def __init__(self, bytes database not None, bint enabled):
        self.database, self.path = database, database + b"-lock"
        self.usable = enabled

    def __dealloc__(self):
        self.unmap_and_close()

    def acquire(self, double timeout):
        """Waits up to `timeout` seconds for the lock and returns whether it was taken. Raises OSError."""
        cdef int64_t now = clock()
        if self.shared and not self.held and self.was_emptied(now):
            self.unmap_and_close()
        if self.usable and not self.shared:
            try:
                self.open()
            except PermissionError:  # Another user's file. Writes are safe without the queue.
                self.usable = False
        if self.held or not self.usable:
            return True
        self.use_mapping()
        self.reacquiring = now - self.released_at < REACQUIRE_WINDOW
        # Only `release` ends a turn. Otherwise the first waiter would leave the lock free for a writer that has queued.
        if self.reacquiring and self.turn_ends and self.try_lock():
            return True
        if not (self.shared.served == self.shared.last_ticket and self.try_lock()):
            if not self.wait(now + <int64_t>(min(timeout, 1e9) * 1e6) if timeout > 0 else now):
                return False
            now = clock()
        self.turn_ends = now + QUANTUM
        self.waiter_woken = False
        return True

    def release(self):
        """Gives up the lock, if it is held."""
        if not self.held:
            return
        self.use_mapping()
        self.released_at = clock()
        cdef bint returning = self.reacquiring and self.released_at < self.turn_ends
        if not returning:
            self.turn_ends = 0
        self.shared.free_at = self.released_at + (REACQUIRE_WINDOW if returning else 0)
        self.held = False
        unlock_byte(self.file, 0)
        if not (returning and self.waiter_woken):
            self.waiter_woken = self.wake_first()

    def abandon(self):
        """Closes the file without unlocking it, as a forked child must. A later `acquire` reopens it."""
        self.unmap_and_close()

    cdef bint was_emptied(self, int64_t now) noexcept:
        # After a pause the size is checked too, because a SIGBUS handler that was installed later would get the fault.
        return self.faults_seen != faults or (now - self.released_at > MAX_SLEEP and file_size(self.file) == 0)

    cdef inline void use_mapping(self) noexcept:
        global in_use
        in_use = self.shared
        barrier()

    cdef void unmap_and_close(self) noexcept:
        global in_use
        if self.shared:
            in_use = NULL
            unmap(self.shared, sizeof(SharedState))
            close_file(self.file)
        self.shared = NULL
        self.held = False
        self.turn_ends = 0

    cdef int raise_errno(self, int error) except -1:
        raise OSError(error, os.strerror(error), os.fsdecode(self.path))

    cdef int open(self) except -1:
        # The GIL is kept throughout, so that no fork copies a descriptor that `abandon` cannot find.
        cdef SharedState *shared = self.map_shared_state()
        # Locks get a descriptor of their own: a mapping would keep them alive in a forked child.
        self.file = open_file(self.path)
        cdef int error = errno
        if self.file == NO_FILE:
            unmap(shared, sizeof(SharedState))
            self.raise_errno(error)
        catch_sigbus()
        self.shared, self.faults_seen = shared, faults
        if unlock_byte(self.file, 0) == EINVAL:  # a kernel without OFD locks
            self.usable = False
            self.unmap_and_close()
        return 0

    cdef SharedState *map_shared_state(self) except NULL:
        cdef int error
        cdef void *address
        cdef File file = open_file(self.path)
        if file == NO_FILE:
            self.raise_errno(errno)
        try:
            size = file_size(file)
            if size != 0 and size != sizeof(SharedState):
                raise OSError(EEXIST, "Another program's file is in the way", os.fsdecode(self.path))
            if size == 0:
                match_database(file, self.path, self.database)
            # Where its block can be allocated, a store to the mapping cannot fault on a full disk.
            error = allocate(file, sizeof(SharedState)) if size == 0 else 0
            if error:
                self.raise_errno(error)
            address = map_file(file, sizeof(SharedState))
            if not address:
                self.raise_errno(errno)
            return <SharedState *>address
        finally:
            close_file(file)

    cdef int try_lock(self) except -1:
        cdef int error = lock_byte(self.file, 0)
        if error and error != EAGAIN and error != EACCES:
            self.raise_errno(error)
        self.held = not error
        return self.held

    cdef int64_t first_waiter(self, int64_t before) noexcept:
        return first_locked(self.file, (self.shared.served & TICKET_MASK) + 1, before)

    cdef bint wake_first(self) noexcept:
        increment(&self.shared.futex_word)
        if not HAS_FUTEX:
            return False
        cdef int64_t first = self.first_waiter((self.shared.last_ticket & TICKET_MASK) + 1)
        if first >= 0:
            futex_wake(&self.shared.futex_word, wake_bit(first))
        return first >= 0

    cdef int wait(self, int64_t deadline) except -1:
        cdef SharedState *shared = self.shared
        cdef int64_t ticket = (next_ticket(&shared.last_ticket) & TICKET_MASK) + 1
        cdef int64_t now, until, start = clock()
        cdef uint32_t futex_word
        cdef bint in_line = False
        try:
            while True:
                # While this fails, the waiter only goes unseen by the others.
                in_line = in_line or not lock_byte(self.file, ticket)
                futex_word = shared.futex_word
                until = self.try_turn(ticket)
                if self.held:
                    return True
                now = clock()
                if now >= deadline:
                    return False
                if not self.pause(ticket, futex_word, min(until, deadline), now - start):
                    return False
        finally:
            if self.shared == shared:
                unlock_byte(self.file, ticket)

    cdef int pause(self, int64_t ticket, uint32_t futex_word, int64_t until, int64_t waited) except -1:
        """Sleeps until that time or a change of the word. False if a signal handler has closed the file meanwhile."""
        cdef SharedState *shared = self.shared
        cdef int64_t interval = min(MIN_POLL + waited // 128, MAX_POLL)
        while True:
            if HAS_FUTEX:
                with nogil:
                    futex_wait(&shared.futex_word, futex_word, until, wake_bit(ticket))
            else:
                sleep(max(0, min(interval, until - clock())) / 1e6)  # Python's, which is precise on Windows too.
            PyErr_CheckSignals()
            if self.shared != shared:
                return False
            self.use_mapping()
            if HAS_FUTEX or shared.futex_word != futex_word or clock() >= until:
                return True

    cdef int64_t try_turn(self, int64_t ticket) except -1:
        """Takes the lock if it is this ticket's turn. Otherwise returns when to check again."""
        cdef SharedState *shared = self.shared
        cdef int64_t first, free_at, now
        cdef bint recent
        while True:
            if shared.served & TICKET_MASK >= ticket:  # skipped, but running again
                shared.served = ticket - 1
            first = self.first_waiter(ticket)
            free_at = shared.free_at
            now = clock()
            # A time further ahead than REACQUIRE_WINDOW dates from before a reboot.
            recent = now - STALL_LIMIT < free_at <= now + REACQUIRE_WINDOW
            if first < 0:
                if recent and now < free_at:
                    return free_at
                if self.try_lock():
                    shared.served = ticket
                # A holder that may come back wakes the first waiter only once, so watch for it going idle.
                return now + (REACQUIRE_WINDOW if recent and now < free_at + QUANTUM else MAX_SLEEP)
            if recent:
                return free_at + STALL_LIMIT
            if first_locked(self.file, 0, 1) == 0:
                return now + MAX_SLEEP
            shared.served = first
            shared.free_at = now
            if self.first_waiter(ticket) >= 0:
                self.wake_first()
