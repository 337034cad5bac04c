/* The main thread ends first. The other one, which has a name of its own, then says "ready" and
 * waits for its input to end. */
#define _GNU_SOURCE
#include <pthread.h>
#include <stdio.h>

static pthread_t main_thread;

static void *carry_on(void *unused) {
    pthread_setname_np(pthread_self(), "survivor");
    pthread_join(main_thread, NULL);
    puts("ready");
    fflush(stdout);
    getchar();
    return unused;
}

int main(void) {
    pthread_t other;
    main_thread = pthread_self();
    pthread_create(&other, NULL, carry_on, NULL);
    pthread_exit(NULL);
}
