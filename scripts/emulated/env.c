/* `env NAME=VALUE... COMMAND...` for aarch64, since the system's own cannot start emulated programs. */
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

int main(int argc, char **argv) {
    int first = 1;
    while (first < argc && strchr(argv[first], '='))
        putenv(argv[first++]);
    if (first < argc)
        execvp(argv[first], argv + first);
    return 127;
}
