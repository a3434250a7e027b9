#include "diag/recorder.h"
#include "bootstrap/team.h"
#include "diag/trace.h"
#include <string.h>
#include <unistd.h>

_Static_assert(sizeof((struct journal_label){0}).name == TEAM_NAME_BYTES, "a label holds a team's name");

void journal_open(struct team *team)
{
    struct journal *journal = team->journal;
    journal->label = (struct journal_label){.job = team->job,
                                            .rank = team->rank,
                                            .nranks = team->nranks,
                                            .nlocal = team->nlocal,
                                            .pid = getpid(),
                                            .device = team->device};
    memcpy(journal->label.name, team->name, TEAM_NAME_BYTES);
    journal->waiting_for = WAITING_FOR_NOBODY;
    journal->heartbeat = now_ns();
    journal->version = JOURNAL_VERSION;
}

/* The counter has one writer, so it needs no locked instruction. */
static uint64_t count_one(_Atomic uint64_t *counter)
{
    uint64_t value = atomic_load_explicit(counter, memory_order_relaxed) + 1;
    atomic_store_explicit(counter, value, memory_order_relaxed);
    return value;
}

static uint64_t entry_op(const struct call *call)
{
    return call->premultiplier.present ? JOURNAL_PREMULSUM : call->op;
}

/* Ranks may copy the same bytes as different types. */
static uint64_t collective_stamp(uint64_t previous, const struct call *call)
{
    uint64_t shape = (uint64_t)(uint32_t)call->peer << 32 | (call->kind + 1) << 16;
    if (kind_reduces(call->kind))
        shape |= call->type << 8 | entry_op(call);
    return hash_mix(hash_mix(previous, shape), call_bytes(call));
}

/* The last word of an entry, built in a register: a load from several narrow stores would stall. */
static uint64_t last_word(const struct call *call, bool starts_group)
{
    _Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "the fields are laid out from the low byte up");
    return (uint32_t)call->peer | (uint64_t)call->kind << 32 | (uint64_t)call->type << 40 | entry_op(call) << 48 |
           (uint64_t)starts_group << 56 | (uint64_t)call->is_part << 57;
}

static void set_milestone(struct journal *journal, const struct call *call, uint64_t sequence)
{
    _Atomic uint64_t *words = journal->milestones[MIN(__builtin_ctzll(sequence) / 2, JOURNAL_MILESTONES - 1)];
    /* Release: a reader that sees a new word no longer sees the old sequence, and the new one comes after them all. */
    atomic_store_explicit(&words[0], 0, memory_order_relaxed);
    atomic_store_explicit(&words[1], call->stamp, memory_order_release);
    atomic_store_explicit(&words[2], call->count, memory_order_release);
    atomic_store_explicit(&words[3], last_word(call, false), memory_order_release);
    atomic_store_explicit(&words[0], sequence, memory_order_release);
}

void journal_record(struct team *team, struct call *call)
{
    struct journal *journal = team->journal;
    uint64_t sequence;
    if (call->is_part) {
        sequence = atomic_load_explicit(&journal->collectives, memory_order_relaxed);
        call->stamp = hash_mix(journal->last_stamp, call_bytes(call));
    } else if (kind_is_transfer(call->kind)) {
        struct journal_tally *tally = &journal->tallies[call->peer];
        sequence = count_one(call->kind == CALL_SEND ? &tally->sent : &tally->received);
        call->stamp = call_bytes(call);
    } else {
        sequence = atomic_load_explicit(&journal->collectives, memory_order_relaxed) + 1;
        call->stamp = journal->last_stamp = collective_stamp(journal->last_stamp, call);
        set_milestone(journal, call, sequence);
        /* Release: the milestone, before the count that makes the watch publish it. */
        atomic_store_explicit(&journal->collectives, sequence, memory_order_release);
    }
    call->index = atomic_load_explicit(&journal->issued, memory_order_relaxed) + 1;

    /* Release: a reader that sees any of these words also sees the `issued` that says its old entry is being reused. */
    _Atomic uint64_t *words = journal->entries[call->index % JOURNAL_ENTRIES];
    atomic_store_explicit(&words[0], sequence, memory_order_release);
    atomic_store_explicit(&words[1], call->stamp, memory_order_release);
    atomic_store_explicit(&words[2], call->count, memory_order_release);
    atomic_store_explicit(&words[3], last_word(call, !journal->group_open), memory_order_release);
    journal->group_open = true;
    /* Release: the entry, before the count that covers it. */
    atomic_store_explicit(&journal->issued, call->index, memory_order_release);

    if (__builtin_expect(journal->trace != NULL, 0))
        trace_issued(journal->trace, call, sequence);
}

bool journal_read(const struct journal *journal, uint64_t index, struct journal_entry *entry)
{
    if (index == 0 || index > journal->issued)
        return false;
    uint64_t words[JOURNAL_ENTRY_WORDS];
    for (int i = 0; i < JOURNAL_ENTRY_WORDS; i++)
        words[i] = journal->entries[index % JOURNAL_ENTRIES][i];
    memcpy(entry, words, sizeof *entry);
    /* The writer may be at work on the call after the last one issued. */
    return journal->issued + 1 < index + JOURNAL_ENTRIES;
}

void journal_read_milestones(const struct journal *journal, struct journal_entry milestones[JOURNAL_MILESTONES])
{
    for (int m = 0; m < JOURNAL_MILESTONES; m++) {
        uint64_t words[JOURNAL_ENTRY_WORDS];
        for (int i = 0; i < JOURNAL_ENTRY_WORDS; i++)
            words[i] = journal->milestones[m][i];
        if (words[0] != journal->milestones[m][0])
            words[0] = 0;
        memcpy(&milestones[m], words, sizeof words);
    }
}
