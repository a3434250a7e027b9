/* How ranks are placed on hosts.
 *
 * There are as many rails as the smallest host has ranks. Local rank l is on rail l % nrails, and the ranks of one host
 * on one rail are a group, whose first rank speaks for it on the network. */
#pragma once

#include "base/error.h"

struct layout {
    int nranks, nhosts, nrails;
    int largest;       /* the host with the most ranks */
    int crossings;     /* the most times that a ring in rank order leaves one host */
    int *host, *local; /* by rank */
    int *host_size;
    int *order;       /* all ranks, group by group */
    int *group_start; /* group rail * nhosts + host begins here in `order`; one more entry ends the last */
};

/* hosts[rank] counts from 0, and leaves no number out. */
ncclResult_t layout_create(struct layout *layout, int nranks, const int *hosts);
void layout_destroy(struct layout *layout);

static inline int layout_group(const struct layout *layout, int host, int local)
{
    return local % layout->nrails * layout->nhosts + host;
}

static inline int layout_position(const struct layout *layout, int host, int local)
{
    return layout->group_start[layout_group(layout, host, local)] + local / layout->nrails;
}

static inline int layout_rank(const struct layout *layout, int host, int local)
{
    return layout->order[layout_position(layout, host, local)];
}
