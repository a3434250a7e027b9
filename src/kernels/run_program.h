/* Runs a program. Every block runs all of it, on its own piece of each chunk and its own rings. */
#pragma once

#include "kernels/compressed_step.h"
#include "kernels/fifo.h"
#include "kernels/launch.h"
#include "kernels/program.h"

/* Only a module that defines this holds the code for compression. */
#ifndef COMPRESSES
#define COMPRESSES(work) false
#endif

enum { CACHED_BYTES = 3 * LONGEST_STEP };

/* In shared memory. */
struct program_state {
    _Alignas(8) char cached[CACHED_BYTES]; /* the program lies in host memory */
    unsigned cached_from;
    struct program_counter pc;
    bool running;
    char *messages[MOST_PORTS];
};

DEVICE const struct program_step *fetch_step(const struct block *block, struct program_state *state)
{
    const struct work *work = &block->work;
    if (work->inline_transfers)
        return (const struct program_step *)((const char *)block->transfers + state->pc.at);
    unsigned at = state->pc.at, left = work->program.bytes - at;
    if (at < state->cached_from || at + smaller(left, LONGEST_STEP) > state->cached_from + CACHED_BYTES) {
        block_sync();
        COPY_WORDS(state->cached, work->program.steps + at, smaller(left, CACHED_BYTES));
        if (thread_index() == 0)
            state->cached_from = at;
        block_sync();
    }
    return (const struct program_step *)(state->cached + at - state->cached_from);
}

DEVICE size_t piece_offset(const struct block *block, const struct program_state *state)
{
    return state->pc.segment * block->work.program.segment_bytes + block->number * block->work.piece;
}

DEVICE size_t piece_length(const struct block *block, const struct program_state *state, unsigned slice)
{
    const struct work *work = &block->work;
    return smaller(work->piece, work->bytes - smaller(work->bytes, piece_offset(block, state) + slice * work->stride));
}

DEVICE size_t bytes_in_message(const struct work *work, size_t bytes)
{
    return COMPRESSES(work) ? compressed_piece_bytes(work->type, bytes) : bytes;
}

DEVICE char *locate(const struct block *block, const struct program_state *state, struct operand operand)
{
    const struct work *work = &block->work;
    size_t pitch = bytes_in_message(work, work->piece);
    if (operand.area >= AREA_FIRST_PORT)
        return state->messages[operand.area - AREA_FIRST_PORT] + operand.place * pitch;
    size_t track = block->number * TRACKS + state->pc.segment % TRACKS;
    if (operand.area == AREA_SCRATCH)
        return work->staging + (track * work->program.scratch_chunks + operand.place) * pitch;
    const char *buffer = operand.area == AREA_INPUT ? work->send : operand.area == AREA_BIAS ? work->bias : work->recv;
    return (char *)buffer + piece_offset(block, state) + operand.place * work->stride;
}

/* Waits for a message, or for room for one. False if the wait has failed. */
DEVICE bool open_port(struct block *block, struct program_state *state, const struct port *port)
{
    const struct fifo_end *end = &port->fifo;
    struct fifo_cursor *cursor = &block->cursors[port->number];
    *cursor = end->cursors[block->number];
    state->messages[port->number] = fifo_slot(end, block->number, cursor->slots);
    return fifo_await(block, end, cursor, 1, block->work.signature, block->work.index, &(struct message_flag){0, 0});
}

DEVICE void close_port(struct block *block, const struct program_state *state, const struct port *port)
{
    const struct work *work = &block->work;
    const struct fifo_end *end = &port->fifo;
    struct fifo_cursor *cursor = &block->cursors[port->number];
    if (end->sends) {
        size_t bytes = (port->nchunks - 1) * bytes_in_message(work, work->piece);
        bytes += bytes_in_message(work, bytes ? work->piece : piece_length(block, state, port->last_slice));
        publish(block);
        fifo_post(block, end, cursor, 1, (struct message_flag){work->signature, payload_in_slots(bytes, work->blocks)});
    } else {
        fifo_release(block, end, cursor, 1);
    }
    end->cursors[block->number] = *cursor;
}

/* Returns where the sources' addresses are. */
DEVICE const void **locate_operands(struct block *block, const struct program_state *state,
                                    const struct program_step *step)
{
    const struct operand *operands = step_operands(step);
    int nsources = step->count * step->nsources;
    FOR_EACH(i, nsources + step->count * step->ndestinations) {
        if (i < nsources)
            block->sources[i] = locate(block, state, operands[i]);
        else
            block->destinations[i - nsources] = locate(block, state, operands[i]);
        if (i < step->count)
            block->lengths[i] = piece_length(block, state, operands[i * step->nsources].slice);
    }
    if (!step->gathered)
        return block->sources;
    /* The lists lie just before the scratch, since one may be as long as the team. */
    const void **list = (const void **)block->work.staging - (size_t)(block->number + 1) * block->work.team_size;
    FOR_EACH(i, (int)step->gathered)
        list[i] = locate(block, state, gathered_source(step, i));
    return list;
}

DEVICE struct reduction reduction_for(const struct work *work, enum action action)
{
    if (action == ACTION_SCALE && !work->premultiplier.present)
        return (struct reduction){work->type, OP_AVG, 1 << work->program.headroom, 0};
    bool sums = action > ACTION_COMPLETE || (action == ACTION_REDUCE && work->op == OP_AVG);
    return (struct reduction){work->type, sums ? OP_SUM : work->op, work->team_size, work->program.headroom};
}

DEVICE enum outcome run_program(struct block *block)
{
    SHARED(struct program_state, state);
    const struct work *work = &block->work;
    if (thread_index() == 0) {
        state->cached_from = ~0U;
        state->pc = (struct program_counter){0};
        state->running = true;
        block->factor = work->premultiplier.present ? factor_of(work) : 0;
    }
    block_sync();
    for (bool first = true; state->running; first = false) {
        const struct program_step *step = fetch_step(block, state);
        const struct port *ports = step_ports(step);
        bool well = !(first && is_last_thread() && has_failed(block));
        FOR_EACH_APART(i, step->nports)
            well = well && (!ports[i].opens || open_port(block, state, &ports[i]));
        if (block_any(!well))
            return OUTCOME_FAILED;
        struct step moves = {step->count, step->gathered ? (int)step->gathered : step->nsources, step->ndestinations,
                             .reduces = step->action != ACTION_COPY,
                             .scaled = step->action == ACTION_SCALE && work->premultiplier.present};
        struct reduction how = reduction_for(work, step->action);
        const void **sources = locate_operands(block, state, step);
        if (COMPRESSES(work) && step->action != ACTION_ADD_BIAS)
            perform_compressed(block, step, how, sources);
        else
            perform_with(block, moves, how, sources);
        FOR_EACH_APART(i, step->nports)
            if (ports[i].closes)
                close_port(block, state, &ports[i]);
        block_sync();
        if (thread_index() == 0)
            state->running = program_advance(&state->pc, step, work->program.bytes, work->program.nsegments);
        block_sync();
    }
    return OUTCOME_DONE;
}
