/* Rank 0's kernel stops for good at its first read of the input, while its process lives on. That must time out.
 * It needs the stand-in, whose kernels are the host's code. */
#include "harness/runner.h"
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

enum { BYTES = 4096 };

static void *trap;
static _Atomic bool caught, freed;

static void hold_the_kernel(int signal)
{
    (void)signal;
    for (caught = true; !freed;)
        poll(NULL, 0, 10);
}

/* The stand-in runs every other launch's threads backwards, so the flag is written in one of two such cases. */
static void stick(struct rank *rank, int calls_before)
{
    struct buffer data = buffer_alloc(rank, BUFFER_PLAIN, BYTES);
    for (int i = 0; i < calls_before; i++)
        OK(ncclAllReduce(data.device, data.device, 1, ncclInt32, ncclSum, rank->comm, rank->stream));
    OK(rank_wait(rank));
    trap = mmap(NULL, BYTES, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    signal(SIGSEGV, hold_the_kernel);
    job_barrier(rank, 1);
    OK(ncclAllReduce(rank->rank ? data.device : trap, data.device, 1, ncclInt32, ncclSum, rank->comm, rank->stream));
    if (rank->rank == 1) {
        ncclResult_t result = rank_wait(rank);
        const char *text = ncclGetLastError(rank->comm);
        REQUIRE(rank, result == ncclTimeout && strstr(text, "rank 0 ("), "got %d: %s", result, text);
    }
    job_barrier(rank, 1);
    CHECK(caught == (rank->rank == 0));
    mprotect(trap, BYTES, PROT_READ);
    freed = true;
    OK(runtime_stream_synchronize(&rank->gpu, rank->stream));
    buffer_free(rank, &data);
}

BODY(stuck_in_the_first_call)
{
    stick(rank, 0);
}

BODY(stuck_in_the_second_call)
{
    stick(rank, 1);
}

int main(int argc, char **argv)
{
    static const struct test_case cases[] = {
        CASE(stuck_in_the_first_call, .nranks = 2, .devices = "cuda", .settings = "TUTTI_GPU_PATH=turns"),
        CASE(stuck_in_the_first_call, .nranks = 2, .devices = "cuda", .settings = "TUTTI_GPU_PATH=spin"),
        CASE(stuck_in_the_second_call, .nranks = 2, .devices = "cuda", .settings = "TUTTI_GPU_PATH=spin"),
    };
    setenv("TUTTI_TIMEOUT", "1", 1);
    return runner_main(argc, argv, cases, COUNT_OF(cases));
}
