/* A rank that sleeps and all-reduces in turn, until it is killed: steps RANK RANKS BYTES MILLISECONDS */
#include <stdio.h>
#include <stdlib.h>
#include <tutti.h>
#include <unistd.h>

int main(int argc, char **argv)
{
    if (argc != 5)
        return 2;
    long numbers[4];
    for (int i = 0; i < 4; i++)
        numbers[i] = strtol(argv[i + 1], NULL, 10);
    ncclUniqueId id;
    ncclComm_t comm = NULL;
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.commName = "world";
    char *data = calloc(numbers[2], 1);
    ncclResult_t result =
        ncclGetUniqueId(&id) ?: ncclCommInitRankConfig(&comm, (int)numbers[1], id, (int)numbers[0], &config);
    puts(result ? ncclGetLastError(NULL) : "joined");
    fflush(stdout);
    while (result == ncclSuccess) {
        usleep(1000 * numbers[3]);
        result = ncclAllReduce(data, data, numbers[2], ncclInt8, ncclSum, comm, NULL);
    }
    free(data);
    pause();
    return 1;
}
