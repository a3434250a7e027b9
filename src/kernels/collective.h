/* Collectives among ranks that map each other's memory. A block handles the same slice on every rank.
 *
 * There is one algorithm, plan_share: each rank reads its share straight from the inputs that it needs and writes it to
 * the outputs that need it, so every element is reduced once, in rank order. A buffer that peers cannot reach stands in
 * its owner's staging, a piece at a time; that is each rank's own choice. */
#pragma once

#include "kernels/barrier.h"
#include "kernels/moves.h"

DEVICE char *staged_piece(const struct block *block, int rank, int piece)
{
    const struct work *work = &block->work;
    size_t first = (size_t)block->number * work->pieces;
    /* A rank that deals with its own block in place keeps no piece for it. */
    piece -= work->pieces < work->nranks && piece > rank;
    return work->staging + distance_to(work, rank, work->staging_stride) + (first + piece) * work->piece;
}

/* The part of a rank's input that is meant for `receiver`. */
DEVICE char *staged_input(const struct block *block, int rank, int receiver)
{
    enum call_kind kind = block->work.kind;
    return staged_piece(block, rank, kind_sends_blocks(kind) ? receiver : kind_receives_blocks(kind) ? rank : 0);
}

/* The part of a rank's output that comes from `sender`. */
DEVICE char *staged_output(const struct block *block, int rank, int sender)
{
    enum call_kind kind = block->work.kind;
    if (block->work.pieces > block->work.nranks)
        return staged_piece(block, rank, block->work.nranks + sender);
    return staged_piece(block, rank, kind_receives_blocks(kind) ? sender : kind_sends_blocks(kind) ? rank : 0);
}

DEVICE size_t input_offset(const struct block *block, int receiver)
{
    return block->span.at + (kind_sends_blocks(block->work.kind) ? receiver * block->work.stride : 0);
}

DEVICE size_t output_offset(const struct block *block, int sender)
{
    return block->span.at + (kind_receives_blocks(block->work.kind) ? sender * block->work.stride : 0);
}

DEVICE const char *input_of(const struct block *block, int rank, int receiver)
{
    if (block->sends[rank] == STAGED)
        return block->work.reads_own && rank == block->work.rank ? block->work.send + input_offset(block, receiver)
                                                                 : staged_input(block, rank, receiver);
    return address_of(block, block->sends[rank], rank) + input_offset(block, receiver);
}

DEVICE char *output_of(const struct block *block, int rank, int sender)
{
    if (block->recvs[rank] == STAGED)
        return block->work.writes_own && rank == block->work.rank ? block->work.recv + output_offset(block, sender)
                                                                  : staged_output(block, rank, sender);
    return address_of(block, block->recvs[rank], rank) + output_offset(block, sender);
}

DEVICE int rank_after(const struct work *work, int rank, int steps)
{
    return rank + steps - (rank + steps < work->nranks ? 0 : work->nranks);
}

/* These have one result, of which every rank makes a part. */
DEVICE bool kind_is_divided(enum call_kind kind)
{
    return !kind_sends_blocks(kind) && !kind_receives_blocks(kind);
}

DEVICE struct extent share_of(size_t length, int worker, int workers)
{
    size_t part = (size_t)((unsigned)((length - 1) / GRAIN) / (unsigned)workers + 1) * GRAIN;
    size_t at = smaller(worker * part, length);
    return (struct extent){at, smaller(part, length - at)};
}

/* Piece i of what passes through a rank's staging: a block of a buffer that has `blocks`, or else the span. If the rank
 * deals with its `own` share in place, that leaves a gap. */
DEVICE struct extent staged_extent(const struct block *block, int i, bool blocks, bool own)
{
    const struct work *work = &block->work;
    size_t length = block->span.length;
    if (!own || blocks)
        return (struct extent){0, own && i == work->rank ? 0 : length};
    struct extent gap = share_of(length, work->rank, work->nranks);
    return i == 0 ? (struct extent){0, gap.at} : (struct extent){gap.at + gap.length, length - gap.at - gap.length};
}

DEVICE int staged_extents(const struct work *work, bool blocks, bool own)
{
    return blocks ? work->nranks : !own ? 1 : kind_is_divided(work->kind) ? 2 : 0;
}

/* The work that falls to `worker`, which is one of `workers` for the kinds that are divided. */
DEVICE struct step plan_share(struct block *block, int worker, int workers)
{
    const struct work *work = &block->work;
    enum call_kind kind = work->kind;
    int nranks = work->nranks;
    if (kind == CALL_ALL_TO_ALL) {
        FOR_EACH(i, nranks) {
            int peer = rank_after(work, worker, i);
            plan_move(block, i, input_of(block, worker, peer), output_of(block, peer, worker), block->span.length);
        }
        return copies(nranks);
    }

    bool to_all = kind == CALL_ALL_REDUCE || kind == CALL_ALL_GATHER || kind == CALL_BROADCAST;
    int from = kind == CALL_BROADCAST || kind == CALL_SCATTER ? work->root : worker;
    int to = kind == CALL_REDUCE || kind == CALL_GATHER ? work->root : worker;
    int nsources = kind_reduces(kind) ? nranks : 1, ndestinations = to_all ? nranks : 1;
    struct extent share =
        kind_is_divided(kind) ? share_of(block->span.length, worker, workers) : (struct extent){0, block->span.length};
    FOR_EACH(i, nsources) {
        block->sources[i] = input_of(block, kind_reduces(kind) ? i : from, worker) + share.at;
        block->lengths[i] = share.length;
    }
    /* The source's own output comes last, where it can be dropped if the call is in place. */
    FOR_EACH(i, ndestinations)
        block->destinations[i] = output_of(block, to_all ? rank_after(work, from, 1 + i) : to, worker) + share.at;
    return (struct step){1, nsources, ndestinations, .reduces = kind_reduces(kind), .op = work->op};
}

/* Brings the input to the rank's staging, where peers can read it. */
DEVICE struct step plan_input(struct block *block)
{
    const struct work *work = &block->work;
    if (work->send_as != STAGED || (work->task != TASK_COLLECTIVE && work->task != TASK_STAGE_IN))
        return copies(0);
    /* In an all-to-all, only its owner reads an input. */
    bool blocks = kind_sends_blocks(work->kind) && !(work->reads_own && work->kind == CALL_ALL_TO_ALL);
    int count = staged_extents(work, blocks, work->reads_own);
    FOR_EACH(i, count) {
        struct extent part = staged_extent(block, i, blocks, work->reads_own);
        plan_move(block, i, work->send + input_offset(block, i) + part.at, staged_input(block, work->rank, i) + part.at,
                  part.length);
    }
    if (!work->premultiplier.present)
        return copies(count);
    if (is_last_thread())
        block->factor = factor_of(work);
    return (struct step){count, 1, 1, .reduces = true, .op = OP_SUM, .scaled = true};
}

/* Brings the result to the output, unless it was written there, and adds any bias. */
DEVICE struct step plan_output(struct block *block)
{
    const struct work *work = &block->work;
    if (work->recv_as != STAGED || (work->task != TASK_COLLECTIVE && work->task != TASK_STAGE_OUT))
        return copies(0);
    bool blocks = kind_receives_blocks(work->kind);
    int count = staged_extents(work, blocks, work->writes_own);
    FOR_EACH(i, count) {
        struct extent part = staged_extent(block, i, blocks, work->writes_own);
        plan_move(block, i, staged_output(block, work->rank, i) + part.at,
                  work->recv + output_offset(block, i) + part.at, part.length);
    }
    if (!work->bias)
        return copies(count);
    if (is_last_thread())
        block->sources[1] = work->bias + block->span.at;
    return (struct step){1, 2, 1, .reduces = true, .op = OP_SUM};
}

DEVICE bool anyone_stages(const struct block *block)
{
    bool stages = false;
    FOR_EACH(rank, block->work.nranks)
        stages |= block->sends[rank] == STAGED || block->recvs[rank] == STAGED;
    return block_any(stages);
}

DEVICE size_t bytes_after_span(const struct block *block)
{
    return block->end - block->span.at - block->span.length;
}

DEVICE void take_span(struct block *block, size_t skip, size_t most)
{
    size_t at = block->span.at + skip;
    block_sync();
    if (thread_index() == 0)
        block->span = (struct extent){at, smaller(most, block->end - at)};
    block_sync();
}

/* The stream has waited for every peer's request. */
DEVICE bool read_requests(struct block *block)
{
    const struct work *work = &block->work;
    const struct flag *requests = arena_of(block, work->rank)->requests;
    /* What peers wrote before their requests, ahead of the block's reads: its caches may hold older lines. */
    if (work->distant && !kernel_end_publishes() && is_last_thread())
        fence(system);
    bool well = !is_last_thread() || !has_failed(block);
    FOR_EACH(peer, work->nranks) {
        struct flag request = requests[peer];
        request.signature -= request_seal(request.send, request.recv);
        well &= accept_flag(block, peer, peer == work->rank ? own_flag(work) : request);
    }
    return !block_any(!well);
}

/* TASK_COLLECTIVE is all of a round. Ranks that take turns run its parts as separate launches, and the leader
 * does every rank's share. */
DEVICE int count_shares(const struct block *block)
{
    const struct work *work = &block->work;
    if (work->task == TASK_LEAD && block->span.length)
        return kind_is_divided(work->kind) ? 1 : work->nranks;
    return work->task == TASK_COLLECTIVE;
}

/* A module that defines this as OUTLINED compiles a quarter sooner, and takes 2 microseconds longer a call. */
#ifndef STEP
#define STEP DEVICE
#endif

enum { INPUT_STEP = -1 };

STEP struct step plan_step(struct block *block, int number)
{
    const struct work *work = &block->work;
    if (number == INPUT_STEP)
        return plan_input(block);
    if (number == count_shares(block))
        return plan_output(block);
    return plan_share(block, work->task == TASK_LEAD ? number : work->rank, work->task == TASK_LEAD ? 1 : work->nranks);
}

STEP bool barrier_after(struct block *block, int number)
{
    const struct work *work = &block->work;
    if (work->task == TASK_LEAD)
        return number != INPUT_STEP || read_requests(block);
    if (work->task != TASK_COLLECTIVE || number > 0)
        return true;
    bool earlier_writes = work->distant && !kernel_end_publishes();
    return barrier(block, number == INPUT_STEP ? work->stages_in || earlier_writes : work->writes_peers);
}

/* A round's steps are the input, the shares and the output. They are a loop so that the kernel holds one copy of
 * `perform` and of `meet`. */
DEVICE bool run_round(struct block *block)
{
    NO_UNROLL
    for (int number = INPUT_STEP; number <= count_shares(block); number++) {
        struct step step = plan_step(block, number);
        if (step.count)
            perform(block, step);
        if (!barrier_after(block, number))
            return false;
        if (number == INPUT_STEP && bytes_after_span(block) && !anyone_stages(block))
            take_span(block, 0, SIZE_MAX);
    }
    return true;
}

DEVICE enum outcome run_collective(struct block *block)
{
    for (; run_round(block); take_span(block, block->span.length, block->work.piece))
        if (!bytes_after_span(block))
            return OUTCOME_DONE;
    return OUTCOME_FAILED;
}
