/* The counters of running jobs, and what `tutti status` makes of them. A case that needs time waits for its answer. */
#include "harness/runner.h"
#include "monitor/observer_log.h"
#include <dlfcn.h>
#include <jansson.h>
#include <libgen.h>
#include <limits.h>

static const char *beside_self(const char *name)
{
    static char path[PATH_MAX];
    char self[PATH_MAX - 64] = "";
    REQUIRE(NULL, readlink("/proc/self/exe", self, sizeof self - 1) > 0, "%m");
    snprintf(path, sizeof path, "%s/%s", dirname(self), name);
    return path;
}

static tuttiCounters_t counters_of(const struct rank *rank)
{
    tuttiCounters_t counters;
    OK(tuttiCommGetCounters(rank->comm, &counters, sizeof counters));
    return counters;
}

static tuttiLinkCounters_t link_to(const struct rank *rank, int peer)
{
    tuttiLinkCounters_t counters;
    OK(tuttiCommGetLinkCounters(rank->comm, peer, &counters, sizeof counters));
    return counters;
}

/* More calls than the flight recorder holds, in less than a tick of the watchdog. */
BODY(counts_are_exact)
{
    enum { CALLS = 5000 };
    double values[3] = {0};
    for (int i = 0; i < CALLS; i++)
        OK(ncclAllReduce(values, values, 3, ncclDouble, ncclSum, rank->comm, NULL));
    CHECK(ncclBcast(values, 1, ncclDouble, 7, rank->comm, NULL) == ncclInvalidArgument);
    tuttiCounters_t counters = counters_of(rank);
    CHECK(counters.calls == CALLS && counters.bytes == CALLS * sizeof values);
    CHECK(counters.waitedNs == 0 && counters.errors == 1);

    uint64_t words[6] = {1, 1, 1, 1, 1, 1};
    OK(tuttiCommGetCounters(rank->comm, (tuttiCounters_t *)words, sizeof *words));
    CHECK(words[0] == CALLS && words[1] == 1);
    OK(tuttiCommGetCounters(rank->comm, (tuttiCounters_t *)words, sizeof words));
    CHECK(words[3] == 1 && words[5] == 0);
    CHECK(tuttiCommGetCounters(rank->comm, NULL, sizeof counters) == ncclInvalidArgument);
    CHECK(tuttiCommGetLinkCounters(rank->comm, 1, (tuttiLinkCounters_t *)words, sizeof words) == ncclInvalidArgument);
    OK(ncclCommRevoke(rank->comm, 0));
    CHECK(counters_of(rank).errors == 2);
}

BODY(links_count_their_bytes)
{
    struct buffer buffer = buffer_alloc(rank, BUFFER_PLAIN, MIB);
    int peer = 1 - rank->rank;
    OK(rank->rank ? ncclRecv(buffer.device, MIB, ncclChar, peer, rank->comm, rank->stream)
                  : ncclSend(buffer.device, MIB, ncclChar, peer, rank->comm, rank->stream));
    OK(rank_wait(rank));
    rank_doing(rank, "waiting for the link's rate");
    while (link_to(rank, peer).sentPerSecond + link_to(rank, peer).receivedPerSecond == 0)
        sleep_seconds(0.01);
    job_barrier(rank, 1);
    tuttiLinkCounters_t link = link_to(rank, peer);
    uint64_t forth = rank->rank ? link.receivedBytes : link.sentBytes;
    uint64_t back = rank->rank ? link.sentBytes : link.receivedBytes;
    REQUIRE(rank, forth > MIB / 2 && forth < MIB + MIB / 8 && back == 0, "%lu bytes, and %lu back", forth, back);
    CHECK(!rank->rank || forth >= MIB);
    CHECK(link.repairs == 0 && link_to(rank, rank->rank).sentBytes == 0);
    buffer_free(rank, &buffer);
}

static _Atomic int *is_named;

BODY(straggler_is_named)
{
    struct buffer buffer = buffer_alloc(rank, BUFFER_PLAIN, sizeof(int));
    int *done = (int *)buffer.host;
    OK(tuttiCommSetLabels(rank->comm, NULL, (const int[]){10, 11}));
    double start = seconds_now();
    do {
        sleep_seconds(rank->rank == 1 ? 0.1 : 0);
        *done = *is_named;
        buffer_upload(rank, &buffer, sizeof *done);
        OK(ncclAllReduce(buffer.device, buffer.device, 1, ncclInt, ncclMax, rank->comm, rank->stream));
        buffer_download(rank, &buffer, sizeof *done);
        OK(rank_wait(rank));
    } while (!*done);
    double waited = (double)counters_of(rank).waitedNs / SECOND;
    REQUIRE(rank, (rank->rank == 1 || waited > 0.04) && waited < seconds_now() - start + 0.5, "waited %g s", waited);
    job_barrier(rank, 1);
    buffer_free(rank, &buffer);
}

static void look_for_straggler(const struct job *job)
{
    char command[PATH_MAX + 64];
    snprintf(command, sizeof command, "exec '%s' status --json %d", beside_self("../bin/tutti"), job_pid(job, 0));
    for (double deadline = seconds_now() + 50; !*is_named; sleep_seconds(0.3)) {
        FILE *output = popen(command, "r");
        REQUIRE(NULL, output, "cannot run %s: %m", command);
        json_t *status = json_loadf(output, 0, NULL);
        REQUIRE(NULL, pclose(output) == 0 && status, "%s failed", command);
        int straggler = -1;
        *is_named =
            json_unpack(status, "{s[{s[i!]}]}", "communicators", "stragglers", &straggler) == 0 && straggler == 1;
        REQUIRE(NULL, *is_named || seconds_now() < deadline, "rank 1 was not named: %s", json_dumps(status, 0));
        int global = -1;
        json_unpack(status, "{s[{s{si}}]}", "jobs", "culprit", "global_rank", &global);
        REQUIRE(NULL, !*is_named || global == 11, "the culprit's global rank is %d", global);
        json_decref(status);
    }
}

static int run_with_straggler(struct job *job)
{
    is_named = shared_alloc(sizeof *is_named);
    job->supervise = look_for_straggler;
    return job_run(job);
}

static void leave(struct rank *rank)
{
    OK(ncclCommDestroy(rank->comm));
    rank->comm = NULL;
}

static void make_calls(struct rank *rank)
{
    rank_join(rank);
    struct buffer buffer = buffer_alloc(rank, BUFFER_PLAIN, 64);
    job_barrier(rank, 1);
    OK(ncclAllReduce(buffer.device, buffer.device, 7, ncclFloat, ncclSum, rank->comm, rank->stream));
    OK(ncclGroupStart());
    OK(ncclSend(buffer.device, 3, ncclInt64, 1 - rank->rank, rank->comm, rank->stream));
    OK(ncclRecv(buffer.device + 32, 3, ncclInt64, 1 - rank->rank, rank->comm, rank->stream));
    OK(ncclGroupEnd());
    OK(rank_wait(rank));
    job_barrier(rank, 1);
    leave(rank);
    buffer_free(rank, &buffer);
}

static const struct observer_log *observe_calls(struct rank *rank, const char *variable, const char *library)
{
    setenv(variable, beside_self(library), 1);
    make_calls(rank);
    void *loaded = dlopen(beside_self(library), RTLD_NOW | RTLD_NOLOAD);
    REQUIRE(rank, loaded, "%s was not loaded", library);
    return dlsym(loaded, "observer_log");
}

static void check_plugin(struct rank *rank, int version)
{
    const struct observer_log *log =
        observe_calls(rank, "NCCL_PROFILER_PLUGIN", version == 5 ? "libobserver_v5.so" : "libobserver_v4.so");
    char expected[512];
    const char *parent = version == 5 ? "api" : "group";
    snprintf(
        expected, sizeof expected,
        "init rank %d of 2; AllReduce 7 ncclFloat32 in %s; Send 3 ncclInt64 peer %d in %s; Recv 3 ncclInt64 peer %d "
        "in %s; finalize; ",
        rank->rank, parent, 1 - rank->rank, parent, 1 - rank->rank, parent);
    REQUIRE(rank, strcmp(log->text, expected) == 0, "the plug-in saw: %s", log->text);
    CHECK(log->open == 0 && log->groups == 2 && log->kernels == 3);
    REQUIRE(rank, log->first_kernel_ns > 0 && log->first_kernel_ns < 60 * SECOND, "%lu ns", log->first_kernel_ns);
}

BODY(plugin_v4)
{
    check_plugin(rank, 4);
}

BODY(plugin_v5)
{
    check_plugin(rank, 5);
}

BODY(plugin_that_is_off)
{
    CHECK(observe_calls(rank, "NCCL_PROFILER_PLUGIN", "libobserver_v5.so")->text[0] == 0);
}

BODY(missing_plugin_is_not_fatal)
{
    OK(tuttiBarrier(rank->comm, rank->stream));
}

BODY(nvtx_ranges)
{
    const struct observer_log *log = observe_calls(rank, "NVTX_INJECTION64_PATH", "libobserver_v5.so");
    REQUIRE(rank, strcmp(log->text, "ncclAllReduce count=7 float32; ncclGroup of 2 calls; ") == 0, "%s", log->text);
    CHECK(log->open == 0);
}

static int trace_to_memory(void)
{
    char path[32];
    int fd = output_create();
    snprintf(path, sizeof path, "/proc/self/fd/%d", fd);
    setenv("TUTTI_TRACE_FILE", path, 1);
    return fd;
}

static json_t *read_trace(const struct rank *rank, int fd, size_t most)
{
    char *text = output_read(fd);
    json_t *events = json_loads(text, 0, NULL);
    REQUIRE(rank, events && strlen(text) <= most && strlen(text) > most / 16, "the trace is: %s", text);
    free(text);
    return events;
}

/* Rank 1 comes 0.2 s after rank 0 has issued its call, and rank 0's slice must cover that. */
BODY(trace_has_gpu_times)
{
    int fd = trace_to_memory();
    rank_join(rank);
    struct buffer buffer = buffer_alloc(rank, BUFFER_PLAIN, 64);
    job_barrier(rank, 1);
    if (rank->rank == 1) {
        job_barrier(rank, 1);
        sleep_seconds(0.2);
    }
    double before = (double)wall_ns() / MICROSECOND, start = 0, length = 0;
    OK(ncclAllReduce(buffer.device, buffer.device, 7, ncclFloat, ncclSum, rank->comm, rank->stream));
    if (rank->rank == 0)
        job_barrier(rank, 1);
    double issued = (double)wall_ns() / MICROSECOND;
    OK(rank_wait(rank));
    job_barrier(rank, 1);
    leave(rank);
    json_t *events = read_trace(rank, fd, 4 * KIB);
    const char *name = "";
    json_unpack(json_array_get(events, 3), "{ss sf sf}", "name", &name, "ts", &start, "dur", &length);
    CHECK(strcmp(name, "AllReduce") == 0 && length > 0);
    /* The GPU's clock is matched to the host's by a thread that may lose its processor, which makes all times later. */
    REQUIRE(rank, start > before - 1e4 && start < before + 30e6, "it started after %g us", start - before);
    REQUIRE(rank, rank->rank == 1 || start + length > issued + 1e5, "it ended %g us after its issue",
            start + length - issued);
    json_decref(events);
    buffer_free(rank, &buffer);
}

BODY(trace_stops_at_its_limit)
{
    int fd = trace_to_memory();
    rank_join(rank);
    for (int i = 0; i < 2000; i++)
        OK(tuttiBarrier(rank->comm, rank->stream));
    leave(rank);
    json_t *events = read_trace(rank, fd, 100 * KIB);
    const char *last = json_string_value(json_object_get(json_array_get(events, json_array_size(events) - 1), "name"));
    CHECK(last && strcmp(last, "tutti_trace_cut") == 0);
    json_decref(events);
}

int main(int argc, char **argv)
{
    static const struct test_case cases[] = {
        CASE_ON(ON_HOST, counts_are_exact, .nranks = 1),
        CASE_ON(ON_ANY, links_count_their_bytes, .nranks = 2, .hosts = "1"),
        {"straggler", {.nranks = 2, .body = straggler_is_named}, ON_ANY, run_with_straggler},
        {"straggler_on_another_host",
         {.nranks = 2, .hosts = "1", .body = straggler_is_named},
         ON_ANY,
         run_with_straggler},
        CASE_ON(ON_ANY, plugin_v4, .nranks = 2, .unjoined = true),
        CASE_ON(ON_ANY, plugin_v5, .nranks = 2, .unjoined = true),
        CASE_ON(ON_HOST, plugin_that_is_off, .nranks = 2, .unjoined = true, .settings = "OBSERVER_IS_OFF=1"),
        CASE_ON(ON_HOST, missing_plugin_is_not_fatal, .nranks = 2, .settings = "NCCL_PROFILER_PLUGIN=absent"),
        CASE_ON(ON_ANY, nvtx_ranges, .nranks = 2, .unjoined = true),
        CASE_ON(ON_GPU, trace_has_gpu_times, .nranks = 2, .unjoined = true),
        CASE_ON(ON_HOST, trace_stops_at_its_limit, .nranks = 1, .unjoined = true, .settings = "TUTTI_TRACE_LIMIT=100K"),
    };
    return runner_main(argc, argv, cases, COUNT_OF(cases));
}
