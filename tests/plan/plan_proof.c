/* plan_proof [programs] SIZE|FIRST-LAST...: checks every plan of the algorithm table for those numbers of ranks, or the
 * programs that GPUs run for it. */
#include "checker.h"
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Beyond this, only plans with one chunk and few rounds fit in the checker's memory and time. */
enum { MOST_RANKS_IN_FULL = 1024, EVERY_ROOT_UP_TO = 12 };

static long nchecked, nfailed;
static bool of_programs;

/* What the algorithms' descriptions promise about traffic. */
static bool traffic_is_least(const struct check *check)
{
    const struct plan *plan = check->plan;
    long nranks = plan->layout->nranks, nhosts = plan->layout->nhosts;
    long passes = plan->kind == CALL_ALL_REDUCE ? 2 : 1;
    if (plan->algorithm == ALGORITHM_TWO_LEVEL)
        return plan->between_hosts == ALGORITHM_EXCHANGE ||
               check->between_hosts == passes * plan->nchunks * (nhosts - 1);
    bool each_sends_all_but_one = plan->nchunks > 1 && !kind_has_root(plan->kind) &&
                                  (plan->kind != CALL_ALL_TO_ALL || plan->algorithm == ALGORITHM_PAIRWISE);
    return !each_sends_all_but_one || check->most_sent == passes * (nranks - 1);
}

static void run_check(struct check check, enum distribution distribution)
{
    char text[PLAN_TEXT_BYTES];
    enum verdict verdict = of_programs ? check_program(&check) : check_plan(&check);
    nchecked++;
    if ((verdict == PLAN_IS_SOUND && (of_programs || traffic_is_least(&check))) || nfailed++ >= 20)
        return;
    if (of_programs)
        printf("The program of %d segments, packed %d, scaled %d, biased %d, for ", check.nsegments, check.packed,
               check.scaled, check.biased);
    printf("%s by %s, %d ranks in host layout %d, root %d, placing %d: verdict %d at rank %d, round %d; %ld chunks "
           "sent, "
           "%ld between hosts\n",
           kind_name(check.plan->kind), plan_describe(check.plan, text), check.plan->layout->nranks, distribution,
           check.root, check.placing, verdict, check.rank, check.k, check.most_sent, check.between_hosts);
}

/* One segment, one for each track, and enough for tracks to start again and end unevenly. Scaling and the bias only add
 * steps at the ends, so their four cases take turns. */
static void prove_once(struct check check, enum distribution distribution)
{
    static const int segments[] = {1, TRACKS, 2 * TRACKS + 2};
    static unsigned turn;
    enum call_kind kind = check.plan->kind;
    if (!of_programs)
        run_check(check, distribution);
    turn += kind_reduces(kind);
    for (unsigned i = 0; i < (kind == CALL_BARRIER ? 2 : 2 * COUNT_OF(segments)) && of_programs; i++) {
        check.fifo_slots = FIFO_SLOTS;
        check.nsegments = segments[i / 2];
        check.packed = i % 2;
        check.scaled = kind_reduces(kind) && (i / 2 + turn) % 2;
        check.biased = kind == CALL_ALL_REDUCE && (i / 2 + turn) % 4 >= 2;
        run_check(check, distribution);
    }
}

static void prove(const struct plan *plan, enum distribution distribution)
{
    int nranks = plan->layout->nranks, rooted = kind_has_root(plan->kind);
    if (nranks > MOST_RANKS_IN_FULL && (plan->nchunks > 1 || plan->nrounds > 64))
        return;
    if (nranks > EVERY_ROOT_UP_TO) {
        prove_once((struct check){plan, rooted * (nranks * 5 / 7), OUT_OF_PLACE}, distribution);
        prove_once((struct check){plan, rooted * (nranks % 2 ? nranks - 1 : 0), IN_PLACE}, distribution);
        return;
    }
    for (int root = 0; root < (rooted ? nranks : 1); root++)
        for (enum placing placing = OUT_OF_PLACE; placing <= ODD_RANKS_IN_PLACE; placing++)
            prove_once((struct check){plan, root, placing}, distribution);
}

static void prove_chosen_radices(const struct layout *layout)
{
    int nranks = layout->nranks, factor = 2;
    while (nranks % factor)
        factor++;
    const struct radices choices[] = {radices_one(2), radices_one(3), radices_one(11), {2, {nranks / factor, factor}}};
    for (size_t i = 0; i < COUNT_OF(choices) - (factor == nranks); i++) {
        struct plan plan;
        if (plan_all_gather(&plan, layout, choices[i]))
            prove(&plan, HOST_EACH);
        else
            nfailed++;
    }
}

static void prove_distribution(int nranks, enum distribution distribution)
{
    static struct algorithm_table table;
    static int hosts[1 << MAX_PHASES];
    struct layout layout;
    distribute_ranks(distribution, nranks, hosts);
    if (layout_create(&layout, nranks, hosts) != ncclSuccess)
        abort();
    for (enum call_kind kind = 0; kind <= CALL_BARRIER; kind++) {
        algorithm_table_fill(&table, kind, &layout);
        /* Only two-level plans depend on the distribution, and a barrier's plans are all-gather's. */
        for (const struct plan *plan = table.plans; plan < table.plans + table.count; plan++)
            if ((distribution == HOST_EACH || plan->algorithm == ALGORITHM_TWO_LEVEL) &&
                (kind != CALL_BARRIER || nranks <= EVERY_ROOT_UP_TO))
                prove(plan, distribution);
    }
    if (distribution == HOST_EACH)
        prove_chosen_radices(&layout);
    layout_destroy(&layout);
}

int main(int argc, char **argv)
{
    of_programs = argc > 1 && strcmp(argv[1], "programs") == 0;
    for (int i = 1 + of_programs; i < argc; i++) {
        char *end;
        int first = (int)strtol(argv[i], &end, 10), last = *end == '-' ? (int)strtol(end + 1, &end, 10) : first;
        if (*end || first < 2 || last > (of_programs ? MOST_PROGRAM_RANKS : 1 << MAX_PHASES)) {
            fprintf(stderr, "\"%s\" is not a number of ranks, or a range of them\n", argv[i]);
            return 2;
        }
        for (int nranks = first; nranks <= last; nranks++)
            for (enum distribution distribution = 0; distribution < ONE_HOST; distribution++)
                prove_distribution(nranks, distribution);
    }
    printf("%ld runs checked, %ld failed\n", nchecked, nfailed);
    return nfailed || !nchecked;
}
