/* Loads, calls and unloads each library named, three times over, all at one address. */
#define _GNU_SOURCE
#include <assert.h>
#include <dlfcn.h>
#include <stddef.h>

int main(int argc, char **argv) {
    void *first_base = NULL;
    for (int turn = 0; turn < 3 * (argc - 1); turn++) {
        void *library = dlopen(argv[1 + turn % (argc - 1)], RTLD_NOW);
        assert(library);
        long (*entry)(void) = (long (*)(void))dlsym(library, "entry");
        Dl_info info;
        dladdr((void *)entry, &info);
        first_base = first_base ? first_base : info.dli_fbase;
        assert(info.dli_fbase == first_base);
        entry();
        dlclose(library);
    }
}
