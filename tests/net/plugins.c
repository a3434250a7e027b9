/* Jobs that are given a net plug-in, which may be absent or broken. */
#include "net/census.h"
#include "net/lab.h"
#include <signal.h>

static void sum_on_own_host(int rank, int nranks)
{
    ncclComm_t comm = lab_join_as_own_host(rank, nranks);
    MUST(NULL, lab_sum(comm, 500000));
    MUST(NULL, ncclCommDestroy(comm));
}

static void expect_fallback(void (*body)(int rank, int nranks), const char *setting, const char *value,
                            const char *cause)
{
    setenv("NCCL_NET_PLUGIN", PLUGIN_DIRECTORY "/libnccl-net-test12.so", 1);
    setenv(setting, value, 1);
    lab_keep_notices();
    lab_run(3, body);
    lab_expect_notice(cause, 1);
    unsetenv(setting);
}

static void fallbacks(void)
{
    setenv("TUTTI_LINK_TIMEOUT", "2", 1);
    expect_fallback(sum_on_own_host, "NCCL_NET_PLUGIN", "absent", "libnccl-net-absent.so: cannot open");
    expect_fallback(sum_on_own_host, "NCCL_NET_PLUGIN", "libm.so.6", "is no net plug-in");
    expect_fallback(sum_on_own_host, "NCCL_NET", "Another net", "is called \"Test net\", not \"Another net\"");
    expect_fallback(sum_on_own_host, "TEST_PLUGIN", "declines", "has declined");
    expect_fallback(sum_on_own_host, "TEST_PLUGIN", "dead", "did not pass within 2 s");
    unsetenv("TUTTI_LINK_TIMEOUT");
    expect_fallback(sum_on_own_host, "TEST_PLUGIN", "alters", "the data came altered");
}

static void alter_beside_slow_rank(int rank, int nranks)
{
    if (rank == 0)
        setenv("TEST_PLUGIN", "listens_slowly", 1);
    sum_on_own_host(rank, nranks);
}

/* Ranks 1 and 2 have each other's data long before their trials with rank 0 end. */
static void notice_gives_the_cause(void)
{
    expect_fallback(alter_beside_slow_rank, "TEST_PLUGIN", "alters", "2 of 3 ranks.*the data came altered");
}

static void refuse_sends_on_last_rank(int rank, int nranks)
{
    if (rank == nranks - 1)
        setenv("TEST_PLUGIN", "refuses_sends", 1);
    sum_on_own_host(rank, nranks);
}

/* Its neighbours only see that nothing comes. */
static void notice_prefers_cause_to_timeout(void)
{
    expect_fallback(refuse_sends_on_last_rank, "TUTTI_LINK_TIMEOUT", "2",
                    "cannot use. rank 2 (.*cannot start a transfer");
}

static void lack_plugin_on_last_rank(int rank, int nranks)
{
    if (rank < nranks - 1)
        setenv("NCCL_NET_PLUGIN", PLUGIN_DIRECTORY "/libnccl-net-test12.so", 1);
    sum_on_own_host(rank, nranks);
}

static void one_rank_lacks_it(void)
{
    lab_keep_notices();
    lab_run(3, lack_plugin_on_last_rank);
    lab_expect_notice("rank 2 (.*libnccl-net.so", 1);
}

static void sum_until_killed(int rank, int nranks)
{
    ncclComm_t comm = lab_join_as_own_host(rank, nranks);
    ncclResult_t result;
    while ((result = lab_sum(comm, 500000)) == ncclSuccess)
        ;
    REFUSED(result, ncclRemoteError, "rank 1 (");
    MUST(NULL, ncclCommAbort(comm));
}

static void death(void)
{
    setenv("NCCL_NET", "test net", 1);
    for (int version = 8; version <= 12; version++) {
        char list[512];
        sprintf(list, "absent,%s/libnccl-net-test%d.so", PLUGIN_DIRECTORY, version);
        setenv("NCCL_NET_PLUGIN", list, 1);
        lab_keep_notices();
        lab_start(3, sum_until_killed);
        lab_await(&board->arrived, 3);
        lab_kill(1);
        lab_finish(3);
        lab_expect_notice("going on without", 0);
    }
}

static void make_and_destroy_copies(int rank, int nranks)
{
    ncclComm_t comm = lab_join_as_own_host(rank, nranks), copy;
    int descriptors = 0;
    for (int round = 0; round < 8; round++) {
        MUST(NULL, ncclCommSplit(comm, 0, 0, &copy, NULL));
        MUST(NULL, lab_sum(copy, 500000));
        descriptors = descriptors ?: count_descriptors("socket:");
        MUST(NULL, ncclCommDestroy(copy));
        MUST(NULL, lab_sum(comm, 500000));
    }
    /* What lingers must go, or the scenario runs out of time. */
    while (count_descriptors("socket:") > descriptors)
        sleep_seconds(0.01);
    lab_barrier(nranks);
    MUST(NULL, ncclCommDestroy(comm));
}

static void closing_spares_other_links(void)
{
    setenv("NCCL_NET_PLUGIN", PLUGIN_DIRECTORY "/libnccl-net-test12.so", 1);
    lab_keep_notices();
    lab_run(2, make_and_destroy_copies);
    lab_expect_notice("going on without", 0);
}

const struct scenario plugin_scenarios[] = {
    {"plugins_closing_spares_other_links", closing_spares_other_links},
    {"plugins_fallbacks", fallbacks},
    {"plugins_notice_gives_the_cause", notice_gives_the_cause},
    {"plugins_notice_prefers_cause_to_timeout", notice_prefers_cause_to_timeout},
    {"plugins_one_rank_lacks_it", one_rank_lacks_it},
    {"plugins_death", death},
    {0},
};
