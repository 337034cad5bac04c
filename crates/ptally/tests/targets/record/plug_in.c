/* Built several times, so that the same addresses hold other names and frame sizes. */
#include <stdlib.h>

static void *volatile kept;

static void NAME(void) {
    volatile char frame[BYTES];
    frame[0] = 0;
    kept = malloc(BYTES + frame[0]);
}

void run(void) { NAME(); }
