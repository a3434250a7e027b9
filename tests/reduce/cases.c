#include "cases.h"
#include "reference.h"
#include <math.h>
#include <stdio.h>
#include <string.h>

enum { GUARD_BYTES = 64, POISON = 0xa5, ALL_HALVES = 65536 };

static uint64_t seed;

static uint64_t random_bits(void)
{
    uint64_t mixed = seed += 0x9e3779b97f4a7c15;
    mixed = (mixed ^ mixed >> 30) * 0xbf58476d1ce4e5b9;
    mixed = (mixed ^ mixed >> 27) * 0x94d049bb133111eb;
    return mixed ^ mixed >> 31;
}

static unsigned random_below(unsigned limit)
{
    return random_bits() % limit;
}

/* Mixes any bits at all, the ends of the range, and numbers close enough for their sums to round and cancel. */
static uint64_t random_element(enum element type)
{
    uint64_t sign = 1ULL << (8 * element_bytes(type) - 1), mask = sign | (sign - 1);
    const double specials[] = {0, 1, INFINITY, NAN};
    uint64_t negative = random_below(2) * sign;
    switch (random_below(element_is_integer(type) ? 2 : 12)) {
    case 0:
        return random_bits() & mask;
    case 1:
        return (negative + random_below(7) - 3) & mask;
    case 2:
        return ((reference_nearest(type, specials[random_below(4)]) + random_below(3) - 1) ^ negative) & mask;
    default:
        return reference_nearest(type, ldexp((double)random_bits(), -62 - (int)random_below(4))) ^ negative;
    }
}

static uint64_t element_at(const struct job *job, const void *base, size_t index)
{
    uint64_t bits = 0;
    size_t bytes = element_bytes(job->how.type);
    memcpy(&bits, (const char *)base + job->offset + index * bytes, bytes);
    return bits;
}

static void set_source(const struct job *job, int source, size_t index, uint64_t bits)
{
    size_t bytes = element_bytes(job->how.type);
    // NOLINTNEXTLINE(clang-analyzer-core.NonNullParamChecker): place_operands has set every source
    memcpy((char *)job->pointers.sources[source] + job->offset + index * bytes, &bits, bytes);
}

/* Gives each operand a slot, with poison around it. The operands are aligned, in line with each other, or neither. */
static void place_operands(const struct subject *subject, struct job *job)
{
    size_t bytes_each = element_bytes(job->how.type), bytes = job->count * bytes_each;
    unsigned style = random_below(4), common = style ? random_below(128) : 0;
    for (int i = 0; i < job->nsources + job->ndestinations; i++) {
        size_t skew = (style >= 2 ? random_below(128) : common) / bytes_each * bytes_each;
        char *start = subject->arena + i * SLOT_BYTES + 2 * GUARD_BYTES + skew;
        memset(start - GUARD_BYTES, POISON, bytes + 2 * GUARD_BYTES);
        if (i < job->nsources)
            job->pointers.sources[i] = start - job->offset;
        else
            job->pointers.destinations[i - job->nsources] = start - job->offset;
    }
}

static uint64_t expected_element(const struct job *job, size_t index)
{
    uint64_t elements[JOB_SOURCES] = {0, job->factor};
    for (int s = 0; s < job->nsources; s++)
        elements[s] = element_at(job, job->pointers.sources[s], index);
    if (job->kind == JOB_SCALE)
        return reference_reduce((struct reduction){job->how.type, OP_PROD}, elements, 2);
    return job->kind == JOB_COPY ? elements[0] : reference_reduce(job->how, elements, job->nsources);
}

static bool guards_hold(const struct job *job, const unsigned char *destination)
{
    const unsigned char *start = destination + job->offset, *end = start + job->count * element_bytes(job->how.type);
    for (int i = 0; i < GUARD_BYTES; i++)
        if (start[-1 - i] != POISON || end[i] != POISON)
            return false;
    return true;
}

static bool job_fails(const struct subject *subject, const struct job *job)
{
    static uint64_t expected[ALL_HALVES];
    for (size_t i = 0; i < job->count; i++)
        expected[i] = expected_element(job, i);
    subject->run(subject, job);

    for (int d = 0; d < job->ndestinations; d++) {
        const void *destination = job->pointers.destinations[d];
        size_t i = 0;
        while (i < job->count && element_at(job, destination, i) == expected[i])
            i++;
        if (i == job->count && guards_hold(job, destination))
            continue;
        printf("%s: job %d, type %d, operator %d, %d sources, %zu elements, destination %d: ", subject->name, job->kind,
               job->how.type, job->how.op, job->nsources, job->count, d);
        if (i == job->count)
            printf("written out of bounds\n");
        else
            printf("element %zu is %#lx, not %#lx\n", i, element_at(job, destination, i), expected[i]);
        return true;
    }
    return false;
}

/* Every pair of 8-bit values, or every 16-bit value with a partner. */
static bool exhaustive_case_fails(const struct subject *subject, struct reduction how)
{
    struct job job = {JOB_REDUCE, how, .nsources = 2, .ndestinations = 1, .count = ALL_HALVES};
    place_operands(subject, &job);
    for (size_t i = 0; i < job.count; i++) {
        set_source(&job, 0, i, i);
        set_source(&job, 1, i, element_bytes(how.type) == 1 ? i >> 8 : random_element(how.type));
    }
    return job_fails(subject, &job);
}

static bool random_case_fails(const struct subject *subject, enum job_kind kind, struct reduction how, size_t count)
{
    struct job job = {kind, how, .nsources = 1, .ndestinations = 1, .count = count, .uncached = random_below(2)};
    job.offset = 8 * random_below(3);
    job.factor = random_element(how.type);
    if (kind == JOB_REDUCE)
        job.nsources = random_below(3) ? 1 + random_below(JOB_SOURCES) : 2;
    if (kind == JOB_REDUCE || (kind == JOB_COPY && subject->on_gpu))
        job.ndestinations = 1 + random_below(subject->on_gpu ? JOB_DESTINATIONS : 2);
    place_operands(subject, &job);

    unsigned in_place = kind == JOB_COPY && !subject->on_gpu ? 0 : random_below(1 << job.ndestinations);
    for (int d = 0, s = random_below(job.nsources); d < job.ndestinations && s < job.nsources; d++)
        if (in_place >> d & 1)
            job.pointers.destinations[d] = (void *)job.pointers.sources[s++];
    for (int s = 0; s < job.nsources; s++)
        for (size_t i = 0; i < count; i++)
            set_source(&job, s, i, random_element(how.type));
    return job_fails(subject, &job);
}

/* Short calls, and long ones that take several turns of every loop. */
static int sized_cases_failing(const struct subject *subject, enum job_kind kind, struct reduction how, int repeats)
{
    int failures = 0;
    for (int i = 0; i < repeats; i++) {
        size_t bytes = i == 0 ? 0 : i % 8 == 1 ? 2048 + random_below(8192) : random_below(i % 2 ? 24 : 300);
        failures += random_case_fails(subject, kind, how, bytes / element_bytes(how.type));
    }
    return failures;
}

int run_cases(const struct subject *subject)
{
    const int divisors[] = {1, 2, 3, 7, 8, 200, 131071};
    int failures = 0;
    seed = 1;
    for (enum element type = 0; type < ELEMENTS; type++) {
        for (enum reduce_op op = 0; op < (element_is_integer(type) ? OPS : OP_AND); op++) {
            struct reduction how = {type, op, 3};
            if (element_bytes(type) <= 2)
                failures += exhaustive_case_fails(subject, how);
            for (size_t i = 0; i < (op == OP_AVG ? sizeof divisors / sizeof *divisors : op == OP_SUM ? 4 : 1); i++) {
                how.divisor = divisors[i];
                how.headroom = subject->on_gpu ? 0 : random_below(3);
                failures += sized_cases_failing(subject, JOB_REDUCE, how, 16);
            }
        }
        failures += sized_cases_failing(subject, JOB_SCALE, (struct reduction){type}, 32);
        failures += sized_cases_failing(subject, JOB_COPY, (struct reduction){type}, 32);
    }
    printf("%s: %d cases failed\n", subject->name, failures);
    return failures;
}
