/* A made-up runtime with two realms, whose every size is known. It uses all of ptally.h.
 * Arguments name faulty reporters to add. It prints "done" as its last act. */
#define _GNU_SOURCE
#include "ptally.h"
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

enum { BUILTINS = 40, BUILTIN_SIZE = 1000, CLONE_SIZE = 300, CODE_AREA = 1 << 20 };

struct realm {
    ptally_owner client, self_hosted, client_jit, self_hosted_jit;
    void *clones[BUILTINS];
};

static char *code_area;
static size_t code_used;
static void *cache[4], *lost[3], *bulk[20000];

static ptally_owner owner_in(const char *realm, const char *part) {
    char path[100];
    snprintf(path, sizeof path, "js/realm(%s)/%s", realm, part);
    return ptally_owner_named(path);
}

static struct realm new_realm(const char *name) {
    return (struct realm){owner_in(name, "client"), owner_in(name, "self-hosted"),
                          owner_in(name, "jit/client"), owner_in(name, "jit/self-hosted"), {0}};
}

static char *compile(ptally_owner owner, size_t size, const char *name) {
    char *code = code_area + code_used;
    code_used += size;
    memset(code, 0, size);
    ptally_range_name(code, size, owner, name);
    return code;
}

/* The first call of a built-in clones it into the realm, in the middle of the client's work. */
static void call_builtin(struct realm *realm, int index) {
    if (!realm->clones[index]) {
        ptally_owner outer = ptally_scope_enter(realm->self_hosted);
        realm->clones[index] = malloc(CLONE_SIZE);
        ptally_scope_leave(outer);
        if (index % 10 == 0) compile(realm->self_hosted_jit, 512, "builtin");
    }
}

static void *run_client(struct realm *realm, int calls) {
    ptally_owner outer = ptally_scope_enter(realm->client);
    void *last = NULL;
    for (int call = 0; call < calls; call++) {
        call_builtin(realm, call % BUILTINS);
        last = malloc(100);
    }
    ptally_scope_leave(outer);
    return last;
}

static void *free_elsewhere(void *block) {
    free(block);
    return NULL;
}

/* Generated code that sets up a frame and calls the function in its second argument. */
static void call_through_generated_code(ptally_owner owner) {
#ifdef __x86_64__
    static const unsigned char stub[] = {0x55, 0x48, 0x89, 0xe5, 0xff, 0xd6, 0x5d, 0xc3};
#else
    static const uint32_t stub[] = {0xa9bf7bfd, 0x910003fd, 0xd63f0020, 0xa8c17bfd, 0xd65f03c0};
#endif
    char *code = compile(owner, 2000, "hot loop");
    memcpy(code, stub, sizeof stub);
    __builtin___clear_cache(code, code + sizeof stub);
    free(((void *(*)(size_t, void *(*)(size_t)))code)(77777, malloc));
}

static void *take_from_pool(ptally_heap pool, char *block, size_t size) {
    ptally_allocated(pool, block, size);
    return block;
}

static void use_pools(void) {
    ptally_heap pool = ptally_pool_named("nodes");
    ptally_owner outer = ptally_scope_enter(ptally_owner_named("parser/spare"));
    char *chunk = malloc(64000);
    ptally_scope_enter(ptally_owner_named("parser/nodes"));
    for (int node = 0; node < 100; node++) take_from_pool(pool, chunk + node * 64, 64);
    ptally_scope_leave(outer);
    ptally_freed(pool, chunk + 64);
    ptally_pool_cleared(pool, chunk + 90 * 64, 10 * 64);
    take_from_pool(ptally_pool_named("strings"), malloc(900), 500);
}

static void report_cache(ptally_sink sink, void *context) {
    size_t bytes = 0;
    for (int entry = 0; entry < 4; entry++) bytes += ptally_claim(sink, cache[entry], 5000);
    ptally_report(sink, context, PTALLY_HEAP, bytes, "Cached pages.");
    /* No claims: a breakdown of the scopes above these paths. */
    ptally_report(sink, "db/counted", PTALLY_HEAP, 3000, "From a counter.");
    ptally_report(sink, "db/journal", PTALLY_NON_HEAP, 4096, "The journal.");
}

static void report_faultily(ptally_sink sink, void *fault) {
    if (strstr(fault, "hangs")) {
        ptally_report(sink, "half/done", PTALLY_HEAP, 10, NULL);
        for (;;) pause();
    } else if (!strcmp(fault, "stalls")) {
        while (getchar() != EOF) {}
    } else if (!strcmp(fault, "greedy")) {
        ptally_report(sink, "greedy", PTALLY_HEAP, ptally_claim(sink, lost[0], 7000) << 20, NULL);
    } else if (!strcmp(fault, "vast")) {
        ptally_report(sink, "vast", PTALLY_NON_HEAP, SIZE_MAX, NULL);
        ptally_report(sink, "vast", PTALLY_NON_HEAP, SIZE_MAX, NULL);
    } else if (!strcmp(fault, "sloppy")) {
        const char *paths[] = {"a//b", "", NULL, "/a", "a\033[2J", "\377", "heap-unclassified"};
        for (int at = 0; at < 7; at++) ptally_report(sink, paths[at], PTALLY_HEAP, 8, NULL);
    } else if (!strcmp(fault, "again")) {
        ptally_report(sink, "again", PTALLY_HEAP, ptally_claim(sink, cache[0], 5000), NULL);
    }
}

static void fill_cache(void) {
    ptally_owner outer = ptally_scope_enter(ptally_owner_named("db"));
    for (int entry = 0; entry < 4; entry++) cache[entry] = malloc(5000);
    bulk[0] = malloc(11000);
    mmap(NULL, 3 * 4096, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    mmap(NULL, 1 << 30, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    ptally_scope_enter(ptally_heap_only(ptally_owner_named("bulk")));
    mmap(NULL, 4096, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    for (int block = 0; block < 20000; block++) bulk[block] = malloc(1000);
    ptally_scope_leave(outer);
}

static void lose_blocks(void) {
    for (int block = 0; block < 3; block++) lost[block] = malloc(7000);
}

int main(int count, char **arguments) {
    ptally_owner outer = ptally_scope_enter(ptally_owner_named("js/self-hosted"));
    for (int index = 0; index < BUILTINS; index++) bulk[index] = malloc(BUILTIN_SIZE);
    ptally_scope_enter(ptally_owner_named("js/jit-unused"));
    code_area = mmap(NULL, CODE_AREA, PROT_READ | PROT_WRITE | PROT_EXEC,
                     MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    ptally_scope_leave(outer);

    struct realm busy = new_realm("a.example"), idle = new_realm("b.example");
    pthread_t thread;
    pthread_create(&thread, NULL, free_elsewhere, run_client(&busy, 100));
    pthread_join(thread, NULL);
    bulk[0] = run_client(&idle, 1);
    call_through_generated_code(busy.client_jit);
    ptally_range_forget(compile(idle.client_jit, 700, NULL), 700);
    use_pools();
    fill_cache();
    lose_blocks();

    ptally_reporter_remove(ptally_reporter_add("gone", report_faultily, "greedy", PTALLY_ANY_THREAD));
    ptally_reporter_add("cache", report_cache, "explicit/db/cache", PTALLY_CALLING_THREAD);
    for (int at = 1; at < count; at++) {
        ptally_reporter_add(arguments[at], report_faultily, arguments[at],
                            strcmp(arguments[at], "hangs") ? PTALLY_CALLING_THREAD : PTALLY_ANY_THREAD);
    }
    ptally_safe_point();
    puts("done");
    return 0;
}
