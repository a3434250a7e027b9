/* `tutti doctor`: says what this machine offers Tutti, tries it, and gives a remedy for each problem. */
#include "doctor.h"
#include "commands.h"
#include "common/library.h"
#include "utf8.h"
#include <jansson.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { DOCTOR_VERSION = 1 };    /* of the JSON; fields may be added within one */
enum { PROBLEMS_BYTES = 3072 }; /* of each other process */

static const char usage[] = "Usage: tutti doctor [--json]\n\n"
                            "Reports the library, GPUs, interfaces and limits of this machine, and tries a transfer.\n"
                            "Under `tutti run`, mpirun, srun or torchrun, it tests the links between the ranks.\n"
                            "The exit status is 1 if it finds a problem.\n";

static const struct launch_state *job;
static json_t *facts, *problems; /* there are no `facts` without --json */

__attribute__((format(printf, 1, 0))) static json_t *format_json(const char *format, va_list arguments)
{
    char *text;
    if (vasprintf(&text, format, arguments) < 0)
        die("out of host memory");
    make_utf8(text, strlen(text) + 1);
    json_t *string = json_string(text);
    free(text);
    return string;
}

void doctor_fact(const char *topic, const char *format, ...)
{
    if (job->rank > 0)
        return;
    va_list arguments;
    va_start(arguments, format);
    json_t *text = format_json(format, arguments);
    va_end(arguments);
    if (facts)
        json_array_append_new(facts, json_pack("{ss sO}", "topic", topic, "text", text));
    else
        printf("%-12s %s\n", topic, json_string_value(text));
    fflush(stdout);
    json_decref(text);
}

void doctor_problem(const char *remedy, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    json_t *text = format_json(format, arguments);
    va_end(arguments);
    char *valid = text_of("%s", remedy);
    make_utf8(valid, strlen(valid) + 1);
    json_array_append_new(problems, json_pack("{so ss}", "text", text, "remedy", valid));
    free(valid);
}

static void print_problems(void)
{
    size_t i;
    json_t *problem;
    int last_rank = 0;
    puts(json_array_size(problems) ? "" : "\nNo problem found.");
    json_array_foreach(problems, i, problem) {
        const char *text = "", *remedy = "", *host = NULL;
        int rank = 0;
        json_unpack(problem, "{ss ss s?s s?i}", "text", &text, "remedy", &remedy, "host", &host, "rank", &rank);
        if (host && rank != last_rank)
            printf("On %s (rank %d):\n", host, rank);
        printf("Problem: %s\n  Remedy: %s\n", text, remedy);
        last_rank = rank;
    }
}

static void print_json(void)
{
    json_t *document = json_pack("{si sO sO}", "version", DOCTOR_VERSION, "facts", facts, "problems", problems);
    json_dumpf(document, stdout, JSON_ENSURE_ASCII);
    putchar('\n');
    json_decref(document);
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
    /* Those that do not fit are left out. */
    while (job->rank > 0 && json_dumpb(problems, NULL, 0, 0) >= sizeof own)
        json_array_remove(problems, json_array_size(problems) - 1);
    json_dumpb(problems, own, sizeof own - 1, 0);
    job_gather(own, sizeof own, all);
    for (int rank = 1; members && rank < job->size; rank++) {
        if (strcmp(all[rank], all[rank - 1]) == 0 && strcmp(members[rank].host, members[rank - 1].host) == 0)
            continue;
        size_t i;
        json_t *theirs = json_loads(all[rank], 0, NULL), *problem;
        json_array_foreach(theirs, i, problem) {
            json_object_update_new(problem, json_pack("{ss si}", "host", members[rank].host, "rank", rank));
            json_array_append(problems, problem);
        }
        json_decref(theirs);
    }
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
    make_utf8(own->host, sizeof own->host);
    bool *all = allocate(job->size, sizeof *all);
    job_gather(&usable, sizeof usable, all);
    usable = !memchr(all, false, job->size);
    free(all);
    return usable;
}

int doctor_command(int argc, char **argv)
{
    facts = argc == 2 && strcmp(argv[1], "--json") == 0 ? json_array() : NULL;
    if (argc > 1 && !facts) {
        bool asked = strcmp(argv[1], "--help") == 0 || strcmp(argv[1], "-h") == 0;
        fputs(usage, asked ? stdout : stderr);
        return asked ? 0 : EXIT_USAGE;
    }
    job = job_join();
    /* A broken link must fail in seconds, and each pair of ranks needs a meeting point of its own. */
    setenv("TUTTI_TIMEOUT", "15", 0);
    setenv("TUTTI_LINK_TIMEOUT", "10", 0);
    setenv("NCCL_COMM_ID", "", 1);
    if (!(problems = json_array()))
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

    if (job->rank == 0)
        (facts ? print_json : print_problems)();
    fflush(stdout);
    bool has_problems = json_array_size(problems);
    json_decref(problems);
    json_decref(facts);
    free(members);
    job_leave();
    return job->rank == 0 && has_problems ? EXIT_FAILURE : EXIT_SUCCESS;
}
