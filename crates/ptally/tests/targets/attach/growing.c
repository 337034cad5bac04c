/* Holds an old heap, and grows by known amounts on each line of input. Meanwhile it calls its
 * allocator now and then, unless it is `idle`. */
#define _GNU_SOURCE
#include "../record/scenario.h"
#include <dlfcn.h>
#include <poll.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

enum { OLD_BLOCKS = 4096, OLD_BYTES = 4000 };
static void *old[OLD_BLOCKS];
/* Taken before any hook is there. */
static void *(*volatile allocate)(size_t) = malloc;
static void (*volatile release)(void *) = free;

static void by_malloc(void) {
    for (int i = 0; i < 1000; i++)
        kept = memset(malloc(3000), 1, 3000);
}
static void by_calloc(void) { kept = calloc(7, 11); }
static void by_realloc(void) { kept = realloc(realloc(NULL, 10), 5000); }
static void by_memalign(void) { CHECK(posix_memalign((void **)&kept, 256, 300) == 0); }
static void by_aligned_alloc(void) { kept = aligned_alloc(64, 640); }
static void by_pointer(void) {
    release(allocate(1000));
    kept = allocate(123);
}
static void from_old(void) {
    static int next;
    free(old[next++]);
    kept = realloc(old[next++], 9000);
}
static void *in_thread(void *none) {
    kept = malloc(4321);
    return none;
}
static void in_child(void) { kept = malloc(555); }
static void by_mmap(void) {
    kept = mmap(NULL, 1 << 20, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
}
static void by_libc(void) { kept = strdup("0123456789"); }

static void grow(void) {
    by_malloc(), by_calloc(), by_realloc(), by_memalign(), by_aligned_alloc(), by_pointer();
    from_old(), by_mmap(), by_libc();
    for (int i = 0; i < 3; i++) {
        pthread_t thread;
        CHECK(pthread_create(&thread, NULL, in_thread, NULL) == 0);
        pthread_join(thread, NULL);
    }
    pid_t child = fork();
    if (child == 0)
        in_child(), _exit(0);
    CHECK(waitpid(child, NULL, 0) == child);
}

static void tick(void) { free(kept = malloc(16)); }

/* The next command, or 0 at the end of the input. */
static char next_command(int from, int ticks) {
    struct pollfd input = {from, POLLIN, 0};
    while (ticks && poll(&input, 1, 2) == 0)
        tick();
    char line[2] = {0};
    return read(from, line, 2) > 0 ? line[0] : 0;
}

static void say(const char *line) { CHECK(write(1, line, strlen(line)) > 0); }

static void serve(int from, int ticks) {
    unsigned char code[48];
    memcpy(code, (void *)allocate, sizeof code);
    say("ready\n");
    for (char command; (command = next_command(from, ticks));) {
        if (command == 'g')
            grow();
#ifdef PLUG_IN
        if (command == 'l')
            ((void (*)(void))dlsym(dlopen(PLUG_IN, RTLD_NOW | RTLD_DEEPBIND), "plug_in"))();
#endif
        if (command == 'x')
            execlp("cat", "cat", (char *)NULL);
        int is_same = memcmp(code, (void *)allocate, 16) == 0;
        say(command != 'c' ? "done\n" : is_same ? "same\n" : "patched\n");
    }
}

static void busy(void) { serve(0, 1); }
static void idle(void) { serve(0, 0); }
static void at_once(void) { grow(); }

/* Passes each command on to two workers. */
static void master(void) {
    int pipes[2][2];
    for (int i = 0; i < 2; i++) {
        CHECK(pipe(pipes[i]) == 0);
        if (fork() == 0) {
            for (int j = 0; j <= i; j++)
                close(pipes[j][1]);
            serve(pipes[i][0], 1);
            _exit(0);
        }
    }
    for (char line[2] = "?\n"; (line[0] = next_command(0, 0));)
        CHECK(write(pipes[0][1], line, 2) == 2 && write(pipes[1][1], line, 2) == 2);
}

int main(int argc, char **argv) {
    for (int i = 0; i < OLD_BLOCKS; i++)
        old[i] = memset(malloc(OLD_BYTES), 1, OLD_BYTES);
    SCENARIO(busy);
    SCENARIO(idle);
    SCENARIO(at_once);
    SCENARIO(master);
    return 1;
}
