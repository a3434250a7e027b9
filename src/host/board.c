#include "comm/diagnose.h"
#include "host/rank.h"
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { CHUNKS_AHEAD = 4 };

static size_t slot_bytes(int nranks)
{
    return MAX(128 * KIB, (size_t)nranks * 4 * CACHE_LINE);
}

size_t board_bytes(int nranks)
{
    return nranks * ring_bytes(slot_bytes(nranks));
}

ncclResult_t board_open(struct host_rank *rank, void *memory)
{
    int nranks = rank->team->nranks;
    long cache = sysconf(_SC_LEVEL3_CACHE_SIZE);
    rank->board = (struct board){
        .memory = memory,
        .nranks = nranks,
        .slot_bytes = slot_bytes(nranks),
        .uncached_from = MAX((cache > 0 ? (size_t)cache : 32 * MIB) / nranks, MIB),
        .sources = calloc(nranks, sizeof(void *)),
    };
    return rank->board.sources ? ncclSuccess : fail_errno("cannot allocate a list of %d ranks", nranks);
}

void board_close(struct board *board)
{
    free((void *)board->sources);
}

static inline struct ring *ring_of(const struct board *board, int rank)
{
    return (struct ring *)(board->memory + rank * ring_bytes(board->slot_bytes));
}

static inline uint64_t step_of(const struct board *board, uint64_t chunk)
{
    return board->steps + chunk + 1;
}

/* Where `writer` puts what `reader` needs. Writing is cheapest on lines that a core has just read, so two ranks trade
 * places on every other lap of the ring; in a split reduction the lines come back to their writer anyway. More ranks
 * must not trade: one in a mismatched call could overwrite what a reader takes without hearing from it. */
static inline char *posted_for(const struct board *board, int writer, int reader, uint64_t chunk)
{
    if (!board->takes_slots)
        return ring_notice(ring_of(board, writer), step_of(board, chunk))->data + reader * board->share;
    uint64_t turn = board->turns + chunk;
    int owner = writer, place = reader;
    if (board->nranks == 2 && turn / RING_SLOTS % 2 && !board->split) {
        owner = 1 - writer;
        place = 1 - reader;
    }
    return ring_slot(ring_of(board, owner), board->slot_bytes, turn) + place * board->share;
}

struct range {
    size_t offset, bytes;
};

/* The part of a block that a chunk covers; in a split reduction, the part that `owner` reduces. */
static inline struct range range_of(const struct board *board, uint64_t chunk, int owner)
{
    size_t offset = MIN(chunk * board->chunk + (board->split ? owner * board->share : 0), board->bytes);
    return (struct range){offset, MIN(board->split ? board->share : board->chunk, board->bytes - offset)};
}

/* The part of my input that `reader` needs. */
static inline const char *input_for(const struct call *call, int reader, struct range range)
{
    return (const char *)call->send + (kind_sends_blocks(call->kind) ? reader * call->stride : 0) + range.offset;
}

static void wake_all(struct host_rank *rank)
{
    sleepers_wake(rank->sleepers, 0, rank->team->nranks, &rank->team->bell);
}

/* Splitting a reduction saves each rank from reading all the inputs, and costs a second meeting: far more of one when
 * ranks must take turns on the processors. */
static bool worth_splitting(const struct team *team, const struct call *call, size_t bytes)
{
    if (call->kind != CALL_ALL_REDUCE && (call->kind != CALL_REDUCE || team->nranks == 2))
        return false;
    return bytes * (team->nranks - 1) > (team->crowded ? 64 * KIB : 8 * KIB);
}

void board_start(struct host_rank *rank, const struct call *call)
{
    struct board *board = &rank->board;
    const struct team *team = rank->team;
    size_t bytes = call_bytes(call);
    bool split = worth_splitting(team, call, bytes);
    size_t shares = split || kind_sends_blocks(call->kind) ? team->nranks : 1;
    size_t share = split ? round_up(divide_up(bytes, shares), CACHE_LINE) : bytes;

    board->chunks = 1;
    if (share * shares > 16 * KIB) {
        /* Several chunks let one rank's copy overlap another's, unless they take turns anyway. */
        size_t wanted = team->crowded ? share : MAX(round_up(share / CHUNKS_AHEAD, CACHE_LINE), 16 * KIB);
        size_t most = MIN(wanted, board->slot_bytes / shares / CACHE_LINE * CACHE_LINE);
        board->chunks = divide_up(share, most);
        share = MIN(share, most);
    }
    board->call = call;
    board->bytes = bytes;
    board->split = split;
    board->chunk = split ? share * shares : share;
    board->share = shares > 1 ? share : 0;
    board->takes_slots = share * shares > NOTICE_BYTES;
    board->uncached = bytes * (kind_receives_blocks(call->kind) ? team->nranks : 1) >= board->uncached_from;
    board->posted = board->combined = board->collected = 0;
    board->heard = board->fetched = 0;
}

static bool all_finished(struct host_rank *rank, uint64_t steps)
{
    struct board *board = &rank->board;
    if (board->writer.finished >= steps)
        return true;
    uint64_t least = UINT64_MAX;
    for (int peer = 0; peer < board->nranks; peer++) {
        /* Acquire: the peer's use of the memory comes before we overwrite it. */
        uint64_t finished = atomic_load_explicit(&ring_of(board, peer)->finished, memory_order_acquire);
        if (finished < steps) {
            rank->awaited = peer;
            return false;
        }
        least = MIN(least, finished);
    }
    board->writer.finished = least;
    return true;
}

static void stage(struct host_rank *rank, int reader, uint64_t chunk)
{
    const struct board *board = &rank->board;
    const struct call *call = board->call;
    const struct premultiplier *factor = &call->premultiplier;
    struct range range = range_of(board, chunk, reader);
    char *to = posted_for(board, rank->team->rank, reader, chunk);
    if (factor->present)
        rank->kernels->scale(call->type, input_for(call, reader, range), factor->address ?: &factor->bits, to,
                             range.bytes / element_bytes(call->type));
    else
        memcpy(to, input_for(call, reader, range), range.bytes);
}

static bool post(struct host_rank *rank)
{
    struct board *board = &rank->board;
    const struct call *call = board->call;
    uint64_t chunk = board->posted, step = step_of(board, chunk), turn = board->turns + chunk;
    if (!all_finished(rank, ring_needs(&board->writer, step, board->takes_slots, turn)))
        return false;
    if (board->takes_slots)
        board->writer.last_step_in[turn % RING_SLOTS] = step;

    /* A rank reads its own input where it lies, unless that must be scaled first. */
    int me = rank->team->rank;
    bool for_myself = call->premultiplier.present;
    bool only_i_read = me == call->peer && (call->kind == CALL_REDUCE || call->kind == CALL_GATHER);
    if (board->bytes && call_reads(call, me)) {
        if (board->share) {
            for (int reader = 0; reader < rank->team->nranks; reader++)
                if (reader != me || for_myself)
                    stage(rank, reader, chunk);
        } else if (!only_i_read || for_myself) {
            stage(rank, me, chunk);
        }
    }
    struct notice *notice = ring_notice(ring_of(board, me), step);
    notice->detail = call->stamp;
    /* Release: the data and the stamp come before the step. */
    atomic_store_explicit(&notice->step, step, memory_order_release);
    board->posted++;
    wake_all(rank);

    /* The next call is likely to be like this one. */
    ring_claim(ring_notice(ring_of(board, me), step + 1), CACHE_LINE);
    if (board->takes_slots && !board->share && board->bytes <= RING_CLAIM_BYTES && call_reads(call, me))
        ring_claim(posted_for(board, me, me, chunk + 1), board->bytes);
    return true;
}

struct rank_span {
    int first, end;
};

/* The ranks whose input this one combines. */
static inline struct rank_span writers_of(const struct host_rank *rank)
{
    const struct call *call = rank->board.call;
    if (call->kind == CALL_BROADCAST || call->kind == CALL_SCATTER)
        return (struct rank_span){call->peer, call->peer + 1};
    return (struct rank_span){0, rank->board.split || call_writes(call, rank->team->rank) ? rank->team->nranks : 0};
}

static enum progress hear_writers(struct host_rank *rank, struct rank_span writers)
{
    struct board *board = &rank->board;
    for (int peer; (peer = writers.first + board->heard) < writers.end; board->heard++) {
        if (peer == rank->team->rank)
            continue;
        uint64_t step = step_of(board, board->combined);
        struct notice *notice = ring_notice(ring_of(board, peer), step);
        /* Acquire: pairs with the release in post(). */
        if (atomic_load_explicit(&notice->step, memory_order_acquire) != step) {
            rank->awaited = peer;
            return PROGRESS_STALLED;
        }
        if (notice->detail != board->call->stamp) {
            diagnose_mismatch(rank->team, peer, board->call->index);
            return PROGRESS_FAILED;
        }
    }
    board->heard = 0;
    return PROGRESS_DONE;
}

static inline void deliver(const struct host_rank *rank, char *to, const char *from, size_t bytes)
{
    if (to == from)
        return;
    if (rank->board.uncached)
        rank->kernels->copy_uncached(to, from, bytes);
    else
        memcpy(to, from, bytes);
}

/* A reduced share overwrites one of its own sources, whose cache lines its owner has just fetched. */
static inline char *reduced_share(const struct board *board, int owner, int nranks, uint64_t chunk)
{
    return posted_for(board, owner + 1 < nranks ? owner + 1 : 0, owner, chunk);
}

static void reduce_chunk(struct host_rank *rank, uint64_t chunk)
{
    struct board *board = &rank->board;
    const struct call *call = board->call;
    int me = rank->team->rank, nranks = rank->team->nranks;
    struct range range = range_of(board, chunk, me);
    for (int peer = 0; peer < nranks; peer++)
        board->sources[peer] = posted_for(board, peer, me, chunk);
    if (!call->premultiplier.present)
        board->sources[me] = input_for(call, me, range);

    char *mine = call_writes(call, me) ? (char *)call->recv + range.offset : NULL;
    char *theirs = board->split ? reduced_share(board, me, nranks, chunk) : NULL;
    rank->kernels->reduce((struct reduction){call->type, call->op, nranks}, board->sources, nranks, mine ?: theirs,
                          mine ? theirs : NULL, range.bytes / element_bytes(call->type), mine && board->uncached);
}

static void copy_chunk(struct host_rank *rank, struct rank_span writers, uint64_t chunk)
{
    const struct board *board = &rank->board;
    const struct call *call = board->call;
    int me = rank->team->rank;
    struct range range = range_of(board, chunk, me);
    size_t stride = kind_receives_blocks(call->kind) ? call->stride : 0;
    for (int peer = writers.first; peer < writers.end; peer++)
        deliver(rank, (char *)call->recv + peer * stride + range.offset,
                peer == me ? input_for(call, me, range) : posted_for(board, peer, me, chunk), range.bytes);
}

static void finish_chunk(struct host_rank *rank)
{
    struct board *board = &rank->board;
    /* Release: our use of this step's slots comes before their reuse. */
    atomic_store_explicit(&ring_of(board, rank->team->rank)->finished, step_of(board, board->collected++),
                          memory_order_release);
    wake_all(rank);
}

static enum progress combine(struct host_rank *rank)
{
    struct board *board = &rank->board;
    struct rank_span writers = writers_of(rank);
    enum progress heard = hear_writers(rank, writers);
    if (heard != PROGRESS_DONE)
        return heard;

    uint64_t chunk = board->combined++;
    if (board->bytes && writers.end) {
        if (kind_reduces(board->call->kind))
            reduce_chunk(rank, chunk);
        else
            copy_chunk(rank, writers, chunk);
    }
    if (board->split) {
        /* Release: the reduced share comes before the step. */
        atomic_store_explicit(&ring_of(board, rank->team->rank)->combined, step_of(board, chunk), memory_order_release);
        wake_all(rank);
    } else {
        finish_chunk(rank);
    }
    return PROGRESS_MOVED;
}

static bool collect(struct host_rank *rank)
{
    struct board *board = &rank->board;
    int me = rank->team->rank, nranks = rank->team->nranks;
    uint64_t chunk = board->collected;
    /* Each rank starts at its neighbour, so that they do not all read one cache at once. */
    for (; call_writes(board->call, me) && board->fetched < nranks - 1; board->fetched++) {
        int owner = me + 1 + board->fetched;
        owner -= owner >= nranks ? nranks : 0;
        /* Acquire: pairs with the release in combine(). */
        if (atomic_load_explicit(&ring_of(board, owner)->combined, memory_order_acquire) < step_of(board, chunk)) {
            rank->awaited = owner;
            return false;
        }
        struct range range = range_of(board, chunk, owner);
        deliver(rank, (char *)board->call->recv + range.offset, reduced_share(board, owner, nranks, chunk),
                range.bytes);
    }
    board->fetched = 0;
    finish_chunk(rank);
    return true;
}

enum progress board_advance(struct host_rank *rank)
{
    struct board *board = &rank->board;
    uint64_t ahead = rank->team->crowded ? RING_SLOTS : CHUNKS_AHEAD;
    bool moved = board->posted < MIN(board->chunks, board->collected + ahead) && post(rank);
    /* Only a posted chunk is combined: in place, its output overwrites its input. */
    if (board->combined < board->posted) {
        enum progress progress = combine(rank);
        if (progress == PROGRESS_FAILED)
            return progress;
        moved |= progress == PROGRESS_MOVED;
    }
    if (board->collected < board->combined)
        moved |= collect(rank);
    if (board->collected < board->chunks)
        return moved ? PROGRESS_MOVED : PROGRESS_STALLED;
    board->steps += board->chunks;
    board->turns += board->takes_slots ? board->chunks : 0;
    return PROGRESS_DONE;
}
