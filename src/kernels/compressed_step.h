/* A step of a compressed program. Messages and scratch hold codes, and only the application's buffers hold values.
 *
 * Every source is rounded to codes before it is used, and so is every result. A rank therefore keeps exactly what it
 * sends, and all ranks get the same bits. */
#pragma once

#include "kernels/codes.h"
#include "kernels/moves.h"
#include "kernels/program.h"

DEVICE bool holds_codes(struct operand operand)
{
    return operand.area >= AREA_SCRATCH;
}

struct compressed_move {
    const struct operand *source_operands, *destination_operands;
    const void *const *sources;
    void *const *destinations;
    int nsources, ndestinations;
};

/* A move has at most one source that holds values. Gives -1 if it has none. */
DEVICE int source_of_values(const struct program_step *step, struct compressed_move move)
{
    int found = -1;
    NO_UNROLL
    for (int s = 0; s < step->nsources; s++)
        found = holds_codes(move.source_operands[s]) ? found : step->gathered ? (int)step->own_at : s;
    return found;
}

DEVICE struct codes compress_source(const struct block *block, const struct program_step *step, const char *piece,
                                    struct block_place place)
{
    const struct work *work = &block->work;
    struct values values;
    FOR_COMMON_SHAPE(work->type, load_values(shape, piece, place, &values));
    if (step->action == ACTION_SCALE) {
        float factor = work->premultiplier.present ? common_element(work->type, block->factor)
                                                   : power_of_two(FLOAT32_BIAS - (int)work->program.headroom)[0];
        FOR_EACH_PAIR(i)
            values.pairs[i] *= factor;
        FOR_COMMON_SHAPE(work->type, round_values(shape, &values));
    }
    return encode(work->type, &values);
}

/* The source of values goes first, while the sums take no registers. */
DEVICE struct codes compressed_result(const struct block *block, const struct program_step *step, struct reduction how,
                                      struct compressed_move move, struct block_place place)
{
    int own = source_of_values(step, move);
    struct codes first =
        own < 0 ? load_codes(move.sources[0], place) : compress_source(block, step, move.sources[own], place);
    if (step->action == ACTION_COPY || step->action == ACTION_SCALE)
        return first;
    struct values sums;
    clear_values(&sums);
    NO_UNROLL
    for (int s = 0; s < move.nsources; s++)
        add_decoded(s == (own < 0 ? 0 : own) ? first : load_codes(move.sources[s], place), &sums);
    if (how.op == OP_AVG)
        FOR_EACH_PAIR(i)
            sums.pairs[i] /= (float)float_divisor(how);
    FOR_COMMON_SHAPE(how.type, round_values(shape, &sums));
    return encode(how.type, &sums);
}

/* Only a move's first destination can hold values. It comes last, so that the messages are on their way. */
DEVICE void store_result(enum element type, struct compressed_move move, struct block_place place, struct codes codes)
{
    bool expands = !holds_codes(move.destination_operands[0]);
    NO_UNROLL
    for (int d = expands; d < move.ndestinations; d++)
        store_codes(move.destinations[d], place, codes);
    if (!expands)
        return;
    struct values values;
    clear_values(&values);
    add_decoded(codes, &values);
    FOR_COMMON_SHAPE(type, store_values(shape, move.destinations[0], place, &values));
}

/* As perform_any. The blocks of all the moves are shared out together, so that short moves go side by side. */
DEVICE void perform_compressed(const struct block *block, const struct program_step *step, struct reduction how,
                               struct moves moves)
{
    const struct operand *operands = step_operands(step);
    int each = (int)compressed_blocks(how.type, longest_move(moves, step->count)) ?: 1;
    NO_UNROLL
    for (int item = (int)(thread_index() - moves.first_thread); item < step->count * each;
         item += (int)(block_threads() - moves.first_thread)) {
        int i = item / each;
        struct block_place place = {item - i * each, compressed_blocks(how.type, moves.lengths[i]), moves.lengths[i]};
        struct compressed_move move = {&operands[i * step->nsources],
                                       &operands[step->count * step->nsources + i * step->ndestinations],
                                       &moves.sources[i * step->nsources],
                                       &moves.destinations[i * step->ndestinations],
                                       step->gathered ? (int)step->gathered : step->nsources,
                                       step->ndestinations};
        if (place.number < place.count)
            store_result(how.type, move, place, compressed_result(block, step, how, move, place));
    }
}
