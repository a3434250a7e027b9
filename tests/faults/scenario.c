/* What the scenarios share, and how one becomes a case of the runner. */
#include "faults/scenario.h"
#include "faults/namespace.h"
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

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

void output_await(const char *text)
{
    for (bool written = false; !written; sleep_seconds(0.01)) {
        char *output = output_read(STDERR_FILENO);
        written = strstr(output, text);
        free(output);
    }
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

ncclResult_t await_failure(const struct rank *rank, ncclResult_t result)
{
    for (; result == ncclSuccess; sleep_seconds(0.001))
        MUST(rank, ncclCommGetAsyncError(rank->comm, &result));
    return result;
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
    if (rank->job->layout == AS_THREADS)
        job_barrier(rank, nranks);
    buffer_free(rank, &own_buffer);
}

static int run_scenario(struct job *job)
{
    const struct scenario *scenario = job->context;
    struct stage *stage = job->context = shared_alloc(sizeof *stage);
    stage->scenario = scenario;
    if (scenario->flags & OWN_NAMESPACE && !namespace_enter())
        return skipped("a namespace cannot be made");
    int status = job_run(job);
    if (status != 0)
        return status;
    char *output = output_read(STDERR_FILENO);
    if (scenario->check_output)
        scenario->check_output(output);
    else
        REQUIRE(NULL, !strstr(output, "tutti: "), "the job gave a warning");
    free(output);
    if (stage->fault_at > 0 && stage->noticed_at > 0)
        fprintf(stderr, "The last rank knew after %.0f ms.\n", (stage->noticed_at - stage->fault_at) * 1e3);
    return 0;
}

static void add_scenario(const struct scenario *scenario, const char *hosts)
{
    struct job job = {.nranks = scenario->nranks,
                      .layout = scenario->flags & THREADS || getenv("AS_THREADS") ? AS_THREADS : AS_PROCESSES,
                      .hosts = hosts,
                      .settings = scenario->setting,
                      .host_streams = scenario->flags & HOST_STREAMS,
                      .unjoined = scenario->flags & UNJOINED,
                      .body = play,
                      .supervise = scenario->supervise,
                      .context = (void *)scenario};
    runner_add(&(struct test_case){scenario->name, job, scenario->flags & ON_ANY, run_scenario});
}

int main(int argc, char **argv)
{
    bool one_host = runner_parse(argc, argv, "1",
                                 "  -1          leave out pretended hosts\nSHOW_ERRORS=1 prints the library's texts.\n"
                                 "AS_THREADS=1 makes a host's ranks threads, for scenarios that signal no process.\n");
    const struct scenario *const lists[] = {stall_scenarios,   loss_scenarios,     mismatch_scenarios,
                                            insight_scenarios, recovery_scenarios, surroundings_scenarios};
    for (size_t list = 0; list < COUNT_OF(lists); list++) {
        for (const struct scenario *scenario = lists[list]; scenario->name; scenario++) {
            add_scenario(scenario, NULL);
            if (scenario->flags & ACROSS_HOSTS && !one_host)
                add_scenario(scenario, "1");
        }
    }
    return runner_finish();
}
