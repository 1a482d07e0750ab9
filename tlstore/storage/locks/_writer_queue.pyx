"""A fair lock between processes, made of byte locks on a file and a few shared words in it.

The holder locks byte 0. A waiter takes a ticket and locks the byte of that number, so the kernel
removes dead processes from the queue. The shared state only says who goes next and when: whatever it
holds, there is never more than one holder.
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
    #include <signal.h>
    #include <sys/mman.h>
    #include <sys/stat.h>
    #include <sys/syscall.h>
    #include <unistd.h>
    typedef struct flock tl_flock;
    #define TL(linux_only) (linux_only)

    /* A mapping faults once its file has been emptied. The page that is in use is then replaced by a private one. */
    static void *volatile tl_in_use;
    static volatile sig_atomic_t tl_faults;
    static struct sigaction tl_previous;
    static void tl_on_sigbus(int number, siginfo_t *info, void *context) {
        char *page = tl_in_use, *address = info->si_addr;
        if (page && info->si_code > 0 && address >= page && address < page + 4096 &&
            mmap(page, 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) != MAP_FAILED) {
            tl_faults++;
        } else if (tl_previous.sa_flags & SA_SIGINFO) {
            tl_previous.sa_sigaction(number, info, context);
        } else if (tl_previous.sa_handler != SIG_DFL && tl_previous.sa_handler != SIG_IGN) {
            tl_previous.sa_handler(number);
        } else {
            sigaction(number, &tl_previous, NULL);
            raise(number);
        }
    }
    static void tl_catch_sigbus(void) {
        static int installed;
        struct sigaction action = {.sa_sigaction = tl_on_sigbus, .sa_flags = SA_SIGINFO | SA_ONSTACK | SA_NODEFER};
        if (!installed) installed = !sigaction(SIGBUS, &action, &tl_previous);
    }

    /* Gives a new file the database's mode and group, and for root its owner, as SQLite does with its own. */
    static int tl_match_database(int fd, const char *database) {
        struct stat model, file;
        if (stat(database, &model) || fstat(fd, &file) || file.st_nlink != 1) return -1;
        return fchmod(fd, (model.st_mode & 0666) | 0600) | fchown(fd, geteuid() ? (uid_t)-1 : model.st_uid, model.st_gid);
    }
    #else  /* Compiled, never called. */
    typedef struct { int l_type, l_whence, l_start, l_len, l_pid; } tl_flock;
    #define TL(linux_only) 0
    static void *tl_in_use;
    static int tl_faults;
    #define tl_catch_sigbus() ((void)0)
    #define tl_match_database(fd, database) 0
    #endif
    #define tl_open(path) TL(open(path, O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0600))
    #define tl_barrier() ((void)TL(__atomic_signal_fence(__ATOMIC_SEQ_CST)))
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

    void *in_use "tl_in_use"  # Set before each use of a mapping, all of which hold the GIL.
    int faults "tl_faults"

    void barrier "tl_barrier"()
    void catch_sigbus "tl_catch_sigbus"()
    int match_database "tl_match_database"(int fd, const char *database)
    int open_file "tl_open"(const char *path)
    void close_file "tl_close"(int fd)
    int64_t file_size "tl_size"(int fd)
    int allocate "tl_allocate"(int fd, size_t size)
    void *map_file "tl_map"(int fd, size_t size)
    void unmap "tl_unmap"(void *address, size_t size)
    int fcntl "tl_lock"(int fd, int command, Lock *lock)
    void read_clock "tl_clock"(timespec *time)
    int64_t next_ticket "tl_increment"(int64_t *word)
    void increment "tl_increment"(uint32_t *word)
    void futex "tl_futex"(uint32_t *word, int op, uint32_t value, timespec *until, uint32_t bits)


cdef enum:  # The kernel's numbers, so that a build needs no kernel headers.
    FUTEX_WAIT_BITSET = 9
    FUTEX_WAKE_BITSET = 10

cdef enum:  # microseconds
    # A handoff costs a wake-up and the next writer's page cache. So a writer that comes back within
    # REACQUIRE_WINDOW of each release may go ahead of the queue, until its turn has lasted QUANTUM.
    REACQUIRE_WINDOW = 250
    QUANTUM = 2000
    # A waiter that leaves the lock free for this long is taken to be stopped, and is skipped.
    STALL_LIMIT = 10000
    # The longest sleep. No wake-up comes when a holder dies, or when another thread catches a signal.
    MAX_SLEEP = 20000

cdef int64_t TICKET_MASK = (<int64_t>1 << 62) - 1  # keeps a damaged counter a valid offset

cdef struct SharedState:
    int64_t last_ticket  # the last ticket given out
    int64_t served  # tickets up to this one have had their turn, or were skipped
    int64_t free_at  # when the first waiter may take the lock
    uint32_t futex_word  # changes whenever a waiter should check the lock again


cdef int64_t clock() noexcept:
    cdef timespec time = timespec(0, 0)
    read_clock(&time)
    return <int64_t>time.tv_sec * 1000000 + time.tv_nsec // 1000


cdef inline uint32_t wake_bit(int64_t ticket) noexcept nogil:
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


cdef class TicketLock:
    cdef bytes database, path
    cdef int fd
    cdef int faults_seen
    cdef SharedState *shared  # NULL while closed
    cdef bint usable, held
    cdef bint reacquiring  # the last acquire came right after a release
    cdef bint waiter_woken  # the first waiter has been woken during this turn
    cdef int64_t turn_ends, released_at

    def __init__(self, bytes database not None, bint enabled):
        self.database, self.path = database, database + b"-lock"
        self.usable = SUPPORTED and enabled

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
        if self.reacquiring and now < self.turn_ends and self.try_lock():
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
        set_lock(self.fd, F_UNLCK, 0)
        if not (returning and self.waiter_woken):
            self.waiter_woken = self.wake_first()

    def abandon(self):
        """Closes the file without unlocking it, as a forked child must. A later `acquire` reopens it."""
        self.unmap_and_close()

    cdef bint was_emptied(self, int64_t now) noexcept:
        # After a pause the size is checked too, because a SIGBUS handler that was installed later would get the fault.
        return self.faults_seen != faults or (now - self.released_at > MAX_SLEEP and file_size(self.fd) == 0)

    cdef inline void use_mapping(self) noexcept:
        global in_use
        in_use = self.shared
        barrier()

    cdef void unmap_and_close(self) noexcept:
        global in_use
        if self.shared:
            in_use = NULL
            unmap(self.shared, sizeof(SharedState))
            close_file(self.fd)
        self.shared = NULL
        self.held = False
        self.turn_ends = 0

    cdef int raise_errno(self, int error) except -1:
        raise OSError(error, os.strerror(error), os.fsdecode(self.path))

    cdef int open(self) except -1:
        # The GIL is kept throughout, so that no fork copies a descriptor that `abandon` cannot find.
        cdef SharedState *shared = self.map_shared_state()
        # Locks get a descriptor of their own: a mapping would keep them alive in a forked child.
        self.fd = open_file(self.path)
        cdef int error = errno
        if self.fd < 0:
            unmap(shared, sizeof(SharedState))
            self.raise_errno(error)
        catch_sigbus()
        self.shared, self.faults_seen = shared, faults
        if set_lock(self.fd, F_UNLCK, 0) == EINVAL:  # a kernel without OFD locks
            self.usable = False
            self.unmap_and_close()
        return 0

    cdef SharedState *map_shared_state(self) except NULL:
        cdef int error
        cdef void *address
        cdef int fd = open_file(self.path)
        if fd < 0:
            self.raise_errno(errno)
        try:
            size = file_size(fd)
            if size != 0 and size != sizeof(SharedState):
                raise OSError(EEXIST, "Another program's file is in the way", os.fsdecode(self.path))
            if size == 0:
                match_database(fd, self.database)
            # With its block allocated, a store to the mapping cannot fault on a full disk.
            error = allocate(fd, sizeof(SharedState)) if size == 0 else 0
            if error:
                self.raise_errno(error)
            address = map_file(fd, sizeof(SharedState))
            if address == <void *>-1:
                self.raise_errno(errno)
            return <SharedState *>address
        finally:
            close_file(fd)

    cdef int try_lock(self) except -1:
        cdef int error = set_lock(self.fd, F_WRLCK, 0)
        if error and error != EAGAIN and error != EACCES:
            self.raise_errno(error)
        self.held = not error
        return self.held

    cdef int64_t first_waiter(self, int64_t before) noexcept:
        return first_locked(self.fd, (self.shared.served & TICKET_MASK) + 1, before)

    cdef bint wake_first(self) noexcept:
        increment(&self.shared.futex_word)
        cdef int64_t first = self.first_waiter((self.shared.last_ticket & TICKET_MASK) + 1)
        if first >= 0:
            futex(&self.shared.futex_word, FUTEX_WAKE_BITSET, 0x7FFFFFFF, NULL, wake_bit(first))
        return first >= 0

    cdef int wait(self, int64_t deadline) except -1:
        cdef SharedState *shared = self.shared
        cdef int64_t ticket = (next_ticket(&shared.last_ticket) & TICKET_MASK) + 1
        cdef int64_t now, until
        cdef uint32_t futex_word
        cdef timespec time
        # If this fails, the waiter only goes unseen by the others.
        set_lock(self.fd, F_WRLCK, ticket)
        try:
            while True:
                futex_word = shared.futex_word
                until = self.try_turn(ticket)
                if self.held:
                    return True
                now = clock()
                if now >= deadline:
                    return False
                until = min(until, deadline)
                time.tv_sec, time.tv_nsec = until // 1000000, until % 1000000 * 1000
                with nogil:
                    futex(&shared.futex_word, FUTEX_WAIT_BITSET, futex_word, &time, wake_bit(ticket))
                PyErr_CheckSignals()
                if self.shared != shared:  # closed meanwhile, as by a signal handler
                    return False
                self.use_mapping()
        finally:
            if self.shared == shared:
                set_lock(self.fd, F_UNLCK, ticket)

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
            if first_locked(self.fd, 0, 1) == 0:
                return now + MAX_SLEEP
            shared.served = first
            shared.free_at = now
            if self.first_waiter(ticket) >= 0:
                self.wake_first()
