/* A master, and workers that wait for requests which never come. It ends when it is killed.
 *
 *   server HOW TROUBLE PADDING
 *
 * HOW is accept, epoll or poll, on a TCP socket for the first two and a Unix one for the third.
 * With TROUBLE `lock` or `answer`, a child of a worker is held up in the midst of its work. With
 * `closed`, it is undumpable. With `alone` there are no workers, and the master serves; with
 * `client` it waits in the same way for an answer. Prints a line for each process that is ready. */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/file.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

static char *title;
static size_t room;

static void require(int holds) {
    if (!holds)
        abort();
}

static void become(const char *name) {
    memset(title, 0, room);
    snprintf(title, room, "%s", name);
    prctl(PR_SET_NAME, name);
    printf("%d\n", getpid());
    fflush(stdout);
}

static int is_child(void) {
    pid_t child = fork();
    require(child >= 0);
    return !child && !prctl(PR_SET_PDEATHSIG, SIGKILL);
}

static int listener(char how) {
    struct sockaddr_in inet = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    struct sockaddr_un local = {.sun_family = AF_UNIX};
    int fd = socket(how == 'p' ? AF_UNIX : AF_INET, SOCK_STREAM, 0);
    if (how == 'p')
        require(!bind(fd, (struct sockaddr *)&local, sizeof local.sun_family));
    else
        require(!bind(fd, (struct sockaddr *)&inet, sizeof inet));
    require(!listen(fd, 1));
    return fd;
}

static void await_input(char how, int fd) {
    struct epoll_event event = {.events = EPOLLIN};
    struct pollfd polled = {.fd = fd, .events = POLLIN};
    int poller = epoll_create1(0);
    require(!epoll_ctl(poller, EPOLL_CTL_ADD, fd, &event));
    if (how == 'a')
        accept(fd, NULL, NULL);
    else if (how == 'e')
        epoll_wait(poller, &event, 1, -1);
    else
        poll(&polled, 1, -1);
    abort();
}

static void do_job(char trouble, int peer) {
    char byte;
    if (trouble == 'c')
        prctl(PR_SET_DUMPABLE, 0);
    become("server: job for tester password=hunter2");
    if (trouble == 'l') {
        require(!flock(open("lock", O_CREAT | O_RDONLY, 0600), LOCK_EX));
        require(!flock(open("lock", O_RDONLY), LOCK_EX));
    }
    require(read(peer, &byte, 1) == 1);
    abort();
}

int main(int argc, char **argv) {
    int pair[2];
    require(argc == 4 && !socketpair(AF_UNIX, SOCK_STREAM, 0, pair));
    char how = argv[1][0], trouble[16];
    snprintf(trouble, sizeof trouble, "%s", argv[2]);
    title = argv[0];
    room = (size_t)(argv[3] + strlen(argv[3]) - title);
    int fd = strcmp(trouble, "client") ? listener(how) : pair[0];
    int has_workers = strcmp(trouble, "alone") && strcmp(trouble, "client");
    for (int worker = 0; has_workers && worker < 2; worker++) {
        if (is_child()) {
            if (worker && strcmp(trouble, "none") && is_child())
                do_job(trouble[0], pair[0]);
            become("server: worker process");
            await_input(how, fd);
        }
    }
    become("server: master process");
    if (!has_workers)
        await_input(how, fd);
    return pause();
}
