/* usage: huge_pages sparse|hugetlb BYTES
 * Maps four huge pages of that size. It writes one byte to each without asking for them to be huge,
 * or takes them from the hugetlb pool and fills them. Then it waits for its input to end. */
#include "../record/scenario.h"
#include <stdint.h>
#include <sys/mman.h>

enum { PAGES = 4 };
static size_t huge;

static char *map(size_t bytes, int flags) {
    char *start = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | flags, -1, 0);
    CHECK(start != MAP_FAILED);
    return start;
}

static void sparse(void) {
    char *start = map((PAGES + 1) * huge, 0);
    start += -(uintptr_t)start % huge;
    for (size_t page = 0; page < PAGES; page++)
        start[page * huge] = 1;
    meet("ready");
}

static void hugetlb(void) {
    kept = memset(map(PAGES * huge, MAP_HUGETLB), 1, PAGES * huge);
    meet("ready");
}

int main(int argc, char **argv) {
    CHECK(argc == 3);
    huge = strtoull(argv[2], NULL, 10);
    SCENARIO(sparse);
    SCENARIO(hugetlb);
    return 1;
}
