/* What a job shows of itself and what it leaves behind, and properties that hold only over many calls. */
#include "faults/scenario.h"
#include <dirent.h>
#include <jansson.h>
#include <libgen.h>
#include <limits.h>
#include <malloc.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

static void run_status(pid_t subject, char *output, size_t size)
{
    char self[PATH_MAX] = "", tool[PATH_MAX + 16], pid[16];
    REQUIRE(NULL, readlink("/proc/self/exe", self, sizeof self - 1) > 0, "%m");
    snprintf(tool, sizeof tool, "%s/../bin/tutti", dirname(self));
    snprintf(pid, sizeof pid, "%d", subject);
    int kept = memfd_create("status", 0), status = 1;
    pid_t child = fork();
    if (child == 0) {
        dup2(kept, STDOUT_FILENO);
        execl(tool, tool, "status", pid, NULL);
        _exit(1);
    }
    REQUIRE(NULL, waitpid(child, &status, 0) == child && status == 0, "%s status failed", tool);
    ssize_t length = pread(kept, output, size - 1, 0);
    output[MAX(length, 0)] = 0;
    close(kept);
}

static void look_at_stopped_job(const struct job *job)
{
    char output[8192];
    cue_await(job, job->nranks);
    do
        run_status(job_pid(job, 0), output, sizeof output);
    while (occurrences(output, "waiting for ") < 2);
    EXPECT_TEXT(NULL, output, "communicator \"world\"", "3 of 3 ranks", "idle", "last:      operation 1, AllReduce",
                "current:   operation 2, AllReduce count=7 float32 sum\n    waits for: rank 1, rank 2\n",
                "current:   transfer 1, Recv count=5 int8 peer=2\n    waits for: rank 2\n");
    if (getenv("SHOW_ERRORS"))
        fputs(output, stdout);

    for (int rank = 0; rank < job->nranks; rank++)
        job_signal(job, rank, SIGSTOP);
    do
        run_status(job_pid(job, 1), output, sizeof output);
    while (occurrences(output, "stopped") < job->nranks);
    EXPECT_TEXT(NULL, output, "Recv count=5 int8 peer=2\n    waits for: rank 2\n");
    for (int rank = 0; rank < job->nranks; rank++)
        job_signal(job, rank, SIGCONT);
    cue_give(job);
}

static void be_looked_at(struct rank *rank)
{
    expect_working(rank, rank->comm);
    cue_give(rank->job);
    if (rank->rank == 1)
        MUST(rank, outcome(rank, ncclRecv(memory_of(rank), 5, ncclChar, 2, rank->comm, rank->stream)));
    if (rank->rank == 2) {
        cue_await(rank->job, rank->nranks + 1);
        MUST(rank, ncclSend(memory_of(rank), 5, ncclChar, 1, rank->comm, rank->stream));
    }
    MUST(rank, all_reduce(rank, 7));
}

static int count_events(json_t *events, const char *key, const char *value)
{
    int count = 0;
    for (size_t i = 0; i < json_array_size(events); i++) {
        const char *found = json_string_value(json_object_get(json_array_get(events, i), key));
        count += found && strcmp(found, value) == 0;
    }
    return count;
}

enum { OWN_PATHS, SAME_PATH };

static void write_trace(struct rank *rank)
{
    enum { CALLS = 1000 };
    static const char name[] = "a \"name\"\\\n";
    char directory[64], path[128];
    snprintf(directory, sizeof directory, "/tmp/tutti-trace-%d", getppid());
    REQUIRE(rank, rank->rank > 0 || mkdir(directory, 0700) == 0, "%s: %m", directory);
    job_barrier(rank, 1);
    snprintf(path, sizeof path, variant_of(rank) == SAME_PATH ? "%s/trace" : "%s/trace.%%p", directory);
    setenv("TUTTI_TRACE_FILE", path, 1);
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.commName = name;
    MUST(rank, ncclCommInitRankConfig(&rank->comm, rank->nranks, job_id(rank->job), rank->rank, &config));
    for (int i = 0; i < CALLS; i++)
        MUST(rank, all_reduce(rank, 3));
    MUST(rank, ncclCommDestroy(rank->comm));
    rank->comm = NULL;

    json_error_t error;
    snprintf(path, sizeof path, "%s/trace.%d", directory, getpid());
    if (variant_of(rank) == SAME_PATH && access(path, F_OK) != 0)
        *strrchr(path, '.') = 0;
    json_t *events = json_load_file(path, 0, &error);
    unlink(path);
    rmdir(directory);
    REQUIRE(rank, events, "the trace is not JSON: %s", error.text);
    int version = 0;
    const char *track = "";
    json_unpack(events, "[{s:{s:i}},{s:{s:s}}]", "args", "version", &version, "args", "name", &track);
    REQUIRE(rank, version == 1 && strncmp(track, name, strlen(name)) == 0, "version %d, track %s", version, track);
    REQUIRE(rank, count_events(events, "name", "AllReduce") == CALLS && count_events(events, "ph", "E") == CALLS,
            "each call must begin and end once");
    json_decref(events);
}

static void trace_nowhere(struct rank *rank)
{
    ncclResult_t result = ncclCommInitRank(&rank->comm, 1, job_id(rank->job), 0);
    rank->comm = NULL;
    EXPECT_FAILURE(rank, result, ncclSystemError, "/dev/null/trace", "TUTTI_TRACE_FILE");
}

static int entries_in(const char *path)
{
    DIR *directory = opendir(path);
    REQUIRE(NULL, directory, "%s: %m", path);
    int count = 0;
    while (readdir(directory))
        count++;
    closedir(directory);
    return count;
}

static void cycle_communicator(const struct rank *rank)
{
    ncclComm_t child;
    MUST(rank, ncclCommSplit(rank->comm, 0, rank->rank, &child, NULL));
    expect_working(rank, child);
    job_barrier((struct rank *)rank, 1);
    MUST(rank, (rank->rank ? ncclCommAbort : ncclCommDestroy)(child));
}

static void leak_nothing(struct rank *rank)
{
    enum { CYCLES = 20 };
    cycle_communicator(rank);
    int descriptors = entries_in("/proc/self/fd"), threads = entries_in("/proc/self/task");
    for (int i = 0; i < CYCLES; i++)
        cycle_communicator(rank);
    /* The last communicator's may still be closing. */
    while (entries_in("/proc/self/fd") >= descriptors + CYCLES || entries_in("/proc/self/task") >= threads + CYCLES) {
        rank_doing(rank, "waiting for descriptors and threads to go");
        sleep_seconds(0.01);
    }
}

static void group_often(struct rank *rank)
{
    enum { SETTLED = 1000, GROUPS = 1000000 };
    char *memory = memory_of(rank);
    size_t before = 0;
    for (int i = 0; i < GROUPS; i++) {
        before = i == SETTLED ? mallinfo2().uordblks : before;
        MUST(rank, ncclGroupStart());
        MUST(rank, ncclAllReduce(memory, memory, 1, ncclFloat, ncclSum, rank->comm, NULL));
        MUST(rank, ncclGroupEnd());
    }
    size_t after = mallinfo2().uordblks;
    REQUIRE(rank, after < before + MIB, "the heap grew from %zu to %zu bytes", before, after);
}

static void round_once(struct rank *rank)
{
    enum { BFLOAT16_1 = 0x3f80, BFLOAT16_256 = 0x4380, BFLOAT16_264 = 0x4384 };
    uint16_t *value = (uint16_t *)buffer_of(rank)->host;
    *value = rank->rank == 0 ? BFLOAT16_256 : BFLOAT16_1;
    buffer_upload(rank, buffer_of(rank), sizeof *value);
    MUST(rank, ncclAllReduce(memory_of(rank), memory_of(rank), 1, ncclBfloat16, ncclSum, rank->comm, rank->stream));
    buffer_download(rank, buffer_of(rank), sizeof *value);
    MUST(rank, rank_wait(rank));
    REQUIRE(rank, *value == BFLOAT16_264, "256 and seven 1s gave 0x%x", *value);
}

/* With no setting, and sums that depend on their order: every rank gets the same bits, whoever arrives first. */
static void repeat_bits(struct rank *rank)
{
    const struct buffer *buffer = buffer_of(rank);
    float *values = (float *)buffer->host;
    for (size_t count = 5; count * sizeof(float) < MEMORY_BYTES / 4; count *= 17) {
        uint64_t first_hash = 0;
        for (int last = 0; last < rank->nranks; last++) {
            for (size_t i = 0; i < count; i++)
                values[i] = 1 / (float)(hash_mix(i, rank->rank + 1) % 100003 + 1);
            buffer_upload(rank, buffer, count * sizeof(float));
            sleep_seconds(rank->rank == last ? 0.002 : 0);
            MUST(rank, all_reduce(rank, count));
            buffer_download(rank, buffer, count * sizeof(float));
            MUST(rank, rank_wait(rank));
            uint64_t hash = 0, *hashes = (uint64_t *)buffer->host;
            for (size_t i = 0; i < count; i++)
                hash = hash_mix(hash, ((const uint32_t *)buffer->host)[i]);
            first_hash = last == 0 ? hash : first_hash;
            *hashes = hash;
            buffer_upload(rank, buffer, sizeof hash);
            MUST(rank, ncclBcast(buffer->device, 1, ncclUint64, 0, rank->comm, rank->stream));
            buffer_download(rank, buffer, sizeof hash);
            MUST(rank, rank_wait(rank));
            REQUIRE(rank, hash == first_hash && hash == *hashes, "a sum of %zu floats has other bits", count);
        }
    }
}

const struct scenario insight_scenarios[] = {
    {"status", 3, ON_HOST | ON_GPU, be_looked_at, .supervise = look_at_stopped_job},
    {"trace", 2, ON_HOST | UNJOINED, write_trace, OWN_PATHS},
    {"trace_to_one_path", 3, ON_HOST | UNJOINED, write_trace, SAME_PATH},
    {"trace_nowhere", 1, ON_HOST | UNJOINED, trace_nowhere, 0, "TUTTI_TRACE_FILE=/dev/null/trace"},
    {"leak_nothing", 3, ANYWHERE, leak_nothing},
    {"group_often", 1, ON_HOST, group_often},
    {"round_once", 8, ON_HOST | ON_GPU, round_once},
    {"repeat_bits", 5, ANYWHERE, repeat_bits},
    {0},
};
