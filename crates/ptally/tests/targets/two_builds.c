/* Keeps a known number of bytes from each of three functions, and prints "ready".
 * -DLATER is a later build: its code lies elsewhere, it keeps more, and one function is new.
 * With an argument it then waits for a line, keeps 8 MiB more, and waits again. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define MIB (1 << 20)

static void *volatile kept;

static void keep(size_t bytes) {
    for (size_t done = 0; done < bytes; done += 4096)
        kept = memset(malloc(4096), 1, 4096);
}

#ifdef LATER
#define CACHE_MIB 12
static void open_journal(void) { keep(1 * MIB); }
#else
#define CACHE_MIB 4
#endif

static void load_settings(void) { keep(2 * MIB); }
static void fill_cache(void) { keep(CACHE_MIB * MIB); }

static void pause_for_a_line(void) {
    puts("ready");
    fflush(stdout);
    getchar();
}

int main(int argc, char **argv) {
    (void)argv;
#ifdef LATER
    open_journal();
#endif
    load_settings();
    fill_cache();
    if (argc > 1) {
        pause_for_a_line();
        keep(8 * MIB);
        pause_for_a_line();
    }
    return 0;
}
