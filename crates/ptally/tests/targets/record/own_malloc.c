/* A program with an allocator built in. */
#include <stddef.h>
#include <string.h>

void *malloc(size_t size) {
    static _Alignas(16) char arena[1 << 20];
    static size_t used;
    void *block = arena + used;
    used += (size + 15) & ~(size_t)15;
    return block;
}

void free(void *block) { (void)block; }

int main(void) { free(strdup("text")); }
