/* Allocates through one allocator's own functions, chosen with -DJEMALLOC, -DMIMALLOC or -DTCMALLOC.
 * keep_blocks leaves 1,000 blocks of 300 bytes; drop_blocks leaves none. */
#include <stddef.h>

#if defined JEMALLOC
void *mallocx(size_t, int), *rallocx(void *, size_t, int);
void sdallocx(void *, size_t, int);
#define ALLOCATE(size) mallocx(size, 0)
#define RESIZE(block, size) rallocx(block, size, 0)
#define RELEASE(block, size) sdallocx(block, size, 0)
#elif defined MIMALLOC
void *mi_malloc(size_t), *mi_realloc(void *, size_t);
void mi_free(void *);
#define ALLOCATE mi_malloc
#define RESIZE mi_realloc
#define RELEASE(block, size) mi_free(block)
#else
void *tc_malloc(size_t), *tc_realloc(void *, size_t);
void tc_free_sized(void *, size_t);
#define ALLOCATE tc_malloc
#define RESIZE tc_realloc
#define RELEASE tc_free_sized
#endif

enum { BLOCKS = 1000 };
static void *volatile blocks[BLOCKS];

static void drop_blocks(void) {
    for (int i = 0; i < BLOCKS; i++)
        blocks[i] = ALLOCATE(5000);
    for (int i = 0; i < BLOCKS; i++)
        RELEASE(blocks[i], 5000);
}

static void keep_blocks(void) {
    for (int i = 0; i < BLOCKS; i++)
        blocks[i] = RESIZE(ALLOCATE(20), 300);
}

int main(void) {
    keep_blocks();
    drop_blocks();
}
