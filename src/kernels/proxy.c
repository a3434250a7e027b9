/* The stream's side of a proxy: copies between a user's buffers and pinned memory. */
#include "kernels/proxy.h"
#include "kernels/reduce_copy.h"

KERNEL(proxy_copy, struct proxy_copy_arguments, args)
{
    /* One read of host memory for the block, not one for each thread. */
    SHARED(struct proxy_order, order);
    if (thread_index() < sizeof *order / sizeof(uint64_t))
        __builtin_memcpy((uint64_t *)order + thread_index(),
                         &(uint64_t){load_relaxed((uint64_t *)args->order + thread_index(), system)}, sizeof(uint64_t));
    block_sync();

    for (const struct proxy_copy *copy = order->copies; copy < order->copies + PROXY_COPIES; copy++) {
        /* Many rows go to a block each, and few to the whole grid. */
        unsigned gangs = copy->rows >= grid_blocks() ? grid_blocks() : 1, gang_blocks = grid_blocks() / gangs;
        struct threads threads = {block_index() / gangs * block_threads() + thread_index(),
                                  gang_blocks * block_threads()};
        for (uint64_t row = block_index() % gangs; row < copy->rows; row += gangs) {
            const void *from = copy->from + row * copy->from_pitch;
            void *to = copy->to + row * copy->to_pitch;
            copy_bytes((struct operands){&from, &to, 1, 1, 0, NULL, false}, copy->bytes, threads);
        }
    }
}

/* Stands in for a stream's wait or write where the runtime has none. The proxy's thread always sets the flag in the
 * end, after a failure too. */
KERNEL(proxy_flag, struct proxy_flag_arguments, args)
{
    if (!args->wait)
        store_release(args->flag, args->value, system); /* orders the earlier kernel's copies before the flag */
    else
        while (!acquire_if(load_polled(args->flag) == args->value))
            spin_pause();
}
