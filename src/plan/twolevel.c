/* Two-level plans, for any spread of ranks over hosts. A host first combines its data onto one rank of each rail, the
 * rails run an ordinary algorithm between hosts side by side, and each host then spreads the result. So a datum crosses
 * the network as if there were one rank a host, and a host's sum is rounded once. */
#include "plan/algorithms.h"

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

void plan_add_two_levels(struct plan *plan, bool part_each)
{
    const struct layout *layout = plan->layout;
    struct stage rail = {.scope = {.level = LEVEL_RAIL, .size = layout->nhosts, .output = BUFFER_OUTPUT},
                         .rail_chunks = part_each ? layout->nhosts : 1};
    plan->nrails = part_each ? layout->nrails : 1;
    plan->nchunks = plan->nrails * rail.rail_chunks;

    /* Where each rank has a chunk, a group's chunks travel together, as one part of its rail. */
    bool grouped = !kind_is_sliced(plan->kind) && plan->nchunks < layout->nranks;
    if (!kind_is_sliced(plan->kind)) {
        plan->nchunks = layout->nranks;
        plan->order = layout->order;
        rail.scope.edges = layout->group_start;
    }

    if (kind_reduces(plan->kind)) {
        rail.scope.input = plan->kind == CALL_ALL_REDUCE ? BUFFER_OUTPUT : BUFFER_WORK;
        rail.scope.output = grouped ? BUFFER_WORK : BUFFER_OUTPUT;
        add_host_stage(plan, &rail, &direct_reduce_scatter, BUFFER_INPUT, rail.scope.input);
    } else if (grouped) {
        rail.scope.input = BUFFER_OUTPUT;
        add_group_stage(plan, &direct_gather, BUFFER_INPUT);
    }

    plan_add_algorithm(plan, rail, part_each);

    if (plan->kind == CALL_REDUCE_SCATTER && grouped)
        add_group_stage(plan, &direct_scatter, BUFFER_WORK);
    else if (plan->kind != CALL_REDUCE_SCATTER && plan->kind != CALL_REDUCE)
        add_host_stage(plan, &rail, &direct_all_gather, BUFFER_OUTPUT, BUFFER_OUTPUT);
}
