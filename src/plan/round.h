/* What one rank does in one round of a plan. Everything is counted in chunks, whose size the executor chooses. */
#pragma once

#include <stdbool.h>

/* The most peers that a rank sends to, or receives from, at once. */
enum { FANOUT = 8 };

enum buffer {
    BUFFER_INPUT,
    BUFFER_OUTPUT,
    BUFFER_WORK,  /* scratch with a place for every chunk */
    BUFFER_INBOX, /* scratch in slots, each as long as the span that names it */
    BUFFERS
};

/* `count` chunks from `first` onwards, in a circle of `wrap` chunks that begins at chunk `base`. */
struct span {
    enum buffer buffer;
    int slot;
    int first, count, base, wrap;
    int run; /* if not 0, take this many chunks, leave out as many, and so on */
    bool backward;
};

static inline int span_chunk(const struct span *span, int i)
{
    int ahead = span->run ? i + i / span->run * span->run : i;
    int at = span->first + (span->backward ? span->wrap - ahead : ahead);
    return span->base + (at < span->wrap ? at : at - span->wrap);
}

struct transfer {
    int peer;
    struct span span;
};

/* out = the inbox's first slots in order, with `own` put in at position `own_at`. */
struct reduce_step {
    int nsources; /* 0 if the round has no reduction */
    int own_at;
    bool completes; /* the result holds every rank's contribution, so an average divides here */
    struct span own, out;
};

struct copy {
    struct span from, to;
};

/* The transfers run at the same time, at most one to and one from each peer, and meet the peers' transfers of the
 * same round. Then comes the reduction, and then the copies in order. */
struct round {
    int nsends, nrecvs, ncopies;
    int skip; /* this many further rounds are known to be idle */
    struct reduce_step reduce;
    struct transfer sends[FANOUT], recvs[FANOUT];
    struct copy copies[FANOUT];
};

static inline bool round_is_idle(const struct round *round)
{
    return !round->nsends && !round->nrecvs && !round->ncopies && !round->reduce.nsources;
}
