/* Short sends and receives of whole vectors, one to a channel. Each channel has blocks of its own, so a block may
 * simply wait. Most of a short kernel's time goes on fetching its instructions, and this one has few. */
#include "kernels/fifo.h"
#include "kernels/launch.h"
#include "kernels/moves.h"

enum { VECTORS_AT_ONCE = 4 };

/* False if the wait has failed. */
DEVICE bool plan_piece(struct block *block, const struct p2p_work *transfer, struct fifo_cursor *cursor, size_t at,
                       size_t left)
{
    const struct fifo_end *end = &transfer->fifo;
    char *buffer = transfer->buffer + at, *slot = fifo_slot(end, block->number, cursor->slots);
    if (transfer->as != STAGED) {
        plan_move(block, 0, (const char *)transfer->as + at, buffer, left);
        return true;
    }
    size_t piece = smaller(left, (size_t)end->longest_run * end->slot_bytes);
    struct fifo_wait wait = fifo_wait_for(fifo_slots_for(end, piece), transfer->signature, transfer->index);
    while (fifo_poll(block, end, cursor, &wait))
        ;
    size_t slots = wait.found;
    if (end->sends)
        plan_move(block, 0, buffer, slot, smaller(piece, slots * end->slot_bytes));
    else
        plan_move(block, 0, slot, buffer, smaller(left, (uint32_t)wait.flag.payload));
    return slots;
}

DEVICE void copy_vectors(char *to, const char *from, unsigned bytes)
{
    unsigned row = block_threads() * sizeof(vector16);
    NO_UNROLL
    for (unsigned at = thread_index() * sizeof(vector16); at < bytes; at += VECTORS_AT_ONCE * row) {
        vector16 vectors[VECTORS_AT_ONCE];
        UNROLL
        for (unsigned i = 0; i < VECTORS_AT_ONCE; i++)
            vectors[i] = at + i * row < bytes ? load16(from + (at + i * row)) : (vector16){0};
        UNROLL
        for (unsigned i = 0; i < VECTORS_AT_ONCE; i++)
            if (at + i * row < bytes)
                store16(to + (at + i * row), vectors[i]);
    }
}

DEVICE enum outcome run_task(struct block *block)
{
    const struct p2p_work *transfer = &block->transfers[block_index() / block->work.rings];
    const struct fifo_end *end = &transfer->fifo;
    if (block->number >= transfer->blocks)
        return OUTCOME_DONE;
    size_t start = block->number * transfer->slice, length = smaller(transfer->slice, transfer->bytes - start),
           moved = 0;
    bool leads = thread_index() == 0, signals = leads && transfer->as == STAGED;
    struct fifo_cursor cursor = {0};
    if (signals)
        cursor = end->cursors[block->number];
    do {
        if (block_any(leads ? !plan_piece(block, transfer, &cursor, start + moved, length - moved)
                            : is_last_thread() && has_failed(block)))
            return OUTCOME_FAILED;
        size_t bytes = block->lengths[0];
        copy_vectors(block->destinations[0], block->sources[0], bytes);
        block_sync();
        if (signals && end->sends)
            fifo_post_piece(block, transfer, &cursor, moved, bytes);
        else if (signals)
            fifo_release(block, end, &cursor, fifo_slots_for(end, bytes));
        moved += bytes;
    } while (moved < length);
    if (signals)
        end->cursors[block->number] = cursor;
    return OUTCOME_DONE;
}

KERNEL(run_short_p2p, struct p2p_launch, args)
{
    run_launch(&args->launch, args->transfers, false, block_index() % args->launch.work.rings);
}
