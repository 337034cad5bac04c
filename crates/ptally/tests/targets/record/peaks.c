/* Programs whose highest RSS, or highest heap, is known and does not last. */
#define _GNU_SOURCE
#include "scenario.h"
#include <malloc.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#define MIB (1 << 20)

static void *filled(size_t size) { return kept = memset(malloc(size), 1, size); }
static void steady(void) { filled(20 * MIB); }
static void one_block(void) { free(filled(120 * MIB)); }

static void many_blocks(void) {
    void **last = NULL;
    for (int i = 0; i < 600000; i++) {
        void **block = filled(100);
        *block = last;
        last = block;
    }
    while (last) {
        void **before = *last;
        free(last);
        last = before;
    }
    malloc_trim(0);
}

static void one_mapping(void) {
    void *pages = mmap(NULL, 90 * MIB, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    munmap(memset(pages, 1, 90 * MIB), 90 * MIB);
}

/* Prints the kernel's peak in bytes. The heap's peak comes earlier, and is never touched. */
static void around(void (*burst)(void)) {
    struct rusage usage;
    steady();
    free(kept = malloc(500 * MIB));
    meet("steady");
    burst();
    getrusage(RUSAGE_SELF, &usage);
    printf("%ld\n", usage.ru_maxrss * 1024);
}

static void block_burst(void) { around(one_block); }
static void small_burst(void) { around(many_blocks); }
static void mapping_burst(void) { around(one_mapping); }

static void child_ends(int signal) {
    struct rusage usage;
    if (fork() == 0) {
        free(filled(30 * MIB));
        if (signal)
            raise(signal);
        exit(0);
    }
    wait3(NULL, 0, &usage);
    printf("%ld\n", usage.ru_maxrss * 1024);
}

static void child_exits(void) { child_ends(0); }
static void child_is_killed(void) { child_ends(SIGKILL); }

/* Goes on in a child, once the parent has freed `block` and ended. */
static void fork_away(void *block) {
    int parent_lives[2];
    char byte;
    CHECK(pipe(parent_lives) == 0);
    if (fork() != 0) {
        free(block);
        exit(0);
    }
    close(parent_lives[1]);
    CHECK(read(parent_lives[0], &byte, 1) == 0);
}

static void *table(void) { return malloc(200 * MIB); }
static void *draft(void) { return malloc(40 * MIB); }

static void becomes_daemon(void) {
    void *loaded = table(), *dropped = draft();
    fork_away(loaded);
    fork_away(NULL);
    free(dropped);
    leak(100 * MIB);
}

static void flat(void) {
    static void *ring[1000];
    for (int i = 0; i < 1000000; i++) {
        free(ring[i % 1000]);
        ring[i % 1000] = malloc(1000);
    }
}

static void forks_to_exec(void) {
    filled(64 * MIB);
    for (int i = 0; i < 3; i++) {
        if (fork() == 0)
            execl("/bin/true", "true", NULL);
        wait(NULL);
    }
}

static void grows_and_ends(void) {
    steady();
    meet("steady");
    filled(100 * MIB);
    puts("grown");
}

static void last_burst(void) {
    for (int i = 0; i < 80000; i++)
        kept = memset(malloc(1000), 1, 1000);
}

static void is_killed(void) {
    steady();
    meet("steady");
    last_burst();
    raise(SIGKILL);
}

static void worker_is_killed(void) {
    if (fork() == 0)
        is_killed();
    wait(NULL);
}

static void grows_until_killed(void) {
    struct rusage usage;
    for (int i = 0; i < 3; i++) {
        if (fork() == 0)
            execl("/usr/bin/env", "env", "true", NULL);
        wait(NULL);
    }
    if (fork() == 0) {
        filled(100 * MIB);
        meet("steady");
        filled(2 * MIB);
        raise(SIGKILL);
    }
    wait3(NULL, 0, &usage);
    printf("%ld\n", usage.ru_maxrss * 1024);
}

static void shrinks_and_is_killed(void) {
    void *block = filled(60 * MIB);
    meet("steady");
    free(block);
    raise(SIGKILL);
}

#ifdef WITH_TABLE
static char scratch[60 * MIB] __attribute__((aligned(1 << 16)));

static void never_touched(void) { kept = malloc(200 * MIB); }

static void variables(int are_kept) {
    steady();
    never_touched();
    meet("steady");
    kept = memset(scratch, 1, sizeof scratch);
    if (!are_kept)
        madvise(scratch, sizeof scratch, MADV_DONTNEED);
    puts("done");
}

static void variables_burst(void) { variables(0); }
static void variables_stay(void) { variables(1); }
#endif

int main(int argc, char **argv) {
    SCENARIO(block_burst)
    SCENARIO(small_burst)
    SCENARIO(mapping_burst)
    SCENARIO(child_exits)
    SCENARIO(child_is_killed)
    SCENARIO(becomes_daemon)
    SCENARIO(flat)
    SCENARIO(forks_to_exec)
    SCENARIO(grows_and_ends)
    SCENARIO(is_killed)
    SCENARIO(worker_is_killed)
    SCENARIO(grows_until_killed)
    SCENARIO(shrinks_and_is_killed)
#ifdef WITH_TABLE
    SCENARIO(variables_burst)
    SCENARIO(variables_stay)
#endif
    return 2;
}
