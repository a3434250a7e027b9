/* A generator gives round k of one member of a scope, on demand.
 *
 * A scope is a set of members, numbered from 0, and some data cut into parts. The helpers below turn members into ranks
 * and parts into chunks, so one generator serves the whole job, one host, one rail or one phase of another generator.
 */
#pragma once

#include "plan/layout.h"
#include "plan/radices.h"
#include "plan/round.h"
#include <sys/param.h>

enum level {
    LEVEL_WORLD,
    LEVEL_HOST,  /* the ranks of one host */
    LEVEL_GROUP, /* those of them on one rail */
    LEVEL_RAIL,  /* one rank of each host */
};

struct scope {
    int size, me, root;
    enum buffer input, partial, output; /* any of them may be the same */
    bool completes;                     /* between them, the members' inputs hold every rank's contribution */
    bool in_place;                      /* true of this rank alone, so it must not change what peers see */
    struct radices radices;

    /* Member m is number first_member + m * member_step of its level. */
    const struct layout *layout;
    enum level level;
    int host, local; /* which host, or which rail */
    int first_member, member_step;

    /* Part p begins at chunk first_chunk + p * part_chunks, or at that entry of `edges` if parts are uneven. */
    int nparts, first_chunk, part_chunks;
    const int *edges;
};

struct needs {
    int rounds;
    int inbox_parts;
    bool partial; /* whether it uses that buffer */
};

struct generator {
    struct needs (*needs)(const struct scope *scope);
    /* Adds to an empty round. */
    void (*round)(const struct scope *scope, int k, struct round *round);
};

/* Part p belongs to member root + p, its owner. A reduce-scatter reduces each part onto its owner, and an all-gather
 * copies it from its owner to all. With a single part they are reduce and broadcast. */
extern const struct generator direct_reduce_scatter, direct_all_gather;       /* any number of parts */
extern const struct generator ring_reduce_scatter, ring_all_gather;           /* a part each */
extern const struct generator radix_reduce_scatter, radix_all_gather;         /* a part each */
extern const struct generator circulant_reduce_scatter, circulant_all_gather; /* a part each */
extern const struct generator bruck_all_gather;                               /* a part each */
extern const struct generator chain_reduce, chain_broadcast;                  /* one part */
extern const struct generator knomial_reduce, knomial_broadcast;              /* one part */
extern const struct generator direct_all_reduce, exchange_all_reduce;
extern const struct generator direct_gather, direct_scatter, knomial_gather, knomial_scatter;
extern const struct generator pairwise_all_to_all, bruck_all_to_all;

/* A member's number brought into the scope, from at most one lap outside it. */
static inline int around(const struct scope *scope, int member)
{
    return member < 0 ? member + scope->size : member >= scope->size ? member - scope->size : member;
}

/* The rounds in which a member meets size - 1 others. */
static inline int windows(int size)
{
    return MAX(1, (size - 1 + FANOUT - 1) / FANOUT);
}

/* Parts from `first` onwards, going round after the last. */
struct span parts(const struct scope *scope, enum buffer buffer, int first, int count);
/* An inbox slot for those parts. */
struct span inbox(const struct scope *scope, int slot, int first, int count);

void send_to(struct round *round, const struct scope *scope, int member, struct span span);
void recv_from(struct round *round, const struct scope *scope, int member, struct span span);
/* A copy within one buffer is left out. */
void copy_span(struct round *round, struct span from, struct span to);
void copy_part(struct round *round, const struct scope *scope, enum buffer from, enum buffer to, int part);
/* out = own, then the inbox's first slot. */
void reduce_pair(struct round *round, struct span own, struct span out, bool completes);

/* For radices that multiply to the scope's size: the rounds of all phases, and the members that meet in one of them. */
int phased_rounds(const struct radices *radices);
/* Finds the phase of round *k, and makes *k count from that phase's first round. */
int phase_of_round(const struct radices *radices, bool last_first, int *k);
struct scope phase_members(const struct scope *scope, int phase);
