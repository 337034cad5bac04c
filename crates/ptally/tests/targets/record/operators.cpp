// Every form of operator new, as a program and as a plug-in.
#include <cstdlib>
#include <new>

static void *volatile kept;
static volatile size_t too_much = size_t(1) << 62;

namespace shop {
template <class T> struct Shelf {
    static void fill(int) {
        const std::align_val_t wide{64};
        kept = operator new(1);
        kept = operator new[](20);
        kept = operator new(300, std::nothrow);
        kept = operator new[](4000, std::nothrow);
        kept = operator new(64000, wide);
        kept = operator new[](640000, wide, std::nothrow);
        operator delete(operator new(7000000), 7000000);
        operator delete[](operator new[](6400000, wide), wide);
    }
};
} // namespace shop

static void overreach() {
    try {
        kept = operator new(too_much);
        std::abort();
    } catch (const std::bad_alloc &) {
    }
}

extern "C" void run() {
    if (!std::getenv("NEW_CANNOT_THROW"))
        overreach();
    shop::Shelf<int>::fill(0);
}

int main() { run(); }
