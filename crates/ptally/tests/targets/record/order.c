/* Long runs of one thread's blocks, whose totals are right only if they are read in true order. */
#define _GNU_SOURCE
#include "scenario.h"
#include <pthread.h>
#include <semaphore.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

enum { RUNNERS = 12, LAPS = 5, BLOCKS = 3000, RACERS = 3, BURSTS = 400 };
enum { BUSY_ROUNDS = 100000, STEPS = 5000 };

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

static void *first_half(void) { return malloc(1 << 16); }
static void *second_half(void) { return malloc(1 << 16); }

/* Each thread has an empty block but for a moment. Whoever has the lock has a large one too, or
 * frees the one that the last holder left. */
static void *run_busily(void *unused) {
    static int is_locked;
    void *volatile own = NULL;
    for (int round = 0; round < BUSY_ROUNDS; round++) {
        free(own);
        own = malloc(0);
        if (__atomic_exchange_n(&is_locked, 1, __ATOMIC_ACQUIRE))
            continue;
        free(blocks[0]);
        blocks[0] = round % 2 ? first_half() : second_half();
        __atomic_store_n(&is_locked, 0, __ATOMIC_RELEASE);
    }
    return unused;
}

/* Threads never pause, and only the order of their events shows that one large block was the most. */
static void busy(void) { in_threads(RACERS, run_busily); }

static void *run_in_step(void *baton) {
    int index = (sem_t *)baton - batons;
    for (int step = 0; step < STEPS; step++) {
        sem_wait(baton);
        free(blocks[0]);
        blocks[0] = index == RACERS - 1 ? second_half() : first_half();
        sem_post(&batons[(index + 1) % RACERS]);
    }
    return NULL;
}

/* Threads alternate at every block, on any number of cores. Prints the word at HEAD_AT in the ring. */
static void in_step(void) {
    char line[512];
    for (int i = 0; i < RACERS; i++)
        sem_init(&batons[i], 0, i == 0);
    in_threads(RACERS, run_in_step);
    FILE *maps = fopen("/proc/self/maps", "r");
    while (fgets(line, sizeof line, maps) && !strstr(line, "ptally-ring")) {
    }
    const char *offset = getenv("HEAD_AT");
    printf("%lu", *(unsigned long *)(strtoul(line, NULL, 16) + (offset ? atoi(offset) : 0)));
}

static void *run_without_clock(void *unused) {
    run_busily(unused);
    /* It fails where there is no such counter. */
    prctl(PR_SET_TSC, PR_TSC_SIGSEGV);
    for (int i = 0; i < BUSY_ROUNDS; i++) {
        void *volatile own = malloc(0);
        free(own);
    }
    return unused;
}

/* A thread that reads the processor's clock is killed from then on. */
static void without_clock(void) { in_threads(RACERS, run_without_clock); }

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
    SCENARIO(busy)
    SCENARIO(in_step)
    SCENARIO(without_clock)
    SCENARIO(raw_fork_and_kill)
    return 2;
}
