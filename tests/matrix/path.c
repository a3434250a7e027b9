/* Checks which GPU path each rank of a job took, from the line that the library logs as the rank joins. */
#include "harness/runner.h"
#include "matrix/matrix.h"
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static bool has_line(const char *log, int rank, const char *start, const char *part)
{
    char wanted[64];
    snprintf(wanted, sizeof wanted, " rank %d: %s", rank, start);
    const char *line = strstr(log, wanted);
    return line && memmem(line, strcspn(line, "\n"), part, strlen(part));
}

static bool took_path(const char *log, const struct job *job, int rank)
{
    static const char *const starts[] = {[PATH_SPIN] = "GPU path spin",
                                         [PATH_TIME_SLICED] = "GPU path turns",
                                         [PATH_PROXY] = "GPU buffers pass through"};
    const struct matrix *matrix = job->context;
    enum path expected = matrix->paths[job->layout];
    if (expected == PATH_TIME_SLICED && job->nranks <= runtime_count_devices(device_of_rank(job->devices, rank)))
        expected = PATH_SPIN;
    bool took = has_line(log, rank, starts[expected], matrix->logged ?: "");
    for (enum path other = PATH_SPIN; other <= PATH_PROXY; other++)
        took &= other == expected || !has_line(log, rank, starts[other], "");
    if (!took)
        fprintf(stderr, "Rank %d took the wrong path. It should have logged \"%s ... %s\", and no other path.\n", rank,
                starts[expected], matrix->logged ?: "");
    return took;
}

int matrix_run_on_path(struct job *job)
{
    int log_file = output_create(), on_gpus = 0;
    setenv("NCCL_DEBUG", "INFO", 1);
    setenv("NCCL_DEBUG_SUBSYS", "INIT", 1);
    unsetenv("NCCL_DEBUG_FILE");
    REQUIRE(NULL, dup2(log_file, STDOUT_FILENO) >= 0, "cannot keep the log: %m");
    int status = job_run(job);
    char *log = output_read(log_file);
    for (int rank = 0; rank < job->nranks && status == 0; rank++) {
        if (device_of_rank(job->devices, rank) != DEVICE_HOST) {
            status = !took_path(log, job, rank);
            on_gpus++;
        }
    }
    if (status != 0)
        fputs(log, stderr);
    free(log);
    REQUIRE(NULL, status != 0 || on_gpus > 0, "--path needs a rank on a GPU");
    return status;
}
