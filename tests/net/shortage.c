/* One rank runs out of descriptors or memory at each step, in turn, of making a communicator. Every rank must then get
 * either a communicator that works or an error that names the shortage. */
#include "faults/starve.h"
#include "net/lab.h"
#include <limits.h>
#include <stdlib.h>
#include <string.h>

enum shortage { DESCRIPTORS, ONE_ALLOCATION, ALL_MEMORY };
enum way { INIT, SPLIT, SPLIT_REVOKED, SHRINK, GROW };
enum network { ONE_HOST, TCP, TLS };

static struct trial {
    enum shortage shortage;
    enum way way;
    enum network network;
    int victim, spare;
} trial;

static void enter_network(int rank)
{
    if (trial.network != ONE_HOST)
        lab_enter(rank % 2);
    if (trial.network == TLS)
        lab_encrypt();
}

/* A shrink excludes the last rank, and a growth admits it. */
static ncclComm_t join_parent(int rank, int nranks)
{
    lab_id(rank);
    if (trial.way == INIT || (trial.way == GROW && rank == nranks - 1))
        return NULL;
    ncclComm_t parent = lab_join(rank, nranks - (trial.way == GROW));
    MUST(NULL, lab_sum(parent, 2));
    return parent;
}

static ncclResult_t make(ncclComm_t parent, int rank, int nranks, ncclComm_t *made)
{
    int last = nranks - 1;
    switch (trial.way) {
    case INIT:
        return ncclCommInitRank(made, nranks, board->id, rank);
    case SHRINK:
        return rank == last ? ncclSuccess : ncclCommShrink(parent, &last, 1, made, NULL, NCCL_SHRINK_ABORT);
    case GROW:
        return ncclCommGrow(parent, nranks, &board->id, parent ? -1 : rank, made, NULL);
    default:
        return ncclCommSplit(parent, 0, 0, made, NULL);
    }
}

static void make_in_want(int rank, int nranks)
{
    enter_network(rank);
    ncclComm_t parent = join_parent(rank, nranks), made = NULL;
    lab_barrier(nranks);
    if (trial.way == SPLIT_REVOKED)
        MUST(NULL, ncclCommRevoke(parent, NCCL_REVOKE_DEFAULT));
    if (trial.way == GROW && rank == 0)
        MUST(NULL, ncclCommGetUniqueId(parent, &board->id));
    if (rank == trial.victim && trial.shortage == DESCRIPTORS)
        starve_of_descriptors(trial.spare);
    else if (rank == trial.victim)
        starve_of_memory(trial.spare, trial.shortage == ALL_MEMORY ? INT_MAX : 1);
    lab_barrier(nranks);

    ncclResult_t result = make(parent, rank, nranks, &made);
    if (made && result == ncclSuccess)
        result = lab_sum(made, 1000);
    const char *text = ncclGetLastError(NULL);
    bool named =
        strstr(text, trial.shortage == DESCRIPTORS ? "Too many open files" : "memory") && !strstr(text, "died");
    bool own = rank == trial.victim && result == ncclSystemError;
    REQUIRE(NULL, result == ncclSuccess || (named && (own || result == ncclRemoteError)),
            "shortage %d, way %d, network %d, victim %d with %d to spare: rank %d got %d: %s", trial.shortage,
            trial.way, trial.network, trial.victim, trial.spare, rank, result, text);
    board->stage += result != ncclSuccess;
    lab_barrier(nranks);
    starve_no_more();
    lab_barrier(nranks);
    MUST(NULL, ncclCommAbort(made));
    if (trial.way == SHRINK && rank < nranks - 1) {
        MUST(NULL, make(parent, rank, nranks, &made));
        MUST(NULL, lab_sum(made, 1000));
        MUST(NULL, ncclCommDestroy(made));
    }
    lab_barrier(nranks);
    MUST(NULL, ncclCommAbort(parent));
}

/* The victim gets more and more, until it has enough. The library can do without some single allocations. */
static void sweep(enum shortage shortage, enum way way, enum network network, int victim, int nranks)
{
    int failures = 0;
    if (shortage != DESCRIPTORS && !CAN_STARVE_OF_MEMORY)
        exit(EXIT_SKIPPED);
    setenv("TUTTI_TIMEOUT", "20", 1);
    trial = (struct trial){shortage, way, network, victim};
    for (int successes = 0; successes < (shortage == ONE_ALLOCATION ? 5 : 1); trial.spare++) {
        lab_run(nranks, make_in_want);
        successes = board->stage ? 0 : successes + 1;
        failures += board->stage != 0;
    }
    REQUIRE(NULL, failures > 0, "the shortage never bit");
}

static void descriptors_at_init(void)
{
    lab_add_hosts(2);
    sweep(DESCRIPTORS, INIT, ONE_HOST, 1, 3);
    sweep(DESCRIPTORS, INIT, TCP, 0, 3);
    sweep(DESCRIPTORS, INIT, TLS, 1, 3);
}

static void descriptors_in_children(void)
{
    lab_add_hosts(2);
    for (enum way way = SPLIT; way <= GROW; way++)
        for (int victim = way == GROW; victim < 2; victim++)
            sweep(DESCRIPTORS, way, way == SHRINK ? TCP : ONE_HOST, victim, 4);
}

static void memory_at_init(void)
{
    lab_add_hosts(2);
    for (int victim = 0; victim < 2; victim++) {
        sweep(ONE_ALLOCATION, INIT, ONE_HOST, victim, 3);
        sweep(ALL_MEMORY, INIT, TCP, victim, 3);
    }
}

/* A growth's newcomer cannot hear from a rank 0 that fails before it has opened the root. */
static void sweep_children(enum shortage shortage)
{
    for (enum way way = SPLIT; way <= GROW; way++)
        for (int victim = way == GROW; victim < 2; victim++)
            sweep(shortage, way, ONE_HOST, victim, 4);
}

static void memory_in_children(void)
{
    sweep_children(ALL_MEMORY);
}

static void allocation_in_children(void)
{
    sweep_children(ONE_ALLOCATION);
}

/* The table of so many ranks outgrows a connection's buffers, and some ranks wait behind others. */
static void memory_among_many(void)
{
    for (enum shortage shortage = ONE_ALLOCATION; shortage <= ALL_MEMORY; shortage++)
        for (int victim = 0; victim < 2; victim++)
            sweep(shortage, INIT, ONE_HOST, victim, 20);
}

const struct scenario shortage_scenarios[] = {
    {"descriptors_at_init", descriptors_at_init},
    {"descriptors_in_children", descriptors_in_children},
    {"memory_at_init", memory_at_init},
    {"memory_in_children", memory_in_children},
    {"memory_among_many", memory_among_many},
    {"allocation_in_children", allocation_in_children},
    {0},
};
