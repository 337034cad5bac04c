/* A cache of map tiles whose size depends on whom you ask. It prints what it asked for, what its
 * allocator says is in use, and what the kernel says is resident. docs/bigger-than-its-heap.md
 * explains the differences.
 * usage: tiles [fixed]     "fixed" applies the two changes that the guide arrives at */
#include <malloc.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* jemalloc's way to its counters; null under any other allocator. */
__attribute__((weak)) int mallctl(const char *, void *, size_t *, void *, size_t);
__attribute__((weak)) void __scudo_print_stats(void);

enum { TILES = 672, PIXEL_BYTES = 256 * 256 * 4, PLACES = 6000, WORDS_PER_PLACE = 8, TEXT_BYTES = 496 };

struct tile_header {
    long zoom, x, y, loaded_at;
};

static struct tile_header *headers[TILES];
static char *pixels[TILES], *words[PLACES * WORDS_PER_PLACE], *names[PLACES];
static size_t requested;

static void *filled(void *block, size_t size) {
    if (!block)
        abort();
    requested += size;
    return memset(block, 1, size);
}

/* The header and the pixels share one block, a little over 256 KiB. */
static void load_tile(int tile) {
    size_t size = sizeof(struct tile_header) + PIXEL_BYTES;
    headers[tile] = filled(malloc(size), size);
    pixels[tile] = (char *)(headers[tile] + 1);
}

static void load_tile_apart(int tile) {
    headers[tile] = filled(malloc(sizeof(struct tile_header)), sizeof(struct tile_header));
    pixels[tile] = filled(malloc(PIXEL_BYTES), PIXEL_BYTES);
}

static void load_map(int apart) {
    for (int tile = 0; tile < TILES; tile++)
        (apart ? load_tile_apart : load_tile)(tile);
}

static void parse_word(int word) {
    words[word] = filled(malloc(TEXT_BYTES), TEXT_BYTES);
}

static void keep_name(int place) {
    names[place] = filled(malloc(TEXT_BYTES), TEXT_BYTES);
}

/* Each name that is kept lands among words that are freed, unless the names come first. */
static void index_places(int names_first) {
    for (int place = 0; names_first && place < PLACES; place++)
        keep_name(place);
    for (int word = 0; word < PLACES * WORDS_PER_PLACE; word++) {
        parse_word(word);
        if (!names_first && word % WORDS_PER_PLACE == 0)
            keep_name(word / WORDS_PER_PLACE);
    }
    for (int word = 0; word < PLACES * WORDS_PER_PLACE; word++) {
        free(words[word]);
        requested -= TEXT_BYTES;
    }
}

static size_t allocator_counter(void) {
    size_t allocated = 0, epoch = 1, size = sizeof allocated;
    if (mallctl) {
        mallctl("epoch", NULL, NULL, &epoch, size);
        mallctl("stats.allocated", &allocated, &size, NULL, 0);
        return allocated;
    }
    /* glibc counts its large blocks apart; scudo uses that field for all that it mapped. */
    struct mallinfo2 info = mallinfo2();
    return info.uordblks + (__scudo_print_stats ? 0 : info.hblkhd);
}

static size_t resident_kib(void) {
    size_t kib = 0;
    char line[256];
    FILE *status = fopen("/proc/self/status", "r");
    while (status && fgets(line, sizeof line, status))
        sscanf(line, "VmRSS: %zu", &kib);
    if (status)
        fclose(status);
    return kib;
}

int main(int argc, char **argv) {
    int fixed = argc > 1 && !strcmp(argv[1], "fixed");
    load_map(fixed);
    index_places(fixed);
    printf("requested %zu MiB, allocator %zu MiB, RSS %zu MiB\n", (requested + (1 << 19)) >> 20,
           (allocator_counter() + (1 << 19)) >> 20, (resident_kib() + (1 << 9)) >> 10);
}
