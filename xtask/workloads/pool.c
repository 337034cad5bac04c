/* usage: pool IDLE_THREADS SECONDS [ROUND_TRIPS]. Two more threads pass a byte to and fro. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static pthread_mutex_t guard = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t never = PTHREAD_COND_INITIALIZER;
static int there[2], back[2];

static void *await_job(void *unused) {
    pthread_mutex_lock(&guard);
    while (!pthread_cond_wait(&never, &guard))
        ;
    return unused;
}

static void *echo(void *unused) {
    char byte;
    while (read(there[0], &byte, 1) == 1 && write(back[1], &byte, 1) == 1)
        ;
    return unused;
}

int main(int argc, char **argv) {
    pthread_t thread;
    char byte = 0;
    if (argc < 3 || pipe(there) || pipe(back) || pthread_create(&thread, NULL, echo, NULL))
        return 1;
    for (int left = atoi(argv[1]); left > 0; left--)
        if (pthread_create(&thread, NULL, await_job, NULL))
            return 1;
    puts("ready");
    fflush(stdout);
    for (int left = argc > 3 ? atoi(argv[3]) : 0; left > 0; left--)
        if (write(there[1], &byte, 1) != 1 || read(back[0], &byte, 1) != 1)
            return 1;
    sleep(atoi(argv[2]));
    return 0;
}
