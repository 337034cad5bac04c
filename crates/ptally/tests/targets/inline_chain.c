/* An instruction whose place is known: `marker` is in inner, inlined into middle, inlined into
 * outer. The tests find the lines by their comments. It needs no libc, so it builds for any
 * target. */

#ifdef __APPLE__
#define MARKER "_marker"
#else
#define MARKER "marker"
#endif

volatile int sink;

static inline __attribute__((always_inline)) void inner(int n) {
    sink = n;
    __asm__ volatile(".globl " MARKER "\n" MARKER ": nop"); /* in inner */
}

static inline __attribute__((always_inline)) void middle(int n) {
    inner(n + 1); /* in middle */
    sink = 2;
}

__attribute__((noinline)) void outer(int n) {
    sink = 3;
    middle(n * 2); /* in outer */
    sink = 4;
}

static __attribute__((noinline)) void private_helper(int n) {
    for (int i = 0; i < n; i++) {
        sink += i;
    }
}

int main(int argc, char **argv) {
    (void)argv;
    outer(argc);
    private_helper(argc);
    return 0;
}
