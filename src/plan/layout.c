#include "plan/layout.h"
#include "base/util.h"

static void count_crossings(struct layout *layout)
{
    int *exits = layout->order; /* not yet in use */
    layout->crossings = 1;
    for (int rank = 0; rank < layout->nranks; rank++) {
        int host = layout->host[rank];
        exits[host] += host != layout->host[(rank + 1) % layout->nranks];
        layout->crossings = MAX(layout->crossings, exits[host]);
    }
}

ncclResult_t layout_create(struct layout *layout, int nranks, const int *hosts)
{
    size_t n = nranks;
    int *arrays = TRY_ALLOC(calloc(5 * n + 1, sizeof(int)), "the layout of %d ranks", nranks);
    *layout = (struct layout){.nranks = nranks,
                              .nrails = nranks,
                              .host = arrays,
                              .local = arrays + n,
                              .host_size = arrays + 2 * n,
                              .order = arrays + 3 * n,
                              .group_start = arrays + 4 * n};
    for (int rank = 0; rank < nranks; rank++) {
        layout->host[rank] = hosts[rank];
        layout->local[rank] = layout->host_size[hosts[rank]]++;
        layout->nhosts = MAX(layout->nhosts, hosts[rank] + 1);
    }
    for (int host = 0; host < layout->nhosts; host++) {
        layout->nrails = MIN(layout->nrails, layout->host_size[host]);
        if (layout->host_size[host] > layout->host_size[layout->largest])
            layout->largest = host;
    }
    count_crossings(layout);

    for (int rank = 0; rank < nranks; rank++)
        layout->group_start[layout_group(layout, hosts[rank], layout->local[rank]) + 1]++;
    for (int group = 0; group < layout->nrails * layout->nhosts; group++)
        layout->group_start[group + 1] += layout->group_start[group];
    for (int rank = 0; rank < nranks; rank++)
        layout->order[layout_position(layout, hosts[rank], layout->local[rank])] = rank;
    return ncclSuccess;
}

void layout_destroy(struct layout *layout)
{
    free(layout->host);
}
