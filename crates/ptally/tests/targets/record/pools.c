// Memory that comes past the hooks: `pools SCENARIO`.
//
// It waits until its faults are sampled, so no scenario depends on how soon that is.
#define _GNU_SOURCE
#include <dirent.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#define MIB ((size_t)1 << 20)

#ifdef BUILT_IN
__attribute__((used)) static const char message[] = "<jemalloc>: a message of the allocator's";
#endif

static char *next;

static void make_pool(void) {
    next = mmap(NULL, 512 * MIB, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (next == MAP_FAILED) exit(2);
    madvise(next, 512 * MIB, MADV_NOHUGEPAGE);
}

static char *take(size_t bytes) {
    next += bytes;
    return next - bytes;
}

// The pause lets a reader that shares our processor empty its buffers.
#define FILL(start, bytes)                                                                         \
    for (size_t at = 0; at < (bytes); at += 4096) {                                                \
        ((volatile char *)(start))[at] = 1;                                                        \
        if (at % MIB == 0) usleep(2000);                                                           \
    }

// How many threads of the recorder read page faults.
static int readers(void) {
    char path[320], name[32];
    int count = 0;
    snprintf(path, sizeof path, "/proc/%d/task", getppid());
    DIR *tasks = opendir(path);
    for (struct dirent *task; tasks && (task = readdir(tasks));) {
        snprintf(path, sizeof path, "/proc/%d/task/%s/comm", getppid(), task->d_name);
        FILE *file = fopen(path, "r");
        if (!file) continue;
        count += fgets(name, sizeof name, file) && strcmp(name, "ptally-touches\n") == 0;
        fclose(file);
    }
    if (tasks) closedir(tasks);
    return count;
}

static void wait_for_sampling(void) {
    for (int tries = 0; readers() == 0; tries++) {
        if (tries == 6000) exit(3);
        usleep(10000);
    }
}

static void before_sampling(size_t bytes) {
    if (madvise(take(bytes), bytes, MADV_POPULATE_WRITE) != 0) exit(4);
}

static void load_index(void) {
    char *block = take(12 * MIB);
    FILL(block, 12 * MIB);
}

static char *load_cache(void) {
    char *block = take(8 * MIB);
    FILL(block, 8 * MIB);
    return block;
}

static void reuse(char *block) { FILL(block, 4 * MIB); }

static void use_malloc(void) {
    char *block = malloc(4 * MIB);
    FILL(block, 4 * MIB);
}

// The index keeps 48 MiB, the cache 16 of its 32, and `reuse` gets 8 of the rest.
static void *load(void *unused) {
    char *caches[4];
    for (int round = 0; round < 4; round++) {
        load_index();
        caches[round] = load_cache();
    }
    use_malloc();
    for (int round = 0; round < 4; round++) madvise(caches[round], 4 * MIB, MADV_DONTNEED);
    reuse(caches[0]);
    reuse(caches[1]);
    return unused;
}

int main(int argc, char **argv) {
    if (argc != 2) return 1;
    if (strcmp(argv[1], "ordinary") == 0) {
        for (int round = 0; round < 16; round++) use_malloc();
        usleep(200000);
        printf("%d\n", readers());
        return 0;
    }
    make_pool();
    char *pool = next;
#ifndef BUILT_IN
    before_sampling(20 * MIB);
#endif
    if (strcmp(argv[1], "on_cue") == 0) {
        char cue;
        while (write(1, ".", 1) == 1 && read(0, &cue, 1) == 1) load(NULL);
        return 0;
    }
    wait_for_sampling();
    if (strcmp(argv[1], "thread") == 0) {
        pthread_t thread;
        pthread_create(&thread, NULL, load, NULL);
        pthread_join(thread, NULL);
    } else if (strcmp(argv[1], "child") == 0) {
        if (fork() == 0) {
            make_pool();
            load(NULL);
            exit(0);
        }
        wait(NULL);
    } else if (strcmp(argv[1], "unmapped") == 0) {
        for (int round = 0; round < 6; round++) load_index();
        usleep(200000);
        munmap(pool, 512 * MIB);
    }
    return 0;
}
