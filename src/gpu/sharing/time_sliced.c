/* Processes that share a GPU take turns on it, and a kernel that spins keeps its turn for milliseconds. So here streams
 * do the waiting, at doors in host memory. Every wait is for a constant, so a graph can replay it. */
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

static void set_door(struct script *script, union door *door, uint32_t open)
{
    script->values[script->count++] = (struct stream_value){VALUE_WRITE, open, &door->open};
}

static void wait_at(struct script *script, union door *door, uint32_t open)
{
    union door passable = {.open = open, .broken = 1};
    script->values[script->count++] = (struct stream_value){VALUE_WAIT_ANY_BIT, passable.whole, door, .wide = true};
}

static ncclResult_t play(const struct gpu_rank *rank, const struct script *script, void *stream)
{
    return runtime_stream_values(&rank->gpu, stream, script->values, script->count);
}

static ncclResult_t launch_task(struct gpu_rank *rank, const struct job *job, enum task task, uint64_t completes,
                                void *stream)
{
    struct launch launch = {*job, .njobs = 1};
    launch.job.task = task;
    launch.job.completes = completes;
    return launch_jobs(rank, engine_for(job), &launch, job->blocks, stream);
}

/* The leader needs no further turn to go on to its next round, so passing the lead around saves one switch a round.
 * With windows the others need no turn at all, as long as the lead stays put. A graph cannot know whose turn it is. */
static int next_leader(struct gpu_rank *rank)
{
    if (windows_made_before(rank->team, UINT64_MAX) || rank->share.capture.graph)
        return 0;
    return (int)(rank->rounds++ % rank->blank.nranks);
}

static void request(struct gpu_rank *rank, struct script *script, const struct job *job, int leader)
{
    struct letter *letter = &rank_arena(rank, leader)->requests[job->rank];
    struct seat *seat = device_seat(rank, job->rank);
    write_word(script, &letter->signature, job->signature + request_seal(job->send_as, job->recv_as));
    /* Each write takes a microsecond, and the buffers are often as before. Replays would change them unseen. */
    typeof(*rank->requested) *last = &rank->requested[leader];
    if (rank->order.records || last->send != job->send_as)
        write_word(script, &letter->send, last->send = job->send_as);
    if (rank->order.records || last->recv != job->recv_as)
        write_word(script, &letter->recv, last->recv = job->recv_as);
    set_door(script, &seat->turn, OPEN_TO_LEADER);
    wait_at(script, &seat->turn, OPEN_TO_OWNER);
}

/* Every rank stages its input and sends the leader a request; the leader's kernel does the work of all. */
static ncclResult_t enqueue_round(struct gpu_rank *rank, struct job job, uint64_t completes, void *stream)
{
    int leader = next_leader(rank);
    bool leads = leader == job.rank;
    if (leads && !job.premultiplier.present && !(job.kind == CALL_ALL_TO_ALL && job.send == job.recv))
        job.send_as = (reference)job.send;
    if (leads && !job.bias)
        job.recv_as = (reference)job.recv;
    if (job.send_as == STAGED)
        TRY(launch_task(rank, &job, TASK_STAGE_IN, 0, stream));

    struct script script = {0};
    bool stages_out = job.recv_as == STAGED;
    if (leads) {
        /* Nobody waits for this, but it shows the host that the rank is waiting. */
        set_door(&script, &device_seat(rank, leader)->turn, OPEN_TO_LEADER);
        for (int peer = 0; peer < job.nranks; peer++)
            if (peer != leader)
                wait_at(&script, &device_seat(rank, peer)->turn, OPEN_TO_LEADER);
    } else {
        request(rank, &script, &job, leader);
        if (completes && !stages_out)
            write_word(&script, &device_seat(rank, job.rank)->completed, completes);
    }
    TRY(play(rank, &script, stream));
    if (leads)
        TRY(launch_task(rank, &job, TASK_LEAD, stages_out ? 0 : completes, stream));
    return stages_out ? launch_task(rank, &job, TASK_STAGE_OUT, completes, stream) : ncclSuccess;
}

static reference advanced(reference place, size_t bytes)
{
    return place > STAGED ? place + bytes : place;
}

ncclResult_t time_sliced_collective(struct gpu_rank *rank, void *stream)
{
    struct job whole;
    TRY(job_for_collective(rank, &whole));
    size_t at = 0;
    do {
        struct job job = whole;
        job.bytes = MIN(whole.bytes - at, whole.piece * whole.blocks);
        job.slice = MIN(whole.slice, round_up(divide_up(job.bytes, whole.blocks), GRAIN));
        job.send = job.send ? job.send + at : NULL;
        job.recv = job.recv ? job.recv + at : NULL;
        job.bias = job.bias ? job.bias + at : NULL;
        job.send_as = advanced(job.send_as, at);
        job.recv_as = advanced(job.recv_as, at);
        job.signature += at; /* after a failure, a rank may be rounds ahead of its leader */
        at += job.bytes;
        TRY(enqueue_round(rank, job, at == whole.bytes ? whole.completes : 0, stream));
    } while (at < whole.bytes);
    rank->launched = MAX(rank->launched, whole.completes);
    return ncclSuccess;
}

/* A stream cannot wait for whichever peer is first, but it can wait for a doorbell that all of them ring. Each launch
 * does what has become possible, and there is one for every event, with one to spare for a stale ring. The last launch
 * waits for whatever is left, which is nothing unless the doorbell has also rung for later calls. */
ncclResult_t time_sliced_transfers(struct gpu_rank *rank, void *stream)
{
    struct launch launch = {.njobs = 1};
    struct uploader uploader;
    size_t events;
    uploader_start(&uploader, rank, stream);
    TRY(job_for_transfers(rank, &launch.job, &launch, &uploader, &events));
    TRY(uploader_flush(&uploader));

    /* The doorbell is silenced before the kernel looks, so that no ring is lost. */
    struct script answer = {0};
    wait_at(&answer, &device_seat(rank, launch.job.rank)->doorbell, OPEN_TO_OWNER);
    set_door(&answer, &device_seat(rank, launch.job.rank)->doorbell, SHUT);
    uint64_t completes = launch.job.completes;
    for (size_t step = 0, last = events ? events + 1 : 0; step <= last; step++) {
        if (step)
            TRY(play(rank, &answer, stream));
        launch.job.resumes = step > 0;
        launch.job.yields = step < last;
        launch.job.completes = step < last ? 0 : completes;
        TRY(launch_jobs(rank, ENGINE_TRANSFERS, &launch, launch.job.blocks, stream));
    }
    rank->launched = MAX(rank->launched, completes);
    return ncclSuccess;
}
