/* Whatever shapes a work descriptor follows from what all ranks agree on. */
#include "gpu/rank.h"
#include "kernels/common_sum.h"
#include <stdlib.h>
#include <string.h>

/* With slices this long on every processor, the data comes from memory and not the cache. The loads that fit a block's
 * registers are then too few for the fastest memory. Between GPUs, a prefetch might cross the link in vain. */
static const size_t PREFETCH_BYTES = 256 * KIB;

void uploader_start(struct uploader *uploader, struct gpu_rank *rank, void *stream)
{
    uploader->rank = rank;
    uploader->stream = stream;
    uploader->nruns = uploader->nwords = 0;
}

ncclResult_t uploader_flush(struct uploader *uploader)
{
    const struct gpu_rank *rank = uploader->rank;
    int nruns = uploader->nruns;
    uploader->nruns = uploader->nwords = 0;
    if (nruns == 0)
        return ncclSuccess;
    return runtime_launch(&rank->gpu, &rank->upload, nruns, rank->properties.wave_lanes, &uploader->upload,
                          uploader->stream);
}

ncclResult_t uploader_add(struct uploader *uploader, void *to, const void *from, size_t bytes)
{
    unsigned count = bytes / sizeof(uint64_t);
    if (uploader->nruns == UPLOAD_RUNS || uploader->nwords + count > UPLOAD_WORDS)
        TRY(uploader_flush(uploader));
    typeof(*uploader->upload.runs) *run = &uploader->upload.runs[uploader->nruns];
    if (uploader->nruns && run[-1].to + run[-1].count == to) {
        run[-1].count += count;
    } else {
        *run = (typeof(*run)){to, uploader->nwords, count};
        uploader->nruns++;
    }
    memcpy(&uploader->upload.words[uploader->nwords], from, bytes);
    uploader->nwords += count;
    return ncclSuccess;
}

static reference refer_to(const struct gpu_rank *rank, const void *buffer, size_t bytes)
{
    if (!buffer || !bytes || rank->reach == REACH_ALL)
        return (reference)buffer;
    const struct window *window = window_holding(rank->team, buffer, bytes);
    size_t offset = window ? (const char *)buffer - window->base : 0;
    int slot = window ? window->slot : registrations_find(rank, buffer, bytes, &offset);
    if (slot >= 0)
        return IN_WINDOW | (reference)slot << WINDOW_OFFSET_BITS | offset;
    struct pointer_info info;
    if (rank->reach == REACH_ALLOCATIONS && runtime_pointer_info(&rank->gpu, buffer, &info) == ncclSuccess &&
        info.exportable && info.ordinal == rank->gpu.ordinal)
        return (reference)buffer;
    return STAGED;
}

static uint64_t completed_after(struct gpu_rank *rank, uint64_t index)
{
    if (rank->share.capture.graph)
        return 0;
    for (const struct call *call = rank->share.transfers; call < rank->share.end; call++)
        index = MIN(index, call->index - 1);
    return index;
}

static size_t least_slice(const struct gpu_rank *rank, enum call_kind kind)
{
    bool blocked = kind_sends_blocks(kind) || kind_receives_blocks(kind);
    if (kind == CALL_ALL_TO_ALL || (blocked && rank->reach == REACH_NONE))
        return BLOCK_BYTES / rank->blank.nranks;
    return !blocked && rank->reach != REACH_NONE ? BLOCK_BYTES * rank->blank.nranks : BLOCK_BYTES;
}

/* Cuts a collective's bytes among blocks. Pushing sends everything twice to everyone, which costs more over a link. */
static void cut_into_slices(const struct gpu_rank *rank, struct work *work)
{
    int ll_blocks = MIN(INBOXES / work->nranks, rank->max_blocks);
    work->is_ll = rank->path == GPU_PATH_SPIN && work->nranks > 1 &&
                  work->bytes <= ll_blocks * (work->distant ? LL_BLOCK_BYTES : LL_BYTES);
    work->slice = work->is_ll ? slice_for(work->bytes, LL_BLOCK_BYTES, ll_blocks)
                              : slice_for(work->bytes, least_slice(rank, work->kind), rank->max_blocks);
    work->blocks = work->bytes ? divide_up(work->bytes, work->slice) : 1;
    work->prefetches = !work->distant && work->slice >= PREFETCH_BYTES;
}

ncclResult_t work_for_collective(struct gpu_rank *rank, struct work *work)
{
    const struct call *call = rank->share.next;
    struct staging staging;
    TRY(staging_for(rank, call, true, &staging));
    *work = rank->blank;
    work->staging = staging.base;
    work->staging_stride = staging.stride;
    work->kind = call->kind;
    work->type = call->type;
    work->op = call->op;
    work->root = call->peer;
    work->signature = call->signature;
    work->index = call->index;
    work->completes = completed_after(rank, call->index);
    work->bytes = call_bytes(call);
    work->stride = call->stride;
    work->send = work->bytes && call_reads(call, work->rank) ? call->send : NULL;
    work->recv = work->bytes && call_writes(call, work->rank) ? call->recv : NULL;
    work->bias = call->bias;
    work->premultiplier = call->premultiplier;
    work->task = TASK_COLLECTIVE;
    cut_into_slices(rank, work);
    work->piece = staging.bytes / work->blocks / staged_pieces(call->kind, work->nranks) / GRAIN * GRAIN;
    if (work->is_ll) {
        work->send_as = work->send ? STAGED : 0;
        work->recv_as = work->recv ? STAGED : 0;
        return ncclSuccess;
    }
    size_t all_blocks = work->bytes + (work->nranks - 1) * work->stride;
    bool overwritten = call->kind == CALL_ALL_TO_ALL && work->send == work->recv;
    work->send_as = call->premultiplier.present || overwritten
                        ? STAGED
                        : refer_to(rank, work->send, kind_sends_blocks(call->kind) ? all_blocks : work->bytes);
    work->recv_as =
        call->bias ? STAGED : refer_to(rank, work->recv, kind_receives_blocks(call->kind) ? all_blocks : work->bytes);
    return ncclSuccess;
}

static ncclResult_t describe_transfer(struct gpu_rank *rank, const struct call *call, struct p2p_work *transfer)
{
    struct staging staging;
    TRY(staging_for(rank, call, true, &staging));
    bool sends = call->kind == CALL_SEND;
    size_t bytes = call_bytes(call);
    *transfer = (struct p2p_work){
        .buffer = sends ? (char *)call->send : call->recv,
        .staging = staging.base,
        .bytes = bytes,
        .slice = transfer_slice(rank, bytes),
        .signature = call->signature,
        .index = call->index,
        .slot_bytes = MIN(staging.bytes / rank->max_blocks, GIB) / GRAIN * GRAIN,
        .peer = call->peer,
        .sends = sends,
        .lane = call_lane(call) - LANE_TRANSFER,
    };
    if (sends && bytes)
        transfer->as = call->peer == rank->blank.rank ? (reference)call->send : refer_to(rank, call->send, bytes);
    return ncclSuccess;
}

static bool continues_channel(const struct call *call, const struct call *first)
{
    return call > first && call_channel(call - 1) == call_channel(call);
}

/* The calls are sorted by channel. In the list, the channels' heads come first and then the rest in that order. */
ncclResult_t work_for_transfers(struct gpu_rank *rank, struct work *work, struct launch *launch,
                                struct uploader *uploader, size_t *events)
{
    const struct call *first = rank->share.transfers, *end = rank->share.end;
    if (end - first > GPU_MAX_TRANSFERS)
        return fail(ncclInvalidUsage, "a group has %td sends and receives of one GPU rank; the limit is %d",
                    end - first, GPU_MAX_TRANSFERS);
    *work = rank->blank;
    work->task = TASK_TRANSFERS;
    work->listed = !launch || end - first > INLINE_TRANSFERS;
    for (const struct call *call = first; call < end; call++) {
        work->nchannels += !continues_channel(call, first);
        work->completes = rank->share.capture.graph ? 0 : MAX(work->completes, call->index);
    }
    if (work->completes && first > rank->share.calls)
        work->completes = MAX(work->completes, first[-1].index);

    *events = 0;
    unsigned heads = 0, rest = work->nchannels;
    for (const struct call *call = first; call < end; call++) {
        struct p2p_work transfer;
        TRY(describe_transfer(rank, call, &transfer));
        unsigned place = continues_channel(call, first) ? rest++ : heads++;
        transfer.next = call + 1 < end && continues_channel(call + 1, first) ? rest : 0;
        work->blocks = MAX(work->blocks, MAX(1, divide_up(transfer.bytes, transfer.slice)));
        if (call->peer != work->rank)
            *events += divide_up(transfer.slice, transfer.slot_bytes);
        if (work->listed)
            TRY(uploader_add(uploader, &rank_arena(rank, work->rank)->transfers[place], &transfer, sizeof transfer));
        else
            launch->transfers[place] = transfer;
    }
    return ncclSuccess;
}

enum kernel_id kernel_for(const struct work *work)
{
    if (work->task == TASK_TRANSFERS)
        return KERNEL_TRANSFERS;
    if (work->is_ll)
        return KERNEL_LL;
    return kind_reduces(work->kind) && !is_common_sum(work->type, work->op) ? KERNEL_REDUCTIONS : KERNEL_SUMS;
}

ncclResult_t launch_work(struct gpu_rank *rank, enum kernel_id id, const struct launch *launch, int blocks,
                         void *stream)
{
    return runtime_launch(&rank->gpu, &rank->kernels[id], blocks, rank->threads, launch, stream);
}
