// Threads with known stacks and objects of known classes, for the ledger's tests.
// Prints "ready" once every thread has settled.
#include <pthread.h>
#include <sys/prctl.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <future>
#include <map>
#include <string>
#include <thread>
#include <vector>

constexpr size_t MIB = 1 << 20;

namespace shop {
struct Item {
    virtual ~Item() = default;
};
struct Order : Item {
    char details[200] = {1};
};
template <typename T> struct Box : Item {
    T content[4] = {};
};
}  // namespace shop

static void use_stack(size_t bytes) {
    volatile char *frame = static_cast<char *>(alloca(bytes));
    for (size_t i = 0; i < bytes; i += 512) frame[i] = 1;
}

static pthread_barrier_t settled;

static void settle(const char *name) {
    prctl(PR_SET_NAME, name);
    pthread_barrier_wait(&settled);
    for (;;) pause();
}

static void *ends(void *) { return nullptr; }

static void *on_heap_stack(void *) {
    use_stack(MIB);
    settle("on-heap");
    return nullptr;
}

int main() {
    prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY);
    pthread_barrier_init(&settled, nullptr, 5);
    std::thread([] {
        use_stack(4 * MIB);
        settle("was/deep");
    }).detach();
    std::thread([] {
        char frame[2 * MIB];
        memset(frame, 1, sizeof frame);
        asm volatile("" : : "r"(frame) : "memory");
        settle("is-deep");
    }).detach();
    std::thread([] {
        std::vector<shop::Item *> items;
        std::map<int, std::string> names;
        for (int i = 0; i < 50000; i++) items.push_back(new shop::Order);
        for (int i = 0; i < 7000; i++) items.push_back(new shop::Box<long>);
        for (int i = 0; i < 50000; i++) names[i] = std::string(40, 'x');
        settle("\033[2Jmaker");
    }).detach();

    pthread_t thread;
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstack(&attributes, aligned_alloc(4096, 2 * MIB), 2 * MIB);
    pthread_create(&thread, &attributes, on_heap_stack, nullptr);

    // Three threads end unjoined; a fourth is joined, which caches its stack.
    for (int i = 0; i < 4; i++) pthread_create(&thread, nullptr, ends, nullptr);
    pthread_join(thread, nullptr);

    pthread_barrier_wait(&settled);
    puts("ready");
    fflush(stdout);
    for (;;) pause();
}
