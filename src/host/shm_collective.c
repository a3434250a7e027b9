#include "diag/diagnose.h"
#include "host/wait.h"

enum { CHUNKS_AHEAD = 4 };

static size_t slot_bytes(int nranks)
{
    return MAX(128 * KIB, (size_t)nranks * 4 * CACHE_LINE);
}

size_t shm_collective_bytes(int nranks)
{
    return nranks * ring_bytes(slot_bytes(nranks));
}

ncclResult_t shm_collective_open(struct host_rank *rank, void *memory)
{
    int nranks = rank->team->nranks;
    rank->shm = (struct shm_collective){
        .memory = memory,
        .me = rank->team->rank,
        .nranks = nranks,
        .slot_bytes = slot_bytes(nranks),
        .nontemporal = calloc(nranks, sizeof(struct nontemporal)),
        .sources = calloc(nranks, sizeof(void *)),
    };
    if (!rank->shm.nontemporal || !rank->shm.sources)
        return fail_errno("cannot allocate a list of %d ranks", nranks);
    for (int reader = 0; reader < nranks; reader++)
        rank->shm.nontemporal[reader].copy_uncached = rank->kernels->copy_uncached;
    return ncclSuccess;
}

void shm_collective_close(struct shm_collective *shm)
{
    free(shm->nontemporal);
    free((void *)shm->sources);
}

static inline struct ring *ring_of(const struct shm_collective *shm, int rank)
{
    return (struct ring *)(shm->memory + rank * ring_bytes(shm->slot_bytes));
}

static inline uint64_t step_of(const struct shm_collective *shm, uint64_t chunk)
{
    return shm->steps + chunk + 1;
}

/* Where `writer` puts what `reader` needs. Writing is cheapest on lines that a core has just read, so two ranks trade
 * places on every other lap of the ring; in a split reduction the lines come back to their writer anyway. More ranks
 * must not trade: one in a mismatched call could overwrite what a reader takes without hearing from it. */
static inline char *posted_for(const struct shm_collective *shm, const struct pass *pass, int writer, int reader,
                               uint64_t chunk)
{
    if (!pass->takes_slots)
        return ring_cell(ring_of(shm, writer), step_of(shm, chunk))->data + reader * pass->share;
    uint64_t turn = shm->turns + chunk;
    int owner = writer, place = reader;
    if (shm->nranks == 2 && turn / RING_SLOTS % 2 && !pass->split) {
        owner = 1 - writer;
        place = 1 - reader;
    }
    return ring_slot(ring_of(shm, owner), shm->slot_bytes, turn) + place * pass->share;
}

struct range {
    size_t offset, bytes;
};

/* The part of a block that a chunk covers; in a split reduction, the part that `owner` reduces. */
static inline struct range range_of(const struct pass *pass, uint64_t chunk, int owner)
{
    size_t offset = MIN(chunk * pass->chunk + (pass->split ? owner * pass->share : 0), pass->bytes);
    return (struct range){offset, MIN(pass->split ? pass->share : pass->chunk, pass->bytes - offset)};
}

/* The part of my input that `reader` needs. */
static inline const char *input_for(const struct call *call, int reader, struct range range)
{
    return (const char *)call->send + (kind_sends_blocks(call->kind) ? reader * call->stride : 0) + range.offset;
}

static void wake_all(struct host_rank *rank)
{
    sleepers_wake(rank->sleepers, 0, rank->shm.nranks, &rank->team->doorbell);
}

/* Splitting a reduction saves each rank from reading all the inputs, and costs a second wait: a far longer one when
 * ranks must take turns on the processors. */
static bool worth_splitting(const struct team *team, const struct call *call, size_t bytes)
{
    if (call->kind != CALL_ALL_REDUCE && (call->kind != CALL_REDUCE || team->nranks == 2))
        return false;
    return bytes * (team->nranks - 1) > (team->oversubscribed ? 64 * KIB : 8 * KIB);
}

static size_t parts_posted(const struct shm_collective *shm, const struct call *call)
{
    return kind_sends_blocks(call->kind) ? shm->nranks : 1;
}

static bool fits_cell(const struct shm_collective *shm, const struct call *call)
{
    return call_bytes(call) * parts_posted(shm, call) <= CELL_BYTES;
}

static struct pass pass_in_cell(const struct call *call)
{
    size_t bytes = call_bytes(call);
    return (struct pass){call, bytes, .chunk = bytes, .share = kind_sends_blocks(call->kind) ? bytes : 0, .chunks = 1};
}

static struct pass pass_in_slots(const struct host_rank *rank, const struct call *call)
{
    const struct shm_collective *shm = &rank->shm;
    size_t bytes = call_bytes(call);
    bool split = worth_splitting(rank->team, call, bytes);
    size_t shares = split ? (size_t)shm->nranks : parts_posted(shm, call);
    size_t share = split ? round_up(divide_up(bytes, shares), CACHE_LINE) : bytes, chunks = 1;
    if (share * shares > 16 * KIB) {
        /* Several chunks let one rank's copy overlap another's, unless they take turns anyway. */
        size_t wanted = rank->team->oversubscribed ? share : MAX(round_up(share / CHUNKS_AHEAD, CACHE_LINE), 16 * KIB);
        size_t most = MIN(wanted, shm->slot_bytes / shares / CACHE_LINE * CACHE_LINE);
        chunks = divide_up(share, most);
        share = MIN(share, most);
    }
    return (struct pass){
        call,
        bytes,
        .chunk = split ? share * shares : share,
        .share = shares > 1 ? share : 0,
        .split = split,
        .takes_slots = true,
        .uncached = rank_bypasses_cache(rank, call),
        .chunks = chunks,
    };
}

void shm_collective_start(struct host_rank *rank, const struct call *call)
{
    rank->shm.pass = fits_cell(&rank->shm, call) ? pass_in_cell(call) : pass_in_slots(rank, call);
}

static bool all_finished(struct host_rank *rank, uint64_t steps)
{
    struct shm_collective *shm = &rank->shm;
    if (shm->writer.finished >= steps)
        return true;
    uint64_t least = UINT64_MAX;
    for (int peer = 0; peer < shm->nranks; peer++) {
        /* Acquire: the peer's use of the memory comes before we overwrite it. */
        uint64_t finished = atomic_load_explicit(&ring_of(shm, peer)->finished, memory_order_acquire);
        if (finished < steps) {
            rank->awaited = peer;
            return false;
        }
        least = MIN(least, finished);
    }
    shm->writer.finished = least;
    return true;
}

static void stage(struct host_rank *rank, const struct pass *pass, int reader, uint64_t chunk)
{
    const struct shm_collective *shm = &rank->shm;
    const struct call *call = pass->call;
    const struct premultiplier *factor = &call->premultiplier;
    struct range range = range_of(pass, chunk, reader);
    char *to = posted_for(shm, pass, shm->me, reader, chunk);
    if (factor->present)
        rank->kernels->scale(call->type, input_for(call, reader, range), factor->address ?: &factor->bits, to,
                             range.bytes / element_bytes(call->type));
    else if (shm->nranks == 2 && !kind_has_root(call->kind)) /* both write, so trading places works */
        memcpy(to, input_for(call, reader, range), range.bytes);
    else
        nontemporal_copy(&shm->nontemporal[reader], to, input_for(call, reader, range), range.bytes);
}

/* A reader needs every rank's post, unless only a root writes. So only the last rank to post wakes those that sleep. */
static bool completes_step(const struct shm_collective *shm, uint64_t step)
{
    /* Our post comes before these loads, so of two ranks that post at once, one sees the other. */
    atomic_thread_fence(memory_order_seq_cst);
    for (int peer = 0; peer < shm->nranks; peer++)
        if (atomic_load_explicit(&ring_cell(ring_of(shm, peer), step)->step, memory_order_relaxed) < step)
            return false;
    return true;
}

static bool post(struct host_rank *rank, struct pass *pass)
{
    struct shm_collective *shm = &rank->shm;
    const struct call *call = pass->call;
    uint64_t chunk = pass->posted, step = step_of(shm, chunk), turn = shm->turns + chunk;
    if (!all_finished(rank, ring_needs(&shm->writer, step, pass->takes_slots, turn)))
        return false;
    if (pass->takes_slots)
        shm->writer.last_step_in[turn % RING_SLOTS] = step;

    /* A rank reads its own input where it lies, unless that must be scaled first. */
    int me = shm->me;
    bool for_myself = call->premultiplier.present;
    bool only_i_read = me == call->peer && kind_is_to_root(call->kind);
    if (pass->bytes && call_reads(call, me)) {
        if (pass->share) {
            for (int reader = 0; reader < shm->nranks; reader++)
                if (reader != me || for_myself)
                    stage(rank, pass, reader, chunk);
        } else if (!only_i_read || for_myself) {
            stage(rank, pass, me, chunk);
        }
    }
    struct ring_cell *cell = ring_cell(ring_of(shm, me), step);
    cell->signature = call->signature;
    /* Release: the data and the signature come before the step. */
    atomic_store_explicit(&cell->step, step, memory_order_release);
    pass->posted++;
    if (sleepers_exist(rank->sleepers) && (kind_is_from_root(call->kind) || completes_step(shm, step)))
        wake_all(rank);

    /* The next call is likely to be like this one. */
    ring_claim(ring_cell(ring_of(shm, me), step + 1), CACHE_LINE);
    if (pass->takes_slots && !pass->share && pass->bytes <= RING_CLAIM_BYTES && call_reads(call, me))
        ring_claim(posted_for(shm, pass, me, me, chunk + 1), pass->bytes);
    return true;
}

struct rank_span {
    int first, end;
};

/* The ranks whose input this one consumes. */
static inline struct rank_span writers_of(const struct host_rank *rank, const struct pass *pass)
{
    const struct call *call = pass->call;
    if (kind_is_from_root(call->kind))
        return (struct rank_span){call->peer, call->peer + 1};
    return (struct rank_span){0, pass->split || call_writes(call, rank->shm.me) ? rank->shm.nranks : 0};
}

static enum host_progress hear_writers(struct host_rank *rank, struct pass *pass, struct rank_span writers)
{
    struct shm_collective *shm = &rank->shm;
    for (int peer; (peer = writers.first + pass->heard) < writers.end; pass->heard++) {
        if (peer == shm->me)
            continue;
        uint64_t step = step_of(shm, pass->consumed);
        struct ring_cell *cell = ring_cell(ring_of(shm, peer), step);
        /* Acquire: pairs with the release in post(). */
        if (atomic_load_explicit(&cell->step, memory_order_acquire) != step) {
            rank->awaited = peer;
            return PROGRESS_STALLED;
        }
        if (cell->signature != pass->call->signature) {
            diagnose_mismatch(rank->team, peer, pass->call->index);
            return PROGRESS_FAILED;
        }
    }
    pass->heard = 0;
    return PROGRESS_DONE;
}

static inline void deliver(const struct host_rank *rank, const struct pass *pass, char *to, const char *from,
                           size_t bytes)
{
    if (to == from)
        return;
    if (pass->uncached)
        rank->kernels->copy_uncached(to, from, bytes);
    else
        memcpy(to, from, bytes);
}

/* A reduced share overwrites one of its own sources, whose cache lines its owner has just fetched. */
static inline char *reduced_share(const struct shm_collective *shm, const struct pass *pass, int owner, int nranks,
                                  uint64_t chunk)
{
    return posted_for(shm, pass, owner + 1 < nranks ? owner + 1 : 0, owner, chunk);
}

static void reduce_chunk(struct host_rank *rank, const struct pass *pass, uint64_t chunk)
{
    struct shm_collective *shm = &rank->shm;
    const struct call *call = pass->call;
    int me = shm->me, nranks = shm->nranks;
    struct range range = range_of(pass, chunk, me);
    for (int peer = 0; peer < nranks; peer++)
        shm->sources[peer] = posted_for(shm, pass, peer, me, chunk);
    if (!call->premultiplier.present)
        shm->sources[me] = input_for(call, me, range);

    char *mine = call_writes(call, me) ? (char *)call->recv + range.offset : NULL;
    char *theirs = pass->split ? reduced_share(shm, pass, me, nranks, chunk) : NULL;
    rank->kernels->reduce((struct reduction){call->type, call->op, nranks}, shm->sources, nranks, mine ?: theirs,
                          mine ? theirs : NULL, range.bytes / element_bytes(call->type), mine && pass->uncached);
}

static void copy_chunk(struct host_rank *rank, const struct pass *pass, struct rank_span writers, uint64_t chunk)
{
    const struct shm_collective *shm = &rank->shm;
    const struct call *call = pass->call;
    int me = shm->me;
    struct range range = range_of(pass, chunk, me);
    size_t stride = kind_receives_blocks(call->kind) ? call->stride : 0;
    for (int peer = writers.first; peer < writers.end; peer++)
        deliver(rank, pass, (char *)call->recv + peer * stride + range.offset,
                peer == me ? input_for(call, me, range) : posted_for(shm, pass, peer, me, chunk), range.bytes);
}

static void finish_chunk(struct host_rank *rank, struct pass *pass)
{
    struct shm_collective *shm = &rank->shm;
    if (ring_finish(ring_of(shm, shm->me), step_of(shm, pass->collected++), pass->takes_slots))
        wake_all(rank);
}

static enum host_progress consume(struct host_rank *rank, struct pass *pass)
{
    struct shm_collective *shm = &rank->shm;
    struct rank_span writers = writers_of(rank, pass);
    enum host_progress heard = hear_writers(rank, pass, writers);
    if (heard != PROGRESS_DONE)
        return heard;

    uint64_t chunk = pass->consumed++;
    if (pass->bytes && writers.end) {
        if (kind_reduces(pass->call->kind))
            reduce_chunk(rank, pass, chunk);
        else
            copy_chunk(rank, pass, writers, chunk);
    }
    if (pass->split) {
        /* Release: the reduced share comes before the step. */
        atomic_store_explicit(&ring_of(shm, shm->me)->consumed, step_of(shm, chunk), memory_order_release);
        wake_all(rank);
    } else {
        finish_chunk(rank, pass);
    }
    return PROGRESS_MOVED;
}

static bool collect(struct host_rank *rank, struct pass *pass)
{
    struct shm_collective *shm = &rank->shm;
    int me = shm->me, nranks = shm->nranks;
    uint64_t chunk = pass->collected;
    /* Each rank starts at its neighbour, so that they do not all read one cache at once. */
    for (; call_writes(pass->call, me) && pass->fetched < nranks - 1; pass->fetched++) {
        int owner = me + 1 + pass->fetched;
        owner -= owner >= nranks ? nranks : 0;
        /* Acquire: pairs with the release in consume(). */
        if (atomic_load_explicit(&ring_of(shm, owner)->consumed, memory_order_acquire) < step_of(shm, chunk)) {
            rank->awaited = owner;
            return false;
        }
        struct range range = range_of(pass, chunk, owner);
        deliver(rank, pass, (char *)pass->call->recv + range.offset, reduced_share(shm, pass, owner, nranks, chunk),
                range.bytes);
    }
    pass->fetched = 0;
    finish_chunk(rank, pass);
    return true;
}

static enum host_progress advance(struct host_rank *rank, struct pass *pass)
{
    struct shm_collective *shm = &rank->shm;
    uint64_t ahead = rank->team->oversubscribed ? RING_SLOTS : CHUNKS_AHEAD;
    bool moved = pass->posted < MIN(pass->chunks, pass->collected + ahead) && post(rank, pass);
    /* Only a posted chunk is consumed: in place, its output overwrites its input. */
    if (pass->consumed < pass->posted) {
        enum host_progress progress = consume(rank, pass);
        if (progress == PROGRESS_FAILED)
            return progress;
        moved |= progress == PROGRESS_MOVED;
    }
    if (pass->collected < pass->consumed)
        moved |= collect(rank, pass);
    if (pass->collected < pass->chunks)
        return moved ? PROGRESS_MOVED : PROGRESS_STALLED;
    shm->steps += pass->chunks;
    shm->turns += pass->takes_slots ? pass->chunks : 0;
    return PROGRESS_DONE;
}

__attribute__((flatten)) enum host_progress shm_collective_advance(struct host_rank *rank)
{
    return advance(rank, &rank->shm.pass);
}

static bool run(struct host_rank *rank, struct pass pass)
{
    struct host_rank *ranks[] = {rank};
    struct waiter waiter = {ranks, 1};
    for (enum host_progress progress; (progress = advance(rank, &pass)) != PROGRESS_DONE;)
        if (!wait_after_look(&waiter, progress == PROGRESS_MOVED))
            return false;
    wait_reset(&waiter);
    return true;
}

/* Flattened, so that the compiler knows the shape of a call that fits a cell, and leaves out the rest. */
__attribute__((flatten)) bool shm_collective_run(struct host_rank *rank, const struct call *call)
{
    return fits_cell(&rank->shm, call) ? run(rank, pass_in_cell(call)) : run(rank, pass_in_slots(rank, call));
}
