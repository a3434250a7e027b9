/* An all-reduce in host memory between four ranks, all driven by this thread.
 *
 *     cc all_reduce.c $(pkg-config --cflags --libs tutti) && ./a.out
 */
#define TUTTI_NO_GPU_HEADERS
#include <stdio.h>
#include <stdlib.h>
#include <tutti.h>

enum { RANKS = 4 };

static void check(ncclResult_t result)
{
    if (result != ncclSuccess) {
        fprintf(stderr, "%s: %s\n", ncclGetErrorString(result), ncclGetLastError(NULL));
        exit(1);
    }
}

int main(void)
{
    ncclComm_t comms[RANKS];
    check(tuttiSetDeviceKind(tuttiDeviceHost));
    check(ncclCommInitAll(comms, RANKS, NULL));

    float values[RANKS] = {1, 2, 3, 4};
    check(ncclGroupStart());
    for (int rank = 0; rank < RANKS; rank++)
        check(ncclAllReduce(&values[rank], &values[rank], 1, ncclFloat, ncclSum, comms[rank], NULL));
    check(ncclGroupEnd());

    for (int rank = 0; rank < RANKS; rank++) {
        printf("rank %d has %g\n", rank, values[rank]);
        check(ncclCommDestroy(comms[rank]));
    }
    return 0;
}
