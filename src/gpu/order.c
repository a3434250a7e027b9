/* A rank's launches run one at a time, in the order of its calls. On one stream that costs nothing. A new stream waits
 * for the count of completed calls, since the old one may no longer exist. Once a graph can replay calls unseen, every
 * launch waits for an event and records it. A graph does so once, around all its launches. */
#include "gpu/rank.h"

ncclResult_t order_open(struct gpu_rank *rank)
{
    struct order *order = &rank->order;
    order->records = rank->proxy || !rank->properties.captures_stream_values;
    TRY(runtime_event_create(&rank->gpu, false, &order->event));
    TRY(runtime_event_create(&rank->gpu, false, &order->captured_event));
    return runtime_event_create(&rank->gpu, false, &order->join_event);
}

void order_close(struct gpu_rank *rank)
{
    struct order *order = &rank->order;
    runtime_event_destroy(&rank->gpu, order->event);
    runtime_event_destroy(&rank->gpu, order->captured_event);
    runtime_event_destroy(&rank->gpu, order->join_event);
    runtime_stream_destroy(&rank->gpu, order->side_stream);
    order->event = order->captured_event = order->join_event = order->side_stream = NULL;
}

static void graph_gone(void *order)
{
    ((struct order *)order)->graphs--;
}

static ncclResult_t enter_capture(struct gpu_rank *rank)
{
    struct order *order = &rank->order;
    order->graphs++;
    ncclResult_t result = runtime_graph_attach(&rank->gpu, rank->share.capture.graph, graph_gone, order);
    order->graphs -= result != ncclSuccess;
    order->records = true;
    return result;
}

ncclResult_t order_begin(struct gpu_rank *rank, void *stream)
{
    struct order *order = &rank->order;
    struct capture capture = rank->share.capture;
    bool follows = stream == order->stream && (uintptr_t)stream != PER_THREAD_STREAM;
    if (capture.graph && capture.id == order->capture_id)
        return follows ? ncclSuccess : runtime_event_wait(&rank->gpu, order->captured_event, stream, false);
    if (capture.graph)
        TRY(enter_capture(rank));
    if ((order->records || !follows) && rank_completed(rank) < order->unrecorded) {
        int self = rank->blank.rank;
        /* Only the arena's count is always up to date for ranks that spin, and only the status page's for the others.
         */
        uint64_t *completed =
            rank->path == GPU_PATH_SPIN ? &rank_arena(rank, self)->completed : &device_status(rank, self)->completed;
        struct stream_value wait = {VALUE_WAIT_AT_LEAST, order->unrecorded, completed, .wide = true};
        TRY(runtime_stream_values(&rank->gpu, stream, &wait, 1));
    }
    return order->records ? runtime_event_wait(&rank->gpu, order->event, stream, capture.graph != NULL) : ncclSuccess;
}

static struct trail *trail_in(struct order *order, uint64_t capture_id)
{
    for (size_t i = 0; i < MIN(order->ncaptures, COUNT_OF(order->captures)); i++)
        if (order->captures[i].id == capture_id)
            return &order->captures[i].trail;
    typeof(*order->captures) *oldest = &order->captures[order->ncaptures++ % COUNT_OF(order->captures)];
    *oldest = (typeof(*oldest)){capture_id};
    return &oldest->trail;
}

ncclResult_t order_end(struct gpu_rank *rank, void *stream)
{
    struct order *order = &rank->order;
    struct capture capture = rank->share.capture;
    order->stream = stream;
    if (!order->records) {
        order->unrecorded = rank->launched;
        return ncclSuccess;
    }
    /* A proxied share may have launched nothing to trail. */
    TRY(capture.graph && !rank->proxy
            ? runtime_event_trail(&rank->gpu, order->event, stream, trail_in(order, capture.id))
            : runtime_event_record(&rank->gpu, order->event, stream, capture.graph != NULL));
    if (!capture.graph)
        return ncclSuccess;
    order->capture_id = capture.id;
    return runtime_event_record(&rank->gpu, order->captured_event, stream, false);
}
