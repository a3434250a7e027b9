/* One-sided calls. A signal is a counter, in memory that the receiver's host shares, for each sender, receiver and
 * channel. A sender on another host posts to its RMA proxy, and the receiver's proxy counts for it. A rank's one-sided
 * calls run in the order of issue, so each word has one writer at a time. */
#pragma once

#include "base/timing.h"
#include "rma/rma.h"

enum { SIGNAL_CONTEXTS = 4, SIGNAL_INDICES = 32, SIGNAL_CHANNELS = SIGNAL_CONTEXTS * SIGNAL_INDICES };

/* The receiver is waiting while `wanted` is above `count`. */
struct signal {
    _Atomic uint64_t count, wanted;
};

/* A put with its signal, a signal alone, or a wait. */
struct one_sided {
    int peer;
    int channel;
    unsigned awaited; /* the signals that a wait asks for, or 0 */
    const void *from;
    ncclWindow_t window;
    size_t offset, bytes;
    void *stream;

    /* Set by one_sided_begin. */
    void *to;
    struct signal *signal; /* NULL if the call sends to another host, by posting the descriptor */
    tuttiGinDescriptor descriptor;
    uint64_t number;
    _Atomic uint64_t *done;         /* takes `number` when the call has ended */
    const _Atomic uint32_t *broken; /* by signals_break */
};

/* A rank's view of its host's signals. */
struct signals {
    char *memory; /* NULL if no data may pass through shared memory */
    size_t bytes;
    int nranks, nlocal, local_rank;
    _Atomic uint64_t issued; /* the one-sided calls that have been numbered */
    struct rma *rma;
    struct rma_region region;
    struct rma_queues queues; /* of one context, and one deep */
};

/* The zeroed memory that a host's ranks must share, in whole pages. */
size_t signals_bytes(const struct team *team);
/* Once the memory is there. */
void signals_expose(struct signals *signals, const struct team *team);
/* Finds a call's signal. With `counted`, it numbers the call too. */
void signals_begin(struct signals *signals, const struct team *team, struct one_sided *call, bool counted);
/* Takes back the last number, of a call that will never run. */
void signals_cancel(struct signals *signals);
/* The number of the last call to end. */
uint64_t signals_done(const struct signals *signals);
bool signals_pending(const struct signals *signals);

/* Zero at first. */
struct signal_watch {
    const struct signal *signal;
    uint64_t count;
    struct stopwatch clock;
    bool warned;
};

/* Reports a sender that is late or has left. */
void signals_watch(const struct signals *signals, struct team *team, struct signal_watch *watch);
/* Satisfies all of this rank's waits, until a peer signals again. */
void signals_break(const struct signals *signals);
