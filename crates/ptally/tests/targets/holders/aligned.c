// Holds a block at a multiple of 1 GiB, where one in a hundred small heaps has one by chance.
#include <malloc.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

char *g_aligned;

int main(void) {
    g_aligned = aligned_alloc(1 << 30, 1 << 20);
    memset(g_aligned, 0, 1 << 20);
    printf("{\"globals/g_aligned\": %zu}\n", malloc_usable_size(g_aligned));
    fflush(stdout);
    char letter;
    return (int)read(0, &letter, 1);
}
