/* Two threads each build a heap of about 6 MiB, and free a third of it out of order. The program then
 * prints every live block as JSON, [[address, usable bytes], ...], and waits for its input to end. */
#include <malloc.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { THREADS = 2, BLOCKS = 12000, LARGE = 160 << 10, COPRIME = 7919 };

static char *blocks[THREADS][BLOCKS];
static pthread_barrier_t built;

static void build(char **own) {
    uint32_t random = 1;
    for (size_t i = 0; i < BLOCKS; i++) {
        random = random * 1664525 + 1013904223;
        size_t size = i % 3000 == 1500 ? LARGE : 16 + (random >> 8) % (i % 2 ? 100 : 1600);
        own[i] = memset(malloc(size), 0x5a, size);
    }
    for (size_t i = 0; i < BLOCKS / 3; i++) {
        size_t at = (3 * i * COPRIME + 1) % BLOCKS;
        free(own[at]);
        own[at] = NULL;
    }
    pthread_barrier_wait(&built);
}

static void *build_and_idle(void *own) {
    build(own);
    pause();
    return NULL;
}

int main(void) {
    static char output[4096];
    setvbuf(stdout, output, _IOLBF, sizeof output);
    pthread_t thread;
    pthread_barrier_init(&built, NULL, THREADS);
    pthread_create(&thread, NULL, build_and_idle, blocks[1]);
    build(blocks[0]);
    char separator = '[';
    for (size_t t = 0; t < THREADS; t++)
        for (size_t i = 0; i < BLOCKS; i++)
            if (blocks[t][i]) {
                printf("%c[%zu,%zu]", separator, (size_t)blocks[t][i], malloc_usable_size(blocks[t][i]));
                separator = ',';
            }
    puts("]");
    return read(0, output, 1) < 0;
}
