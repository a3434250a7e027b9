/* Threads whose ranks share a GPU also share its queues. If one's kernel spins while another has yet to launch, a copy
 * queued behind that kernel can hold up the other's, and a call that waits for the whole GPU never returns. So these
 * threads launch a collective together, and none returns from a call until its partners have launched theirs.
 *
 * A program may rely on the call's returning, so the wait has a limit, which shrinks whenever it is reached. */
#include "base/log.h"
#include "base/timing.h"
#include "gpu/rank.h"
#include <sched.h>
#include <stdlib.h>

static const uint64_t PATIENCE_REGAINED = 100 * MICROSECOND, BUSY_TIME = 200 * MICROSECOND;
static const uint64_t STAGGER = 3 * MICROSECOND / 2;

// NOLINTBEGIN(bugprone-macro-parentheses)
#define FOR_EACH_NEIGHBOUR(peer, rank)                                                                   \
    for (uint32_t left = (rank)->barrier.neighbours, peer; left && ((peer) = __builtin_ctz(left), true); \
         left &= left - 1)
// NOLINTEND(bugprone-macro-parentheses)

static struct launch_counts *counts_of(const struct gpu_rank *rank, unsigned owner)
{
    return &rank->common->counts[owner];
}

static bool has_barrier(const struct gpu_rank *rank)
{
    return rank->barrier.neighbours && !rank->share.capture.graph;
}

static void await_count(struct gpu_rank *rank, unsigned peer, const _Atomic uint64_t *count, uint64_t wanted)
{
    for (uint64_t since = 0; *count < wanted && !rank->team->failure;) {
        uint64_t now = now_ns(), patience = REPLY_TIME - rank->barrier.shortened_by;
        since = since ?: now;
        if (now - since > patience) {
            if (rank->barrier.shortened_by == 0)
                log_warn("rank %d goes on without rank %u, which shares its GPU and process", rank->team->rank, peer);
            rank->barrier.shortened_by += patience / 2;
            return;
        }
        if (now - since < BUSY_TIME)
            sched_yield();
        else
            back_off(since);
    }
}

void launch_barrier_check_queues(const struct gpu_rank *rank)
{
    bool cuda = rank->gpu.kind == DEVICE_CUDA;
    const char *name = cuda ? "CUDA_DEVICE_MAX_CONNECTIONS" : "GPU_MAX_HW_QUEUES", *value = getenv(name);
    long queues = value ? strtol(value, NULL, 10) : cuda ? 8 : 4;
    int nranks = 1 + __builtin_popcount(rank->barrier.neighbours);
    if (rank->barrier.neighbours && nranks > queues && __builtin_ctz(rank->barrier.neighbours) > rank->team->rank)
        log_notice("%d ranks of this process share a GPU that has %ld queues. Unless one thread drives them all in "
                   "groups, they may wait for each other for ever: set %s=%d",
                   nranks, queues, name, nranks);
}

void launch_barrier_arrive(struct gpu_rank *rank)
{
    if (!has_barrier(rank))
        return;
    struct launch_counts *own = counts_of(rank, rank->blank.rank);
    own->stream = rank->share.stream;
    own->reached = own->collectives + (rank->share.collectives > 0);
}

bool launch_barrier_gather(struct gpu_rank *rank, uint32_t batch)
{
    if (!has_barrier(rank))
        return false;
    const struct launch_counts *own = counts_of(rank, rank->blank.rank);
    void *stream = rank->share.stream;
    bool shared = false;
    FOR_EACH_NEIGHBOUR(peer, rank) {
        const struct launch_counts *other = counts_of(rank, peer);
        if (own->reached > own->collectives)
            await_count(rank, peer, &other->reached, own->reached);
        shared |= !(batch >> peer & 1) &&
                  (stream_is_default(stream) || (stream == other->stream && (uintptr_t)stream != PER_THREAD_STREAM));
    }
    /* Threads that reach the driver's lock together put each other to sleep. */
    uint64_t delay =
        own->reached > own->collectives
            ? STAGGER * __builtin_popcount(rank->barrier.neighbours & ~batch & ((1U << rank->blank.rank) - 1))
            : 0;
    for (uint64_t since = delay ? now_ns() : 0; delay && now_ns() - since < delay;)
        ;
    return shared;
}

void launch_barrier_count(struct gpu_rank *rank)
{
    if (!has_barrier(rank))
        return;
    struct launch_counts *own = counts_of(rank, rank->blank.rank);
    for (const struct call *call = rank->share.calls; call < rank->share.end; call++) {
        bool is_root = root_runs_ahead(call) && call->peer == rank->blank.rank;
        FOR_EACH_NEIGHBOUR(peer, rank) {
            if (is_root || (call->kind == CALL_SEND && call->peer == (int)peer)) {
                uint64_t sent = ++own->sent[peer],
                         ahead = RUN_AHEAD_BYTES / MAX(call_bytes(call), RUN_AHEAD_BYTES / FIFO_SLOTS);
                rank->barrier.needed[peer] = MAX(rank->barrier.needed[peer], sent - MIN(sent, ahead));
            } else if (call->peer == (int)peer && (call->kind == CALL_RECV || root_runs_ahead(call))) {
                own->received[peer]++;
            }
        }
    }
    own->reached = own->collectives += rank->share.collectives;
}

void launch_barrier_leave(struct gpu_rank *rank)
{
    if (!has_barrier(rank))
        return;
    unsigned self = rank->blank.rank;
    const struct launch_counts *own = counts_of(rank, self);
    rank->barrier.shortened_by -= MIN(rank->barrier.shortened_by, PATIENCE_REGAINED);
    FOR_EACH_NEIGHBOUR(peer, rank) {
        const struct launch_counts *other = counts_of(rank, peer);
        await_count(rank, peer, &other->collectives, own->collectives);
        await_count(rank, peer, &other->received[self], rank->barrier.needed[peer]);
        await_count(rank, peer, &other->sent[self], own->received[peer]);
    }
}
