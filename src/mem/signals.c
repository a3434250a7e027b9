#include "mem/signals.h"
#include "base/log.h"

/* A rank's part of the shared memory. */
struct receiver {
    _Atomic uint64_t done;
    _Alignas(CACHE_LINE) struct signal signals[]; /* by the local rank that sends them, then by channel */
};

size_t signals_bytes(int nlocal)
{
    return nlocal *
           round_up(sizeof(struct receiver) + (size_t)nlocal * SIGNAL_CHANNELS * sizeof(struct signal), 4 * KIB);
}

static struct receiver *receiver_at(const struct signals *signals, int local_rank)
{
    return (struct receiver *)(signals->memory + local_rank * (signals->bytes / signals->nlocal));
}

void signals_begin(struct signals *signals, struct one_sided *call, bool counted)
{
    int receiver = call->awaited ? signals->local_rank : call->peer;
    int sender = call->awaited ? call->peer : signals->local_rank;
    call->signal = &receiver_at(signals, receiver)->signals[sender * SIGNAL_CHANNELS + call->channel];
    call->done = &receiver_at(signals, signals->local_rank)->done;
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

static void report_wait(struct team *team, int sender, int channel, const struct signal *signal,
                        struct signal_watch *watch)
{
    char who[RANK_TEXT_BYTES];
    team_describe(team, team->local_ranks[sender], who);
    /* Read before the count: a rank's signals all come before its leaving. */
    bool left = recorder_at(team->recorders, team->nranks, sender)->state == RANK_LEFT;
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
    for (int i = 0; !team->failure && i < signals->nlocal * SIGNAL_CHANNELS; i++) {
        if (own[i].wanted > own[i].count) {
            report_wait(team, i / SIGNAL_CHANNELS, i % SIGNAL_CHANNELS, &own[i], watch);
            break;
        }
    }
}

void signals_break(const struct signals *signals)
{
    struct signal *own = receiver_at(signals, signals->local_rank)->signals;
    for (int i = 0; i < signals->nlocal * SIGNAL_CHANNELS; i++)
        own[i].count = UINT64_C(1) << 62; /* CUDA compares by the sign of a difference */
}
