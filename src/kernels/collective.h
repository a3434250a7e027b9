/* Collectives among ranks that map each other's memory. A block handles the same slice on every rank.
 *
 * There is one algorithm, do_share: each rank reads its share straight from the inputs that it needs and writes it to
 * the outputs that need it, so every element is reduced once, in rank order. A buffer that peers cannot reach stands in
 * its owner's staging, a piece at a time; that is each rank's own choice. Small calls are pushed instead, which takes
 * one meeting rather than two. */
#pragma once

#include "kernels/block.h"

DEVICE bool note_letter(struct block *block, int peer, struct letter letter)
{
    block->sends[peer] = letter.send;
    block->recvs[peer] = letter.recv;
    bool agrees = letter_text(letter.stamp ^ block->job.stamp) == 0;
    if (!agrees)
        report_mismatch(block, peer, block->job.index);
    return agrees;
}

DEVICE struct letter own_letter(const struct job *job)
{
    return (struct letter){job->stamp, job->send_as, job->recv_as};
}

DEVICE bool await_letter(const struct block *block, int peer, uint64_t epoch, struct letter *letter)
{
    const struct letter *box = &desk_of(block, block->job.rank)->meetings[epoch % 2][peer];
    uint64_t polls = 0;
    bool failed, arrived;
    do {
        failed = has_failed(block);
        arrived = collect(box, epoch, letter);
    } while (!arrived && !failed && keep_waiting(block, &polls, peer, epoch));
    end_waiting(block, &polls);
    return arrived && !failed;
}

/* A barrier with every peer, which learns their buffers and checks that they are in the same call. `publishes` is for a
 * block that has touched memory which peers use next. */
OUTLINED bool meet(struct block *block, bool publishes)
{
    const struct job *job = &block->job;
    uint64_t epoch = block->epoch + 1;
    if (thread_index() == 0)
        desk_of(block, job->rank)->epoch = epoch;
    block_sync();
    FOR_EACH(peer, job->nranks) {
        if (peer == job->rank)
            continue;
        if (publishes)
            publish(block);
        post(&desk_of(block, peer)->meetings[epoch % 2][job->rank], epoch, own_letter(job));
    }
    bool well = true;
    FOR_EACH(peer, job->nranks) {
        struct letter letter = own_letter(job);
        well = well && (peer == job->rank || await_letter(block, peer, epoch, &letter));
        well = well && note_letter(block, peer, letter);
    }
    if (thread_index() == 0)
        block->epoch = epoch;
    return !block_any(!well);
}

DEVICE char *staged_piece(const struct block *block, int rank, int piece)
{
    const struct job *job = &block->job;
    size_t first = block->number * staged_pieces(job->kind, job->nranks);
    return job->staging + distance_to(job, rank, job->staging_stride) + (first + piece) * job->piece;
}

/* The part of a rank's input that is meant for `receiver`. */
DEVICE char *staged_input(const struct block *block, int rank, int receiver)
{
    enum call_kind kind = block->job.kind;
    return staged_piece(block, rank, kind_sends_blocks(kind) ? receiver : kind_receives_blocks(kind) ? rank : 0);
}

/* The part of a rank's output that comes from `sender`. */
DEVICE char *staged_output(const struct block *block, int rank, int sender)
{
    enum call_kind kind = block->job.kind;
    if (kind == CALL_ALL_TO_ALL)
        return staged_piece(block, rank, block->job.nranks + sender);
    return staged_piece(block, rank, kind_receives_blocks(kind) ? sender : kind_sends_blocks(kind) ? rank : 0);
}

DEVICE size_t input_offset(const struct block *block, int receiver)
{
    return block->span.at + (kind_sends_blocks(block->job.kind) ? receiver * block->job.stride : 0);
}

DEVICE size_t output_offset(const struct block *block, int sender)
{
    return block->span.at + (kind_receives_blocks(block->job.kind) ? sender * block->job.stride : 0);
}

DEVICE const char *input_of(const struct block *block, int rank, int receiver)
{
    if (block->sends[rank] == STAGED)
        return staged_input(block, rank, receiver);
    return address_of(block, block->sends[rank], rank) + input_offset(block, receiver);
}

DEVICE char *output_of(const struct block *block, int rank, int sender)
{
    if (block->recvs[rank] == STAGED)
        return staged_output(block, rank, sender);
    return address_of(block, block->recvs[rank], rank) + output_offset(block, sender);
}

/* Folds the block's first sources into its first destinations. */
OUTLINED void reduce(const struct block *block, enum reduce_op op, int nsources, int ndestinations, size_t bytes)
{
    const struct job *job = &block->job;
    struct operands operands = {block->sources, block->destinations, nsources, ndestinations, 0};
    size_t count = bytes >> __builtin_ctz(element_bytes(job->type));
    combine((struct reduction){job->type, op, job->nranks, 0}, operands, count, all_threads());
}

DEVICE int rank_after(const struct job *job, int rank, int steps)
{
    return rank + steps - (rank + steps < job->nranks ? 0 : job->nranks);
}

/* These have one result, of which every rank makes a part. */
DEVICE bool kind_is_divided(enum call_kind kind)
{
    return !kind_sends_blocks(kind) && !kind_receives_blocks(kind);
}

/* Does the work that falls to `worker`, which is one of `workers` for the kinds that are divided. */
DEVICE void do_share(struct block *block, int worker, int workers)
{
    const struct job *job = &block->job;
    enum call_kind kind = job->kind;
    int nranks = job->nranks;
    if (kind == CALL_ALL_TO_ALL) {
        FOR_EACH(i, nranks) {
            int peer = rank_after(job, worker, i);
            plan_move(block, i, input_of(block, worker, peer), output_of(block, peer, worker), block->span.length);
        }
        make_moves(block, nranks, false);
        return;
    }

    bool to_all = kind == CALL_ALL_REDUCE || kind == CALL_ALL_GATHER || kind == CALL_BROADCAST;
    int from = kind == CALL_BROADCAST || kind == CALL_SCATTER ? job->root : worker;
    int to = kind == CALL_REDUCE || kind == CALL_GATHER ? job->root : worker;
    int nsources = kind_reduces(kind) ? nranks : 1, ndestinations = to_all ? nranks : 1;
    size_t at = 0, length = block->span.length;
    if (kind_is_divided(kind)) {
        size_t part = (size_t)((unsigned)((length - 1) / GRAIN) / (unsigned)workers + 1) * GRAIN;
        at = smaller(worker * part, length);
        length = smaller(part, length - at);
    }
    FOR_EACH(i, nsources) {
        block->sources[i] = input_of(block, kind_reduces(kind) ? i : from, worker) + at;
        block->lengths[i] = length;
    }
    /* The source's own output comes last, where it can be dropped if the call is in place. */
    FOR_EACH(i, ndestinations)
        block->destinations[i] = output_of(block, to_all ? rank_after(job, from, 1 + i) : to, worker) + at;
    block_sync();
    if (kind_reduces(kind))
        reduce(block, job->op, nsources, ndestinations, length);
    else if ((ndestinations -= block->destinations[ndestinations - 1] == block->sources[0]))
        move_all(block, 1, ndestinations, false);
    block_sync();
}

DEVICE void stage_in(struct block *block)
{
    const struct job *job = &block->job;
    int count = kind_sends_blocks(job->kind) ? job->nranks : 1;
    FOR_EACH(i, count)
        plan_move(block, i, job->send + input_offset(block, i), staged_input(block, job->rank, i), block->span.length);
    make_moves(block, count, job->premultiplier.present);
}

/* The bias may be the output itself. */
DEVICE void add_bias(struct block *block, const char *result)
{
    if (thread_index() == 0) {
        plan_move(block, 0, result, block->job.recv + block->span.at, 0);
        block->sources[1] = block->job.bias + block->span.at;
    }
    block_sync();
    reduce(block, OP_SUM, 2, 1, block->span.length);
    block_sync();
}

DEVICE void stage_out(struct block *block)
{
    const struct job *job = &block->job;
    if (job->bias) {
        add_bias(block, staged_output(block, job->rank, 0));
        return;
    }
    int count = kind_receives_blocks(job->kind) ? job->nranks : 1;
    FOR_EACH(i, count)
        plan_move(block, i, staged_output(block, job->rank, i), job->recv + output_offset(block, i),
                  block->span.length);
    make_moves(block, count, false);
}

DEVICE bool anyone_stages(const struct block *block)
{
    bool stages = false;
    FOR_EACH(rank, block->job.nranks)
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
        block->span = (struct span){at, smaller(most, block->end - at)};
    block_sync();
}

/* The stream has waited for every peer's request. */
DEVICE bool read_requests(struct block *block)
{
    const struct job *job = &block->job;
    const struct letter *requests = arena_of(block, job->rank)->requests;
    bool well = !is_last_thread() || !has_failed(block);
    FOR_EACH(peer, job->nranks)
        well &= note_letter(block, peer, peer == job->rank ? own_letter(job) : requests[peer]);
    return !block_any(!well);
}

/* TASK_MEET is all of a round. Ranks that take turns run its parts as separate launches, and the leader does every
 * rank's share. */
DEVICE bool run_round(struct block *block)
{
    const struct job *job = &block->job;
    if (job->send_as == STAGED && (job->task == TASK_MEET || job->task == TASK_STAGE_IN))
        stage_in(block);
    /* What earlier kernels wrote needs no publishing. */
    if (job->task == TASK_MEET && !meet(block, job->send_as == STAGED || job->recv_as == STAGED))
        return false;
    if (job->task == TASK_LEAD && !read_requests(block))
        return false;
    if (bytes_after_span(block) && !anyone_stages(block))
        take_span(block, 0, SIZE_MAX);

    int shares = job->task == TASK_MEET;
    if (job->task == TASK_LEAD && block->span.length)
        shares = kind_is_divided(job->kind) ? 1 : job->nranks;
    NO_UNROLL
    for (int i = 0; i < shares; i++)
        do_share(block, job->task == TASK_LEAD ? i : job->rank, job->task == TASK_LEAD ? 1 : job->nranks);

    if (job->task == TASK_MEET && !meet(block, true))
        return false;
    if (job->recv_as == STAGED && (job->task == TASK_MEET || job->task == TASK_STAGE_OUT))
        stage_out(block);
    return true;
}

DEVICE bool run_rounds(struct block *block)
{
    for (; run_round(block); take_span(block, block->span.length, block->job.piece))
        if (!bytes_after_span(block))
            return true;
    return false;
}

/* A sender reuses an inbox two meetings later. The meeting between shows that the receiver has done with it. */
DEVICE char *inbox(const struct block *block, uint64_t epoch, int receiver, int sender)
{
    return arena_of(block, receiver)->inboxes[block->number][epoch % 2][sender];
}

DEVICE bool run_push(struct block *block)
{
    const struct job *job = &block->job;
    uint64_t epoch = block->epoch + 1;
    bool to_root = job->kind == CALL_REDUCE || job->kind == CALL_GATHER;
    if (job->send) {
        int count = to_root ? 1 : job->nranks;
        FOR_EACH(i, count) {
            int peer = to_root ? job->root : i;
            plan_move(block, i, job->send + input_offset(block, peer), inbox(block, epoch, peer, job->rank),
                      block->span.length);
        }
        make_moves(block, count, job->premultiplier.present);
    }
    if (!meet(block, true))
        return false;
    if (!job->recv)
        return true;

    bool from_root = job->kind == CALL_BROADCAST || job->kind == CALL_SCATTER;
    int count = from_root ? 1 : job->nranks;
    char *own_inbox = inbox(block, epoch, job->rank, job->rank);
    FOR_EACH(i, count)
        plan_move(block, i, inbox(block, epoch, job->rank, from_root ? job->root : i),
                  job->bias ? own_inbox : job->recv + output_offset(block, i), block->span.length);
    if (!kind_reduces(job->kind)) {
        make_moves(block, count, false);
        return true;
    }
    block_sync();
    reduce(block, job->op, count, 1, block->span.length);
    if (job->bias) {
        block_sync();
        add_bias(block, own_inbox);
    }
    return true;
}

DEVICE enum outcome run_collective(struct block *block)
{
    return (block->job.task == TASK_PUSH ? run_push(block) : run_rounds(block)) ? OUTCOME_DONE : OUTCOME_FAILED;
}
