/* many_stacks DEPTH: keeps a block of 100 bytes at each of 17,000 stacks that are over DEPTH frames
 * deep, 1 MB at one of 400 frames, and 2 MB in the function LONG_NAME. Then it reads its input. */
#include <stdlib.h>
#include <unistd.h>

static void *volatile kept;

static void small(void) { kept = malloc(100); }
static void large(void) { kept = malloc(1000000); }
static void LONG_NAME(void) { kept = malloc(2000000); }

static void choose(int path, int bits);
static void left(int path, int bits) { choose(path, bits); }
static void right(int path, int bits) { choose(path, bits); }

static void choose(int path, int bits) {
    if (bits == 0)
        small();
    else if (path >> (bits - 1) & 1)
        left(path, bits - 1);
    else
        right(path, bits - 1);
}

static void spread(void) {
    for (int path = 0; path < 17000; path++)
        choose(path, 15);
}

static void descend(int depth, void (*then)(void)) {
    if (depth == 0)
        then();
    else
        descend(depth - 1, then);
}

int main(int count, char **words) {
    char byte;
    descend(400, large);
    LONG_NAME();
    descend(atoi(words[count - 1]), spread);
    return read(0, &byte, 1) < 0;
}
