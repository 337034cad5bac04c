/* A heap profiler's worst case: hardly anything but malloc and free, some 25 calls deep, with the
 * route to them changing every time. usage: churn THREADS [TIMES] */
#include <pthread.h>
#include <stdint.h>
#include <stdlib.h>

enum { ROUNDS = 3000000, HOPS = 20, ROUTES = 64, HELD = 2048, MOST_THREADS = 64 };

struct pool {
    uint64_t noise;
    void *held[HELD];
};

static unsigned draw(struct pool *pool) {
    pool->noise ^= pool->noise << 13;
    pool->noise ^= pool->noise >> 7;
    pool->noise ^= pool->noise << 17;
    return pool->noise >> 40;
}

__attribute__((noinline)) static int replace_block(struct pool *pool) {
    void **place = &pool->held[draw(pool) % HELD];
    free(*place);
    *place = malloc(8 + draw(pool) % 512);
    return *place != NULL;
}

typedef int hop(struct pool *pool, uint64_t route, int left);
static hop *const hops[4];

/* Each hop has its own frame size, and uses its frame after the call so that it keeps one. */
#define HOP(name, words)                                                                           \
    __attribute__((noinline)) static int name(struct pool *pool, uint64_t route, int left) {       \
        volatile long frame[words];                                                                \
        frame[0] = 0;                                                                              \
        int done = left ? hops[route % 4](pool, route / 4, left - 1) : replace_block(pool);        \
        return done + frame[0];                                                                    \
    }
HOP(parse, 2)
HOP(check, 6)
HOP(plan, 14)
HOP(apply, 30)
static hop *const hops[4] = {parse, check, plan, apply};

static int times = 1;

static void *run(void *argument) {
    struct pool *pool = argument;
    for (int round = 0; round < times * ROUNDS; round++)
        if (!parse(pool, (1 + draw(pool) % ROUTES) * 0xd1342543de82ef95u >> 16, HOPS))
            abort();
    return NULL;
}

int main(int argc, char **argv) {
    static struct pool pools[MOST_THREADS];
    pthread_t threads[MOST_THREADS];
    int count = argc >= 2 ? atoi(argv[1]) : 0;
    if (count < 1 || count > MOST_THREADS)
        return 2;
    if (argc > 2)
        times = atoi(argv[2]);
    for (int i = 0; i < count; i++) {
        pools[i].noise = 0x2545f4914f6cdd1d + i;
        pthread_create(&threads[i], NULL, run, &pools[i]);
    }
    for (int i = 0; i < count; i++)
        pthread_join(threads[i], NULL);
}
