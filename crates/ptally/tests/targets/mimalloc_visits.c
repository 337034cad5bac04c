/* Fills one of mimalloc's heaps, frees a part, prints what mi_heap_visit_blocks finds, and waits. */
#include <stdbool.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

typedef bool visitor(const void *heap, const void *area, void *block, size_t size, void *sums);
void *mi_heap_new(void);
void *mi_heap_malloc(void *heap, size_t size);
void mi_free(void *block);
bool mi_heap_visit_blocks(void *heap, bool each_block, visitor *visit, void *sums);

enum { BLOCKS = 120000 };
static void *blocks[BLOCKS];

struct sums {
    size_t blocks, bytes;
};

static bool add(const void *heap, const void *area, void *block, size_t size, void *argument) {
    struct sums *sums = argument;
    if (block)
        sums->blocks++, sums->bytes += size;
    return true;
}

int main(void) {
    void *heap = mi_heap_new();
    for (size_t i = 0; i < BLOCKS; i++) {
        size_t size = i % 5000 ? 8 + i * 7919 % 1000 : 200000 + 4 * i;
        blocks[i] = memset(mi_heap_malloc(heap, size), 1, size);
    }
    for (size_t i = 0; i < BLOCKS; i += 3)
        mi_free(blocks[i]);
    struct sums sums = {0, 0};
    mi_heap_visit_blocks(heap, true, add, &sums);
    char line[100];
    int length = snprintf(line, sizeof line, "{\"blocks\": %zu, \"used\": %zu}\n", sums.blocks,
                          sums.bytes);
    return write(1, line, length) != length || read(0, line, 1) < 0;
}
