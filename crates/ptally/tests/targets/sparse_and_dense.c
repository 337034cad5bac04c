/* keep_sparse keeps one small block in each 4 KiB of blocks that are freed. keep_dense keeps 16
 * times as many bytes, packed. */
#include <stdlib.h>
#include <string.h>

enum { PAGES = 4000, SMALL = 240, PER_PAGE = 16, DENSE = 16 * SMALL };

static void *volatile kept, *passing[PAGES * PER_PAGE];

static void keep_sparse(void) {
    kept = memset(malloc(SMALL), 1, SMALL);
}

static void keep_dense(void) {
    kept = memset(malloc(DENSE), 1, DENSE);
}

int main(void) {
    for (int i = 0; i < PAGES; i++)
        keep_dense();
    for (int i = 0; i < PAGES * PER_PAGE; i++)
        if (i % PER_PAGE == 0)
            keep_sparse();
        else
            passing[i] = memset(malloc(SMALL), 1, SMALL);
    for (int i = 0; i < PAGES * PER_PAGE; i++)
        free(passing[i]);
}
