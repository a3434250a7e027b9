#include "device_kernel.h"
#include "common/library.h"
#include "kernels/lsa_all_reduce.h"
#include "options.h"

extern const struct kernel_image perf_kernels[];

static void launch(const struct rank *rank, const struct lsa_all_reduce *arguments)
{
    device_use(&rank->device);
    must(runtime_launch(&rank->device.gpu, &rank->device_kernel, options.device_blocks,
                        MIN(512, rank->device_kernel.max_threads), arguments, rank->device.stream));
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
