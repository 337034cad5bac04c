/* A job that grows in one direction at a time: each unit of work costs the same whatever the size.
 *
 * usage: scaled THREADS STACKS MAPPINGS HEAP_MIB ROUNDS HEAP_BLOCK_BYTES
 * Every thread makes ROUNDS passes over STACKS distinct call stacks, and on each replaces some
 * blocks. Before that, the main thread makes the mappings and fills the heap. */
#include <pthread.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

enum { DIGITS = 16, BLOCKS_PER_VISIT = 50, HELD = 256, MOST_THREADS = 256, PAGE = 4096 };
enum { HEADER = 8 };

static long stacks, rounds;

__attribute__((noinline)) static int visit(void **held, uint32_t stack) {
    for (uint32_t block = 0; block < BLOCKS_PER_VISIT; block++) {
        void **place = &held[(stack * BLOCKS_PER_VISIT + block) % HELD];
        size_t size = 24 + (stack + block * 37) % 400;
        free(*place);
        if (!(*place = malloc(size)))
            abort();
        memset(*place, 1, size);
    }
    return 1;
}

/* Spells out a stack's number in binary: the two calls have different return addresses. */
__attribute__((noinline)) static int spell(void **held, uint32_t stack, int digit) {
    volatile int visits;
    if (digit == DIGITS)
        visits = visit(held, stack);
    else if (stack >> (DIGITS - 1 - digit) & 1)
        visits = 2 + spell(held, stack, digit + 1);
    else
        visits = 3 * spell(held, stack, digit + 1);
    return visits != 0;
}

static void *run(void *unused) {
    void *held[HELD] = {0};
    for (long round = 0; round < rounds; round++)
        for (long stack = 0; stack < stacks; stack++)
            spell(held, stack, 0);
    return unused;
}

int main(int argc, char **argv) {
    static void *volatile kept;
    pthread_t threads[MOST_THREADS];
    int count = argc == 7 ? atoi(argv[1]) : 0;
    if (count < 1 || count > MOST_THREADS)
        return 2;
    stacks = atol(argv[2]), rounds = atol(argv[5]);
    for (long mapping = atol(argv[3]); mapping > 0; mapping--) {
        /* Neighbours differ in protection, or the kernel would join them. */
        int access = PROT_READ | PROT_WRITE | (mapping % 2 ? PROT_EXEC : 0);
        char *page = mmap(NULL, PAGE, access, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        if (page == MAP_FAILED)
            return 1;
        *page = 1;
    }
    for (long left = atol(argv[4]) << 20, size = atol(argv[6]); left > 0; left -= size + HEADER)
        kept = memset(malloc(size), 1, size);
    for (int i = 0; i < count; i++)
        pthread_create(&threads[i], NULL, run, NULL);
    for (int i = 0; i < count; i++)
        pthread_join(threads[i], NULL);
    return kept == &count;
}
