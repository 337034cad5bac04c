/* Waits in known ways, and prints the nanoseconds that it measured in each function. */
#define _GNU_SOURCE
#include <alloca.h>
#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/file.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

enum { LONG_MICROS = 800000, SHORT_ROUNDS = 1000, POOL = 1000, CROWD = 8 };

static pthread_mutex_t held = PTHREAD_MUTEX_INITIALIZER, guard = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;
static int is_released, sockets[2], others[2], pipes[2];

static long nanos(clockid_t clock) {
    struct timespec time;
    clock_gettime(clock, &time);
    return time.tv_sec * 1000000000L + time.tv_nsec;
}

/* The time that this thread has spent off the CPU, from some start. */
static long off_cpu(void) { return nanos(CLOCK_MONOTONIC) - nanos(CLOCK_THREAD_CPUTIME_ID); }

static void require(int holds) {
    if (!holds)
        abort();
}

#define TIMED(name, ...)                                                                           \
    static void *name(void *unused) {                                                              \
        pthread_setname_np(pthread_self(), #name);                                                 \
        long start = off_cpu();                                                                    \
        __VA_ARGS__;                                                                               \
        printf(#name " %ld\n", off_cpu() - start);                                                 \
        return unused;                                                                             \
    }

static void take_byte(int fd) {
    char byte;
    require(read(fd, &byte, 1) == 1);
}

static void until_released(void) {
    pthread_mutex_lock(&guard);
    while (!is_released)
        pthread_cond_wait(&changed, &guard);
    pthread_mutex_unlock(&guard);
}

static void poll_socket(void) {
    struct epoll_event event = {.events = EPOLLIN};
    int poller = epoll_create1(0);
    require(!epoll_ctl(poller, EPOLL_CTL_ADD, others[0], &event));
    require(epoll_wait(poller, &event, 1, -1) == 1);
}

static void run_child(void) {
    pid_t child = fork();
    if (!child)
        _exit(execlp("sleep", "sleep", "0.8", (char *)NULL));
    require(waitpid(child, NULL, 0) == child);
}

/* Without optimisation this is a jump through a table, in a frame that needs its frame pointer. */
static void by_table(int way) {
    switch (way) {
    case 0: sched_yield(); break;
    case 1: getpid(); break;
    case 2: getppid(); break;
    case 3: usleep(LONG_MICROS); break;
    case 4: getuid(); break;
    case 5: getgid(); break;
    }
}

static void with_alloca(size_t bytes) {
    // cppcheck-suppress allocaCalled
    char *volatile room = alloca(bytes);
    memset(room, 0, bytes);
    usleep(LONG_MICROS);
}

static void spin(long budget) {
    for (long start = nanos(CLOCK_THREAD_CPUTIME_ID); nanos(CLOCK_THREAD_CPUTIME_ID) - start < budget;)
        ;
}

TIMED(in_nap, by_table(3))
TIMED(in_alloca, with_alloca(4096 + (size_t)unused))
TIMED(in_contended, pthread_mutex_lock(&held); pthread_mutex_unlock(&held))
TIMED(in_signalled, until_released())
TIMED(in_receive, take_byte(sockets[0]))
TIMED(in_events, poll_socket())
TIMED(in_fifo, take_byte(pipes[0]))
TIMED(in_file, require(!flock(open("lock", O_RDONLY), LOCK_EX)))
TIMED(in_parent, run_child())
TIMED(in_rival_a, spin(200000000))
TIMED(in_rival_b, spin(200000000))

/* A thread's CPU clock starts when it is woken, some microseconds before it runs. So the length of a
   short wait lies between the time that is not on that clock, and the time that the call took. */
struct span {
    long least, most;
};

#define SHORT(name, micros)                                                                        \
    static void name(struct span *all) {                                                           \
        all->least -= off_cpu();                                                                   \
        all->most -= nanos(CLOCK_MONOTONIC);                                                       \
        usleep(micros);                                                                            \
        all->most += nanos(CLOCK_MONOTONIC);                                                       \
        all->least += off_cpu();                                                                   \
    }

static long middle(struct span span) { return (span.least + span.most) / 2; }

SHORT(brief, 150)
SHORT(longer, 900)

TIMED(in_once, usleep(LONG_MICROS / 2))

static void many_short(void) {
    struct span briefs = {0}, longers = {0};
    for (int round = 0; round < SHORT_ROUNDS; round++) {
        brief(&briefs);
        brief(&briefs);
        longer(&longers);
        if (round == SHORT_ROUNDS / 2)
            in_once(NULL);
    }
    printf("brief %ld\nlonger %ld\n", middle(briefs), middle(longers));
}

static void *await_job(void *unused) {
    until_released();
    return unused;
}

static pthread_t start(void *(*work)(void *)) {
    pthread_t thread;
    pthread_attr_t small;
    pthread_attr_init(&small);
    pthread_attr_setstacksize(&small, 256 << 10);
    require(!pthread_create(&thread, &small, work, NULL));
    return thread;
}

static void each_kind(void) {
    void *(*kinds[])(void *) = {in_nap,    in_alloca, in_contended, in_signalled, in_receive,
                                in_events, in_fifo,   in_file,      in_parent};
    pthread_t threads[sizeof kinds / sizeof *kinds];
    int file = open("lock", O_CREAT | O_RDONLY, 0600);
    require(!flock(file, LOCK_EX) && !pipe(pipes));
    require(!socketpair(AF_UNIX, SOCK_STREAM, 0, sockets) && !socketpair(AF_UNIX, SOCK_STREAM, 0, others));
    pthread_mutex_lock(&held);
    for (size_t i = 0; i < sizeof kinds / sizeof *kinds; i++)
        threads[i] = start(kinds[i]);
    usleep(LONG_MICROS);
    pthread_mutex_unlock(&held);
    pthread_mutex_lock(&guard);
    is_released = 1;
    pthread_cond_broadcast(&changed);
    pthread_mutex_unlock(&guard);
    require(write(sockets[1], "", 1) + write(others[1], "", 1) + write(pipes[1], "", 1) == 3);
    flock(file, LOCK_UN);
    for (size_t i = 0; i < sizeof kinds / sizeof *kinds; i++)
        pthread_join(threads[i], NULL);
}

static void keep_to_one_cpu(void) {
    cpu_set_t one;
    CPU_ZERO(&one);
    CPU_SET(sched_getcpu(), &one);
    require(!sched_setaffinity(0, sizeof one, &one));
}

TIMED(in_crowd, spin(30000000))

/* Threads queue for one CPU, together for much longer than it takes. Returns how long that was. */
static long crowd(void) {
    pthread_t threads[CROWD];
    long began = nanos(CLOCK_MONOTONIC);
    keep_to_one_cpu();
    for (int i = 0; i < CROWD; i++)
        threads[i] = start(in_crowd);
    for (int i = 0; i < CROWD; i++)
        pthread_join(threads[i], NULL);
    return nanos(CLOCK_MONOTONIC) - began;
}

static void rivals(void) {
    keep_to_one_cpu();
    pthread_t other = start(in_rival_a);
    in_rival_b(NULL);
    pthread_join(other, NULL);
}

/* A pool with no work, and one thread that never gets its lock. It ends with its input. */
static void stuck(void) {
    char byte;
    pthread_mutex_lock(&held);
    for (int i = 0; i < POOL; i++)
        start(await_job);
    start(in_contended);
    puts("ready");
    fflush(stdout);
    require(read(0, &byte, 1) >= 0);
}

int main(int argc, char **argv) {
    require(argc == 2);
    if (!strcmp(argv[1], "kinds"))
        each_kind();
    else if (!strcmp(argv[1], "short"))
        many_short();
    else if (!strcmp(argv[1], "rivals"))
        rivals();
    else if (!strcmp(argv[1], "crowd"))
        crowd();
    else if (!strcmp(argv[1], "crowd-and-nap"))
        usleep((useconds_t)(2 * crowd() / 1000));
    else
        stuck();
    return 0;
}
