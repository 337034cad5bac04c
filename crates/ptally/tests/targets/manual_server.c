/* The server of the manual's examples: it keeps some blocks and works for a fifth of a second.
 * With "wait" it instead prints a block's address and waits for its input to end. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { SESSIONS = 1000, SESSION_BYTES = 4000, STEPS = 1000000 };

static void *sessions[SESSIONS];

static void *open_session(void) { return memset(malloc(SESSION_BYTES), 1, SESSION_BYTES); }

int main(int argc, char **argv) {
    for (int i = 0; i < SESSIONS; i++)
        sessions[i] = open_session();
    if (argc > 1 && !strcmp(argv[1], "wait")) {
        printf("%p\n", sessions[0]);
        fflush(stdout);
        return getchar() != EOF;
    }
    /* With "spin" it asks no clock: one sample in the vdso can make `pprof -disasm` find nothing. */
    for (int round = 0; argc > 1 && !strcmp(argv[1], "spin") ? round < 600 : clock() < CLOCKS_PER_SEC / 5; round++)
        for (volatile int step = 0; step < STEPS; step++)
            ;
    return 0;
}
