/* What a rank of a large host reads, wakes and maps. */
#include "harness/runner.h"
#include <math.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/un.h>

enum { MOST_RANKS = HARNESS_MAX_RANKS, LARGE_COUNT = 256 * 1024, ALL_REDUCE_FUNCTION = 4 };
enum collective {
    ALL_REDUCE,
    ALL_GATHER,
    REDUCE_SCATTER,
    BROADCAST,
    REDUCE,
    GATHER,
    SCATTER,
    ALL_TO_ALL,
    BARRIER,
    CALLS
};

static _Thread_local struct sockaddr_un woken[MOST_RANKS];
static _Thread_local int nwoken;

/* A doorbell is rung with sendto. */
__attribute__((visibility("default"))) ssize_t sendto(int fd, const void *bytes, size_t size, int flags,
                                                      __CONST_SOCKADDR_ARG to, socklen_t length)
{
    if (length && to.__sockaddr__->sa_family == AF_UNIX && nwoken < MOST_RANKS) {
        int known = 0;
        while (known < nwoken && memcmp(&woken[known], to.__sockaddr__, length) != 0)
            known++;
        if (known == nwoken)
            memcpy(&woken[nwoken++], to.__sockaddr__, length);
    }
    return syscall(SYS_sendto, fd, bytes, size, flags, to.__sockaddr__, length);
}

static char *shared, *shared_end;
static volatile sig_atomic_t pages_touched;

static void on_first_touch(int number, siginfo_t *info, void *context)
{
    (void)context;
    char *at = info->si_addr;
    if (at < shared || at >= shared_end)
        signal(number, SIG_DFL);
    else
        mprotect(at - (at - shared) % getpagesize(), 1, PROT_READ | PROT_WRITE);
    pages_touched++;
}

static void find_shared_memory(const struct rank *rank)
{
    FILE *maps = fopen("/proc/self/maps", "r");
    CHECK(maps);
    for (char line[512]; fgets(line, sizeof line, maps);)
        if (strstr(line, "memfd:tutti-data"))
            CHECK(sscanf(line, "%p-%p", (void **)&shared, (void **)&shared_end) == 2);
    fclose(maps);
    CHECK(shared);
    CHECK(sigaction(SIGSEGV, &(struct sigaction){.sa_sigaction = on_first_touch, .sa_flags = SA_SIGINFO}, NULL) == 0);
}

static long page_tables_kib(const struct rank *rank)
{
    FILE *status = fopen("/proc/self/status", "r");
    CHECK(status);
    long kib = 0;
    for (char line[256]; fgets(line, sizeof line, status);)
        sscanf(line, "VmPTE: %ld", &kib);
    fclose(status);
    CHECK(kib > 0);
    return kib;
}

/* Makes a call of one element for each rank, and checks its result. */
static void small_call(const struct rank *rank, enum collective call)
{
    int me = rank->rank, n = rank->nranks, root = n / 3;
    float in[MOST_RANKS], out[MOST_RANKS] = {0}, ranks_sum = (float)(n * (n - 1)) / 2;
    for (int peer = 0; peer < n; peer++)
        in[peer] = (float)(me + peer * n);
    switch (call) {
    case ALL_REDUCE:
        OK(ncclAllReduce(in, out, 1, ncclFloat, ncclSum, rank->comm, NULL));
        CHECK(out[0] == ranks_sum);
        break;
    case ALL_GATHER:
    case GATHER:
        OK(call == GATHER ? ncclGather(in, out, 1, ncclFloat, root, rank->comm, NULL)
                          : ncclAllGather(in, out, 1, ncclFloat, rank->comm, NULL));
        for (int peer = 0; peer < n && (call == ALL_GATHER || me == root); peer++)
            CHECK(out[peer] == (float)peer);
        break;
    case REDUCE_SCATTER:
        OK(ncclReduceScatter(in, out, 1, ncclFloat, ncclSum, rank->comm, NULL));
        CHECK(out[0] == ranks_sum + (float)(me * n * n));
        break;
    case BROADCAST:
        OK(ncclBroadcast(in, out, 1, ncclFloat, root, rank->comm, NULL));
        CHECK(out[0] == (float)root);
        break;
    case REDUCE:
        OK(ncclReduce(in, out, 1, ncclFloat, ncclSum, root, rank->comm, NULL));
        CHECK(me != root || out[0] == ranks_sum);
        break;
    case SCATTER:
        OK(ncclScatter(in, out, 1, ncclFloat, root, rank->comm, NULL));
        CHECK(out[0] == (float)(root + me * n));
        break;
    case ALL_TO_ALL:
        OK(ncclAlltoAll(in, out, 1, ncclFloat, rank->comm, NULL));
        for (int peer = 0; peer < n; peer++)
            CHECK(out[peer] == (float)(peer + me * n));
        break;
    default:
        OK(tuttiBarrier(rank->comm, NULL));
    }
}

/* The last rank to come finds all the others asleep. */
static void count_small_call(struct rank *rank, enum collective call)
{
    job_barrier(rank, 1);
    if (rank->rank == rank->nranks / 3)
        sleep_seconds(0.05);
    nwoken = pages_touched = 0;
    CHECK(mprotect(shared, shared_end - shared, PROT_NONE) == 0);
    small_call(rank, call);
    CHECK(mprotect(shared, shared_end - shared, PROT_READ | PROT_WRITE) == 0);
}

/* Prints the most that any rank has counted. */
static void report(const struct rank *rank, const char *what, int count)
{
    OK(ncclAllReduce(&count, &count, 1, ncclInt, ncclMax, rank->comm, NULL));
    if (rank->rank == 0)
        fprintf(stderr, "%s: %d\n", what, count);
}

static int logarithm(const struct rank *rank)
{
    return (int)ceil(log2(rank->nranks));
}

/* No two peers write to one page, so there are at least as many pages as peers. A peer usually takes two to four. */
BODY(small_calls_have_few_peers)
{
    find_shared_memory(rank);
    int most_woken = 0, most_pages = 0;
    for (enum collective call = 0; call < CALLS; call++) {
        count_small_call(rank, call);
        REQUIRE(rank, nwoken <= 3 * logarithm(rank), "call %d woke %d ranks", call, nwoken);
        REQUIRE(rank, pages_touched <= 12 * logarithm(rank), "call %d touched %d pages", call, pages_touched);
        most_woken = MAX(most_woken, nwoken);
        most_pages = MAX(most_pages, pages_touched);
    }
    report(rank, "ranks woken", most_woken);
    report(rank, "pages touched", most_pages);
}

/* Which also shows that the counting sees a rank that reads and wakes all. */
BODY(rank_order_takes_every_peer)
{
    find_shared_memory(rank);
    count_small_call(rank, ALL_REDUCE);
    CHECK(pages_touched >= rank->nranks);
    int most_woken = nwoken;
    OK(ncclAllReduce(&most_woken, &most_woken, 1, ncclInt, ncclMax, rank->comm, NULL));
    CHECK(most_woken > 0);

    float value = rank->rank == 0 ? 0x1p24F : 1; /* any other order adds some of the ones first */
    OK(ncclAllReduce(&value, &value, 1, ncclFloat, ncclSum, rank->comm, NULL));
    CHECK(value == 0x1p24F);
}

static void large_call(const struct rank *rank)
{
    static int values[LARGE_COUNT];
    for (int i = 0; i < LARGE_COUNT; i++)
        values[i] = i;
    OK(ncclAllReduce(values, values, LARGE_COUNT, ncclInt, ncclSum, rank->comm, NULL));
    for (int i = 0; i < LARGE_COUNT; i++)
        CHECK(values[i] == i * rank->nranks);
}

BODY(page_tables_grow_with_the_logarithm)
{
    long before = page_tables_kib(rank);
    small_call(rank, ALL_REDUCE);
    large_call(rank);
    long tables = (page_tables_kib(rank) - before) * KIB / getpagesize();
    REQUIRE(rank, tables <= 5L * logarithm(rank), "the calls took %ld page tables", tables);
    report(rank, "page tables", (int)tables);
}

/* For a machine whose processors are each a domain. Ranks take them in turn, so no domain has two ranks in a row. */
BODY(calls_go_by_domain)
{
    cpu_set_t own = {0};
    CPU_SET(rank->rank % sysconf(_SC_NPROCESSORS_ONLN), &own);
    CHECK(sched_setaffinity(0, sizeof own, &own) == 0);
    rank_join(rank);
    for (enum collective call = 0; call < CALLS; call++)
        small_call(rank, call);
    large_call(rank);

    int algorithm, protocol, channels;
    const char *name;
    OK(rcclGetAlgoInfo(rank->comm, ALL_REDUCE_FUNCTION, LARGE_COUNT, ncclInt, 0, 0, 1, &algorithm, &protocol,
                       &channels));
    OK(rcclGetAlgoName(algorithm, &name));
    REQUIRE(rank, strcasecmp(name, "twolevel") == 0, "the algorithm is %s", name);

    /* Only its own domain and its rail. */
    int domains = (int)sysconf(_SC_NPROCESSORS_ONLN), peers = (int)divide_up(rank->nranks, domains) + domains - 2;
    nwoken = 0;
    large_call(rank);
    REQUIRE(rank, nwoken <= peers, "woke %d ranks", nwoken);
}

BODY(mismatch_is_found)
{
    int values[2] = {0};
    job_barrier(rank, 1);
    ncclResult_t result = ncclAllReduce(values, values, rank->rank == 13 ? 2 : 1, ncclInt, ncclSum, rank->comm, NULL);
    CHECK(result == ncclInvalidUsage);
    REQUIRE(rank, strstr(ncclGetLastError(rank->comm), "count=2"), "%s", ncclGetLastError(rank->comm));
}

/* One rank reads all the others directly, for the sake of rounding, while they follow a plan. */
BODY(mismatch_of_methods_is_found)
{
    float value = 0;
    job_barrier(rank, 1);
    ncclDataType_t type = rank->rank == 13 ? ncclBfloat16 : ncclFloat;
    CHECK(ncclAllReduce(&value, &value, 1, type, ncclSum, rank->comm, NULL) == ncclInvalidUsage);
    REQUIRE(rank, strstr(ncclGetLastError(rank->comm), "bfloat16"), "%s", ncclGetLastError(rank->comm));
}

BODY(abort_reaches_every_rank)
{
    job_barrier(rank, 1);
    if (rank->rank == 13) {
        sleep_seconds(0.1);
        OK(ncclCommAbort(rank->comm));
        rank->comm = NULL;
        return;
    }
    CHECK(tuttiBarrier(rank->comm, NULL) == ncclRemoteError);
    REQUIRE(rank, strstr(ncclGetLastError(rank->comm), "rank 13"), "%s", ncclGetLastError(rank->comm));
}

int main(int argc, char **argv)
{
    static const struct test_case cases[] = {
        CASE(small_calls_have_few_peers, .nranks = 17),
        CASE(small_calls_have_few_peers, .nranks = 64),
        CASE(small_calls_have_few_peers, .nranks = 128, .seconds = 120),
        CASE(page_tables_grow_with_the_logarithm, .nranks = 17),
        CASE(page_tables_grow_with_the_logarithm, .nranks = 64),
        CASE(page_tables_grow_with_the_logarithm, .nranks = 128, .seconds = 120),
        CASE(rank_order_takes_every_peer, .nranks = 24, .settings = "TUTTI_REPRODUCIBLE=1"),
        CASE(rank_order_takes_every_peer, .nranks = 24, .settings = "TUTTI_ALGO=direct,pairwise"),
        CASE(mismatch_is_found, .nranks = 24),
        CASE(mismatch_of_methods_is_found, .nranks = 24),
        CASE(abort_reaches_every_rank, .nranks = 24),
    };
    static const struct test_case on_nodes = CASE(calls_go_by_domain, .nranks = 19, .unjoined = true, .seconds = 240);
    if (getenv("ON_NODES"))
        return runner_main(argc, argv, &on_nodes, 1);
    return runner_main(argc, argv, cases, COUNT_OF(cases));
}
