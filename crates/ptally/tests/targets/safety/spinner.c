/* Says that it is ready, then burns CPU time until it is killed. */
#include <unistd.h>

static void spin(void) {
    for (volatile unsigned turns = 0;; turns++)
        ;
}

int main(void) {
    if (write(1, "ready\n", 6) == 6)
        spin();
    return 1;
}
