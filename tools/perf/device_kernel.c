#include "device_kernel.h"
#include "common/library.h"
#include "kernels/lsa_all_reduce.h"
#include "options.h"

extern const struct kernel_image perf_kernels[];

static int threads_of(const struct rank *rank)
{
    return MIN(512, rank->device_kernel.max_threads);
}

/* Blocks wait for their peers, so those of the ranks that share a GPU in this process must all fit on it. */
static void check_room(const struct rank *rank)
{
    const struct gpu_device *gpu = &rank->device.gpu;
    struct gpu_properties properties;
    int each = 0;
    must(runtime_properties(gpu, &properties));
    must(runtime_occupancy(gpu, &rank->device_kernel, threads_of(rank), &each));
    long most = each * properties.processors /
                divide_up(options.threads * options.ranks_per_thread, runtime_count_devices(gpu->kind));
    if (options.device_blocks > most)
        die_usage("-V can be at most %ld here, since all ranks' blocks must fit on the GPU at once", most);
}

static void launch(const struct rank *rank, const struct lsa_all_reduce *arguments)
{
    device_use(&rank->device);
    must(runtime_launch(&rank->device.gpu, &rank->device_kernel, options.device_blocks, threads_of(rank), arguments,
                        rank->device.stream));
}

void device_kernel_open(const struct worker *owner)
{
    if (owner->ranks->nranks > LSA_MOST_RANKS)
        die_usage("-D takes at most %d ranks", LSA_MOST_RANKS);
    /* A kernel's first launch may wait for the whole GPU, so it must not come while a peer's kernel waits for it. */
    FOR_EACH_RANK(rank, owner) {
        device_use(&rank->device);
        must(runtime_kernel_in(&rank->device.gpu, perf_kernels, "lsa_all_reduce", "lsa_all_reduce",
                               &rank->device_kernel));
        check_room(rank);
        launch(rank, &(struct lsa_all_reduce){.count = 0});
        must(device_wait(&rank->device, rank->comm));
    }
    ncclDevCommRequirements requirements = NCCL_DEV_COMM_REQUIREMENTS_INITIALIZER;
    requirements.lsaBarrierCount = options.device_blocks;
    LIBRARY(ncclGroupStart);
    FOR_EACH_RANK(rank, owner) {
        device_use(&rank->device);
        LIBRARY(ncclDevCommCreate, rank->comm, &requirements, &rank->device_comm);
    }
    LIBRARY(ncclGroupEnd);
    FOR_EACH_RANK(rank, owner)
        if (rank->device_comm.lsaSize != rank->nranks || !rank->registrations[SEND])
            die("-D needs ranks that all map each other's memory");
}

void device_kernel_close(const struct rank *rank)
{
    LIBRARY(ncclDevCommDestroy, rank->comm, &rank->device_comm);
}

void device_kernel_enqueue(const struct test *test, const struct rank *rank, const struct operands *operands)
{
    int input = test->in_place ? RECV : SEND;
    launch(rank, &(struct lsa_all_reduce){
                     .comm = rank->device_comm,
                     .send = rank->registrations[input],
                     .recv = rank->registrations[RECV],
                     .send_offset = operands->send - rank->buffers[input],
                     .recv_offset = operands->recv - rank->buffers[RECV],
                     .count = test->count,
                     .how = {measure_element(test, rank), (enum reduce_op)operands->op, rank->nranks},
                 });
}
