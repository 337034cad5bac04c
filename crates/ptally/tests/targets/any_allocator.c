/* Builds a heap of known size on whichever allocator it is given, and asks that allocator for its
 * own counter. Prints one line of JSON, then serves stdin: 'p' purges, 'c' starts threads that
 * churn the heap, 'x' corrupts freed blocks. Each answers with the line again. EOF ends it.
 * usage: any_allocator [huge]     "huge" asks for huge pages with madvise */
#define _GNU_SOURCE
#include <malloc.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/uio.h>
#include <unistd.h>

#define WEAK __attribute__((weak))
WEAK int mallctl(const char *, void *, size_t *, void *, size_t);
WEAK int MallocExtension_GetNumericProperty(const char *, size_t *);
WEAK void MallocExtension_ReleaseFreeMemory(void);
WEAK void mi_collect(int);
WEAK void __scudo_print_stats(void);

enum { THREADS = 4, BLOCKS = 12000, PASSING = 12000, SCUDO_PURGE = -101, HUGE_PAGE = 2 << 20 };

static struct block {
    char *at;
    size_t size;
} blocks[THREADS][BLOCKS];
static pthread_barrier_t built;
static int wants_huge_pages;

static size_t random_size(uint64_t *state, size_t index) {
    *state = *state * 6364136223846793005u + 1442695040888963407u;
    uint32_t r = *state >> 32;
    if (index % 1500 == 0)
        return (100 << 10) + (r >> 8) % (900 << 10);
    return 1 + (r >> 8) % (index % 100 == 0 ? 40000u : 64u << r % 7);
}

static void *allocate_known(size_t size, size_t index) {
    void *at = NULL;
    if (index % 37 != 1)
        at = index % 5 ? malloc(size) : calloc(1, size);
    else if (posix_memalign(&at, 64 << index % 7, size))
        abort();
    if (wants_huge_pages && index % 1500 == 0)
        madvise((void *)((uintptr_t)at & -(uintptr_t)HUGE_PAGE), 4 * HUGE_PAGE, MADV_HUGEPAGE);
    return memset(at, 0x5a, size);
}

static void release(struct block *block) {
    free(block->at);
    block->at = NULL;
}

/* Keeps two thirds of its first blocks, and none of the last. */
static void build(struct block *own) {
    uint64_t state = own - blocks[0];
    for (size_t i = 0; i < BLOCKS; i++) {
        own[i].size = random_size(&state, i);
        own[i].at = allocate_known(own[i].size, i);
    }
    for (size_t i = 0; i < BLOCKS; i++)
        if (i % 3 == 2 || i > BLOCKS * 3 / 4)
            release(&own[i]);
}

static void *build_and_end(void *own) {
    build(own);
    return NULL;
}

static void *build_and_idle(void *own) {
    build(own);
    pthread_barrier_wait(&built);
    for (;;)
        pause();
    return NULL;
}

/* A burst that is freed again, but for a last block that keeps the heap from shrinking. */
static void pass_through(struct block *last) {
    static void *passing[PASSING];
    for (size_t i = 0; i < PASSING; i++)
        passing[i] = allocate_known(3000, 2);
    release(last);
    *last = (struct block){allocate_known(3000, 2), 3000};
    for (size_t i = 0; i < PASSING; i++)
        free(passing[i]);
}

static void *churn(void *argument) {
    struct block *own = argument;
    for (uint64_t state = 1, i = 0;; i = (i + 1) % BLOCKS) {
        if (!own[i].at)
            continue;
        release(&own[i]);
        own[i].at = allocate_known(random_size(&state, i), i);
    }
    return NULL;
}

/* Overwrites the links in freed blocks with cycles and wild pointers. */
static void corrupt(void) {
    for (size_t i = 0; i < BLOCKS / 2; i += 3) {
        struct block *block = &blocks[0][i];
        if (block->at && block->size >= 8 && block->size < 1000)
            free(block->at);
        else
            block->at = NULL;
    }
    /* Through the kernel, since the allocator may have taken an emptied page away by now. */
    for (size_t i = 0; i < BLOCKS / 2; i += 3) {
        uintptr_t link = i % 2 ? (uintptr_t)blocks[0][i].at : ~i;
        struct iovec from = {&link, sizeof link}, to = {blocks[0][i].at, sizeof link};
        if (to.iov_base)
            process_vm_writev(getpid(), &from, 1, &to, 1, 0);
    }
}

static size_t counter(void) {
    size_t value = 0, size = sizeof value, epoch = 1;
    if (mallctl) {
        mallctl("epoch", NULL, NULL, &epoch, size);
        mallctl("stats.allocated", &value, &size, NULL, 0);
    } else if (MallocExtension_GetNumericProperty) {
        MallocExtension_GetNumericProperty("generic.current_allocated_bytes", &value);
    } else if (__scudo_print_stats) {
        /* Older releases lack mallinfo2. */
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
        value = mallinfo().uordblks;
    } else if (!mi_collect) {
        struct mallinfo2 info = mallinfo2();
        value = info.uordblks + info.hblkhd;
    }
    return value;
}

static void purge(void) {
    if (mallctl)
        mallctl("arena.4096.purge", NULL, NULL, NULL, 0);
    else if (MallocExtension_ReleaseFreeMemory)
        MallocExtension_ReleaseFreeMemory();
    else if (mi_collect)
        mi_collect(1);
    else if (__scudo_print_stats)
        mallopt(SCUDO_PURGE, 0);
    else
        malloc_trim(0);
}

int main(int argc, char **argv) {
    wants_huge_pages = argc > 1 && !strcmp(argv[1], "huge");
    counter(); /* Its first call may allocate. */
    pthread_t thread;
    pthread_barrier_init(&built, NULL, THREADS - 1);
    for (int i = 2; i < THREADS; i++)
        pthread_create(&thread, NULL, build_and_idle, blocks[i]);
    build(blocks[0]);
    pthread_barrier_wait(&built);
    pthread_create(&thread, NULL, build_and_end, blocks[1]);
    pthread_join(thread, NULL);
    for (size_t i = 1; i < BLOCKS; i += 6)
        release(&blocks[2][i]); /* Another thread's blocks. */
    pass_through(&blocks[0][0]);
    /* Its huge pages stay, but khugepaged makes no more between one ledger and the next. */
    prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0);

    size_t count = 0, requested = 0, usable = 0;
    for (int t = 0; t < THREADS; t++)
        for (struct block *block = blocks[t]; block < blocks[t] + BLOCKS; block++)
            if (block->at)
                count++, requested += block->size, usable += malloc_usable_size(block->at);

    char line[200], command = 0;
    do {
        if (command == 'p')
            purge();
        if (command == 'x')
            corrupt();
        for (int i = 2; command == 'c' && i < THREADS; i++)
            pthread_create(&thread, NULL, churn, blocks[i]);
        int length = snprintf(line, sizeof line,
                              "{\"blocks\":%zu,\"requested\":%zu,\"usable\":%zu,\"counter\":%zu}\n",
                              count, requested, usable, command == 'x' ? 0 : counter());
        if (write(1, line, length) != length)
            return 1;
    } while (read(0, &command, 1) == 1);
}
