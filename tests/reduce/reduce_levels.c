/* The host's arithmetic against the reference: reduce_levels portable|avx2|avx512|neon|conversion */
#include "cases.h"
#include "from_double.h"
#include "reduce/reduce.h"
#include "reference.h"
#include <math.h>
#include <stdio.h>
#include <string.h>

static void run_on_host(const struct subject *subject, const struct job *job)
{
    const struct reduce_kernels *kernels = subject->context;
    const void *sources[JOB_SOURCES] = {0};
    for (int s = 0; s < job->nsources; s++)
        sources[s] = (const char *)job->pointers.sources[s] + job->offset;
    char *out = (char *)job->pointers.destinations[0] + job->offset;
    char *also = job->ndestinations > 1 ? (char *)job->pointers.destinations[1] + job->offset : NULL;
    if (job->kind == JOB_REDUCE)
        kernels->reduce(job->how, sources, job->nsources, out, also, job->count, job->uncached);
    else if (job->kind == JOB_SCALE)
        kernels->scale(job->how.type, sources[0], &job->factor, out, job->count);
    else
        kernels->copy_uncached(out, sources[0], job->count * element_bytes(job->how.type));
}

static bool conversion_fails(enum element type, double value, uint64_t expected)
{
    uint64_t bits = element_from_double(type, value);
    if (bits != expected)
        printf("type %d: %a became %#lx, not %#lx\n", type, value, bits, expected);
    return bits != expected;
}

static int conversions_failing(void)
{
    static const struct {
        enum element type;
        double value;
        uint64_t bits;
    } known[] = {
        {ELEMENT_INT8, -2.5, 0xfe},
        {ELEMENT_INT8, -300, 0x80},
        {ELEMENT_UINT8, 300, 0xff},
        {ELEMENT_UINT32, -1, 0},
        {ELEMENT_INT32, NAN, 0},
        {ELEMENT_INT64, 1e30, INT64_MAX},
        {ELEMENT_INT64, -1e30, 1ULL << 63},
        {ELEMENT_UINT64, 1e30, UINT64_MAX},
        {ELEMENT_FLOAT16, 65504, 0x7bff},
        {ELEMENT_FLOAT16, 65520, 0x7c00},
        {ELEMENT_FLOAT32, 0.1, 0x3dcccccd},
        {ELEMENT_FLOAT64, -2, 3ULL << 62},
        {ELEMENT_BFLOAT16, 1, 0x3f80},
        {ELEMENT_BFLOAT16, 1e300, 0x7f80},
        {ELEMENT_BFLOAT16, -NAN, 0x7fff},
        {ELEMENT_E4M3, 448, 0x7e},
        {ELEMENT_E4M3, 0x1p-9, 1},
        {ELEMENT_E5M2, 57344, 0x7b},
        {ELEMENT_E5M2, -INFINITY, 0xfb},
        {ELEMENT_E4M3_FNUZ, 240, 0x7f},
        {ELEMENT_E5M2_FNUZ, 0x1p-17, 1},
        {ELEMENT_E5M2_FNUZ, -0.0, 0},
    };
    int failures = 0;
    for (size_t i = 0; i < sizeof known / sizeof *known; i++)
        failures += conversion_fails(known[i].type, known[i].value, known[i].bits);

    /* Each midpoint between neighbours, and the doubles beside it, which a float32 cannot tell from it. */
    for (enum element type = ELEMENT_FLOAT16; type < ELEMENTS; type++)
        for (uint64_t bits = 1; element_bytes(type) <= 2 && bits >> 8 * element_bytes(type) == 0; bits++) {
            double middle = (reference_value(type, bits - 1) + reference_value(type, bits)) / 2;
            const double values[] = {middle, nextafter(middle, INFINITY), nextafter(middle, -INFINITY)};
            for (int i = 0; i < 3; i++)
                failures += conversion_fails(type, values[i], reference_nearest(type, values[i]));
        }
    return failures;
}

int main(int argc, char **argv)
{
    static _Alignas(64) char arena[ARENA_BYTES];
    const char *names[] = {
        [SIMD_PORTABLE] = "portable", [SIMD_AVX2] = "avx2", [SIMD_AVX512] = "avx512", [SIMD_NEON] = "neon"};
    if (argc == 2 && strcmp(argv[1], "conversion") == 0)
        return conversions_failing() != 0;
    for (enum simd_level level = SIMD_PORTABLE; argc == 2 && level <= SIMD_NEON; level++) {
        const struct reduce_kernels *kernels;
        if (strcmp(argv[1], names[level]) != 0)
            continue;
        if (reduce_kernels_for(level, &kernels) != ncclSuccess)
            return 77;
        return strcmp(kernels->name, names[level]) != 0 ||
               run_cases(&(struct subject){kernels->name, false, arena, run_on_host, kernels}) != 0;
    }
    fprintf(stderr, "usage: %s portable|avx2|avx512|neon|conversion\n", argv[0]);
    return 2;
}
