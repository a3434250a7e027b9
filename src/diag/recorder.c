#include "diag/recorder.h"
#include "diag/trace.h"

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

static uint64_t entry_op(const struct call *call)
{
    return call->premultiplier.present ? RECORDER_PREMULSUM : call->op;
}

/* Ranks may copy the same bytes as different types. */
static uint64_t collective_signature(uint64_t previous, const struct call *call)
{
    uint64_t shape = (uint64_t)(uint32_t)call->peer << 32 | (call->kind + 1) << 16;
    if (kind_reduces(call->kind))
        shape |= call->type << 8 | entry_op(call);
    return hash_mix(hash_mix(previous, shape), call_bytes(call));
}

/* The last word of an entry, built in a register: a load from several narrow stores would stall. */
static uint64_t packed_fields(const struct call *call, bool starts_group)
{
    _Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "the fields are laid out from the low byte up");
    return (uint32_t)call->peer | (uint64_t)call->kind << 32 | (uint64_t)call->type << 40 | entry_op(call) << 48 |
           (uint64_t)starts_group << 56 | (uint64_t)call->is_part << 57;
}

static void set_milestone(struct recorder *recorder, const struct call *call, uint64_t sequence)
{
    _Atomic uint64_t *words = recorder->milestones[MIN(__builtin_ctzll(sequence) / 2, RECORDER_MILESTONES - 1)];
    /* Release: a reader that sees a new word no longer sees the old sequence, and the new one comes after them all. */
    atomic_store_explicit(&words[0], 0, memory_order_relaxed);
    atomic_store_explicit(&words[1], call->signature, memory_order_release);
    atomic_store_explicit(&words[2], call->count, memory_order_release);
    atomic_store_explicit(&words[3], packed_fields(call, false), memory_order_release);
    atomic_store_explicit(&words[0], sequence, memory_order_release);
}

void recorder_add(struct team *team, struct call *call)
{
    struct recorder *recorder = team->recorder;
    uint64_t sequence;
    if (call->is_part) {
        sequence = atomic_load_explicit(&recorder->collectives, memory_order_relaxed);
        call->signature = hash_mix(recorder->last_signature, call_bytes(call));
    } else if (kind_is_transfer(call->kind)) {
        struct peer_counts *counts = &recorder->counts[call->peer];
        sequence = count_one(call->kind == CALL_SEND ? &counts->sent : &counts->received);
        call->signature = call_bytes(call);
    } else {
        sequence = atomic_load_explicit(&recorder->collectives, memory_order_relaxed) + 1;
        call->signature = recorder->last_signature = collective_signature(recorder->last_signature, call);
        set_milestone(recorder, call, sequence);
        /* Release: the milestone, before the count that makes the watchdog publish it. */
        atomic_store_explicit(&recorder->collectives, sequence, memory_order_release);
    }
    call->index = atomic_load_explicit(&recorder->issued, memory_order_relaxed) + 1;

    /* Release: a reader that sees any of these words also sees the `issued` that says its old entry is being reused. */
    _Atomic uint64_t *words = recorder->entries[call->index % RECORDER_ENTRIES];
    atomic_store_explicit(&words[0], sequence, memory_order_release);
    atomic_store_explicit(&words[1], call->signature, memory_order_release);
    atomic_store_explicit(&words[2], call->count, memory_order_release);
    atomic_store_explicit(&words[3], packed_fields(call, !recorder->group_open), memory_order_release);
    recorder->group_open = true;
    /* Release: the entry, before the count that covers it. */
    atomic_store_explicit(&recorder->issued, call->index, memory_order_release);

    if (__builtin_expect(recorder->trace != NULL, 0))
        trace_issued(recorder->trace, call, sequence);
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

void recorder_read_milestones(const struct recorder *recorder, struct recorder_entry milestones[RECORDER_MILESTONES])
{
    for (int m = 0; m < RECORDER_MILESTONES; m++) {
        uint64_t words[RECORDER_ENTRY_WORDS];
        for (int i = 0; i < RECORDER_ENTRY_WORDS; i++)
            words[i] = recorder->milestones[m][i];
        if (words[0] != recorder->milestones[m][0])
            words[0] = 0;
        memcpy(&milestones[m], words, sizeof words);
    }
}
