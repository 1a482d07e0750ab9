# What the writer queue needs from the system: byte locks, a shared mapping, a clock and, on Linux, a futex.
# Functions that can fail return an errno, or set it.

include "_byte_locks.pxi"

cdef extern from * nogil:
    """
    #include <errno.h>
    #include <stdint.h>

    static void *volatile tl_in_use;
    static volatile int tl_faults;

    #ifdef _WIN32
    #define WIN32_LEAN_AND_MEAN
    #include <windows.h>
    #ifdef _MSC_VER
    #pragma comment(lib, "advapi32")
    #endif
    typedef HANDLE tl_file;
    #define tl_no_file INVALID_HANDLE_VALUE
    #define tl_close(file) ((void)CloseHandle(file))
    #define tl_unmap(address, size) ((void)UnmapViewOfFile(address))
    #define tl_next_ticket(word) (InterlockedIncrement64((volatile LONG64 *)(word)) - 1)
    #define tl_increment(word) ((void)InterlockedIncrement((volatile LONG *)(word)))
    #define tl_barrier() ((void)0)
    #define tl_catch_sigbus() ((void)0)  /* A file that is mapped cannot be emptied. */

    static int tl_error(void) {
        switch (GetLastError()) {
        case ERROR_LOCK_VIOLATION: return errno = EAGAIN;
        case ERROR_FILE_NOT_FOUND: case ERROR_PATH_NOT_FOUND: return errno = ENOENT;
        case ERROR_ACCESS_DENIED: case ERROR_SHARING_VIOLATION: case ERROR_WRITE_PROTECT: return errno = EACCES;
        case ERROR_DISK_FULL: return errno = ENOSPC;
        case ERROR_NOT_SUPPORTED: case ERROR_INVALID_FUNCTION: return errno = EINVAL;
        default: return errno = EIO;
        }
    }
    static const wchar_t *tl_wide(const char *path, wchar_t *buffer) {
        return MultiByteToWideChar(CP_UTF8, 0, path, -1, buffer, 4096) ? buffer : L"";
    }
    static tl_file tl_open(const char *path) {
        wchar_t name[4096];
        DWORD sharing = FILE_SHARE_READ | FILE_SHARE_WRITE | FILE_SHARE_DELETE;
        HANDLE file = CreateFileW(tl_wide(path, name), GENERIC_READ | GENERIC_WRITE, sharing, NULL, OPEN_ALWAYS,
                                  FILE_FLAG_OPEN_REPARSE_POINT, NULL);
        if (file == tl_no_file) tl_error();
        return file;
    }
    static int64_t tl_size(tl_file file) {
        LARGE_INTEGER size;
        return GetFileSizeEx(file, &size) ? size.QuadPart : -1;
    }
    static int tl_match_database(tl_file file, const char *path, const char *database) {
        wchar_t name[4096];
        DWORD access[1024], size;
        return !GetFileSecurityW(tl_wide(database, name), DACL_SECURITY_INFORMATION, access, sizeof access, &size) ||
               !SetFileSecurityW(tl_wide(path, name), DACL_SECURITY_INFORMATION, access);
    }
    #define tl_allocate(file, size) 0  /* Mapping the file extends it. */
    static void *tl_map(tl_file file, size_t size) {
        HANDLE mapping = CreateFileMappingW(file, NULL, PAGE_READWRITE, 0, (DWORD)size, NULL);
        void *address = mapping ? MapViewOfFile(mapping, FILE_MAP_WRITE, 0, 0, size) : NULL;
        int error = address ? 0 : tl_error();
        if (mapping) CloseHandle(mapping);
        errno = error;
        return address;
    }
    static int64_t tl_clock(void) {
        LARGE_INTEGER now, rate;
        QueryPerformanceCounter(&now);
        QueryPerformanceFrequency(&rate);
        return now.QuadPart / rate.QuadPart * 1000000 + now.QuadPart % rate.QuadPart * 1000000 / rate.QuadPart;
    }

    /* Locked bytes cannot be read, so the locks lie far past the end, out of the way of a program that copies it. */
    static int tl_change_lock(tl_file file, int locking, DWORD flags, int64_t start, int64_t size) {
        OVERLAPPED at = {0};
        DWORD low = (DWORD)size, high = (DWORD)(size >> 32);
        at.Offset = (DWORD)start;
        at.OffsetHigh = (DWORD)(start >> 32) + 1;
        flags |= LOCKFILE_FAIL_IMMEDIATELY;
        if (locking ? LockFileEx(file, flags, 0, low, high, &at) : UnlockFileEx(file, 0, low, high, &at)) return 0;
        return tl_error();
    }
    #define tl_lock(file, byte) tl_change_lock(file, 1, LOCKFILE_EXCLUSIVE_LOCK, byte, 1)
    #define tl_unlock(file, byte) tl_change_lock(file, 0, 0, byte, 1)
    /* Windows cannot be asked who has a lock. It is found by taking shared locks on ever smaller ranges. */
    static int tl_any_locked(tl_file file, int64_t start, int64_t stop) {
        int error = tl_change_lock(file, 1, 0, start, stop - start);
        if (!error) tl_change_lock(file, 0, 0, start, stop - start);
        return error == EAGAIN;
    }
    static int64_t tl_first_locked(tl_file file, int64_t start, int64_t stop) {
        if (start >= stop || !tl_any_locked(file, start, stop)) return -1;
        while (stop - start > 1) {
            int64_t middle = start + (stop - start) / 2;
            if (tl_any_locked(file, start, middle)) stop = middle; else start = middle;
        }
        return start;
    }

    #else
    #include <signal.h>
    #include <sys/mman.h>
    #include <sys/stat.h>
    #include <time.h>
    #include <unistd.h>
    typedef int tl_file;
    #define tl_no_file (-1)
    #define tl_open(path) open(path, O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0600)
    #define tl_close(fd) ((void)close(fd))
    #define tl_size(fd) lseek(fd, 0, SEEK_END)
    #define tl_unmap(address, size) ((void)munmap(address, size))
    #define tl_next_ticket(word) __atomic_fetch_add(word, 1, __ATOMIC_SEQ_CST)
    #define tl_increment(word) ((void)__atomic_fetch_add(word, 1, __ATOMIC_SEQ_CST))
    #define tl_barrier() __atomic_signal_fence(__ATOMIC_SEQ_CST)

    /* A mapping faults once its file has been emptied. The page that is in use is then replaced by a private one. */
    static struct sigaction tl_previous;
    static void tl_on_sigbus(int number, siginfo_t *info, void *context) {
        char *page = tl_in_use, *address = info->si_addr;
        if (page && info->si_code > 0 && address >= page && address < page + 4096 &&
            mmap(page, 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON | MAP_FIXED, -1, 0) != MAP_FAILED) {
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
    static int tl_match_database(int fd, const char *path, const char *database) {
        struct stat model, file;
        if (stat(database, &model) || fstat(fd, &file) || file.st_nlink != 1) return -1;
        return fchmod(fd, (model.st_mode & 0666) | 0600) | fchown(fd, geteuid() ? (uid_t)-1 : model.st_uid, model.st_gid);
    }
    static void *tl_map(int fd, size_t size) {
        void *address = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
        return address == MAP_FAILED ? NULL : address;
    }
    static int64_t tl_clock(void) {
        struct timespec now = {0, 0};
        clock_gettime(CLOCK_MONOTONIC, &now);
        return (int64_t)now.tv_sec * 1000000 + now.tv_nsec / 1000;
    }

    static int tl_change_lock(int fd, short kind, int64_t byte) {
        struct flock lock = {.l_type = kind, .l_whence = SEEK_SET, .l_start = byte, .l_len = 1};
        return fcntl(fd, F_OFD_SETLK, &lock) < 0 ? errno : 0;
    }
    #define tl_lock(fd, byte) tl_change_lock(fd, F_WRLCK, byte)
    #define tl_unlock(fd, byte) tl_change_lock(fd, F_UNLCK, byte)
    static int64_t tl_first_locked(int fd, int64_t start, int64_t stop) {
        int64_t first = -1;
        while (start < stop) {
            struct flock lock = {.l_type = F_WRLCK, .l_whence = SEEK_SET, .l_start = start, .l_len = stop - start};
            if (fcntl(fd, F_OFD_GETLK, &lock) < 0 || lock.l_type == F_UNLCK) break;
            first = stop = lock.l_start > start ? lock.l_start : start;
        }
        return first;
    }
    #ifdef __linux__
    #define tl_allocate(fd, size) posix_fallocate(fd, 0, size)
    #else
    #define tl_allocate(fd, size) (ftruncate(fd, size) ? errno : 0)
    #endif
    #endif

    #ifdef __linux__
    #include <sys/syscall.h>
    #define tl_has_futex 1
    /* 9 and 10 are FUTEX_WAIT_BITSET and FUTEX_WAKE_BITSET, so that a build needs no kernel headers. */
    #define tl_futex_wake(word, bits) ((void)syscall(SYS_futex, word, 10, 0x7FFFFFFF, NULL, NULL, bits))
    static void tl_futex_wait(uint32_t *word, uint32_t value, int64_t until, uint32_t bits) {
        struct timespec time = {until / 1000000, until % 1000000 * 1000};
        syscall(SYS_futex, word, 9, value, &time, NULL, bits);
    }
    #else
    #define tl_has_futex 0
    #define tl_futex_wake(word, bits) ((void)0)
    #define tl_futex_wait(word, value, until, bits) ((void)0)
    #endif
    """
    ctypedef int File "tl_file"
    const File NO_FILE "tl_no_file"
    const bint HAS_FUTEX "tl_has_futex"

    void *in_use "tl_in_use"  # Set before each use of a mapping, all of which hold the GIL.
    int faults "tl_faults"

    void barrier "tl_barrier"()
    void catch_sigbus "tl_catch_sigbus"()
    File open_file "tl_open"(const char *path)
    void close_file "tl_close"(File file)
    int match_database "tl_match_database"(File file, const char *path, const char *database)
    int64_t file_size "tl_size"(File file)
    int allocate "tl_allocate"(File file, size_t size)
    void *map_file "tl_map"(File file, size_t size)
    void unmap "tl_unmap"(void *address, size_t size)
    int lock_byte "tl_lock"(File file, int64_t byte)
    int unlock_byte "tl_unlock"(File file, int64_t byte)
    # The first byte from `start` and before `stop` that somebody else has locked, or -1.
    int64_t first_locked "tl_first_locked"(File file, int64_t start, int64_t stop)
    int64_t clock "tl_clock"()  # microseconds, the same in every process
    int64_t next_ticket "tl_next_ticket"(int64_t *word)
    void increment "tl_increment"(uint32_t *word)
    void futex_wake "tl_futex_wake"(uint32_t *word, uint32_t bits)
    void futex_wait "tl_futex_wait"(uint32_t *word, uint32_t value, int64_t until, uint32_t bits)
