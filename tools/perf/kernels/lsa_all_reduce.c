/* An all-reduce on the device API. Each rank reduces its share from all the windows, and stores it in all of them. */
#define TUTTI_DEVICE_INLINE
#include "lsa_all_reduce.h"
#include "kernels/reduce_copy.h"
#include <nccl_device_wrapper.h>

struct peers {
    const void *sources[LSA_MOST_RANKS];
    void *destinations[LSA_MOST_RANKS];
};

KERNEL(lsa_all_reduce, struct lsa_all_reduce, args)
{
    if (!args->count)
        return;
    SHARED(struct peers, peers);
    ncclTeam team = ncclTeamLsa(&args->comm);
    for (int peer = thread_index(); peer < team.nRanks; peer += block_threads()) {
        peers->sources[peer] = ncclGetLsaPointer(args->send, args->send_offset, peer);
        peers->destinations[peer] = ncclGetLsaPointer(args->recv, args->recv_offset, peer);
    }
    ncclCoopAny block;
    ncclCoopAnyInitCta(&block);
    ncclLsaBarrierSession_C barrier;
    ncclLsaBarrierSessionInit(&barrier, block, &args->comm, team, args->comm.lsaBarrier, block_index(), false,
                              (ncclMultimemHandle){0});
    /* Once a peer's kernel has started, its input is ready and its output is free. */
    ncclLsaBarrierSessionSync(&barrier, block, __ATOMIC_ACQUIRE);

    size_t share = (args->count / team.nRanks + 128) / 128 * 128, first = share * team.rank;
    if (first < args->count) {
        struct operands operands = {
            peers->sources, peers->destinations, team.nRanks, team.nRanks, first * element_bytes(args->how.type), NULL,
            false};
        struct threads grid = {block_index() * block_threads() + thread_index(), grid_blocks() * block_threads()};
        reduce_copy(args->how, operands, share < args->count - first ? share : args->count - first, grid);
    }
    ncclLsaBarrierSessionSync(&barrier, block, __ATOMIC_ACQ_REL);
}
