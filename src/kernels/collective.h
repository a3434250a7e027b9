/* Collectives among ranks that map each other's memory. A block handles the same slice on every rank.
 *
 * There is one algorithm, plan_share: each rank reads its share straight from the inputs that it needs and writes it to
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
DEVICE bool meet(struct block *block, bool publishes)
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

DEVICE int rank_after(const struct job *job, int rank, int steps)
{
    return rank + steps - (rank + steps < job->nranks ? 0 : job->nranks);
}

/* These have one result, of which every rank makes a part. */
DEVICE bool kind_is_divided(enum call_kind kind)
{
    return !kind_sends_blocks(kind) && !kind_receives_blocks(kind);
}

/* The work that falls to `worker`, which is one of `workers` for the kinds that are divided. */
DEVICE struct work plan_share(struct block *block, int worker, int workers)
{
    const struct job *job = &block->job;
    enum call_kind kind = job->kind;
    int nranks = job->nranks;
    if (kind == CALL_ALL_TO_ALL) {
        FOR_EACH(i, nranks) {
            int peer = rank_after(job, worker, i);
            plan_move(block, i, input_of(block, worker, peer), output_of(block, peer, worker), block->span.length);
        }
        return copies(nranks);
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
    return (struct work){1, nsources, ndestinations, .folds = kind_reduces(kind), .op = job->op};
}

/* A sender reuses an inbox two meetings later. The meeting between shows that the receiver has done with it. */
DEVICE char *inbox(const struct block *block, uint64_t epoch, int receiver, int sender)
{
    return arena_of(block, receiver)->inboxes[block->number][epoch % 2][sender];
}

/* Brings the input to where peers can read it: their inboxes, or the rank's staging. */
DEVICE struct work plan_input(struct block *block)
{
    const struct job *job = &block->job;
    bool pushes = job->task == TASK_PUSH;
    if (pushes ? !job->send : job->send_as != STAGED || (job->task != TASK_MEET && job->task != TASK_STAGE_IN))
        return copies(0);
    bool to_root = job->kind == CALL_REDUCE || job->kind == CALL_GATHER;
    int count = (pushes ? !to_root : kind_sends_blocks(job->kind)) ? job->nranks : 1;
    FOR_EACH(i, count) {
        int peer = to_root ? job->root : i;
        plan_move(block, i, job->send + input_offset(block, peer),
                  pushes ? inbox(block, block->epoch + 1, peer, job->rank) : staged_input(block, job->rank, peer),
                  block->span.length);
    }
    if (!job->premultiplier.present)
        return copies(count);
    if (is_last_thread())
        block->factor = factor_of(job);
    return (struct work){count, 1, 1, .folds = true, .op = OP_SUM, .scaled = true};
}

/* Where the result waits for its bias, which may be the output itself. */
DEVICE char *unbiased_result(const struct block *block)
{
    int rank = block->job.rank;
    return block->job.task == TASK_PUSH ? inbox(block, block->epoch, rank, rank) : staged_output(block, rank, 0);
}

/* Makes the result from what peers have pushed. */
DEVICE struct work plan_unpacking(struct block *block)
{
    const struct job *job = &block->job;
    if (!job->recv)
        return copies(0);
    bool from_root = job->kind == CALL_BROADCAST || job->kind == CALL_SCATTER;
    int count = from_root ? 1 : job->nranks;
    FOR_EACH(i, count)
        plan_move(block, i, inbox(block, block->epoch, job->rank, from_root ? job->root : i),
                  job->bias ? unbiased_result(block) : job->recv + output_offset(block, i), block->span.length);
    return kind_reduces(job->kind) ? (struct work){1, count, 1, .folds = true, .op = job->op} : copies(count);
}

/* Brings the result to the output, unless it was written there. */
DEVICE struct work plan_output(struct block *block)
{
    const struct job *job = &block->job;
    if (job->task == TASK_PUSH ? !job->bias
                               : job->recv_as != STAGED || (job->task != TASK_MEET && job->task != TASK_STAGE_OUT))
        return copies(0);
    int count = kind_receives_blocks(job->kind) ? job->nranks : 1;
    FOR_EACH(i, count)
        plan_move(block, i, job->bias ? unbiased_result(block) : staged_output(block, job->rank, i),
                  job->recv + output_offset(block, i), block->span.length);
    if (!job->bias)
        return copies(count);
    if (is_last_thread())
        block->sources[1] = job->bias + block->span.at;
    return (struct work){1, 2, 1, .folds = true, .op = OP_SUM};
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
    FOR_EACH(peer, job->nranks) {
        struct letter request = requests[peer];
        request.stamp -= request_seal(request.send, request.recv);
        well &= note_letter(block, peer, peer == job->rank ? own_letter(job) : request);
    }
    return !block_any(!well);
}

/* TASK_MEET and TASK_PUSH are all of a round. Ranks that take turns run its parts as separate launches, and the leader
 * does every rank's share. */
DEVICE int count_shares(const struct block *block)
{
    const struct job *job = &block->job;
    if (job->task == TASK_LEAD && block->span.length)
        return kind_is_divided(job->kind) ? 1 : job->nranks;
    return job->task == TASK_MEET || job->task == TASK_PUSH;
}

enum { INPUT_STEP = -1 };

DEVICE struct work plan_step(struct block *block, int step)
{
    const struct job *job = &block->job;
    if (step == INPUT_STEP)
        return plan_input(block);
    if (step == count_shares(block))
        return plan_output(block);
    if (job->task == TASK_PUSH)
        return plan_unpacking(block);
    return plan_share(block, job->task == TASK_LEAD ? step : job->rank, job->task == TASK_LEAD ? 1 : job->nranks);
}

DEVICE bool meet_after(struct block *block, int step)
{
    const struct job *job = &block->job;
    if (job->task == TASK_LEAD)
        return step != INPUT_STEP || read_requests(block);
    if (job->task == TASK_MEET ? step > 0 : job->task != TASK_PUSH || step != INPUT_STEP)
        return true;
    /* What earlier kernels wrote needs no publishing. */
    return meet(block,
                step != INPUT_STEP || job->task == TASK_PUSH || job->send_as == STAGED || job->recv_as == STAGED);
}

/* A round's steps are the input, the shares and the output. They are a loop so that the kernel holds one copy of
 * `perform` and of `meet`, and calls neither. */
DEVICE bool run_round(struct block *block)
{
    NO_UNROLL
    for (int step = INPUT_STEP; step <= count_shares(block); step++) {
        struct work work = plan_step(block, step);
        if (work.count)
            perform(block, work);
        if (!meet_after(block, step))
            return false;
        if (step == INPUT_STEP && bytes_after_span(block) && !anyone_stages(block))
            take_span(block, 0, SIZE_MAX);
    }
    return true;
}

DEVICE enum outcome run_collective(struct block *block)
{
    for (; run_round(block); take_span(block, block->span.length, block->job.piece))
        if (!bytes_after_span(block))
            return OUTCOME_DONE;
    return OUTCOME_FAILED;
}
