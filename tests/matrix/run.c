/* Runs the trials in batches that share one upload, one download and one wait, and checks every byte of each. */
#include "matrix/matrix.h"
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { POISON = 0xa5, BATCH_TRIALS = 48, BATCH_BYTES = 1 << 20, WINDOW_BYTES = 16 << 10, REPLAYS = 2 };

/* One thread's ranks and their memory. */
struct runner {
    const struct matrix *matrix;
    struct rank *ranks;
    int nranks;
    bool fnuz;
    struct tables tables[NTYPES][COPY + 1];
    struct arena {
        struct buffer buffer;
        void *registration, *graph;
        struct region regions[BATCH_TRIALS];
    } *arenas;
};

struct batch {
    const struct trial *trials;
    int ntrials;
    size_t offsets[BATCH_TRIALS + 1];
};

static const struct tables *tables_for(struct runner *runner, const struct trial *trial)
{
    struct tables *tables = &runner->tables[trial->type][trial->operation];
    if (!tables->type)
        *tables =
            tables_make(type_at(trial->type, runner->fnuz), trial->operation, runner->matrix->inputs,
                        runner->ranks->nranks, runner->matrix->seed + (uint64_t)trial->type * 16 + trial->operation);
    return tables;
}

/* Writes elements [first, first + count) of a region as its first `nspans` spans leave it. */
static void render(const struct region *region, int nspans, size_t bytes, size_t first, size_t count, char *out)
{
    memset(out, POISON, count * bytes);
    for (const struct span *span = region->spans; span < region->spans + nspans; span++) {
        size_t end = MIN(first + count, span->offset + span->count);
        for (size_t at = MAX(first, span->offset), run; at < end; at += run) {
            size_t phase = (span->phase + at - span->offset) % PERIOD;
            run = MIN(end - at, PERIOD - phase);
            memcpy(out + (at - first) * bytes, span->table + phase * bytes, run * bytes);
        }
    }
}

static const char *part_at(const struct region *region, size_t at)
{
    for (int i = region->nspans - 1; i >= 0; i--)
        if (at >= region->spans[i].offset && at - region->spans[i].offset < region->spans[i].count)
            return i < region->ninputs ? "an input was changed" : "wrong output";
    return "memory outside the output was written";
}

static void report(const struct rank *rank, const struct trial *trial, const struct type *type,
                   const struct region *region, const char *memory)
{
    char *expected = malloc(region->elements * type->bytes), text[200];
    REQUIRE(rank, expected, "out of memory");
    render(region, region->nspans, type->bytes, 0, region->elements, expected);
    size_t wrong = 0, first = 0, last = 0;
    for (size_t at = 0; at < region->elements; at++) {
        if (memcmp(memory + at * type->bytes, expected + at * type->bytes, type->bytes) != 0) {
            first = wrong++ ? first : at;
            last = at;
        }
    }
    uint64_t got = 0, wanted = 0;
    memcpy(&got, memory + first * type->bytes, type->bytes);
    memcpy(&wanted, expected + first * type->bytes, type->bytes);
    free(expected);
    trial_describe(trial, text, sizeof text);
    rank_doing(rank, "checking %s", text);
    REQUIRE(rank, false,
            "%s: %zu elements differ, from recv[%td] (send[%td]) to recv[%td]. The first is 0x%" PRIx64
            " (%.9g%s), not 0x%" PRIx64 " (%.9g). Add --trials %d to run it alone.",
            part_at(region, first), wrong, first - region->recv, first - region->send, last - region->recv, got,
            element_value(type, got), got == UINT64_MAX / 255 * POISON >> (64 - 8 * type->bytes) ? ", poison" : "",
            wanted, element_value(type, wanted), trial->number);
}

static void check(const struct rank *rank, const struct trial *trial, const struct type *type,
                  const struct region *region, const char *memory)
{
    char expected[WINDOW_BYTES];
    for (size_t first = 0, count; first < region->elements; first += count) {
        count = MIN(region->elements - first, WINDOW_BYTES / type->bytes);
        render(region, region->nspans, type->bytes, first, count, expected);
        if (memcmp(memory + first * type->bytes, expected, count * type->bytes) != 0)
            report(rank, trial, type, region, memory);
    }
}

static void prepare(struct runner *runner, const struct batch *batch, int replay)
{
    for (int i = 0; i < runner->nranks; i++) {
        const struct rank *rank = &runner->ranks[i];
        struct arena *arena = &runner->arenas[i];
        for (int t = 0; t < batch->ntrials; t++) {
            const struct tables *tables = tables_for(runner, &batch->trials[t]);
            struct region *region = &arena->regions[t];
            trial_lay_out(&batch->trials[t], tables, rank->rank, rank->nranks, replay, region);
            render(region, region->ninputs, tables->type->bytes, 0, region->elements,
                   arena->buffer.host + batch->offsets[t]);
        }
        rank_select(rank);
        buffer_upload(rank, &arena->buffer, batch->offsets[batch->ntrials]);
    }
}

static void issue(struct runner *runner, const struct batch *batch)
{
    bool open = false;
    for (int t = 0; t < batch->ntrials; t++) {
        const struct trial *trial = &batch->trials[t];
        char text[200];
        trial_describe(trial, text, sizeof text);
        if (runner->matrix->verbose && runner->ranks->rank == 0)
            fprintf(stderr, "%s\n", text);
        if (!open && (trial->grouped || runner->nranks > 1)) {
            MUST(runner->ranks, ncclGroupStart());
            open = true;
        }
        for (int i = 0; i < runner->nranks; i++) {
            struct arena *arena = &runner->arenas[i];
            rank_doing(&runner->ranks[i], "issuing %s", text);
            trial_issue(trial, tables_for(runner, trial), &runner->ranks[i], &arena->regions[t],
                        arena->buffer.device + batch->offsets[t]);
        }
        if (open && (!trial->grouped || t == batch->ntrials - 1)) {
            MUST(runner->ranks, ncclGroupEnd());
            open = false;
        }
    }
}

static void finish(struct runner *runner, const struct batch *batch)
{
    for (int i = 0; i < runner->nranks; i++) {
        const struct rank *rank = &runner->ranks[i];
        const struct arena *arena = &runner->arenas[i];
        rank_doing(rank, "waiting for trials %d-%d", batch->trials[0].number, batch->trials[batch->ntrials - 1].number);
        rank_select(rank);
        buffer_download(rank, &arena->buffer, batch->offsets[batch->ntrials]);
        MUST(rank, rank_wait(rank));
        for (int t = 0; t < batch->ntrials; t++)
            check(rank, &batch->trials[t], tables_for(runner, &batch->trials[t])->type, &arena->regions[t],
                  arena->buffer.host + batch->offsets[t]);
    }
}

/* Making and freeing graphs may wait for the whole GPU, so no rank runs one meanwhile. */
static void run_as_graph(struct runner *runner, const struct batch *batch)
{
    struct rank *ranks = runner->ranks;
    prepare(runner, batch, 0);
    for (int i = 0; i < runner->nranks; i++) {
        rank_select(&ranks[i]);
        REQUIRE(&ranks[i], ranks[i].gpu.kind != DEVICE_HOST, "--graph needs every rank on a GPU");
        MUST(&ranks[i], rank_wait(&ranks[i]));
    }
    for (int i = 0; i < runner->nranks; i++)
        MUST(&ranks[i], runtime_capture_begin(&ranks[i].gpu, ranks[i].stream,
                                              runner->nranks > 1 ? CAPTURE_RELAXED : CAPTURE_THREAD_LOCAL));
    issue(runner, batch);
    for (int i = 0; i < runner->nranks; i++) {
        rank_select(&ranks[i]);
        MUST(&ranks[i], runtime_capture_end(&ranks[i].gpu, ranks[i].stream, &runner->arenas[i].graph));
    }
    job_barrier(ranks, runner->nranks);
    for (int replay = 0; replay < REPLAYS; replay++) {
        if (replay > 0)
            prepare(runner, batch, replay);
        for (int i = 0; i < runner->nranks; i++)
            MUST(&ranks[i], runtime_graph_launch(&ranks[i].gpu, runner->arenas[i].graph, ranks[i].stream));
        finish(runner, batch);
    }
    job_barrier(ranks, runner->nranks);
    for (int i = 0; i < runner->nranks; i++)
        runtime_graph_destroy(&ranks[i].gpu, runner->arenas[i].graph);
}

static void open_arenas(struct runner *runner, size_t bytes)
{
    const struct matrix *matrix = runner->matrix;
    runner->arenas = calloc(runner->nranks, sizeof *runner->arenas);
    REQUIRE(runner->ranks, runner->arenas, "out of memory");
    for (int i = 0; i < runner->nranks; i++)
        runner->arenas[i].buffer = buffer_alloc(&runner->ranks[i], matrix->buffers, bytes);
    job_barrier(runner->ranks, runner->nranks);
    MUST(runner->ranks, ncclGroupStart());
    for (int i = 0; i < runner->nranks; i++) {
        const struct rank *rank = &runner->ranks[i];
        struct arena *arena = &runner->arenas[i];
        if (matrix->memory == MEMORY_REGISTERED)
            MUST(rank, ncclCommRegister(rank->comm, arena->buffer.device, bytes, &arena->registration));
        if (matrix->memory == MEMORY_IN_WINDOW)
            MUST(rank, ncclCommWindowRegister(rank->comm, arena->buffer.device, bytes,
                                              (ncclWindow_t *)&arena->registration, NCCL_WIN_DEFAULT));
    }
    MUST(runner->ranks, ncclGroupEnd());
}

static void close_arenas(struct runner *runner)
{
    job_barrier(runner->ranks, runner->nranks);
    for (int i = 0; i < runner->nranks; i++) {
        const struct rank *rank = &runner->ranks[i];
        struct arena *arena = &runner->arenas[i];
        rank_doing(rank, "freeing its memory");
        if (runner->matrix->memory == MEMORY_REGISTERED)
            MUST(rank, ncclCommDeregister(rank->comm, arena->registration));
        if (runner->matrix->memory == MEMORY_IN_WINDOW)
            MUST(rank, ncclCommWindowDeregister(rank->comm, arena->registration));
        buffer_free(rank, &arena->buffer);
    }
    free(runner->arenas);
}

static struct batch next_batch(const struct matrix *matrix, int first, int nranks)
{
    struct batch batch = {.trials = &matrix->trials[first]};
    while (first + batch.ntrials < matrix->ntrials && batch.ntrials < BATCH_TRIALS &&
           batch.offsets[batch.ntrials] < BATCH_BYTES) {
        batch.offsets[batch.ntrials + 1] =
            batch.offsets[batch.ntrials] + trial_bytes(&batch.trials[batch.ntrials], nranks);
        batch.ntrials++;
    }
    return batch;
}

void matrix_run(struct rank *ranks, int nranks)
{
    const struct matrix *matrix = ranks->job->context;
    struct runner runner = {.matrix = matrix, .ranks = ranks, .nranks = nranks, .fnuz = ranks->gpu.fnuz};
    size_t largest = 0;
    for (int t = 0; t < matrix->ntrials; t++)
        largest = MAX(largest, trial_bytes(&matrix->trials[t], ranks->nranks));
    open_arenas(&runner, largest + BATCH_BYTES);

    for (int first = 0; first < matrix->ntrials;) {
        struct batch batch = next_batch(matrix, first, ranks->nranks);
        if (matrix->graph) {
            run_as_graph(&runner, &batch);
        } else {
            prepare(&runner, &batch, 0);
            issue(&runner, &batch);
            finish(&runner, &batch);
        }
        first += batch.ntrials;
    }

    close_arenas(&runner);
    for (int type = 0; type < NTYPES; type++)
        for (int operation = 0; operation <= COPY; operation++)
            tables_free(&runner.tables[type][operation]);
}
