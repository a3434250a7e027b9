/* A plan runs one kind of collective on one layout, as a few generators in a row. It holds no schedule: any rank's
 * round is worked out when it is asked for. */
#pragma once

#include "base/call.h"
#include "base/util.h"
#include "plan/generator.h"

enum { COLLECTIVE_KINDS = CALL_BARRIER + 1, MAX_STAGES = 4 };

enum algorithm {
    ALGORITHM_DIRECT,
    ALGORITHM_RING,
    ALGORITHM_KNOMIAL,
    ALGORITHM_RADIX,
    ALGORITHM_CIRCULANT,
    ALGORITHM_EXCHANGE,
    ALGORITHM_BRUCK,
    ALGORITHM_PAIRWISE,
    ALGORITHM_TWO_LEVEL,
    ALGORITHMS
};

struct stage {
    const struct generator *generator;
    struct scope scope; /* what does not depend on the rank, and the largest size */
    bool rooted;
    int rail_chunks; /* how far `first_chunk` moves from one rail to the next */
    int nrounds;
};

struct plan {
    enum call_kind kind;
    enum algorithm algorithm;
    enum algorithm between_hosts; /* the algorithm of a two-level plan's rails, or else the same */
    struct radices radices;       /* of that algorithm, if it has any */
    const struct layout *layout;
    int nrails;       /* how many a two-level plan uses */
    const int *order; /* chunk b is rank order[b]'s; NULL if it is rank b's, or nobody's */

    int nchunks, nrounds;
    long work_chunks, inbox_chunks;
    bool in_rank_order; /* each element is reduced in one step from all ranks' inputs, in rank order */
    bool on_request;    /* it has too many peers, or a better twin, so it is not chosen for speed alone */
    size_t from, to;    /* if `to` is not 0, it is only for calls whose largest buffer has this many bytes */

    int nstages;
    struct stage stages[MAX_STAGES];
};

/* What differs between the ranks, or the calls, that follow one plan. */
struct role {
    int rank, root;
    bool in_place;
};

void plan_round(const struct plan *plan, const struct role *role, int k, struct round *round);

/* Whether a plan's chunks are slices of one buffer. Otherwise there is one for each rank. */
static inline bool kind_is_sliced(enum call_kind kind)
{
    return kind == CALL_ALL_REDUCE || kind == CALL_BROADCAST || kind == CALL_REDUCE;
}

/* A call runs as segments, each of which follows the whole plan on one piece of every chunk, in this much scratch. That
 * is three chunks of one element for each rank of the largest job. */
#define SEGMENT_SCRATCH (3 * MIB)
enum { WIDEST_ELEMENT = 8 };

struct cut {
    size_t nsegments;
    size_t chunk_bytes; /* the last chunks may be shorter, or empty */
};

/* `bytes` is call_bytes(). With `staged`, scratch also has room for a copy of the input. */
struct cut plan_cut(const struct plan *plan, size_t bytes, bool staged);

/* The partial sums of an average could overflow a type with few exponent bits. Dividing the inputs by a power of two
 * prevents that and, unlike dividing by the number of ranks, loses no digits. This gives the power. */
int plan_headroom(const struct plan *plan, const struct call *call);

/* Appends a stage, and accounts for its rounds and scratch. */
void plan_add_stage(struct plan *plan, struct stage stage);

/* These append a two-level plan's stages within hosts. The first returns what the stages on the rails have in common.
 */
struct stage plan_add_before_rails(struct plan *plan, bool part_each);
void plan_add_after_rails(struct plan *plan, const struct stage *rail);
