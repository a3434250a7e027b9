/* A communicator, and the rules that keep it alive while any thread is using it. */
#pragma once

#include "base/engine.h"
#include "core/children.h"
#include "core/group.h"
#include "core/observers.h"

/* What Tutti takes from a ncclConfig_t. */
struct config {
    bool blocking;
    int max_blocks;            /* 0 if unset */
    char net[sizeof "Socket"]; /* empty if unset */
    char name[TEAM_NAME_BYTES];
    const char *call; /* that was given it */
};

/* What keeps a communicator from taking calls at once. */
enum obstacle {
    OBSTACLE_UNBUILT = 1 << 0,
    OBSTACLE_JOBS = 1 << 1,
    OBSTACLE_SUSPENDED = 1 << 2,
    OBSTACLE_FINALIZED = 1 << 3,
    OBSTACLE_REVOKED = 1 << 4,
};

/* The parts of `holds`. The last to let go of a closed communicator frees it, so Abort need not wait for a call. */
enum { HOLD_OPEN = 1, HOLD_ISSUER = 2, HOLD_USER = 4 };

struct ncclComm {
    _Atomic uint64_t magic;
    _Atomic unsigned holds;
    struct group_member member;

    /* Everything from here on starts as zeroes. */
    _Atomic unsigned obstacles;
    struct team *team;
    const struct engine_ops *engine;
    struct engine_rank engine_rank;
    struct gpu_device device;
    struct config config;
    _Atomic bool joined; /* all ranks have met, so the team would notice the loss of one */
    bool mixes_fp8;      /* some ranks' fp8 types are FNUZ, and some are not */
    struct async_queue jobs;
    struct lineage lineage;
    struct observers *observers; /* NULL if there are none */
    struct ncclComm *next_spare;
};

/* An open communicator with a team that has no members yet. The caller holds it, and gives it a device. */
ncclResult_t comm_create(const struct config *config, int rank, int nranks, struct ncclComm **comm);
void comm_set_device(struct ncclComm *comm, struct gpu_device device);
/* Whether it belongs to the process that forked this one. */
bool comm_is_inherited(const struct ncclComm *comm);
/* Closes the handle. False if it was closed already. The caller holds it. */
bool comm_close(struct ncclComm *comm);
/* Ends its calls on every rank, and tells the others that this one has "aborted" or "revoked" it. */
void comm_abandon(struct ncclComm *comm, const char *verb);
void comm_revoke(struct ncclComm *comm);

/* The slow paths of what follows. `function` is for the error text. */
extern uint64_t comm_magic;
ncclResult_t comm_refuse(const struct ncclComm *comm, const char *function);
void comm_free(struct ncclComm *comm);

/* Takes HOLD_USER, or the one HOLD_ISSUER, of any handle that the application may pass. */
static inline bool comm_try_hold(struct ncclComm *comm, unsigned hold)
{
    if (atomic_load_explicit(&comm->magic, memory_order_relaxed) != comm_magic)
        return false;
    unsigned holds = atomic_load_explicit(&comm->holds, memory_order_relaxed);
    while ((holds & (HOLD_OPEN | (hold & HOLD_ISSUER))) == HOLD_OPEN)
        if (atomic_compare_exchange_weak(&comm->holds, &holds, holds + hold))
            return true;
    return false;
}

static inline ncclResult_t comm_hold(struct ncclComm *comm, unsigned hold, const char *function)
{
    if (__builtin_expect(comm && comm_try_hold(comm, hold), 1))
        return ncclSuccess;
    /* Spelt out, so that analysers see that a refusal is never a success. */
    ncclResult_t refusal = comm_refuse(comm, function);
    return refusal == ncclInvalidUsage ? ncclInvalidUsage : ncclInvalidArgument;
}

static inline void comm_release(struct ncclComm *comm, unsigned hold)
{
    if (atomic_fetch_sub(&comm->holds, hold) == hold)
        comm_free(comm);
}

/* The failure of a built communicator, if any. */
static inline ncclResult_t comm_check(struct ncclComm *comm)
{
    if (comm->engine->poll)
        comm->engine->poll(&comm->engine_rank);
    return __builtin_expect(comm->team->failure != ncclSuccess, 0) ? team_check(comm->team) : ncclSuccess;
}

/* Whether a held communicator can take a call. It waits for management calls that run in the background. */
static inline ncclResult_t comm_ready(struct ncclComm *comm, const char *function)
{
    if (__builtin_expect(comm->obstacles != 0, 0))
        TRY(comm_pass_obstacles(comm, 0, function));
    return comm_check(comm);
}

static inline void comm_release_user(struct ncclComm **comm)
{
    comm_release(*comm, HOLD_USER);
}

/* Holds a communicator to the end of the block, or returns an error. */
#define HOLD(comm) HOLD_FOR(comm, __func__)
#define HOLD_FOR(comm, function)               \
    TRY(comm_hold(comm, HOLD_USER, function)); \
    __attribute__((cleanup(comm_release_user), unused)) struct ncclComm *held = (comm)

/* Release: the communicator, before a handle that another thread may be polling, to use or to abort it. */
static inline void comm_publish(ncclComm_t *handle, struct ncclComm *comm)
{
    __atomic_store_n(handle, comm, __ATOMIC_RELEASE);
}
