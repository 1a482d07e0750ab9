/* Preloaded, this puts the processes that share the file SLOW_DISK on one slow disk: each sync takes 3 ms more, and
 * waits for those ahead of it. The file holds the two numbers below. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

enum { SYNC_NS = 3000000, SECOND_NS = 1000000000 };

static struct { _Atomic int64_t syncs, idle_at; } *disk;
static int (*real_fsync)(int), (*real_fdatasync)(int);

__attribute__((constructor)) static void attach(void) {
    int file = open(getenv("SLOW_DISK"), O_RDWR);
    disk = mmap(NULL, sizeof *disk, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (disk == MAP_FAILED) abort();
    close(file);
    real_fsync = dlsym(RTLD_NEXT, "fsync");
    real_fdatasync = dlsym(RTLD_NEXT, "fdatasync");
}

/* Books the disk's next free slot and sleeps to its end. It takes no lock, so a killed process holds nobody up. */
static int after_turn(int result) {
    int error = errno;
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    int64_t now = (int64_t)time.tv_sec * SECOND_NS + time.tv_nsec, idle_at = disk->idle_at, end;
    do end = (idle_at > now ? idle_at : now) + SYNC_NS;
    while (!atomic_compare_exchange_weak(&disk->idle_at, &idle_at, end));
    time = (struct timespec){end / SECOND_NS, end % SECOND_NS};
    while (clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &time, NULL) == EINTR) {}
    disk->syncs++;
    errno = error;
    return result;
}

int fsync(int file) { return after_turn(real_fsync(file)); }
int fdatasync(int file) { return after_turn(real_fdatasync(file)); }
