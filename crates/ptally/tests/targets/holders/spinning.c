// Runs without end, with the only pointer to a large block in a register, and leaks a smaller one.
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

static volatile uintptr_t disguised, lost;

static void allocate(void) {
    disguised = ~(uintptr_t)calloc(1, 4 << 20);
    lost = ~(uintptr_t)calloc(1, 1 << 20);
}

static void wipe_stack(void) {
    volatile char below[1 << 14];
    for (size_t i = 0; i < sizeof below; i++) below[i] = 0;
}

int main(void) {
    allocate();
    puts("ready");
    fflush(stdout);
    wipe_stack();
    volatile char *block = (char *)~disguised;
    for (;;) block[0]++;
}
