/* Runs the scenarios, several at a time since they mostly wait. */
#include "faults/scenario.h"
#include <fcntl.h>
#include <fnmatch.h>
#include <getopt.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

enum { OUTPUT_BYTES = 32 << 10 };

static _Thread_local struct buffer own_buffer;

void cue_give(const struct job *job)
{
    stage_of(job)->cue++;
}

void cue_await(const struct job *job, int count)
{
    while (stage_of(job)->cue < count)
        sleep_seconds(0.001);
}

void fault_begins(const struct job *job)
{
    stage_of(job)->fault_at = seconds_now();
}

static const char *output_so_far(char output[OUTPUT_BYTES])
{
    ssize_t length = pread(STDERR_FILENO, output, OUTPUT_BYTES - 1, 0);
    output[MAX(length, 0)] = 0;
    return output;
}

void output_await(const char *text)
{
    char output[OUTPUT_BYTES];
    while (!strstr(output_so_far(output), text))
        sleep_seconds(0.01);
}

int occurrences(const char *text, const char *part)
{
    int count = 0;
    for (; (text = strstr(text, part)); text++)
        count++;
    return count;
}

char *memory_of(const struct rank *rank)
{
    return buffer_of(rank)->device;
}

const struct buffer *buffer_of(const struct rank *rank)
{
    REQUIRE(rank, own_buffer.device, "only a rank's own thread has its memory");
    return &own_buffer;
}

ncclResult_t outcome(const struct rank *rank, ncclResult_t issued)
{
    ncclResult_t waited = rank_wait(rank);
    return issued != ncclSuccess ? issued : waited;
}

ncclResult_t all_reduce(const struct rank *rank, size_t count)
{
    char *memory = memory_of(rank);
    return outcome(rank, ncclAllReduce(memory, memory, count, ncclFloat, ncclSum, rank->comm, rank->stream));
}

void *capture_all_reduce(const struct rank *rank)
{
    void *graph;
    char *memory = memory_of(rank);
    MUST(rank, runtime_capture_begin(&rank->gpu, rank->stream, CAPTURE_THREAD_LOCAL));
    MUST(rank, ncclAllReduce(memory, memory, 16, ncclFloat, ncclSum, rank->comm, rank->stream));
    MUST(rank, runtime_capture_end(&rank->gpu, rank->stream, &graph));
    return graph;
}

void expect_working(const struct rank *rank, ncclComm_t comm)
{
    enum { COUNT = 1000 };
    struct rank member = *rank;
    member.comm = comm;
    int index, size;
    MUST(rank, ncclCommUserRank(comm, &index));
    MUST(rank, ncclCommCount(comm, &size));
    float *values = (float *)own_buffer.host;
    for (int i = 0; i < COUNT; i++)
        values[i] = (float)(i * (index + 1));
    buffer_upload(rank, &own_buffer, COUNT * sizeof *values);
    MUST(rank, all_reduce(&member, COUNT));
    buffer_download(rank, &own_buffer, COUNT * sizeof *values);
    MUST(rank, rank_wait(&member));
    for (int i = 0, weight = size * (size + 1) / 2; i < COUNT; i++)
        REQUIRE(rank, values[i] == (float)(i * weight), "element %d of a sum is %g", i, values[i]);
}

void expect_text(const struct rank *rank, const char *file, int line, const char *text, const char *const *parts)
{
    for (; *parts; parts++) {
        bool unwanted = **parts == '!';
        if (!strstr(text, *parts + unwanted) != unwanted)
            rank_fail(rank, file, line, "\"%s\" is %s in:\n%s", *parts + unwanted, unwanted ? "unwanted" : "missing",
                      text);
    }
}

void expect_failure(const struct rank *rank, const char *file, int line, ncclResult_t result, ncclResult_t code,
                    const char *const *parts)
{
    stage_of(rank->job)->noticed_at = seconds_now();
    const char *text = result == ncclSuccess ? "" : ncclGetLastError(rank->comm);
    if (result != code)
        rank_fail(rank, file, line, "got \"%s\", not \"%s\": %s", ncclGetErrorString(result), ncclGetErrorString(code),
                  text);
    expect_text(rank, file, line, text, parts);
    if (getenv("SHOW_ERRORS") && rank->rank == 0)
        printf("%s\n", text);
}

const char *named(const struct job *job, int rank)
{
    static _Thread_local char texts[8][128];
    static _Thread_local unsigned turn;
    char host[64] = "", *text = texts[turn++ % COUNT_OF(texts)];
    gethostname(host, sizeof host - 1);
    snprintf(text, sizeof texts[0], "rank %d (%s, pid %d)", rank, host, job_pid(job, rank));
    return text;
}

/* The memory is freed only once no call of this process can be waiting, since that may wait for the whole GPU. */
static void play(struct rank *rank, int nranks)
{
    const struct scenario *scenario = stage_of(rank->job)->scenario;
    own_buffer = buffer_alloc(rank, BUFFER_PLAIN, MEMORY_BYTES);
    memset(own_buffer.host, 0, MEMORY_BYTES);
    buffer_upload(rank, &own_buffer, MEMORY_BYTES);
    MUST(rank, rank_wait(rank));
    job_barrier(rank, nranks);
    scenario->body(rank);
    if (scenario->flags & THREADS)
        job_barrier(rank, nranks);
    buffer_free(rank, &own_buffer);
}

static int run_scenario(const struct scenario *scenario, const char *device, bool across_hosts)
{
    struct stage *stage = shared_alloc(sizeof *stage);
    stage->scenario = scenario;
    struct job job = {.nranks = scenario->nranks,
                      .layout = scenario->flags & THREADS ? AS_THREADS : AS_PROCESSES,
                      .devices = device,
                      .hosts = across_hosts ? "1" : NULL,
                      .host_streams = scenario->flags & HOST_STREAMS,
                      .unjoined = scenario->flags & UNJOINED,
                      .seconds = strtod(getenv("DEADLINE") ?: "60", NULL),
                      .body = play,
                      .supervise = scenario->supervise,
                      .context = stage};
    if (scenario->setting)
        putenv((char *)scenario->setting);
    double start = seconds_now();
    int status = job_run(&job);

    char output[OUTPUT_BYTES];
    output_so_far(output);
    if (status == 0 && scenario->check_output)
        scenario->check_output(output);
    else if (status == 0)
        REQUIRE(NULL, !strstr(output, "tutti: "), "the job gave a warning");
    if (status != 0)
        return status;
    printf("ok: %s%s on %s in %.1f s", scenario->name, across_hosts ? " across hosts" : "", device,
           seconds_now() - start);
    if (stage->fault_at > 0 && stage->noticed_at > 0)
        printf("; the last rank knew after %.0f ms", (stage->noticed_at - stage->fault_at) * 1e3);
    putchar('\n');
    return 0;
}

/* The scenario runs in a child, whose standard error is kept, and shown if it fails. */
static int run_and_report(const struct scenario *scenario, const char *device, bool across_hosts)
{
    int kept = memfd_create("output", 0), status = 1;
    REQUIRE(NULL, kept >= 0 && fcntl(kept, F_SETFL, O_APPEND) == 0 && dup2(kept, STDERR_FILENO) >= 0, "%m");
    pid_t child = fork();
    if (child == 0)
        exit(run_scenario(scenario, device, across_hosts));
    if (waitpid(child, &status, 0) == child && status == 0)
        return 0;
    printf("FAILED: %s%s on %s%s\n%s", scenario->name, across_hosts ? " across hosts" : "", device,
           WIFSIGNALED(status) ? " (its supervisor hung or crashed)" : "", output_so_far((char[OUTPUT_BYTES]){0}));
    return 1;
}

static bool is_chosen(const struct scenario *scenario, char **patterns)
{
    bool chosen = !*patterns;
    for (; *patterns; patterns++)
        chosen |= fnmatch(*patterns, scenario->name, 0) == 0;
    return chosen;
}

static int reap(void)
{
    int status;
    return wait(&status) < 0 || status != 0;
}

int main(int argc, char **argv)
{
    const char *device = "host";
    long most_running = 6;
    bool one_host = false;
    for (int option; (option = getopt(argc, argv, "d:j:1")) != -1;) {
        REQUIRE(NULL, option != '?',
                "usage: faults_test [-d host|cuda|hip] [-j AT_ONCE] [-1] [NAME_PATTERN]...\n"
                "-1 leaves out pretended hosts. SHOW_ERRORS=1 prints the library's texts; DEADLINE is in seconds.");
        device = option == 'd' ? optarg : device;
        most_running = option == 'j' ? strtol(optarg, NULL, 10) : most_running;
        one_host |= option == '1';
    }
    if (!devices_exist(device))
        return EXIT_SKIPPED;

    const struct scenario *const lists[] = {stall_scenarios, loss_scenarios, mismatch_scenarios, insight_scenarios};
    unsigned place = strcmp(device, "host") == 0 ? ON_HOST : ON_GPU;
    int started = 0, running = 0, failed = 0;
    for (size_t list = 0; list < COUNT_OF(lists); list++) {
        for (const struct scenario *scenario = lists[list]; scenario->name; scenario++) {
            int ways = scenario->flags & ACROSS_HOSTS && !one_host ? 2 : 1;
            for (int way = 0; way < ways && scenario->flags & place && is_chosen(scenario, argv + optind); way++) {
                for (; running > 0 && running >= most_running; running--)
                    failed += reap();
                if (fork() == 0)
                    return run_and_report(scenario, device, way == 1);
                started++;
                running++;
            }
        }
    }
    while (running-- > 0)
        failed += reap();
    printf("%d of %d scenarios passed\n", started - failed, started);
    return failed > 0 || started == 0;
}
