// A fragmented heap whose contents are known, for the ledger's tests.
//
//   known_heap THREADS BLOCKS [fast | shuffled | sbrk | no-brk | corrupt | fork]
//
// Each thread, and the main one, allocates BLOCKS blocks and frees most of them. The program then
// prints what it knows as JSON. After a line on stdin it trims the heap and prints the RSS lost.
#define _GNU_SOURCE
#include <fcntl.h>
#include <malloc.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <unistd.h>

enum { MIB = 1 << 20, RAW_BYTES = 3 * MIB, UNTOUCHED_BYTES = 64 * MIB };

static size_t block_count, usable_bytes, live_blocks;
static const char *variant = "";
static pthread_barrier_t filled;

static int is(const char *name) { return strcmp(variant, name) == 0; }

static void *keep(void *block) {
    __atomic_add_fetch(&usable_bytes, malloc_usable_size(block), __ATOMIC_RELAXED);
    __atomic_add_fetch(&live_blocks, 1, __ATOMIC_RELAXED);
    return block;
}

static void *written(void *block, size_t size) { return memset(block, 0x5a, size); }

static size_t next_random(uint64_t *state) {
    *state = *state * 6364136223846793005u + 1442695040888963407u;
    return *state >> 33;
}

static void *anonymous(void *at, size_t size) {
    return mmap(at, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
}

static void fill(void) {
    uint64_t state = 1;
    int small = is("fast") || is("shuffled");
    void **blocks = anonymous(NULL, block_count * sizeof *blocks);
    for (size_t i = 0; i < block_count; i++) {
        size_t size = small ? 16 + next_random(&state) % 100 : 136 + next_random(&state) % 1400;
        blocks[i] = written(malloc(size), size);
        if (is("sbrk") && i == block_count / 2) written(sbrk(MIB), MIB);
    }
    for (size_t i = block_count; is("shuffled") && i > 1; i--) {
        size_t other = next_random(&state) % i;
        void *swapped = blocks[other];
        blocks[other] = blocks[i - 1];
        blocks[i - 1] = swapped;
    }
    // The first half keeps one block in four, the second half one in 500.
    for (size_t i = 0; i < block_count; i++) {
        size_t one_in = i < block_count / 2 ? 4 : 500;
        if (i % one_in == 0 || i + 1 == block_count) keep(blocks[i]);
        else free(blocks[i]);
    }
    // Taken back from the fastbins and never written, these still hold their links.
    for (size_t i = 0; small && i < block_count / 50; i++) keep(malloc(40));
    if (is("corrupt")) memset((char *)blocks[block_count / 8 * 2] - 8, 0x77, 8);
    munmap(blocks, block_count * sizeof *blocks);
}

static void *worker(void *unused) {
    prctl(PR_SET_NAME, "filler");
    fill();
    pthread_barrier_wait(&filled);
    for (;;) pause();
    return unused;
}

// Reads RSS without allocating.
static size_t resident_bytes(void) {
    char text[4096] = "";
    int file = open("/proc/self/smaps_rollup", O_RDONLY);
    if (read(file, text, sizeof text - 1) < 0) exit(1);
    close(file);
    return strtoull(strstr(text, "Anonymous:") + strlen("Anonymous:"), NULL, 10) * 1024;
}

int main(int argc, char **argv) {
    static char output[4096];
    if (argc < 3) return 2;
    int threads = atoi(argv[1]);
    block_count = strtoull(argv[2], NULL, 10);
    if (argc > 3) variant = argv[3];
    setvbuf(stdout, output, _IOLBF, sizeof output);
    prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY);

    keep(written(malloc(5 * MIB), 5 * MIB));
    // A mapping of unknown owner between two of malloc's, which starts like one of them.
    size_t *raw = written(anonymous(NULL, RAW_BYTES), RAW_BYTES);
    raw[0] = 0;
    raw[1] = MIB | 2;
    keep(written(memalign(1 << 16, 2 * MIB), 2 * MIB));
    keep(malloc(UNTOUCHED_BYTES));
    if (is("no-brk")) anonymous((char *)(((uintptr_t)sbrk(0) + 2 * MIB) & -(uintptr_t)MIB), 1);

    pthread_barrier_init(&filled, NULL, threads + 1);
    for (int i = 0; i < threads; i++) {
        pthread_t thread;
        pthread_create(&thread, NULL, worker, NULL);
    }
    fill();
    pthread_barrier_wait(&filled);
    if (is("fork") && fork() == 0) {
        prctl(PR_SET_PDEATHSIG, 9);
        for (;;) pause();
    }

#ifndef __GLIBC__
    struct { int uordblks, hblkhd, fsmblks; } info = {0};
#elif __GLIBC_PREREQ(2, 33)
    struct mallinfo2 info = mallinfo2();
#else
    struct mallinfo info = mallinfo();
#endif
    printf("{\"usable\": %zu, \"blocks\": %zu, \"counter\": %zu, \"fast\": %zu, \"raw\": %d, "
           "\"raw_address\": %zu, \"untouched\": %d}\n",
           usable_bytes, live_blocks, (size_t)info.uordblks + (size_t)info.hblkhd,
           (size_t)info.fsmblks, RAW_BYTES, (size_t)raw, UNTOUCHED_BYTES);
    for (char byte; read(0, &byte, 1) == 1;) {
        size_t before = resident_bytes();
#ifdef __GLIBC__
        malloc_trim(0);
#endif
        printf("%zu\n", before - resident_bytes());
    }
    return 0;
}
