/* Long runs of one thread's blocks, whose totals are right only if they are read in true order. */
#define _GNU_SOURCE
#include "scenario.h"
#include <pthread.h>
#include <semaphore.h>
#include <signal.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

enum { RUNNERS = 12, LAPS = 5, BLOCKS = 3000, RACERS = 3, BURSTS = 400 };

static void *blocks[BLOCKS];
static sem_t batons[RUNNERS];

static void *refill(void) { return realloc(malloc(400), 1000); }

static void *run_relay(void *baton) {
    for (int lap = 0; lap < LAPS; lap++) {
        sem_wait(baton);
        for (int i = 0; i < BLOCKS; i++)
            free(blocks[i]);
        for (int i = 0; i < BLOCKS; i++)
            blocks[i] = refill();
        sem_post(&batons[((sem_t *)baton - batons + 1) % RUNNERS]);
    }
    return NULL;
}

static void in_threads(int count, void *(*work)(void *)) {
    pthread_t threads[RUNNERS];
    for (int i = 0; i < count; i++)
        CHECK(pthread_create(&threads[i], NULL, work, &batons[i]) == 0);
    for (int i = 0; i < count; i++)
        pthread_join(threads[i], NULL);
}

/* Each thread frees all that the one before it allocated, and then allocates as much. */
static void relay(void) {
    for (int i = 0; i < RUNNERS; i++)
        sem_init(&batons[i], 0, i == 0);
    in_threads(RUNNERS, run_relay);
}

static void *run_race(void *unused) {
    for (int burst = 0; burst < BURSTS; burst++) {
        for (int i = 0; i < 1000; i++)
            free(__atomic_exchange_n(&blocks[0], malloc(48), __ATOMIC_ACQ_REL));
        usleep(burst % 7 * 30);
    }
    return unused;
}

/* Threads break into each other's runs, and free each other's latest block. */
static void race(void) { in_threads(RACERS, run_race); }

static void leak_many(int count) {
    for (int i = 0; i < count; i++)
        leak(10);
}

/* No handler runs in such a child, and neither process says goodbye. */
static void raw_fork_and_kill(void) {
    leak_many(5000);
    long child = syscall(SYS_clone, SIGCHLD, 0, 0, 0, 0);
    leak_many(child ? 7000 : 11000);
    if (child)
        waitpid(child, NULL, 0), leak_many(1000);
    kill(syscall(SYS_getpid), SIGKILL);
}

int main(int argc, char **argv) {
    SCENARIO(relay)
    SCENARIO(race)
    SCENARIO(raw_fork_and_kill)
    return 2;
}
