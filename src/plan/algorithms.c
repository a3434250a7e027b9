#include "plan/algorithms.h"

#define KIND(name) (1U << CALL_##name)
#define PART_EACH (KIND(ALL_REDUCE) | KIND(ALL_GATHER) | KIND(REDUCE_SCATTER) | KIND(BARRIER))
#define ROOTED (KIND(BROADCAST) | KIND(REDUCE))

/* A barrier is an all-gather of empty chunks. */
static const struct {
    const char *name;
    unsigned kinds;
    const struct generator *reduce_scatter, *all_gather; /* with a part for each member */
    const struct generator *reduce, *broadcast;          /* with one part */
    const struct generator *all_reduce, *gather, *scatter, *all_to_all;
} algorithms[ALGORITHMS] = {
    [ALGORITHM_DIRECT] = {"direct", PART_EACH | ROOTED | KIND(GATHER) | KIND(SCATTER), &direct_reduce_scatter,
                          &direct_all_gather, &direct_reduce_scatter, &direct_all_gather, &direct_all_reduce,
                          &direct_gather, &direct_scatter},
    [ALGORITHM_RING] = {"ring", PART_EACH | ROOTED, &ring_reduce_scatter, &ring_all_gather, &chain_reduce,
                        &chain_broadcast},
    [ALGORITHM_KNOMIAL] = {"knomial", KIND(ALL_REDUCE) | ROOTED | KIND(GATHER) | KIND(SCATTER),
                           .reduce = &knomial_reduce, .broadcast = &knomial_broadcast, .gather = &knomial_gather,
                           .scatter = &knomial_scatter},
    [ALGORITHM_RADIX] = {"radix", PART_EACH, &radix_reduce_scatter, &radix_all_gather},
    [ALGORITHM_CIRCULANT] = {"circulant", PART_EACH, &circulant_reduce_scatter, &circulant_all_gather},
    [ALGORITHM_EXCHANGE] = {"exchange", KIND(ALL_REDUCE), .all_reduce = &exchange_all_reduce},
    [ALGORITHM_BRUCK] = {"bruck", KIND(ALL_GATHER) | KIND(BARRIER) | KIND(ALL_TO_ALL), .all_gather = &bruck_all_gather,
                         .all_to_all = &bruck_all_to_all},
    [ALGORITHM_PAIRWISE] = {"pairwise", KIND(ALL_TO_ALL), .all_to_all = &pairwise_all_to_all},
    [ALGORITHM_TWO_LEVEL] = {"twolevel", PART_EACH | ROOTED},
};

const char *algorithm_name(int algorithm)
{
    return algorithm >= 0 && algorithm < ALGORITHMS ? algorithms[algorithm].name : NULL;
}

bool algorithm_covers(enum algorithm algorithm, enum call_kind kind)
{
    return algorithms[algorithm].kinds >> kind & 1;
}

const char *plan_describe(const struct plan *plan, char text[PLAN_TEXT_BYTES])
{
    char radices[RADICES_TEXT_BYTES], rails[24] = "";
    bool two_levels = plan->algorithm == ALGORITHM_TWO_LEVEL;
    if (plan->nrails > 1)
        snprintf(rails, sizeof rails, " on %d rails", plan->nrails);
    else if (plan->algorithm == ALGORITHM_DIRECT && kind_is_sliced(plan->kind) && plan->nchunks > 1)
        snprintf(rails, sizeof rails, " in slices");
    snprintf(text, PLAN_TEXT_BYTES, "%s%s%s%s%s", two_levels ? "twolevel " : "", algorithm_name(plan->between_hosts),
             plan->radices.count ? " " : "", radices_text(&plan->radices, radices), rails);
    return text;
}

static void add_stage(struct plan *plan, struct stage stage, const struct generator *generator, enum buffer input,
                      enum buffer output)
{
    stage.generator = generator;
    stage.scope.input = input;
    stage.scope.output = output;
    plan_add_stage(plan, stage);
}

/* Appends the stages of plan->between_hosts, for the whole job or for rails. `stage` gives what they have in common:
 * the level, the size, the chunks, and where the data comes from and goes. */
static void add_algorithm(struct plan *plan, struct stage stage, bool part_each)
{
    typeof(&algorithms[0]) algorithm = &algorithms[plan->between_hosts];
    const struct generator *reduce_scatter = part_each ? algorithm->reduce_scatter : algorithm->reduce;
    const struct generator *all_gather = part_each ? algorithm->all_gather : algorithm->broadcast;
    enum buffer input = stage.scope.input, output = stage.scope.output;
    stage.scope.nparts = part_each ? stage.scope.size : 1;
    stage.scope.partial = plan->kind == CALL_ALL_REDUCE ? BUFFER_OUTPUT : BUFFER_WORK;
    stage.scope.completes = true;
    stage.rooted = kind_has_root(plan->kind);

    if (plan->kind == CALL_ALL_REDUCE && !part_each && algorithm->all_reduce) {
        add_stage(plan, stage, algorithm->all_reduce, input, output);
    } else if (plan->kind == CALL_ALL_REDUCE) {
        add_stage(plan, stage, reduce_scatter, input, output);
        add_stage(plan, stage, all_gather, output, output);
    } else if (plan->kind == CALL_REDUCE && part_each) {
        struct stage unrooted = stage;
        unrooted.rooted = false;
        add_stage(plan, unrooted, reduce_scatter, input, BUFFER_WORK);
        add_stage(plan, stage, algorithm->gather, BUFFER_WORK, output);
    } else {
        add_stage(plan, stage,
                  plan->kind == CALL_GATHER       ? algorithm->gather
                  : plan->kind == CALL_SCATTER    ? algorithm->scatter
                  : plan->kind == CALL_ALL_TO_ALL ? algorithm->all_to_all
                  : kind_reduces(plan->kind)      ? reduce_scatter
                                                  : all_gather,
                  input, output);
    }
}

/* What tells the plans of one kind apart. */
struct recipe {
    enum algorithm algorithm;
    bool part_each;
    struct radices radices;
    bool on_request;
    size_t from, to;
};

static void make_plan(struct plan *plan, enum call_kind kind, const struct layout *layout, bool two_levels,
                      struct recipe recipe)
{
    *plan = (struct plan){.kind = kind,
                          .algorithm = two_levels ? ALGORITHM_TWO_LEVEL : recipe.algorithm,
                          .between_hosts = recipe.algorithm,
                          .radices = recipe.radices,
                          .layout = layout,
                          .on_request = recipe.on_request,
                          .from = recipe.from,
                          .to = recipe.to};
    if (two_levels) {
        struct stage rail = plan_add_before_rails(plan, recipe.part_each);
        add_algorithm(plan, rail, recipe.part_each);
        plan_add_after_rails(plan, &rail);
        return;
    }
    plan->nchunks = recipe.part_each ? layout->nranks : 1;
    plan->in_rank_order = recipe.algorithm == ALGORITHM_DIRECT ||
                          (recipe.algorithm != ALGORITHM_KNOMIAL && recipe.radices.at[0] == layout->nranks);
    struct stage stage = {.scope = {.size = layout->nranks, .input = BUFFER_INPUT, .output = BUFFER_OUTPUT}};
    add_algorithm(plan, stage, recipe.part_each);
}

struct filling {
    struct algorithm_table *table;
    enum call_kind kind;
    const struct layout *layout;
    bool two_levels;
};

static void add(const struct filling *filling, struct recipe recipe)
{
    if (!algorithm_covers(recipe.algorithm, filling->kind))
        return;
    struct plan *plan = &filling->table->plans[filling->table->count];
    make_plan(plan, filling->kind, filling->layout, filling->two_levels, recipe);
    /* Only a two-level plan on very uneven hosts can need more. */
    if ((size_t)(plan->work_chunks + plan->inbox_chunks + plan->nchunks) * WIDEST_ELEMENT <= SEGMENT_SCRATCH)
        filling->table->count++;
}

static void add_one_part_plans(const struct filling *filling, int size)
{
    int core = size;
    struct radices fewest, prime;
    while (!radices_prime(core, &prime))
        core--;
    radices_fewest(core, &fewest);
    add(filling, (struct recipe){ALGORITHM_EXCHANGE, .radices = fewest});
    if (prime.count > fewest.count)
        add(filling, (struct recipe){ALGORITHM_EXCHANGE, .radices = prime});
    if (filling->kind != CALL_ALL_REDUCE)
        add(filling, (struct recipe){ALGORITHM_RING});
}

static void add_part_each_plans(const struct filling *filling, int size)
{
    struct radices fewest, prime;
    bool exact = radices_prime(size, &prime) && radices_fewest(size, &fewest);
    if (exact) {
        add(filling, (struct recipe){ALGORITHM_RADIX, true, fewest, .to = PRIME_RADICES_FROM});
        add(filling, (struct recipe){ALGORITHM_RADIX, true, prime, .from = PRIME_RADICES_FROM, .to = SIZE_MAX});
    }
    add(filling, (struct recipe){ALGORITHM_CIRCULANT, true});
    /* The ring needs even parts, which rails have only when they slice one buffer. */
    if (!filling->two_levels || filling->kind == CALL_ALL_REDUCE)
        add(filling, (struct recipe){ALGORITHM_RING, true});
}

static void add_plans(const struct filling *filling, int size)
{
    enum call_kind kind = filling->kind;
    bool sliced = kind_is_sliced(kind);
    if (sliced)
        add_one_part_plans(filling, size);
    if (PART_EACH >> kind & 1)
        add_part_each_plans(filling, size);
    for (int radix = 2; radix <= 8 && radix < 2 * size; radix *= 2)
        if (!filling->two_levels || kind != CALL_ALL_REDUCE)
            add(filling, (struct recipe){ALGORITHM_KNOMIAL, !sliced, radices_one(radix)});
}

void algorithm_table_fill(struct algorithm_table *table, enum call_kind kind, const struct layout *layout)
{
    struct filling filling = {table, kind, layout};
    bool sliced = kind_is_sliced(kind);
    /* The root of a gather or scatter has data for every rank anyway. */
    bool many_peers = layout->nranks > FANOUT + 1 && kind != CALL_GATHER && kind != CALL_SCATTER;
    table->count = 0;
    add_plans(&filling, layout->nranks);
    add(&filling, (struct recipe){ALGORITHM_PAIRWISE, true});
    add(&filling, (struct recipe){ALGORITHM_BRUCK, true, radices_one(kind == CALL_ALL_TO_ALL ? 2 : 4),
                                  .on_request = kind == CALL_ALL_GATHER});
    add(&filling, (struct recipe){ALGORITHM_DIRECT, !sliced, .on_request = many_peers});
    if (sliced && kind_reduces(kind))
        add(&filling, (struct recipe){ALGORITHM_DIRECT, true, .on_request = many_peers});

    filling.two_levels = true;
    if (algorithm_covers(ALGORITHM_TWO_LEVEL, kind) && layout->nhosts > 1 && layout->nhosts < layout->nranks)
        add_plans(&filling, layout->nhosts);
}

bool plan_all_gather(struct plan *plan, const struct layout *layout, struct radices radices)
{
    struct recipe recipe = {ALGORITHM_RADIX, true, radices};
    if (radices.count == 1) {
        int radix = MIN(radices.at[0], layout->nranks);
        recipe.radices.count = phases_to_reach(layout->nranks, radix);
        for (int phase = 0; phase < recipe.radices.count; phase++)
            recipe.radices.at[phase] = radix;
        if (!radices_fit(&recipe.radices, layout->nranks))
            recipe = (struct recipe){ALGORITHM_BRUCK, true, radices};
    } else if (!radices_fit(&radices, layout->nranks)) {
        return false;
    }
    make_plan(plan, CALL_ALL_GATHER, layout, false, recipe);
    return true;
}
