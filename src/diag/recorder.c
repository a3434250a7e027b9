#include "diag/recorder.h"
#include "bootstrap/team.h"

/* What need not be done for every call is done for every so many collectives, or calls. */
enum { MILESTONE_PERIOD = 64, SAVE_PERIOD = RECORDER_ENTRIES / 4 };

_Static_assert(sizeof((struct recorder_label){0}).name == TEAM_NAME_BYTES, "a label holds a team's name");

void recorder_open(struct team *team)
{
    struct recorder *recorder = team->recorder;
    recorder->label = (struct recorder_label){.job = team->job,
                                              .rank = team->rank,
                                              .nranks = team->nranks,
                                              .nlocal = team->nlocal,
                                              .pid = getpid(),
                                              .device = team->device};
    memcpy(recorder->label.name, team->name, TEAM_NAME_BYTES);
    recorder->waiting_for = WAITING_FOR_NOBODY;
    recorder->heartbeat = now_ns();
    recorder->version = RECORDER_VERSION;
}

/* The counter has one writer, so it needs no locked instruction. */
static uint64_t count_one(_Atomic uint64_t *counter)
{
    uint64_t value = atomic_load_explicit(counter, memory_order_relaxed) + 1;
    atomic_store_explicit(counter, value, memory_order_relaxed);
    return value;
}

/* The last word of an entry, built in a register: a load from several narrow stores would stall. */
_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "the fields are laid out from the low byte up");
enum { KIND_SHIFT = 32, TYPE_SHIFT = 40, OP_SHIFT = 48, STARTS_GROUP_SHIFT = 56, IS_PART_SHIFT = 57 };

static uint64_t packed_arguments(const struct call *call)
{
    uint64_t op = call->premultiplier.present ? RECORDER_PREMULSUM : call->op + call->compresses * RECORDER_COMPRESSED;
    return (uint32_t)call->peer | (uint64_t)call->kind << KIND_SHIFT | (uint64_t)call->type << TYPE_SHIFT |
           op << OP_SHIFT;
}

/* Ranks may copy the same bytes as different types. The shape is never 0, which would leave a hash of 0 as it is. */
static uint64_t collective_signature(uint64_t previous, const struct call *call, uint64_t arguments, uint64_t bytes)
{
    uint64_t shape = kind_reduces(call->kind) ? arguments : arguments & ((UINT64_C(1) << TYPE_SHIFT) - 1);
    return hash_mix(hash_mix(previous, shape + 1), bytes);
}

static int milestone_of(uint64_t sequence)
{
    return MIN(__builtin_ctzll(sequence) / 2, RECORDER_MILESTONES - 1);
}

static void set_milestone(struct recorder *recorder, const struct recorder_entry *entry)
{
    _Atomic uint64_t *words = recorder->milestones[milestone_of(entry->sequence)];
    uint64_t fresh[RECORDER_ENTRY_WORDS];
    memcpy(fresh, entry, sizeof fresh);
    /* Release: a reader that sees a new word no longer sees the old sequence, and the new one comes after them all. */
    atomic_store_explicit(&words[0], 0, memory_order_relaxed);
    for (int i = RECORDER_ENTRY_WORDS - 1; i >= 0; i--)
        atomic_store_explicit(&words[i], fresh[i], memory_order_release);
}

static void save_milestones(struct recorder *recorder)
{
    struct recorder_entry milestones[RECORDER_MILESTONES];
    recorder_read_milestones(recorder, milestones);
    for (int m = 0; m < RECORDER_MILESTONES; m++)
        if (milestones[m].sequence > recorder->saved_collectives)
            set_milestone(recorder, &milestones[m]);
    recorder->saved_collectives = recorder->collectives;
}

/* Copies the pending calls up to `last`, and forgets those that have ended. False if out of memory. */
static bool save_pending(const struct recorder *recorder, uint64_t completed, uint64_t last)
{
    struct backlog *backlog = recorder->backlog;
    LOCK_GUARD(&backlog->lock);
    size_t ended = MIN(completed + 1 - backlog->first, backlog->count);
    if (2 * ended >= backlog->count) {
        backlog->first = completed + 1;
        backlog->count -= ended;
        if (backlog->count)
            memmove(backlog->entries, backlog->entries + ended, backlog->count * sizeof *backlog->entries);
    }
    size_t count = last + 1 - backlog->first;
    if (count > backlog->capacity) {
        struct recorder_entry *entries = reallocarray(backlog->entries, 2 * count, sizeof *entries);
        if (!entries)
            return false;
        backlog->entries = entries;
        backlog->capacity = 2 * count;
    }
    for (; backlog->count < count; backlog->count++)
        recorder_read(recorder, backlog->first + backlog->count, &backlog->entries[backlog->count]);
    return true;
}

__attribute__((noinline)) static void do_chores(struct team *team, const struct call *call, uint64_t sequence)
{
    struct recorder *recorder = team->recorder;
    struct recorder_entry entry;
    if (!kind_is_transfer(call->kind) && sequence % MILESTONE_PERIOD == 0 &&
        recorder_read(recorder, call->index, &entry))
        set_milestone(recorder, &entry);
    if (call->index % SAVE_PERIOD)
        return;
    if (kind_is_transfer(call->kind) && recorder->saved_collectives != recorder->collectives)
        save_milestones(recorder);
    uint64_t completed = recorder->completed;
    if (recorder->backlog && call->index > completed + 2 * SAVE_PERIOD &&
        !save_pending(recorder, completed, call->index - 2 * SAVE_PERIOD))
        team_fail(team, ncclSystemError, "out of host memory for the record of pending calls");
}

void recorder_add(struct team *team, struct call *call)
{
    struct recorder *recorder = team->recorder;
    uint64_t sequence, fields = packed_arguments(call), bytes = call_bytes(call);
    counter_add(&recorder->counters.bytes, bytes);
    if (!kind_is_transfer(call->kind)) {
        sequence = count_one(&recorder->collectives);
        call->signature = recorder->last_signature =
            collective_signature(recorder->last_signature, call, fields, bytes);
    } else if (call->is_part) {
        fields |= UINT64_C(1) << IS_PART_SHIFT;
        sequence = atomic_load_explicit(&recorder->collectives, memory_order_relaxed);
        call->signature = hash_mix(recorder->last_signature, bytes);
    } else {
        struct peer_counts *counts = &recorder->counts[call->peer];
        sequence = count_one(call->kind == CALL_SEND ? &counts->sent : &counts->received);
        call->signature = bytes;
    }
    uint64_t index = call->index = atomic_load_explicit(&recorder->issued, memory_order_relaxed) + 1;
    uint64_t signature = call->signature, count = call->count;
    fields |= (uint64_t)!recorder->group_open << STARTS_GROUP_SHIFT;

    /* Release: a reader that sees any of these words also sees the `issued` that says its old entry is being reused. */
    _Atomic uint64_t *words = recorder->entries[index % RECORDER_ENTRIES];
    atomic_store_explicit(&words[0], sequence, memory_order_release);
    atomic_store_explicit(&words[1], signature, memory_order_release);
    atomic_store_explicit(&words[2], count, memory_order_release);
    atomic_store_explicit(&words[3], fields, memory_order_release);
    recorder->group_open = true;
    /* Release: the entry, before the count that covers it. */
    atomic_store_explicit(&recorder->issued, index, memory_order_release);

    if (__builtin_expect(sequence % MILESTONE_PERIOD == 0 || index % SAVE_PERIOD == 0, 0))
        do_chores(team, call, sequence);
}

bool recorder_read(const struct recorder *recorder, uint64_t index, struct recorder_entry *entry)
{
    if (index == 0 || index > recorder->issued)
        return false;
    uint64_t words[RECORDER_ENTRY_WORDS];
    for (int i = 0; i < RECORDER_ENTRY_WORDS; i++)
        words[i] = recorder->entries[index % RECORDER_ENTRIES][i];
    memcpy(entry, words, sizeof *entry);
    /* The writer may be at work on the call after the last one issued. */
    return recorder->issued + 1 < index + RECORDER_ENTRIES;
}

bool recorder_read_own(const struct recorder *recorder, uint64_t index, struct recorder_entry *entry)
{
    struct backlog *backlog = recorder->backlog;
    if (recorder_read(recorder, index, entry))
        return true;
    if (!backlog)
        return false;
    LOCK_GUARD(&backlog->lock);
    if (index - backlog->first >= backlog->count)
        return false;
    *entry = backlog->entries[index - backlog->first];
    return true;
}

void recorder_read_milestones(const struct recorder *recorder, struct recorder_entry milestones[RECORDER_MILESTONES])
{
    uint64_t saved = recorder->saved_collectives, issued = recorder->issued;
    uint64_t unsaved = MIN(recorder->collectives - saved, MILESTONE_PERIOD);
    for (int m = 0; m < RECORDER_MILESTONES; m++) {
        uint64_t words[RECORDER_ENTRY_WORDS];
        for (int i = 0; i < RECORDER_ENTRY_WORDS; i++)
            words[i] = recorder->milestones[m][i];
        if (words[0] != recorder->milestones[m][0])
            words[0] = 0;
        memcpy(&milestones[m], words, sizeof words);
    }
    struct recorder_entry entry;
    for (uint64_t index = issued; unsaved && index && issued - index < RECORDER_ENTRIES; index--) {
        if (kind_is_transfer((uint8_t)(recorder->entries[index % RECORDER_ENTRIES][3] >> KIND_SHIFT)))
            continue;
        if (!recorder_read(recorder, index, &entry))
            break;
        unsaved--;
        if (entry.sequence > milestones[milestone_of(entry.sequence)].sequence)
            milestones[milestone_of(entry.sequence)] = entry;
    }
}
