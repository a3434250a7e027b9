/* What TUTTI_ALGO, NCCL_ALGO and TUTTI_ALLGATHER_RADIX ask for. */
#pragma once

#include "base/settings.h"
#include "plan/plan.h"

enum { MAX_RADIX_RULES = 16 };

struct overrides {
    struct choice {
        unsigned allowed; /* a bit for each algorithm */
        bool forced;      /* they were named, rather than left over */
    } choices[COLLECTIVE_KINDS];
    bool ignores_a_word; /* of NCCL_ALGO */

    /* The first rule whose range holds the gathered bytes applies. */
    int nrules;
    struct radix_rule {
        size_t from, to;        /* `to` is outside the range */
        struct radices radices; /* none for `auto` */
    } rules[MAX_RADIX_RULES];
};

/* Bad syntax is an error that quotes the value. In NCCL_ALGO it only gets a notice. */
ncclResult_t overrides_parse(const struct settings *settings, struct overrides *overrides);

/* Whether the settings name an algorithm, or spell out radices, for a collective. */
static inline bool overrides_force(const struct overrides *overrides, enum call_kind kind)
{
    for (int i = 0; i < overrides->nrules && kind == CALL_ALL_GATHER; i++)
        if (overrides->rules[i].radices.count)
            return true;
    return overrides->choices[kind].forced;
}

/* Takes "allreduce", "all_reduce" and "AllReduce" alike. */
bool kind_from_name(const char *name, enum call_kind *kind);
