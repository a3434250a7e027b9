/* One-sided calls between the ranks of a host. A signal is a counter, in memory that the host shares, for each sender,
 * receiver and channel. A rank's one-sided calls run in the order of issue, so each word has one writer at a time. */
#pragma once

#include "bootstrap/team.h"

enum { SIGNAL_CONTEXTS = 4, SIGNAL_INDICES = 32, SIGNAL_CHANNELS = SIGNAL_CONTEXTS * SIGNAL_INDICES };

/* The receiver is waiting while `wanted` is above `count`. */
struct signal {
    _Atomic uint64_t count, wanted;
};

/* A put with its signal, a signal alone, or a wait. */
struct one_sided {
    int peer; /* a local rank */
    int channel;
    unsigned awaited; /* the signals that a wait asks for, or 0 */
    const void *from;
    ncclWindow_t window;
    size_t offset, bytes;
    void *stream;

    /* Set by one_sided_begin. */
    void *to;
    struct signal *signal;
    uint64_t number;
    _Atomic uint64_t *done; /* takes `number` when the call has ended */
};

/* The memory that holds all of a host's signals, or NULL if it has none. */
void *signals_memory(const struct windows *windows, size_t *bytes);

/* Finds a call's addresses. With `counted`, it numbers the call too, and windows stay mapped until that has ended. */
ncclResult_t one_sided_begin(struct windows *windows, struct one_sided *call, bool counted);
/* Takes back the last number, of a call that will never run. */
void one_sided_cancel(struct windows *windows);
bool one_sided_pending(const struct windows *windows);

/* Zero at first. */
struct signal_watch {
    const struct signal *signal;
    uint64_t count, since;
    bool warned;
};

/* To be called every so often while a wait may be running. It reports a sender that is late or has left.
 * False if waits must end, since the team has failed or is gone. */
bool signals_watch(struct windows *windows, struct signal_watch *watch);
/* Satisfies all of this rank's waits, until a peer signals again. */
void signals_break(struct windows *windows);
