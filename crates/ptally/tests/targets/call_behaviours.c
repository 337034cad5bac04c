/* Behaviour that a tracer must show faithfully and leave as it is. The argument picks one. */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <assert.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

static int channel[2];
static volatile sig_atomic_t terminations;

static int arguments(void) {
    char text[8];
    struct stat status;
    int file = openat(AT_FDCWD, "a\n\033b", O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    assert(write(file, "hello\n", 6) == 6 && pread(file, text, sizeof text, 1) == 5);
    syscall(SYS_fstat, file, &status);
    munmap(mmap(NULL, 8192, PROT_READ, MAP_SHARED, file, 0), 8192);
    openat(AT_FDCWD, "missing", O_RDONLY);
    syscall(SYS_openat, AT_FDCWD, 1L, O_RDONLY);
    syscall(SYS_writev, file, 1L, -1);
    syscall(9999);
    struct sockaddr_in local = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    return bind(socket(AF_INET, SOCK_DGRAM | SOCK_NONBLOCK, 0), (void *)&local, sizeof local);
}

static void *run_shell(void *unused) {
    execl("/bin/sh", "sh", "-c", "exit 7", NULL);
    return unused;
}

static int exec_from_thread(void) {
    pthread_t thread;
    pthread_create(&thread, NULL, run_shell, NULL);
    return pause();
}

static void feed_channel(int number) { assert(write(channel[1], &number, 1) == 1); }

/* The byte that the read waits for is written by the handler that interrupts it. */
static int restart(void) {
    char byte;
    assert(pipe(channel) == 0);
    sigaction(SIGALRM, &(struct sigaction){.sa_handler = feed_channel, .sa_flags = SA_RESTART}, NULL);
    setitimer(ITIMER_REAL, &(struct itimerval){.it_value = {0, 400000}}, NULL);
    return read(channel[0], &byte, 1) == 1 ? 0 : 1;
}

/* A child stops, must stay stopped, and goes on when told to. */
static int job_control(void) {
    int status;
    pid_t child = fork();
    if (child == 0) {
        raise(SIGSTOP);
        _exit(5);
    }
    assert(waitpid(child, &status, WUNTRACED) == child && WIFSTOPPED(status));
    usleep(100000);
    assert(waitpid(child, &status, WNOHANG) == 0);
    kill(child, SIGCONT);
    assert(waitpid(child, &status, 0) == child);
    return WEXITSTATUS(status);
}

static void count_termination(int number) { terminations += number == SIGTERM; }

static int count_signals(void) {
    signal(SIGTERM, count_termination);
    puts("ready");
    while (!terminations)
        usleep(1000);
    usleep(400000);
    return terminations;
}

static void *chatter(void *unused) {
    while (syscall(SYS_getppid) >= 0)
        usleep(100);
    return unused;
}

/* Echoes lines while a thread makes calls. It dies if its wait is ever interrupted. */
static int echo(void) {
    char line[64];
    pthread_t thread;
    struct epoll_event event = {.events = EPOLLIN};
    int epoll = epoll_create1(0);
    epoll_ctl(epoll, EPOLL_CTL_ADD, 0, &event);
    pthread_create(&thread, NULL, chatter, NULL);
    puts("ready");
    while (epoll_wait(epoll, &event, 1, -1) == 1 && fgets(line, sizeof line, stdin))
        fputs(line, stdout);
    return 0;
}

int main(int argc, char **argv) {
    static const struct {
        const char *name;
        int (*run)(void);
    } modes[] = {{"arguments", arguments},     {"exec-from-thread", exec_from_thread},
                 {"restart", restart},         {"count-signals", count_signals},
                 {"job-control", job_control}, {"echo", echo}};
    setlinebuf(stdout);
    for (size_t i = 0; argc == 2 && i < sizeof modes / sizeof *modes; i++)
        if (strcmp(argv[1], modes[i].name) == 0)
            return modes[i].run();
    return 99;
}
