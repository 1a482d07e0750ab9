"""A fair lock between processes, made of byte locks on a file and a few shared words in it.

The holder locks byte 0. A waiter draws a ticket and locks the byte of that number, so the kernel
takes the dead out of the line. The shared words only say who goes next and when: whatever they
hold, there is never more than one holder.
"""

from cpython.exc cimport PyErr_CheckSignals
from libc.errno cimport EACCES, EAGAIN, EEXIST, EINVAL, errno
from libc.stdint cimport int64_t, uint32_t

import os


cdef extern from * nogil:
    """
    #include <time.h>
    #ifdef __linux__
    #include <fcntl.h>
    #include <sys/mman.h>
    #include <sys/syscall.h>
    #include <unistd.h>
    typedef struct flock tl_flock;
    #define TL(linux_only) (linux_only)
    #else  /* Compiled, never called. */
    typedef struct { int l_type, l_whence, l_start, l_len, l_pid; } tl_flock;
    #define TL(linux_only) 0
    #endif
    #define tl_open(path) TL(open(path, O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0600))
    #define tl_close(fd) ((void)TL(close(fd)))
    #define tl_size(fd) TL(lseek(fd, 0, SEEK_END))
    #define tl_allocate(fd, size) TL(posix_fallocate(fd, 0, size))
    #define tl_map(fd, size) TL(mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0))
    #define tl_unmap(address, size) ((void)TL(munmap(address, size)))
    #define tl_lock(fd, command, lock) TL(fcntl(fd, command, lock))
    #define tl_clock(time) ((void)TL(clock_gettime(CLOCK_MONOTONIC, time)))
    #define tl_increment(word) TL(__atomic_fetch_add(word, 1, __ATOMIC_SEQ_CST))
    #define tl_futex(word, op, value, until, bits) \
        ((void)TL(syscall(SYS_futex, word, op, value, until, NULL, bits)))
    """
    ctypedef struct Lock "tl_flock":
        int l_type, l_whence, l_pid
        int64_t l_start, l_len

    struct timespec:
        long tv_sec, tv_nsec

    const bint SUPPORTED "TL(1)"
    const int F_WRLCK "TL(F_WRLCK)", F_UNLCK "TL(F_UNLCK)"
    const int F_OFD_GETLK "TL(F_OFD_GETLK)", F_OFD_SETLK "TL(F_OFD_SETLK)"

    int open_file "tl_open"(const char *path)
    void close_file "tl_close"(int fd)
    int64_t file_size "tl_size"(int fd)
    int allocate "tl_allocate"(int fd, size_t size)
    void *map_file "tl_map"(int fd, size_t size)
    void unmap "tl_unmap"(void *address, size_t size)
    int fcntl "tl_lock"(int fd, int command, Lock *lock)
    void read_clock "tl_clock"(timespec *time)
    int64_t draw "tl_increment"(int64_t *word)
    void increment "tl_increment"(uint32_t *word)
    void futex "tl_futex"(uint32_t *word, int op, uint32_t value, timespec *until, uint32_t bits)


cdef enum:  # The kernel's numbers, so that a build needs no kernel headers.
    FUTEX_WAIT_BITSET = 9
    FUTEX_WAKE_BITSET = 10

cdef enum:  # microseconds
    # A handoff costs a wake-up and the newcomer's page cache. So a writer that comes back within
    # PAUSE of each release may go ahead of the line, until its turn has lasted QUANTUM.
    PAUSE = 250
    QUANTUM = 2000
    # A waiter that leaves the lock free for this long is taken to be stopped, and is passed over.
    GRACE = 10000
    # The longest sleep. No wake-up comes when a holder dies, or when another thread catches a signal.
    NAP = 20000

cdef int64_t TICKET_MASK = (<int64_t>1 << 62) - 1  # keeps a damaged counter a valid offset

cdef struct Board:
    int64_t drawn  # the last ticket given out
    int64_t served  # tickets up to this one have had their turn, or were passed over
    int64_t free_at  # when the first waiter may take the lock
    uint32_t bell  # the futex; it changes whenever a waiter should look again


cdef int64_t clock() noexcept:
    cdef timespec time = timespec(0, 0)
    read_clock(&time)
    return <int64_t>time.tv_sec * 1000000 + time.tv_nsec // 1000


cdef inline uint32_t tone(int64_t ticket) noexcept nogil:
    """The futex bit that wakes this ticket's waiter and leaves the rest asleep."""
    return <uint32_t>1 << (ticket & 31)


cdef int set_lock(int fd, int kind, int64_t byte) noexcept:
    """Returns an errno."""
    cdef Lock lock = Lock(l_type=kind, l_whence=0, l_pid=0, l_start=byte, l_len=1)
    return errno if fcntl(fd, F_OFD_SETLK, &lock) < 0 else 0


cdef int64_t first_locked(int fd, int64_t start, int64_t stop) noexcept:
    """The first byte from `start` and before `stop` that somebody else has locked, or -1."""
    cdef Lock lock
    cdef int64_t first = -1
    while start < stop:
        lock = Lock(l_type=F_WRLCK, l_whence=0, l_pid=0, l_start=start, l_len=stop - start)
        if fcntl(fd, F_OFD_GETLK, &lock) < 0 or lock.l_type == F_UNLCK:
            break
        first = stop = max(lock.l_start, start)
    return first


cdef class Line:
    cdef bytes path
    cdef int fd
    cdef Board *board  # NULL while closed
    cdef bint usable, held
    cdef bint hurried  # the last acquire came right after a release
    cdef bint watched  # the first waiter has been woken during this turn
    cdef int64_t turn_ends, released_at

    def __init__(self, bytes path not None):
        self.path = path
        self.usable = SUPPORTED

    def __dealloc__(self):
        self.drop()

    def acquire(self, double timeout):
        """Waits up to `timeout` seconds for the lock and says whether it came. Raises OSError."""
        if self.usable and not self.board:
            self.open()
        if self.held or not self.usable:
            return True
        cdef int64_t now = clock()
        self.hurried = now - self.released_at < PAUSE
        if self.hurried and now < self.turn_ends and self.take():
            return True
        if not (self.board.served == self.board.drawn and self.take()):
            if not self.wait(now + <int64_t>(min(timeout, 1e9) * 1e6) if timeout > 0 else now):
                return False
            now = clock()
        self.turn_ends = now + QUANTUM
        self.watched = False
        return True

    def release(self):
        """Gives up the lock, if it is held."""
        if not self.held:
            return
        self.released_at = clock()
        cdef bint returning = self.hurried and self.released_at < self.turn_ends
        if not returning:
            self.turn_ends = 0
        self.board.free_at = self.released_at + (PAUSE if returning else 0)
        self.held = False
        set_lock(self.fd, F_UNLCK, 0)
        if not (returning and self.watched):
            self.watched = self.wake_first()

    def abandon(self):
        """Closes the file without unlocking it, as a forked child must. A later `acquire` reopens it."""
        self.drop()

    cdef void drop(self) noexcept:
        if self.board:
            unmap(self.board, sizeof(Board))
            close_file(self.fd)
        self.board = NULL
        self.held = False
        self.turn_ends = 0

    cdef int fail(self, int error) except -1:
        raise OSError(error, os.strerror(error), os.fsdecode(self.path))

    cdef int open(self) except -1:
        # The GIL is kept throughout, so that no fork copies a descriptor that `abandon` cannot find.
        cdef Board *board = self.map_board()
        # Locks get a descriptor of their own: a mapping would keep them alive in a forked child.
        self.fd = open_file(self.path)
        cdef int error = errno
        if self.fd < 0:
            unmap(board, sizeof(Board))
            self.fail(error)
        self.board = board
        if set_lock(self.fd, F_UNLCK, 0) == EINVAL:  # a kernel without OFD locks
            self.usable = False
            self.drop()
        return 0

    cdef Board *map_board(self) except NULL:
        cdef int error
        cdef void *address
        cdef int fd = open_file(self.path)
        if fd < 0:
            self.fail(errno)
        try:
            size = file_size(fd)
            if size != 0 and size != sizeof(Board):
                raise OSError(EEXIST, "Another program's file is in the way", os.fsdecode(self.path))
            # With its block allocated, a store to the mapping cannot fault on a full disk.
            error = allocate(fd, sizeof(Board)) if size == 0 else 0
            if error:
                self.fail(error)
            address = map_file(fd, sizeof(Board))
            if address == <void *>-1:
                self.fail(errno)
            return <Board *>address
        finally:
            close_file(fd)

    cdef int take(self) except -1:
        cdef int error = set_lock(self.fd, F_WRLCK, 0)
        if error and error != EAGAIN and error != EACCES:
            self.fail(error)
        self.held = not error
        return self.held

    cdef int64_t first_waiter(self, int64_t before) noexcept:
        return first_locked(self.fd, (self.board.served & TICKET_MASK) + 1, before)

    cdef bint wake_first(self) noexcept:
        increment(&self.board.bell)
        cdef int64_t first = self.first_waiter((self.board.drawn & TICKET_MASK) + 1)
        if first >= 0:
            futex(&self.board.bell, FUTEX_WAKE_BITSET, 0x7FFFFFFF, NULL, tone(first))
        return first >= 0

    cdef int wait(self, int64_t deadline) except -1:
        cdef Board *board = self.board
        cdef int64_t ticket = (draw(&board.drawn) & TICKET_MASK) + 1
        cdef int64_t now, until
        cdef uint32_t bell
        cdef timespec time
        # If this fails, the waiter only goes unseen by the others.
        set_lock(self.fd, F_WRLCK, ticket)
        try:
            while True:
                bell = board.bell
                until = self.advance(ticket)
                if self.held:
                    return True
                now = clock()
                if now >= deadline:
                    return False
                until = min(until, deadline)
                time.tv_sec, time.tv_nsec = until // 1000000, until % 1000000 * 1000
                with nogil:
                    futex(&board.bell, FUTEX_WAIT_BITSET, bell, &time, tone(ticket))
                PyErr_CheckSignals()
                if self.board != board:  # closed meanwhile, as by a signal handler
                    return False
        finally:
            if self.board == board:
                set_lock(self.fd, F_UNLCK, ticket)

    cdef int64_t advance(self, int64_t ticket) except -1:
        """Takes the lock if it is this ticket's turn. Otherwise returns when to look again."""
        cdef Board *board = self.board
        cdef int64_t first, free_at, now
        cdef bint recent
        while True:
            if board.served & TICKET_MASK >= ticket:  # passed over, but running again
                board.served = ticket - 1
            first = self.first_waiter(ticket)
            free_at = board.free_at
            now = clock()
            # A time further ahead than PAUSE dates from before a reboot.
            recent = now - GRACE < free_at <= now + PAUSE
            if first < 0:
                if recent and now < free_at:
                    return free_at
                if self.take():
                    board.served = ticket
                # A holder that may come back wakes the line only once, so watch for it going idle.
                return now + (PAUSE if recent and now < free_at + QUANTUM else NAP)
            if recent:
                return free_at + GRACE
            if first_locked(self.fd, 0, 1) == 0:
                return now + NAP
            board.served = first
            board.free_at = now
            if self.first_waiter(ticket) >= 0:
                self.wake_first()
