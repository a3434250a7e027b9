/* Finds the first calls on which two ranks differ. */
#include "comm/verdict.h"
#include "comm/wording.h"
#include <inttypes.h>
#include <stdlib.h>

struct witness {
    int rank;
    const struct journal_entry *call;
};

/* A snapshot's side of a call that `caller` made. */
static const struct journal_entry *find_call(const struct snapshot *snapshot, int caller,
                                             const struct journal_entry *call)
{
    for (uint32_t i = 0; snapshot && i < snapshot->nentries; i++) {
        const struct journal_entry *entry = &snapshot->entries[i];
        bool opposite = entry->kind != call->kind && entry->peer == caller && entry->is_part == call->is_part;
        bool same_series =
            kind_is_transfer(entry->kind) ? kind_is_transfer(call->kind) && opposite : !kind_is_transfer(call->kind);
        if (same_series && entry->sequence == call->sequence)
            return entry;
    }
    return NULL;
}

static size_t entry_bytes(const struct journal_entry *entry)
{
    return entry->count * element_bytes(entry->type);
}

static bool calls_agree(const struct journal_entry *a, const struct journal_entry *b)
{
    return a->kind == b->kind && a->peer == b->peer && entry_bytes(a) == entry_bytes(b) &&
           (!kind_reduces(a->kind) || (a->type == b->type && a->op == b->op));
}

/* Stamps differ from the first difference on, so the earliest pair that differs is the cause. */
static bool find_differing_collectives(const struct survey *survey, struct witness pair[2])
{
    enum { SLOTS = 4 * JOURNAL_ENTRIES };
    struct witness *seen = calloc(SLOTS, sizeof *seen);
    pair[0].call = NULL;
    for (int rank = 0; seen && rank < survey->team->nranks; rank++) {
        for (uint32_t i = 0; survey->of[rank] && i < survey->of[rank]->nentries; i++) {
            struct witness this = {rank, &survey->of[rank]->entries[i]};
            struct witness *first = &seen[this.call->sequence % SLOTS];
            if (kind_is_transfer(this.call->kind))
                continue;
            if (!first->call || first->call->sequence != this.call->sequence) {
                *first = this;
            } else if (first->call->stamp != this.call->stamp &&
                       (!pair[0].call || this.call->sequence < pair[0].call->sequence)) {
                pair[0] = this;
                pair[1] = *first;
            }
        }
    }
    free(seen);
    return pair[0].call != NULL;
}

static void say_witness(char text[ERROR_TEXT_BYTES], const struct survey *survey, struct witness witness)
{
    say_rank(text, survey->team, witness.rank);
    say(text, "%s", entry_describe(witness.call, (char[ENTRY_TEXT_BYTES]){0}));
    if (kind_is_transfer(witness.call->kind)) {
        say(text, " (%zu bytes)", entry_bytes(witness.call));
        return;
    }
    int alike = 0;
    for (int rank = 0; rank < survey->team->nranks; rank++) {
        const struct journal_entry *call = find_call(survey->of[rank], witness.rank, witness.call);
        alike += rank != witness.rank && call && call->stamp == witness.call->stamp;
    }
    if (alike > 0)
        say(text, " (like %d other%s)", alike, alike > 1 ? "s" : "");
}

static bool find_differing_transfers(const struct survey *survey, struct witness pair[2])
{
    int rank = survey->team->rank;
    const struct snapshot *own = survey->of[rank];
    for (const struct journal_entry *call = own->entries; call < own->entries + own->nentries; call++) {
        if (!kind_is_transfer(call->kind))
            continue;
        bool sending = call->kind == CALL_SEND;
        const struct journal_entry *other = find_call(survey->of[call->peer], rank, call);
        if (other && other->stamp != call->stamp) {
            pair[!sending] = (struct witness){rank, call};
            pair[sending] = (struct witness){call->peer, other};
            return true;
        }
    }
    return false;
}

bool verdict_mismatch(const struct survey *survey, char text[ERROR_TEXT_BYTES])
{
    struct witness pair[2];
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
    say_witness(text, survey, pair[0]);
    say_witness(text, survey, pair[1]);
    say(text, transfer ? "\n  A receive must be as large as its send, and no larger."
                       : "\n  Every rank must make the same collective calls in the same order.");
    return true;
}
