#include "measure.h"
#include "check.h"
#include "common/library.h"
#include "device_kernel.h"
#include "options.h"
#include <stdlib.h>
#include <unistd.h>

enum element measure_element(const struct test *test, const struct rank *rank)
{
    bool fnuz = rank->device.gpu.fnuz && test->type >= ncclFloat8e4m3;
    return (enum element)(test->type + (fnuz ? ELEMENT_E4M3_FNUZ - ELEMENT_E4M3 : 0));
}

static void wait_for_streams(const struct worker *worker)
{
    FOR_EACH_RANK(rank, worker) {
        device_use(&rank->device);
        ncclResult_t state = device_wait(&rank->device, rank->comm);
        if (state != ncclSuccess)
            library_failed("a call on the stream", state);
    }
}

/* Streams can share a hardware queue, where a copy would wait for ever behind a peer's spinning kernel. */
void measure_settle(const struct worker *worker)
{
    wait_for_streams(worker);
    workers_barrier();
}

static void group_start(bool needed)
{
    if (needed)
        LIBRARY(ncclGroupStart);
}

static void group_end(bool needed)
{
    if (needed)
        LIBRARY(ncclGroupEnd);
}

/* A launcher's barrier lets ranks go up to milliseconds apart, so they meet in a tiny collective. It is of the kind
 * being measured where possible, since NCCL_ALGO may leave others with no algorithm. */
static void meet_closely(const struct worker *worker)
{
    group_start(worker->count > 1);
    FOR_EACH_RANK(rank, worker) {
        char *own = rank->scratch + rank->number;
        if (collective->like == CALL_ALL_GATHER)
            LIBRARY(ncclAllGather, own, rank->scratch, 1, ncclUint8, rank->comm, rank->device.stream);
        else if (collective->like == CALL_REDUCE_SCATTER)
            LIBRARY(ncclReduceScatter, rank->scratch, own, 1, ncclUint8, ncclMax, rank->comm, rank->device.stream);
        else
            LIBRARY(ncclAllReduce, rank->scratch, rank->scratch, 1, ncclUint8, ncclMax, rank->comm,
                    rank->device.stream);
    }
    group_end(worker->count > 1);
    wait_for_streams(worker);
}

static void enqueue_step(const struct test *test, const struct rank *rank, size_t shift, int step)
{
    struct operands operands = collective_operands(test, rank, shift);
    operands.step = step;
    operands.op = test->op == OP_COMPRESSED ? tuttiCompressedSum : (ncclRedOp_t)MAX(test->op, 0);
    if (test->op == OP_MULSUM) {
        uint64_t factor = pattern_factor(measure_element(test, rank), rank->number);
        LIBRARY(ncclRedOpCreatePreMulSum, &operands.op, &factor, test->type, ncclScalarHostImmediate, rank->comm);
    }
    (options.device_kernel ? device_kernel_enqueue : collective->enqueue)(test, rank, &operands);
    if (test->op == OP_MULSUM)
        LIBRARY(ncclRedOpDestroy, operands.op, rank->comm);
}

static void enqueue(const struct worker *worker, const struct test *test, size_t shift)
{
    for (int step = 0, steps = collective_steps(worker->ranks->nranks); step < steps; step++) {
        group_start(worker->count > 1);
        FOR_EACH_RANK(rank, worker)
            enqueue_step(test, rank, shift, step);
        group_end(worker->count > 1);
    }
}

/* Successive calls move through the buffers, as in nccl-tests, so that small ones do not live in a cache. */
static size_t next_shift(const struct test *test, size_t shift)
{
    if (options.rotate)
        return shift ? 0 : ROTATION_BYTES;
    size_t bytes = test->total_count * element_bytes((enum element)test->type);
    return shift + 2 * bytes <= options.max_bytes ? shift + bytes : 0;
}

void measure_warm_up(const struct worker *worker, const struct test *test)
{
    alarm(options.timeout);
    size_t shift = 0;
    for (long i = 0; i < options.warmups; i++, shift = next_shift(test, shift))
        enqueue(worker, test, shift);
    wait_for_streams(worker);
}

static void begin_capture(const struct worker *worker)
{
    FOR_EACH_RANK(rank, worker) {
        device_use(&rank->device);
        must(runtime_capture_begin(&rank->device.gpu, rank->device.stream, CAPTURE_THREAD_LOCAL));
    }
}

static void end_capture(const struct worker *worker)
{
    FOR_EACH_RANK(rank, worker) {
        device_use(&rank->device);
        must(runtime_capture_end(&rank->device.gpu, rank->device.stream, &rank->graph));
    }
    workers_barrier();
}

static void launch_graphs(const struct worker *worker, long launches)
{
    for (long i = 0; i < launches; i++) {
        FOR_EACH_RANK(rank, worker) {
            device_use(&rank->device);
            must(runtime_graph_launch(&rank->device.gpu, rank->graph, rank->device.stream));
        }
    }
}

static void destroy_graphs(const struct worker *worker)
{
    measure_settle(worker);
    FOR_EACH_RANK(rank, worker) {
        device_use(&rank->device);
        runtime_graph_destroy(&rank->device.gpu, rank->graph);
    }
}

/* Marks the start (even) or the end (odd) of an iteration for -I: with events on a GPU, by the clock on the host. */
static void mark(const struct worker *worker, double *seconds, long index)
{
    if (!device_is_gpu(&worker->ranks->device)) {
        seconds[index / 2] += (index % 2 ? 1e-9 : -1e-9) * (double)now_ns();
        return;
    }
    FOR_EACH_RANK(rank, worker) {
        device_use(&rank->device);
        must(runtime_event_record(&rank->device.gpu, rank->events[index], rank->device.stream, false));
    }
}

static void read_marks(const struct worker *worker, double *seconds)
{
    FOR_EACH_RANK(rank, worker) {
        device_use(&rank->device);
        for (long i = 0; rank->events && i < options.iterations; i++) {
            float milliseconds;
            must(runtime_event_elapsed(&rank->device.gpu, rank->events[2 * i], rank->events[2 * i + 1], &milliseconds));
            seconds[i] = MAX(seconds[i], milliseconds * 1e-3);
        }
    }
    for (long i = 0; i < options.iterations; i++)
        seconds[i] /= (double)options.aggregated;
}

static void flush_instruction_caches(const struct worker *worker)
{
    FOR_EACH_RANK(rank, worker) {
        device_use(&rank->device);
        must(runtime_launch(&rank->device.gpu, &rank->flush, rank->flush_blocks, 64, &(int){0}, rank->device.stream));
    }
}

/* Returns the nanoseconds that do not count. */
static uint64_t enqueue_iterations(const struct worker *worker, const struct test *test, double *marks)
{
    bool grouped = options.aggregated > 1 && collective_steps(worker->ranks->nranks) == 1;
    uint64_t excluded = 0;
    size_t shift = 0;
    for (long i = 0; i < options.iterations; i++) {
        if (options.cache_flush && i % options.cache_flush == 0)
            flush_instruction_caches(worker);
        if (marks)
            mark(worker, marks, 2 * i);
        group_start(grouped);
        for (long call = 0; call < options.aggregated; call++, shift = next_shift(test, shift))
            enqueue(worker, test, shift);
        group_end(grouped);
        if (marks)
            mark(worker, marks, 2 * i + 1);
        if (options.blocking)
            wait_for_streams(worker);
        if (options.blocking == BLOCK_AND_MEET)
            meet_closely(worker);
        if (options.blocking == BLOCK_AND_MEET_UNTIMED) {
            uint64_t start = now_ns();
            meet_closely(worker);
            excluded += now_ns() - start;
        }
    }
    return excluded;
}

static void time_calls(const struct worker *worker, const struct test *test, struct measurement *result)
{
    enqueue(worker, test, 0);
    measure_settle(worker);
    if (options.graph_launches) {
        begin_capture(worker);
        enqueue_iterations(worker, test, NULL);
        end_capture(worker);
    }
    /* The first meeting may wake ranks that slept, so they are closer after a second. */
    meet_closely(worker);
    meet_closely(worker);
    uint64_t start = now_ns();
    if (options.graph_launches)
        launch_graphs(worker, options.graph_launches);
    else
        start += enqueue_iterations(worker, test, result->iteration_seconds);
    uint64_t enqueued = now_ns();
    wait_for_streams(worker);
    uint64_t finished = now_ns();

    double calls = (double)options.iterations * (double)options.aggregated * (double)MAX(options.graph_launches, 1);
    result->seconds = (double)(finished - start) * 1e-9 / calls;
    result->cpu_seconds = (double)(enqueued - start) * 1e-9 / calls;
    if (options.graph_launches)
        destroy_graphs(worker);
    if (result->iteration_seconds)
        read_marks(worker, result->iteration_seconds);
}

static size_t check_call(const struct worker *worker, const struct test *test)
{
    static _Thread_local size_t round;
    round++;
    measure_settle(worker);
    FOR_EACH_RANK(rank, worker)
        check_prepare(test, rank, round);
    measure_settle(worker);
    if (options.graph_launches)
        begin_capture(worker);
    enqueue(worker, test, 0);
    if (options.graph_launches) {
        end_capture(worker);
        launch_graphs(worker, 1);
        destroy_graphs(worker);
    }
    measure_settle(worker);
    size_t wrong = 0;
    FOR_EACH_RANK(rank, worker)
        wrong += check_count_wrong(test, rank, round);
    return wrong;
}

struct measurement measure(const struct worker *worker, const struct test *test)
{
    struct measurement result = {.taken = true, .checked = collective_checks(test)};
    if (options.per_iteration)
        result.iteration_seconds = allocate(options.iterations, sizeof(double));
    alarm(options.timeout);
    time_calls(worker, test, &result);
    for (long i = 0; result.checked && i < options.checks; i++) {
        size_t wrong = check_call(worker, test);
        result.wrong = MAX(result.wrong, wrong);
    }

    double values[] = {result.seconds, result.cpu_seconds, (double)result.wrong};
    const enum statistic ways[] = {(enum statistic)options.average, (enum statistic)options.average, STATISTIC_SUM};
    workers_reduce(worker, values, COUNT_OF(values), ways, COUNT_OF(ways));
    if (result.iteration_seconds)
        workers_reduce(worker, result.iteration_seconds, options.iterations, &(enum statistic){STATISTIC_MAX}, 1);
    result.seconds = values[0];
    result.cpu_seconds = values[1];
    result.wrong = (uint64_t)values[2];
    collective_bandwidths(test, worker->ranks->nranks, result.seconds, &result.algorithm_bandwidth,
                          &result.bus_bandwidth);
    return result;
}
