/* An all-reduce of 100 floats across every AMD GPU of this machine, from one thread. It also tests an installation:
 *
 *     cc -D__HIP_PLATFORM_AMD__ hip_all_reduce.c -lrccl -lamdhip64 && ./a.out
 */
#include <hip/hip_runtime_api.h>
#include <rccl/rccl.h>
#include <stdio.h>
#include <stdlib.h>

enum { COUNT = 100, MOST_GPUS = 64 };

static void hip(hipError_t result)
{
    if (result != hipSuccess) {
        fprintf(stderr, "HIP: %s\n", hipGetErrorString(result));
        exit(1);
    }
}

static void rccl(ncclResult_t result)
{
    if (result != ncclSuccess) {
        fprintf(stderr, "%s: %s\n", ncclGetErrorString(result), ncclGetLastError(NULL));
        exit(1);
    }
}

int main(void)
{
    int gpus = 0;
    hip(hipGetDeviceCount(&gpus));
    gpus = gpus < MOST_GPUS ? gpus : MOST_GPUS;
    ncclComm_t comms[MOST_GPUS];
    hipStream_t streams[MOST_GPUS];
    void *inputs[MOST_GPUS], *outputs[MOST_GPUS];
    float values[COUNT];

    rccl(ncclCommInitAll(comms, gpus, NULL));
    for (int gpu = 0; gpu < gpus; gpu++) {
        for (int i = 0; i < COUNT; i++)
            values[i] = (float)((gpu + 1) * (i + 1));
        hip(hipSetDevice(gpu));
        hip(hipStreamCreate(&streams[gpu]));
        hip(hipMalloc(&inputs[gpu], sizeof values));
        hip(hipMalloc(&outputs[gpu], sizeof values));
        hip(hipMemcpy(inputs[gpu], values, sizeof values, hipMemcpyHostToDevice));
    }

    rccl(ncclGroupStart());
    for (int gpu = 0; gpu < gpus; gpu++)
        rccl(ncclAllReduce(inputs[gpu], outputs[gpu], COUNT, ncclFloat, ncclSum, comms[gpu], streams[gpu]));
    rccl(ncclGroupEnd());

    int wrong = 0, factor = gpus * (gpus + 1) / 2;
    for (int gpu = 0; gpu < gpus; gpu++) {
        hip(hipSetDevice(gpu));
        hip(hipStreamSynchronize(streams[gpu]));
        hip(hipMemcpy(values, outputs[gpu], sizeof values, hipMemcpyDeviceToHost));
        for (int i = 0; i < COUNT; i++)
            wrong += values[i] != (float)(factor * (i + 1));
    }
    for (int gpu = 0; gpu < gpus; gpu++) {
        rccl(ncclCommDestroy(comms[gpu]));
        hip(hipSetDevice(gpu));
        hip(hipFree(inputs[gpu]));
        hip(hipFree(outputs[gpu]));
        hip(hipStreamDestroy(streams[gpu]));
    }
    if (wrong)
        printf("%d values are wrong\n", wrong);
    else
        printf("TESTS PASSED!\n");
    return wrong != 0;
}
