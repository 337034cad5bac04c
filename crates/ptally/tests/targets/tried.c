/* Holds memory for a while, as its environment says. For `ptally try`.
 *
 *   tried MIB WORKERS MILLISECONDS
 *
 * The parent and each worker fill MIB, or a quarter of it if LEAN is set. With IDLE set they free
 * that at once, and with BROKEN set it fails.
 * Each run appends the length of its standard input to the file `runs`. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#ifdef OWN_MALLOC
#include <sys/mman.h>
void *malloc(size_t size) {
    return mmap(NULL, size + 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
}
void free(void *block) { (void)block; }
#endif

int main(int argc, char **argv) {
    if (argc < 4) return 2;
    long length = 0;
    while (getchar() != EOF) length++;
    FILE *runs = fopen("runs", "a");
    if (!runs) return 2;
    fprintf(runs, "%ld\n", length);
    fclose(runs);
    puts("the program's own output");
    if (getenv("BROKEN")) {
        fputs("cannot go on\n", stderr);
        return 3;
    }
    size_t bytes = (size_t)atoi(argv[1]) << (getenv("LEAN") ? 18 : 20);
    for (int workers = atoi(argv[2]); workers > 0 && fork() != 0; workers--) continue;
    char *block = malloc(bytes);
    if (!block) return 2;
    memset(block, 1, bytes);
    if (getenv("IDLE")) {
        free(block);
        block = NULL;
    }
    usleep((useconds_t)atoi(argv[3]) * 1000);
    while (wait(NULL) > 0) continue;
    free(block);
    return 0;
}
