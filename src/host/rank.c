#include "host/rank.h"
#include "base/log.h"
#include "mem/shared.h"
#include "topo/cache.h"
#include "topo/quota.h"
#include <sys/mman.h>

/* On a large host, forcing the direct algorithm brings back what a small one does. */
static bool may_use_shm(const struct host_rank *rank, enum call_kind kind)
{
    return !planned_is_forced(rank->planned, kind) ||
           (rank->team->nranks > HOST_DIRECT_RANKS && planned_is_direct(rank->planned, &(struct call){.kind = kind}));
}

static ncclResult_t share_memory(struct host_rank *rank)
{
    struct team *team = rank->team;
    size_t sleepers = round_up(sleepers_bytes(team->nlocal), CACHE_LINE);
    size_t cma_peers = round_up(team->nlocal * sizeof(struct cma_peer), CACHE_LINE);
    size_t autotunes = (size_t)team->nlocal * (team->nlocal - 1) / 2 * sizeof(struct autotune);
    size_t head = round_up(sleepers + cma_peers + autotunes + CACHE_LINE, 4 * KIB);
    size_t shm = team->nhosts == 1 ? round_up(shm_collective_bytes(team->nlocal), 4 * KIB) : 0;
    size_t fifos = fifos_bytes(team->nlocal, rank->proxied);
    rank->shared_bytes = head + shm + LANES * fifos;
    TRY(shared_memory_map(team, "tutti-data", rank->shared_bytes, &rank->shared, NULL));

    /* The input takes the other half. */
    rank->uncached_from = MAX(cache_share("/sys", sysconf(_SC_NPROCESSORS_ONLN), team->nlocal) / 2, MIB);
    char *memory = rank->shared;
    rank->sleepers = rank->shared;
    rank->cma_peers = (struct cma_peer *)(memory + sleepers);
    rank->cma_peers[team->local_rank] = cma_of_self(&team->doorbell.name);
    rank->autotunes = (struct autotune *)(memory + sleepers + cma_peers);
    /* Ranks that take turns on the processors would have to wait for each other to run. */
    rank->short_of_quota = quota_of_processors("") < team->nlocal;
    rank->allows_cma = team->settings.kernel_copy != KERNEL_COPY_NEVER && !team->oversubscribed && !rank->proxied;
    for (int lane = 0; lane < LANES; lane++)
        rank->fifo_memory[lane] = memory + head + shm + lane * fifos;
    rank->fifos = TRY_ALLOC(calloc((size_t)team->nlocal * LANES, sizeof *rank->fifos), "the links to %d local ranks",
                            team->nlocal);
    if (!shm)
        return ncclSuccess;

    for (enum call_kind kind = 0; kind <= CALL_BARRIER; kind++)
        rank->shm_kinds |= (unsigned)may_use_shm(rank, kind) << kind;
    if (!rank->proxied)
        TRY(zero_copy_open(rank, (void *)(memory + head - CACHE_LINE), &rank->zero_copy));
    return shm_collective_open(rank, memory + head);
}

static ncclResult_t find_domains(struct team *team)
{
    cpu_set_t allowed;
    int own = sched_getaffinity(0, sizeof allowed, &allowed) == 0 ? cache_domain("/sys", allowed) : NO_DOMAIN;
    int *names = TRY_ALLOC(calloc(team->nranks, sizeof *names), "the domains of %d ranks", team->nranks), count = 0;
    ncclResult_t result = bootstrap_allgather(team, &own, names, sizeof own);
    for (int rank = 0; rank < team->nranks; rank++) {
        int first = 0;
        while (names[first] != names[rank])
            first++;
        team->members[rank].domain = first == rank ? count++ : team->members[first].domain;
    }
    free(names);
    log_info(LOG_GRAPH, "rank %d is in cache and NUMA domain %d of %d", team->rank, team->members[team->rank].domain,
             count);
    return result;
}

static ncclResult_t set_up(struct host_rank *rank)
{
    struct team *team = rank->team;
    TRY(reduce_kernels_for(team->settings.simd, &rank->kernels));
    if (team->nhosts == 1 && team->nranks > HOST_DIRECT_RANKS && !team->settings.shm_disable)
        TRY(find_domains(team));
    TRY(planned_open(rank, team, rank->kernels, &rank->planned));
    if (team->nranks > 1 && !team->settings.shm_disable)
        TRY(share_memory(rank));
    log_info(LOG_INIT, "rank %d of %d: host memory, %s reductions; %d ranks on this host via %s%s", team->rank,
             team->nranks, rank->kernels->name, team->nlocal, team->settings.shm_disable ? "sockets" : "shared memory",
             team->oversubscribed ? "; more ranks than processors" : "");
    return ncclSuccess;
}

ncclResult_t host_open(struct team *team, bool proxied, struct host_rank **opened)
{
    struct host_rank *rank = TRY_ALLOC(calloc(1, sizeof *rank), "a rank");
    rank->team = team;
    rank->proxied = proxied;
    ncclResult_t result = set_up(rank);
    if (result != ncclSuccess) {
        host_close(rank);
        return result;
    }
    *opened = rank;
    return ncclSuccess;
}

void host_close(struct host_rank *rank)
{
    planned_close(rank->planned);
    zero_copy_close(rank->zero_copy);
    shm_collective_close(&rank->shm);
    if (rank->shared)
        munmap(rank->shared, rank->shared_bytes);
    free(rank->fifos);
    free(rank);
}

bool host_is_idle(const struct host_rank *rank)
{
    return rank->groups.finished == rank->groups.submitted;
}
