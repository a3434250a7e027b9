/* Collectives among ranks that map each other's memory. A block handles the same slice on every rank.
 *
 * There is one algorithm, do_share: each rank reads its share straight from the inputs that it needs and writes it to
 * the outputs that need it, so every element is reduced once, in rank order. A buffer that peers cannot reach stands in
 * its owner's staging, a piece at a time; that is each rank's own choice. Small calls are pushed instead, which takes
 * one meeting rather than two. */
#pragma once

#include "kernels/block.h"

/* Bytes of the call, counted within one rank's block where a buffer has several. */
struct span {
    size_t at, length;
};

DEVICE struct span slice_of(const struct block *block)
{
    size_t at = smaller(block->number * block->job.slice, block->job.bytes);
    return (struct span){at, smaller(block->job.slice, block->job.bytes - at)};
}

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
    return job->staging + rank * job->staging_stride + (first + piece) * job->piece;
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

DEVICE size_t input_offset(const struct job *job, int receiver, struct span span)
{
    return span.at + (kind_sends_blocks(job->kind) ? receiver * job->stride : 0);
}

DEVICE size_t output_offset(const struct job *job, int sender, struct span span)
{
    return span.at + (kind_receives_blocks(job->kind) ? sender * job->stride : 0);
}

DEVICE const char *input_of(const struct block *block, int rank, int receiver, struct span span)
{
    if (block->sends[rank] == STAGED)
        return staged_input(block, rank, receiver);
    return address_of(block, block->sends[rank], rank) + input_offset(&block->job, receiver, span);
}

DEVICE char *output_of(const struct block *block, int rank, int sender, struct span span)
{
    if (block->recvs[rank] == STAGED)
        return staged_output(block, rank, sender);
    return address_of(block, block->recvs[rank], rank) + output_offset(&block->job, sender, span);
}

/* Folds the block's first sources into its first destinations. */
OUTLINED void reduce(const struct block *block, enum reduce_op op, int nsources, int ndestinations, size_t offset, size_t bytes)
{
    const struct job *job = &block->job;
    struct operands operands = {block->sources, block->destinations, nsources, ndestinations, offset};
    size_t count = bytes >> __builtin_ctz(element_bytes(job->type));
    combine((struct reduction){job->type, op, job->nranks, 0}, operands, count, all_threads());
}

/* These have one result, of which every rank makes a part. */
DEVICE bool kind_is_divided(enum call_kind kind)
{
    return !kind_sends_blocks(kind) && !kind_receives_blocks(kind);
}

/* Does the work that falls to `worker`, which is one of `workers` for the kinds that are divided. */
OUTLINED void do_share(struct block *block, int worker, int workers, struct span span)
{
    const struct job *job = &block->job;
    enum call_kind kind = job->kind;
    int nranks = job->nranks;
    if (kind == CALL_ALL_TO_ALL) {
        FOR_EACH(i, nranks) {
            int peer = (worker + i) % nranks;
            plan_move(block, i, input_of(block, worker, peer, span), output_of(block, peer, worker, span), span.length);
        }
        make_moves(block, nranks, false);
        return;
    }

    bool to_all = kind == CALL_ALL_REDUCE || kind == CALL_ALL_GATHER || kind == CALL_BROADCAST;
    int from = kind == CALL_BROADCAST || kind == CALL_SCATTER ? job->root : worker;
    int to = kind == CALL_REDUCE || kind == CALL_GATHER ? job->root : worker;
    struct operands operands = {block->sources, block->destinations, kind_reduces(kind) ? nranks : 1,
                                to_all ? nranks : 1, 0};
    FOR_EACH(i, operands.nsources)
        block->sources[i] = input_of(block, kind_reduces(kind) ? i : from, worker, span);
    /* The source's own output comes last, where it can be dropped if the call is in place. */
    FOR_EACH(i, operands.ndestinations)
        block->destinations[i] = output_of(block, to_all ? (from + 1 + i) % nranks : to, worker, span);
    block_sync();

    size_t length = span.length;
    if (kind_is_divided(kind)) {
        size_t part = (size_t)((unsigned)((length - 1) / GRAIN) / (unsigned)workers + 1) * GRAIN;
        operands.offset = smaller(worker * part, length);
        length = smaller(part, length - operands.offset);
    }
    if (!kind_reduces(kind))
        operands.ndestinations -= block->destinations[operands.ndestinations - 1] == block->sources[0];
    if (length && kind_reduces(kind))
        reduce(block, job->op, nranks, operands.ndestinations, operands.offset, length);
    else if (length && operands.ndestinations)
        combine_copy(operands, length, all_threads());
    block_sync();
}

OUTLINED void stage_in(struct block *block, struct span span)
{
    const struct job *job = &block->job;
    int count = kind_sends_blocks(job->kind) ? job->nranks : 1;
    FOR_EACH(i, count)
        plan_move(block, i, job->send + input_offset(job, i, span), staged_input(block, job->rank, i), span.length);
    make_moves(block, count, job->premultiplier.present);
}

/* The bias may be the output itself. */
DEVICE void add_bias(struct block *block, const char *result, struct span span)
{
    if (thread_index() == 0) {
        plan_move(block, 0, result, block->job.recv + span.at, 0);
        block->sources[1] = block->job.bias + span.at;
    }
    block_sync();
    reduce(block, OP_SUM, 2, 1, 0, span.length);
    block_sync();
}

OUTLINED void stage_out(struct block *block, struct span span)
{
    const struct job *job = &block->job;
    if (job->bias) {
        add_bias(block, staged_output(block, job->rank, 0), span);
        return;
    }
    int count = kind_receives_blocks(job->kind) ? job->nranks : 1;
    FOR_EACH(i, count)
        plan_move(block, i, staged_output(block, job->rank, i), job->recv + output_offset(job, i, span), span.length);
    make_moves(block, count, false);
}

DEVICE bool anyone_stages(const struct block *block)
{
    bool stages = false;
    FOR_EACH(rank, block->job.nranks)
        stages |= block->sends[rank] == STAGED || block->recvs[rank] == STAGED;
    return block_any(stages);
}

DEVICE bool run_meet(struct block *block)
{
    const struct job *job = &block->job;
    struct span left = slice_of(block);
    while (left.length) {
        struct span span = {left.at, smaller(left.length, job->piece)};
        if (job->send_as == STAGED)
            stage_in(block, span);
        /* What earlier kernels wrote needs no publishing. */
        if (!meet(block, job->send_as == STAGED || job->recv_as == STAGED))
            return false;
        if (left.length > span.length && !anyone_stages(block))
            span = left;
        do_share(block, job->rank, job->nranks, span);
        if (!meet(block, true))
            return false;
        if (job->recv_as == STAGED)
            stage_out(block, span);
        left = (struct span){left.at + span.length, left.length - span.length};
    }
    return true;
}

/* The stream has waited for every peer's request, so this rank does the work of all. */
DEVICE bool run_lead(struct block *block)
{
    const struct job *job = &block->job;
    bool well = true;
    FOR_EACH(peer, job->nranks)
        well &= note_letter(block, peer, peer == job->rank ? own_letter(job) : arena_of(block, job->rank)->requests[peer]);
    if (block_any(!well))
        return false;
    struct span span = slice_of(block);
    int workers = !span.length ? 0 : kind_is_divided(job->kind) ? 1 : job->nranks;
    NO_UNROLL
    for (int worker = 0; worker < workers; worker++)
        do_share(block, worker, 1, span);
    return true;
}

/* A sender reuses an inbox two meetings later. The meeting between shows that the receiver has done with it. */
DEVICE char *inbox(const struct block *block, uint64_t epoch, int receiver, int sender)
{
    return arena_of(block, receiver)->inboxes[block->number][epoch % 2][sender];
}

DEVICE bool run_push(struct block *block)
{
    const struct job *job = &block->job;
    struct span span = slice_of(block);
    uint64_t epoch = block->epoch + 1;
    bool to_root = job->kind == CALL_REDUCE || job->kind == CALL_GATHER;
    if (job->send) {
        int count = to_root ? 1 : job->nranks;
        FOR_EACH(i, count) {
            int peer = to_root ? job->root : i;
            plan_move(block, i, job->send + input_offset(job, peer, span), inbox(block, epoch, peer, job->rank),
                      span.length);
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
                  job->bias ? own_inbox : job->recv + output_offset(job, i, span), span.length);
    if (!kind_reduces(job->kind)) {
        make_moves(block, count, false);
        return true;
    }
    block_sync();
    reduce(block, job->op, count, 1, 0, span.length);
    if (job->bias) {
        block_sync();
        add_bias(block, own_inbox, span);
    }
    return true;
}
