/* Spends half a second of CPU time, nearly all of it on the line marked below. */

#include <time.h>

volatile unsigned long sink;

static inline __attribute__((always_inline)) void mix(void) {
    for (int i = 0; i < 1000000; i++) sink = sink * 31 + 7; /* the hot line */
}

__attribute__((noinline)) void churn(void) { mix(); }

int main(void) {
    while (clock() < CLOCKS_PER_SEC / 2) {
        churn();
    }
    return 0;
}
