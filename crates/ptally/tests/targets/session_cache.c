/* A toy server with three known faults, in three phases, for the report page.
 *
 * It loads an index, serves requests whose buffers die while a small session outlives them on
 * every page, and all along leaks an audit record per request. */
#define _GNU_SOURCE
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
    INDEX_BLOCKS = 384,
    INDEX_BLOCK = 64 << 10,
    ROUNDS = 40,
    REQUESTS = 500,
    HEADERS = 900,
    BODY = 2900,
    SESSION = 96,
    AUDIT_RECORD = 600,
    PAUSE_MICROSECONDS = 30000,
};

static void *volatile kept;
static void *buffers[ROUNDS][REQUESTS][2];
static void *index_blocks[INDEX_BLOCKS];

static void *filled(void *block, size_t size) {
    if (!block) abort();
    return memset(block, 1, size);
}

static unsigned checksum(const unsigned char *bytes, size_t size) {
    unsigned sum = 0;
    for (size_t i = 0; i < size; i++) sum = sum * 31 + bytes[i];
    return sum;
}

static void *read_headers(void) { return filled(malloc(HEADERS), HEADERS); }

static void *read_body(void) {
    unsigned char *body = filled(malloc(BODY), BODY);
    body[0] = (unsigned char)checksum(body, BODY);
    return body;
}

static void parse_request(void **request) {
    request[0] = read_headers();
    request[1] = read_body();
}

static void open_session(void) {
    kept = filled(malloc(SESSION), SESSION);
}

static void handle_request(void **request) {
    parse_request(request);
    open_session();
}

static void serve(void) {
    for (int round = 0; round < ROUNDS; round++) {
        for (int i = 0; i < REQUESTS; i++) handle_request(buffers[round][i]);
        usleep(PAUSE_MICROSECONDS);
    }
}

static void flush_responses(void) {
    for (int round = 0; round < ROUNDS; round++) {
        for (int i = 0; i < REQUESTS; i++) {
            free(buffers[round][i][0]);
            free(buffers[round][i][1]);
        }
        usleep(PAUSE_MICROSECONDS / 2);
    }
}

static void append_record(void) {
    kept = filled(malloc(AUDIT_RECORD), AUDIT_RECORD);
}

static void *audit(void *unused) {
    pthread_setname_np(pthread_self(), "audit");
    for (int round = 0; round < ROUNDS; round++) {
        for (int i = 0; i < REQUESTS; i++) append_record();
        usleep(2 * PAUSE_MICROSECONDS);
    }
    return unused;
}

static void load_index(void) {
    for (int i = 0; i < INDEX_BLOCKS; i++) {
        index_blocks[i] = filled(malloc(INDEX_BLOCK), INDEX_BLOCK);
        if (i % 32 == 0) usleep(PAUSE_MICROSECONDS);
    }
}

static void drop_old_index(void) {
    for (int i = 0; i < INDEX_BLOCKS / 2; i++) free(index_blocks[i]);
}

int main(void) {
    pthread_t auditor;
    if (pthread_create(&auditor, NULL, audit, NULL) != 0) return 1;
    load_index();
    serve();
    drop_old_index();
    flush_responses();
    return pthread_join(auditor, NULL);
}
