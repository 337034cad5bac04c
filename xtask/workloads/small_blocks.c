// Fills a heap with small blocks, prints the seconds that took, and waits.
//
//   small_blocks MIB [freed | shuffled]
//
// With a second argument it then frees three blocks in four, in order or at random.
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <time.h>
#include <unistd.h>

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

static uint64_t next_random(void) {
    static uint64_t state = 1;
    state = state * 6364136223846793005u + 1442695040888963407u;
    return state >> 33;
}

int main(int argc, char **argv) {
    static char output[64];
    if (argc < 2) return 2;
    // A buffer from malloc would make it empty the fastbins.
    setvbuf(stdout, output, _IOFBF, sizeof output);
    prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY);
    size_t left = strtoull(argv[1], NULL, 10) << 20, count = 0;
    void **blocks = argc > 2 ? malloc(left / 32 * sizeof *blocks) : NULL;

    double started = now();
    for (; left >= 64; count++) {
        size_t size = 24 + count % 3 * 16;
        size_t *block = malloc(size);
        *(volatile size_t *)block = count;
        if (blocks) blocks[count] = block;
        left -= size + 8;
    }
    double seconds = now() - started;

    int shuffled = blocks && strcmp(argv[2], "shuffled") == 0;
    for (size_t i = 0; blocks && i < count; i++) {
        size_t other = shuffled ? i + next_random() % (count - i) : i;
        if (i % 4 != 0) free(blocks[other]);
        blocks[other] = blocks[i];
    }
    free(blocks);
    printf("%f\n", seconds);
    fflush(stdout);
    for (;;) pause();
}
