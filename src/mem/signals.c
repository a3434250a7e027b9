#include "mem/signals.h"
#include "base/log.h"

/* A rank's part of the shared memory. Its queue to each rank follows, and then how much of each is consumed. */
struct receiver {
    _Atomic uint64_t done;
    _Atomic uint32_t broken;
    _Alignas(CACHE_LINE) struct signal signals[]; /* by sender, then by channel */
};

enum {
    SENDER_BYTES = SIGNAL_CHANNELS * sizeof(struct signal),
    SIGNAL_WORDS = sizeof(struct signal) / sizeof(uint64_t)
};

size_t signals_bytes(const struct team *team)
{
    size_t each = SENDER_BYTES + sizeof(tuttiGinDescriptor) + sizeof(uint32_t);
    return team->nlocal * round_up(sizeof(struct receiver) + team->nranks * each, 4 * KIB);
}

static struct receiver *receiver_at(const struct signals *signals, int local_rank)
{
    return (struct receiver *)(signals->memory + local_rank * (signals->bytes / signals->nlocal));
}

void signals_expose(struct signals *signals, const struct team *team)
{
    struct rma_region *region = &signals->region;
    *region = (struct rma_region){rma_key(RMA_SIGNALS, 0), (char *)receiver_at(signals, team->local_rank)->signals,
                                  (size_t)team->nranks * SENDER_BYTES};
    tuttiGinDescriptor *descriptors = (tuttiGinDescriptor *)(region->base + region->bytes);
    signals->queues = (struct rma_queues){.version = NCCL_VERSION_CODE,
                                          .contexts = 1,
                                          .depth = 1,
                                          .nsignals = SIGNAL_CHANNELS * SIGNAL_WORDS,
                                          .descriptors = descriptors,
                                          .consumed = (_Atomic uint32_t *)(descriptors + team->nranks),
                                          .signal_key = region->key,
                                          .signal_offset = (size_t)team->rank * SENDER_BYTES};
    rma_expose(signals->rma, region);
}

void signals_begin(struct signals *signals, const struct team *team, struct one_sided *call, bool counted)
{
    int receiver = call->awaited ? team->local_rank : local_rank_of(team, call->peer);
    int sender = call->awaited ? call->peer : team->rank;
    call->signal =
        receiver < 0 ? NULL : &receiver_at(signals, receiver)->signals[sender * SIGNAL_CHANNELS + call->channel];
    call->descriptor.kind = TUTTI_GIN_PUT | TUTTI_GIN_SIGNAL_INC;
    call->descriptor.signal = call->channel * SIGNAL_WORDS;
    call->descriptor.fromOffset = (uintptr_t)call->from;
    call->descriptor.toOffset = call->offset;
    call->descriptor.bytes = call->bytes;
    call->done = &receiver_at(signals, signals->local_rank)->done;
    call->broken = &receiver_at(signals, signals->local_rank)->broken;
    if (counted)
        call->number = ++signals->issued;
}

void signals_cancel(struct signals *signals)
{
    signals->issued--;
}

uint64_t signals_done(const struct signals *signals)
{
    return receiver_at(signals, signals->local_rank)->done;
}

bool signals_pending(const struct signals *signals)
{
    return signals_done(signals) < signals->issued;
}

static void report_wait(const struct signals *signals, struct team *team, int sender, int channel,
                        const struct signal *signal, struct signal_watch *watch)
{
    char who[RANK_TEXT_BYTES];
    team_describe(team, sender, who);
    int local_rank = local_rank_of(team, sender);
    /* Read before the count: a rank's signals all come before its leaving. */
    bool left = local_rank < 0 ? rma_peer_has_ended(signals->rma, team, sender)
                               : recorder_at(team->recorders, team->nranks, local_rank)->state == RANK_LEFT;
    uint64_t wanted = signal->wanted, count = signal->count;
    if (count >= wanted)
        return;
    if (watch->signal != signal || watch->count != count)
        *watch = (struct signal_watch){signal, count};
    uint64_t waited = stopwatch_read(&watch->clock);
    uint64_t timeout = team->settings.timeout, warn_after = team->settings.warn_after;

#define WAIT_TEXT(rest)                                                                                       \
    "rank %d has waited %.1f s in ncclWaitSignal for signal %lu (index %d, context %d) from %s, which " rest, \
        team->rank, (double)waited / SECOND, wanted, channel % SIGNAL_INDICES, channel / SIGNAL_INDICES, who, count
    if (left) {
        team_fail(team, ncclInvalidUsage, WAIT_TEXT("sent %lu and then destroyed the communicator"));
    } else if (timeout && waited >= timeout) {
        team_fail(team, ncclTimeout, WAIT_TEXT("has sent %lu. TUTTI_TIMEOUT has run out"));
    } else if (warn_after && waited >= warn_after && !watch->warned) {
        watch->warned = true;
        log_notice(WAIT_TEXT("has sent %lu"));
    }
}

void signals_watch(const struct signals *signals, struct team *team, struct signal_watch *watch)
{
    const struct signal *own = receiver_at(signals, signals->local_rank)->signals;
    for (int i = 0; !team->failure && i < signals->nranks * SIGNAL_CHANNELS; i++) {
        if (own[i].wanted > own[i].count) {
            report_wait(signals, team, i / SIGNAL_CHANNELS, i % SIGNAL_CHANNELS, &own[i], watch);
            break;
        }
    }
}

void signals_break(const struct signals *signals)
{
    struct signal *own = receiver_at(signals, signals->local_rank)->signals;
    receiver_at(signals, signals->local_rank)->broken = 1;
    for (int i = 0; i < signals->nranks * SIGNAL_CHANNELS; i++)
        own[i].count = UINT64_C(1) << 62; /* CUDA compares by the sign of a difference */
}
