/* Processes that share a GPU take turns on it, and a kernel that spins keeps its turn for milliseconds. So here streams
 * do the waiting, at gates in host memory. Every wait is for a constant, so a graph can replay it. */
#include "gpu/rank.h"

/* Stream operations that go to the driver in one call. */
struct script {
    size_t count;
    struct stream_value values[GPU_MAX_RANKS];
};

static void write_word(struct script *script, uint64_t *word, uint64_t value)
{
    script->values[script->count++] = (struct stream_value){VALUE_WRITE, value, word, .wide = true};
}

static void set_gate(struct script *script, union gate *gate, uint32_t open)
{
    script->values[script->count++] = (struct stream_value){VALUE_WRITE, open, &gate->open};
}

static void wait_at(struct script *script, union gate *gate, uint32_t open)
{
    union gate passable = {.open = open, .broken = 1};
    script->values[script->count++] = (struct stream_value){VALUE_WAIT_ANY_BIT, passable.whole, gate, .wide = true};
}

static ncclResult_t play(const struct gpu_rank *rank, const struct script *script, void *stream)
{
    return runtime_stream_values(&rank->gpu, stream, script->values, script->count);
}

static ncclResult_t launch_task(struct gpu_rank *rank, const struct work *work, enum task task, uint64_t completes,
                                void *stream)
{
    struct p2p_launch args;
    args.launch = (struct launch){*work, .nworks = 1};
    args.launch.work.task = task;
    args.launch.work.completes = completes;
    return launch_work(rank, kernel_for(work), &args, work->blocks, stream);
}

/* The leader needs no further turn to go on to its next round, so passing the lead around saves one switch a round.
 * With windows the others need no turn at all, as long as the lead stays put. A graph cannot know whose turn it is. */
static int next_leader(struct gpu_rank *rank)
{
    if (windows_made_before(rank->team, UINT64_MAX) || rank->share.capture.graph)
        return 0;
    return (int)(rank->time_slicing.rounds++ % rank->blank.nranks);
}

static void request(struct gpu_rank *rank, struct script *script, const struct work *work, int leader)
{
    struct flag *flag = &rank_arena(rank, leader)->requests[work->rank];
    struct rank_status *status = device_status(rank, work->rank);
    write_word(script, &flag->signature, work->signature + request_seal(work->send_as, work->recv_as));
    /* Each write takes a microsecond, and the buffers are often as before. Replays would change them unseen. */
    typeof(*rank->time_slicing.requested) *last = &rank->time_slicing.requested[leader];
    if (rank->order.records || last->send != work->send_as)
        write_word(script, &flag->send, last->send = work->send_as);
    if (rank->order.records || last->recv != work->recv_as)
        write_word(script, &flag->recv, last->recv = work->recv_as);
    set_gate(script, &status->turn, OPEN_TO_LEADER);
    wait_at(script, &status->turn, OPEN_TO_OWNER);
}

/* Every rank stages its input and sends the leader a request; the leader's kernel does the work of all. */
static ncclResult_t enqueue_round(struct gpu_rank *rank, struct work work, uint64_t completes, void *stream)
{
    int leader = next_leader(rank);
    bool leads = leader == work.rank;
    if (leads && !work.premultiplier.present && !(work.kind == CALL_ALL_TO_ALL && work.send == work.recv))
        work.send_as = (reference)work.send;
    if (leads && !work.bias)
        work.recv_as = (reference)work.recv;
    if (work.send_as == STAGED)
        TRY(launch_task(rank, &work, TASK_STAGE_IN, 0, stream));

    struct script script = {0};
    bool stages_out = work.recv_as == STAGED;
    if (leads) {
        /* Nobody waits for this, but it shows the host that the rank is waiting. */
        set_gate(&script, &device_status(rank, leader)->turn, OPEN_TO_LEADER);
        for (int peer = 0; peer < work.nranks; peer++)
            if (peer != leader)
                wait_at(&script, &device_status(rank, peer)->turn, OPEN_TO_LEADER);
    } else {
        request(rank, &script, &work, leader);
        if (completes && !stages_out)
            write_word(&script, &device_status(rank, work.rank)->completed, completes);
    }
    TRY(play(rank, &script, stream));
    if (leads)
        TRY(launch_task(rank, &work, TASK_LEAD, stages_out ? 0 : completes, stream));
    return stages_out ? launch_task(rank, &work, TASK_STAGE_OUT, completes, stream) : ncclSuccess;
}

static reference advanced(reference place, size_t bytes)
{
    return place > STAGED ? place + bytes : place;
}

ncclResult_t time_sliced_collective(struct gpu_rank *rank, void *stream)
{
    struct work whole;
    TRY(work_for_collective(rank, &whole, NULL));
    size_t at = 0;
    do {
        struct work work = whole;
        work.bytes = MIN(whole.bytes - at, whole.piece * whole.blocks);
        work.slice = MIN(whole.slice, round_up(divide_up(work.bytes, whole.blocks), GRAIN));
        work.send = work.send ? work.send + at : NULL;
        work.recv = work.recv ? work.recv + at : NULL;
        work.bias = work.bias ? work.bias + at : NULL;
        work.send_as = advanced(work.send_as, at);
        work.recv_as = advanced(work.recv_as, at);
        work.signature += at; /* after a failure, a rank may be rounds ahead of its leader */
        at += work.bytes;
        TRY(enqueue_round(rank, work, at == whole.bytes ? whole.completes : 0, stream));
    } while (at < whole.bytes);
    rank->launched = MAX(rank->launched, whole.completes);
    return ncclSuccess;
}

/* A stream cannot wait for whichever peer is first, but it can wait for a doorbell that all of them ring. Each launch
 * does what has become possible, and there is one for every wait, with one to spare for a stale ring. The last launch
 * waits for whatever is left, which is nothing unless the doorbell has also rung for later calls. */
ncclResult_t time_sliced_transfers(struct gpu_rank *rank, bool of_root, void *stream)
{
    struct p2p_launch args = {.launch.nworks = 1};
    struct work *work = &args.launch.work;
    struct uploader uploader;
    struct p2p_list list = {work, args.transfers, &uploader};
    uploader_start(&uploader, rank, stream);
    TRY(of_root ? work_for_root_ahead(rank, &list) : work_for_transfers(rank, &list));
    TRY(uploader_flush(&uploader));

    /* The doorbell is silenced before the kernel looks, so that no ring is lost. */
    struct script answer = {0};
    wait_at(&answer, &device_status(rank, work->rank)->doorbell, OPEN_TO_OWNER);
    set_gate(&answer, &device_status(rank, work->rank)->doorbell, SHUT);
    uint64_t completes = work->completes;
    for (size_t step = 0, last = list.waits ? list.waits + 1 : 0; step <= last; step++) {
        if (step)
            TRY(play(rank, &answer, stream));
        work->resumes = step > 0;
        work->yields = step < last;
        work->completes = step < last ? 0 : completes;
        TRY(launch_work(rank, KERNEL_TRANSFERS, &args, work->blocks, stream));
    }
    rank->launched = MAX(rank->launched, completes);
    return ncclSuccess;
}
