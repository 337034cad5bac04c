/* Wastes memory in one known way: `wasteful MODE`. With a second argument, it does the same work
 * with the change to its code that the finding advises.
 *
 * When it is ready it prints the bytes that it holds in files and sockets. It then makes each call
 * that a line of input names, and prints them again. */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <linux/sockios.h>
#include <malloc.h>
#include <pthread.h>
#include <semaphore.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <unistd.h>

#define KIB 1024L
#define MIB (1024 * KIB)
#define HUGE_PAGE (2 * MIB)

static bool is_fixed;
static long held;
static sem_t worked;
static char chunk[64 * KIB];

static void require(bool holds, const char *what) {
    if (!holds) {
        perror(what);
        exit(1);
    }
}

static char *map(long size) {
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    char *start = mmap(NULL, size, PROT_READ | PROT_WRITE, flags, -1, 0);
    require(start != MAP_FAILED, "mmap");
    return start;
}

static char *align_up(char *address, long alignment) {
    return address + (-(long)address & (alignment - 1));
}

static void *filled(long size) { return memset(malloc(size), 1, size); }

/* Allocates `count` blocks, then frees all but one in `keep`, or all of them. */
static void burst(long count, long size, long keep) {
    void **blocks = (void **)map(count * 8);
    for (long i = 0; i < count; i++) blocks[i] = filled(size);
    for (long i = 0; i < count; i++)
        if (!keep || i % keep != keep - 1) free(blocks[i]);
    munmap(blocks, count * 8);
}

static void *work_then_idle(void *work) {
    ((void (*)(void))work)();
    sem_post(&worked);
    for (;;) pause();
    return NULL;
}

/* Runs `work` in one thread after another. They all stay. */
static void in_turns(int threads, void (*work)(void), const pthread_attr_t *attributes) {
    for (int i = 0; i < threads; i++) {
        pthread_t thread;
        require(!pthread_create(&thread, attributes, work_then_idle, work), "pthread_create");
        sem_wait(&worked);
    }
}

static void nothing(void) {}
static void one_buffer(void) { free(filled(6 * MIB)); }

static void buffers_in_threads(void) {
    free(malloc(7 * MIB));
    in_turns(8, one_buffer, NULL);
}

static void buffers_between_blocks(void) {
    void *buffers[40];
    free(malloc(2 * MIB));
    for (int i = 0; i < 40; i++) {
        buffers[i] = filled(MIB);
        filled(100);
    }
    for (int i = 0; i < 40; i++) free(buffers[i]);
}

static void holes(void) { burst(2000, 20000, 500); }

/* The threshold has grown, but it is not what keeps these. */
static void holes_of_small_blocks(void) {
    free(malloc(2 * MIB));
    burst(40000, 1100, 800);
}

static void all_freed(void) { burst(2000, 20000, 0); }
static void small_blocks_freed(void) { burst(600000, 56, 0); }
static void holes_in_one_thread(void) { burst(400, 20000, 100); }
static void holes_in_threads(void) { in_turns(6, holes_in_one_thread, NULL); }

static void pinned_in_one_thread(void) { burst(20000, 400, 8); }
static void pinned_in_threads(void) { in_turns(8, pinned_in_one_thread, NULL); }

static void tuned_by_call(void) {
    if (!is_fixed) mallopt(M_TRIM_THRESHOLD, 1 << 30);
    all_freed();
}

static void aligned(void) {
    for (int i = 0; i < 30000; i++) {
        void *block;
        require(!posix_memalign(&block, is_fixed ? 16 : 1024, 200), "posix_memalign");
        memset(block, 1, 200);
    }
}

/* Keeps one block in `keep`. The fix puts those in a pool, and the others in an array. */
static void survivors(long count, long size, long keep) {
    if (!is_fixed) return burst(count, size, keep);
    filled(count / keep * size);
    free(filled(count * size));
}

static void pinned(void) { survivors(160000, 240, 8); }

static void small_class_pages(void) {
    if (is_fixed) return survivors(600000, 48, 6);
    void **blocks = (void **)map(600000 * 8);
    for (long i = 0; i < 600000; i++) blocks[i] = filled(48);
    for (long i = 100000; i < 600000; i++) free(blocks[i]);
    munmap(blocks, 600000 * 8);
}

static void rounded(void) {
    for (int i = 0; i < 20000; i++) filled(is_fixed ? 2048 : 2049);
}

static void large_blocks(void) {
    long together = is_fixed ? 64 : 1;
    for (int i = 0; i < 2560 / together; i++) filled(together * 16 * KIB);
}

/* Setting the decay time again ends the wait of the dirty pages. */
static void decayed(void) {
    holes();
    int (*mallctl)(const char *, void *, size_t *, void *, size_t) = dlsym(RTLD_DEFAULT, "mallctl");
    ssize_t at_once = 0;
    require(!mallctl("arena.0.dirty_decay_ms", NULL, NULL, &at_once, sizeof at_once), "mallctl");
}

static void fill_cache(void) { burst(20, 32 * KIB, 0); }
static void thread_caches(void) { in_turns(48, fill_cache, NULL); }

static void *free_all(void *blocks) {
    for (void **block = blocks; *block; block++) free(*block);
    return NULL;
}

static void remote_frees(void) {
    static void *blocks[10001];
    pthread_t thread;
    for (int i = 0; i < 10000; i++) blocks[i] = filled(4000);
    pthread_create(&thread, NULL, free_all, blocks);
    pthread_join(thread, NULL);
}

static void churn(void) {
    for (int i = 0; i < 40000; i++) free(filled(1000));
}

static void use_stack(long size) {
    char buffer[size];
    memset(buffer, 1, size);
    __asm__ volatile("" : : "r"(buffer) : "memory");
}

static void go_deep(void) {
    if (is_fixed) munmap(memset(map(4 * MIB), 1, 4 * MIB), 4 * MIB);
    else use_stack(4 * MIB);
}

static void deep_stacks(void) {
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, 8 * MIB);
    in_turns(8, go_deep, &attributes);
}

static void *end_at_once(void *unused) {
    use_stack(12 * KIB);
    sem_post(&worked);
    return unused;
}

static void unjoined(void) {
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, 64 * KIB);
    for (int i = 0; i < 600; i++) {
        pthread_t thread;
        require(!pthread_create(&thread, &attributes, end_at_once, NULL), "pthread_create");
        sem_wait(&worked);
        if (is_fixed) pthread_join(thread, NULL);
    }
}

static void lazy_free(void) {
    madvise(memset(map(40 * MIB), 1, 40 * MIB), 40 * MIB, is_fixed ? MADV_DONTNEED : MADV_FREE);
}

static void allow_huge_pages(void) { prctl(PR_SET_THP_DISABLE, (long)is_fixed, 0L, 0L, 0L); }

static void huge_stacks(void) {
    allow_huge_pages();
    for (int i = 0; i < 16; i++) {
        char *stack = align_up(map(2 * HUGE_PAGE), HUGE_PAGE);
        madvise(stack, HUGE_PAGE, MADV_HUGEPAGE);
        pthread_attr_t attributes;
        pthread_attr_init(&attributes);
        pthread_attr_setstack(&attributes, stack, HUGE_PAGE);
        in_turns(1, nothing, &attributes);
    }
}

static char *huge_block(void) {
    allow_huge_pages();
    char *block = align_up(malloc(50 * MIB), HUGE_PAGE);
    madvise(block, 48 * MIB, MADV_HUGEPAGE);
    return block;
}

static void huge_sparse(void) {
    char *block = huge_block();
    for (long at = 0; at < 48 * MIB; at += 48 * KIB) block[at] = 1;
}

/* Here it is malloc that asks for the huge pages. */
static void huge_by_malloc(void) {
    allow_huge_pages();
    char *block = malloc(60 * MIB);
    for (long at = 0; at < 60 * MIB; at += MIB) block[at] = 1;
}

static void huge_dense(void) { memset(huge_block(), 1, 48 * MIB); }
static void huge_cleared(void) { memset(huge_block(), 0, 48 * MIB); }

static void huge_pinned(void) {
    allow_huge_pages();
    pinned();
}

static int filled_file(int file, long size) {
    require(file >= 0, "open");
    for (long at = 0; at < size; at += sizeof chunk)
        require(write(file, chunk, sizeof chunk) == sizeof chunk, "write");
    return file;
}

static void deleted_mapping(void) {
    int file = filled_file(open("table", O_RDWR | O_CREAT, 0600), 24 * MIB);
    char *table = mmap(NULL, 24 * MIB, PROT_READ, MAP_SHARED | MAP_POPULATE, file, 0);
    close(file);
    unlink("table");
    if (is_fixed) munmap(table, 24 * MIB);
}

static void page_tables(void) {
    char *start = align_up(map(4001 * HUGE_PAGE), HUGE_PAGE);
    for (long i = 0; i < 4000; i++) {
        start[i * HUGE_PAGE] = 1;
        madvise(start + i * HUGE_PAGE, 1, MADV_DONTNEED);
    }
    if (is_fixed) munmap(start, 4000 * HUGE_PAGE);
}

static void hold(int file) {
    filled_file(file, MIB);
    if (is_fixed) close(file);
    else held += MIB;
}

static void memfds(void) {
    for (int i = 0; i < 20; i++) hold(memfd_create("frame", 0));
    /* A second descriptor holds nothing more. */
    if (!is_fixed) require(dup(3) >= 0, "dup");
}

static void mapped_memfd(void) {
    int file = filled_file(memfd_create("frame", 0), 8 * MIB);
    mmap(NULL, 8 * MIB, PROT_READ, MAP_SHARED | MAP_POPULATE, file, 0);
}

static void tmpfs_files(void) {
    for (int i = 0; i < 20; i++) hold(open("/dev/shm", O_RDWR | O_TMPFILE, 0600));
}

static void send_unread(int from, int to) {
    long sent = 0, more;
    while (sent < 160 * KIB && (more = send(from, chunk, 32 * KIB, MSG_DONTWAIT)) > 0) sent += more;
    while (is_fixed && sent > 0) sent -= read(to, chunk, sizeof chunk);
    held += sent;
}

static void unix_sockets(void) {
    for (int i = 0; i < 100; i++) {
        int pair[2];
        require(!socketpair(AF_UNIX, SOCK_STREAM, 0, pair), "socketpair");
        send_unread(pair[0], pair[1]);
    }
}

static void tcp_sockets(void) {
    struct sockaddr_in own = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    struct sockaddr *address = (struct sockaddr *)&own;
    socklen_t length = sizeof own;
    int clients[100], server = socket(AF_INET, SOCK_STREAM, 0);
    require(!bind(server, address, length) && !listen(server, 1), "listen");
    getsockname(server, address, &length);
    for (int i = 0; i < 100; i++) {
        int client = socket(AF_INET, SOCK_STREAM, 0);
        require(!connect(client, address, length), "connect");
        send_unread(client, accept(server, NULL, NULL));
        clients[i] = client;
    }
    /* Until its acknowledgement comes, data is in the queues of both ends. */
    for (int i = 0; i < 100; i++) {
        int queued, unsent;
        while (!ioctl(clients[i], SIOCOUTQ, &queued) && !ioctl(clients[i], SIOCOUTQNSD, &unsent) &&
               queued != unsent)
            usleep(1000);
    }
}

static void live(void) {
    for (int i = 0; i < 40000; i++) filled(1000);
}

/* The child shares every page of the holes. It ends when this process does. */
static void holes_then_fork(void) {
    int ends[2];
    holes();
    require(!pipe(ends), "pipe");
    if (fork() == 0) {
        close(ends[1]);
        _exit(read(ends[0], chunk, 1));
    }
}

static void call(const char *line) {
    void (*collect)(bool) = dlsym(RTLD_DEFAULT, "mi_collect");
    const int scudo_purge = -101;
    if (!strcmp(line, "mi_collect(true)\n")) collect(true);
    if (!strcmp(line, "mallopt(M_PURGE, 0)\n")) mallopt(scudo_purge, 0);
    if (!strcmp(line, "malloc_trim(0)\n")) malloc_trim(0);
}

#define MODE(name) {#name, name}
static const struct {
    const char *name;
    void (*run)(void);
} modes[] = {
    MODE(buffers_in_threads), MODE(buffers_between_blocks), MODE(holes), MODE(holes_of_small_blocks),
    MODE(all_freed), MODE(small_blocks_freed), MODE(holes_in_threads), MODE(pinned_in_threads), MODE(tuned_by_call),
    MODE(aligned), MODE(pinned), MODE(small_class_pages), MODE(rounded), MODE(large_blocks),
    MODE(decayed), MODE(thread_caches), MODE(remote_frees), MODE(churn), MODE(deep_stacks),
    MODE(unjoined), MODE(lazy_free), MODE(huge_stacks), MODE(huge_sparse), MODE(huge_by_malloc),
    MODE(huge_dense), MODE(huge_cleared), MODE(huge_pinned), MODE(deleted_mapping),
    MODE(page_tables), MODE(memfds), MODE(mapped_memfd), MODE(tmpfs_files), MODE(unix_sockets),
    MODE(tcp_sockets), MODE(live), MODE(holes_then_fork),
};

int main(int argc, char **argv) {
    is_fixed = argc > 2;
    setvbuf(stdin, NULL, _IONBF, 0);
    setvbuf(stdout, NULL, _IONBF, 0);
    sem_init(&worked, 0, 0);
    prctl(PR_SET_THP_DISABLE, 1L, 0L, 0L, 0L);
    size_t mode = 0;
    while (strcmp(modes[mode].name, argv[1])) require(++mode < sizeof modes / sizeof *modes, "mode");
    modes[mode].run();
    for (;;) {
        printf("%ld\n", held);
        char line[100];
        if (!fgets(line, sizeof line, stdin)) return 0;
        call(line);
    }
}
