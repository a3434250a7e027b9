/* Whatever shapes a work descriptor follows from what all ranks agree on. */
#include "base/log.h"
#include "gpu/rank.h"
#include "kernels/common_sum.h"
#include <stdlib.h>
#include <string.h>

/* With slices this long on every processor, the data comes from memory and not the cache. The loads that fit a block's
 * registers are then too few for the fastest memory. Between GPUs, a prefetch might cross the link in vain. */
static const size_t PREFETCH_BYTES = 256 * KIB;
static const size_t DISTANT_LL_BYTES = 256 * KIB; /* from all ranks together */
/* The blocks of short transfers are smaller, so more of them take no more of the GPU. */
enum { SHORT_BLOCKS_PER_BLOCK = 3 };
/* A block with less to move gains nothing by more threads. */
static const size_t WIDE_FROM_BYTES = 32 * KIB, LL_WIDE_FROM_BYTES = 4 * KIB;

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
    if (rank->always_stages)
        return STAGED;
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

static int ll_blocks(const struct gpu_rank *rank)
{
    return MIN(INBOXES / rank->blank.nranks, rank->max_blocks);
}

bool suits_ll(const struct gpu_rank *rank, size_t bytes)
{
    const struct work *blank = &rank->blank;
    return rank->path == GPU_PATH_SPIN && blank->nranks > 1 &&
           bytes <= MIN((size_t)ll_blocks(rank) * blank->inbox_sets * LL_BYTES,
                        blank->distant ? DISTANT_LL_BYTES / blank->nranks : SIZE_MAX);
}

static size_t least_slice(const struct gpu_rank *rank, enum call_kind kind)
{
    bool blocked = kind_sends_blocks(kind) || kind_receives_blocks(kind);
    if (kind == CALL_ALL_TO_ALL || (blocked && rank->reach == REACH_NONE))
        return BLOCK_BYTES / rank->blank.nranks;
    return !blocked && rank->reach != REACH_NONE ? BLOCK_BYTES / 2 * rank->blank.nranks : BLOCK_BYTES;
}

/* Cuts a collective's bytes among blocks. Pushing sends everything twice to everyone, which costs more over a link. */
static void cut_into_slices(const struct gpu_rank *rank, struct work *work)
{
    work->is_ll = suits_ll(rank, work->bytes);
    work->slice = work->is_ll ? slice_for(work->bytes, LL_BLOCK_BYTES, ll_blocks(rank))
                              : slice_for(work->bytes, least_slice(rank, work->kind), rank->max_blocks);
    work->blocks = work->bytes ? divide_up(work->bytes, work->slice) : 1;
    work->prefetches = !work->distant && work->slice >= PREFETCH_BYTES;
}

/* Tiles do not prefetch. */
static bool suits_tiles(const struct work *work)
{
    uintptr_t addresses = (uintptr_t)work->send | (uintptr_t)work->recv | (uintptr_t)work->bias;
    bool divides = needs_division(work->op, work->nranks);
    return (addresses | work->bytes | work->stride) % 16 == 0 && !work->prefetches && !divides;
}

enum task task_for(const struct gpu_rank *rank, const struct call *call)
{
    if (runs_as_program(rank, call->kind))
        return TASK_PROGRAM;
    return root_runs_ahead(call) && rank->blank.nranks > 1 ? TASK_TRANSFERS : TASK_COLLECTIVE;
}

static ncclResult_t describe_exchange(struct gpu_rank *rank, const struct call *call, struct work *work)
{
    struct staging staging;
    TRY(staging_for_collective(rank, call, true, &staging));
    work->staging = staging.base;
    work->staging_stride = staging.stride;
    work->task = TASK_COLLECTIVE;
    cut_into_slices(rank, work);
    work->is_tiled = suits_tiles(work);
    log_info(LOG_TUNING, "%s of %zu bytes: direct%s; blocks %d", kind_name(call->kind), work->bytes,
             work->is_ll ? "; LL" : "", work->blocks);
    bool in_place = !work->time_sliced && !call->premultiplier.present;
    work->pieces = staged_pieces(call->kind, work->nranks);
    if (in_place && work->pieces > 1)
        work->pieces = MAX(1, work->nranks - 1);
    work->piece = staging.bytes / work->blocks / work->pieces / GRAIN * GRAIN;

    /* An all-to-all must not overwrite an input that has yet to be read. */
    bool overwrites = call->kind == CALL_ALL_TO_ALL && work->send == work->recv;
    size_t all_blocks = work->bytes + (work->nranks - 1) * work->stride;
    if (work->is_ll) {
        work->send_as = work->send ? STAGED : 0;
        work->recv_as = work->recv ? STAGED : 0;
    } else {
        work->send_as = call->premultiplier.present || (overwrites && !in_place)
                            ? STAGED
                            : refer_to(rank, work->send, kind_sends_blocks(call->kind) ? all_blocks : work->bytes);
        work->recv_as = call->bias || (overwrites && in_place)
                            ? STAGED
                            : refer_to(rank, work->recv, kind_receives_blocks(call->kind) ? all_blocks : work->bytes);
    }
    work->reads_own = in_place && work->send_as == STAGED;
    work->writes_own = !work->time_sliced && work->recv_as == STAGED && !call->bias;
    /* What was only read needs no publishing: stores have needed those loads. */
    work->stages_in = work->send_as == STAGED && !(work->reads_own && kind_receives_blocks(call->kind));
    work->writes_peers = call->kind != CALL_REDUCE_SCATTER && call->kind != CALL_SCATTER;
    return ncclSuccess;
}

ncclResult_t work_for_collective(struct gpu_rank *rank, struct work *work, struct p2p_work *room)
{
    const struct call *call = rank->share.next;
    *work = rank->blank;
    work->kind = call->kind;
    work->type = call->type;
    work->op = call->op;
    work->root = call->peer;
    work->signature = call->signature;
    work->index = call->index;
    work->completes = completed_after(rank, call->index);
    work->bytes = call_bytes(call);
    work->stride = call->stride;
    work->send = work->bytes && call_reads(call, rank->team->rank) ? call->send : NULL;
    work->recv = work->bytes && call_writes(call, rank->team->rank) ? call->recv : NULL;
    work->bias = call->bias;
    work->premultiplier = call->premultiplier;
    work->normalizes = call->norm && fuses_norm(rank);
    return runs_as_program(rank, call->kind) ? program_describe(rank, call, work, room)
                                             : describe_exchange(rank, call, work);
}

static ncclResult_t describe_transfer(struct gpu_rank *rank, const struct call *call, enum lane lane,
                                      struct p2p_work *transfer)
{
    bool sends = call->kind == CALL_SEND;
    size_t bytes = call_bytes(call);
    *transfer = (struct p2p_work){.buffer = sends ? (char *)call->send : call->recv,
                                  .as = STAGED,
                                  .bytes = bytes,
                                  .signature = call->signature,
                                  .index = call->index};
    TRY(staging_for_transfer(rank, call, lane, true, transfer));
    transfer->blocks = MAX(1, divide_up(bytes, transfer->slice));
    if (call->send && bytes && call->peer == rank->team->rank)
        transfer->as = (reference)call->send;
    else if (sends && bytes > RUN_AHEAD_BYTES && rank->peers.direct)
        transfer->as = refer_to(rank, call->send, bytes);
    return ncclSuccess;
}

static bool is_short(const struct p2p_work *transfer)
{
    reference source = transfer->as == STAGED ? 0 : transfer->as;
    return transfer->bytes <= RUN_AHEAD_BYTES && ((uintptr_t)transfer->buffer | source | transfer->bytes) % 16 == 0 &&
           !(source && transfer->fifo.sends);
}

static bool continues_channel(const struct call *call, const struct call *first)
{
    return call > first && call_channel(call - 1) == call_channel(call);
}

/* The calls are sorted by channel. In the list, the channels' heads come first and then the rest in that order. */
static ncclResult_t list_transfers(struct gpu_rank *rank, const struct call *first, const struct call *end,
                                   bool of_collective, struct p2p_list *list)
{
    struct work *work = list->work;
    work->task = TASK_TRANSFERS;
    work->inline_transfers = list->inline_transfers && end - first <= INLINE_TRANSFERS ? end - first : 0;
    for (const struct call *call = first; call < end; call++)
        work->nchannels += !continues_channel(call, first);
    unsigned heads = 0, rest = work->nchannels;
    bool all_short = work->inline_transfers && !work->time_sliced && work->nchannels == end - first;
    for (const struct call *call = first; call < end; call++) {
        struct p2p_work transfer;
        TRY(describe_transfer(rank, call, of_collective ? LANE_COLLECTIVE : call_lane(call), &transfer));
        unsigned place = continues_channel(call, first) ? rest++ : heads++;
        transfer.next = call + 1 < end && continues_channel(call + 1, first) ? rest : 0;
        work->blocks = MAX(work->blocks, transfer.blocks);
        all_short &= is_short(&transfer);
        work->slice = MAX(work->slice, transfer.slice);
        if (call->peer != rank->team->rank)
            list->waits += divide_up(transfer.slice, (size_t)FIFO_SLOTS * transfer.fifo.slot_bytes) +
                           transfer.needs_receipt * transfer.fifo.sends;
        if (!work->inline_transfers)
            TRY(uploader_add(list->uploader, &own_arena(rank)->transfers[place], &transfer, sizeof transfer));
        else
            list->inline_transfers[place] = transfer;
    }
    if (all_short &&
        work->blocks * work->nchannels <= MIN(rank->max_blocks * SHORT_BLOCKS_PER_BLOCK, rank->resident_blocks)) {
        work->rings = work->blocks;
        work->blocks *= work->nchannels;
        work->shares_buffers = false;
    }
    return ncclSuccess;
}

ncclResult_t work_for_transfers(struct gpu_rank *rank, struct p2p_list *list)
{
    const struct call *first = rank->share.transfers, *end = rank->share.end;
    if (end - first > GPU_MAX_TRANSFERS)
        return fail(ncclInvalidUsage, "a group has %td sends and receives of one GPU rank; the limit is %d",
                    end - first, GPU_MAX_TRANSFERS);
    *list->work = rank->blank;
    for (const struct call *call = first - (first > rank->share.calls); call < end && !rank->share.capture.graph;
         call++)
        list->work->completes = MAX(list->work->completes, call->index);
    return list_transfers(rank, first, end, false, list);
}

ncclResult_t work_for_root_ahead(struct gpu_rank *rank, struct p2p_list *list)
{
    const struct call *call = rank->share.next;
    int self = rank->team->rank, root = call->peer;
    struct call parts[GPU_MAX_RANKS], *end = parts;
    log_info(LOG_TUNING, "%s of %zu bytes: direct; as sends", kind_name(call->kind), call_bytes(call));
    for (int peer = 0; peer < rank->team->nranks; peer++) {
        const char *from = NULL;
        if (self == root)
            from = (const char *)call->send + (kind_sends_blocks(call->kind) ? peer * call->stride : 0);
        if (peer == self ? from == call->recv : self != root)
            continue;
        *end = *call;
        end->kind = peer == self ? CALL_RECV : CALL_SEND;
        end->peer = peer == self ? root : peer;
        end++->send = from;
    }
    *list->work = rank->blank;
    list->work->completes = completed_after(rank, call->index);
    return list_transfers(rank, parts, end, true, list);
}

enum kernel_id kernel_for(const struct work *work)
{
    if (work->task == TASK_TRANSFERS)
        return work->rings ? KERNEL_SHORT_TRANSFERS : KERNEL_TRANSFERS;
    if (work->is_ll)
        return work->normalizes ? KERNEL_LL_NORM : KERNEL_LL;
    if (work->normalizes || work->compresses)
        return work->task == TASK_PROGRAM ? KERNEL_PROGRAM_INFERENCE : KERNEL_SUMS_NORM;
    bool uncommon = kind_reduces(work->kind) && !is_common_sum(work->type, work->op);
    if (work->task == TASK_PROGRAM)
        return uncommon ? KERNEL_PROGRAM_REDUCTIONS : KERNEL_PROGRAM_SUMS;
    return uncommon ? KERNEL_REDUCTIONS : work->is_tiled ? KERNEL_TILED_SUMS : KERNEL_SUMS;
}

ncclResult_t launch_work(struct gpu_rank *rank, enum kernel_id id, const struct p2p_launch *launch, int blocks,
                         void *stream)
{
    const struct work *work = &launch->launch.work;
    size_t bytes = work->task == TASK_PROGRAM ? work->piece * work->program.nsegments : work->slice;
    int threads = bytes >= (work->is_ll ? LL_WIDE_FROM_BYTES : WIDE_FROM_BYTES) ? rank->wide_threads : rank->threads;
    if (id == KERNEL_SHORT_TRANSFERS)
        threads = (int)round_up(rank->threads / SHORT_BLOCKS_PER_BLOCK, rank->properties.wave_lanes);
    if (id == KERNEL_LL_NORM || id == KERNEL_SUMS_NORM || id == KERNEL_PROGRAM_INFERENCE)
        return runtime_launch(&rank->gpu, &rank->kernels[id], blocks, threads,
                              &(struct norm_p2p_launch){rank->share.epilogue, *launch}, stream);
    return runtime_launch(&rank->gpu, &rank->kernels[id], blocks, threads, launch, stream);
}
