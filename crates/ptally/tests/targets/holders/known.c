// Holds known bytes from each kind of root, and leaks some. It prints each root's usable bytes as
// JSON and waits for its input: a line makes the list grow, and the end makes it exit.
#define _GNU_SOURCE
#include <malloc.h>
#include <pthread.h>
#include <semaphore.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

struct node {
    struct node *next, *previous;
    char *payload;
};

struct state {
    long count;
    char *index;
    struct node *recent;
};

struct node *g_list;
char *g_table[500];
struct state g_state;
char *g_interior;
char **g_left, **g_right;
char **g_mapping;
__thread char *t_buffer;

static size_t taken, leaked_requested, leaked_blocks;
static sem_t started;

static void *take(size_t size) {
    void *block = malloc(size);
    memset(block, 0, malloc_usable_size(block));
    taken += malloc_usable_size(block);
    return block;
}

static void report(const char *root) {
    printf("\"%s\": %zu, ", root, taken);
    taken = 0;
}

static struct node *prepend(struct node *list, int count, size_t payload) {
    for (int i = 0; i < count; i++) {
        struct node *node = take(sizeof *node);
        node->payload = take(payload);
        strcpy(node->payload, "swordfish");
        node->next = list;
        if (list) list->previous = node;
        list = node;
    }
    return list;
}

// This runs on a thread that ends, so that no stack or register keeps a pointer.
static void *leak(void *unused) {
    // cppcheck-suppress leakReturnValNotUsed
    for (int i = 0; i < 300; i++) take(1000);
    for (int i = 0; i < 50; i++) prepend(NULL, 4, 2000);
    leaked_requested = 300 * 1000 + 200 * (sizeof(struct node) + 2000);
    leaked_blocks = 700;
    return unused;
}

static void *fill_globals(void *unused) {
    g_list = prepend(NULL, 10000, 200);
    report("globals/g_list");
    for (int i = 0; i < 500; i++) g_table[i] = take(600 + 8 * i);
    report("globals/g_table");
    g_state.index = take(300000);
    report("globals/g_state/index");
    g_state.recent = prepend(NULL, 1000, 100);
    report("globals/g_state/recent");
    g_interior = (char *)take(200000) + 12345;
    report("globals/g_interior");
    g_left = take(50000);
    report("globals/g_left");
    g_right = take(70000);
    report("globals/g_right");
    g_left[3] = g_right[5] = take(900000);
    report("shared");
    g_mapping = mmap(NULL, 1 << 20, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    g_mapping[1000] = take(400000);
    report("globals/[shared memory]");
    return unused;
}

static void *work(void *unused) {
    pthread_setname_np(pthread_self(), "worker");
    t_buffer = take(500000);
    report("threads/worker/t_buffer");
    char *volatile local = take(600000);
    report("threads/worker/stack");
    // A node of a global's list is that global's, though the whole list can be reached from here.
    struct node *volatile cursor = g_list->next->next;
    sem_post(&started);
    while (local && cursor) pause();
    return unused;
}

// The thread's stack is unmapped afterwards.
static void run(void *(*function)(void *)) {
    const size_t size = 1 << 20;
    void *stack = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstack(&attributes, stack, size);
    pthread_t thread;
    pthread_create(&thread, &attributes, function, NULL);
    pthread_join(thread, NULL);
    mmap(stack, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
}

int main(void) {
    printf("{");
    run(fill_globals);
    run(leak);
    report("unreachable");
    pthread_t worker;
    sem_init(&started, 0, 0);
    pthread_create(&worker, NULL, work, NULL);
    sem_wait(&started);
    printf("\"leaked\": [%zu, %zu]}\n", leaked_requested, leaked_blocks);
    fflush(stdout);
    for (char letter; read(0, &letter, 1) == 1;) {
        g_list = prepend(g_list, 20000, 200);
        printf("%zu\n", taken);
        fflush(stdout);
    }
    return 0;
}
