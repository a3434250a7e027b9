/* Rank 0's kernel stops for good at its first read of the input, while its process lives on. That must time out.
 * It needs the stand-in, whose kernels are the host's code. */
#include "harness/harness.h"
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

/* The stand-in runs every other launch's threads backwards, so the letter is posted in one of two such cases. */
static void stick(struct rank *rank, int nlocal)
{
    (void)nlocal;
    struct buffer data = buffer_alloc(rank, BUFFER_PLAIN, BYTES);
    for (int i = 0; i < *(const int *)rank->job->context; i++)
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

int main(void)
{
    static const struct {
        const char *path;
        int calls_before;
    } cases[] = {{"turns", 0}, {"spin", 0}, {"spin", 1}};
    int failed = 0;
    setenv("TUTTI_TIMEOUT", "1", 1);
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        setenv("TUTTI_GPU_PATH", cases[i].path, 1);
        int status = job_run(&(struct job){2, AS_PROCESSES, "cuda", .seconds = 15, .body = stick,
                                           .context = (void *)&cases[i].calls_before});
        if (status == EXIT_SKIPPED)
            return status;
        printf("%s: %s, after %d calls\n", status ? "FAILED" : "ok", cases[i].path, cases[i].calls_before);
        fflush(stdout);
        failed |= status;
    }
    return failed;
}
