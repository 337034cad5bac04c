/* Makes known numbers of system calls, in ways that are hard to follow without stopping the thread.
 *
 *   many_calls (hot | deep | master) COUNT
 *   many_calls (refused | asleep)
 */
#define _GNU_SOURCE
#include <assert.h>
#include <errno.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#define APART __attribute__((noipa))

static volatile long sink;
static long count;

APART static void ask(long number) { sink = syscall(number, -1); }

APART static void left(void) {
    ask(SYS_getppid);
    sink++;
}

APART static void right(void) {
    ask(SYS_getppid);
    ask(SYS_close);
    sink++;
}

/* Each level takes a kilobyte of stack. */
APART static void descend(int levels, long number, long times) {
    volatile char room[1000];
    room[0] = 1;
    if (levels > 1)
        descend(levels - 1, number, times);
    else
        while (times--)
            ask(number);
    sink = room[0];
}

APART static void rare(void) {
    descend(12, SYS_getpgid, 1);
    sink++;
}

static void *worker(void *unused) {
    for (long turn = 1; turn <= count; turn++) {
        (turn % 4 ? left : right)();
        if (turn % 500 == 0)
            rare();
    }
    return unused;
}

APART static void hot(void) {
    pthread_t threads[4];
    for (int i = 0; i < 4; i++)
        pthread_create(&threads[i], NULL, worker, NULL);
    for (int i = 0; i < 4; i++)
        pthread_join(threads[i], NULL);
}

APART static void deep(void) {
    descend(10, SYS_getppid, count);
    sink++;
}

APART static void refused(void) {
    struct sock_filter rules[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_getppid, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    assert(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0);
    assert(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){4, rules}) == 0);
    descend(1, SYS_getppid, 7);
}

APART static void asleep(void) {
    char byte;
    puts("ready");
    fflush(stdout);
    sink = read(0, &byte, 1);
}

/* Once told to, makes as many calls and page faults as were asked for. */
APART static void serve(void) {
    const long page = sysconf(_SC_PAGESIZE), bytes = count * page;
    volatile char *pages = mmap(NULL, bytes, PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    madvise((void *)pages, bytes, MADV_NOHUGEPAGE);
    asleep();
    for (long turn = 0; turn < count; turn++) {
        pages[turn * page] = 1;
        left();
    }
}

/* Only a grandchild works. */
APART static void master(void) {
    for (int level = 0; level < 2; level++)
        if (fork()) {
            wait(NULL);
            return;
        }
    serve();
    sink++;
}

int main(int argc, char **argv) {
    static const struct {
        const char *name;
        void (*run)(void);
    } modes[] = {
        {"hot", hot}, {"deep", deep}, {"refused", refused}, {"asleep", asleep}, {"master", master}};
    count = argc > 2 ? atol(argv[2]) : 0;
    for (size_t i = 0; argc > 1 && i < sizeof modes / sizeof *modes; i++)
        if (strcmp(argv[1], modes[i].name) == 0)
            modes[i].run();
    return 0;
}
