/* A service that holds 200 MiB while its heap profile shows 28: each request's buffer is freed,
 * but the small session made right after it keeps the page. */
#include <stdlib.h>
#include <string.h>

enum { REQUESTS = 60000 };

static void *sessions[REQUESTS], *buffers[REQUESTS];

static void *read_request(void) { return memset(malloc(3500), 1, 3500); }

static void *open_session(void) { return memset(malloc(48), 1, 48); }

int main(void) {
    for (int i = 0; i < REQUESTS; i++) {
        buffers[i] = read_request();
        sessions[i] = open_session();
    }
    for (int i = 0; i < REQUESTS; i++)
        if (i % 8 != 0)
            free(buffers[i]);
    return sessions[0] == NULL;
}
