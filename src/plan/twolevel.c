/* Two-level plans, for any placement of ranks on hosts. A host first reduce-scatters its data onto one rank of each
 * rail, the rails run an ordinary algorithm between hosts side by side, and each host then all-gathers the result. So a
 * datum crosses the network as if there were one rank a host, and a host's sum is rounded once. */
#include "plan/plan.h"

/* Part p is what rail p carries. */
static void add_host_stage(struct plan *plan, const struct stage *rail, const struct generator *generator,
                           enum buffer input, enum buffer output)
{
    plan_add_stage(plan, (struct stage){.generator = generator,
                                        .rooted = kind_has_root(plan->kind),
                                        .scope = {.level = LEVEL_HOST,
                                                  .size = plan->layout->host_size[plan->layout->largest],
                                                  .input = input,
                                                  .output = output,
                                                  .nparts = plan->nrails,
                                                  .part_chunks = rail->rail_chunks,
                                                  .edges = rail->scope.edges}});
}

static void add_group_stage(struct plan *plan, const struct generator *generator, enum buffer input)
{
    const struct layout *layout = plan->layout;
    int size = (int)divide_up(layout->host_size[layout->largest], layout->nrails);
    plan_add_stage(plan,
                   (struct stage){generator, {size, .input = input, .output = BUFFER_OUTPUT, .level = LEVEL_GROUP}});
}

/* Where each rank has a chunk, a group's chunks travel together, as one part of its rail. */
static bool is_grouped(const struct plan *plan, const struct stage *rail)
{
    return plan->nrails * rail->rail_chunks < plan->nchunks;
}

struct stage plan_add_before_rails(struct plan *plan, bool part_each)
{
    const struct layout *layout = plan->layout;
    struct stage rail = {.scope = {.level = LEVEL_RAIL, .size = layout->nhosts, .output = BUFFER_OUTPUT},
                         .rail_chunks = part_each ? layout->nhosts : 1};
    plan->nrails = part_each ? layout->nrails : 1;
    plan->nchunks = plan->nrails * rail.rail_chunks;
    if (!kind_is_sliced(plan->kind)) {
        plan->nchunks = layout->nranks;
        plan->order = layout->order;
        rail.scope.edges = layout->group_start;
    }

    if (kind_reduces(plan->kind)) {
        rail.scope.input = plan->kind == CALL_ALL_REDUCE ? BUFFER_OUTPUT : BUFFER_WORK;
        rail.scope.output = is_grouped(plan, &rail) ? BUFFER_WORK : BUFFER_OUTPUT;
        add_host_stage(plan, &rail, &direct_reduce_scatter, BUFFER_INPUT, rail.scope.input);
    } else if (is_grouped(plan, &rail)) {
        rail.scope.input = BUFFER_OUTPUT;
        add_group_stage(plan, &direct_gather, BUFFER_INPUT);
    }
    return rail;
}

void plan_add_after_rails(struct plan *plan, const struct stage *rail)
{
    if (plan->kind == CALL_REDUCE_SCATTER && is_grouped(plan, rail))
        add_group_stage(plan, &direct_scatter, BUFFER_WORK);
    else if (plan->kind != CALL_REDUCE_SCATTER && plan->kind != CALL_REDUCE)
        add_host_stage(plan, rail, &direct_all_gather, BUFFER_OUTPUT, BUFFER_OUTPUT);
}
