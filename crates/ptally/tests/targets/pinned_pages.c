// One call site keeps a small block on each page; another keeps more bytes, packed densely.
// The program prints what it knows as JSON and exits with both still live.
#include <malloc.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { PAGES = 8000, SMALL = 50, FILLER = 4024, DENSE_COUNT = 20000, DENSE = 1000 };
enum { UNTOUCHED = 64 << 20 };

static void *fillers[PAGES];
static size_t requested, usable;

static void *counted(void *block, size_t size) {
    requested += size;
    usable += malloc_usable_size(block);
    return block;
}

void keep_sparse(void) { memset(counted(malloc(SMALL), SMALL), 1, SMALL); }
void keep_dense(void) { memset(counted(malloc(DENSE), DENSE), 1, DENSE); }
void keep_untouched(void) { counted(malloc(UNTOUCHED), UNTOUCHED); }

int main(void) {
    static char output[256];
    setvbuf(stdout, output, _IOFBF, sizeof output);
    for (int i = 0; i < DENSE_COUNT; i++) keep_dense();
    for (int i = 0; i < PAGES; i++) {
        fillers[i] = memset(malloc(FILLER), 1, FILLER);
        keep_sparse();
    }
    keep_untouched();
    for (int i = 0; i < PAGES; i++) free(fillers[i]);
    struct mallinfo2 info = mallinfo2();
    printf("{\"requested\": %zu, \"usable\": %zu, \"counter\": %zu, \"untouched\": %d, "
           "\"dense\": %d, \"pinned\": %d}\n",
           requested, usable, info.uordblks + info.hblkhd, UNTOUCHED, DENSE_COUNT * DENSE,
           PAGES * FILLER);
    return 0;
}
