/* Makes getppid calls from known stacks, a different number from each. */
#define _GNU_SOURCE
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

static volatile int sink;

static void ask(int times) {
    while (times--)
        sink = syscall(SYS_getppid);
}

static void *on_thread(void *unused) {
    ask(2);
    return unused;
}

static void in_child(void) {
    ask(3);
    _exit(0);
}

static void handler(int number) {
    ask(4);
    sink = number;
}

static void interrupted(void) {
    static char other_stack[1 << 16];
    sigaltstack(&(stack_t){.ss_sp = other_stack, .ss_size = sizeof other_stack}, NULL);
    sigaction(SIGUSR1, &(struct sigaction){.sa_handler = handler, .sa_flags = SA_ONSTACK}, NULL);
    sink = raise(SIGUSR1);
}

/* Its frames are large, so the stack spans many pages. */
static void recurse(int depth) {
    volatile char padding[500];
    padding[0] = 1;
    if (depth > 1)
        recurse(depth - 1);
    else
        ask(5);
    sink = padding[0];
}

int main(void) {
    ask(1);
    pthread_t thread;
    pthread_create(&thread, NULL, on_thread, NULL);
    pthread_join(thread, NULL);
    if (fork() == 0)
        in_child();
    wait(NULL);
    interrupted();
    recurse(300);
    return 0;
}
