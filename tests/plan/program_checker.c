/* Runs all ranks' programs as kernels/run_program.h does. A rank only ever waits for given FIFOs, each with one sender
 * and one receiver, so every order of running the ranks has the same outcome, and one order proves them all. */
#include "checker.h"
#include "plan/program.h"
#include <stdlib.h>
#include <string.h>

struct value {
    struct symbol symbol;
    unsigned segment;
    bool scaled, biased, is_bias;
};

struct cell {
    struct value value;
    const void *writer; /* the move that writes it, */
    long written_in;    /* in this step */
};

struct message {
    struct cell *chunks;
    unsigned nchunks, segment;
    unsigned __int128 heard;
};

struct fifo {
    struct message slots[FIFO_SLOTS];
    int posted, freed;
    bool open[2];
};

struct runner {
    char *steps;
    size_t bytes;
    struct program_counter pc;
    bool done;
    struct message *messages[MOST_PORTS];
    bool sends[MOST_PORTS];
    unsigned __int128 heard; /* the ranks known to have begun the call */
};

struct machine {
    struct check *check;
    const struct plan *plan;
    int nranks, rank; /* the one that is running */
    size_t scratch_chunks, user_cells, cells_each;
    struct cell *cells, nowhere;
    struct runner *runners;
    struct fifo *fifos;
    long nsteps;
    enum verdict verdict;
};

static void *zeros(size_t count, size_t bytes)
{
    void *memory = calloc(count, bytes);
    if (!memory)
        abort();
    return memory;
}

static bool expect(struct machine *machine, bool holds, enum verdict otherwise)
{
    if (!holds && machine->verdict == PLAN_IS_SOUND) {
        machine->verdict = otherwise;
        machine->check->rank = machine->rank;
        machine->check->k = (int)machine->runners[machine->rank].pc.at;
    }
    return holds;
}

static struct cell *user_cell(struct machine *machine, int rank, size_t segment, enum operand_area area, size_t index)
{
    if (area == AREA_INPUT && is_in_place(machine->check, rank))
        area = AREA_OUTPUT;
    return &machine
                ->cells[rank * machine->cells_each + (segment * AREA_SCRATCH + area) * machine->plan->nchunks + index];
}

static struct cell *locate(struct machine *machine, struct operand operand, bool writes)
{
    const struct runner *runner = &machine->runners[machine->rank];
    enum call_kind kind = machine->plan->kind;
    size_t place = operand.place;
    struct cell *cell = NULL;
    if (operand.area >= AREA_FIRST_PORT) {
        int number = operand.area - AREA_FIRST_PORT;
        const struct message *message = number < MOST_PORTS ? runner->messages[number] : NULL;
        if (message && place < message->nchunks && runner->sends[number] == writes)
            cell = &message->chunks[place];
    } else if (operand.area == AREA_SCRATCH) {
        size_t track = machine->user_cells + runner->pc.segment % TRACKS * machine->scratch_chunks;
        if (place < machine->scratch_chunks)
            cell = &machine->cells[machine->rank * machine->cells_each + track + place];
    } else if (place < (size_t)machine->plan->nchunks && (!writes || operand.area == AREA_OUTPUT)) {
        bool input = operand.area == AREA_INPUT;
        bool whole = kind_is_sliced(kind) || (input ? kind_sends_blocks(kind) : kind_receives_blocks(kind));
        int index = whole ? (int)place : machine->rank;
        if ((whole || place == 0) &&
            has_chunk(machine->check, machine->rank, input ? BUFFER_INPUT : BUFFER_OUTPUT, index))
            cell = user_cell(machine, machine->rank, runner->pc.segment, operand.area, index);
    }
    return expect(machine, cell, PLAN_OUT_OF_BOUNDS) ? cell : &machine->nowhere;
}

/* Slices may differ in length, and a kernel takes a move's from its first source. */
static struct value load(struct machine *machine, struct operand operand, const struct operand *move)
{
    const struct cell *cell = locate(machine, operand, false);
    struct value value = cell->value;
    expect(machine, cell->written_in != machine->nsteps || cell->writer == move, PLAN_HAZARD);
    expect(machine,
           value.symbol.defined && value.segment == machine->runners[machine->rank].pc.segment &&
               move->slice == (kind_is_sliced(machine->plan->kind) ? (unsigned)value.symbol.chunk : 0),
           PLAN_WRONG_CHUNK);
    return value;
}

static struct value reduce(struct machine *machine, const struct program_step *step, const struct operand *move)
{
    struct value result = load(machine, *move, move);
    result.symbol = (struct symbol){0, 0, result.symbol.chunk, true, step->action == ACTION_COMPLETE};
    for (unsigned i = 0; i < (step->gathered ?: step->nsources); i++) {
        struct value source = load(machine, step->gathered ? gathered_source(step, i) : move[i], move);
        expect(machine, !source.symbol.divided && source.scaled == machine->check->scaled, PLAN_WRONG_RESULT);
        result.symbol.labels += source.symbol.labels;
        result.symbol.shape = hash_mix(result.symbol.shape, source.symbol.shape);
    }
    return result;
}

static struct value compute(struct machine *machine, const struct program_step *step, const struct operand *move)
{
    if (step->action == ACTION_REDUCE || step->action == ACTION_COMPLETE)
        return reduce(machine, step, move);
    struct value value = load(machine, *move, move);
    bool adds = step->action == ACTION_ADD_BIAS, scales = step->action == ACTION_SCALE;
    if (expect(machine, step->nsources == 1 + adds && !value.is_bias, PLAN_WRONG_RESULT) && adds)
        expect(machine, load(machine, move[1], move).is_bias && value.symbol.divided && !value.biased,
               PLAN_WRONG_RESULT);
    expect(machine, !scales || !value.scaled, PLAN_WRONG_RESULT);
    value.scaled |= scales;
    value.biased |= adds;
    return value;
}

/* A step's moves may run side by side. A copy onto itself changes nothing that another could read. */
static void run_moves(struct machine *machine, const struct program_step *step)
{
    const struct operand *sources = step_operands(step), *destinations = sources + step->count * step->nsources;
    machine->nsteps++;
    for (int i = 0; i < step->count * step->ndestinations; i++) {
        const struct operand *move = &sources[i / step->ndestinations * step->nsources];
        struct cell *cell = locate(machine, destinations[i], true);
        if (step->action == ACTION_COPY && cell == locate(machine, *move, false))
            continue;
        expect(machine, cell->written_in != machine->nsteps, PLAN_HAZARD);
        cell->written_in = machine->nsteps;
        cell->writer = move;
    }
    for (int i = 0; i < step->count; i++) {
        struct value value = compute(machine, step, &sources[i * step->nsources]);
        for (int d = 0; d < step->ndestinations; d++)
            locate(machine, destinations[i * step->ndestinations + d], true)->value = value;
    }
}

static struct fifo *fifo_of(const struct machine *machine, const struct port *port)
{
    int peer = port->fifo.peer, rank = machine->rank;
    return &machine->fifos[port->fifo.sends ? rank * machine->nranks + peer : peer * machine->nranks + rank];
}

static bool must_wait(const struct machine *machine, const struct port *port)
{
    const struct fifo *fifo = fifo_of(machine, port);
    return port->opens && fifo->posted - fifo->freed == (port->fifo.sends ? machine->check->fifo_slots : 0);
}

static void open_port(struct machine *machine, struct runner *runner, const struct port *port)
{
    struct fifo *fifo = fifo_of(machine, port);
    bool sends = port->fifo.sends;
    struct message *message = &fifo->slots[(sends ? fifo->posted : fifo->freed) % FIFO_SLOTS];
    if (!expect(machine, !fifo->open[sends] && !runner->messages[port->number], PLAN_HAZARD))
        return;
    fifo->open[sends] = true;
    runner->messages[port->number] = message;
    runner->sends[port->number] = sends;
    if (sends) {
        *message = (struct message){zeros(port->nchunks, sizeof(struct cell)), port->nchunks, runner->pc.segment};
        expect(machine, port->nchunks <= (machine->check->packed ? (unsigned)machine->plan->nchunks : 1),
               PLAN_OUT_OF_BOUNDS);
    }
    expect(machine, message->nchunks == port->nchunks && message->segment == runner->pc.segment, PLAN_UNMATCHED);
    runner->heard |= message->heard;
}

static void close_port(struct machine *machine, struct runner *runner, const struct port *port)
{
    struct fifo *fifo = fifo_of(machine, port);
    struct message *message = runner->messages[port->number];
    if (!expect(machine, message, PLAN_UNMATCHED))
        return;
    runner->messages[port->number] = NULL;
    fifo->open[port->fifo.sends] = false;
    if (port->fifo.sends) {
        /* A proxy carries only as much as this slice holds. */
        int last = message->chunks[message->nchunks - 1].value.symbol.chunk;
        expect(machine, port->last_slice == (kind_is_sliced(machine->plan->kind) ? (unsigned)last : 0),
               PLAN_WRONG_CHUNK);
        message->heard = runner->heard;
        fifo->posted++;
    } else {
        free(message->chunks);
        message->chunks = NULL;
        fifo->freed++;
    }
}

/* False if the rank must wait. */
static bool run_step(struct machine *machine, struct runner *runner)
{
    const struct program_step *step = (const struct program_step *)(runner->steps + runner->pc.at);
    const struct port *ports = step_ports(step);
    if (!expect(machine,
                runner->pc.at < runner->bytes && runner->pc.segment < (unsigned)machine->check->nsegments &&
                    step->nports <= MOST_PORTS &&
                    step->count * MAX(step->nsources, step->ndestinations) <= MOST_OPERANDS &&
                    step->gathered <= (unsigned)machine->nranks && (!step->gathered || step->count == 1),
                PLAN_OUT_OF_BOUNDS))
        return false;
    for (int i = 0; i < step->nports; i++)
        if (must_wait(machine, &ports[i]))
            return false;
    for (int i = 0; i < step->nports; i++)
        if (ports[i].opens)
            open_port(machine, runner, &ports[i]);
    if (machine->plan->kind != CALL_BARRIER)
        run_moves(machine, step);
    for (int i = 0; i < step->nports; i++)
        if (ports[i].closes)
            close_port(machine, runner, &ports[i]);
    runner->done = !program_advance(&runner->pc, step, runner->bytes, machine->check->nsegments);
    return true;
}

static ncclResult_t name_fifo(void *context, int peer, bool sends, struct fifo_end *end)
{
    struct machine *machine = context;
    bool exists = expect(machine, peer >= 0 && peer < machine->nranks && peer != machine->rank, PLAN_UNMATCHED);
    *end = (struct fifo_end){.peer = exists ? peer : 0, .sends = sends};
    return ncclSuccess;
}

static void prepare(struct machine *machine, int rank)
{
    const struct check *check = machine->check;
    struct runner *runner = &machine->runners[machine->rank = rank];
    struct program_key key = {
        check->plan, {rank, check->root, is_in_place(check, rank)}, check->packed, check->scaled, check->biased};
    if (program_compile(&key, name_fifo, machine, &runner->steps, &runner->bytes) != ncclSuccess)
        abort();
    for (size_t at = 0, number = 0; check->tamper_step && at < runner->bytes; number++) {
        struct program_step *step = (struct program_step *)(runner->steps + at);
        at += step_bytes(step);
        check->tamper_step(rank, (int)number, step);
    }
    runner->heard = (unsigned __int128)1 << rank;
    for (int segment = 0; segment < check->nsegments; segment++) {
        for (int index = 0; index < check->plan->nchunks; index++) {
            struct value value = {input_symbol(rank, index), segment};
            if (has_chunk(check, rank, BUFFER_INPUT, index))
                user_cell(machine, rank, segment, AREA_INPUT, index)->value = value;
            value.is_bias = true;
            if (check->biased)
                user_cell(machine, rank, segment, AREA_BIAS, index)->value = value;
        }
    }
}

static void check_end(struct machine *machine)
{
    struct check *check = machine->check;
    int nranks = machine->nranks;
    for (machine->rank = 0; machine->rank < nranks; machine->rank++)
        expect(machine, machine->runners[machine->rank].done, PLAN_DEADLOCK);
    for (int i = 0; i < nranks * nranks; i++) {
        const struct fifo *fifo = &machine->fifos[i];
        machine->rank = i / nranks;
        expect(machine, fifo->posted == fifo->freed && !fifo->open[0] && !fifo->open[1], PLAN_UNMATCHED);
    }
    if (check->plan->kind == CALL_BARRIER) {
        for (machine->rank = 0; machine->rank < nranks; machine->rank++)
            expect(machine, machine->runners[machine->rank].heard == ~(unsigned __int128)0 >> (128 - nranks),
                   PLAN_WRONG_RESULT);
        return;
    }
    for (int segment = 0; segment < check->nsegments; segment++) {
        for (int index = 0; index < check->plan->nchunks && !machine->verdict; index++) {
            machine->verdict =
                judge_outputs(check, index, &user_cell(machine, 0, segment, AREA_OUTPUT, index)->value.symbol,
                              machine->cells_each * sizeof(struct cell));
            for (machine->rank = 0; machine->rank < nranks && check->biased; machine->rank++)
                expect(machine, user_cell(machine, machine->rank, segment, AREA_OUTPUT, index)->value.biased,
                       PLAN_WRONG_RESULT);
        }
    }
}

enum verdict check_program(struct check *check)
{
    const struct plan *plan = check->plan;
    int nranks = plan->layout->nranks;
    if (nranks > MOST_PROGRAM_RANKS)
        abort();
    struct machine machine = {
        check,
        plan,
        nranks,
        .scratch_chunks = program_cut(plan, MIB, check->scaled, (struct program_limits){1, MIB, GIB}).scratch_chunks,
        .user_cells = (size_t)check->nsegments * AREA_SCRATCH * plan->nchunks,
        .runners = zeros(nranks, sizeof(struct runner)),
        .fifos = zeros((size_t)nranks * nranks, sizeof(struct fifo))};
    machine.cells_each = machine.user_cells + TRACKS * machine.scratch_chunks;
    machine.cells = zeros(nranks * machine.cells_each, sizeof(struct cell));
    for (int rank = 0; rank < nranks; rank++)
        prepare(&machine, rank);
    for (bool moved = true; moved;) {
        moved = false;
        for (machine.rank = 0; machine.rank < nranks; machine.rank++)
            for (struct runner *runner = &machine.runners[machine.rank];
                 !machine.verdict && !runner->done && run_step(&machine, runner);)
                moved = true;
    }
    check_end(&machine);

    for (int i = 0; i < nranks * nranks * FIFO_SLOTS && machine.verdict; i++)
        free(machine.fifos[i / FIFO_SLOTS].slots[i % FIFO_SLOTS].chunks);
    for (int rank = 0; rank < nranks; rank++)
        free(machine.runners[rank].steps);
    free(machine.cells);
    free(machine.runners);
    free(machine.fifos);
    return machine.verdict;
}
