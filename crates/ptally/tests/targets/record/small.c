// Keeps one block, and ends at once.
#include <stdlib.h>

static void *volatile kept;

__attribute__((noinline)) static void keep(void) {
    kept = malloc(1000);
}

int main(void) {
    keep();
    return 0;
}
