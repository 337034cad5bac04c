/* A heap that is quick to walk, with blocks of every kind: small, large, freed, cached, a thread's. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { BLOCKS = 1500 };

static pthread_barrier_t filled;

static void fill(void) {
    char *blocks[BLOCKS];
    for (int i = 0; i < BLOCKS; i++) {
        size_t size = i % 500 == 0 ? 300000 : i % 50 == 0 ? 9000 : 8 + i % 200;
        blocks[i] = memset(malloc(size), 1, size);
    }
    for (int i = 0; i < BLOCKS; i++)
        if (i % 3 != 0)
            free(blocks[i]);
    pthread_barrier_wait(&filled);
}

static void *fill_and_wait(void *unused) {
    fill();
    pause();
    return unused;
}

int main(void) {
    pthread_t thread;
    char line;
    pthread_barrier_init(&filled, NULL, 2);
    pthread_create(&thread, NULL, fill_and_wait, NULL);
    fill();
    return write(1, "ready\n", 6) != 6 || read(0, &line, 1) < 0;
}
