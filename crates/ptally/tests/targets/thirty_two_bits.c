// A 32-bit x86 program that needs no 32-bit C library: it fills 3 MiB, says so, and waits.
enum { SYS_WRITE = 4, SYS_PAUSE = 29 };

static volatile char filled[3 << 20];

static void system_call(int number, int first, const void *second, int third) {
    __asm__ volatile("int $0x80" : "+a"(number) : "b"(first), "c"(second), "d"(third) : "memory");
}

void _start(void) {
    for (unsigned at = 0; at < sizeof filled; at += 4096) filled[at] = 1;
    system_call(SYS_WRITE, 1, "ready\n", 6);
    for (;;) system_call(SYS_PAUSE, 0, 0, 0);
}
