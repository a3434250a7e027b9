/* Prints what stamping and recording add to a call. It is a measurement, not a test. */
#include "bootstrap/team.h"
#include <stdio.h>

int main(void)
{
    enum { CALLS = 1000000, ROUNDS = 21 };
    static struct recorder recorder;
    struct team team = {.nranks = 1, .recorder = &recorder};
    struct call call = {.kind = CALL_ALL_REDUCE, .type = ELEMENT_FLOAT32, .count = 2};
    uint64_t best = UINT64_MAX;
    for (int round = 0; round < ROUNDS; round++) {
        uint64_t start = now_ns();
        for (int i = 0; i < CALLS; i++) {
            recorder_add(&team, &call);
            recorder_end_group(&recorder);
            recorder_complete(&recorder, call.index);
        }
        uint64_t elapsed = now_ns() - start;
        best = MIN(best, elapsed);
    }
    printf("%.1f ns a call (the best of %d rounds)\n", (double)best / CALLS, ROUNDS);
    return 0;
}
