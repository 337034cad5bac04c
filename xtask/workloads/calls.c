/* Makes cheap system calls from about 15 frames deep, on 64 call paths. usage: calls COUNT */
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

static long right(unsigned path, int depth);

static long left(unsigned path, int depth);

static inline __attribute__((always_inline)) long go_on(unsigned path, int depth) {
    if (depth == 0)
        return syscall(SYS_getppid);
    return (path & 1 ? left : right)(path >> 1, depth - 1);
}

__attribute__((noinline)) static long left(unsigned path, int depth) {
    volatile long frame[4] = {depth};
    return go_on(path, depth) + frame[0];
}

__attribute__((noinline)) static long right(unsigned path, int depth) {
    volatile long frame[24] = {depth};
    return go_on(path, depth) - frame[0];
}

int main(int argc, char **argv) {
    for (long count = argc > 1 ? atol(argv[1]) : 0; count > 0; count--)
        left((unsigned)count * 2654435761u >> 26, 9);
}
