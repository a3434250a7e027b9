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

static void require_same_everywhere(const struct rank *rank, const char *data, size_t bytes)
{
    uint64_t hash = 0, extremes[2];
    for (size_t i = 0; i < bytes; i++)
        hash = hash_mix(hash, (uint8_t)data[i] + 1);
    OK(ncclAllReduce((uint64_t[]){hash, ~hash}, extremes, 2, ncclUint64, ncclMax, rank->comm, NULL));
    CHECK(extremes[0] == hash && extremes[1] == ~hash);
}

/* The bound is that of docs/inference.md. Each rank has other vector instructions, where the processor has them. */
BODY(compression_holds_its_bound)
{
    int n = rank->nranks;
    uint64_t seed = 11;
    size_t inexact = 0;
    setenv("TUTTI_SIMD", rank->rank % 2 ? "portable" : "auto", 1);
    rank_join(rank);
    for (int round = 0; round < 24; round++) {
        const struct format *format = &formats[round % 3];
        bool scatters = round % 4 == 3, averages = random_one_in(&seed, 2), in_place = random_one_in(&seed, 2);
        size_t share = 1 + random_below(&seed, round < 6 ? 20 : 600), count = share * n,
               bytes = count * size_of(format);
        char *inputs = malloc((n + 2) * bytes), *send = inputs + n * bytes, *recv = in_place ? send : send + bytes;
        for (int owner = 0; owner < n; owner++)
            draw_input(format, seed, owner, inputs + owner * bytes, count);
        double *values = malloc(n * count * sizeof *values);
        for (size_t i = 0; i < n * count; i++)
            values[i] = get(format, inputs, i);
        memcpy(send, inputs + rank->rank * bytes, bytes);
        size_t first = scatters ? rank->rank * share : 0, length = scatters ? share : count;
        OK((scatters ? ncclReduceScatter : ncclAllReduce)(send, recv + first * size_of(format), length, format->type,
                                                          averages ? tuttiCompressedAvg : tuttiCompressedSum,
                                                          rank->comm, NULL));
        for (size_t i = first; i < first + length; i++) {
            double exact = 0, largest = 0, divisor = averages ? n : 1, got = get(format, recv, i);
            for (int owner = 0; owner < n; owner++) {
                exact += values[owner * count + i] / divisor;
                largest += largest_near(values + owner * count, i, count) / divisor;
            }
            double step = 1.0 / 126 + ldexp(1, -format->fraction_bits - 1);
            double floor = format->type == ncclFloat16 ? 0x1p-24 : 0x1p-127;
            double bound = (pow(1 + step, n) - 1) * largest + 2 * n * floor;
            REQUIRE(rank, isnan(exact) ? isnan(got) : got == exact || fabs(got - exact) <= bound,
                    "round %d, element %zu: %g is not within %g of %g", round, i, got, bound, exact);
            inexact += fabs(got - exact) > ldexp(largest, -12) && format->type == ncclFloat32;
        }
        if (!scatters)
            require_same_everywhere(rank, recv, bytes);
        free(inputs);
        free(values);
    }
    CHECK(inexact > 0);
}

BODY(the_largest_values_stay_finite)
{
    for (const struct format *format = formats; format < formats + COUNT_OF(formats); format++) {
        double largest = ldexp(2 - ldexp(1, -format->fraction_bits), format->bias);
        float word;
        put(format, &word, 0, rank->rank ? 0 : -largest);
        OK(ncclAllReduce(&word, &word, 1, format->type, tuttiCompressedSum, rank->comm, NULL));
        CHECK(fabs(get(format, &word, 0) + largest) <= largest / 64);
    }
}

/* Gives the bytes that the rank sends for a reduction of small whole numbers. */
static uint64_t traffic_of(struct rank *rank, size_t count, ncclRedOp_t op)
{
    tuttiLinkCounters_t before, after;
    struct buffer buffer = buffer_alloc(rank, BUFFER_PLAIN, count * sizeof(float));
    float *values = (float *)buffer.host;
    for (size_t i = 0; i < count; i++)
        values[i] = (float)(i % 61);
    OK(tuttiCommGetLinkCounters(rank->comm, !rank->rank, &before, sizeof before));
    upload(rank, &buffer);
    OK(ncclAllReduce(buffer.device, buffer.device, count, ncclFloat, op, rank->comm, rank->stream));
    download(rank, &buffer);
    OK(tuttiCommGetLinkCounters(rank->comm, !rank->rank, &after, sizeof after));
    for (size_t i = 0; i < count; i++)
        CHECK(values[i] == (float)(i % 61) * (op == ncclMax ? 1 : 2));
    buffer_free(rank, &buffer);
    return after.sentBytes - before.sentBytes;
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

/* The buffers are an element off their alignment, and on a GPU every other call is a graph's. */
BODY(the_fused_call_agrees_with_float64)
{
    static const size_t shapes[][2] = {{1, 4096}, {3, 1}, {7, 333}, {0, 5}, {5, 0}};
    for (size_t round = 0; round < 3 * COUNT_OF(shapes); round++) {
        const struct format *format = &formats[round % 3];
        size_t rows = shapes[round / 3][0], width = shapes[round / 3][1],
               room = (MAX(rows, 1) * width + 1) * size_of(format);
        struct buffer buffer = buffer_alloc(rank, BUFFER_PLAIN, OPERANDS * room);
        char *host[OPERANDS], *device[OPERANDS];
        for (int operand = 0; operand < OPERANDS; operand++) {
            size_t at = (operand == RECV && round % 4 == 0 ? SEND : operand) * room + size_of(format);
            host[operand] = buffer.host + at;
            device[operand] = buffer.device + at;
            for (size_t i = 0; i < room / size_of(format) - 1 && operand != RECV; i++)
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
    CASE(the_largest_values_stay_finite, .nranks = 2, .hosts = "1"),
    CASE(only_what_was_asked_for_is_compressed, .nranks = 2, .hosts = "1"),
    CASE(only_what_was_asked_for_is_compressed, .nranks = 2, .hosts = "1", .settings = "TUTTI_COMPRESS_FROM=4M"),
    CASE(compression_is_part_of_the_call, .nranks = 2),
    CASE(the_fused_call_agrees_with_float64, .nranks = 1),
    CASE(the_fused_call_agrees_with_float64, .nranks = 3, .hosts = "2", .host_streams = true),
    CASE(the_fused_call_agrees_with_float64, .nranks = 2, .layout = AS_THREADS, .settings = "TUTTI_SIMD=portable"),
    CASE(the_fused_call_refuses_bad_arguments, .nranks = 1),
    {0}};

const struct test_case gpu_inference[] = {
    CASE(the_fused_call_agrees_with_float64, .nranks = 2, .devices = "cuda"),
    CASE(the_fused_call_agrees_with_float64, .nranks = 2, .devices = "cuda", .layout = AS_THREADS),
    CASE(the_fused_call_agrees_with_float64, .nranks = 2, .devices = "cuda,host"),
    CASE(only_what_was_asked_for_is_compressed, .nranks = 2, .devices = "cuda,host", .hosts = "1",
         .settings = "TUTTI_COMPRESS_FROM=8M"),
    {0}};
