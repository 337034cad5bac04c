/* Allocates, loads a library, forks, starts threads and blocks, all at once, and aborts at a wrong
 * result or a call that is cut short. For each line of input it waits until every thread has gone
 * on, then prints the longest that one stood still in the allocator, in microseconds, and whether
 * malloc's code is as it was. */
#define _GNU_SOURCE
#include "../record/scenario.h"
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <sys/epoll.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

enum { BLOCKS = 64, MILLI = 1000000 };
static atomic_long longest;
/* So that the time for which `fork` holds the allocator's locks is not taken for a standstill. */
static pthread_rwlock_t forking = PTHREAD_RWLOCK_WRITER_NONRECURSIVE_INITIALIZER_NP;

static long now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000 * MILLI + time.tv_nsec;
}

/* A clock that stops while the thread waits for a processor. */
static long own_time(int schedstat) {
    for (long waited = -1, time = 0;; time = now()) {
        char text[96] = {0}, *rest;
        CHECK(pread(schedstat, text, sizeof text - 1, 0) > 0);
        strtol(text, &rest, 10);
        long again = strtol(rest, NULL, 10);
        if (again == waited)
            return time - waited;
        waited = again;
    }
}

static void churn(unsigned *seed) {
    unsigned char *blocks[BLOCKS];
    size_t sizes[BLOCKS];
    for (int i = 0; i < BLOCKS; i++) {
        size_t size = sizes[i] = 1 + rand_r(seed) % (i ? 2000 : 200000);
        errno = 77;
        if (i % 4 == 0)
            CHECK((blocks[i] = calloc(size, 1)) && blocks[i][size - 1] == 0);
        else if (i % 4 == 1)
            CHECK(posix_memalign((void **)&blocks[i], 64, size) == 0 && !((long)blocks[i] & 63));
        else
            CHECK((blocks[i] = malloc(size)));
        CHECK(errno == 77);
        blocks[i][0] = blocks[i][size - 1] = i;
    }
    for (int i = 0; i < BLOCKS; i++) {
        if (i % 3 == 0)
            CHECK((blocks[i] = realloc(blocks[i], 2 * sizes[i])));
        CHECK(blocks[i][0] == i && blocks[i][sizes[i] - 1] == i);
        free(blocks[i]);
    }
}

static void allocating(void) {
    static _Thread_local int schedstat;
    static _Thread_local unsigned seed;
    if (!schedstat)
        CHECK((schedstat = open("/proc/thread-self/schedstat", O_RDONLY)) > 0);
    pthread_rwlock_rdlock(&forking);
    long start = own_time(schedstat);
    churn(&seed);
    long took = own_time(schedstat) - start;
    pthread_rwlock_unlock(&forking);
    if (took > longest)
        longest = took;
}

static void loading(void) {
    void *library = dlopen("./plug_in.so", RTLD_NOW);
    CHECK(library);
    ((void (*)(void))dlsym(library, "plug_in"))();
    CHECK(dlclose(library) == 0);
}

static void *briefly(void *none) {
    unsigned seed = 1;
    churn(&seed);
    return none;
}

static void spawning(void) {
    pthread_rwlock_wrlock(&forking);
    pid_t child = fork();
    if (child == 0)
        briefly(NULL), _exit(7);
    pthread_rwlock_unlock(&forking);
    int status;
    CHECK(waitpid(child, &status, 0) == child && status == 7 << 8);
    pthread_t thread;
    CHECK(pthread_create(&thread, NULL, briefly, NULL) == 0 && pthread_join(thread, NULL) == 0);
}

static void blocking(void) {
    static int poller;
    struct epoll_event event;
    if (!poller)
        poller = epoll_create1(0);
    long start = now();
    CHECK(epoll_wait(poller, &event, 1, 20) == 0 && now() - start >= 20 * MILLI);
}

static struct job {
    void (*step)(void);
    long rest;
    atomic_long steps;
} jobs[] = {{allocating, 0, 0},
            {allocating, 1, 0},
            {loading, 2, 0},
            {spawning, 8, 0},
            {blocking, 0, 0}};
enum { JOBS = sizeof jobs / sizeof *jobs };

static void *work(void *argument) {
    struct job *job = argument;
    for (;; job->steps++) {
        job->step();
        CHECK(nanosleep(&(struct timespec){0, job->rest * MILLI}, NULL) == 0);
    }
    return NULL;
}

int main(void) {
    unsigned char code[16];
    void *(*volatile allocate)(size_t) = malloc;
    memcpy(code, (void *)allocate, sizeof code);
    for (int i = 0; i < JOBS; i++) {
        pthread_t thread;
        CHECK(pthread_create(&thread, NULL, work, &jobs[i]) == 0);
    }
    do {
        for (int i = 0; i < JOBS; i++)
            for (long steps = jobs[i].steps; jobs[i].steps == steps;)
                usleep(500);
        int is_same = memcmp(code, (void *)allocate, sizeof code) == 0;
        printf("%ld %s\n", atomic_exchange(&longest, 0) / 1000, is_same ? "same" : "patched");
        fflush(stdout);
    } while (getchar() != EOF);
    _exit(0);
}
