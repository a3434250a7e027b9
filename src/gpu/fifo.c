#include "gpu/proxy/net.h"
#include "gpu/rank.h"
#include "mem/shared.h"
#include <stdlib.h>
#include <sys/mman.h>

/* A rank may pin this much for one lane, if it uses it with every peer. No slot gains by being longer than these. */
static const size_t PINNED_BUDGET = 512 * MIB, LONGEST_NETWORK_SLOT = LONGEST_IN_PLACE, LONGEST_HOST_SLOT = 64 * KIB;
/* Plans on the collectives' lane use few of the peers, however many there are. */
enum { COLLECTIVE_PEERS = 16 };

/* For rings that together hold `wanted` bytes, and at least `least`. */
static uint32_t slot_for(const struct fifos *fifos, size_t wanted, size_t least)
{
    size_t ring = MAX(wanted / fifos->blocks / GRAIN * GRAIN, round_up(divide_up(least, fifos->blocks), GRAIN));
    return ring / FIFO_SLOTS;
}

static size_t slots_bytes(const struct fifos *fifos, enum pair_path path, enum lane lane)
{
    return (size_t)fifos->blocks * FIFO_SLOTS * fifos->slot_bytes[path][lane];
}

static size_t words_bytes(const struct fifos *fifos)
{
    return fifos->blocks * sizeof(struct fifo_words);
}

/* A FIFO in host memory has its words, and then its slots. */
static size_t pinned_bytes(const struct fifos *fifos, enum pair_path path, enum lane lane)
{
    return round_up(words_bytes(fifos), PINNED_ALIGNMENT) + round_up(slots_bytes(fifos, path, lane), PINNED_ALIGNMENT);
}

size_t fifos_lay_out(struct gpu_rank *rank, size_t start, size_t budget, bool runs_programs)
{
    struct fifos *fifos = &rank->fifos;
    size_t nranks = rank->team->nranks, near = rank->peers.most_near, others = MAX(1, near - 1);
    /* In fourteenths. Without programs, only roots that run ahead use the collectives' lane. */
    static const unsigned shares[2][LANES] = {{2, 8, 4}, {8, 4, 2}};
    size_t run_ahead = MIN(RUN_AHEAD_BYTES, budget / 56), left = budget;
    fifos->cursors_at = start;
    fifos->words_at = start + round_up(nranks * LANES * 2 * fifos->blocks * sizeof(struct fifo_cursor), 4 * KIB);
    size_t end = fifos->words_at + round_up(near * LANES * words_bytes(fifos), 4 * KIB);
    for (enum lane lane = 0; lane < LANES; lane++) {
        size_t least = lane == LANE_ALL_TO_ALL ? run_ahead / 4 : run_ahead;
        size_t share = MIN(left, budget / 14 * shares[runs_programs][lane]);
        fifos->slot_bytes[PAIR_DEVICE][lane] = slot_for(fifos, share / others, least);
        size_t bytes = (near - 1) * slots_bytes(fifos, PAIR_DEVICE, lane);
        fifos->slots_at[lane] = end;
        end += bytes;
        left -= MIN(left, bytes);

        size_t each = PINNED_BUDGET / 2 / (lane == LANE_COLLECTIVE ? COLLECTIVE_PEERS : MAX(1, nranks - 1));
        size_t slots = (size_t)fifos->blocks * FIFO_SLOTS;
        fifos->slot_bytes[PAIR_HOST][lane] = slot_for(fifos, MIN(each, slots * LONGEST_HOST_SLOT), RUN_AHEAD_BYTES);
        fifos->slot_bytes[PAIR_NETWORK][lane] =
            slot_for(fifos, MIN(each, slots * LONGEST_NETWORK_SLOT), RUN_AHEAD_BYTES);
    }
    return end;
}

size_t fifos_shortest_slot(const struct gpu_rank *rank, enum lane lane)
{
    size_t shortest = UINT32_MAX;
    for (enum pair_path path = 0; path < PAIR_PATHS; path++)
        if (rank->peers.uses[path])
            shortest = MIN(shortest, rank->fifos.slot_bytes[path][lane]);
    return shortest;
}

/* Where a FIFO lies in the host's shared memory. With LANES, that is where the next pair's first does. */
static size_t shared_offset(const struct gpu_rank *rank, int local_sender, int local_receiver, enum lane lane)
{
    size_t pair = 0, before = 0;
    for (enum lane each = 0; each < LANES; each++) {
        pair += pinned_bytes(&rank->fifos, PAIR_HOST, each);
        before = each < lane ? pair : before;
    }
    return ((size_t)local_sender * rank->team->nlocal + local_receiver) * pair + before;
}

ncclResult_t fifos_open(struct gpu_rank *rank)
{
    struct fifos *fifos = &rank->fifos;
    struct team *team = rank->team;
    if (rank->peers.uses[PAIR_HOST]) {
        fifos->shared_bytes = shared_offset(rank, team->nlocal - 1, team->nlocal - 1, LANES);
        TRY(shared_memory_map(team, "tutti-fifos", fifos->shared_bytes, (void **)&fifos->shared, NULL));
    }
    return rank->peers.uses[PAIR_NETWORK] ? net_memory_open(rank) ?: net_proxy_open(rank, &fifos->proxy) : ncclSuccess;
}

void fifos_stop(struct gpu_rank *rank)
{
    net_proxy_close(rank->fifos.proxy);
    rank->fifos.proxy = NULL;
    net_memory_stop(rank);
}

void fifos_close(struct fifos *fifos)
{
    if (fifos->shared)
        munmap(fifos->shared, fifos->shared_bytes);
    free((void *)fifos->pinned);
}

static int compare_ranks(const void *a, const void *b)
{
    return *(const int *)a - *(const int *)b;
}

struct fifo_words *fifo_words_of(const struct gpu_rank *rank, size_t reader, size_t other, enum lane lane)
{
    size_t offset = rank->fifos.words_at + (other * LANES + lane) * words_bytes(&rank->fifos);
    return (struct fifo_words *)(region_part(&rank->home, (int)reader) + offset);
}

/* The slots are the receiver's, since a write between GPUs needs no round trip. */
static void place_on_device(const struct gpu_rank *rank, enum lane lane, struct fifo_end *end)
{
    const struct fifos *fifos = &rank->fifos;
    const struct peers *peers = &rank->peers;
    const int *found = bsearch(&(int){end->peer}, peers->near, peers->nnear, sizeof(int), compare_ranks);
    size_t self = peers->own_index, other = found - peers->near;
    size_t sender = end->sends ? self : other, receiver = end->sends ? other : self;
    end->own = fifo_words_of(rank, self, other, lane);
    end->remote = fifo_words_of(rank, other, self, lane);
    end->slots = region_part(&rank->home, (int)receiver) + fifos->slots_at[lane] +
                 (sender - (sender > receiver)) * slots_bytes(fifos, PAIR_DEVICE, lane);
}

static struct fifo_end placed_at(const struct fifos *fifos, struct fifo_end end, char *memory)
{
    end.own = end.remote = (struct fifo_words *)memory;
    end.slots = memory + round_up(words_bytes(fifos), PINNED_ALIGNMENT);
    return end;
}

static ncclResult_t place_on_host(struct gpu_rank *rank, enum lane lane, struct fifo_end *end)
{
    const struct fifos *fifos = &rank->fifos;
    int self = rank->team->local_rank, other = rank->team->members[end->peer].local_rank;
    size_t offset = shared_offset(rank, end->sends ? self : other, end->sends ? other : self, lane);
    struct pinned_range range = {fifos->shared + offset, .bytes = pinned_bytes(fifos, PAIR_HOST, lane)};
    TRY(pinned_add(&rank->pinned, &rank->gpu, &range));
    *end = placed_at(fifos, *end, range.device);
    return ncclSuccess;
}

/* Within a host, the network is a Unix socket. */
static ncclResult_t place_on_network(struct gpu_rank *rank, enum lane lane, struct fifo_end *end)
{
    const struct fifos *fifos = &rank->fifos;
    size_t bytes = slots_bytes(fifos, PAIR_NETWORK, lane);
    bool is_far = local_rank_of(rank->team, end->peer) < 0;
    struct link_memory *on_gpu = is_far ? net_memory_on_gpu(rank, end->sends, bytes) : NULL, *slots = on_gpu;
    struct pinned_range range = {.bytes = on_gpu ? round_up(words_bytes(fifos), PINNED_ALIGNMENT)
                                                 : pinned_bytes(fifos, PAIR_NETWORK, lane)};
    TRY(pinned_add(&rank->pinned, &rank->gpu, &range));
    struct fifo_end for_proxy = placed_at(fifos, *end, range.host);
    *end = placed_at(fifos, *end, range.device);
    if (on_gpu)
        end->slots = for_proxy.slots = on_gpu->start;
    else
        TRY(net_memory_pinned(rank, for_proxy.slots, round_up(bytes, PINNED_ALIGNMENT), &slots));
    return net_proxy_add(fifos->proxy, lane, for_proxy, slots);
}

ncclResult_t fifo_connect(struct gpu_rank *rank, int peer, enum lane lane, bool sends, struct fifo_end *end)
{
    struct fifos *fifos = &rank->fifos;
    enum pair_path path = rank->peers.paths[peer];
    size_t number = ((size_t)peer * LANES + lane) * 2 + sends;
    struct fifo_cursor *cursors = (struct fifo_cursor *)((char *)own_arena(rank) + fifos->cursors_at);
    /* A run is half a ring, so that both ends work at once. Time-sliced ranks never do, and a proxy takes one slot. */
    unsigned run = path == PAIR_NETWORK ? 1 : rank->blank.time_sliced ? FIFO_SLOTS : FIFO_SLOTS / 2;
    *end = (struct fifo_end){.cursors = cursors + number * fifos->blocks,
                             .slot_bytes = fifos->slot_bytes[path][lane],
                             .peer = peer,
                             .sends = sends,
                             .longest_run = run};
    if (path == PAIR_DEVICE) {
        place_on_device(rank, lane, end);
        return ncclSuccess;
    }
    if (!fifos->pinned && !(fifos->pinned = (void *)calloc((size_t)rank->team->nranks * LANES * 2, sizeof(void *))))
        return fail_errno("cannot allocate the FIFOs to %d ranks", rank->team->nranks);
    if (!fifos->pinned[number]) {
        struct pinned_range kept;
        TRY(pinned_take(&rank->pinned, &rank->gpu, sizeof *end, &kept));
        TRY((path == PAIR_HOST ? place_on_host : place_on_network)(rank, lane, end));
        *(fifos->pinned[number] = (struct fifo_end *)kept.host) = *end;
    }
    *end = *fifos->pinned[number];
    return ncclSuccess;
}
