/* Keeps 16 MiB more for each line that it reads, and answers "ready". A thread with an awkward
 * name has 2 MiB of stack in use. */
#define _GNU_SOURCE
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static void *volatile kept;
static pthread_barrier_t started;

static void *idle(void *unused) {
    char used[2 << 20];
    kept = memset(used, 1, sizeof used);
    pthread_setname_np(pthread_self(), "odd\"\x1b[2J");
    pthread_barrier_wait(&started);
    pause();
    kept = NULL;
    return unused;
}

int main(void) {
    pthread_t thread;
    pthread_barrier_init(&started, NULL, 2);
    pthread_create(&thread, NULL, idle, NULL);
    pthread_barrier_wait(&started);
    do {
        for (int block = 0; block < 4096; block++)
            kept = memset(malloc(4096), 1, 4096);
        puts("ready");
        fflush(stdout);
    } while (getchar() != EOF);
    return 0;
}
