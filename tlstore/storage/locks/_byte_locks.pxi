# Unix locks on bytes of a file that belong to an open file description (OFD), and not to the process.

cdef extern from * nogil:
    """
    #include <fcntl.h>
    #if !defined(F_OFD_SETLK) && defined(__APPLE__)  /* The kernel has had them since 10.11. Older SDKs hide them. */
    #define F_OFD_SETLK 90
    #define F_OFD_SETLKW 91
    #define F_OFD_GETLK 92
    #elif !defined(F_OFD_SETLK)  /* Every call then fails with EINVAL, as on a Linux kernel without them. */
    #define F_OFD_SETLK -1
    #define F_OFD_SETLKW -1
    #define F_OFD_GETLK -1
    #endif
    """
