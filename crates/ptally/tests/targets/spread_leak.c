/* For three seconds, one line leaks 8 MiB a second, in small blocks and by 16,384 paths. The clock
 * sets the amounts, so a busy machine does not. With `cache`, they go into a cache that is full
 * after a second, and drops blocks at random. */
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#define APART __attribute__((noipa))
#define BLOCK 1024
#define LEAKS_PER_SECOND 8192
#define SECONDS 3

static void *volatile slots[SECONDS * LEAKS_PER_SECOND];
static long slot;
static volatile long sink;

static void descend(int levels, unsigned turns);

APART static void left(int levels, unsigned turns) {
    descend(levels, turns);
    sink++;
}

APART static void right(int levels, unsigned turns) {
    descend(levels, turns);
    sink--;
}

APART static void descend(int levels, unsigned turns) {
    if (levels == 0)
        slots[slot] = memset(malloc(BLOCK), 1, BLOCK);
    else
        (turns & 1 ? left : right)(levels - 1, turns >> 1);
    sink++;
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

int main(int argc, char **argv) {
    const int is_cache = argc > 1 && strcmp(argv[1], "cache") == 0;
    double start = now();
    for (int leaked = 0; leaked < SECONDS * LEAKS_PER_SECOND; leaked++) {
        while (now() - start < (double)leaked / LEAKS_PER_SECOND)
            usleep(2000);
        slot = is_cache && leaked >= LEAKS_PER_SECOND ? random() % LEAKS_PER_SECOND : leaked;
        free(slots[slot]);
        descend(14, random());
    }
    return 0;
}
