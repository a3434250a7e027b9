/* One process for each rank, under any launcher: tutti run -n 4 ./world */
#include <stdio.h>
#include <tutti.h>

int main(void)
{
    ncclComm_t comm;
    int rank = 0, sum = 0;
    tuttiSetDeviceKind(tuttiDeviceHost);
    if (tuttiCommInitWorld(&comm, NULL) || ncclCommUserRank(comm, &rank) ||
        ncclAllReduce(&rank, &sum, 1, ncclInt, ncclSum, comm, NULL) || ncclCommDestroy(comm)) {
        fprintf(stderr, "%s\n", ncclGetLastError(NULL));
        return 1;
    }
    printf("rank %d: the ranks add up to %d\n", rank, sum);
    return 0;
}
