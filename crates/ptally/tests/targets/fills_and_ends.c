/* Fills 19 MiB of small blocks as fast as it can, and ends with all of them live. */
#include <stdlib.h>
#include <string.h>

enum { BLOCK = 1024, BLOCKS = 19 * 1024 };

static void *volatile blocks[BLOCKS];

int main(void) {
    for (int i = 0; i < BLOCKS; i++) {
        void *block = malloc(BLOCK);
        if (!block)
            return 1;
        blocks[i] = memset(block, 1, BLOCK);
    }
    return 0;
}
