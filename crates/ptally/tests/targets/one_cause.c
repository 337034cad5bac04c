/* Programs with one cause of a large RSS each. `one_cause SCENARIO fixed` is the same program with
 * the blamed code mended. It prints its highest RSS in KiB as it ends. The clock sets how much
 * has leaked, so a busy machine does not. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

enum { KIB = 1024, MIB = 1024 * KIB, STEPS = 400, MICROSECONDS_A_STEP = 4000 };

static int is_fixed;
static void *volatile kept;

static void *xmalloc(size_t size) { return memset(malloc(size), 1, size); }
static void keep(void *block) { is_fixed ? free(block) : (void)(kept = block); }

static void copy_header(size_t size) { keep(xmalloc(size)); }
static void copy_cookie(size_t size) { keep(xmalloc(size)); }
static void copy_query(size_t size) { keep(xmalloc(size)); }
static void copy_body(size_t size) { keep(xmalloc(size)); }
static void copy_reply(size_t size) { keep(xmalloc(size)); }

static void handle_request(size_t size) {
    copy_header(size);
    copy_cookie(size);
    copy_query(size);
    copy_body(size);
    copy_reply(size);
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1e6 + time.tv_nsec / 1e3;
}

/* A quarter of each block is written. */
static void open_stream(size_t size) { keep(memset(malloc(16 * size), 1, 4 * size)); }

static void serve(void (*handle)(size_t)) {
    double start = now();
    for (int step = 0; step < STEPS; step++) {
        while (now() - start < step * MICROSECONDS_A_STEP)
            usleep(1000);
        handle(16 * KIB);
    }
}

/* Its blocks are freed together, and the allocator keeps their pages until the exit. */
static void load_table(void) {
    enum { ROWS = 48 * KIB };
    static void *rows[ROWS];
    for (int row = 0; row < ROWS; row++) {
        rows[row] = xmalloc(1000); // the table
        if (is_fixed)
            free(rows[row]);
    }
    kept = xmalloc(1000);
    for (int row = 0; row < ROWS && !is_fixed; row++)
        free(rows[row]);
}

static void map_buffer(void) {
    size_t size = is_fixed ? MIB : 48 * MIB;
    kept = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    memset(kept, 1, size);
}

static void reserve(void) {
    kept = malloc(200 * MIB);
    kept = mmap(NULL, 200 * MIB, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
}

static void print_peak(void) {
    char line[256];
    FILE *status = fopen("/proc/self/status", "r");
    while (fgets(line, sizeof line, status))
        if (strncmp(line, "VmHWM:", 6) == 0)
            printf("%ld\n", atol(line + 6));
    fclose(status);
}

int main(int argc, char **argv) {
    is_fixed = argc > 2;
    if (strcmp(argv[1], "leak") == 0)
        serve(handle_request);
    else if (strcmp(argv[1], "sparse") == 0)
        serve(open_stream);
    else if (strcmp(argv[1], "paths") == 0)
        for (int request = 0; request < 640; request++)
            handle_request(16 * KIB);
    else if (strcmp(argv[1], "table") == 0)
        load_table();
    else if (strcmp(argv[1], "rest") == 0)
        load_table(), usleep(900 * 1000);
    else if (strcmp(argv[1], "mapping") == 0)
        map_buffer();
    else
        reserve();
    print_peak();
}
