// Makes COUNT one-page mappings, every other one resident, then prints a line and waits.
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <unistd.h>

int main(int argc, char **argv) {
    if (argc < 2) return 2;
    prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY);
    size_t count = strtoul(argv[1], NULL, 10), page = getpagesize();
    // Terabytes of reserved space follow, with one resident page at the far end.
    size_t size = (size_t)4 << 40;
    char *start = mmap(NULL, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (start == MAP_FAILED) return 1;
    for (size_t i = 0; i <= count; i += 2) {
        size_t length = i + 2 > count ? size - i * page : page;
        if (mprotect(start + i * page, length, PROT_READ | PROT_WRITE) != 0) return 1;
        start[i * page + length - 1] = 1;
    }
    puts("ready");
    fflush(stdout);
    for (;;) pause();
}
