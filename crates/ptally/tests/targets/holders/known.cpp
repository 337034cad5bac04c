// Holds known bytes in the standard containers. It prints each root's usable bytes as JSON.
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <list>
#include <malloc.h>
#include <map>
#include <memory>
#include <string>
#include <unistd.h>
#include <unordered_map>
#include <vector>

static size_t held;

void *operator new(size_t size) {
    void *block = malloc(size);
    held += malloc_usable_size(block);
    return block;
}

void operator delete(void *block) noexcept {
    held -= malloc_usable_size(block);
    free(block);
}

void operator delete(void *block, size_t) noexcept { operator delete(block); }

struct Session {
    virtual ~Session() = default;
    std::string user = "swordfish, a name that is data";
    std::vector<char> history = std::vector<char>(512);
};

namespace shop {
struct Item {
    long price = 0;
    std::string description = std::string(300, 'x');
};

struct Catalogue {
    std::map<int, Item> items;
    std::list<std::shared_ptr<Session>> visitors;
};

Catalogue catalogue;
} // namespace shop

struct Ring {
    virtual ~Ring() = default;
    std::shared_ptr<Ring> next;
    char bytes[400] = {};
};

std::unordered_map<int, std::unique_ptr<Session>> g_sessions;

std::string g_banner;

static void report(const char *root) {
    printf("\"%s\": %zu, ", root, held);
    held = 0;
}

int main() {
    printf("{");
    for (int i = 0; i < 1000; i++) {
        auto first = std::make_shared<Ring>();
        first->next = std::make_shared<Ring>();
        first->next->next = first;
    }
    report("unreachable");
    for (int i = 0; i < 5000; i++) g_sessions[i] = std::make_unique<Session>();
    report("globals/g_sessions");
    for (int i = 0; i < 3000; i++) shop::catalogue.items[i * 7919 % 3000];
    report("globals/shop::catalogue/items");
    for (int i = 0; i < 1000; i++) shop::catalogue.visitors.push_back(std::make_shared<Session>());
    report("globals/shop::catalogue/visitors");
    g_banner.assign(50000, 'x');
    report("globals/g_banner");
    printf("\"leaked\": []}\n");
    fflush(stdout);
    char letter;
    return read(0, &letter, 1) < 0;
}
