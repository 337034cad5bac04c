/* Prints the nanoseconds that entering and leaving a scope take: the best of many short rounds. */
#include "../../crates/reporter/include/ptally.h"
#include <stdio.h>
#include <time.h>

enum { ROUNDS = 200, SCOPES = 200000 };

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1e9 + time.tv_nsec;
}

/* A function of its own, so that no part of the scope is hoisted out of the loop. The call is
 * part of the figure. */
__attribute__((noinline)) static void work_in_scope(ptally_owner owner) {
    ptally_owner outer = ptally_scope_enter(owner);
    __asm__ volatile("" ::: "memory");
    ptally_scope_leave(outer);
}

int main(void) {
    ptally_owner owners[] = {ptally_owner_named("bench/a"), ptally_owner_named("bench/b")};
    double best = 1e18;
    for (int round = 0; round < ROUNDS; round++) {
        double start = now();
        for (int scope = 0; scope < SCOPES; scope++) work_in_scope(owners[scope % 2]);
        double took = now() - start;
        best = took < best ? took : best;
    }
    printf("%.2f\n", best / SCOPES);
    return 0;
}
