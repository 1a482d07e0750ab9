"""Replacements for SQLite's open, close and fcntl that move its locks to private descriptors.

SQLite expects all its descriptors of one file to share their locks, as POSIX locks do. So each
guarded inode has one `Owner`, whose descriptor takes every lock as an open file description (OFD)
lock, which closing some other descriptor cannot drop. SQLite calls in from any thread, without the GIL.
"""

from libc.errno cimport EINTR, EINVAL, ENOMEM, errno
from libc.stdint cimport uintptr_t
from libc.stdlib cimport free, malloc, realloc
from libc.string cimport memcpy, memset, strcmp, strlen, strncmp

include "_byte_locks.pxi"

cdef extern from * nogil:
    """
    #include <stdarg.h>
    #include <sys/stat.h>
    #ifndef _WIN32
    #include <pthread.h>
    #include <unistd.h>
    typedef struct flock tl_flock;
    static pthread_mutex_t tl_mutex = PTHREAD_MUTEX_INITIALIZER;
    #define tl_lock_mutex() pthread_mutex_lock(&tl_mutex)
    #define tl_unlock_mutex() pthread_mutex_unlock(&tl_mutex)
    #define TL(unix_only) (unix_only)
    #else  /* Compiled, never called. */
    typedef struct { int l_type, l_whence, l_start, l_len, l_pid; } tl_flock;
    #define tl_lock_mutex() ((void)0)
    #define tl_unlock_mutex() ((void)0)
    #define TL(unix_only) 0
    #endif
    #define tl_atfork(before, parent, child) TL(pthread_atfork(before, parent, child))
    #define tl_open(path, flags) TL(open(path, (flags) | O_CLOEXEC))
    #define tl_close(fd) ((void)TL(close(fd)))
    #define tl_lock(fd, command, lock) TL(fcntl(fd, command, lock))

    static int (*tl_fcntl_target)(int, int, void *);
    static int tl_fcntl_variadic(int fd, int command, ...) {
        va_list rest;
        void *argument;
        va_start(rest, command);
        argument = va_arg(rest, void *);
        va_end(rest);
        return tl_fcntl_target(fd, command, argument);
    }
    """
    ctypedef struct Lock "tl_flock":
        int l_type, l_whence, l_pid
        long long l_start, l_len

    struct Stat "stat":
        unsigned long long st_dev, st_ino

    const int O_RDONLY, O_RDWR, SEEK_SET
    const int F_RDLCK "TL(F_RDLCK)", F_WRLCK "TL(F_WRLCK)", F_UNLCK "TL(F_UNLCK)"
    const int F_GETLK "TL(F_GETLK)", F_SETLK "TL(F_SETLK)", F_SETLKW "TL(F_SETLKW)"
    const int F_OFD_GETLK "TL(F_OFD_GETLK)", F_OFD_SETLK "TL(F_OFD_SETLK)", F_OFD_SETLKW "TL(F_OFD_SETLKW)"

    int fstat(int fd, Stat *status)
    void lock_mutex "tl_lock_mutex"()
    void unlock_mutex "tl_unlock_mutex"()
    int atfork "tl_atfork"(void (*)() noexcept nogil, void (*)() noexcept nogil, void (*)() noexcept nogil)
    int open_private "tl_open"(const char *path, int flags)
    void close_private "tl_close"(int fd)
    int lock_private "tl_lock"(int fd, int command, Lock *lock)
    int (*fcntl_target "tl_fcntl_target")(int, int, void *) noexcept nogil
    int fcntl_variadic "tl_fcntl_variadic"(int fd, int command, ...)


ctypedef int (*Open)(const char *, int, int) noexcept nogil
ctypedef int (*Close)(int) noexcept nogil
ctypedef int (*Fcntl)(int, int, ...) noexcept nogil

cdef enum:
    # The bytes of a database that its readers lock, fixed by SQLite's file format.
    SHARED_FIRST = 0x40000002
    SHARED_SIZE = 510

cdef struct Owner:
    unsigned long long device, inode
    int fd  # -1 in a forked child, where every lock call then fails
    int replaced_fd  # a read-only descriptor that `fd` replaced, or -1
    int users
    bint writable
    bint holds_shared  # has the readers' bytes locked

cdef struct Path:
    Path *next
    char *text

cdef Open real_open = NULL
cdef Close real_close = NULL
cdef Fcntl real_fcntl = NULL

# The mutex covers these and every Owner.
cdef Path *paths = NULL  # one node for each registration
cdef Owner **owners = NULL  # indexed by SQLite's descriptor
cdef int capacity = 0


cdef bint is_registered(const char *path) noexcept nogil:
    cdef Path *node = paths
    cdef size_t size
    while node:
        size = strlen(node.text)
        if strncmp(path, node.text, size) == 0 and (path[size] == 0 or strcmp(path + size, "-shm") == 0):
            return True
        node = node.next
    return False


cdef inline Owner *owner_of(int fd) noexcept nogil:
    return owners[fd] if 0 <= fd < capacity else NULL


cdef Owner *find_owner(Stat *file) noexcept nogil:
    cdef int fd
    cdef Owner *owner
    for fd in range(capacity):
        owner = owners[fd]
        if owner and owner.fd >= 0 and owner.inode == file.st_ino and owner.device == file.st_dev:
            return owner
    return NULL


cdef int grow_owners(int fd) noexcept nogil:
    global owners, capacity
    cdef int size = 2 * fd + 1
    if fd < capacity:
        return 0
    cdef Owner **grown = <Owner **>realloc(owners, size * sizeof(Owner *))
    if not grown:
        return ENOMEM
    memset(grown + capacity, 0, (size - capacity) * sizeof(Owner *))
    owners = grown
    capacity = size
    return 0


cdef int lock_range(int fd, int command, int kind, long long start, long long size) noexcept nogil:
    cdef Lock lock
    memset(&lock, 0, sizeof(lock))
    lock.l_type, lock.l_whence, lock.l_start, lock.l_len = kind, SEEK_SET, start, size
    return errno if lock_private(fd, command, &lock) < 0 else 0


cdef int reopen(Owner *owner, const char *path, bint writable) noexcept nogil:
    """Gives the owner a descriptor, or a writable one in place of its read-only one. Returns an errno.

    A dup would not do: SQLite's mapping of the file would keep the locks alive in a forked child.
    """
    cdef Stat file
    cdef int error = 0
    cdef int fd = open_private(path, O_RDWR if writable else O_RDONLY)
    if fd < 0:
        return errno
    if fstat(fd, &file) < 0:
        error = errno
    elif file.st_ino != owner.inode or file.st_dev != owner.device:
        error = EINTR  # The file has just been replaced. This makes SQLite open it again.
    elif owner.holds_shared:
        error = lock_range(fd, F_OFD_SETLK, F_RDLCK, SHARED_FIRST, SHARED_SIZE)
    if error:
        close_private(fd)
        return error
    if owner.fd >= 0:
        # Not closed yet, since that would drop the POSIX locks of any unguarded connection.
        lock_range(owner.fd, F_OFD_SETLK, F_UNLCK, 0, 0)
    owner.replaced_fd = owner.fd
    owner.fd = fd
    owner.writable = writable
    return 0


cdef int attach(int fd, const char *path, bint writable) noexcept nogil:
    """Ties a new descriptor to its file's owner, if it should have one. Returns an errno."""
    cdef Stat file
    cdef int error
    if fstat(fd, &file) < 0:
        return errno
    cdef Owner *owner = find_owner(&file)
    if not owner:
        if not is_registered(path) or lock_range(fd, F_OFD_GETLK, F_RDLCK, 0, 1) == EINVAL:
            return 0  # Somebody else's file, or a kernel without OFD locks.
    error = grow_owners(fd)
    if error:
        return error
    if not owner:
        owner = <Owner *>malloc(sizeof(Owner))
        if not owner:
            return ENOMEM
        owner[0] = Owner(file.st_dev, file.st_ino, -1, -1, 0, False, False)
    owner.users += 1
    owners[fd] = owner
    if owner.fd < 0 or (writable and not owner.writable):
        return reopen(owner, path, writable)
    return 0


cdef void close_descriptors(Owner *owner) noexcept nogil:
    if owner.fd >= 0:
        close_private(owner.fd)
    if owner.replaced_fd >= 0:
        close_private(owner.replaced_fd)
    owner.fd = owner.replaced_fd = -1


cdef void detach(int fd) noexcept nogil:
    cdef Owner *owner = owner_of(fd)
    if not owner:
        return
    owners[fd] = NULL
    owner.users -= 1
    if owner.users == 0:
        if owner.fd >= 0:
            # A subprocess that has yet to exec shares the descriptor, so closing is not enough.
            lock_range(owner.fd, F_OFD_SETLK, F_UNLCK, 0, 0)
        close_descriptors(owner)
        free(owner)


cdef int guarded_open(const char *path, int flags, int mode) noexcept nogil:
    global errno
    cdef int error = 0
    cdef int fd = real_open(path, flags, mode)
    if fd < 0:
        return fd
    lock_mutex()
    detach(fd)  # The number may have been closed behind SQLite's back, as a daemon does.
    error = attach(fd, path, flags & O_RDWR)
    unlock_mutex()
    if error:
        guarded_close(fd)
        errno = error
        return -1
    return fd


cdef int guarded_close(int fd) noexcept nogil:
    lock_mutex()
    detach(fd)
    unlock_mutex()
    return real_close(fd)


cdef int guarded_fcntl(int fd, int command, void *argument) noexcept nogil:
    global errno
    cdef Lock *lock = <Lock *>argument
    cdef int result, error
    if command != F_SETLK and command != F_GETLK and command != F_SETLKW:
        return real_fcntl(fd, command, argument)
    lock_mutex()
    cdef Owner *owner = owner_of(fd)
    if not owner:
        unlock_mutex()
        return real_fcntl(fd, command, argument)
    lock.l_pid = 0  # OFD calls require it, and SQLite leaves it unset.
    fd = owner.fd
    if command == F_SETLKW:
        unlock_mutex()
        return real_fcntl(fd, F_OFD_SETLKW, lock)
    result = real_fcntl(fd, F_OFD_SETLK if command == F_SETLK else F_OFD_GETLK, lock)
    error = errno
    if result == 0 and command == F_SETLK and (lock.l_start == SHARED_FIRST or lock.l_len == 0):
        owner.holds_shared = lock.l_type != F_UNLCK
    unlock_mutex()
    errno = error
    return result


cdef void before_fork() noexcept nogil:
    lock_mutex()


cdef void in_parent() noexcept nogil:
    unlock_mutex()


cdef void in_child() noexcept nogil:
    # A child that kept these would keep its parent's locks after the parent had died.
    cdef int fd
    for fd in range(capacity):
        if owners[fd]:
            close_descriptors(owners[fd])
    unlock_mutex()


def wrap(str name, uintptr_t original):
    """The address of the replacement for a system call, which goes on to `original`. Repeatable."""
    global real_open, real_close, real_fcntl, fcntl_target
    if name == "open":
        if not real_open:
            if atfork(before_fork, in_parent, in_child):
                raise MemoryError
            real_open = <Open>original
        return <uintptr_t>guarded_open
    if name == "close":
        if not real_close:
            real_close = <Close>original
        return <uintptr_t>guarded_close
    if name == "fcntl":
        if not real_fcntl:
            fcntl_target = guarded_fcntl
            real_fcntl = <Fcntl>original
        return <uintptr_t>fcntl_variadic
    raise ValueError(f"no replacement for {name}")


def register(bytes path not None):
    """Guards the file at `path`, and its -shm, whenever SQLite opens them."""
    global paths
    cdef const char *text = path
    cdef size_t size = len(path) + 1
    cdef Path *node = <Path *>malloc(sizeof(Path) + size)
    if not node:
        raise MemoryError
    node.text = <char *>(node + 1)
    memcpy(node.text, text, size)
    lock_mutex()
    node.next = paths
    paths = node
    unlock_mutex()


def unregister(bytes path not None):
    """Undoes one `register`, if any is left."""
    cdef const char *text = path
    cdef Path **link = &paths
    cdef Path *node
    lock_mutex()
    while link[0] and strcmp(link[0].text, text) != 0:
        link = &link[0].next
    node = link[0]
    if node:
        link[0] = node.next
    unlock_mutex()
    free(node)
