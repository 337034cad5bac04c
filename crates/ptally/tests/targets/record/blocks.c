/* Heaps whose content is known by construction. */
#define _GNU_SOURCE
#include "scenario.h"
#include <dlfcn.h>
#include <errno.h>
#include <limits.h>
#include <malloc.h>
#include <pthread.h>
#include <signal.h>
#include <sys/mman.h>
#include <ucontext.h>
#include <unistd.h>

/* Before 2.26 glibc has none, but the agent does. */
void *reallocarray(void *, size_t, size_t) __attribute__((weak));

static volatile size_t too_much = (size_t)1 << 62;

static void every_function(void) {
    void *block;
    kept = malloc(1);
    kept = calloc(2, 10);
    kept = realloc(NULL, 300);
    kept = reallocarray(NULL, 4, 1000);
    kept = memalign(256, 50000);
    kept = aligned_alloc(64, 640000);
    kept = valloc(7000000);
    CHECK(posix_memalign(&block, 128, 80000000) == 0);
    free(malloc(900000000));
    free(NULL);
}

static void keeps_errno(void) {
    CHECK(errno == 0);
    errno = EDOM;
    free(realloc(malloc(10), 100));
    CHECK(errno == EDOM);
    kept = malloc(too_much);
    CHECK(!kept && errno == ENOMEM);
}

static void *grow(void *block) { return realloc(block, 5000); }

static void refuse(void) {
    void *block = kept;
    kept = realloc(block, too_much);
    CHECK(!kept);
    kept = reallocarray(block, too_much, 8);
    CHECK(!kept);
}

static void reallocation(void) {
    kept = grow(malloc(100));
    refuse();
    kept = realloc(malloc(7), 0);
}

/* Threads swap blocks through one place, so each address is freed and reused across threads. */
static void *swap_blocks(void *place) {
    for (int i = 0; i < 50000; i++)
        free(__atomic_exchange_n((void **)place, malloc(48), __ATOMIC_ACQ_REL));
    return NULL;
}

static void handing_over(void) {
    static void *place;
    pthread_t threads[4];
    for (int i = 0; i < 4; i++)
        CHECK(pthread_create(&threads[i], NULL, swap_blocks, &place) == 0);
    for (int i = 0; i < 4; i++)
        pthread_join(threads[i], NULL);
}

static void last_words(void *unused) { (void)unused, leak(2); }

static void *cramped(void *key) {
    volatile char taken[4000];
    taken[0] = 1;
    pthread_setspecific(*(pthread_key_t *)key, key);
    leak(taken[0]);
    return NULL;
}

static void brief_threads(void) {
    pthread_key_t key;
    pthread_attr_t smallest;
    pthread_key_create(&key, last_words);
    pthread_attr_init(&smallest);
    pthread_attr_setstacksize(&smallest, PTHREAD_STACK_MIN);
    for (int i = 0; i < 700; i++) {
        pthread_t thread;
        CHECK(pthread_create(&thread, &smallest, cramped, &key) == 0);
        pthread_join(thread, NULL);
    }
}

static void on_signal(int number) { leak(number); }

static void on_own_stack(void) { leak(77); }

static void realigned(int length) {
    _Alignas(128) volatile char fixed[128];
    volatile char sized[length];
    fixed[0] = sized[0] = 33;
    leak(fixed[0] + sized[0]);
}

static void recurse(int depth, size_t size) { depth ? recurse(depth - 1, size) : leak(size); }

static void odd_stacks(void) {
    static char memory[2][1 << 16];
    ucontext_t home, away;
    sigaltstack(&(stack_t){.ss_sp = memory[0], .ss_size = sizeof memory[0]}, NULL);
    sigaction(SIGUSR1, &(struct sigaction){.sa_handler = on_signal, .sa_flags = SA_ONSTACK}, NULL);
    raise(SIGUSR1);
    getcontext(&away);
    away.uc_stack = (stack_t){.ss_sp = memory[1], .ss_size = sizeof memory[1]};
    away.uc_link = &home;
    makecontext(&away, on_own_stack, 0);
    swapcontext(&home, &away);
    realigned(100);
    recurse(300, 300);
    recurse(5000, 5000);
}

static void plug_in(const char *path, int remove) {
    void *library = dlopen(path, RTLD_NOW);
    CHECK(library && (!remove || unlink(path) == 0));
    ((void (*)(void))dlsym(library, "run"))();
    dlclose(library);
}

static void plug_ins(void) {
    for (int round = 0; round < 6; round++)
        plug_in(round % 2 ? "./second.so" : "./first.so", 0);
    plug_in("./doomed.so", 1);
}

static void cxx_plug_in(void) { plug_in("./cxx.so", 0); }

static char *map(size_t bytes) {
    return mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
}

static void stretch(char *area) { memset(mremap(area, 1 << 20, 3 << 20, MREMAP_MAYMOVE), 1, 3 << 20); }

static void mappings(void) {
    munmap(map(8 << 20) + (1 << 20), 2 << 20);
    stretch(map(1 << 20));
    leak(16 << 20);
}

static void touch_pages(void) {
    volatile char *area = map(300 * 4096);
    for (int page = 0; page < 300; page++)
        area[page * 4096] = 1;
}

static void small_blocks(void) {
    for (int i = 0; i < 200000; i++)
        free(malloc(20));
}

static void middling_blocks(void) {
    for (int i = 0; i < 200; i++)
        leak(30000);
}

static void mixture(void) {
    small_blocks();
    middling_blocks();
}

static void spike(void) { free(malloc(30 << 20)); }

static void brief_peak(void) {
    leak(1 << 20);
    spike();
    leak(2 << 20);
}

static void killed(void) {
    middling_blocks();
    raise(SIGKILL);
}

static void own_entry_point(void) {
    void *(*allocate)(size_t, int) = dlsym(RTLD_DEFAULT, getenv("ENTRY_POINT"));
    printf("%d\n", allocate && (kept = allocate(4321, 0)));
}

int main(int argc, char **argv) {
    SCENARIO(every_function)
    SCENARIO(keeps_errno)
    SCENARIO(reallocation)
    SCENARIO(handing_over)
    SCENARIO(brief_threads)
    SCENARIO(odd_stacks)
    SCENARIO(plug_ins)
    SCENARIO(cxx_plug_in)
    SCENARIO(mappings)
    SCENARIO(touch_pages)
    SCENARIO(mixture)
    SCENARIO(brief_peak)
    SCENARIO(killed)
    SCENARIO(own_entry_point)
    return 2;
}
