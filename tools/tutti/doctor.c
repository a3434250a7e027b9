/* `tutti doctor`: says what this machine offers Tutti, tries it, and gives a remedy for each problem. */
#include "doctor.h"
#include "commands.h"
#include "common/library.h"
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { PROBLEMS_BYTES = 1536 }; /* of each other process */

static const char usage[] = "Usage: tutti doctor\n\n"
                            "Reports the library, GPUs, interfaces and limits of this machine, and tries a transfer.\n"
                            "Under `tutti run`, mpirun, srun or torchrun, it tests the links between the ranks.\n"
                            "The exit status is 1 if it finds a problem.\n";

static const struct launch_state *job;
static FILE *problems;
static char *problems_text;
static size_t problems_bytes;

void doctor_fact(const char *topic, const char *format, ...)
{
    if (job->rank > 0)
        return;
    va_list arguments;
    va_start(arguments, format);
    printf("%-12s ", topic);
    vprintf(format, arguments);
    putchar('\n');
    fflush(stdout);
    va_end(arguments);
}

void doctor_problem(const char *remedy, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    fputs("Problem: ", problems);
    vfprintf(problems, format, arguments);
    fprintf(problems, "\n  Remedy: %s\n", remedy);
    va_end(arguments);
}

static void open_device(struct device *device, int index)
{
    device_open(device, index);
    if (device_is_gpu(device))
        must(runtime_stream_create(&device->gpu, &device->stream));
}

struct far_end {
    struct device device;
    ncclUniqueId id;
    struct link_result result;
};

static void *run_far_end(void *argument)
{
    struct far_end *far = argument;
    doctor_test_link(&far->device, &far->id, 1, &far->result);
    return NULL;
}

static void test_two_threads(const struct device *device)
{
    struct far_end far;
    struct link_result near;
    pthread_t thread;
    open_device(&far.device, 1);
    LIBRARY(ncclGetUniqueId, &far.id);
    must(thread_start(&thread, "doctor", run_far_end, &far));
    doctor_test_link(device, &far.id, 0, &near);
    pthread_join(thread, NULL);
    device_close(&far.device);
    if (near.error[0] || far.result.error[0])
        doctor_problem("run again with NCCL_DEBUG=INFO for the details", "two ranks in one process cannot talk: %s",
                       near.error[0] ? near.error : far.result.error);
    else
        doctor_fact("Self-test", "two ranks in one process: %.1f us, %.2f GB/s", near.microseconds,
                    near.gigabytes_per_second);
    doctor_fact("Links", "not tested: start several ranks, as with `tutti run -n 4 tutti doctor`");
}

/* Takes in the other processes' problems, except those that repeat the previous process's on the same host. */
static void collect_problems(const struct whereabouts *members)
{
    char own[PROBLEMS_BYTES] = "", (*all)[PROBLEMS_BYTES] = members ? allocate(job->size, sizeof own) : NULL;
    fflush(problems);
    snprintf(own, sizeof own, "%s", problems_text);
    job_gather(own, sizeof own, all);
    for (int rank = 1; members && rank < job->size; rank++)
        if (all[rank][0] &&
            (strcmp(all[rank], all[rank - 1]) != 0 || strcmp(members[rank].host, members[rank - 1].host) != 0))
            fprintf(problems, "On %s (rank %d):\n%s", members[rank].host, rank, all[rank]);
    free(all);
}

/* Returns whether every process can make a communicator. */
static bool examine(struct whereabouts *own)
{
    struct settings settings;
    bool usable = settings_load(&settings) == ncclSuccess;
    gethostname(own->host, sizeof own->host - 1);
    if (usable) {
        if (settings.host_id[0])
            memcpy(own->host, settings.host_id, sizeof own->host);
        usable = doctor_examine_machine(&settings);
    } else {
        doctor_problem("correct or unset it; `tutti env` lists the settings", "%s", error_text());
    }
    bool *all = allocate(job->size, sizeof *all);
    job_gather(&usable, sizeof usable, all);
    usable = !memchr(all, false, job->size);
    free(all);
    return usable;
}

int doctor_command(int argc, char **argv)
{
    if (argc > 1) {
        bool asked = strcmp(argv[1], "--help") == 0 || strcmp(argv[1], "-h") == 0;
        fputs(usage, asked ? stdout : stderr);
        return asked ? 0 : EXIT_USAGE;
    }
    job = job_join();
    /* A broken link must fail in seconds, and each pair of ranks needs a meeting point of its own. */
    setenv("TUTTI_TIMEOUT", "15", 0);
    setenv("TUTTI_LINK_TIMEOUT", "10", 0);
    setenv("NCCL_COMM_ID", "", 1);
    if (!(problems = open_memstream(&problems_text, &problems_bytes)))
        die("out of host memory");
    library_open(NULL);

    struct whereabouts own = {0}, *members = job->rank == 0 ? allocate(job->size, sizeof own) : NULL;
    struct device device = {.gpu.kind = DEVICE_HOST};
    struct gpu_properties properties = {0};
    bool usable = examine(&own);
    if (usable)
        open_device(&device, job->local_rank);
    if (device_is_gpu(&device))
        must(runtime_properties(&device.gpu, &properties));
    memcpy(own.gpu, properties.bus_id, sizeof own.gpu);
    job_gather(&own, sizeof own, members);
    collect_problems(members);
    if (usable && job->size > 1)
        doctor_test_job(job, &device, members);
    else if (usable)
        test_two_threads(&device);
    device_close(&device);

    fclose(problems);
    if (job->rank == 0)
        printf("\n%s", problems_bytes ? problems_text : "No problem found.\n");
    fflush(stdout);
    free(problems_text);
    free(members);
    job_leave();
    return job->rank == 0 && problems_bytes ? EXIT_FAILURE : EXIT_SUCCESS;
}
