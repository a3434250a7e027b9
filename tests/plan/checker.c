#include "checker.h"
#include <stdlib.h>
#include <string.h>

struct cell {
    struct symbol symbol;
    int read_in, written_in; /* by a transfer: the round, plus 1 */
};

struct machine {
    struct check *check;
    const struct plan *plan;
    int nranks;
    size_t cells_each;
    struct cell *cells, nowhere;
    struct round *rounds;
    int *idle_until;
    long *sent;
    enum verdict verdict;
};

static void expect(struct machine *machine, bool holds, enum verdict otherwise, int rank)
{
    if (!holds && machine->verdict == PLAN_IS_SOUND) {
        machine->verdict = otherwise;
        machine->check->rank = rank;
    }
}

static uint64_t label(int rank, int chunk)
{
    return hash_mix(hash_mix(hash_mix(1, rank), chunk), 0);
}

struct symbol input_symbol(int rank, int index)
{
    return (struct symbol){label(rank, index), label(rank, index), index, true};
}

bool is_in_place(const struct check *check, int rank)
{
    return check->placing == IN_PLACE || (check->placing == ODD_RANKS_IN_PLACE && rank % 2);
}

/* A barrier holds if every rank hears from every other, as in an all-gather. */
static enum call_kind kind_checked(const struct check *check)
{
    return check->plan->kind == CALL_BARRIER ? CALL_ALL_GATHER : check->plan->kind;
}

static int user_index(const struct machine *machine, int chunk)
{
    return machine->plan->order ? machine->plan->order[chunk] : chunk;
}

bool has_chunk(const struct check *check, int rank, enum buffer buffer, int index)
{
    enum call_kind kind = kind_checked(check);
    const struct call call = {kind, .peer = check->root};
    if (buffer == BUFFER_INPUT)
        return call_reads(&call, rank) && (kind_is_sliced(kind) || kind_sends_blocks(kind) || index == rank);
    return call_writes(&call, rank) && (kind_is_sliced(kind) || kind_receives_blocks(kind) || index == rank);
}

/* In place, an input chunk is the output chunk of the same index. */
static struct cell *cell_at(struct machine *machine, int rank, enum buffer buffer, size_t index)
{
    if (buffer == BUFFER_INPUT && is_in_place(machine->check, rank))
        buffer = BUFFER_OUTPUT;
    return &machine->cells[rank * machine->cells_each + (size_t)buffer * machine->plan->nchunks + index];
}

static struct cell *find(struct machine *machine, int rank, const struct span *span, int i)
{
    const struct plan *plan = machine->plan;
    long index = span_chunk(span, i);
    bool exists = index >= 0 && index < plan->nchunks;
    if (span->buffer == BUFFER_INBOX) {
        index = (long)span->slot * span->count + i;
        exists &= index >= 0 && index < plan->inbox_chunks;
    } else if (span->buffer == BUFFER_WORK) {
        exists &= index < plan->work_chunks;
    } else if (exists) {
        index = user_index(machine, (int)index);
        exists = has_chunk(machine->check, rank, span->buffer, (int)index);
    }
    expect(machine, exists, PLAN_OUT_OF_BOUNDS, rank);
    return exists ? cell_at(machine, rank, span->buffer, index) : &machine->nowhere;
}

/* Chunks may differ in size, so one must keep its number wherever it goes. Those of an all-to-all do not differ. */
static void expect_chunk(struct machine *machine, int rank, struct symbol symbol, const struct span *span, int i)
{
    bool same = machine->plan->kind == CALL_ALL_TO_ALL || symbol.chunk == user_index(machine, span_chunk(span, i));
    expect(machine, symbol.defined && same, PLAN_WRONG_CHUNK, rank);
}

static struct symbol load(struct machine *machine, int rank, const struct span *span, int i)
{
    struct symbol symbol = find(machine, rank, span, i)->symbol;
    if (machine->verdict == PLAN_IS_SOUND)
        expect_chunk(machine, rank, symbol, span, i);
    return symbol;
}

static void store(struct machine *machine, int rank, const struct span *span, int i, struct symbol symbol)
{
    expect(machine, span->buffer != BUFFER_INPUT, PLAN_OUT_OF_BOUNDS, rank);
    find(machine, rank, span, i)->symbol = symbol;
    if (machine->verdict == PLAN_IS_SOUND)
        expect_chunk(machine, rank, symbol, span, i);
}

static const struct transfer *only_transfer(const struct transfer *transfers, int count, int peer)
{
    const struct transfer *found = NULL;
    for (int i = 0; i < count; i++) {
        if (transfers[i].peer == peer && found)
            return NULL;
        if (transfers[i].peer == peer)
            found = &transfers[i];
    }
    return found;
}

static bool is_peer(const struct machine *machine, int rank, int peer)
{
    return peer >= 0 && peer < machine->nranks && peer != rank;
}

static void check_transfers(struct machine *machine, int rank, int k)
{
    const struct round *round = &machine->rounds[rank];
    for (const struct transfer *send = round->sends; send < round->sends + round->nsends; send++) {
        const struct round *theirs = is_peer(machine, rank, send->peer) ? &machine->rounds[send->peer] : NULL;
        const struct transfer *recv = theirs ? only_transfer(theirs->recvs, theirs->nrecvs, rank) : NULL;
        expect(machine, recv && recv->span.count == send->span.count, PLAN_UNMATCHED, rank);
        for (int i = 0; i < send->span.count; i++)
            find(machine, rank, &send->span, i)->read_in = k + 1;
    }
    for (const struct transfer *recv = round->recvs; recv < round->recvs + round->nrecvs; recv++) {
        const struct round *theirs = is_peer(machine, rank, recv->peer) ? &machine->rounds[recv->peer] : NULL;
        expect(machine, theirs && only_transfer(theirs->sends, theirs->nsends, rank), PLAN_UNMATCHED, rank);
        for (int i = 0; i < recv->span.count; i++) {
            struct cell *cell = find(machine, rank, &recv->span, i);
            expect(machine, cell->read_in <= k && cell->written_in <= k, PLAN_HAZARD, rank);
            cell->written_in = k + 1;
        }
    }
}

static void deliver(struct machine *machine, int rank)
{
    const struct round *round = &machine->rounds[rank];
    const int *host = machine->plan->layout->host;
    for (const struct transfer *send = round->sends; send < round->sends + round->nsends; send++) {
        const struct round *theirs = &machine->rounds[send->peer];
        const struct transfer *recv = only_transfer(theirs->recvs, theirs->nrecvs, rank);
        for (int i = 0; i < send->span.count; i++)
            store(machine, send->peer, &recv->span, i, load(machine, rank, &send->span, i));
        machine->sent[rank] += send->span.count;
        machine->check->between_hosts += host[rank] == host[send->peer] ? 0 : send->span.count;
    }
}

static void reduce(struct machine *machine, int rank, const struct reduce_step *reduce)
{
    expect(machine, reduce->own.count == reduce->out.count && reduce->nsources <= machine->nranks, PLAN_OUT_OF_BOUNDS,
           rank);
    for (int i = 0; i < reduce->out.count; i++) {
        struct symbol result = {.defined = true, .divided = reduce->completes};
        struct span slot = reduce->out;
        slot.buffer = BUFFER_INBOX;
        for (int source = 0; source < reduce->nsources; source++) {
            slot.slot = source - (source > reduce->own_at);
            struct symbol symbol = load(machine, rank, source == reduce->own_at ? &reduce->own : &slot, i);
            expect(machine, !symbol.divided, PLAN_WRONG_RESULT, rank);
            expect(machine, !source || symbol.chunk == result.chunk, PLAN_WRONG_CHUNK, rank);
            result.labels += symbol.labels;
            result.shape = hash_mix(result.shape, symbol.shape);
            result.chunk = symbol.chunk;
        }
        store(machine, rank, &reduce->out, i, result);
    }
}

static void work(struct machine *machine, int rank)
{
    const struct round *round = &machine->rounds[rank];
    if (round->reduce.nsources)
        reduce(machine, rank, &round->reduce);
    for (const struct copy *copy = round->copies; copy < round->copies + round->ncopies; copy++) {
        expect(machine, copy->from.count == copy->to.count, PLAN_OUT_OF_BOUNDS, rank);
        for (int i = 0; i < copy->to.count; i++)
            store(machine, rank, &copy->to, i, load(machine, rank, &copy->from, i));
    }
}

/* Like the executor, it does not ask for a round that an earlier one said to skip. */
static void generate(struct machine *machine, int rank, int k)
{
    struct round *round = &machine->rounds[rank];
    if (k < machine->idle_until[rank]) {
        round->nsends = round->nrecvs = round->ncopies = round->reduce.nsources = 0;
        return;
    }
    plan_round(machine->plan, &(struct role){rank, machine->check->root, is_in_place(machine->check, rank)}, k, round);
    if (machine->check->tamper)
        machine->check->tamper(rank, k, round);
    machine->idle_until[rank] = k + 1 + round->skip;
    expect(machine, round->skip >= 0 && machine->idle_until[rank] <= machine->plan->nrounds, PLAN_OUT_OF_BOUNDS, rank);
}

static void fill_inputs(struct machine *machine)
{
    for (int rank = 0; rank < machine->nranks; rank++)
        for (int index = 0; index < machine->plan->nchunks; index++)
            if (has_chunk(machine->check, rank, BUFFER_INPUT, index))
                cell_at(machine, rank, BUFFER_INPUT, index)->symbol = input_symbol(rank, index);
}

/* What each output chunk of this index must hold, taken from the collectives' definitions. */
enum verdict judge_outputs(struct check *check, int index, const struct symbol *of_rank_0, size_t step)
{
    enum call_kind kind = kind_checked(check);
    int nranks = check->plan->layout->nranks;
    uint64_t all = 0, in_rank_order = 0;
    for (int rank = 0; rank < nranks && kind_reduces(kind); rank++) {
        all += label(rank, index);
        in_rank_order = hash_mix(in_rank_order, label(rank, index));
    }
    const struct symbol *first = NULL;
    for (int rank = 0; rank < nranks; rank++) {
        if (!has_chunk(check, rank, BUFFER_OUTPUT, index))
            continue;
        const struct symbol *symbol = (const struct symbol *)((const char *)of_rank_0 + rank * step);
        uint64_t wanted = kind_reduces(kind)        ? all
                          : kind == CALL_ALL_TO_ALL ? label(index, rank)
                          : kind_is_from_root(kind) ? label(check->root, index)
                                                    : label(index, index);
        first = first ? first : symbol;
        check->rank = rank;
        if (!symbol->defined || symbol->labels != wanted || symbol->divided != kind_reduces(kind))
            return PLAN_WRONG_RESULT;
        if (kind_reduces(kind) && symbol->shape != (check->plan->in_rank_order ? in_rank_order : first->shape))
            return PLAN_BITS_DIFFER;
    }
    return PLAN_IS_SOUND;
}

static void run(struct machine *machine)
{
    struct check *check = machine->check;
    fill_inputs(machine);
    for (int k = 0; k < machine->plan->nrounds && !machine->verdict; k++) {
        check->k = k;
        for (int rank = 0; rank < machine->nranks; rank++)
            generate(machine, rank, k);
        for (int rank = 0; rank < machine->nranks; rank++)
            check_transfers(machine, rank, k);
        for (int rank = 0; rank < machine->nranks && !machine->verdict; rank++)
            deliver(machine, rank);
        for (int rank = 0; rank < machine->nranks && !machine->verdict; rank++)
            work(machine, rank);
    }
    for (int index = 0; index < machine->plan->nchunks && !machine->verdict; index++)
        machine->verdict = judge_outputs(check, index, &cell_at(machine, 0, BUFFER_OUTPUT, index)->symbol,
                                         machine->cells_each * sizeof(struct cell));
    for (int rank = 0; rank < machine->nranks; rank++)
        check->most_sent = MAX(check->most_sent, machine->sent[rank]);
}

enum verdict check_plan(struct check *check)
{
    const struct plan *plan = check->plan;
    int nranks = plan->layout->nranks;
    struct machine machine = {.check = check,
                              .plan = plan,
                              .nranks = nranks,
                              .cells_each = (size_t)BUFFER_INBOX * plan->nchunks + plan->inbox_chunks,
                              .rounds = malloc(nranks * sizeof(struct round)),
                              .idle_until = calloc(nranks, sizeof(int)),
                              .sent = calloc(nranks, sizeof(long))};
    machine.cells = calloc(nranks * machine.cells_each, sizeof(struct cell));
    if (!machine.cells || !machine.rounds || !machine.idle_until || !machine.sent)
        abort();
    check->most_sent = check->between_hosts = 0;
    run(&machine);
    free(machine.cells);
    free(machine.rounds);
    free(machine.idle_until);
    free(machine.sent);
    return machine.verdict;
}

static int host_for(enum distribution distribution, int nranks, int rank)
{
    int each = nranks % 8 == 0 && nranks > 8 ? 8 : nranks % 3 == 0 ? 3 : 2, host = 0;
    switch (distribution) {
    case HOST_EACH:
        return rank;
    case EVEN_HOSTS:
        return rank / each;
    case UNEVEN_HOSTS:
        for (int end = 3; end <= rank; end += 2 + host * 5 % 11)
            host++;
        return host;
    case SCATTERED_HOSTS:
        return (int)(label(rank, nranks) % (2 + nranks % 7));
    case ONE_LONE_RANK:
        return rank == nranks / 2;
    default:
        return 0;
    }
}

void distribute_ranks(enum distribution distribution, int nranks, int *hosts)
{
    /* Hosts are numbered in the order of their first ranks. */
    int *numbers = calloc(nranks + 8, sizeof *numbers), nhosts = 0;
    if (!numbers)
        abort();
    for (int rank = 0; rank < nranks; rank++) {
        int *number = &numbers[host_for(distribution, nranks, rank)];
        *number = *number ? *number : ++nhosts;
        hosts[rank] = *number - 1;
    }
    free(numbers);
}
