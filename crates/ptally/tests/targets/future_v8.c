// Claims to hold a V8 of a release that does not exist, and does a little work.
#include <stdlib.h>
#include <time.h>

int v8_major __asm__("_ZN2v88internal7Version6major_E") = 99;
int v8_minor __asm__("_ZN2v88internal7Version6minor_E") = 1;

void work(void) {
    free(malloc(1 << 16));
    for (volatile int i = 0; i < 1000000; i++) {
    }
}

int main(void) {
    while (clock() < CLOCKS_PER_SEC / 2) {
        work();
    }
    return 0;
}
