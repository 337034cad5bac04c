/* A plug-in with an allocator of its own that has mimalloc's names under a prefix. Its entry points
 * call one another, and no header precedes its blocks. */
#include <stddef.h>
#include <string.h>
#include <sys/mman.h>

enum { PAGE = 4096, SLOT = 4 * PAGE };

void *some_mi_malloc_aligned(size_t size, size_t alignment) {
    if (size > SLOT - PAGE || alignment > PAGE)
        return NULL;
    char *slot = mmap(NULL, SLOT, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    mprotect(slot, PAGE, PROT_NONE);
    return slot + PAGE;
}

void *some_mi_malloc(size_t size) { return some_mi_malloc_aligned(size, 16); }

void some_mi_free(void *block) {
    if (block)
        madvise(block, SLOT - PAGE, MADV_DONTNEED);
}

void *some_mi_realloc(void *old, size_t size) {
    void *block = some_mi_malloc(size);
    if (block && old)
        memcpy(block, old, size);
    some_mi_free(old);
    return block;
}

static void *volatile kept;

void plug_in(void) {
    some_mi_free(some_mi_malloc(1000));
    kept = some_mi_realloc(some_mi_malloc(200), 2468);
}
