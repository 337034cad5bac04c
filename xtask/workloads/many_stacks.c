/* Allocates from 100,000 distinct stacks, through 1,024 functions.
 *
 * usage: many_stacks DEPTH ROUNDS
 * The first calls of a stack spell out its number, and the rest are random, so the deeper the
 * stacks are, the less they share. Every round replaces each stack's block by one of a new size. */
#include <stdint.h>
#include <stdlib.h>

enum { STACKS = 100000, FUNCTIONS = 1024, FAN_OUT = 4, LARGEST_BLOCK = 2000 };

struct walk {
    uint32_t digits;
    uint64_t random;
    int calls_left;
    size_t size;
};

typedef void *step(struct walk *);
static step *const steps[FUNCTIONS];
static void *blocks[STACKS];

static uint32_t draw(uint64_t *state) {
    *state = *state * 6364136223846793005u + 1442695040888963407u;
    return (uint32_t)(*state >> 33);
}

static inline __attribute__((always_inline)) void *descend(struct walk *walk, uint32_t self) {
    uint32_t choice = walk->digits ? walk->digits : draw(&walk->random);
    walk->digits /= FAN_OUT;
    step *callee = steps[(self * FAN_OUT + choice % FAN_OUT + 1) % FUNCTIONS];
    void *block = --walk->calls_left > 0 ? callee(walk) : malloc(walk->size);
    /* Keeps the call from becoming a jump. */
    __asm__ volatile("" : "+r"(block));
    return block;
}

#define X4(F, n) F(n##0) F(n##1) F(n##2) F(n##3)
#define X16(F, n) X4(F, n##0) X4(F, n##1) X4(F, n##2) X4(F, n##3)
#define X64(F, n) X16(F, n##0) X16(F, n##1) X16(F, n##2) X16(F, n##3)
#define X256(F, n) X64(F, n##0) X64(F, n##1) X64(F, n##2) X64(F, n##3)
#define EACH(F) X256(F, 10) X256(F, 11) X256(F, 12) X256(F, 13)
#define DEFINE(n) \
    static void *request_pipeline_stage_##n(struct walk *walk) { return descend(walk, __COUNTER__); }
#define NAME(n) request_pipeline_stage_##n,

EACH(DEFINE)
static step *const steps[FUNCTIONS] = {EACH(NAME)};

int main(int argc, char **argv) {
    /* Above every stack's number, so that all have equally many digits. */
    const uint32_t leading_digit = 1 << 18;
    if (argc != 3) return 2;
    uint64_t sizes = 1;
    for (int round = atoi(argv[2]); round > 0; round--) {
        for (uint32_t stack = 0; stack < STACKS; stack++) {
            size_t size = 1 + draw(&sizes) % LARGEST_BLOCK;
            struct walk walk = {leading_digit + stack, stack, atoi(argv[1]), size};
            free(blocks[stack]);
            blocks[stack] = steps[0](&walk);
        }
    }
    return 0;
}
