// The native method of JavaLeaks.java.
#include <stdlib.h>

void *volatile kept;

void Java_JavaLeaks_take(void *environment, void *holder, int bytes) {
    (void)environment;
    (void)holder;
    kept = malloc((size_t)bytes);
}
