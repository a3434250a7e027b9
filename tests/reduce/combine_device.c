/* The kernels' arithmetic on the first GPU, or its stand-in.
 * With no argument it checks them against the reference. `combine_device speed [BLOCKS]` prints their bandwidth. */
#include "base/util.h"
#include "cases.h"
#include "gpu/driver/runtime.h"
#include "kernels/images.h"
#include <stdio.h>
#include <stdlib.h>

extern const struct kernel_image combine_images[];

static struct gpu_device gpu;
static struct gpu_kernel kernel;

static void must(ncclResult_t result)
{
    if (result == ncclSuccess)
        return;
    fprintf(stderr, "%s\n", error_text());
    exit(1);
}

/* So few threads that each takes several turns of its loop. */
static void run_on_gpu(const struct subject *subject, const struct job *job)
{
    (void)subject;
    static unsigned runs;
    runs++;
    must(runtime_launch(&gpu, &kernel, 1 + runs % 2, runs % 3 ? 32 : 5, job, NULL));
    must(runtime_stream_synchronize(&gpu, NULL));
}

static int check(void)
{
    void *arena;
    must(runtime_alloc(&gpu, MEMORY_PINNED, ARENA_BYTES, &arena));
    int failures = run_cases(&(struct subject){"device", true, arena, run_on_gpu});
    runtime_free(&gpu, MEMORY_PINNED, arena);
    return failures != 0;
}

/* In GB/s, counting every byte read and written. */
static double bandwidth(const struct job *job, int blocks)
{
    enum { LAUNCHES = 10 };
    uint64_t start = 0;
    for (int i = 0; i <= LAUNCHES; i++) {
        must(runtime_launch(&gpu, &kernel, blocks, kernel.max_threads, job, NULL));
        if (i % LAUNCHES == 0)
            must(runtime_stream_synchronize(&gpu, NULL));
        if (i == 0)
            start = now_ns();
    }
    size_t bytes = job->count * element_bytes(job->how.type) * (job->nsources + job->ndestinations);
    return (double)bytes * LAUNCHES / (double)(now_ns() - start);
}

static void print_speeds(int blocks)
{
    static const struct job jobs[] = {
        {JOB_COPY, {ELEMENT_UINT8}, .nsources = 1, .ndestinations = 1},
        {JOB_COPY, {ELEMENT_BFLOAT16}, .nsources = 1, .ndestinations = 2},
        {JOB_REDUCE, {ELEMENT_FLOAT32}, .nsources = 2, .ndestinations = 2},
        {JOB_REDUCE, {ELEMENT_FLOAT32}, .nsources = 4, .ndestinations = 4},
        {JOB_REDUCE, {ELEMENT_FLOAT32}, .nsources = 8, .ndestinations = 1},
        {JOB_REDUCE, {ELEMENT_BFLOAT16}, .nsources = 2, .ndestinations = 2},
        {JOB_REDUCE, {ELEMENT_FLOAT16}, .nsources = 2, .ndestinations = 2},
        {JOB_REDUCE, {ELEMENT_BFLOAT16, OP_AVG, 3}, .nsources = 3, .ndestinations = 3},
        {JOB_REDUCE, {ELEMENT_FLOAT32, OP_MAX}, .nsources = 2, .ndestinations = 2},
        {JOB_REDUCE, {ELEMENT_INT32}, .nsources = 2, .ndestinations = 2},
        {JOB_REDUCE, {ELEMENT_FLOAT64}, .nsources = 2, .ndestinations = 2},
        {JOB_REDUCE, {ELEMENT_INT8}, .nsources = 2, .ndestinations = 2},
        {JOB_REDUCE, {ELEMENT_E4M3}, .nsources = 2, .ndestinations = 2},
        {JOB_SCALE, {ELEMENT_BFLOAT16}, .nsources = 1, .ndestinations = 1, .factor = 0x3f00},
    };
    const size_t slot = 128 * MIB;
    char *memory;
    must(runtime_alloc(&gpu, MEMORY_DEVICE, (JOB_SOURCES + JOB_DESTINATIONS) * slot, (void **)&memory));
    must(runtime_fill(&gpu, memory, 0x3c, JOB_SOURCES * slot, NULL));
    printf("GB/s with %d blocks of %d threads, by which operands are off by one element\n", blocks, kernel.max_threads);
    printf("%-27s %8s %8s %8s %8s\n", "", "none", "all", "sources", "1 output");
    for (size_t j = 0; j < COUNT_OF(jobs); j++) {
        struct job job = jobs[j];
        size_t one = element_bytes(job.how.type);
        job.count = slot / one - 1;
        printf("%-6s %-12s %d to %d ",
               job.kind == JOB_REDUCE ? op_name(job.how.op)
               : job.kind == JOB_COPY ? "copy"
                                      : "scale",
               element_name(job.how.type), job.nsources, job.ndestinations);
        for (int column = 0; column < 4; column++) {
            for (int s = 0; s < job.nsources; s++)
                job.pointers.sources[s] = memory + s * slot + one * (column == 1 || column == 2);
            for (int d = 0; d < job.ndestinations; d++)
                job.pointers.destinations[d] = memory + (JOB_SOURCES + d) * slot +
                                               one * (column == 1 || (column == 3 && d == job.ndestinations - 1));
            printf(" %8.0f", bandwidth(&job, blocks));
        }
        printf("\n");
    }
    runtime_free(&gpu, MEMORY_DEVICE, memory);
}

int main(int argc, char **argv)
{
    struct gpu_properties properties;
    void *previous;
    must(gpu_find_device(DEVICE_AUTO, 0, &gpu));
    if (gpu.kind == DEVICE_HOST)
        return 77;
    must(runtime_properties(&gpu, &properties));
    must(runtime_enter(&gpu, &previous));
    uint64_t start = now_ns();
    must(runtime_kernel_in(&gpu, combine_images, "combine_kernel", "run_job", &kernel));
    printf("%s: the kernel loaded in %lu ms\n", properties.name, (now_ns() - start) / MILLISECOND);
    if (argc == 1)
        return check();
    print_speeds(argc > 2 ? (int)strtol(argv[2], NULL, 10) : properties.processors);
    return 0;
}
