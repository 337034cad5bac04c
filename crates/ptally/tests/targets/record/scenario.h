/* Lets one program hold many scenarios; the first argument names the one to run. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CHECK(condition)                                                                           \
    ((condition) ? (void)0 : (fprintf(stderr, "line %d: %s\n", __LINE__, #condition), abort()))
#define SCENARIO(name)                                                                             \
    if (argc > 1 && strcmp(argv[1], #name) == 0)                                                   \
        return name(), 0;

static void *volatile kept;

__attribute__((unused)) static void leak(size_t size) { kept = malloc(size); }

/* Tells the test where we are, and waits for its go-ahead. */
__attribute__((unused)) static void meet(const char *word) {
    puts(word);
    fflush(stdout);
    getchar();
}
