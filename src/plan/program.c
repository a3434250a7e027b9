/* A round's receives, its reduction and the next round's sends become one step where they can, so that data passes from
 * FIFO to FIFO. That reduces chunk i of a span before chunk i + 1 has been sent, which the checker proves harmless. */
#include "plan/program.h"
#include <stdio.h>
#include <stdlib.h>

_Static_assert(MOST_PORTS == 2 * FANOUT, "a beat has one round's receives and the next one's sends");

/* Less than this is not worth a message of its own, another block, or another track. */
static const size_t MESSAGE_BYTES = 32 * KIB, BLOCK_BYTES = 8 * KIB, TRACK_BYTES = 512 * KIB;
enum { VECTOR_BYTES = 16, WAVE_BYTES = 512 };

struct move {
    struct program_step shape;
    bool follows; /* it must not run beside the move before it */
    struct operand sources[FANOUT + 1], destinations[FANOUT + 1];
};

struct compiler {
    const struct program_key *key;
    fifo_connector *connect;
    void *context;
    ncclResult_t result;
    FILE *out;

    /* Of the beat in hand. */
    struct move *moves;
    size_t nmoves, capacity;
    struct port ports[MOST_PORTS];
    uint32_t used[MOST_PORTS]; /* chunks */
};

/* The chunks from `from` up to `to` of each of a round's spans. */
struct part {
    const struct round *round;
    int from, to;
};

/* An all-reduce scales into its output. */
static size_t scratch_chunks(const struct plan *plan, bool scaled)
{
    return plan->inbox_chunks + plan->work_chunks + (scaled && plan->kind != CALL_ALL_REDUCE ? plan->nchunks : 0);
}

static struct operand user_chunk(const struct plan *plan, enum operand_area area, int chunk)
{
    if (kind_is_sliced(plan->kind))
        return (struct operand){chunk, chunk, area};
    bool one_each = area == AREA_INPUT ? kind_sends_blocks(plan->kind) : kind_receives_blocks(plan->kind);
    return (struct operand){0, !one_each ? 0 : plan->order ? plan->order[chunk] : chunk, area};
}

static struct operand chunk_in(const struct program_key *key, enum buffer buffer, int chunk)
{
    const struct plan *plan = key->plan;
    uint32_t slice = kind_is_sliced(plan->kind) ? chunk : 0;
    if (buffer == BUFFER_WORK)
        return (struct operand){slice, plan->inbox_chunks + chunk, AREA_SCRATCH};
    if (buffer == BUFFER_INPUT && key->scaled && plan->kind != CALL_ALL_REDUCE)
        return (struct operand){slice, scratch_chunks(plan, false) + chunk, AREA_SCRATCH};
    return user_chunk(plan, buffer == BUFFER_INPUT && !key->scaled ? AREA_INPUT : AREA_OUTPUT, chunk);
}

static struct operand chunk_of(const struct compiler *compiler, const struct span *span, int i)
{
    struct operand operand = chunk_in(compiler->key, span->buffer, span_chunk(span, i));
    if (span->buffer == BUFFER_INBOX)
        return (struct operand){operand.slice, span->slot * span->count + i, AREA_SCRATCH};
    return operand;
}

static struct move *add_move(struct compiler *compiler, enum action action, struct operand from, struct operand to)
{
    static _Thread_local struct move discarded;
    struct move *move = &discarded;
    if (compiler->nmoves == compiler->capacity) {
        struct move *moves = reallocarray(compiler->moves, 2 * compiler->capacity + FANOUT, sizeof *moves);
        compiler->result = moves ? compiler->result : fail_errno("cannot allocate the steps of a plan");
        compiler->capacity += moves ? compiler->capacity + FANOUT : 0;
        compiler->moves = moves ?: compiler->moves;
    }
    if (compiler->nmoves < compiler->capacity)
        move = &compiler->moves[compiler->nmoves++];
    *move = (struct move){{action, .nsources = 1, .ndestinations = 1}, false, {from}, {to}};
    return move;
}

/* Chunk i of a transfer, within its message. */
static struct operand in_message(struct compiler *compiler, struct part part, bool sends, int transfer, int i)
{
    const struct transfer *whole = &(sends ? part.round->sends : part.round->recvs)[transfer];
    int number = transfer + (sends ? FANOUT : 0);
    struct port *port = &compiler->ports[number];
    if (i == part.from) {
        *port = (struct port){.nchunks = MIN(part.to, whole->span.count) - part.from, .number = number};
        compiler->used[number] = 0;
        compiler->result = compiler->result ?: compiler->connect(compiler->context, whole->peer, sends, &port->fifo);
    }
    port->last_slice = chunk_of(compiler, &whole->span, i).slice;
    return (struct operand){port->last_slice, i - part.from, AREA_FIRST_PORT + number};
}

static int longest_span(const struct round *round)
{
    int longest = 1;
    for (int i = 0; i < round->nsends; i++)
        longest = MAX(longest, round->sends[i].span.count);
    for (int i = 0; i < round->nrecvs; i++)
        longest = MAX(longest, round->recvs[i].span.count);
    return longest;
}

/* Whether all that a round reduces arrives in that round. */
static bool reduces_arrivals(const struct round *round)
{
    int arrivals = 0;
    for (int i = 0; i < round->nrecvs; i++)
        arrivals += round->recvs[i].span.buffer == BUFFER_INBOX;
    return round->reduce.nsources > 1 && arrivals == round->reduce.nsources - 1;
}

static void add_reduction(struct compiler *compiler, struct part part, int i)
{
    const struct round *round = part.round;
    const struct reduce_step *reduce = &round->reduce;
    struct operand own = chunk_of(compiler, &reduce->own, i);
    struct move *move = add_move(compiler, reduce->completes ? ACTION_COMPLETE : ACTION_REDUCE, own,
                                 chunk_of(compiler, &reduce->out, i));
    if (!reduces_arrivals(round)) {
        move->sources[move->shape.nsources++] = (struct operand){reduce->out.count, i, AREA_SCRATCH};
        move->shape.gathered = reduce->nsources;
        move->shape.own_at = reduce->own_at;
        move->follows = true;
        return;
    }
    move->shape.nsources = reduce->nsources;
    move->sources[reduce->own_at] = own;
    for (int r = 0; r < round->nrecvs; r++) {
        int slot = round->recvs[r].span.slot;
        if (round->recvs[r].span.buffer == BUFFER_INBOX)
            move->sources[slot + (slot >= reduce->own_at)] = in_message(compiler, part, false, r, i);
    }
}

static void end_part(struct compiler *compiler, struct part part)
{
    const struct round *round = part.round;
    bool fused = reduces_arrivals(round), last = part.to >= longest_span(round);
    for (int r = 0; r < round->nrecvs; r++) {
        const struct span *span = &round->recvs[r].span;
        for (int i = part.from; i < MIN(part.to, span->count) && !(fused && span->buffer == BUFFER_INBOX); i++)
            add_move(compiler, ACTION_COPY, in_message(compiler, part, false, r, i), chunk_of(compiler, span, i));
    }
    int count = round->reduce.nsources && (fused || last) ? round->reduce.out.count : 0;
    for (int i = fused ? part.from : 0; i < (fused ? MIN(part.to, count) : count); i++)
        add_reduction(compiler, part, i);
    for (const struct copy *copy = round->copies; last && copy < round->copies + round->ncopies; copy++)
        for (int i = 0; i < copy->to.count; i++)
            add_move(compiler, ACTION_COPY, chunk_of(compiler, &copy->from, i), chunk_of(compiler, &copy->to, i))
                ->follows = i == 0;
}

static bool same_chunk(struct operand a, struct operand b)
{
    return a.area == b.area && a.place == b.place;
}

/* The beat's last move that has the chunk in hand, or NULL. */
static struct move *find_holder(struct compiler *compiler, size_t first_send, struct operand chunk)
{
    for (size_t i = compiler->nmoves; i--;)
        if (same_chunk(chunk, i < first_send ? compiler->moves[i].destinations[0] : compiler->moves[i].sources[0]))
            return &compiler->moves[i];
    return NULL;
}

static void start_part(struct compiler *compiler, struct part part)
{
    size_t first_send = compiler->nmoves;
    for (int s = 0; s < part.round->nsends; s++) {
        const struct span *span = &part.round->sends[s].span;
        int end = MIN(part.to, span->count);
        for (int i = part.from; i < end; i++) {
            struct operand from = chunk_of(compiler, span, i), to = in_message(compiler, part, true, s, i);
            struct move *holder = end == part.from + 1 ? find_holder(compiler, first_send, from) : NULL;
            bool first = compiler->nmoves == first_send;
            if (holder)
                holder->destinations[holder->shape.ndestinations++] = to;
            else
                add_move(compiler, ACTION_COPY, from, to)->follows = first;
        }
    }
}

static bool may_join(const struct move *first, const struct move *move)
{
    const struct program_step *a = &first->shape, *b = &move->shape;
    return !move->follows && !a->gathered && a->action == b->action && a->nsources == b->nsources &&
           a->ndestinations == b->ndestinations &&
           (move - first + 1) * MAX(a->nsources, a->ndestinations) <= MOST_OPERANDS;
}

static void write_step(struct compiler *compiler, const struct move *moves, int count, bool ends_beat)
{
    struct program_step step = count ? moves->shape : (struct program_step){0};
    struct operand operands[2 * MOST_OPERANDS];
    int noperands = 0;
    for (int i = 0; i < count * step.nsources; i++)
        operands[noperands++] = moves[i / step.nsources].sources[i % step.nsources];
    for (int i = 0; i < count * step.ndestinations; i++)
        operands[noperands++] = moves[i / step.ndestinations].destinations[i % step.ndestinations];

    uint32_t uses[MOST_PORTS] = {0};
    struct port ports[MOST_PORTS];
    for (int i = 0; i < noperands; i++)
        if (operands[i].area >= AREA_FIRST_PORT)
            uses[operands[i].area - AREA_FIRST_PORT]++;
    for (int number = 0; number < MOST_PORTS; number++) {
        if (!uses[number])
            continue;
        struct port *port = &ports[step.nports++];
        *port = compiler->ports[number];
        port->opens = compiler->used[number] == 0;
        port->closes = (compiler->used[number] += uses[number]) == port->nchunks;
    }
    step.count = count;
    step.ends_beat = ends_beat;
    fwrite(&step, sizeof step, 1, compiler->out);
    fwrite(ports, sizeof *ports, step.nports, compiler->out);
    fwrite(operands, sizeof *operands, noperands, compiler->out);
}

static void write_beat(struct compiler *compiler)
{
    size_t first = 0;
    do {
        size_t end = MIN(first + 1, compiler->nmoves);
        while (end < compiler->nmoves && may_join(&compiler->moves[first], &compiler->moves[end]))
            end++;
        write_step(compiler, end ? &compiler->moves[first] : NULL, (int)(end - first), end == compiler->nmoves);
        first = end;
    } while (first < compiler->nmoves);
    compiler->nmoves = 0;
}

static void write_rounds(struct compiler *compiler)
{
    const struct program_key *key = compiler->key;
    const struct plan *plan = key->plan;
    for (int chunk = 0; key->scaled && chunk < plan->nchunks; chunk++)
        add_move(compiler, ACTION_SCALE, user_chunk(plan, AREA_INPUT, chunk), chunk_in(key, BUFFER_INPUT, chunk));
    struct round round;
    bool started = false;
    for (int k = 0; k < plan->nrounds && compiler->result == ncclSuccess; k += 1 + round.skip) {
        plan_round(plan, &key->role, k, &round);
        int longest = round_is_idle(&round) ? 0 : longest_span(&round), each = key->packed ? longest : 1;
        for (int from = 0; from < longest; from += each, started = true) {
            struct part part = {&round, from, from + each};
            start_part(compiler, part);
            write_beat(compiler);
            end_part(compiler, part);
        }
    }
    if (!started)
        write_beat(compiler);
    for (int chunk = 0; key->biased && chunk < plan->nchunks; chunk++) {
        struct operand output = user_chunk(plan, AREA_OUTPUT, chunk);
        struct move *move = add_move(compiler, ACTION_ADD_BIAS, output, output);
        move->sources[move->shape.nsources++] = user_chunk(plan, AREA_BIAS, chunk);
    }
    write_beat(compiler);
}

ncclResult_t program_compile(const struct program_key *key, fifo_connector *connect, void *context, char **steps,
                             size_t *bytes)
{
    struct compiler compiler = {key, connect, context, .out = open_memstream(steps, bytes)};
    if (!compiler.out)
        return fail_errno("cannot allocate the steps of a plan");
    write_rounds(&compiler);
    free(compiler.moves);
    if (ferror(compiler.out) | fclose(compiler.out))
        compiler.result = fail_errno("cannot allocate the steps of a plan");
    if (compiler.result != ncclSuccess)
        free(*steps);
    return compiler.result;
}

/* It goes by bytes alone, since the ranks of a call that only copies may name different types. */
struct program_cut program_cut(const struct plan *plan, size_t bytes, bool scaled, struct program_limits limits)
{
    size_t share = kind_is_sliced(plan->kind) ? divide_up(bytes, plan->nchunks) : bytes;
    bool lone_chunks = plan->nchunks == 1 || plan->algorithm == ALGORITHM_DIRECT || plan->algorithm == ALGORITHM_RING ||
                       plan->algorithm == ALGORITHM_PAIRWISE;
    struct program_cut cut = {.scratch_chunks = scratch_chunks(plan, scaled)};
    size_t least = limits.compressed_bytes ?: VECTOR_BYTES;
    cut.packed = !lone_chunks && share < MESSAGE_BYTES && (size_t)plan->nchunks * least <= limits.slot_bytes;
    size_t together = cut.packed ? plan->nchunks : 1, room = limits.scratch_bytes / TRACKS / MAX(1, cut.scratch_chunks);
    size_t blocks = MIN(divide_up(share * together, BLOCK_BYTES), MIN(share, room) / least);
    cut.blocks = (int)MAX(1, MIN(blocks, (size_t)limits.blocks));

    size_t most = MIN(limits.slot_bytes / together, room / cut.blocks);
    if (limits.compressed_bytes)
        most = (most - most % VECTOR_BYTES) / (COMPRESSED_BLOCK + 1) * limits.compressed_bytes;
    size_t unit = MIN(most, share / cut.blocks) >= 4 * (size_t)WAVE_BYTES ? WAVE_BYTES : least;
    most -= most % unit;
    if (!most)
        return cut;
    size_t nsegments = MAX(divide_up(share, cut.blocks * most), MIN(share / TRACK_BYTES, TRACKS));
    cut.piece = round_up(MAX(1, divide_up(share, MAX(1, nsegments) * cut.blocks)), unit);
    cut.nsegments = MAX(1, divide_up(share, cut.blocks * cut.piece));
    return cut;
}
