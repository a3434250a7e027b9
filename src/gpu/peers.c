/* Ranks that could map each other form a group: those of one host, or of one NVLink clique. Each rank judges its pairs
 * within its group, first by the topology and then by a trial, and a pair is mapped if both of its ranks say so. */
#include "base/log.h"
#include "gpu/driver/peer.h"
#include "gpu/fabric.h"
#include "gpu/rank.h"
#include "kernels/handshake.h"
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>

/* What a rank says of the others in its group. */
struct opinion {
    uint64_t maps[GPU_MAX_NEAR / 64]; /* a bit for each index */
    int index;                        /* its own, in the group */
    int previous;                     /* the rank before it in the group, or -1 */
    bool only_writes;                 /* to some GPU that it maps, since reads would pass an HDP */
};

/* Lasts from peers_open to the end of peers_map. */
struct pair_survey {
    int group[GPU_MAX_NEAR], size;
    struct gpu_pair pairs[GPU_MAX_NEAR]; /* this rank's, by index in the group */
    bool on_fabric;
    union memory_handle *handles;         /* by rank, on a fabric */
    char complaint[2 * ERROR_TEXT_BYTES]; /* about this rank's first pair that is slower than it should be */
    struct opinion opinions[];            /* by rank */
};

static void opinion_set(struct opinion *opinion, int index, bool maps)
{
    uint64_t *word = &opinion->maps[index / 64], bit = UINT64_C(1) << index % 64;
    *word = maps ? *word | bit : *word & ~bit;
}

static bool opinion_has(const struct opinion *opinion, int index)
{
    return opinion->maps[index / 64] >> index % 64 & 1;
}

/* For two ranks of one group. */
static bool both_map(const struct opinion *opinions, int a, int b)
{
    return opinion_has(&opinions[a], opinions[b].index) && opinion_has(&opinions[b], opinions[a].index);
}

static ncclResult_t share_opinion(struct team *team, struct pair_survey *survey, struct opinion own)
{
    return bootstrap_allgather(team, &own, survey->opinions, sizeof own);
}

__attribute__((format(printf, 4, 5))) static void complain(struct gpu_rank *rank, int peer, const char *remedy,
                                                           const char *format, ...)
{
    const struct team *team = rank->team;
    struct pair_survey *survey = rank->peers.survey;
    char self[RANK_TEXT_BYTES], other[RANK_TEXT_BYTES], cause[ERROR_TEXT_BYTES];
    if (*survey->complaint)
        return;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(cause, sizeof cause, format, arguments);
    va_end(arguments);
    bool far = team->members[peer].host != team->members[team->rank].host;
    snprintf(survey->complaint, sizeof survey->complaint,
             "%s and %s cannot use each other's GPU memory, so their data will pass through the %s, which is much "
             "slower: %s\n  %s. %s accepts the slower path.",
             team_describe(team, team->rank, self), team_describe(team, peer, other), far ? "network" : "host", cause,
             remedy, far ? "NCCL_MNNVL_ENABLE=0" : "NCCL_P2P_DISABLE=1");
}

static const char imex_remedy[] =
    "Check that nvidia-imex runs on every host (nvidia-imex-ctl -N), and that the job may "
    "open a channel in /dev/nvidia-caps-imex-channels";

void peers_describe(const struct gpu_rank *rank, struct gpu_report *report)
{
    const struct settings *settings = &rank->team->settings;
    char *end;
    bool refused = strtol(settings->mnnvl_enable, &end, 0) == 0 && end != settings->mnnvl_enable;
    report->address = pci_address_of(rank->properties.bus_id);
    if (rank->team->nhosts > 1 && report->can_reserve && !refused && !p2p_is_disabled(settings))
        report->clique = runtime_clique(&rank->gpu, report->address);
}

/* Handles are of one kind in a team, so every rank must be able to use a fabric's. */
static ncclResult_t agree_on_fabric(struct gpu_rank *rank, const struct gpu_report *reports)
{
    struct team *team = rank->team;
    const struct gpu_report *own = &reports[team->rank];
    int far_peer = -1;
    for (int peer = team->nranks - 1; peer >= 0; peer--) {
        if (!reports[peer].clique)
            return ncclSuccess;
        if (reports[peer].clique == own->clique && team->members[peer].host != team->members[team->rank].host)
            far_peer = peer;
    }
    bool *all = malloc(team->nranks), works = fabric_try(&rank->gpu, own->granularity) == ncclSuccess;
    if (!works && far_peer >= 0)
        complain(rank, far_peer, imex_remedy, "NVLink joins their hosts, but %s", error_text());
    ncclResult_t result = all ? bootstrap_allgather(team, &works, all, sizeof works)
                              : fail_errno("cannot allocate the reports of %d ranks", team->nranks);
    rank->peers.survey->on_fabric = result == ncclSuccess && !memchr(all, false, team->nranks);
    free(all);
    return result;
}

/* A host or a clique with too many ranks has several groups. */
static struct opinion find_group(const struct team *team, const struct gpu_report *reports, struct pair_survey *survey)
{
    struct opinion own = {0};
    for (int peer = 0; peer < team->nranks; peer++) {
        if (survey->on_fabric ? reports[peer].clique != reports[team->rank].clique
                              : team->members[peer].host != team->members[team->rank].host)
            continue;
        if (survey->size == GPU_MAX_NEAR && peer > team->rank)
            break;
        survey->size %= GPU_MAX_NEAR;
        if (peer == team->rank)
            own = (struct opinion){.index = survey->size,
                                   .previous = survey->size ? survey->group[survey->size - 1] : -1};
        survey->group[survey->size++] = peer;
    }
    return own;
}

static bool share_a_gpu(const struct gpu_report *a, const struct gpu_report *b)
{
    return memcmp(a->uuid, b->uuid, sizeof a->uuid) == 0;
}

/* The first index in the group whose rank has the same GPU. */
static int first_on_gpu(const struct pair_survey *survey, const struct gpu_report *reports, int index)
{
    int first = 0;
    while (!share_a_gpu(&reports[survey->group[first]], &reports[survey->group[index]]))
        first++;
    return first;
}

static void judge_pairs(struct gpu_rank *rank, const struct gpu_report *reports, struct opinion *own)
{
    const struct team *team = rank->team;
    const struct gpu_report *self = &reports[team->rank];
    struct pair_survey *survey = rank->peers.survey;
    int gpus = 0;
    for (int i = 0; i < survey->size; i++)
        gpus += first_on_gpu(survey, reports, i) == i;
    int level = p2p_level(&team->settings, rank->gpu.kind, gpus);
    for (int i = 0; i < survey->size && level != P2P_NEVER; i++) {
        int peer = survey->group[i];
        struct gpu_pair *pair = &survey->pairs[i];
        if (share_a_gpu(self, &reports[peer]))
            *pair = (struct gpu_pair){ANSWER_YES, ANSWER_YES, .distance = DISTANCE_SAME_GPU};
        else if (team->members[peer].host != team->members[team->rank].host)
            *pair = (struct gpu_pair){ANSWER_YES, .distance = DISTANCE_LINK};
        else
            *pair = runtime_examine_pair(&rank->gpu, self->address, reports[peer].address);
        opinion_set(own, i, pair_may_map(&team->settings, level, pair));
        own->only_writes |= pair->needs_flush && opinion_has(own, i);
        if (pair->linked == ANSWER_YES && pair->peer_access == ANSWER_NO)
            complain(rank, peer, "Check the links and the fabric manager with the vendor's tools",
                     "their GPUs are linked, but the driver denies peer access");
        else if (pair->needs_flush && !pair->hdp && pair->peer_access == ANSWER_YES && !opinion_has(own, i))
            complain(rank, peer, "NCCL_P2P_LEVEL=SYS tries it anyway, so check your results",
                     "writes over PCIe to these GPUs may linger in a cache, and HIP gives no way to flush it");
        if (peer != team->rank)
            log_info(LOG_GRAPH, "rank %d to rank %d: distance %s%s", team->rank, peer,
                     distance_name(rank->gpu.kind, pair->distance),
                     pair->peer_access == ANSWER_NO ? ", no peer access"
                     : opinion_has(own, i)          ? ""
                                                    : ", beyond NCCL_P2P_LEVEL");
    }
    opinion_set(own, own->index, true);
}

static int root_of(const int *parents, int rank)
{
    while (parents[rank] != rank)
        rank = parents[rank];
    return rank;
}

/* Near ranks lay out their homes alike, so they are all those that a chain of mapped pairs joins. */
static ncclResult_t find_near(const struct team *team, struct peers *peers)
{
    const struct opinion *opinions = peers->survey->opinions;
    int *parents = calloc(team->nranks, 2 * sizeof *parents), *sizes = parents + team->nranks;
    if (!parents)
        return fail_errno("cannot allocate the paths to %d ranks", team->nranks);
    long pairs = 0;
    bool only_writes = false;
    for (int rank = 0; rank < team->nranks; rank++) {
        only_writes |= opinions[rank].only_writes;
        parents[rank] = rank;
        for (int other = opinions[rank].previous; other >= 0; other = opinions[other].previous) {
            if (!both_map(opinions, rank, other))
                continue;
            int a = root_of(parents, rank), b = root_of(parents, other);
            parents[MAX(a, b)] = MIN(a, b);
            pairs++;
        }
    }
    for (int rank = 0; rank < team->nranks; rank++) {
        int root = root_of(parents, rank), size = ++sizes[root];
        peers->most_near = MAX(peers->most_near, size);
        if (rank == team->rank)
            peers->own_index = peers->nnear;
        if (root == root_of(parents, team->rank))
            peers->near[peers->nnear++] = rank;
    }
    free(parents);
    peers->direct = team->nhosts == 1 && team->nranks <= GPU_MAX_RANKS && !only_writes &&
                    2 * pairs == team->nranks * (team->nranks - 1L);
    return ncclSuccess;
}

ncclResult_t peers_open(struct gpu_rank *rank, const struct gpu_report *reports)
{
    struct team *team = rank->team;
    struct peers *peers = &rank->peers;
    peers->paths = malloc(team->nranks);
    peers->shape.domains = calloc(team->nranks, sizeof *peers->shape.domains);
    peers->survey = calloc(1, sizeof(struct pair_survey) + team->nranks * sizeof(struct opinion));
    if (!peers->paths || !peers->shape.domains || !peers->survey)
        return fail_errno("cannot allocate the paths to %d ranks", team->nranks);
    TRY(agree_on_fabric(rank, reports));
    struct opinion own = find_group(team, reports, peers->survey);
    judge_pairs(rank, reports, &own);
    TRY(share_opinion(team, peers->survey, own));
    return find_near(team, peers);
}

ncclResult_t peers_open_home(struct gpu_rank *rank)
{
    struct pair_survey *survey = rank->peers.survey;
    return survey->on_fabric ? fabric_region_open(&rank->home, rank->team, &rank->gpu, &survey->handles)
                             : region_open(&rank->home, rank->team, &rank->gpu);
}

static void end_survey(struct peers *peers)
{
    if (peers->survey)
        free(peers->survey->handles);
    free(peers->survey);
    peers->survey = NULL;
}

void peers_close(struct peers *peers)
{
    end_survey(peers);
    free(peers->paths);
    free(peers->shape.domains);
}

static bool attach(struct gpu_rank *rank, int part)
{
    struct team *team = rank->team;
    const struct pair_survey *survey = rank->peers.survey;
    if ((survey->on_fabric ? fabric_region_attach(&rank->home, &rank->gpu, survey->handles, part)
                           : region_attach_part(&rank->home, team, &rank->gpu, part)) == ncclSuccess)
        return true;
    int peer = rank->peers.near[part];
    if (team->members[peer].host != team->members[team->rank].host)
        complain(rank, peer, imex_remedy, "%s", error_text());
    else if (survey->pairs[survey->opinions[peer].index].hidden)
        complain(rank, peer,
                 "Let every rank see all the job's GPUs on its host: with Slurm, ask for --gpus-per-node in place of "
                 "--gpus-per-task, or add --gres-flags=allow-task-sharing",
                 "the other GPU is hidden from this process, as by a cgroup for each GPU, and %s", error_text());
    else
        complain(rank, peer, "Check that the ranks run as one user, in one container, with the same driver", "%s",
                 error_text());
    return false;
}

static ncclResult_t write_trials(struct gpu_rank *rank)
{
    const struct peers *peers = &rank->peers;
    struct uploader uploader;
    uploader_start(&uploader, rank, rank->stream);
    for (int i = 0; i < peers->nnear; i++) {
        struct arena *arena = (struct arena *)region_part(&rank->home, i);
        if (both_map(peers->survey->opinions, rank->team->rank, peers->near[i]))
            TRY(uploader_add(&uploader, &arena->trial[peers->own_index], &rank->identity, sizeof(uint64_t)));
    }
    TRY(uploader_flush(&uploader));
    return runtime_stream_synchronize(&rank->gpu, rank->stream);
}

/* The trial is read after its kernel has ended, so it passes in cached memory too, where a collective would hang. */
static ncclResult_t shake_hands(struct gpu_rank *rank, struct opinion *own)
{
    static const uint64_t PATIENCE = 5 * SECOND;
    const struct peers *peers = &rank->peers;
    const struct pair_survey *survey = peers->survey;
    struct handshake_arguments handshake = {(struct handshake_memory *)own_staging(rank), rank->identity, PATIENCE};
    bool any = false, answered[GPU_MAX_NEAR];
    for (int i = 0; i < peers->nnear; i++) {
        const struct gpu_pair *pair = &survey->pairs[survey->opinions[peers->near[i]].index];
        if (i == peers->own_index || pair->distance == DISTANCE_SAME_GPU ||
            !both_map(survey->opinions, rank->team->rank, peers->near[i]))
            continue;
        struct handshake_memory *memory = (struct handshake_memory *)(region_part(&rank->home, i) + ARENA_BYTES);
        handshake.peers[i] = (struct handshake_peer){&memory->boxes[peers->own_index], pair->hdp};
        any = true;
    }
    if (!any)
        return ncclSuccess;
    TRY(runtime_launch(&rank->gpu, &rank->handshake, 1, rank->properties.wave_lanes, &handshake, rank->stream));
    TRY(runtime_copy(&rank->gpu, answered, handshake.own->answered, sizeof answered, rank->stream));
    TRY(runtime_stream_synchronize(&rank->gpu, rank->stream));
    for (int i = 0; i < peers->nnear; i++) {
        if (!handshake.peers[i].box || answered[i])
            continue;
        opinion_set(own, survey->opinions[peers->near[i]].index, false);
        complain(rank, peers->near[i], "Set HSA_FORCE_FINE_GRAIN_PCIE=1, or try a newer ROCm",
                 "running kernels do not see each other's writes, as when HIP gives cached memory for uncached");
    }
    return ncclSuccess;
}

/* Some machines map a peer's memory and then lose what is written to it. */
static ncclResult_t try_mappings(struct gpu_rank *rank)
{
    struct team *team = rank->team;
    const struct peers *peers = &rank->peers;
    struct pair_survey *survey = peers->survey;
    const struct opinion *opinions = survey->opinions;
    struct opinion own = opinions[team->rank];
    for (int i = 0; i < peers->nnear; i++)
        if (both_map(opinions, team->rank, peers->near[i]))
            opinion_set(&own, opinions[peers->near[i]].index, attach(rank, i));
    TRY(share_opinion(team, survey, own));
    region_withdraw(&rank->home, team);
    TRY(write_trials(rank));
    TRY(share_opinion(team, survey, own));

    uint64_t seen[GPU_MAX_NEAR];
    TRY(runtime_copy(&rank->gpu, seen, own_arena(rank)->trial, sizeof seen, rank->stream));
    TRY(runtime_stream_synchronize(&rank->gpu, rank->stream));
    for (int i = 0; i < peers->nnear; i++) {
        if (!both_map(opinions, team->rank, peers->near[i]) || seen[i] == rank->identity)
            continue;
        opinion_set(&own, opinions[peers->near[i]].index, false);
        complain(rank, peers->near[i], "Turn off PCIe ACS, or put the IOMMU in pass-through mode",
                 "what one GPU writes to the other gets lost");
    }
    if (rank->properties.may_cache_flags) {
        TRY(share_opinion(team, survey, own));
        TRY(shake_hands(rank, &own));
    }
    return share_opinion(team, survey, own);
}

/* Each rank joins the first domain all of whose ranks it maps. Returns how many there are. */
static int find_mapped_domains(int nranks, const struct opinion *opinions, int *domains)
{
    int count = 0;
    for (int rank = 0; rank < nranks; rank++) {
        int first = count, barred[GPU_MAX_NEAR], nbarred = 0;
        for (int other = opinions[rank].previous; other >= 0; other = opinions[other].previous)
            if (!both_map(opinions, rank, other))
                barred[nbarred++] = domains[other];
        for (int other = opinions[rank].previous; other >= 0; other = opinions[other].previous) {
            bool open = domains[other] < first;
            for (int i = 0; i < nbarred && open; i++)
                open = barred[i] != domains[other];
            first = open ? domains[other] : first;
        }
        domains[rank] = first;
        count += first == count;
    }
    return count;
}

/* Plans have two levels. Where the network joins hosts, it matters more than any division within them. */
static void settle_paths(const struct team *team, struct peers *peers)
{
    const struct pair_survey *survey = peers->survey;
    bool by_host = (team->nhosts > 1 && !survey->on_fabric) ||
                   find_mapped_domains(team->nranks, survey->opinions, peers->shape.domains) == team->nranks;
    for (int peer = 0; peer < team->nranks; peer++) {
        int host = team->members[peer].host;
        peers->paths[peer] =
            host == team->members[team->rank].host && !team->settings.shm_disable ? PAIR_HOST : PAIR_NETWORK;
        if (by_host)
            peers->shape.domains[peer] = host;
    }
    for (int i = 0; i < peers->nnear; i++) {
        if (peers->near[i] != team->rank && !both_map(survey->opinions, team->rank, peers->near[i]))
            continue;
        peers->paths[peers->near[i]] = PAIR_DEVICE;
        peers->hdps[i] = survey->pairs[survey->opinions[peers->near[i]].index].hdp;
    }
}

/* What a rank finds among its own pairs, so that agreeing takes time in proportion to the team. */
struct finding {
    uint8_t paths; /* a bit for each */
    uint8_t slowest[REACHES];
    bool complains, maps_outside; /* its domain */
};

enum speed { BY_LINK, BY_PCIE, BY_NETWORK };

static struct finding own_finding(const struct team *team, const struct peers *peers)
{
    const struct pair_survey *survey = peers->survey;
    struct finding own = {.complains = *survey->complaint};
    for (int peer = 0; peer < team->nranks; peer++) {
        if (peer == team->rank)
            continue;
        enum pair_path path = peers->paths[peer];
        bool linked = path == PAIR_DEVICE && survey->pairs[survey->opinions[peer].index].linked == ANSWER_YES;
        uint8_t speed = linked ? BY_LINK : path == PAIR_NETWORK ? BY_NETWORK : BY_PCIE;
        bool outside = peers->shape.domains[peer] != peers->shape.domains[team->rank];
        own.slowest[outside] = MAX(own.slowest[outside], speed);
        own.maps_outside |= outside && path == PAIR_DEVICE;
        own.paths |= 1 << path;
    }
    return own;
}

static ncclResult_t agree_on_findings(struct team *team, struct peers *peers)
{
    static atomic_flag told = ATOMIC_FLAG_INIT;
    struct finding own = own_finding(team, peers), sum = {0}, *all = malloc(team->nranks * sizeof own);
    if (!all)
        return fail_errno("cannot allocate the paths of %d ranks", team->nranks);
    ncclResult_t result = bootstrap_allgather(team, &own, all, sizeof own);
    for (int peer = 0; peer < team->nranks && result == ncclSuccess; peer++) {
        if (peer == team->rank && own.complains && !sum.complains && !atomic_flag_test_and_set(&told))
            log_notice("%s", peers->survey->complaint);
        sum.complains |= all[peer].complains;
        sum.maps_outside |= all[peer].maps_outside;
        sum.paths |= all[peer].paths;
        for (enum reach reach = 0; reach < REACHES; reach++)
            sum.slowest[reach] = MAX(sum.slowest[reach], all[peer].slowest[reach]);
    }
    free(all);
    const enum medium media[] = {[BY_LINK] = MEDIUM_GPU, [BY_PCIE] = MEDIUM_PCIE, [BY_NETWORK] = network_medium(team)};
    for (enum reach reach = 0; reach < REACHES; reach++)
        peers->shape.fabric.medium[reach] = media[sum.slowest[reach]];
    for (enum pair_path path = 0; path < PAIR_PATHS; path++)
        peers->uses[path] = sum.paths >> path & 1;
    peers->shape.has_gaps = sum.maps_outside && peers->most_near == team->nranks;
    peers->shape.one_host = team->nhosts == 1;
    return result;
}

ncclResult_t peers_map(struct gpu_rank *rank)
{
    struct peers *peers = &rank->peers;
    TRY(try_mappings(rank));
    settle_paths(rank->team, peers);
    TRY(agree_on_findings(rank->team, peers));
    peers->direct &= !peers->uses[PAIR_HOST] && !peers->uses[PAIR_NETWORK];
    end_survey(peers);
    return ncclSuccess;
}
