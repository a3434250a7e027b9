#include "device_harness.h"
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

extern const struct kernel_image device_test_images[];

/* Each rank keeps its copy, since a module is known by its image's address. */
static const void *linked_image(const struct rank *rank)
{
    static const void *images[MOST_RANKS];
    if (images[rank->rank])
        return images[rank->rank];
    struct gpu_properties properties;
    MUST(rank, runtime_properties(&rank->gpu, &properties));
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s.%s", (char *)rank->job->context,
             rank->gpu.kind == DEVICE_CUDA ? "ptx" : properties.architecture);
    char *image = calloc(1, 16 * MIB);
    int file = open(path, O_RDONLY | O_CLOEXEC);
    REQUIRE(rank, image && file >= 0 && read(file, image, 16 * MIB - 1) > 0, "cannot read %s", path);
    close(file);
    return images[rank->rank] = image;
}

void run(const struct rank *rank, const char *name, int blocks, int threads, const void *arguments, bool wait)
{
    struct gpu_kernel kernel;
    if (rank->job->context)
        MUST(rank, runtime_kernel_from(&rank->gpu, linked_image(rank), name, &kernel));
    else
        MUST(rank, runtime_kernel_in(&rank->gpu, device_test_images, "device_test_inline", name, &kernel));
    MUST(rank, runtime_launch(&rank->gpu, &kernel, blocks, threads, arguments, rank->stream));
    if (wait)
        MUST(rank, runtime_stream_synchronize(&rank->gpu, rank->stream));
}

/* It is left for the end of the process, since freeing waits for other ranks' kernels. */
void *pinned(const struct rank *rank, size_t bytes)
{
    void *memory = NULL;
    MUST(rank, runtime_alloc(&rank->gpu, MEMORY_PINNED, bytes, &memory));
    return memset(memory, 0, bytes);
}

int warp_size(const struct rank *rank)
{
    struct gpu_properties properties;
    MUST(rank, runtime_properties(&rank->gpu, &properties));
    return properties.wave_lanes;
}

bool same_team(ncclTeam a, ncclTeam b)
{
    return a.nRanks == b.nRanks && a.rank == b.rank && a.stride == b.stride;
}

uint32_t read_word(const struct rank *rank, const void *address)
{
    uint32_t word = 0;
    MUST(rank, runtime_copy(&rank->gpu, &word, address, sizeof word, rank->stream));
    MUST(rank, runtime_stream_synchronize(&rank->gpu, rank->stream));
    return word;
}

void add_cases(const struct test_case *cases, size_t count, const char *image)
{
    for (size_t i = 0; i < count; i++) {
        struct test_case test = cases[i];
        test.job.context = (void *)image;
        runner_add(&test);
    }
}
