#include "base/log.h"
#include "mem/window_state.h"

void *signals_memory(const struct windows *windows, size_t *bytes)
{
    *bytes = windows->nlocal * windows->seat_bytes;
    return windows->seats;
}

static ncclResult_t find_target(const struct windows *windows, struct one_sided *call)
{
    const struct window *window = window_with_handle(windows, call->window);
    if (!window)
        return fail(ncclInvalidArgument, "ncclPutSignal: %p is not a window of this communicator",
                    (void *)call->window);
    size_t size = window->sizes[call->peer];
    if (call->offset > size || call->bytes > size - call->offset)
        return fail(ncclInvalidArgument,
                    "ncclPutSignal: %zu bytes at offset %zu do not fit the %zu of rank %d's window", call->bytes,
                    call->offset, size, windows->team->local_ranks[call->peer]);
    call->to = window->flat + call->peer * window->stride + call->offset;
    return ncclSuccess;
}

ncclResult_t one_sided_begin(struct windows *windows, struct one_sided *call, bool counted)
{
    int receiver = call->awaited ? windows->local_rank : call->peer;
    int sender = call->awaited ? call->peer : windows->local_rank;
    call->signal = &window_seat_of(windows, receiver)->signals[sender][call->channel];
    call->done = &window_seat_of(windows, windows->local_rank)->one_sided_done;
    pthread_mutex_lock(&windows->lock);
    ncclResult_t result = call->window ? find_target(windows, call) : ncclSuccess;
    if (result == ncclSuccess && counted)
        call->number = ++windows->one_sided_issued;
    pthread_mutex_unlock(&windows->lock);
    return result;
}

void one_sided_cancel(struct windows *windows)
{
    windows->one_sided_issued--;
}

bool one_sided_pending(const struct windows *windows)
{
    return window_seat_of(windows, windows->local_rank)->one_sided_done < windows->one_sided_issued;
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
        *watch = (struct signal_watch){signal, count, now_ns()};
    uint64_t waited = now_ns() - watch->since, timeout = team->settings.timeout, warn_after = team->settings.warn_after;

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

bool signals_watch(struct windows *windows, struct signal_watch *watch)
{
    const struct window_seat *seat = window_seat_of(windows, windows->local_rank);
    pthread_mutex_lock(&windows->lock);
    struct team *team = windows->team;
    for (int i = 0; team && !team->failure && i < windows->nlocal * SIGNAL_CHANNELS; i++) {
        const struct signal *signal = &seat->signals[i / SIGNAL_CHANNELS][i % SIGNAL_CHANNELS];
        if (signal->wanted > signal->count) {
            report_wait(team, i / SIGNAL_CHANNELS, i % SIGNAL_CHANNELS, signal, watch);
            break;
        }
    }
    bool well = team && !team->failure;
    pthread_mutex_unlock(&windows->lock);
    return well;
}

void signals_break(struct windows *windows)
{
    struct window_seat *seat = window_seat_of(windows, windows->local_rank);
    for (int sender = 0; sender < windows->nlocal; sender++)
        for (int channel = 0; channel < SIGNAL_CHANNELS; channel++)
            seat->signals[sender][channel].count = UINT64_C(1) << 62; /* CUDA compares by the sign of a difference */
}
