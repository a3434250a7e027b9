#include "diag/snapshot.h"

static struct snapshot_counts *counts_of(const struct snapshot *snapshot)
{
    return (struct snapshot_counts *)(snapshot->entries + snapshot->nentries);
}

size_t snapshot_bytes(const struct snapshot *snapshot)
{
    return sizeof *snapshot + snapshot->nentries * sizeof(struct recorder_entry) +
           snapshot->npeers * sizeof(struct snapshot_counts);
}

const struct recorder_entry *snapshot_entry(const struct snapshot *snapshot, uint64_t index)
{
    if (index > snapshot->issued || snapshot->issued - index >= snapshot->nentries)
        return NULL;
    return &snapshot->entries[snapshot->nentries - 1 - (snapshot->issued - index)];
}

static int compare_peers(const void *peer, const void *counts)
{
    return compare_integers(*(const int *)peer, ((const struct snapshot_counts *)counts)->peer);
}

static struct snapshot_counts *find_counts(const struct snapshot *snapshot, int peer)
{
    return bsearch(&peer, counts_of(snapshot), snapshot->npeers, sizeof(struct snapshot_counts), compare_peers);
}

typedef bool entry_reader(const struct recorder *recorder, uint64_t index, struct recorder_entry *entry);

/* From the newest back, since the writer overtakes the oldest first. */
static void copy_entries(struct snapshot *snapshot, const struct recorder *recorder, entry_reader *reader,
                         uint32_t wanted)
{
    uint32_t count = 0;
    while (count < wanted && reader(recorder, snapshot->issued - count, &snapshot->entries[wanted - 1 - count]))
        count++;
    memmove(snapshot->entries, snapshot->entries + wanted - count, count * sizeof(struct recorder_entry));
    snapshot->nentries = count;
}

static void copy_counts(struct snapshot *snapshot, const struct recorder *recorder, int nranks, uint32_t most)
{
    snapshot->all_peers = true;
    for (int peer = 0; peer < nranks && snapshot->all_peers; peer++) {
        struct snapshot_counts counts = {recorder->counts[peer].sent, recorder->counts[peer].received, peer};
        if (counts.sent == 0 && counts.received == 0)
            continue;
        if (snapshot->npeers == most)
            snapshot->all_peers = false;
        else
            counts_of(snapshot)[snapshot->npeers++] = counts;
    }
}

static uint64_t find_group_end(const struct snapshot *head, const struct recorder *recorder, entry_reader *reader)
{
    uint64_t end = head->completed;
    struct recorder_entry next;
    while (end < head->issued && reader(recorder, end + 1, &next) && (end == head->completed || !next.starts_group))
        end++;
    return end;
}

/* The counts were of calls issued. They stay too high where entries are missing, which can only hide a fault. */
static void discount(struct snapshot *snapshot, const struct recorder *recorder, entry_reader *reader, uint64_t reached,
                     uint64_t issued)
{
    struct recorder_entry entry;
    for (uint64_t index = issued; index > reached && reader(recorder, index, &entry); index--) {
        struct snapshot_counts *counts = entry_is_message(&entry) ? find_counts(snapshot, entry.peer) : NULL;
        if (counts)
            *(entry.kind == CALL_SEND ? &counts->sent : &counts->received) = entry.sequence - 1;
        else if (!entry_is_message(&entry))
            snapshot->collectives = entry.sequence - 1;
    }
}

struct snapshot *snapshot_take_for(const struct recorder *recorder, int nranks, struct snapshot_request request)
{
    if (recorder->version != RECORDER_VERSION)
        return NULL;
    entry_reader *reader = request.reading == READ_SHARED ? recorder_read : recorder_read_own;
    struct snapshot head = {0};
    head.state = (uint8_t)recorder->state;
    head.completed = recorder->completed;
    head.issued = recorder->issued;
    head.completed = MIN(head.completed, head.issued);
    head.collectives = recorder->collectives;
    head.stopped = head.state != RANK_LEFT && request.silence > request.stopped_after;
    head.waiting = recorder->waiting_for != WAITING_FOR_NOBODY;
    uint64_t as_of = recorder->completed_as_of;
    /* A GPU that answers at once is still up to three ticks behind the heartbeat. */
    head.is_stale = as_of && as_of + REPLY_TIME <= recorder->heartbeat;
    head.group_end = head.is_stale ? head.issued : find_group_end(&head, recorder, reader);

    uint64_t room =
        MAX(RECORDER_ENTRIES, request.reading == READ_OWN_WHOLE_GROUP ? head.group_end - head.completed : 0);
    uint64_t last = request.reading == READ_SHARED ? head.issued : MIN(head.issued, head.completed + room);
    uint32_t wanted = (uint32_t)MIN(last - head.completed + request.history, room);
    uint32_t most = MIN(nranks, request.most_peers);
    struct snapshot *snapshot =
        calloc(1, sizeof head + wanted * sizeof(struct recorder_entry) + most * sizeof(struct snapshot_counts));
    if (!snapshot)
        return NULL;
    *snapshot = head;
    snapshot->issued = last;
    recorder_read_milestones(recorder, snapshot->milestones);
    copy_entries(snapshot, recorder, reader, wanted);
    copy_counts(snapshot, recorder, nranks, most);
    snapshot->group_end = snapshot_entry(snapshot, head.completed + 1) ? MIN(head.group_end, last) : head.completed;
    snapshot->group_is_cut = head.group_end > last;
    bool has_halted = head.stopped || (head.state == RANK_LEFT && !head.is_stale);
    discount(snapshot, recorder, reader, has_halted ? head.completed : head.group_end, head.issued);

    /* The watchdog's figure is out of date if the rank has moved since. It is cleared before the position changes. */
    if (head.state == RANK_LEFT)
        snapshot->stalled_ns = request.silence;
    else if (recorder->stalled_at == recorder_position(recorder))
        snapshot->stalled_ns = recorder->stalled_ns;
    return snapshot;
}

struct snapshot *snapshot_take(const struct recorder *recorder, int nranks, int history, int most_peers,
                               uint64_t stopped_after)
{
    uint64_t heartbeat = recorder->heartbeat, now = now_ns();
    return snapshot_take_for(recorder, nranks,
                             (struct snapshot_request){history, most_peers, now - MIN(now, heartbeat), stopped_after});
}

struct snapshot *snapshot_copy(const void *bytes, size_t size, int nranks)
{
    struct snapshot head;
    if (size < sizeof head)
        return NULL;
    memcpy(&head, bytes, sizeof head);
    if (size != snapshot_bytes(&head) || head.completed > head.group_end || head.group_end > head.issued ||
        head.nentries > head.issued || head.issued > INT64_MAX ||
        (head.group_end > head.completed && head.issued - head.completed > head.nentries))
        return NULL;
    struct snapshot *snapshot = malloc(size);
    if (!snapshot)
        return NULL;
    memcpy(snapshot, bytes, size);
    const struct recorder_entry *entry;
    for (uint32_t i = 0; (entry = snapshot_call(snapshot, i)); i++) {
        if (entry->peer < 0 || entry->peer >= nranks || entry->type >= ELEMENTS) {
            free(snapshot);
            return NULL;
        }
    }
    return snapshot;
}

bool snapshot_has_reached(const struct snapshot *snapshot, int caller, const struct recorder_entry *call)
{
    if (!entry_is_message(call))
        return snapshot->collectives >= call->sequence;
    const struct snapshot_counts *counts = find_counts(snapshot, caller);
    if (!counts)
        return !snapshot->all_peers;
    return (call->kind == CALL_SEND ? counts->received : counts->sent) >= call->sequence;
}
