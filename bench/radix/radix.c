/* Sets exact radices beside fixed radices, the ring and the circulant schedule, in an all-gather over loopback TCP with
 * a pretended host for each rank. It fails unless every rank's rounds, messages and bytes on the wire are the plan's.
 */
#include "common/tool.h"
#include "harness/harness.h"
#include "traffic.h"
#include <getopt.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const char usage[] = "Usage: radix_bench [-e] [-i CALLS] RANKS...\n"
                            "  -e        only exact radices\n"
                            "  -i CALLS  how many calls to time (default 50)\n";

enum { CHUNK_BYTES = 1024 };

static const struct {
    const char *name, *algorithm, *radix;
} schedules[] = {{"exact", "radix", "auto"}, {"fixed 2", "radix", "2"}, {"fixed 4", "radix", "4"},
                 {"fixed 8", "radix", "8"},  {"ring", "ring", "auto"},  {"circulant", "circulant", "auto"}};

struct trial {
    int ncalls;
    struct wire_traffic traffic; /* of rank 0 */
    double microseconds;
};

static char byte_of(size_t offset)
{
    return (char)hash_mix(1, offset);
}

static void run_rank(struct rank *rank, int nranks)
{
    struct trial *trial = rank->job->context;
    size_t total = (size_t)rank->nranks * CHUNK_BYTES;
    char chunk[CHUNK_BYTES], *all = allocate(total, 1);
    for (size_t i = 0; i < CHUNK_BYTES; i++)
        chunk[i] = byte_of((size_t)rank->rank * CHUNK_BYTES + i);
    /* The first call connects. */
    MUST(rank, ncclAllGather(chunk, all, CHUNK_BYTES, ncclUint8, rank->comm, NULL));
    memset(all, 0, total);
    job_barrier(rank, nranks);

    wire_start_counting();
    MUST(rank, ncclAllGather(chunk, all, CHUNK_BYTES, ncclUint8, rank->comm, NULL));
    struct wire_traffic seen = wire_stop_counting();
    struct wire_traffic planned = expect_all_gather(rank->nranks, rank->rank, CHUNK_BYTES).traffic;
    REQUIRE(rank, seen.rounds == planned.rounds && seen.messages == planned.messages && seen.bytes == planned.bytes,
            "%ld rounds, %ld messages and %zu bytes on the wire, but %ld, %ld and %zu in the plan", seen.rounds,
            seen.messages, seen.bytes, planned.rounds, planned.messages, planned.bytes);
    for (size_t i = 0; i < total; i++)
        REQUIRE(rank, all[i] == byte_of(i), "byte %zu is wrong", i);
    job_barrier(rank, nranks);

    double start = seconds_now();
    for (int i = 0; i < trial->ncalls; i++)
        MUST(rank, ncclAllGather(chunk, all, CHUNK_BYTES, ncclUint8, rank->comm, NULL));
    if (rank->rank == 0)
        *trial = (struct trial){trial->ncalls, seen, (seconds_now() - start) * 1e6 / trial->ncalls};
    free(all);
}

int main(int argc, char **argv)
{
    struct trial *trial = shared_alloc(sizeof *trial);
    size_t nschedules = COUNT_OF(schedules);
    trial->ncalls = 50;
    for (int option; (option = getopt(argc, argv, "ei:")) != -1;) {
        if (option == 'e')
            nschedules = 1;
        else if (option == 'i')
            trial->ncalls = (int)parse_integer("-i", optarg, 1, 1000000);
        else
            die_usage("%s", usage);
    }
    if (optind == argc)
        die_usage("%s", usage);
    setenv("NCCL_NET", "Socket", 1);
    setenv("NCCL_SOCKET_IFNAME", "lo", 1);
    /* With one connection for each peer, a link adds no announcements to the bytes that are counted. */
    setenv("NCCL_SOCKET_NTHREADS", "0", 1);
    printf(
        "All-gather of %d bytes a rank. Rounds, messages and bytes are one rank's, counted at its sockets.\n"
        "With more ranks than cores, the measured time is the processors' total work, and not a network's latency.\n\n"
        "| Ranks | Schedule | Plan | Rounds | Messages | Bytes | Predicted µs | Measured µs |\n"
        "|---|---|---|---|---|---|---|---|\n",
        CHUNK_BYTES);
    for (int i = optind; i < argc; i++) {
        int nranks = (int)parse_integer("RANKS", argv[i], 2, HARNESS_MAX_RANKS);
        for (size_t s = 0; s < nschedules; s++) {
            setenv("TUTTI_ALGO", schedules[s].algorithm, 1);
            setenv("TUTTI_ALLGATHER_RADIX", schedules[s].radix, 1);
            fflush(stdout);
            if (job_run(&(struct job){nranks, .hosts = "1", .seconds = 150, .body = run_rank, .context = trial}))
                return 1;
            struct expectation expectation = expect_all_gather(nranks, 0, CHUNK_BYTES);
            printf("| %d | %s | %s | %ld | %ld | %zu | %.0f | %.0f |\n", nranks, schedules[s].name,
                   expectation.schedule, trial->traffic.rounds, trial->traffic.messages, trial->traffic.bytes,
                   expectation.microseconds, trial->microseconds);
        }
    }
    return 0;
}
