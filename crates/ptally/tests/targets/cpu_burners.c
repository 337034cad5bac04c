/* Uses known amounts of CPU time in known places. The argument picks how. */
#define _GNU_SOURCE
#include <assert.h>
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

static volatile sig_atomic_t ticks, done;
static volatile int sink;

static long used_millis(void) {
    struct timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

static void burn(long millis) {
    for (long end = used_millis() + millis; used_millis() < end;)
        for (int i = 0; i < 100000; i++)
            sink = i;
}

static void *thrice(void *unused) {
    sigset_t all;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, NULL);
    pthread_setname_np(pthread_self(), "heavy");
    burn(900);
    return unused;
}

static void *once(void *unused) {
    burn(300);
    return unused;
}

/* Every kind of wait must run its course. */
static void *sleeper(void *unused) {
    struct epoll_event event;
    int epoll = epoll_create1(0);
    while (!done)
        assert(usleep(20000) == 0 && poll(NULL, 0, 20) == 0 && epoll_wait(epoll, &event, 1, 20) == 0);
    return unused;
}

static void split(void) {
    pthread_t threads[3];
    pthread_create(&threads[0], NULL, thrice, NULL);
    pthread_create(&threads[1], NULL, once, NULL);
    /* glibc carries this out by signalling every thread. */
    assert(setgid(getgid()) == 0);
    pthread_create(&threads[2], NULL, sleeper, NULL);
    pthread_join(threads[0], NULL);
    pthread_join(threads[1], NULL);
    done = 1;
    pthread_join(threads[2], NULL);
}

static void on_tick(int number) {
    ticks += number == SIGPROF;
    burn(200);
}

/* Its one SIGPROF arrives, and the waits between bursts of work are not interrupted. */
static void undisturbed(void) {
    struct epoll_event event;
    int epoll = epoll_create1(0);
    signal(SIGPROF, on_tick);
    setitimer(ITIMER_PROF, &(struct itimerval){.it_value = {0, 10000}}, NULL);
    while (!ticks)
        burn(1);
    for (int i = 0; i < 100; i++) {
        burn(2);
        assert(usleep(200) == 0 && epoll_wait(epoll, &event, 1, 1) == 0);
    }
    assert(ticks == 1);
}

static void forked(void) {
    if (fork() == 0) {
        burn(200);
        execl("/proc/self/exe", "again", "replaced", NULL);
    }
    wait(NULL);
}

static void replaced(void) { burn(200); }

static void in_kernel(void) {
    static char buffer[1 << 20];
    for (int zeros = open("/dev/zero", O_RDONLY); used_millis() < 400;)
        assert(read(zeros, buffer, sizeof buffer) > 0);
}

static void *forever(void *unused) {
    while (!done)
        burn(10);
    return unused;
}

static void service(void) {
    pthread_t thread;
    pthread_create(&thread, NULL, forever, NULL);
    puts("ready");
    fflush(stdout);
    sink = getchar();
}

/* Only a grandchild works. */
static void master(void) {
    for (int level = 0; level < 2; level++)
        if (fork()) {
            wait(NULL);
            return;
        }
    service();
}

/* Half a megabyte of stack, which no sample holds. */
static void descend(int depth) {
    volatile char padding[4096];
    padding[0] = 1;
    depth ? descend(depth - 1) : burn(300);
    sink = padding[0];
}

static void deep(void) { descend(128); }

int main(int argc, char **argv) {
    static const struct {
        const char *name;
        void (*run)(void);
    } modes[] = {{"split", split},       {"undisturbed", undisturbed}, {"forked", forked},
                 {"replaced", replaced}, {"in-kernel", in_kernel},     {"service", service},
                 {"deep", deep},         {"master", master}};
    for (size_t i = 0; argc == 2 && i < sizeof modes / sizeof *modes; i++)
        if (strcmp(argv[1], modes[i].name) == 0)
            return modes[i].run(), 0;
    return 99;
}
