/* Programs that are easy to harm, or that make recording hard. */
#define _GNU_SOURCE
#include "../record/scenario.h"
#include <pthread.h>
#include <stdint.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <unistd.h>

static char **arguments;

/* Prints whether mlockall worked, and if so whether old and new memory of ours is locked. */
static void lock_all(void) {
    static char old[1 << 16] __attribute__((aligned(1 << 16)));
    leak(1 << 20);
    if (mlockall(MCL_CURRENT | MCL_FUTURE) != 0) {
        printf("%m\n");
        return;
    }
    size_t bytes = atol(arguments[2]);
    void *new = mmap(NULL, bytes, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    /* Locked pages cannot be discarded. */
    printf("locked %d %d\n", madvise(old, sizeof old, MADV_DONTNEED) != 0,
           new != MAP_FAILED && madvise(new, bytes, MADV_DONTNEED) != 0);
}

static void *poll_for_ever(void *unused) {
    int epoll = epoll_create1(0);
    struct epoll_event event;
    for (;;) {
        /* Time outside any call, so that a tracer may end just as the next one begins. */
        for (volatile int i = 0; i < 20000; i++)
            ;
        CHECK(epoll_wait(epoll, &event, 1, 1) == 0);
    }
    return unused;
}

/* Waits to be traced before it polls, since attaching may end a wait that has a timeout. */
static void poll_on_cue(void) {
    pthread_t thread;
    meet("ready");
    for (int i = 0; i < 32; i++)
        CHECK(pthread_create(&thread, NULL, poll_for_ever, NULL) == 0);
    meet("polling");
    usleep(20000);
    puts("intact");
}

static uint64_t random_word(void) {
    static uint64_t state;
    state = (state ? state : strtoull(arguments[2], NULL, 10)) * 6364136223846793005u + 1;
    return state ^ state >> 32;
}

/* Allocates while its callers' frames hold junk: wild pointers, and return addresses to anywhere. */
static void allocate_on_junk(uintptr_t *end) {
    uintptr_t *start = __builtin_frame_address(0), saved[64];
    size_t count = end - start < 64 ? end - start : 64;
    memcpy(saved, start, count * sizeof *saved);
    for (int round = 0; round < 300; round++) {
        for (size_t i = 0; i < count; i++) {
            uintptr_t near = random_word() % (1 << 19);
            uintptr_t junk[] = {saved[i], saved[random_word() % count], random_word(), -near, near,
                                (uintptr_t)qsort + near, (uintptr_t)start + near % 512,
                                (uintptr_t)start + near * 4};
            start[i] = junk[random_word() % 8];
        }
        free(malloc(100));
    }
    memcpy(start, saved, count * sizeof *saved);
}

static int descend(int depth, uintptr_t *end) {
    volatile char room[depth + 1];
    room[0] = 0;
    depth ? (void)descend(depth - 1, end) : allocate_on_junk(end);
    return room[0];
}

static void *descend_from_here(void *unused) {
    descend(4, __builtin_frame_address(0));
    return unused;
}

static void smash_stack(void) {
    pthread_t thread;
    CHECK(pthread_create(&thread, NULL, descend_from_here, NULL) == 0);
    CHECK(pthread_join(thread, NULL) == 0);
    descend_from_here(NULL);
    puts("intact");
}

/* Stands still while the test writes to the ring in its name. */
static void stand_by(void) {
    leak(100);
    meet("ready");
    puts("intact");
}

int main(int argc, char **argv) {
    arguments = argv;
    SCENARIO(lock_all)
    SCENARIO(poll_on_cue)
    SCENARIO(smash_stack)
    SCENARIO(stand_by)
    return 2;
}
