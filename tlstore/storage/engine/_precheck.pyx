# cython: binding=False
"""The one test that every commit makes, native because a Python `os.stat` alone would cost 2% of a commit."""

from libc.stdint cimport int64_t


cdef extern from *:
    """
    #ifdef _WIN32  /* A file that is open cannot be deleted or renamed. */
    #define tl_open_folder(path) (-1)
    #define tl_close(fd) ((void)0)
    #define tl_changed_at(fd) 1
    #else
    #include <fcntl.h>
    #include <sys/stat.h>
    #include <unistd.h>
    #ifdef __APPLE__
    #define st_ctim st_ctimespec
    #endif
    #define tl_open_folder(path) open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC)
    #define tl_close(fd) ((void)close(fd))
    static long long tl_changed_at(int fd) {
        struct stat folder;
        return fstat(fd, &folder) ? 0 : folder.st_ctim.tv_sec * 1000000000LL + folder.st_ctim.tv_nsec;
    }
    #endif
    """
    int open_folder "tl_open_folder"(const char *path)
    void close_folder "tl_close"(int fd)
    int64_t changed_at "tl_changed_at"(int fd)


cdef class Precheck:
    """Tells a plain commit from one that needs checks. Deleting, renaming or replacing a file changes its folder."""

    cdef int fd
    cdef public int plain_commits  # how many may pass before the next that is checked
    cdef public int64_t checked_at  # the folder's time stamp when the files were last seen in place, or -1

    def __cinit__(self):
        self.fd = self.checked_at = -1

    def __init__(self, bytes folder not None):
        self.fd = open_folder(folder)

    def __dealloc__(self):
        if self.fd >= 0:
            close_folder(self.fd)

    def folder_stamp(self):
        """When the folder last changed, in nanoseconds, or 0 if that cannot be read."""
        return changed_at(self.fd)

    def passes(self):
        if self.plain_commits <= 0 or changed_at(self.fd) != self.checked_at:
            return False
        self.plain_commits -= 1
        return True

    def close(self):
        if self.fd >= 0:
            close_folder(self.fd)
        self.fd = -1
