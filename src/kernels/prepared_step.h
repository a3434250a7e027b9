/* One wave makes a program's step ready for the others: it takes the next slots of the step's FIFOs, and works out all
 * its addresses. It waits for no peer and touches no data, so it may run ahead. */
#pragma once

#include "kernels/common_sum.h"
#include "kernels/fifo.h"
#include "kernels/launch.h"
#include "kernels/program.h"

/* Only a module that defines this holds the code for compression. */
#ifndef COMPRESSES
#define COMPRESSES(work) false
#endif

enum { STEPS_IN_FLIGHT = 4, CACHED_BYTES = 3 * LONGEST_STEP };

_Static_assert(MOST_MOVES >= STEPS_IN_FLIGHT * MOST_OPERANDS, "each prepared step has a part of the block's moves");

struct prepared_step {
    struct fifo_cursor cursors[MOST_PORTS]; /* of each of its ports, before that port's message */
    _Alignas(8) char copy[LONGEST_STEP];
    unsigned segment;
    struct program_counter next;
    bool is_last, next_is_cached, suits_tiles;
};

/* In shared memory. */
struct program_state {
    struct prepared_step steps[STEPS_IN_FLIGHT];
    _Alignas(8) char cached[CACHED_BYTES]; /* the program lies in host memory */
    unsigned cached_from;
    char *messages[MOST_PORTS];
};

DEVICE const struct program_step *step_of(const struct prepared_step *prepared)
{
    return (const struct program_step *)prepared->copy;
}

/* The whole block does this, so that the reads overlap. */
DEVICE void cache_steps(const struct work *work, struct program_state *state, unsigned from)
{
    COPY_WORDS(state->cached, work->program.steps + from, smaller(work->program.bytes - from, CACHED_BYTES));
    if (thread_index() == 0)
        state->cached_from = from;
    block_sync();
}

DEVICE bool is_cached(const struct work *work, const struct program_state *state, unsigned at)
{
    return work->inline_transfers ||
           (at >= state->cached_from &&
            at + smaller(work->program.bytes - at, LONGEST_STEP) <= state->cached_from + CACHED_BYTES);
}

DEVICE size_t piece_offset(const struct block *block, unsigned segment)
{
    return segment * block->work.program.segment_bytes + block->number * block->work.piece;
}

DEVICE size_t piece_length(const struct block *block, unsigned segment, unsigned slice)
{
    const struct work *work = &block->work;
    return smaller(work->piece,
                   work->bytes - smaller(work->bytes, piece_offset(block, segment) + slice * work->stride));
}

DEVICE size_t bytes_in_message(const struct work *work, size_t bytes)
{
    return COMPRESSES(work) ? compressed_piece_bytes(work->type, bytes) : bytes;
}

DEVICE char *locate(const struct block *block, const struct program_state *state, unsigned segment,
                    struct operand operand)
{
    const struct work *work = &block->work;
    size_t pitch = bytes_in_message(work, work->piece);
    if (operand.area >= AREA_FIRST_PORT)
        return state->messages[operand.area - AREA_FIRST_PORT] + operand.place * pitch;
    size_t track = block->number * TRACKS + segment % TRACKS;
    if (operand.area == AREA_SCRATCH)
        return work->staging + (track * work->program.scratch_chunks + operand.place) * pitch;
    const char *buffer = operand.area == AREA_INPUT ? work->send : operand.area == AREA_BIAS ? work->bias : work->recv;
    return (char *)buffer + piece_offset(block, segment) + operand.place * work->stride;
}

/* The lists lie just before the scratch, since one may be as long as the team. */
DEVICE const void **gathered_list(const struct block *block)
{
    return (const void **)block->work.staging - (size_t)(block->number + 1) * block->work.team_size;
}

/* A block has one list, so all its threads make it just before the step is performed. */
DEVICE void list_gathered(const struct block *block, const struct program_state *state,
                          const struct prepared_step *prepared)
{
    const struct program_step *step = step_of(prepared);
    if (!step->gathered)
        return;
    FOR_EACH(i, (int)step->gathered)
        gathered_list(block)[i] = locate(block, state, prepared->segment, gathered_source(step, i));
    block_sync();
}

DEVICE void take_slot(struct block *block, struct program_state *state, const struct port *port)
{
    struct fifo_cursor *kept = &port->fifo.cursors[block->number];
    struct fifo_cursor cursor = {kept->messages, kept->slots, .freed = kept->freed};
    kept->messages = cursor.messages + 1;
    kept->slots = cursor.slots + 1;
    block->cursors[port->number] = cursor;
    state->messages[port->number] = fifo_slot(&port->fifo, block->number, cursor.slots);
}

#define FOR_EACH_IN_WAVE(i, count) NO_UNROLL for (int(i) = (int)lane_index(); (i) < (count); (i) += (int)wave_lanes())

DEVICE void locate_operands(struct block *block, struct program_state *state, unsigned place)
{
    struct prepared_step *prepared = &state->steps[place];
    const struct program_step *step = step_of(prepared);
    const struct operand *operands = step_operands(step);
    int nsources = step->count * step->nsources;
    unsigned first = place * MOST_OPERANDS;
    size_t odd_bits = 0;
    FOR_EACH_IN_WAVE(i, nsources + step->count * step->ndestinations) {
        char *address = locate(block, state, prepared->segment, operands[i]);
        if (i < nsources)
            block->sources[first + i] = address;
        else
            block->destinations[first + i - nsources] = address;
        if (i < step->count)
            odd_bits |= block->lengths[first + i] =
                piece_length(block, prepared->segment, operands[i * step->nsources].slice);
        odd_bits |= (uintptr_t)address;
    }
    if (odd_bits % 16)
        prepared->suits_tiles = false;
}

DEVICE void prepare_step(struct block *block, struct program_state *state, unsigned place, struct program_counter pc)
{
    const struct work *work = &block->work;
    struct prepared_step *prepared = &state->steps[place];
    const void *start =
        work->inline_transfers ? (const char *)block->transfers + pc.at : state->cached + (pc.at - state->cached_from);
    const struct program_step *step = start;
    FOR_EACH_IN_WAVE(i, step->nports) {
        const struct port *port = &step_ports(step)[i];
        if (port->opens)
            take_slot(block, state, port);
        prepared->cursors[i] = block->cursors[port->number];
    }
    FOR_EACH_IN_WAVE(word, (int)step_bytes(step) / 8)
        ((uint64_t *)prepared->copy)[word] = ((const uint64_t *)start)[word];
    if (lane_index() == 0) {
        prepared->segment = pc.segment;
        prepared->suits_tiles =
            !step->gathered && !(step->action == ACTION_COMPLETE && needs_division(work->op, work->team_size));
        prepared->is_last = !program_advance(&pc, step, work->program.bytes, work->program.nsegments);
        prepared->next = pc;
        prepared->next_is_cached = is_cached(work, state, pc.at);
    }
    wave_sync(all_lanes());
    locate_operands(block, state, place);
}
