/* Processes that share a GPU take turns on it, and a kernel that spins keeps its turn for milliseconds. So here streams
 * do the waiting, at doors in host memory. Every wait is for a constant, so a graph can replay it. */
#include "gpu/rank.h"

/* Stream operations that go to the driver in one call. */
struct script {
    size_t count;
    struct stream_value values[2 * GPU_MAX_RANKS + 8];
};

static void write_word(struct script *script, uint64_t *word, uint64_t value)
{
    script->values[script->count++] = (struct stream_value){VALUE_WRITE, value, word, .wide = true};
}

/* Whoever passes the door sees all that the stream has done. */
static void open_door(struct script *script, union door *door)
{
    script->values[script->count++] = (struct stream_value){VALUE_WRITE, 1, &door->open};
}

static void pass_door(struct script *script, union door *door)
{
    script->values[script->count++] = (struct stream_value){VALUE_WAIT_AT_LEAST, 1, &door->whole, .wide = true};
    script->values[script->count++] = (struct stream_value){VALUE_WRITE, 0, &door->open};
}

static ncclResult_t play(const struct gpu_rank *rank, struct script *script, void *stream)
{
    size_t count = script->count;
    script->count = 0;
    return count ? runtime_stream_values(&rank->gpu, stream, script->values, count) : ncclSuccess;
}

static ncclResult_t play_and_launch(struct gpu_rank *rank, struct script *script, struct launch *launch, enum task task,
                                    void *stream)
{
    TRY(play(rank, script, stream));
    launch->job.task = task;
    return launch_jobs(rank, launch, launch->job.blocks, stream);
}

/* The leader needs no further turn to go on to its next round, so passing the lead around saves one switch a round.
 * With windows the others need no turn at all, as long as the lead stays put. A graph cannot know whose turn it is. */
static int next_leader(struct gpu_rank *rank)
{
    if (windows_made_before(rank->team, UINT64_MAX) || rank->share.capture.graph)
        return 0;
    return (int)(rank->rounds++ % rank->blank.nranks);
}

static void request(const struct gpu_rank *rank, struct script *script, const struct job *job, int leader)
{
    struct letter *letter = &rank_arena(rank, leader)->requests[job->rank];
    struct seat *seat = device_seat(rank, job->rank);
    write_word(script, &letter->stamp, job->stamp);
    write_word(script, &letter->send, job->send_as);
    write_word(script, &letter->recv, job->recv_as);
    open_door(script, &seat->arrived);
    pass_door(script, &seat->released);
}

/* Every rank stages its input and sends the leader a request; the leader's kernel does the work of all. */
static ncclResult_t enqueue_round(struct gpu_rank *rank, struct script *script, struct job job, void *stream)
{
    struct launch launch = {job, .njobs = 1};
    int leader = next_leader(rank);
    bool leads = leader == job.rank;
    if (leads && !job.premultiplier.present && !(job.kind == CALL_ALL_TO_ALL && job.send == job.recv))
        launch.job.send_as = (reference)job.send;
    if (leads && !job.bias)
        launch.job.recv_as = (reference)job.recv;
    if (launch.job.send_as == STAGED)
        TRY(play_and_launch(rank, script, &launch, TASK_STAGE_IN, stream));

    uint64_t *waiting = &device_seat(rank, job.rank)->waiting;
    write_word(script, waiting, with_peer(job.index + rank->rounds, SOME_PEER));
    if (!leads)
        request(rank, script, &job, leader);
    for (int peer = 0; leads && peer < job.nranks; peer++)
        if (peer != leader)
            pass_door(script, &device_seat(rank, peer)->arrived);
    write_word(script, waiting, 0);

    if (leads)
        TRY(play_and_launch(rank, script, &launch, TASK_LEAD, stream));
    for (int i = 1; leads && i < job.nranks; i++)
        open_door(script, &device_seat(rank, (leader + i) % job.nranks)->released);
    return launch.job.recv_as == STAGED ? play_and_launch(rank, script, &launch, TASK_STAGE_OUT, stream) : ncclSuccess;
}

static reference advanced(reference place, size_t bytes)
{
    return place > STAGED ? place + bytes : place;
}

ncclResult_t turns_collective(struct gpu_rank *rank, void *stream)
{
    struct job whole;
    TRY(job_for_collective(rank, &whole));
    struct script script;
    script.count = 0;
    size_t at = 0;
    do {
        struct job job = whole;
        job.completes = 0;
        job.bytes = MIN(whole.bytes - at, whole.piece * whole.blocks);
        job.slice = MIN(whole.slice, round_up(divide_up(job.bytes, whole.blocks), GRAIN));
        job.send = job.send ? job.send + at : NULL;
        job.recv = job.recv ? job.recv + at : NULL;
        job.bias = job.bias ? job.bias + at : NULL;
        job.send_as = advanced(job.send_as, at);
        job.recv_as = advanced(job.recv_as, at);
        TRY(enqueue_round(rank, &script, job, stream));
        at += job.bytes;
    } while (at < whole.bytes);
    if (whole.completes)
        script.values[script.count++] = (struct stream_value){VALUE_WRITE, whole.completes,
                                                              &device_seat(rank, whole.rank)->completed, .wide = true};
    TRY(play(rank, &script, stream));
    rank->launched = MAX(rank->launched, whole.completes);
    return ncclSuccess;
}

/* A stream cannot wait for whichever peer is first, but it can wait for a bell that all of them ring. Each launch does
 * what has become possible, and there is one for every event, with one to spare for a stale ring. The last launch
 * waits for whatever is left, which is nothing unless the bell has also rung for later calls. */
ncclResult_t turns_transfers(struct gpu_rank *rank, void *stream)
{
    struct launch launch = {.njobs = 1};
    struct uploader uploader;
    size_t events;
    uploader_start(&uploader, rank, stream);
    TRY(job_for_transfers(rank, &launch.job, &launch, &uploader, &events));
    TRY(uploader_flush(&uploader));

    struct seat *seat = device_seat(rank, launch.job.rank);
    struct script script = {0};
    uint64_t completes = launch.job.completes;
    launch.job.rings = true;
    for (size_t step = 0, last = events ? events + 1 : 0; step <= last; step++) {
        if (step) {
            write_word(&script, &seat->waiting, with_peer(rank->share.transfers->index + step, SOME_PEER));
            pass_door(&script, &seat->bell);
            /* The bell is silenced before the kernel looks, so that no ring is lost. */
            script.values[script.count++] = (struct stream_value){VALUE_WRITE, 0, &seat->waiting, .wide = true};
        }
        launch.job.resumes = step > 0;
        launch.job.yields = step < last;
        launch.job.completes = step < last ? 0 : completes;
        TRY(play_and_launch(rank, &script, &launch, TASK_TRANSFERS, stream));
    }
    rank->launched = MAX(rank->launched, completes);
    return ncclSuccess;
}
