/* Preloaded, this makes the write number FAIL_AT to files in the folder `out` fail, as on a full
   disk. So do all later ones, unless FAIL_ONCE is set. It then makes the folder `failed`. */
#define _GNU_SOURCE
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

static int fails(int descriptor) {
    static long writes;
    char link[32], path[4096] = "";
    snprintf(link, sizeof link, "/proc/self/fd/%d", descriptor);
    if (readlink(link, path, sizeof path - 1) < 0 || !strstr(path, "/out/"))
        return 0;
    long past = __atomic_fetch_add(&writes, 1, __ATOMIC_RELAXED) - atol(getenv("FAIL_AT"));
    if (past < 0 || (past > 0 && getenv("FAIL_ONCE")))
        return 0;
    mkdir("failed", 0700);
    errno = ENOSPC;
    return 1;
}

ssize_t write(int descriptor, const void *bytes, size_t count) {
    return fails(descriptor) ? -1 : syscall(SYS_write, descriptor, bytes, count);
}

ssize_t pwrite64(int descriptor, const void *bytes, size_t count, off64_t offset) {
    return fails(descriptor) ? -1 : syscall(SYS_pwrite64, descriptor, bytes, count, offset);
}

int ftruncate64(int descriptor, off64_t length) {
    return fails(descriptor) ? -1 : syscall(SYS_ftruncate, descriptor, length);
}
