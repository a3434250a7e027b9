/* Compressed reductions and the fused all-reduce, against float64. */
#include "api/cases.h"
#include "harness/random.h"
#include "reduce/levels.h"
#include <math.h>

static const struct format {
    ncclDataType_t type;
    int fraction_bits, bias;
} formats[] = {{ncclFloat32, 23, 127}, {ncclFloat16, 10, 15}, {ncclBfloat16, 7, 127}};

static size_t size_of(const struct format *format)
{
    return element_bytes((enum element)format->type);
}

static double get(const struct format *format, const void *base, size_t i)
{
    uint32_t bits = 0, sign = 1U << (8 * size_of(format) - 1), one = 1U << format->fraction_bits;
    memcpy(&bits, (const char *)base + i * size_of(format), size_of(format));
    int exponent = (int)((bits & (sign - 1)) / one);
    double value = ldexp(bits % one + (exponent ? one : 0), MAX(exponent, 1) - format->bias - format->fraction_bits);
    value = exponent <= 2 * format->bias ? value : bits % one ? NAN : INFINITY;
    return bits & sign ? -value : value;
}

static void put(const struct format *format, void *base, size_t i, double value)
{
    uint64_t bits = element_from_float((enum element)format->type, (float)value);
    memcpy((char *)base + i * size_of(format), &bits, size_of(format));
}

static double uniform(uint64_t *random)
{
    return (double)random_below(random, 1 << 24) / (1 << 23) - 1;
}

/* The barriers keep allocations, which wait for the whole GPU, away from the calls. */
static void upload(struct rank *rank, const struct buffer *buffer)
{
    buffer_upload(rank, buffer, buffer->bytes);
    OK(rank_wait(rank));
    job_barrier(rank, 1);
}

static void download(struct rank *rank, const struct buffer *buffer)
{
    buffer_download(rank, buffer, buffer->bytes);
    OK(rank_wait(rank));
    job_barrier(rank, 1);
}

/* Magnitudes change every few dozen elements, from the subnormals up to where sums could overflow. */
static void draw_input(const struct format *format, uint64_t seed, int owner, void *input, size_t count)
{
    uint64_t common = seed, own = hash_mix(seed, owner + 1);
    for (size_t i = 0, exponent = 0; i < count; i++) {
        if (random_one_in(&common, 70))
            exponent = random_below(&common, 2 * format->bias);
        double value = ldexp(uniform(&own), (int)exponent - format->bias - 4);
        static const double specials[] = {INFINITY, -INFINITY, NAN, 0};
        put(format, input, i, random_one_in(&own, 300) ? specials[random_below(&own, COUNT_OF(specials))] : value);
    }
}

/* The largest finite magnitude that can share a block with element i. */
static double largest_near(const double *input, size_t i, size_t count)
{
    double largest = 0;
    for (size_t near = i - MIN(i, 31); near < MIN(count, i + 32); near++)
        largest = isfinite(input[near]) ? MAX(largest, fabs(input[near])) : largest;
    return largest;
}

static void require_same_everywhere(struct rank *rank, const char *data, size_t bytes)
{
    uint64_t hash = 0;
    for (size_t i = 0; i < bytes; i++)
        hash = hash_mix(hash, (uint8_t)data[i] + 1);
    struct buffer extremes = buffer_alloc(rank, BUFFER_PLAIN, 2 * sizeof hash);
    memcpy(extremes.host, (uint64_t[]){hash, ~hash}, extremes.bytes);
    upload(rank, &extremes);
    OK(ncclAllReduce(extremes.device, extremes.device, 2, ncclUint64, ncclMax, rank->comm, rank->stream));
    download(rank, &extremes);
    CHECK(memcmp(extremes.host, (uint64_t[]){hash, ~hash}, extremes.bytes) == 0);
    buffer_free(rank, &extremes);
}

struct trial {
    const struct format *format;
    enum call_kind kind;
    bool averages, in_place;
    size_t count, shift; /* of a rank's input, in elements */
    uint64_t seed;
};

/* The bound is that of docs/inference.md. Gives how many results are too far off to have come from an ordinary sum. */
static size_t check_bound(const struct rank *rank, struct trial trial, const double *inputs, const char *recv,
                          size_t first, size_t end)
{
    const struct format *format = trial.format;
    size_t inexact = 0;
    int n = rank->nranks;
    double step = 1.0 / 126 + ldexp(1, -format->fraction_bits - 1), growth = pow(1 + step, n) - 1;
    double floor = format->type == ncclFloat16 ? 0x1p-24 : 0x1p-127, divisor = trial.averages ? n : 1;
    for (size_t i = first; i < end; i++) {
        double exact = 0, largest = 0, got = get(format, recv, i);
        for (int owner = 0; owner < n; owner++) {
            exact += inputs[owner * trial.count + i] / divisor;
            largest += largest_near(inputs + owner * trial.count, i, trial.count) / divisor;
        }
        double bound = growth * largest + 2 * n * floor;
        REQUIRE(rank, isnan(exact) ? isnan(got) : got == exact || fabs(got - exact) <= bound,
                "element %zu: %g is not within %g of %g", i, got, bound, exact);
        inexact += fabs(got - exact) > ldexp(largest, -12) && format->type == ncclFloat32;
    }
    return inexact;
}

static size_t run_trial(struct rank *rank, struct trial trial)
{
    const struct format *format = trial.format;
    size_t count = trial.count, size = size_of(format), bytes = count * size, first = 0, length = count;
    size_t send = trial.shift * size, recv = trial.in_place ? send : round_up(send + bytes, 16);
    struct buffer buffer = buffer_alloc(rank, BUFFER_PLAIN, recv + bytes + 1);
    double *inputs = calloc(rank->nranks * count, sizeof *inputs);
    for (int turn = 1; turn <= rank->nranks; turn++) {
        int owner = (rank->rank + turn) % rank->nranks;
        draw_input(format, trial.seed, owner, buffer.host + send, count);
        for (size_t i = 0; i < count; i++)
            inputs[owner * count + i] = get(format, buffer.host + send, i);
    }
    buffer.host[recv + bytes] = 'G';
    upload(rank, &buffer);
    ncclRedOp_t op = trial.averages ? tuttiCompressedAvg : tuttiCompressedSum;
    char *from = buffer.device + send, *to = buffer.device + recv;
    if (trial.kind == CALL_ALL_REDUCE) {
        OK(ncclAllReduce(from, to, count, format->type, op, rank->comm, rank->stream));
    } else if (trial.kind == CALL_REDUCE) {
        length = rank->rank == 1 ? count : 0;
        OK(ncclReduce(from, to, count, format->type, op, 1, rank->comm, rank->stream));
    } else {
        length = count / rank->nranks;
        first = rank->rank * length;
        OK(ncclReduceScatter(from, to + first * size, length, format->type, op, rank->comm, rank->stream));
    }
    download(rank, &buffer);
    CHECK(buffer.host[recv + bytes] == 'G');
    size_t inexact = check_bound(rank, trial, inputs, buffer.host + recv, first, first + length);
    if (trial.kind == CALL_ALL_REDUCE)
        require_same_everywhere(rank, buffer.host + recv, bytes);
    buffer_free(rank, &buffer);
    free(inputs);
    return inexact;
}

/* Processes have other vector instructions, where the processor has them. The last trials are long enough for several
 * thread blocks and segments. */
BODY(compression_holds_its_bound)
{
    uint64_t seed = 11;
    size_t inexact = 0;
    if (!rank->comm) {
        setenv("TUTTI_SIMD", rank->rank % 2 ? "portable" : "auto", 1);
        rank_join(rank);
    }
    for (int round = 0; round < 28; round++) {
        struct trial trial = {&formats[round % 3], round % 4 == 3   ? CALL_REDUCE_SCATTER
                                                   : round % 8 == 2 ? CALL_REDUCE
                                                                    : CALL_ALL_REDUCE};
        trial.averages = random_one_in(&seed, 2);
        trial.in_place = random_one_in(&seed, 2);
        trial.shift = random_one_in(&seed, 3);
        trial.count = rank->nranks * (1 + random_below(&seed, round < 6    ? 20
                                                              : round < 24 ? 600
                                                                           : 40000 / rank->nranks));
        trial.seed = seed;
        rank_doing(rank, "in round %d", round);
        inexact += run_trial(rank, trial);
    }
    CHECK(inexact > 0);
}

/* Gives the compressed sum of one value from each rank. */
static double sum_of(struct rank *rank, const struct format *format, double value)
{
    struct buffer word = buffer_alloc(rank, BUFFER_PLAIN, size_of(format));
    put(format, word.host, 0, value);
    upload(rank, &word);
    OK(ncclAllReduce(word.device, word.device, 1, format->type, tuttiCompressedSum, rank->comm, rank->stream));
    download(rank, &word);
    value = get(format, word.host, 0);
    buffer_free(rank, &word);
    return value;
}

BODY(only_an_overflow_is_infinite)
{
    for (const struct format *format = formats; format < formats + COUNT_OF(formats); format++) {
        double largest = ldexp(2 - ldexp(1, -format->fraction_bits), format->bias);
        CHECK(fabs(sum_of(rank, format, rank->rank ? 0 : -largest) + largest) <= largest / 64);
        CHECK(sum_of(rank, format, largest) == INFINITY);
    }
}

/* With TUTTI_COMPRESS_FROM. Beside a 64, the codes hold no fraction, and the bias must keep its own. */
BODY(a_factor_comes_before_compression_and_a_bias_after)
{
    enum { COUNT = 5000 };
    struct buffer buffer = buffer_alloc(rank, BUFFER_PLAIN, sizeof(float[2][COUNT]));
    float *values = (float *)buffer.host, *device = (float *)buffer.device, factor = 3;
    for (size_t i = 0; i < COUNT; i++) {
        values[i] = i % 4 == 0 ? 32 : i % 4 == 1 ? 0.01F : 1.0F / 3 * (float)(2 * (i % 7));
        values[COUNT + i] = 0.125F * (float)rank->rank;
    }
    ncclRedOp_t op;
    OK(ncclRedOpCreatePreMulSum(&op, &factor, ncclFloat, ncclScalarHostImmediate, rank->comm));
    upload(rank, &buffer);
    OK(ncclAllReduceWithBias(device, device, COUNT, ncclFloat, op, rank->comm, rank->stream, device + COUNT));
    download(rank, &buffer);
    for (size_t i = 0; i < COUNT; i++) {
        float each = i % 4 == 0 ? 96 : i % 4 == 1 ? 0 : (float)(2 * (i % 7));
        REQUIRE(rank, values[i] == 2 * each + values[COUNT + i], "element %zu is %g", i, values[i]);
    }
    OK(ncclRedOpDestroy(op, rank->comm));
    buffer_free(rank, &buffer);
}

/* Gives the bytes that the rank receives for a reduction of small whole numbers. What a GPU sends may still be with its
 * proxy when the call ends. */
static uint64_t traffic_of(struct rank *rank, size_t count, ncclRedOp_t op)
{
    tuttiLinkCounters_t before, after;
    struct buffer buffer = buffer_alloc(rank, BUFFER_PLAIN, count * sizeof(float));
    float *values = (float *)buffer.host;
    for (size_t i = 0; i < count; i++)
        values[i] = (float)(i % 61);
    OK(tuttiCommGetLinkCounters(rank->comm, !rank->rank, &before, sizeof before));
    job_barrier(rank, 1); /* so that nothing arrives before that reading */
    upload(rank, &buffer);
    OK(ncclAllReduce(buffer.device, buffer.device, count, ncclFloat, op, rank->comm, rank->stream));
    download(rank, &buffer);
    OK(tuttiCommGetLinkCounters(rank->comm, !rank->rank, &after, sizeof after));
    for (size_t i = 0; i < count; i++)
        CHECK(values[i] == (float)(i % 61) * (op == ncclMax ? 1 : 2));
    buffer_free(rank, &buffer);
    return after.receivedBytes - before.receivedBytes;
}

BODY(only_what_was_asked_for_is_compressed)
{
    enum { SMALL = 100000, LARGE = 3000000 };
    CHECK(traffic_of(rank, SMALL, tuttiCompressedSum) < SMALL * 1.1);
    CHECK(traffic_of(rank, SMALL, ncclSum) >= 4 * SMALL);
    CHECK(traffic_of(rank, LARGE, ncclMax) >= 4 * LARGE);
    CHECK((traffic_of(rank, LARGE, ncclSum) < LARGE * 1.1) == (getenv("TUTTI_COMPRESS_FROM") != NULL));
}

BODY(compression_is_part_of_the_call)
{
    float value = 1;
    REFUSED(ncclAllReduce(&value, &value, 1, ncclInt, tuttiCompressedSum, rank->comm, NULL), ncclInvalidArgument,
            "a compressed sum takes float32, float16 or bfloat16, not int32");
    REFUSED(ncclAllReduce(&value, &value, 1, ncclFloat, rank->rank ? tuttiCompressedSum : ncclSum, rank->comm, NULL),
            ncclInvalidUsage, "float32 compressed sum");
}

enum { SEND, RECV, RESIDUAL, WEIGHT, OPERANDS };

/* Multiples of 1/8, so that sums are exact in any order. */
static double term(int owner, size_t i)
{
    return (double)(hash_mix(owner + 1, i + 1) % 33) / 8 - 2;
}

static void check_row(const struct rank *rank, const struct format *format, char *const *operands, size_t start,
                      size_t width)
{
    double squares = 0;
    for (size_t i = start; i < start + width; i++) {
        double sum = term(-2, i);
        for (int owner = 0; owner < rank->nranks; owner++)
            sum += term(owner, i);
        CHECK(get(format, operands[RESIDUAL], i) == sum);
        squares += sum * sum;
    }
    for (size_t i = 0; i < width; i++) {
        double exact = get(format, operands[RESIDUAL], start + i) / sqrt(squares / (double)width + 0.25) * term(-3, i);
        double got = get(format, operands[RECV], start + i);
        REQUIRE(rank, fabs(got - exact) <= fabs(exact) * (ldexp(1, -format->fraction_bits - 1) + 1e-6), "%g is not %g",
                got, exact);
    }
}

/* In every other shape the buffers are an element off their alignment, so the shape that gives each block whole rows
 * comes twice. On a GPU every other call is a graph's. */
BODY(the_fused_call_agrees_with_float64)
{
    static const size_t shapes[][2] = {{1, 4096}, {3, 1}, {7, 333}, {0, 5}, {5, 0}, {29, 5120}, {32, 4096}, {32, 4096}};
    for (size_t round = 0; round < 3 * COUNT_OF(shapes); round++) {
        const struct format *format = &formats[round % 3];
        size_t rows = shapes[round / 3][0], width = shapes[round / 3][1], count = MAX(rows, 1) * width,
               room = round_up((count + 1) * size_of(format), 16);
        struct buffer buffer = buffer_alloc(rank, BUFFER_PLAIN, OPERANDS * room);
        char *host[OPERANDS], *device[OPERANDS];
        for (int operand = 0; operand < OPERANDS; operand++) {
            size_t at =
                (operand == RECV && round % 4 == 0 ? SEND : operand) * room + (round / 3 % 2 ? 0 : size_of(format));
            host[operand] = buffer.host + at;
            device[operand] = buffer.device + at;
            for (size_t i = 0; i < count && operand != RECV; i++)
                put(format, host[operand], i, term(operand == SEND ? rank->rank : -operand, i));
        }
        upload(rank, &buffer);
        void *graph = NULL;
        bool captures = rank->gpu.kind != DEVICE_HOST && round % 2 && rows && width;
        if (captures)
            OK(runtime_capture_begin(&rank->gpu, rank->stream, CAPTURE_THREAD_LOCAL));
        OK(tuttiAllReduceAddRMSNorm(device[SEND], device[RECV], device[RESIDUAL], device[WEIGHT], rows, width, 0.25F,
                                    format->type, rank->comm, rank->stream));
        if (captures)
            OK(runtime_capture_end(&rank->gpu, rank->stream, &graph)
                   ?: runtime_graph_launch(&rank->gpu, graph, rank->stream));
        download(rank, &buffer);
        for (size_t row = 0; row < rows; row++)
            check_row(rank, format, host, row * width, width);
        if (captures)
            runtime_graph_destroy(&rank->gpu, graph);
        buffer_free(rank, &buffer);
    }
}

/* The ranks share a launch, though their buffers differ and the last one only sums. */
static void one_thread_makes_the_fused_calls(struct rank *ranks, int nranks)
{
    enum { WIDTH = 1000, MOST_RANKS = 3 };
    for (size_t rows = 2; rows < 200; rows *= 50) {
        struct buffer buffers[MOST_RANKS];
        size_t count = rows * WIDTH;
        for (int i = 0; i < nranks; i++) {
            rank_select(&ranks[i]);
            buffers[i] = buffer_alloc(&ranks[i], BUFFER_PLAIN, OPERANDS * count * sizeof(float));
            for (size_t at = 0; at < OPERANDS * count; at++)
                put(formats, buffers[i].host, at, term(at < count ? i : -(int)(at / count), at % count));
            buffer_upload(&ranks[i], &buffers[i], buffers[i].bytes);
        }
        MUST(ranks, ncclGroupStart());
        for (const struct rank *rank = ranks; rank < ranks + nranks; rank++) {
            float *send = (float *)buffers[rank->rank].device, *recv = send + RECV * count;
            OK(rank->rank == nranks - 1
                   ? ncclAllReduce(send, recv, count, ncclFloat, ncclSum, rank->comm, rank->stream)
                   : tuttiAllReduceAddRMSNorm(send, recv, send + RESIDUAL * count, send + WEIGHT * count, rows, WIDTH,
                                              0.25F, ncclFloat, rank->comm, rank->stream));
        }
        MUST(ranks, ncclGroupEnd());
        for (const struct rank *rank = ranks; rank < ranks + nranks; rank++) {
            struct buffer *own = &buffers[rank->rank];
            char *host[OPERANDS];
            for (int operand = 0; operand < OPERANDS; operand++)
                host[operand] = own->host + operand * count * sizeof(float);
            rank_select(rank);
            buffer_download(rank, own, own->bytes);
            OK(rank_wait(rank));
            for (size_t row = 0; row < rows && rank->rank < nranks - 1; row++)
                check_row(rank, formats, host, row * WIDTH, WIDTH);
            for (size_t i = 0; i < count && rank->rank == nranks - 1; i++)
                CHECK(get(formats, host[RECV], i) == term(0, i) + term(1, i) + term(2, i));
            buffer_free(rank, own);
        }
    }
}

BODY(a_failed_sum_leaves_the_residual_alone)
{
    enum { WIDTH = 4096 };
    struct buffer buffer = buffer_alloc(rank, BUFFER_PLAIN, sizeof(float[OPERANDS][WIDTH]));
    float *values = (float *)buffer.host, *device = (float *)buffer.device;
    for (int i = 0; i < OPERANDS * WIDTH; i++)
        values[i] = 1;
    upload(rank, &buffer);
    ncclResult_t result =
        tuttiAllReduceAddRMSNorm(device, device + RECV * WIDTH, device + RESIDUAL * WIDTH, device + WEIGHT * WIDTH, 1,
                                 WIDTH >> rank->rank, 0, ncclFloat, rank->comm, rank->stream);
    buffer_download(rank, &buffer, buffer.bytes);
    REFUSED(rank_wait(rank) ?: result, ncclInvalidUsage, "disagree");
    for (int i = 0; i < WIDTH; i++)
        CHECK(values[RESIDUAL * WIDTH + i] == 1);
    job_barrier(rank, 1);
    buffer_free(rank, &buffer);
}

BODY(the_fused_call_refuses_bad_arguments)
{
    float data[4] = {0}, residual[4] = {0}, weight[2] = {0};
    ncclComm_t comm = rank->comm;
    ncclResult_t bad = ncclInvalidArgument;
    REFUSED(tuttiAllReduceAddRMSNorm(data, data, residual, weight, 2, 2, 0, ncclInt, comm, NULL), bad, "not int32");
    REFUSED(tuttiAllReduceAddRMSNorm(data, data, residual, weight, 2, 2, NAN, ncclFloat, comm, NULL), bad, "epsilon");
    REFUSED(tuttiAllReduceAddRMSNorm(data, data, NULL, weight, 2, 2, 0, ncclFloat, comm, NULL), bad,
            "residual buffer is NULL");
    REFUSED(tuttiAllReduceAddRMSNorm(data, data, data, weight, 2, 2, 0, ncclFloat, comm, NULL), bad,
            "must not overlap");
    REFUSED(tuttiAllReduceAddRMSNorm(data, data, residual, weight, SIZE_MAX, 2, 0, ncclFloat, comm, NULL), bad,
            "more than memory");
    CHECK(sum_over(rank, comm, 1) == 1);
}

const struct test_case inference[] = {
    CASE(compression_holds_its_bound, .nranks = 2, .hosts = "1", .unjoined = true),
    CASE(compression_holds_its_bound, .nranks = 5, .hosts = "2", .unjoined = true),
    CASE(compression_holds_its_bound, .nranks = 4, .hosts = "2", .unjoined = true, .settings = "TUTTI_ALGO=ring"),
    CASE(compression_holds_its_bound, .nranks = 4, .hosts = "2", .unjoined = true, .settings = "TUTTI_ALGO=direct"),
    CASE(compression_holds_its_bound, .nranks = 3, .hosts = "1", .unjoined = true,
         .settings = "TUTTI_ALGO=allreduce:exchange"),
    CASE(only_an_overflow_is_infinite, .nranks = 2, .hosts = "1"),
    CASE(a_factor_comes_before_compression_and_a_bias_after, .nranks = 2, .hosts = "1",
         .settings = "TUTTI_COMPRESS_FROM=1"),
    CASE(only_what_was_asked_for_is_compressed, .nranks = 2, .hosts = "1"),
    CASE(only_what_was_asked_for_is_compressed, .nranks = 2, .hosts = "1", .settings = "TUTTI_COMPRESS_FROM=4M"),
    CASE(compression_is_part_of_the_call, .nranks = 2),
    CASE(the_fused_call_agrees_with_float64, .nranks = 1),
    CASE(the_fused_call_agrees_with_float64, .nranks = 3, .hosts = "2", .host_streams = true),
    CASE(the_fused_call_agrees_with_float64, .nranks = 2, .layout = AS_THREADS, .settings = "TUTTI_SIMD=portable"),
    CASE(the_fused_call_refuses_bad_arguments, .nranks = 1),
    {0}};

/* Threads on one GPU, or processes that are made to spin there, so that these also suit a machine with one real GPU. */
#define GPU_THREADS .devices = "cuda", .layout = AS_THREADS
#define NO_PEERS "NCCL_P2P_DISABLE=1"
#define SPIN "TUTTI_GPU_PATH=spin"

const struct test_case gpu_inference[] = {
    CASE(compression_holds_its_bound, .nranks = 2, GPU_THREADS, .settings = NO_PEERS),
    CASE(compression_holds_its_bound, .nranks = 4, GPU_THREADS, .hosts = "2", .settings = SPIN),
    CASE(compression_holds_its_bound, .nranks = 3, GPU_THREADS,
         .settings = NO_PEERS " TUTTI_ALGO=ring TUTTI_GPU_STAGING=128K"),
    CASE(compression_holds_its_bound, .nranks = 5, GPU_THREADS, .settings = NO_PEERS " TUTTI_ALGO=circulant"),
    CASE(compression_holds_its_bound, .nranks = 3, GPU_THREADS, .settings = NO_PEERS " TUTTI_ALGO=allreduce:exchange"),
    CASE(compression_holds_its_bound, .nranks = 10, GPU_THREADS,
         .settings = NO_PEERS " TUTTI_ALGO=direct NCCL_MAX_CTAS=1 CUDA_DEVICE_MAX_CONNECTIONS=32"),
    CASE(only_an_overflow_is_infinite, .nranks = 2, GPU_THREADS, .settings = NO_PEERS),
    CASE(a_factor_comes_before_compression_and_a_bias_after, .nranks = 2, GPU_THREADS,
         .settings = NO_PEERS " TUTTI_COMPRESS_FROM=1"),
    CASE(only_what_was_asked_for_is_compressed, .nranks = 2, .devices = "cuda", .hosts = "1",
         .settings = SPIN " TUTTI_COMPRESS_FROM=8M"),
    CASE(only_what_was_asked_for_is_compressed, .nranks = 2, .devices = "cuda,host", .hosts = "1",
         .settings = "TUTTI_COMPRESS_FROM=8M"),
    CASE(the_fused_call_agrees_with_float64, .nranks = 1, .devices = "cuda"),
    CASE(the_fused_call_agrees_with_float64, .nranks = 2, .devices = "cuda"),
    CASE(the_fused_call_agrees_with_float64, .nranks = 2, .devices = "cuda,host"),
    CASE(the_fused_call_agrees_with_float64, .nranks = 2, GPU_THREADS),
    CASE(the_fused_call_agrees_with_float64, .nranks = 4, GPU_THREADS, .settings = "NCCL_P2P_DIRECT_DISABLE=1"),
    CASE(the_fused_call_agrees_with_float64, .nranks = 3, GPU_THREADS, .hosts = "2", .settings = SPIN),
    CASE(the_fused_call_agrees_with_float64, .nranks = 2, GPU_THREADS, .settings = NO_PEERS " TUTTI_COMPRESS_FROM=1"),
    CASE(one_thread_makes_the_fused_calls, .nranks = 3, .devices = "cuda", .layout = AS_GROUP),
    CASE(one_thread_makes_the_fused_calls, .nranks = 3, .devices = "cuda", .layout = AS_GROUP, .settings = NO_PEERS),
    CASE(a_failed_sum_leaves_the_residual_alone, .nranks = 2, GPU_THREADS),
    {0}};
