/* Programs that start others, or that test how they are wrapped. */
#define _GNU_SOURCE
#include "scenario.h"
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <spawn.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

static char *self;

static void reap(void) {
    int status;
    CHECK(wait(&status) > 0 && status == 0);
}

static void started(void) { leak(1); }

static void forked(void) {
    free(kept);
    leak(20);
    _exit(0);
}

static void family(void) {
    char *arguments[] = {self, "started", NULL}, *nothing[] = {NULL};
    pid_t child;
    leak(300);
    if (fork() == 0)
        forked();
    reap();
    /* No fork handler runs for this one. */
    if (syscall(SYS_clone, SIGCHLD, 0, 0, 0, 0) == 0)
        forked();
    reap();
    if (vfork() == 0)
        _exit(execle(self, self, "started", "a", "b", "c", "d", "e", "f", "g", NULL, nothing));
    reap();
    if (vfork() == 0)
        _exit(execlp("no-such-program", "x", NULL) != -1);
    reap();
    CHECK(posix_spawn(&child, self, NULL, NULL, arguments, nothing) == 0);
    reap();
    CHECK(system("test 'a b' = \"a b\" && ./processes started") == 0);
    CHECK(pclose(popen("./processes started", "r")) == 0);
    clearenv();
    execv(self, arguments);
}

static void big_child(void) {
    for (int i = 0; i < 20000; i++)
        memset(kept = malloc(1000), 1, 1000);
    if (fork() == 0)
        exit(0);
    reap();
}

static void outlive_parent(void) {
    pid_t parent = getpid();
    if (fork() != 0)
        return;
    setsid();
    while (getppid() == parent)
        usleep(1000);
    for (int descriptor = 0; descriptor < 100; descriptor++)
        close(descriptor);
    usleep(200000);
    leak(555);
}

static void drop_privileges(void) {
    CHECK(getuid() == 0 ? setgid(65534) == 0 && setuid(65534) == 0 : unshare(CLONE_NEWUSER) == 0);
    if (fork() == 0)
        forked();
    reap();
    CHECK(system("exit 0") == 0);
    execl("/bin/echo", "echo", "unharmed", NULL);
}

static void busy(void) {
    meet("ready");
    for (int i = 0; i < 300000; i++)
        free(malloc(100));
    CHECK(system("exit 0") == 0);
    meet("done");
}

static void *rewrite_blocks(void *stop) {
    for (unsigned i = 0; !__atomic_load_n((int *)stop, __ATOMIC_RELAXED); i++) {
        char *small = malloc(64);
        memset(small, i % 100, 64);
        char *block = realloc(small, 64 + i % 900);
        CHECK(block[63] == (char)(i % 100));
        free(block);
    }
    return NULL;
}

static void toil(void) {
    static int stop;
    pthread_t threads[2];
    for (int i = 0; i < 2; i++)
        CHECK(pthread_create(&threads[i], NULL, rewrite_blocks, &stop) == 0);
    printf("%d", getpid());
    meet("");
    __atomic_store_n(&stop, 1, __ATOMIC_RELAXED);
    for (int i = 0; i < 2; i++)
        pthread_join(threads[i], NULL);
    puts("intact");
}

static void scribble(void) {
    char line[512];
    unsigned long start = 0, end = 0;
    FILE *maps = fopen("/proc/self/maps", "r");
    while (!start && fgets(line, sizeof line, maps))
        if (strstr(line, "ptally-ring"))
            sscanf(line, "%lx-%lx", &start, &end);
    for (int round = 0; round < 3; round++) {
        for (int i = 0; i < 3000; i++)
            free(malloc(100));
        memset((char *)start + 8192, 0x5a + round, end - start - 8192);
    }
    leak(999);
}

static volatile sig_atomic_t signals;

static void count(int number) { signals += number == SIGTERM; }

static void count_signals(void) {
    signal(SIGTERM, count);
    meet("ready");
    while (!signals)
        usleep(1000);
    /* Time for a second copy to come. */
    for (int i = 0; i < 20; i++)
        usleep(10000);
    printf("%d\n", signals);
}

static pthread_barrier_t all_allocated;

static void *allocate_and_wait(void *unused) {
    for (int i = 0; i < 5000; i++)
        free(malloc(100));
    pthread_barrier_wait(&all_allocated);
    pause();
    return unused;
}

static void sixteen_threads(void) {
    pthread_t thread;
    pthread_barrier_init(&all_allocated, NULL, 17);
    for (int i = 0; i < 16; i++)
        CHECK(pthread_create(&thread, NULL, allocate_and_wait, NULL) == 0);
    pthread_barrier_wait(&all_allocated);
    for (int i = 0; i < 100000; i++)
        free(malloc(10000));
    printf("%d\n", getpid());
    meet("ready");
}

int main(int argc, char **argv) {
    self = argv[0];
    SCENARIO(started)
    SCENARIO(family)
    SCENARIO(big_child)
    SCENARIO(outlive_parent)
    SCENARIO(drop_privileges)
    SCENARIO(busy)
    SCENARIO(toil)
    SCENARIO(scribble)
    SCENARIO(count_signals)
    SCENARIO(sixteen_threads)
    return 2;
}
