/* Spreads untouched blocks over more than 2 GiB of addresses, and frees those near each multiple
 * of 1 GiB, where allocators' tables start a new leaf. Prints how many are left, and waits for EOF. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { BLOCKS = 9000, SIZE = 256 << 10, LEAF = 1 << 30, NEAR = 32 << 20 };

int main(void) {
    static char *blocks[BLOCKS];
    for (int i = 0; i < BLOCKS; i++)
        if (!(blocks[i] = malloc(SIZE)))
            return 1;
    int left = 0;
    for (int i = 0; i < BLOCKS; i++) {
        if (((uintptr_t)blocks[i] + NEAR) % LEAF < 2 * NEAR)
            free(blocks[i]);
        else
            *(volatile char *)blocks[i] = 1, left++;
    }
    dprintf(1, "%d\n", left);
    char ignored;
    return read(0, &ignored, 1) < 0;
}
