// Keeps a block from `new` for each line of input, after one that cannot be had.
#include <cstdio>
#include <cstdlib>
#include <new>
#include <poll.h>

static void *volatile kept;

static bool throws() {
    volatile size_t huge = size_t(1) << 60;
    try {
        kept = new char[huge];
    } catch (const std::bad_alloc &) {
        return true;
    }
    return false;
}

static void by_new() {
    kept = new char[1000];
    delete[] static_cast<char *>(kept);
    kept = new char[777];
}

int main() {
    std::setvbuf(stdout, nullptr, _IONBF, 0);
    std::puts("ready");
    for (char line[8];;) {
        for (pollfd input = {0, POLLIN, 0}; poll(&input, 1, 2) == 0;)
            std::free(kept = std::malloc(16));
        if (!std::fgets(line, sizeof line, stdin))
            return 0;
        const char *answer = throws() ? "caught" : "not thrown";
        by_new();
        std::puts(answer);
    }
}
