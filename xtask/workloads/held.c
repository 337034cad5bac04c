// usage: held BLOCKS list|tree|table
// Holds that many blocks of 104 bytes from a global. Built with LeakSanitizer, it prints the seconds
// that one of its scans takes. Otherwise it prints an empty line and waits for its input to end.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

struct node {
    struct node *left, *right;
    long value[11];
};

struct node *root;
struct node **table;

int __lsan_do_recoverable_leak_check(void) __attribute__((weak));

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

int main(int argc, char **argv) {
    if (argc != 3) return 2;
    size_t count = strtoul(argv[1], NULL, 10);
    table = malloc(count * sizeof *table);
    for (size_t i = 0; i < count; i++) {
        table[i] = calloc(1, sizeof **table);
        table[i]->value[0] = i;
    }
    // Only the list is in the order of its addresses.
    int is_list = !strcmp(argv[2], "list"), is_tree = !strcmp(argv[2], "tree");
    for (size_t i = count - 1; i > 0 && !is_list; i--) {
        size_t other = random() % (i + 1);
        struct node *swapped = table[i];
        table[i] = table[other];
        table[other] = swapped;
    }
    for (size_t i = 1; i < count; i++) {
        if (is_list) table[i - 1]->right = table[i], table[i]->left = table[i - 1];
        if (is_tree) *(i % 2 ? &table[(i - 1) / 2]->left : &table[(i - 1) / 2]->right) = table[i];
    }
    if (is_list || is_tree) {
        root = table[0];
        free(table);
        table = NULL;
    }
    if (__lsan_do_recoverable_leak_check) {
        double start = now();
        __lsan_do_recoverable_leak_check();
        printf("%f\n", now() - start);
        fflush(stdout);
        _exit(0);
    }
    puts("");
    fflush(stdout);
    while (getchar() != EOF) {}
    return 0;
}
