/* A library whose entry calls NAME, which has a frame of PADDING bytes and calls getppid. */
#include <sys/syscall.h>
#include <unistd.h>

static long NAME(void) {
    volatile char padding[PADDING];
    padding[0] = 1;
    return syscall(SYS_getppid) + padding[0];
}

long entry(void) { return NAME() + 1; }
