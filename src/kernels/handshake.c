/* Finds out whether the running kernels of two GPUs see each other's writes. A kernel's end may write back a cache, so
 * it takes two rounds: a peer's second flag shows that it has seen this rank's first. */
#include "kernels/handshake.h"
#include "kernels/block.h"

DEVICE void greet(const struct handshake_arguments *args, const struct handshake_peer *peer, int round)
{
    peer->box->data[round] = args->token;
    fence(system); /* the data, before the flag */
    flush_hdp(peer->hdp);
    store_relaxed(&peer->box->flags[round], args->token, system);
}

DEVICE bool is_greeted(const struct handshake_arguments *args, const struct handshake_box *box, int round,
                       uint64_t deadline)
{
    /* Acquire: the flag, before the data. */
    while (!acquire_if(load_polled(&box->flags[round]) == args->token)) {
        if (clock_ns() > deadline)
            return false;
        spin_pause();
    }
    return box->data[round] == args->token;
}

/* One block. */
KERNEL(handshake, struct handshake_arguments, args)
{
    uint64_t deadline = clock_ns() + args->patience_ns;
    bool *answered = args->own->answered;
    FOR_EACH(i, GPU_MAX_NEAR)
        answered[i] = args->peers[i].box != NULL;
    for (int round = 0; round < HANDSHAKE_ROUNDS; round++) {
        FOR_EACH(i, GPU_MAX_NEAR)
            if (answered[i])
                greet(args, &args->peers[i], round);
        block_sync();
        FOR_EACH(i, GPU_MAX_NEAR)
            answered[i] = answered[i] && is_greeted(args, &args->own->boxes[i], round, deadline);
    }
}
