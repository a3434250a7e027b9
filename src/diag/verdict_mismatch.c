/* Finds the first calls on which two ranks differ. */
#include "diag/verdict.h"
#include "diag/wording.h"
#include <inttypes.h>

struct rank_call {
    int rank;
    const struct recorder_entry *call;
};

/* A snapshot's side of a call that `caller` made. */
static const struct recorder_entry *find_call(const struct snapshot *snapshot, int caller,
                                              const struct recorder_entry *call)
{
    const struct recorder_entry *entry;
    for (uint32_t i = 0; (entry = snapshot_call(snapshot, i)); i++) {
        bool opposite = entry->kind != call->kind && entry->peer == caller && entry->is_part == call->is_part;
        bool same_series =
            kind_is_transfer(entry->kind) ? kind_is_transfer(call->kind) && opposite : !kind_is_transfer(call->kind);
        if (same_series && entry->sequence == call->sequence)
            return entry;
    }
    return NULL;
}

static size_t entry_bytes(const struct recorder_entry *entry)
{
    return entry->count * element_bytes(entry->type);
}

static bool calls_agree(const struct recorder_entry *a, const struct recorder_entry *b)
{
    return a->kind == b->kind && a->peer == b->peer && entry_bytes(a) == entry_bytes(b) &&
           (!kind_reduces(a->kind) || (a->type == b->type && a->op == b->op));
}

static int compare_rank_calls(const void *left, const void *right)
{
    const struct rank_call *a = left, *b = right;
    return compare_integers((int64_t)a->call->sequence, (int64_t)b->call->sequence) ?: a->rank - b->rank;
}

/* Signatures differ from the first difference on, so the earliest pair that differs is the cause. */
static bool find_differing_collectives(const struct survey *survey, struct rank_call pair[2])
{
    size_t most = 2, count = 0;
    for (int rank = 0; rank < survey->team->nranks; rank++)
        most += survey->of[rank] ? RECORDER_MILESTONES + survey->of[rank]->nentries : 0;
    struct rank_call *all = malloc(most * sizeof *all);
    if (!all)
        return false;
    const struct recorder_entry *call;
    for (int rank = 0; rank < survey->team->nranks; rank++)
        for (uint32_t i = 0; (call = snapshot_call(survey->of[rank], i)); i++)
            if (call->sequence && !kind_is_transfer(call->kind))
                all[count++] = (struct rank_call){rank, call};
    if (survey->seen) {
        all[count++] = (struct rank_call){survey->team->rank, &survey->seen->own};
        all[count++] = (struct rank_call){survey->seen->peer, &survey->seen->other};
    }
    qsort(all, count, sizeof *all, compare_rank_calls);

    bool found = false;
    for (size_t i = 0; i < count && !found; i++) {
        pair[0] = all[i];
        if (i == 0 || pair[1].call->sequence != all[i].call->sequence)
            pair[1] = all[i];
        found = pair[0].call->signature != pair[1].call->signature;
    }
    free(all);
    return found;
}

static void say_rank_call(char text[ERROR_TEXT_BYTES], const struct survey *survey, struct rank_call made)
{
    say_rank(text, survey->team, made.rank);
    say_arguments(text, made.call);
    if (kind_is_transfer(made.call->kind)) {
        say(text, " (%zu bytes)", entry_bytes(made.call));
        return;
    }
    int alike = 0;
    for (int rank = 0; rank < survey->team->nranks; rank++) {
        const struct recorder_entry *call = find_call(survey->of[rank], made.rank, made.call);
        alike += rank != made.rank && call && call->signature == made.call->signature;
    }
    if (alike > 0)
        say(text, " (like %d other%s)", alike, alike > 1 ? "s" : "");
}

static bool find_differing_transfers(const struct survey *survey, struct rank_call pair[2])
{
    int rank = survey->team->rank;
    const struct snapshot *own = survey->of[rank];
    for (const struct recorder_entry *call = own->entries; call < own->entries + own->nentries; call++) {
        if (!kind_is_transfer(call->kind))
            continue;
        bool sending = call->kind == CALL_SEND;
        const struct recorder_entry *other = find_call(survey->of[call->peer], rank, call);
        if (other && other->signature != call->signature) {
            pair[!sending] = (struct rank_call){rank, call};
            pair[sending] = (struct rank_call){call->peer, other};
            return true;
        }
    }
    return false;
}

bool verdict_mismatch(const struct survey *survey, char text[ERROR_TEXT_BYTES])
{
    struct rank_call pair[2];
    if (!find_differing_collectives(survey, pair) && !find_differing_transfers(survey, pair))
        return false;
    bool transfer = kind_is_transfer(pair[0].call->kind);
    text[0] = 0;
    say(text, "ranks disagree on %s %" PRIu64 " of ",
        entry_is_message(pair[0].call)            ? "transfer"
        : calls_agree(pair[0].call, pair[1].call) ? "some operation before"
                                                  : "operation",
        pair[0].call->sequence);
    say_communicator(text, survey->team);
    say_rank_call(text, survey, pair[0]);
    say_rank_call(text, survey, pair[1]);
    say(text, transfer ? "\n  A receive must be as large as its send, and no larger."
                       : "\n  Every rank must make the same collective calls in the same order.");
    return true;
}
