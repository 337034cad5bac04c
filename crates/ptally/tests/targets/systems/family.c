/* A server that forks one worker and spawns another. They keep 1, 18 and 19 million bytes, since a
 * smaller child gets no ledger. Once all are there, it prints the workers' pids and waits for its input
 * to end; under systemd it says that it is ready, and waits for a signal. */
#define _GNU_SOURCE
#include "../record/scenario.h"
#include <spawn.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <sys/wait.h>
#include <unistd.h>

enum { READY = 9 };

static void keep(int millions) {
    for (int i = 0; i < 10 * millions; i++)
        kept = memset(malloc(100000), 1, 100000);
}

static void in_parent(void) { keep(1); }
static void in_forked(void) { keep(18); }
static void in_spawned(void) { keep(19); }

static void serve(void) {
    char byte = 0;
    while (getenv("NOTIFY_SOCKET"))
        pause();
    CHECK(read(0, &byte, 1) == 0);
}

static void work(void (*fill)(void)) {
    fill();
    CHECK(write(READY, "", 1) == 1);
    serve();
    exit(0);
}

static void spawned(void) { work(in_spawned); }

static void notify(const char *path) {
    struct sockaddr_un manager = {AF_UNIX, ""};
    strncpy(manager.sun_path, path, sizeof manager.sun_path - 1);
    CHECK(sendto(socket(AF_UNIX, SOCK_DGRAM, 0), "READY=1", 7, 0, (void *)&manager, sizeof manager) == 7);
}

int main(int argc, char **argv) {
    SCENARIO(spawned);
    int ready[2];
    CHECK(pipe(ready) == 0 && dup2(ready[1], READY) == READY);
    pid_t forked = fork(), other;
    if (forked == 0)
        work(in_forked);
    CHECK(posix_spawnp(&other, argv[0], NULL, NULL, (char *[]){argv[0], "spawned", NULL}, environ) == 0);
    in_parent();
    char byte;
    CHECK(read(ready[0], &byte, 1) == 1 && read(ready[0], &byte, 1) == 1);
    printf("%d %d\n", forked, other);
    fflush(stdout);
    if (getenv("NOTIFY_SOCKET"))
        notify(getenv("NOTIFY_SOCKET"));
    serve();
    while (wait(NULL) > 0)
        ;
    return 0;
}
