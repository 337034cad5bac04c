/* A little of everything that an export must carry: a peak, a leak, an inlined call, a second
 * thread that uses CPU time, and a child process. The argument is that thread's time in ms. */
#define _GNU_SOURCE
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define MIB (1 << 20)

static void *volatile kept;

static inline __attribute__((always_inline)) void inlined_keep(size_t bytes) {
    kept = memset(malloc(bytes), 1, bytes);
}

static void leak_three(void) { inlined_keep(3 * MIB); }
static void leak_in_child(void) { kept = memset(malloc(MIB), 1, MIB); }
static void reach_peak(void) { free(kept = memset(malloc(20 * MIB), 1, 20 * MIB)); }
static void churn(void) { free(kept = malloc(1000)); }

static void spin_a_millisecond(void) {
    static long millis;
    struct timespec used;
    millis++;
    do {
        for (volatile int i = 0; i < 20000; i++)
            continue;
        clock_gettime(CLOCK_THREAD_CPUTIME_ID, &used);
    } while (used.tv_sec * 1000 + used.tv_nsec / 1000000 < millis);
}

static void *work(void *millis) {
    pthread_setname_np(pthread_self(), "<b>\"\x1b[2J");
    for (int left = atoi(millis); left > 0; left--) {
        churn();
        spin_a_millisecond();
    }
    return NULL;
}

int main(int argc, char **argv) {
    pthread_t worker;
    if (argc != 2)
        return 2;
    if (fork() == 0) {
        leak_in_child();
        exit(0);
    }
    wait(NULL);
    leak_three();
    reach_peak();
    pthread_create(&worker, NULL, work, argv[1]);
    return pthread_join(worker, NULL);
}
