/* A parent that fills a table of 16 KiB blocks, and workers forked from it.
 *
 *   forked_workers MIB WORKERS MODE
 *
 * Prints the workers' pids as JSON. Then, for each line on stdin, the workers act and it prints 0:
 *   count    they add one to a counter on each page of the first half of the table
 *   rewrite  they fill that half anew
 *   read     they only read it
 *   segment  as `read`. There is also shared memory of twice the table's size, which a child that
 *            has ended filled, and of which each worker reads an eighth
 * Each worker takes a title, as servers do, with a password in it. */
#define _GNU_SOURCE
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

enum { BLOCK = 16 << 10, PAGE = 4096, MOST_WORKERS = 256 };

static void set_title(int argc, char **argv, int worker) {
    size_t room = (size_t)(argv[argc - 1] + strlen(argv[argc - 1]) - argv[0]);
    memset(argv[0], 0, room);
    snprintf(argv[0], room, "pool: worker %d password=hunter2", worker);
}

static void act(char **table, size_t blocks, char mode) {
    for (size_t i = 0; i < blocks / 2; i++) {
        if (mode == 'w') memset(table[i], 'w', BLOCK);
        for (size_t at = 0; at < BLOCK; at += PAGE) {
            volatile char *counter = table[i] + at;
            if (mode == 'c') *counter = (char)(*counter + 1);
            else (void)*counter;
        }
    }
}

int main(int argc, char **argv) {
    if (argc < 4) return 2;
    size_t bytes = (size_t)atoi(argv[1]) << 20, blocks = bytes / BLOCK;
    int workers = atoi(argv[2]), cues[MOST_WORKERS], done[2];
    char mode = strcmp(argv[3], "rewrite") == 0 ? 'w' : argv[3][0], byte = 0;
    if (workers > MOST_WORKERS || pipe(done) != 0) return 2;
    prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0);

    volatile char *segment = NULL;
    if (mode == 's') {
        segment = mmap(NULL, 4 * bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
        if (fork() == 0) {
            memset((char *)segment, 1, 2 * bytes);
            _exit(0);
        }
        wait(NULL);
    }
    char **table = malloc(blocks * sizeof *table);
    for (size_t i = 0; i < blocks; i++) table[i] = memset(malloc(BLOCK), 'p', BLOCK);

    pid_t pids[MOST_WORKERS];
    for (int worker = 0; worker < workers; worker++) {
        int cue[2];
        if (pipe(cue) != 0) return 2;
        if ((pids[worker] = fork()) == 0) {
            prctl(PR_SET_PDEATHSIG, SIGKILL);
            set_title(argc, argv, worker);
            for (size_t at = 0; segment && at < bytes / 4; at += PAGE) (void)segment[at];
            while (write(done[1], &byte, 1) == 1 && read(cue[0], &byte, 1) == 1)
                act(table, blocks, mode);
            _exit(0);
        }
        cues[worker] = cue[1];
        if (read(done[0], &byte, 1) != 1) return 1;
    }
    printf("{\"workers\": [");
    for (int worker = 0; worker < workers; worker++) printf("%s%d", worker ? ", " : "", pids[worker]);
    puts("]}");
    for (fflush(stdout); getchar() != EOF; fflush(stdout)) {
        for (int worker = 0; worker < workers; worker++)
            if (write(cues[worker], &byte, 1) != 1 || read(done[0], &byte, 1) != 1) return 1;
        puts("0");
    }
    return 0;
}
