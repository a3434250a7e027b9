/* Processes with odd limits, descriptors and stacks. */
#include "faults/scenario.h"
#include <fcntl.h>
#include <jansson.h>
#include <link.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/resource.h>

static void limit_file_size(size_t bytes)
{
    struct rlimit limit;
    getrlimit(RLIMIT_FSIZE, &limit);
    limit.rlim_cur = bytes ?: limit.rlim_max;
    REQUIRE(NULL, setrlimit(RLIMIT_FSIZE, &limit) == 0, "cannot limit the size of files: %m");
}

static void join_under_file_limit(struct rank *rank)
{
    limit_file_size(32 * KIB);
    ncclResult_t result = ncclCommInitRank(&rank->comm, rank->nranks, job_id(rank->job), rank->rank);
    limit_file_size(0);
    EXPECT_FAILURE(rank, result, rank->rank == 0 ? ncclSystemError : ncclRemoteError, "ulimit -f");
}

/* The limit stands in for a full disk: both cut a write short. */
static void trace_beyond_limit(struct rank *rank)
{
    char path[64];
    snprintf(path, sizeof path, "/proc/self/fd/%d", memfd_create("trace", 0));
    setenv("TUTTI_TRACE_FILE", path, 1);
    rank_join(rank);
    limit_file_size(variant_of(rank));
    for (int i = 0; i < 3000; i++)
        OK(all_reduce(rank, 1));
    OK(ncclCommDestroy(rank->comm));
    rank->comm = NULL;
    limit_file_size(0);
    json_error_t error;
    json_t *events = json_load_file(path, 0, &error);
    REQUIRE(rank, json_array_size(events) > 100, "the trace is broken or empty: %s", error.text);
    json_decref(events);
}

static void warned_of_trace(const char *output)
{
    EXPECT_TEXT(NULL, output, "the trace stops here");
}

/* Rank 0 has opened sockets already, for the id. */
static void close_standard_descriptors(struct rank *rank)
{
    int kept = fcntl(STDERR_FILENO, F_DUPFD_CLOEXEC, 10), written = 0;
    for (int fd = 0; fd <= STDERR_FILENO; fd++)
        close(fd);
    rank_join(rank);
    for (int fd = 0; fd <= STDERR_FILENO; fd++)
        written += write(fd, "the application's output", 24) >= 0 || errno != EBADF;
    dup2(kept, STDERR_FILENO);
    CHECK(written == 0);
    expect_working(rank, rank->comm);
}

static void log_to_closed_pipe(struct rank *rank)
{
    int ends[2], kept = dup(STDERR_FILENO);
    CHECK(kept >= 0 && pipe(ends) == 0 && close(ends[0]) == 0 && dup2(ends[1], STDERR_FILENO) >= 0);
    setenv("TUTTI_TRACE_FILE_MISSPELT", "1", 1); /* which earns a notice */
    rank_join(rank);
    dup2(kept, STDERR_FILENO);
    expect_working(rank, rank->comm);
}

static void *live_a_life(void *argument)
{
    struct rank *rank = argument;
    static float values[1 << 16];
    ncclComm_t child, survivors;
    rank_join(rank);
    OK(ncclAllReduce(values, values, COUNT_OF(values), ncclFloat, ncclSum, rank->comm, NULL));
    OK(ncclCommSplit(rank->comm, 0, 0, &child, NULL));
    CHECK(ncclAllReduce(values, values, 1 + rank->rank, ncclFloat, ncclSum, child, NULL) == ncclInvalidUsage);
    OK(tuttiCommRecover(child, &survivors, NULL, NULL));
    OK(ncclCommAbort(child));
    OK(ncclCommShrink(survivors, (int[]){1 - rank->rank}, 1, &child, NULL, NCCL_SHRINK_ABORT));
    OK(ncclCommDestroy(child));
    OK(ncclCommDestroy(survivors));
    return NULL;
}

/* The harness's copy of the library has thread-local storage too, which comes out of every thread's stack. */
static int add_own_storage(struct dl_phdr_info *program, __attribute__((unused)) size_t size, void *bytes)
{
    for (int i = 0; i < program->dlpi_phnum; i++)
        *(size_t *)bytes += program->dlpi_phdr[i].p_type == PT_TLS ? program->dlpi_phdr[i].p_memsz : 0;
    return 1;
}

/* It is the default too, so the library's own threads would get it. Sanitizers need far more themselves. */
static void live_on_small_stack(struct rank *rank)
{
    pthread_attr_t attributes;
    pthread_t thread;
    size_t bytes = 32 * KIB;
    dl_iterate_phdr(add_own_storage, &bytes);
    pthread_attr_init(&attributes);
#if !defined __SANITIZE_ADDRESS__ && !defined __SANITIZE_THREAD__
    CHECK(pthread_attr_setstacksize(&attributes, MAX(bytes, (size_t)PTHREAD_STACK_MIN)) == 0);
#endif
    CHECK(pthread_setattr_default_np(&attributes) == 0);
    CHECK(pthread_create(&thread, NULL, live_a_life, rank) == 0 && pthread_join(thread, NULL) == 0);
    pthread_attr_destroy(&attributes);
}

static void set_clock_ahead(const struct rank *rank)
{
    CHECK(unshare(CLONE_NEWTIME) == 0);
    FILE *offsets = fopen("/proc/self/timens_offsets", "w");
    CHECK(offsets && fputs("monotonic 100000 0\n", offsets) >= 0 && fclose(offsets) == 0);
    int fd = open("/proc/self/ns/time_for_children", O_RDONLY);
    CHECK(fd >= 0 && setns(fd, CLONE_NEWTIME) == 0 && close(fd) == 0);
}

/* By rank 1's clock, rank 0 has shown no sign of life for a day. By rank 0's, rank 1's turn to inquire lasts as long.
 */
static void differ_in_clocks(struct rank *rank)
{
    char *memory = memory_of(rank);
    if (rank->rank == 1)
        set_clock_ahead(rank);
    rank_join(rank);
    sleep_seconds(rank->rank == 0 ? 0.6 : 0);
    EXPECT_FAILURE(rank, ncclRecv(memory, 1, ncclChar, !rank->rank, rank->comm, NULL), ncclInvalidUsage,
                   "wait on each other");
}

const struct scenario surroundings_scenarios[] = {
    {"clocks_differ", 2, ON_HOST | UNJOINED | OWN_NAMESPACE, differ_in_clocks},
    {"file_size_limit", 2, ON_HOST | UNJOINED, join_under_file_limit},
    {"trace_beyond_limit", 1, ON_HOST | UNJOINED, trace_beyond_limit, 100000, .check_output = warned_of_trace},
    {"closed_standard_descriptors", 2, ON_HOST | ACROSS_HOSTS | UNJOINED, close_standard_descriptors},
    {"log_to_closed_pipe", 1, ON_HOST | UNJOINED, log_to_closed_pipe},
    {"small_stacks", 2, ON_HOST | ACROSS_HOSTS | UNJOINED, live_on_small_stack},
    {0},
};
