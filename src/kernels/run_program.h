/* Runs a program. Every block runs all of it, on its own piece of each chunk and its own rings.
 *
 * A step is prepared, opened, performed and closed. Only the third of those moves data, and the others take as long as
 * moving 64 KiB. So between two barriers, the first wave prepares one step and opens another, the second closes one,
 * and the rest perform one. The first waits for a peer only once all earlier steps are closed, so the ranks wait for
 * each other just as if they took one step at a time. */
#pragma once

#include "kernels/compressed_step.h"
#include "kernels/prepared_step.h"

/* False is always safe. A lone segment's next message has seldom come, and to look in host memory takes longer than a
 * short step does. */
DEVICE bool can_open_at_once(const struct block *block, const struct fifo_end *end, struct fifo_cursor *cursor)
{
    struct message_flag flag;
    if (end->sends)
        return fifo_room(block, end, cursor, 1);
    return block->work.program.nsegments > 1 && fifo_peek(block, end, cursor, &flag) &&
           flag.signature == flag_value(block->work.signature);
}

/* Each lane sees to one port. Returns whether its message has come, or there is room for it. With `waits`, false means
 * that the wait has failed. */
DEVICE bool open_ports(const struct block *block, struct prepared_step *prepared, bool waits)
{
    unsigned i = lane_index() % MOST_PORTS;
    const struct port *port = &step_ports(step_of(prepared))[i];
    struct fifo_cursor *cursor = &prepared->cursors[i];
    bool opens = lane_index() < step_of(prepared)->nports && port->opens;
    uint32_t freed = opens ? cursor->freed : 0;
    struct fifo_wait wait = fifo_wait_for(1, block->work.signature, block->work.index);
    if (opens && !waits)
        wait.found = can_open_at_once(block, &port->fifo, cursor);
    /* Where lanes go in step, one that left the loop could not say that its wait had ended until the others' had. */
    for (bool goes_on = opens; waits && wave_any(goes_on);)
        goes_on = goes_on && fifo_poll(block, &port->fifo, cursor, &wait);
    if (opens && cursor->freed != freed)
        port->fifo.cursors[block->number].freed = cursor->freed;
    return !opens || wait.found;
}

DEVICE void close_ports(const struct block *block, struct prepared_step *prepared)
{
    const struct work *work = &block->work;
    unsigned i = lane_index();
    if (i >= step_of(prepared)->nports)
        return;
    const struct port *port = &step_ports(step_of(prepared))[i];
    if (port->closes && !port->fifo.sends)
        fifo_release(block, &port->fifo, &prepared->cursors[i], 1);
    if (port->closes && port->fifo.sends) {
        size_t bytes = (port->nchunks - 1) * bytes_in_message(work, work->piece);
        bytes += bytes_in_message(work, bytes ? work->piece : piece_length(block, prepared->segment, port->last_slice));
        publish(block);
        fifo_post(block, &port->fifo, &prepared->cursors[i], 1,
                  (struct message_flag){work->signature, payload_in_slots(bytes, work->blocks)});
    }
}

DEVICE bool is_preparer(void)
{
    return thread_index() < wave_lanes();
}

DEVICE bool is_closer(void)
{
    return thread_index() / wave_lanes() == (block_threads() > wave_lanes());
}

/* In a block of few waves, the first two do their share of the moves as well. */
DEVICE unsigned first_mover(void)
{
    return block_threads() >= 4 * wave_lanes() ? 2 * wave_lanes() : 0;
}

DEVICE struct reduction reduction_for(const struct work *work, enum action action)
{
    if (action == ACTION_SCALE && !work->premultiplier.present)
        return (struct reduction){work->type, OP_AVG, 1 << work->program.headroom, 0};
    bool sums = action > ACTION_COMPLETE || (action == ACTION_REDUCE && work->op == OP_AVG);
    return (struct reduction){work->type, sums ? OP_SUM : work->op, work->team_size, work->program.headroom};
}

DEVICE void perform_step(const struct block *block, const struct program_state *state, unsigned place)
{
    const struct work *work = &block->work;
    const struct prepared_step *prepared = &state->steps[place];
    const struct program_step *step = step_of(prepared);
    struct step shape = {step->count, step->gathered ? (int)step->gathered : step->nsources, step->ndestinations,
                         .reduces = step->action != ACTION_COPY,
                         .scaled = step->action == ACTION_SCALE && work->premultiplier.present};
    struct reduction how = reduction_for(work, step->action);
    unsigned first = place * MOST_OPERANDS;
    struct moves moves = {block->sources + first, block->destinations + first, block->lengths + first, first_mover()};
    if (HAS_TILES && prepared->suits_tiles) {
        perform_tiled(block, shape, how, moves);
        return;
    }
    if (step->gathered)
        moves.sources = gathered_list(block);
    if (COMPRESSES(work) && step->action != ACTION_ADD_BIAS)
        perform_compressed(block, step, how, moves);
    else
        perform_any(block, shape, how, moves);
}

/* How far a block has got. It is one word, since the moves need the other registers. */
struct pipeline {
    unsigned next : 8;     /* the place of the first step that is not open */
    unsigned ready : 8;    /* so many are prepared from there on */
    unsigned performs : 1; /* the latest open step has yet to be performed */
    unsigned closes : 1;   /* the latest performed step has yet to be closed */
};

DEVICE unsigned place_after(unsigned place, int distance)
{
    return (place + distance) % STEPS_IN_FLIGHT;
}

/* Short steps must not be held up by the preparing. So it gets ahead while the block waits for a peer, and lets the
 * very first step go by. */
DEVICE bool should_prepare(struct pipeline now)
{
    return now.performs ? now.ready < 2 : now.closes;
}

DEVICE enum outcome run_program(struct block *block)
{
    SHARED(struct program_state, state);
    const struct work *work = &block->work;
    if (!work->inline_transfers)
        cache_steps(work, state, 0);
    if (is_last_thread())
        block->factor = work->premultiplier.present ? factor_of(work) : 0;
    if (is_preparer())
        prepare_step(block, state, 0, (struct program_counter){0});
    if (block_any(is_last_thread() && has_failed(block)))
        return OUTCOME_FAILED;
    for (struct pipeline now = {.ready = 1};;) {
        if (now.closes && is_closer())
            close_ports(block, &state->steps[place_after(now.next, -1 - now.performs)]);
        if (!now.ready && !now.performs)
            return OUTCOME_DONE;
        const struct prepared_step *latest = &state->steps[place_after(now.next, now.ready - 1)];
        bool prepares = should_prepare(now) && !latest->is_last, is_open = now.ready;
        if (prepares && !latest->next_is_cached)
            cache_steps(work, state, latest->next.at);
        if (prepares && is_preparer())
            prepare_step(block, state, place_after(now.next, now.ready), latest->next);
        /* The closing goes first, since its fence would queue behind polls of host memory. */
        if (now.closes && !now.performs)
            block_sync();
        if (is_open && is_preparer())
            is_open = open_ports(block, &state->steps[now.next], !now.performs);
        now.ready += prepares;
        if (now.performs)
            list_gathered(block, state, &state->steps[place_after(now.next, -1)]);
        if (now.performs && thread_index() >= first_mover())
            perform_step(block, state, place_after(now.next, -1));
        is_open = !block_any(!is_open);
        if (!is_open && !now.performs)
            return OUTCOME_FAILED;
        now = (struct pipeline){place_after(now.next, is_open), now.ready - is_open, is_open, now.performs};
    }
}
