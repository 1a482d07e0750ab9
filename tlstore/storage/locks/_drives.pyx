"""Asks macOS or Windows whether a folder is on a network drive."""

cdef extern from * nogil:
    """
    #if defined(__APPLE__)
    #include <string.h>
    #include <sys/mount.h>
    static int tl_is_remote(const char *folder, char *kind, size_t size) {
        struct statfs mount;
        if (statfs(folder, &mount) || mount.f_flags & MNT_LOCAL) return 0;
        strncpy(kind, mount.f_fstypename, size - 1);
        return 1;
    }
    #elif defined(_WIN32)
    #define WIN32_LEAN_AND_MEAN
    #include <windows.h>
    static int tl_is_remote(const char *folder, char *kind, size_t size) {
        wchar_t name[4096], root[4096];
        return MultiByteToWideChar(CP_UTF8, 0, folder, -1, name, 4096) && GetVolumePathNameW(name, root, 4096) &&
               GetDriveTypeW(root) == DRIVE_REMOTE;
    }
    #else
    static int tl_is_remote(const char *folder, char *kind, size_t size) { return 0; }
    #endif
    """
    bint is_remote "tl_is_remote"(const char *folder, char *kind, size_t size)


def remote_kind(bytes folder not None):
    """The kind of network drive that holds a folder. None if it is local, or the system is neither of the two."""
    cdef const char *name = folder
    cdef char[32] kind = [0] * 32
    cdef bint remote
    with nogil:
        remote = is_remote(name, kind, sizeof(kind))
    return ((<char *>kind).decode("ascii", "replace") or "remote drive") if remote else None
