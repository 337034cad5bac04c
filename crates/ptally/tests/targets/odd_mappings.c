// Mappings of many kinds, for the tests of `map` and `explain`.
//
//   odd_mappings FILE [COUNT]
//
// FILE is created, mapped and deleted. COUNT more one-page mappings are added. The program prints
// the addresses of its two reservations as JSON.
#define _GNU_SOURCE
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/shm.h>
#include <unistd.h>

#define MIB ((size_t)1 << 20)
#define WRITABLE (PROT_READ | PROT_WRITE)

static char zeroed[6 * MIB];

static char *reserve(size_t size) {
    return mmap(NULL, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
}

static char *map_file(int file, size_t size, int sharing) {
    if (ftruncate(file, size) != 0) exit(1);
    return mmap(NULL, size, WRITABLE, sharing, file, 0);
}

static void read_pages(const volatile char *start, size_t size) {
    for (size_t at = 0; at < size; at += 4096) (void)start[at];
}

int main(int argc, char **argv) {
    if (argc < 2) return 2;
    size_t page = getpagesize();
    prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY);
    prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0);
    memset(zeroed, 1, sizeof zeroed);
    memset(map_file(memfd_create("frames/0", 0), 32 * MIB, MAP_SHARED), 1, 2 * MIB);
    memset(mmap(NULL, 3 * MIB, WRITABLE, MAP_SHARED | MAP_ANONYMOUS, -1, 0), 1, 3 * MIB);
    int segment = shmget(IPC_PRIVATE, MIB, 0600);
    memset(shmat(segment, NULL, 0), 1, MIB);
    shmctl(segment, IPC_RMID, NULL);

    char *file = map_file(open(argv[1], O_RDWR | O_CREAT | O_EXCL, 0600), 4 * MIB, MAP_PRIVATE);
    unlink(argv[1]);
    read_pages(file, 4 * MIB);
    memset(file, 1, MIB);

    // Eight pieces that differ only in a flag, between two inaccessible ends.
    char *pieces = reserve(10 * MIB) + MIB;
    mprotect(pieces, 8 * MIB, WRITABLE);
    for (int i = 0; i < 8; i += 2) madvise(pieces + i * MIB, MIB, MADV_DONTFORK);
    memset(pieces, 1, 4 * MIB);
    // These pages become present, as the zero page, but not resident.
    read_pages(pieces + 4 * MIB, 4 * MIB);

    size_t vast_size = 4 * MIB * MIB;
    char *vast = reserve(vast_size);
    mprotect(vast + MIB, vast_size - 2 * MIB, WRITABLE);
    vast[vast_size / 2] = 1;

    size_t count = argc > 2 ? strtoul(argv[2], NULL, 10) : 0;
    char *many = reserve((count + 1) * page);
    for (size_t i = 0; i < count; i += 2) {
        mprotect(many + i * page, page, WRITABLE);
        many[i * page] = 1;
    }

    printf("{\"pieces\": %zu, \"vast\": %zu}\n", (size_t)pieces, (size_t)vast);
    fflush(stdout);
    for (;;) pause();
}
