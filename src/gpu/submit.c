/* Enqueues a group. Communicators go in an order that all ranks share; within one, collectives come before sends and
 * receives. The ranks that spin on one GPU form a batch and share each launch, since separate launches may be queued
 * behind each other. Proxied ranks of one GPU form a batch too. */
#include "gpu/proxy/net.h"
#include "gpu/rank.h"
#include <stdlib.h>

// NOLINTBEGIN(bugprone-macro-parentheses)
#define FOR_BATCH(rank, batch) for (struct gpu_rank *rank = (batch); rank; rank = rank->share.next_in_batch)

#define FOR_BATCHES(batch, first) for (struct gpu_rank *batch = (first); batch; batch = batch->share.next_batch)
// NOLINTEND(bugprone-macro-parentheses)

#define ORDER_BY(a, b) \
    if ((a) != (b))    \
    return (a) < (b) ? -1 : 1

/* All proxied communicators count as one. */
static uint64_t team_key(const struct gpu_rank *rank)
{
    return rank->proxy ? UINT64_MAX : rank->identity;
}

static int compare_calls(const void *left, const void *right)
{
    const struct call *a = left, *b = right;
    ORDER_BY(team_key(a->gpu), team_key(b->gpu));
    ORDER_BY((uintptr_t)a->gpu->gpu.context, (uintptr_t)b->gpu->gpu.context);
    ORDER_BY((uintptr_t)a->gpu, (uintptr_t)b->gpu);
    ORDER_BY(call_channel(a), call_channel(b));
    ORDER_BY(a->index, b->index);
    return 0;
}

static bool needs_launch(const struct call *call)
{
    bool marker = call->kind > CALL_BARRIER && !kind_is_transfer(call->kind);
    bool changes = call->premultiplier.present || call->bias || (call->send != call->recv && call->count);
    return !marker && !call_is_empty(call) && (call->gpu->blank.team_size > 1 || changes);
}

static void skip_idle_calls(struct share *share)
{
    while (share->next < share->transfers && !needs_launch(share->next))
        share->next++;
}

static ncclResult_t look_at_share(struct gpu_rank *rank)
{
    registrations_update(rank);
    struct share *share = &rank->share;
    TRY(runtime_capture_info(&rank->gpu, share->calls->stream, &share->capture));
    for (const struct call *call = share->calls + 1; call < share->end; call++) {
        struct capture other = share->capture;
        if (call->stream != call[-1].stream)
            TRY(runtime_capture_info(&rank->gpu, call->stream, &other));
        if (other.id != share->capture.id)
            return fail(ncclInvalidUsage,
                        "a communicator's streams in one group must all be captured by the same graph, or by none");
    }
    for (const struct call *call = share->next; call < share->transfers && rank->barrier.neighbours; call++)
        share->collectives += needs_launch(call) && !root_runs_ahead(call);
    if (rank->path != GPU_PATH_TIME_SLICED)
        return ncclSuccess;
    if (share->capture.graph && !rank->properties.captures_stream_values)
        return fail(ncclInvalidUsage, "graphs of this GPU cannot hold stream waits; set TUTTI_GPU_PATH=spin");
    /* Offering staging before waiting for anyone's keeps ranks from waiting for each other. */
    struct staging staging;
    for (const struct call *call = share->next; call < share->transfers; call++)
        if (needs_launch(call) && task_for(rank, call) == TASK_COLLECTIVE)
            TRY(staging_for_collective(rank, call, false, &staging));
    for (const struct call *call = share->transfers; call < share->end; call++)
        TRY(staging_for_transfer(rank, call, call_lane(call), false, &(struct p2p_work){0}));
    return ncclSuccess;
}

/* Makes `stream` wait for the batch's other streams, or them for it. */
static ncclResult_t join_streams(struct gpu_rank *batch, void *stream, bool after)
{
    const struct gpu_device *gpu = &batch->gpu;
    void *event = batch->order.join_event, *previous = stream;
    bool recorded = false;
    FOR_BATCH(rank, batch) {
        for (const struct call *call = rank->share.calls; call < rank->share.end; previous = call++->stream) {
            if (call->stream == stream || call->stream == previous)
                continue;
            if (!after || !recorded)
                TRY(runtime_event_record(gpu, event, after ? stream : call->stream, false));
            recorded = true;
            TRY(runtime_event_wait(gpu, event, after ? call->stream : stream, false));
        }
    }
    return ncclSuccess;
}

static ncclResult_t gather_batch(struct gpu_rank *batch)
{
    uint32_t members = 0;
    bool shares_stream = false;
    FOR_BATCH(rank, batch)
        members |= 1U << rank->blank.rank;
    FOR_BATCH(rank, batch)
        shares_stream |= launch_barrier_gather(rank, members);
    if (shares_stream && !batch->order.side_stream)
        TRY(runtime_stream_create(&batch->gpu, &batch->order.side_stream));
    if (shares_stream)
        batch->share.stream = batch->order.side_stream;
    return ncclSuccess;
}

static ncclResult_t start_proxy(struct gpu_rank *batch)
{
    struct share *share = &batch->share;
    struct call *end = share->calls;
    FOR_BATCH(rank, batch)
        for (; end < rank->share.end; end++)
            end->host = proxy_host(rank->proxy);
    /* That reorders the calls within the batch, whose streams are all that is read of them afterwards. */
    return proxy_submit(batch->proxy, share->calls, end - share->calls, share->stream, share->capture.graph,
                        &share->proxy_steps);
}

static ncclResult_t begin_batch(struct gpu_rank *batch)
{
    TRY(gather_batch(batch));
    TRY(join_streams(batch, batch->share.stream, false));
    FOR_BATCH(rank, batch)
        TRY(order_begin(rank, batch->share.stream) ?: staging_copy_overwritten(rank, batch->share.stream));
    return batch->proxy ? start_proxy(batch) : ncclSuccess;
}

static ncclResult_t end_batch(struct gpu_rank *batch)
{
    FOR_BATCH(rank, batch) {
        TRY(order_end(rank, batch->share.stream));
        launch_barrier_count(rank);
    }
    return ncclSuccess;
}

/* The application's streams may wait for the launches only once the neighbours' are not behind them. */
static ncclResult_t leave_batch(struct gpu_rank *batch)
{
    FOR_BATCH(rank, batch)
        launch_barrier_leave(rank);
    return join_streams(batch, batch->share.stream, true);
}

static bool has_work(const struct gpu_rank *rank, bool transfers)
{
    return transfers ? rank->share.transfers < rank->share.end : rank->share.next < rank->share.transfers;
}

/* What one launch takes from each rank of a batch that has it: its transfers, or the collective after so many, if it
 * has that task. */
struct selection {
    bool transfers;
    uint64_t after;
    enum task task;
};

static bool is_selected(const struct gpu_rank *rank, struct selection selection)
{
    return has_work(rank, selection.transfers) &&
           (selection.transfers ||
            (rank->collectives == selection.after && task_for(rank, rank->share.next) == selection.task));
}

/* A launch of several works finds their norms in the arena. */
static ncclResult_t describe_epilogue(struct gpu_rank *batch, struct selection selection, bool lone,
                                      struct uploader *uploader)
{
    struct epilogue *epilogue = &batch->share.epilogue;
    struct rms_norm *place = own_arena(batch)->norms;
    epilogue->norms = lone ? NULL : place;
    FOR_BATCH(rank, batch) {
        if (!is_selected(rank, selection))
            continue;
        epilogue->norm = rank->share.next->norm ? *rank->share.next->norm : (struct rms_norm){0};
        if (!lone)
            TRY(uploader_add(uploader, place++, &epilogue->norm, sizeof *place));
    }
    return ncclSuccess;
}

static ncclResult_t spin(struct gpu_rank *batch, struct selection selection)
{
    struct p2p_launch args;
    struct launch *launch = &args.launch;
    struct uploader uploader;
    uploader_start(&uploader, batch, batch->share.stream);
    int blocks = 0, nworks = 0;
    enum kernel_id id = KERNEL_LL;
    bool normalizes = false;
    FOR_BATCH(rank, batch)
        nworks += is_selected(rank, selection);
    launch->nworks = 0;
    launch->works = own_arena(batch)->works;
    FOR_BATCH(rank, batch) {
        if (!is_selected(rank, selection))
            continue;
        struct work *work = &launch->work;
        struct p2p_list list = {work, nworks == 1 ? args.transfers : NULL, &uploader};
        TRY(selection.transfers                ? work_for_transfers(rank, &list)
            : selection.task == TASK_TRANSFERS ? work_for_root_ahead(rank, &list)
                                               : work_for_collective(rank, work, list.inline_transfers));
        if (nworks > 1)
            TRY(uploader_add(&uploader, &own_arena(batch)->works[launch->nworks], work, sizeof *work));
        launch->nworks++;
        blocks = MAX(blocks, work->blocks);
        id = MAX(id, kernel_for(work));
        normalizes |= work->normalizes;
        rank->share.completes = work->completes;
    }
    if (normalizes)
        TRY(describe_epilogue(batch, selection, nworks == 1, &uploader));
    TRY(uploader_flush(&uploader));
    TRY(launch_work(batch, id, &args, blocks * nworks, batch->share.stream));
    FOR_BATCH(rank, batch) {
        if (rank->share.completes)
            atomic_store_explicit(&rank->launched, rank->share.completes, memory_order_release);
        net_proxy_wake(rank->fifos.proxy);
    }
    return ncclSuccess;
}

static bool batch_has_work(struct gpu_rank *batch, bool transfers)
{
    FOR_BATCH(rank, batch)
        if (has_work(rank, transfers))
            return true;
    return false;
}

/* The ranks' next calls differ if some have run ahead in an earlier group. The others then catch up first. */
static ncclResult_t enqueue_collective(struct gpu_rank *batch)
{
    struct selection selection = {false, UINT64_MAX};
    FOR_BATCH(rank, batch)
        if (has_work(rank, false) && rank->collectives < selection.after)
            selection = (struct selection){false, rank->collectives, task_for(rank, rank->share.next)};
    void *stream = batch->share.stream;
    if (batch->path != GPU_PATH_TIME_SLICED)
        TRY(spin(batch, selection));
    else
        TRY(selection.task == TASK_TRANSFERS ? time_sliced_transfers(batch, true, stream)
                                             : time_sliced_collective(batch, stream));
    FOR_BATCH(rank, batch) {
        bool selected = is_selected(rank, selection);
        rank->collectives += selected;
        rank->share.next += selected;
        skip_idle_calls(&rank->share);
    }
    return ncclSuccess;
}

static ncclResult_t enqueue_transfers(struct gpu_rank *batch)
{
    if (batch->path == GPU_PATH_TIME_SLICED)
        return time_sliced_transfers(batch, false, batch->share.stream);
    return spin(batch, (struct selection){.transfers = true});
}

static ncclResult_t enqueue_proxy_step(struct gpu_rank *batch)
{
    return proxy_enqueue_step(batch->proxy, &batch->share.proxy_steps);
}

static ncclResult_t on_gpu(struct gpu_rank *rank, ncclResult_t (*action)(struct gpu_rank *))
{
    void *previous;
    TRY(runtime_enter(&rank->gpu, &previous));
    ncclResult_t result = action(rank);
    runtime_leave(&rank->gpu, previous);
    return result;
}

static bool joins_batch(const struct gpu_rank *rank, const struct gpu_rank *last)
{
    return last && rank->path != GPU_PATH_TIME_SLICED && rank->gpu.context == last->gpu.context &&
           rank->share.capture.id == last->share.capture.id;
}

/* Links the ranks that have something to do into batches. */
static ncclResult_t form_batches(struct call *calls, struct call *end, struct gpu_rank **batches)
{
    struct gpu_rank *last = NULL;
    while (calls < end) {
        struct gpu_rank *rank = calls->gpu;
        struct share *share = &rank->share;
        *share = (struct share){calls, calls, calls, calls, .stream = calls->stream};
        for (; calls < end && calls->gpu == rank; calls++) {
            share->transfers += !kind_is_transfer(calls->kind);
            share->end++;
        }
        if (!rank->proxy)
            skip_idle_calls(share);
        if (share->next == share->end)
            continue;
        TRY(on_gpu(rank, look_at_share));
        launch_barrier_arrive(rank);
        if (joins_batch(rank, last)) {
            last->share.next_in_batch = rank;
        } else {
            *batches = rank;
            batches = &share->next_batch;
        }
        last = rank;
    }
    return ncclSuccess;
}

/* Batches advance in step: one GPU's queue could fill while its first kernel waits for another GPU's. */
static ncclResult_t enqueue_batches(struct gpu_rank *batches)
{
    FOR_BATCHES(batch, batches)
        TRY(on_gpu(batch, begin_batch));
    for (bool more = true; more;) {
        more = false;
        FOR_BATCHES(batch, batches) {
            const struct proxy_steps *steps = &batch->share.proxy_steps;
            if (batch->proxy ? steps->next == steps->count : !batch_has_work(batch, false))
                continue;
            TRY(on_gpu(batch, batch->proxy ? enqueue_proxy_step : enqueue_collective));
            more = true;
        }
    }
    FOR_BATCHES(batch, batches) {
        if (!batch->proxy && batch_has_work(batch, true))
            TRY(on_gpu(batch, enqueue_transfers));
        TRY(on_gpu(batch, end_batch));
    }
    return ncclSuccess;
}

static ncclResult_t submit_team(struct call *calls, struct call *end, struct gpu_rank **batches)
{
    ncclResult_t result = form_batches(calls, end, batches) ?: enqueue_batches(*batches);
    for (const struct call *call = calls; call < end; call++) {
        struct gpu_rank *rank = call->gpu;
        /* Release: `launched`, before the news that it covers this call. */
        if (call->index > atomic_load_explicit(&rank->submitted, memory_order_relaxed))
            atomic_store_explicit(&rank->submitted, call->index, memory_order_release);
    }
    /* Part of a call may be on its stream, and nothing else would tell when that has ended. */
    FOR_BATCHES(batch, result == ncclSuccess ? NULL : *batches) {
        FOR_BATCH(rank, batch)
            rank->order.records = true;
        if (!batch->share.capture.graph)
            on_gpu(batch, end_batch);
    }
    return result;
}

ncclResult_t gpu_submit(struct call *calls, size_t ncalls)
{
    if (ncalls > 1)
        qsort(calls, ncalls, sizeof *calls, compare_calls);
    /* All the calls are on record, so one communicator's failure must not keep the others' from their streams. */
    struct gpu_rank *batches = NULL, **last = &batches;
    ncclResult_t first = ncclSuccess;
    for (struct call *end = calls + ncalls, *next = calls; calls < end; calls = next) {
        while (next < end && team_key(next->gpu) == team_key(calls->gpu))
            next++;
        ncclResult_t result = submit_team(calls, next, last);
        for (const struct call *call = calls; result && call < next; call++)
            team_fail(call->gpu->team, result, "%s", error_text());
        if (result)
            *last = NULL;
        first = first ?: result;
        while (*last)
            last = &(*last)->share.next_batch;
    }
    FOR_BATCHES(batch, batches) {
        ncclResult_t result = on_gpu(batch, leave_batch);
        FOR_BATCH(rank, result ? batch : NULL)
            team_fail(rank->team, result, "%s", error_text());
        first = first ?: result;
    }
    return first;
}
