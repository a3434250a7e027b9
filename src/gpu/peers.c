#include "base/log.h"
#include "gpu/rank.h"
#include <stdio.h>
#include <stdlib.h>

/* A bit for each near rank. */
struct near_set {
    uint64_t words[GPU_MAX_NEAR / 64];
    int own_index;
};

static bool near_set_has(const struct near_set *set, int index)
{
    return set->words[index / 64] >> index % 64 & 1;
}

static void near_set_add(struct near_set *set, int index, bool wanted)
{
    set->words[index / 64] |= (uint64_t)wanted << index % 64;
}

static bool are_near(const struct team *team, int a, int b)
{
    const struct member *first = &team->members[a], *second = &team->members[b];
    return a == b || (!team->settings.p2p_disable && first->host == second->host &&
                      first->local_rank / GPU_MAX_NEAR == second->local_rank / GPU_MAX_NEAR);
}

ncclResult_t peers_open(struct gpu_rank *rank, const struct gpu_report *reports)
{
    (void)reports;
    const struct team *team = rank->team;
    struct peers *peers = &rank->peers;
    peers->paths = malloc(team->nranks);
    peers->domains = calloc(team->nranks, sizeof *peers->domains);
    if (!peers->paths || !peers->domains)
        return fail_errno("cannot allocate the paths to %d ranks", team->nranks);
    for (int peer = 0; peer < team->nranks; peer++) {
        if (peer == team->rank)
            peers->own_index = peers->nnear;
        if (are_near(team, team->rank, peer))
            peers->near[peers->nnear++] = peer;
        peers->most_near = MAX(peers->most_near, MIN(team->members[peer].local_rank + 1, GPU_MAX_NEAR));
    }
    peers->most_near = team->settings.p2p_disable ? 1 : peers->most_near;
    peers->direct = peers->most_near == team->nranks && team->nranks <= GPU_MAX_RANKS;
    return ncclSuccess;
}

void peers_close(struct peers *peers)
{
    free(peers->paths);
    free(peers->domains);
}

static bool both_agree(const struct near_set *sets, int a, int b)
{
    return near_set_has(&sets[a], sets[b].own_index) && near_set_has(&sets[b], sets[a].own_index);
}

static ncclResult_t write_trials(struct gpu_rank *rank, const struct near_set *mapped)
{
    const struct peers *peers = &rank->peers;
    struct uploader uploader;
    uploader_start(&uploader, rank, rank->stream);
    for (int i = 0; i < peers->nnear; i++) {
        struct arena *arena = (struct arena *)region_part(&rank->home, i);
        if (both_agree(mapped, rank->team->rank, peers->near[i]))
            TRY(uploader_add(&uploader, &arena->trial[peers->own_index], &rank->identity, sizeof(uint64_t)));
    }
    TRY(uploader_flush(&uploader));
    return runtime_stream_synchronize(&rank->gpu, rank->stream);
}

/* Some machines map a peer's memory and then lose what is written to it. `cause` tells of this rank's first failure. */
static ncclResult_t try_mappings(struct gpu_rank *rank, struct near_set *sets, char cause[ERROR_TEXT_BYTES])
{
    struct team *team = rank->team;
    const struct peers *peers = &rank->peers;
    struct near_set own = {.own_index = peers->own_index};
    for (int i = 0; i < peers->nnear; i++) {
        bool mapped = region_attach_part(&rank->home, team, &rank->gpu, i) == ncclSuccess;
        near_set_add(&own, i, mapped);
        if (!mapped && !*cause)
            snprintf(cause, ERROR_TEXT_BYTES, "%s", error_text());
    }
    TRY(bootstrap_allgather(team, &own, sets, sizeof own));
    region_withdraw(&rank->home, team);
    TRY(write_trials(rank, sets));
    TRY(bootstrap_allgather(team, &own, sets, sizeof own));

    uint64_t seen[GPU_MAX_NEAR];
    TRY(runtime_copy(&rank->gpu, seen, own_arena(rank)->trial, sizeof seen, rank->stream));
    TRY(runtime_stream_synchronize(&rank->gpu, rank->stream));
    own = (struct near_set){.own_index = peers->own_index};
    for (int i = 0; i < peers->nnear; i++)
        near_set_add(&own, i, seen[i] == rank->identity);
    return bootstrap_allgather(team, &own, sets, sizeof own);
}

static enum pair_path path_between(const struct team *team, const struct near_set *sets, int a, int b)
{
    if (a == b || (are_near(team, a, b) && both_agree(sets, a, b)))
        return PAIR_DEVICE;
    return team->members[a].host == team->members[b].host && !team->settings.shm_disable ? PAIR_HOST : PAIR_NETWORK;
}

/* On one host, each rank joins the first domain all of whose ranks it maps. */
static void find_domains(const struct team *team, const struct near_set *sets, int *domains)
{
    int count = 0;
    for (int rank = 0; rank < team->nranks; rank++) {
        domains[rank] = team->members[rank].host;
        for (int other = 0; team->nhosts == 1 && other < rank; other++) {
            if (domains[other] == domains[rank] && path_between(team, sets, rank, other) != PAIR_DEVICE) {
                domains[rank]++;
                other = -1;
            }
        }
        count = MAX(count, domains[rank] + 1);
    }
    for (int rank = 0; rank < team->nranks && team->nhosts == 1 && count == team->nranks; rank++)
        domains[rank] = 0;
}

/* Each rank looks at its own pairs, so that this takes time in proportion to the team. */
static ncclResult_t agree_on_uses(struct gpu_rank *rank, const char *cause)
{
    struct team *team = rank->team;
    struct peers *peers = &rank->peers;
    struct finding {
        int paths, unmapped; /* a bit for each path; a near rank that is not mapped, or -1 */
    } own = {0, -1}, *all = malloc(team->nranks * sizeof own);
    if (!all)
        return fail_errno("cannot allocate the paths of %d ranks", team->nranks);
    for (int peer = 0; peer < team->nranks; peer++) {
        own.paths |= (peer != team->rank) << peers->paths[peer];
        if (own.unmapped < 0 && peers->paths[peer] != PAIR_DEVICE && are_near(team, team->rank, peer))
            own.unmapped = peer;
    }
    ncclResult_t result = bootstrap_allgather(team, &own, all, sizeof own);
    int first_slow = -1;
    for (int peer = team->nranks - 1; peer >= 0 && result == ncclSuccess; peer--) {
        for (enum pair_path path = 0; path < PAIR_PATHS; path++)
            peers->uses[path] |= all[peer].paths >> path & 1;
        first_slow = all[peer].unmapped >= 0 ? peer : first_slow;
    }
    free(all);
    char self[RANK_TEXT_BYTES], other[RANK_TEXT_BYTES];
    if (first_slow == team->rank)
        log_notice("%s and %s cannot use each other's GPU memory, so their data will pass through the host, which is "
                   "much slower: %s\n  Let every rank see all the GPUs of its host, and check the PCIe ACS and IOMMU "
                   "settings. NCCL_P2P_DISABLE=1 accepts the slower path.",
                   team_describe(team, team->rank, self), team_describe(team, own.unmapped, other),
                   *cause ? cause : "the other rank cannot map this one's, or what is written to it gets lost");
    return result;
}

ncclResult_t peers_map(struct gpu_rank *rank)
{
    struct team *team = rank->team;
    struct peers *peers = &rank->peers;
    char cause[ERROR_TEXT_BYTES] = "";
    struct near_set *sets = calloc(team->nranks, sizeof *sets);
    if (!sets)
        return fail_errno("cannot allocate the paths of %d ranks", team->nranks);
    ncclResult_t result = try_mappings(rank, sets, cause);
    for (int peer = 0; peer < team->nranks; peer++)
        peers->paths[peer] = path_between(team, sets, team->rank, peer);
    find_domains(team, sets, peers->domains);
    free(sets);
    TRY(result);
    TRY(agree_on_uses(rank, cause));
    peers->direct &= !peers->uses[PAIR_HOST] && !peers->uses[PAIR_NETWORK];
    return ncclSuccess;
}
