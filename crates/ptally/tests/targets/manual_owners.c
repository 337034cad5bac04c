/* The program around the C examples of docs/reporters.md, which the test puts in two headers. */
#include <ptally.h>
#include <stdlib.h>

struct page {
    struct page *next;
    char bytes[4096 - sizeof(struct page *)];
};

static void *volatile kept;

static struct page *first_page(void *cache) { return cache; }

static void clone_function(const char *realm, const char *name) { kept = realm && name ? malloc(1000) : NULL; }

static void parse_manifest(void) { kept = malloc(3000); }

static void load_plugin(void) { parse_manifest(); }

#include "definitions.h"

int main(void) {
    const char *realm = "a.example", *name = "map";
    struct page *cache = calloc(1, sizeof *cache);
    load_plugin();
#include "statements.h"
    ptally_report_now();
    kept = cache;
    return 0;
}
