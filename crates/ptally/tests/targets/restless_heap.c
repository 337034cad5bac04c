// Threads that allocate and free without rest. Prints "ready" once the heap has its size, and
// answers each line on stdin with the number of SIGRTMIN signals taken so far.
#define _GNU_SOURCE
#include <pthread.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>

enum { THREADS = 2, SLOTS = 20000 };

static pthread_barrier_t warm;
static int signals;

static void count_signal(int number) { __atomic_add_fetch(&signals, number != 0, __ATOMIC_RELAXED); }

static void *churn(void *seed) {
    uint64_t state = (uintptr_t)seed;
    void **slots = calloc(SLOTS, sizeof *slots);
    for (uint64_t round = 0;; round++) {
        state = state * 6364136223846793005u + 1442695040888963407u;
        size_t slot = (state >> 33) % SLOTS, size = (state >> 20) % (round % 1000 ? 1500 : 400000);
        free(slots[slot]);
        slots[slot] = memset(malloc(size + 1), (int)round, size);
        if (round == 5 * SLOTS) pthread_barrier_wait(&warm);
    }
    return NULL;
}

int main(void) {
    prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY);
    signal(SIGRTMIN, count_signal);
    pthread_barrier_init(&warm, NULL, THREADS + 1);
    for (uintptr_t i = 1; i <= THREADS; i++) {
        pthread_t thread;
        pthread_create(&thread, NULL, churn, (void *)i);
    }
    pthread_barrier_wait(&warm);
    puts("ready");
    while (fflush(stdout) == 0 && getchar() != EOF) {
        printf("%d\n", __atomic_load_n(&signals, __ATOMIC_RELAXED));
    }
    return 0;
}
