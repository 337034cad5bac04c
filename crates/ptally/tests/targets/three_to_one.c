/* For Linux and macOS. `hold` touches 24 of 64 MiB, prints their address and waits for the end of its
 * input. `spin` uses CPU time in two functions, 3 to 1. `exec` runs `spin` as a new program. */
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

static volatile unsigned long sink;

static inline __attribute__((always_inline)) void spin_for(long milliseconds) {
    clock_t end = clock() + milliseconds * (CLOCKS_PER_SEC / 1000);
    while (clock() < end)
        for (int step = 0; step < 200000; step++) sink++;
}

__attribute__((noinline)) void three_parts(void) { spin_for(1500); }
__attribute__((noinline)) void one_part(void) { spin_for(500); }

static int hold(void) {
    const size_t size = 64 << 20, guard = 1 << 20;
    char *all = mmap(NULL, size + 2 * guard, PROT_NONE, MAP_PRIVATE | MAP_ANON, -1, 0);
    if (all == MAP_FAILED || mprotect(all + guard, size, PROT_READ | PROT_WRITE)) return 1;
    memset(all + guard, 1, 24 << 20);
    printf("%lu\n", (unsigned long)(all + guard));
    fflush(stdout);
    return getchar() != EOF;
}

int main(int argc, char **argv) {
    if (argc != 2) return 2;
    if (!strcmp(argv[1], "hold")) return hold();
    if (!strcmp(argv[1], "exec")) return execl(argv[0], argv[0], "spin", (char *)NULL);
    three_parts();
    one_part();
    return 0;
}
