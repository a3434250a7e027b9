/* Ranks that make the same calls take equally long over a step. So one that waits less than the others is the one that
 * they wait for, and by the difference. A slow link makes all of them wait alike, and shows in its own starved time.
 * A finding must hold in both periods, so that one hiccup names nobody. */
#include "stragglers.h"
#include "common/tool.h"

/* A straggler costs the others LEAST_SHARE of their time. Unless that is half of all their waiting, it must be
 * CLEAR_SHARE. Either way it is SPREADS times the spread among the ranks that wait most. */
#define LEAST_SHARE 0.015
#define CLEAR_SHARE 0.12
#define SPREADS 4
/* A slow link is starved for STARVED_SHARE of the time, and is SLOWER times slower than the best quarter of the links
 * that carry at least 1/COMPARABLE as much. */
#define STARVED_SHARE 0.1
#define SLOWER 4
#define COMPARABLE 8

static double ratio(uint64_t part, uint64_t whole)
{
    return whole ? (double)part / (double)whole : 0;
}

double waited_share(const struct summary *summary, int length)
{
    const struct period *recent = summary->recent[length];
    return ratio(recent[0].waited_ns + recent[1].waited_ns, recent[0].ns + recent[1].ns);
}

static int compare_doubles(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

/* A rank with no part in the calls waits for nobody, but is not late. */
static bool takes_part(const struct summary *summary, int length, bool needs_calls)
{
    if (!summary)
        return false;
    const struct period *recent = summary->recent[length];
    return recent[0].ns && recent[1].ns && (!needs_calls || (recent[0].calls && recent[1].calls));
}

/* The shortest periods in which two ranks issued calls, or PERIOD_LENGTHS if there are none. */
static int length_with_calls(const struct summary *const *summaries, int nranks)
{
    int length = 0;
    for (; length < PERIOD_LENGTHS; length++)
        for (int rank = 0, count = 0; rank < nranks; rank++)
            if (takes_part(summaries[rank], length, true) && ++count == 2)
                return length;
    return length;
}

static void find_stragglers(const struct summary *const *summaries, int nranks, struct findings *findings)
{
    int length = length_with_calls(summaries, nranks);
    bool needs_calls = length < PERIOD_LENGTHS;
    findings->length = length = needs_calls ? length : PERIOD_SHORT;
    double *shares = allocate(nranks, sizeof *shares), typical[PERIODS_KEPT], least[PERIODS_KEPT];
    for (int i = 0; i < PERIODS_KEPT; i++) {
        size_t count = 0;
        for (int rank = 0; rank < nranks; rank++)
            if (takes_part(summaries[rank], length, needs_calls))
                shares[count++] =
                    ratio(summaries[rank]->recent[length][i].waited_ns, summaries[rank]->recent[length][i].ns);
        qsort(shares, count, sizeof *shares, compare_doubles);
        typical[i] = shares[count / 2];
        double spread = shares[(count / 2 + MAX(count, 1) - 1) / 2] - typical[i];
        least[i] = MAX(MAX(LEAST_SHARE, SPREADS * spread), MIN(typical[i] / 2, CLEAR_SHARE));
    }
    free(shares);

    for (int rank = 0; rank < nranks; rank++) {
        if (!takes_part(summaries[rank], length, needs_calls))
            continue;
        const struct period *recent = summaries[rank]->recent[length];
        double gaps[PERIODS_KEPT];
        for (int i = 0; i < PERIODS_KEPT; i++)
            gaps[i] = typical[i] - ratio(recent[i].waited_ns, recent[i].ns);
        if (gaps[0] < least[0] || gaps[1] < least[1])
            continue;
        double share = (gaps[0] + gaps[1]) / 2;
        double per_call = share * ratio(recent[0].ns + recent[1].ns, recent[0].calls + recent[1].calls) / SECOND;
        findings->stragglers[findings->nstragglers++] = (struct straggler){rank, share, per_call};
    }
}

static uint64_t recent_bytes(const struct link_summary *link)
{
    return link->recent[0].received_bytes + link->recent[1].received_bytes;
}

static double starved_per_byte(const struct link_summary *link)
{
    return ratio(link->recent[0].starved_ns + link->recent[1].starved_ns, recent_bytes(link));
}

/* If all links are alike, the job is bound by its network, and none is at fault. */
static bool is_slower_than_others(const struct summary *const *summaries, int nranks, const struct link_summary *link)
{
    size_t others = 0, faster = 0;
    for (int rank = 0; rank < nranks; rank++) {
        for (size_t i = 0; summaries[rank] && i < summaries[rank]->nlinks; i++) {
            const struct link_summary *other = &summaries[rank]->links[i];
            if (other == link || recent_bytes(other) * COMPARABLE < recent_bytes(link))
                continue;
            others++;
            faster += starved_per_byte(other) * SLOWER < starved_per_byte(link);
        }
    }
    return faster > 0 && faster * 4 >= others;
}

static int compare_links(const void *a, const void *b)
{
    return compare_doubles(&((const struct slow_link *)b)->share, &((const struct slow_link *)a)->share);
}

static void find_slow_links(const struct summary *const *summaries, int nranks, struct findings *findings)
{
    for (int rank = 0; rank < nranks; rank++) {
        for (size_t i = 0; summaries[rank] && i < summaries[rank]->nlinks; i++) {
            const struct link_summary *link = &summaries[rank]->links[i];
            const struct period *recent = summaries[rank]->recent[PERIOD_SHORT];
            double older = ratio(link->recent[0].starved_ns, recent[0].ns);
            double newer = ratio(link->recent[1].starved_ns, recent[1].ns);
            if (MIN(older, newer) >= STARVED_SHARE && is_slower_than_others(summaries, nranks, link))
                findings->slow_links[findings->nslow_links++] =
                    (struct slow_link){(int)link->peer, rank, (older + newer) / 2, SECOND / starved_per_byte(link)};
        }
    }
    qsort(findings->slow_links, findings->nslow_links, sizeof *findings->slow_links, compare_links);
}

struct findings findings_make(const struct summary *const *summaries, int nranks)
{
    struct findings findings = {allocate(nranks, sizeof *findings.stragglers),
                                allocate((size_t)nranks * SUMMARY_LINKS, sizeof *findings.slow_links)};
    find_stragglers(summaries, nranks, &findings);
    find_slow_links(summaries, nranks, &findings);
    return findings;
}

void findings_free(struct findings *findings)
{
    free(findings->stragglers);
    free(findings->slow_links);
}
