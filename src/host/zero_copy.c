#include "host/zero_copy.h"
#include "host/rank.h"
#include "mem/allocation.h"
#include "mem/window.h"
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

/* Peers keep this many of a rank's allocations mapped. */
enum { LOANS = 256, STEP_BYTES = 1024 * 1024 };
enum side { SEND, RECV, SIDES };

#define LOAN_KEY(id) ((uint64_t)'D' << 48 | (id))

struct letter {
    uint64_t id[SIDES]; /* of the allocation; 0 if the buffer is not offered */
    size_t offset[SIDES];
    uint16_t loan[SIDES];
    const char *address; /* of the input, if the kernel may fetch from it */
};
_Static_assert(sizeof(struct letter) <= CELL_BYTES, "a letter shares a cache line with the board's flag");

/* Every rank has the same table, since all see the same letters. A rank's own entries have only the id. */
struct loan {
    uint64_t id;
    char *base;
    size_t bytes;
};

/* The ranks meet after each phase that reads. */
enum phase { PHASE_LETTERS, PHASE_READ, PHASE_READ_MEET, PHASE_SHARES, PHASE_SHARES_MEET, PHASE_END, PHASE_BOARD };

struct direct {
    struct host_rank *rank;
    struct direct_shared *shared;
    struct loan (*loans)[LOANS]; /* by rank */
    unsigned next_loan;
    struct autotune autotunes[2]; /* of all-to-all and all-gather; only rank 0 holds them */

    /* The call in progress. */
    const struct call *call;
    struct call meeting;
    enum phase phase;
    bool split; /* each rank reduces a share, and then fetches the others */
    bool by_kernel;
    uint64_t timed_from_ns; /* for a autotune, or 0 */
    bool offered[SIDES];
    size_t at;
    struct letter mine, letters[];
};

ncclResult_t direct_open(struct host_rank *rank, struct direct_shared *shared, struct direct **opened)
{
    struct direct *direct = calloc(1, sizeof *direct + rank->team->nranks * sizeof(struct letter));
    if (!direct)
        return fail_errno("cannot allocate letters for %d ranks", rank->team->nranks);
    direct->rank = rank;
    direct->shared = shared;
    *opened = direct;
    return ncclSuccess;
}

void direct_close(struct direct *direct)
{
    if (!direct)
        return;
    for (int peer = 0; direct->loans && peer < direct->rank->team->nranks; peer++)
        for (struct loan *loan = direct->loans[peer]; loan < direct->loans[peer] + LOANS; loan++)
            if (loan->base)
                munmap(loan->base, loan->bytes);
    free(direct->loans);
    free(direct);
}

void direct_abandon(struct direct *direct)
{
    if (direct)
        direct->shared->abandoned = true;
}

static bool find_buffer(const struct call *call, enum side side, struct allocation *found)
{
    const struct team *team = call->host->team;
    size_t bytes = call_bytes(call) + (kind_sends_blocks(call->kind) ? (team->nranks - 1) * call->stride : 0);
    return (side == SEND ? call_reads(call, team->rank) : call->kind == CALL_ALL_REDUCE) &&
           allocation_find_registered(side == SEND ? call->send : call->recv, bytes, found);
}

static ncclResult_t describe_buffer(struct direct *direct, enum side side)
{
    const struct call *call = direct->call;
    struct team *team = direct->rank->team;
    struct letter *mine = &direct->mine;
    struct allocation found;
    if (!find_buffer(call, side, &found))
        return ncclSuccess;
    mine->id[side] = found.id;
    mine->offset[side] = (const char *)(side == SEND ? call->send : call->recv) - found.base;
    if (side == RECV && found.id == mine->id[SEND]) {
        mine->loan[RECV] = mine->loan[SEND];
        return ncclSuccess;
    }
    /* A new loan for one buffer must not displace the other's. */
    for (int loan = side; loan < LOANS; loan += SIDES) {
        mine->loan[side] = loan;
        if (direct->loans[team->rank][loan].id == found.id)
            return ncclSuccess;
    }
    mine->loan[side] = direct->next_loan++ % (LOANS / SIDES) * SIDES + side;
    direct->offered[side] = true;
    return team_offer_fd(team, LOAN_KEY(found.id), found.descriptor);
}

/* Where each rank stages as much as it fetches. With more ranks, one staged block of an all-gather serves many. */
static bool suits_kernel(const struct direct *direct, const struct call *call)
{
    return direct->rank->allows_cma && direct->rank->team->nranks == 2 && call_bytes(call) >= CMA_FROM_BYTES &&
           (call->kind == CALL_ALL_TO_ALL || call->kind == CALL_ALL_GATHER) && !direct->shared->kernel_refused;
}

static struct autotune *autotune_of(struct direct *direct)
{
    return &direct->autotunes[direct->call->kind == CALL_ALL_GATHER];
}

static bool must_be_staged(const struct call *call)
{
    return call->premultiplier.present || (call->kind == CALL_ALL_TO_ALL && call->send == call->recv);
}

static ncclResult_t write_letter(struct direct *direct)
{
    const struct call *call = direct->call;
    direct->mine = (struct letter){0};
    if (!direct->loans && !(direct->loans = calloc(direct->rank->team->nranks, sizeof *direct->loans)))
        return fail_errno("cannot allocate a table of peers' buffers");
    if (must_be_staged(call))
        return ncclSuccess;
    if (suits_kernel(direct, call) &&
        (direct->rank->team->rank || rank_favours_cma(direct->rank, autotune_of(direct), call_bytes(call))))
        direct->mine.address = call->send;
    return describe_buffer(direct, SEND) ?: describe_buffer(direct, RECV);
}

/* A meeting's signature follows from the call's, so the board notices a rank that is in another call. It is not the
 * same, since a rank that made its window on the other side of this call posts data, not a letter. */
static void meet(struct direct *direct, enum phase phase)
{
    const struct call *call = direct->call;
    size_t bytes = phase == PHASE_LETTERS ? sizeof(struct letter) : 0;
    direct->phase = phase;
    direct->meeting = (struct call){.kind = bytes ? CALL_ALL_GATHER : CALL_BARRIER,
                                    .type = ELEMENT_UINT8,
                                    .count = bytes,
                                    .stride = bytes,
                                    .send = &direct->mine,
                                    .recv = direct->letters,
                                    .host = call->host,
                                    .index = call->index,
                                    .signature = ~call->signature};
    shm_collective_start(direct->rank, &direct->meeting);
}

static bool worth_trying(const struct team *team, const struct call *call)
{
    /* Ranks that take turns on the processors pay dearly to meet, and save little of a copy that all of them read. */
    if (team->oversubscribed)
        return call_bytes(call) >= 8 * DIRECT_FROM_BYTES && call->kind != CALL_BROADCAST &&
               call->kind != CALL_ALL_GATHER;
    /* One reader is slower than the board, on which all ranks share the work. */
    if (call->kind == CALL_REDUCE)
        return team->nranks == 2;
    /* The board already reduces in its slots, so there is less to gain, and it takes a further meeting. */
    return call->kind != CALL_ALL_REDUCE || call_bytes(call) >= 4 * DIRECT_FROM_BYTES;
}

/* A window is made by all ranks together. A rank that registers alone must name a step that no other has reached. */
static bool letters_agreed(const struct direct *direct, const struct call *call)
{
    if (windows_made_before(direct->rank->team, call->index))
        return true;
    /* Relaxed: no rank gets a whole ring ahead of the writer before it has acquired the writer's next step. */
    uint64_t steps = direct->rank->shm.steps,
             from = atomic_load_explicit(&direct->shared->from_step, memory_order_relaxed);
    struct allocation found;
    if (!from && find_buffer(call, SEND, &found))
        atomic_compare_exchange_strong(&direct->shared->from_step, &(uint64_t){0}, steps + RING_CELLS + 1);
    return from && steps >= from;
}

bool direct_start(struct direct *direct, const struct call *call)
{
    struct team *team = direct->rank->team;
    if (!worth_trying(team, call) || !(letters_agreed(direct, call) || suits_kernel(direct, call)))
        return false;
    direct->call = call;
    ncclResult_t result = write_letter(direct);
    if (result != ncclSuccess)
        team_fail(team, result, "%s", error_text());
    meet(direct, PHASE_LETTERS);
    return true;
}

static ncclResult_t borrow(struct direct *direct, int peer, enum side side)
{
    struct team *team = direct->rank->team;
    uint64_t id = direct->letters[peer].id[side];
    struct loan *loan = &direct->loans[peer][direct->letters[peer].loan[side]];
    if (!id || loan->id == id)
        return ncclSuccess;
    if (loan->base)
        munmap(loan->base, loan->bytes);
    *loan = (struct loan){id};
    if (peer == team->rank)
        return ncclSuccess;

    int descriptor;
    struct stat file;
    TRY(team_fetch_fd(team, peer, LOAN_KEY(id), &descriptor));
    void *base = fstat(descriptor, &file) ? MAP_FAILED : mmap(NULL, file.st_size, PROT_READ, MAP_SHARED, descriptor, 0);
    ncclResult_t result = base == MAP_FAILED ? fail_errno("cannot map a buffer of rank %d", peer) : ncclSuccess;
    close(descriptor);
    if (result == ncclSuccess)
        *loan = (struct loan){id, base, file.st_size};
    return result;
}

static void withdraw_offers(struct direct *direct)
{
    for (enum side side = 0; side < SIDES; side++) {
        if (direct->offered[side])
            team_withdraw_fd(direct->rank->team, LOAN_KEY(direct->mine.id[side]));
        direct->offered[side] = false;
    }
}

static void turn_to_board(struct direct *direct)
{
    withdraw_offers(direct);
    direct->phase = PHASE_BOARD;
    shm_collective_start(direct->rank, direct->call);
}

static ncclResult_t read_letters(struct direct *direct)
{
    const struct call *call = direct->call;
    int nranks = direct->rank->team->nranks;
    const struct letter *letters = direct->letters;
    direct->split = call->kind == CALL_ALL_REDUCE;
    bool registered = true, addressed = true;
    for (int peer = 0; peer < nranks; peer++) {
        registered &= (!call_reads(call, peer) || letters[peer].id[SEND]) && (!direct->split || letters[peer].id[RECV]);
        addressed &= letters[peer].address != NULL;
    }
    /* Rank 1 gives its address whenever it can, and rank 0 chooses. */
    bool timed = !registered && direct->rank->team->rank == 0 && letters[1].address && !must_be_staged(call);
    direct->timed_from_ns = timed ? now_ns() : 0;
    if (!registered && !addressed) {
        turn_to_board(direct);
        return ncclSuccess;
    }
    direct->by_kernel = !registered;
    for (int peer = 0; registered && peer < nranks; peer++)
        TRY(borrow(direct, peer, SEND) ?: borrow(direct, peer, RECV));
    direct->phase = PHASE_READ;
    direct->at = 0;
    return ncclSuccess;
}

static const char *buffer_of(const struct direct *direct, int peer, enum side side)
{
    const struct letter *letter = &direct->letters[peer];
    if (peer == direct->rank->team->rank)
        return side == SEND ? direct->call->send : direct->call->recv;
    return direct->loans[peer][letter->loan[side]].base + letter->offset[side];
}

static size_t share_bytes(const struct direct *direct)
{
    size_t bytes = call_bytes(direct->call);
    return direct->split ? round_up(divide_up(bytes, direct->rank->team->nranks), CACHE_LINE) : bytes;
}

/* The current step's part of a block, or of the share that `owner` reduces. */
static size_t step_bytes(const struct direct *direct, int owner, size_t *offset)
{
    size_t bytes = call_bytes(direct->call), share = share_bytes(direct);
    *offset = MIN((direct->split ? owner * share : 0) + direct->at, bytes);
    return MIN(MIN(share - direct->at, STEP_BYTES), bytes - *offset);
}

static void fetch(const struct direct *direct, char *to, int peer, enum side side, size_t offset, size_t bytes)
{
    const struct host_rank *rank = direct->rank;
    if (direct->by_kernel && peer != rank->team->rank) {
        if (!direct->shared->kernel_refused &&
            !cma_read(&rank->cma_peers[peer], to, direct->letters[peer].address + offset, bytes))
            direct->shared->kernel_refused = true;
        return;
    }
    const char *from = buffer_of(direct, peer, side) + offset;
    if (to != from && rank_bypasses_cache(direct->rank, direct->call))
        rank->kernels->copy_uncached(to, from, bytes);
    else if (to != from)
        memcpy(to, from, bytes);
}

static void read_inputs(const struct direct *direct)
{
    const struct call *call = direct->call;
    int me = direct->rank->team->rank, nranks = direct->rank->team->nranks;
    size_t offset, bytes = step_bytes(direct, me, &offset);
    size_t from = offset + (kind_sends_blocks(call->kind) ? me * call->stride : 0);
    char *to = (char *)call->recv + offset;
    if (kind_reduces(call->kind)) {
        const void **sources = direct->rank->shm.sources;
        for (int peer = 0; peer < nranks; peer++)
            sources[peer] = buffer_of(direct, peer, SEND) + from;
        direct->rank->kernels->reduce((struct reduction){call->type, call->op, nranks}, sources, nranks, to, NULL,
                                      bytes / element_bytes(call->type),
                                      !direct->split && rank_bypasses_cache(direct->rank, direct->call));
        return;
    }
    /* Each rank starts at itself, so that they do not all read one cache at once. */
    for (int i = 0; i < nranks; i++) {
        int peer = (me + i) % nranks;
        if (call_reads(call, peer))
            fetch(direct, to + (kind_receives_blocks(call->kind) ? peer * call->stride : 0), peer, SEND, from, bytes);
    }
}

static void read_shares(const struct direct *direct)
{
    int me = direct->rank->team->rank, nranks = direct->rank->team->nranks;
    for (int i = 1; i < nranks; i++) {
        int owner = (me + i) % nranks;
        size_t offset, bytes = step_bytes(direct, owner, &offset);
        fetch(direct, (char *)direct->call->recv + offset, owner, RECV, offset, bytes);
    }
}

static enum host_progress finish(struct direct *direct)
{
    if (direct->timed_from_ns)
        autotune_record(autotune_of(direct), call_bytes(direct->call), now_ns() - direct->timed_from_ns);
    return PROGRESS_DONE;
}

enum host_progress direct_advance(struct direct *direct)
{
    struct team *team = direct->rank->team;
    enum phase phase = direct->phase;
    if (phase == PHASE_READ || phase == PHASE_SHARES) {
        bool writes = call_writes(direct->call, team->rank);
        if (writes)
            (phase == PHASE_READ ? read_inputs : read_shares)(direct);
        if (!writes || (direct->at += STEP_BYTES) >= share_bytes(direct))
            meet(direct, phase + 1);
        return PROGRESS_MOVED;
    }

    /* If a rank has taken its buffer back, what was read may be wrong, and the team's failure is on its way. The
     * meeting's release and acquire put all ranks' reads before this load. */
    if (phase == PHASE_END)
        return direct->shared->abandoned ? PROGRESS_STALLED : finish(direct);

    enum host_progress progress = shm_collective_advance(direct->rank);
    if (progress != PROGRESS_DONE)
        return progress;
    if (phase == PHASE_BOARD)
        return finish(direct);
    if (phase == PHASE_LETTERS) {
        ncclResult_t result = read_letters(direct);
        if (result != ncclSuccess) {
            team_fail(team, result, "%s", error_text());
            return PROGRESS_FAILED;
        }
    } else if (phase == PHASE_READ_MEET && direct->split) {
        direct->phase = PHASE_SHARES;
        direct->at = 0;
    } else if (direct->by_kernel && direct->shared->kernel_refused) {
        turn_to_board(direct);
    } else {
        withdraw_offers(direct);
        direct->phase = PHASE_END;
    }
    return PROGRESS_MOVED;
}
