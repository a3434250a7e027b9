/* Sends or awaits a signal, with one thread, where the counts cannot be known when the call is enqueued, or
 * where the peer is on another host. */
#define TUTTI_DEVICE_INLINE
#include "kernels/signals.h"
#include "kernels/intrinsics.h"
#include <nccl_device_wrapper.h>

KERNEL(step_signal, struct signal_step, step)
{
    if (!step->count) {
        uint32_t posted = tuttiGinPost(&step->proxy, step->broken, step->peer, &step->descriptor);
        tuttiGinAwaitProxy(&step->proxy, step->broken, step->peer, posted);
    } else if (step->awaited) {
        uint64_t wanted = load_relaxed(step->wanted, system) + step->awaited;
        store_relaxed(step->wanted, wanted, system);
        /* Acquire: the sender's data comes before its count. If the team fails, the host raises the count. */
        while (!acquire_if(load_polled(step->count) >= wanted))
            spin_pause();
    } else {
        /* Release: the stream's copy comes before the count. */
        store_release(step->count, load_relaxed(step->count, system) + 1, system);
    }
    /* Release: the signal comes before the news that the call has ended. */
    if (step->done)
        store_release(step->done, step->number, system);
}
