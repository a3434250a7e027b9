/* Each direction of the stream is a series of runs. The sender announces a run on the first connection, and then sends
 * it either there or in stripes, dealt in turn to the further connections. So the ends need agree on nothing. */
#include "transport/net/striped.h"
#include "transport/net/socket_threads.h"
#include "transport/pieces.h"
#include <stdlib.h>

/* An offer is striped from LONG_OFFER up, evenly if that keeps the stripes within these bounds. */
static const size_t LONG_OFFER = 192 * KIB, SHORTEST_STRIPE = 64 * KIB, LONGEST_STRIPE = 512 * KIB;
/* Runs of short offers double in length, so that they seldom need an announcement. */
static const size_t FIRST_RUN = 64 * KIB, LONGEST_PLAIN_RUN = 4 * MIB;
static const uint64_t ENDLESS_RUN = UINT64_MAX; /* of a sender that has no further connections */
enum { STRIPE_ALIGNMENT = 4096, MOST_CONNECTIONS_OF_PROCESS = 128 };

struct run {
    _Alignas(CACHE_LINE) uint64_t bytes; /* a whole line, for the reason of SOCKET_HEADER_PADDING */
    uint32_t width, stripe_bytes;        /* width 0: on the first connection */
};

/* One connection's share of a striped run. */
struct stripe {
    _Alignas(CACHE_LINE) struct socket_task task;
    struct stream *stream;
    struct link *link;
    _Atomic size_t next; /* in the run: its first byte that has not moved */
};

struct stream {
    struct run run;
    size_t announced; /* bytes of `run` itself that have moved */
    size_t done;      /* bytes of the run that the caller knows to have moved */
    bool sending, saw_long_offer, withdrawn;
    int connected;

    /* The part of a striped run that is in hand. The threads read it while any stripe is with them. */
    size_t start, end;
    int npieces;
    struct iovec pieces[MOST_PIECES];
    struct stripe stripes[MOST_STRIPES];
};

struct striped_link {
    struct link link;
    struct link_methods methods;
    struct link *first;
    struct striping striping;
    int allowance; /* connections counted against the process's limit */
    bool holds_threads;
    struct stream streams[2]; /* by `sending` */
};

static _Atomic int connections_of_process;

static ncclResult_t move_stripe(struct stripe *stripe, size_t *moved)
{
    const struct stream *stream = stripe->stream;
    size_t next = stripe->next, unit = stream->run.stripe_bytes, stripe_end = next - next % unit + unit;
    struct iovec pieces[MOST_PIECES];
    int npieces = pieces_slice(pieces, MOST_PIECES, stream->pieces, stream->npieces, next - stream->start,
                               MIN(stripe_end, stream->end) - next);
    TRY(link_move(stripe->link, stream->sending, pieces, npieces, moved));
    next += *moved;
    /* Release: the bytes, before the caller hears of them. */
    stripe->next = next == stripe_end ? next + (stream->run.width - 1) * unit : next;
    return ncclSuccess;
}

/* A broken connection goes back to the caller, which finds it broken too, once all that came before has moved. */
static enum socket_step step(struct socket_task *task)
{
    struct stripe *stripe = (struct stripe *)task;
    size_t moved;
    if (move_stripe(stripe, &moved) != ncclSuccess || stripe->next >= stripe->stream->end)
        return SOCKET_FINISHED;
    return moved ? SOCKET_MOVED : SOCKET_STALLED;
}

static int connect_stripes(struct striped_link *striped, struct stream *stream, int width)
{
    for (int i = stream->connected; i < width; i++) {
        stream->stripes[i].link = striped->striping.connection(striped->striping.owner, stream->sending, i);
        stream->connected += stream->connected == i && stream->stripes[i].link;
    }
    return stream->connected;
}

static int usable_width(struct striped_link *striped)
{
    for (; striped->allowance < striped->striping.width; striped->allowance++)
        if (++connections_of_process > MOST_CONNECTIONS_OF_PROCESS) {
            connections_of_process--;
            break;
        }
    return connect_stripes(striped, &striped->streams[true], striped->allowance);
}

static struct run plan_run(struct striped_link *striped, const struct stream *stream, size_t offered)
{
    if (!striped->striping.width)
        return (struct run){ENDLESS_RUN};
    size_t width = offered >= LONG_OFFER ? (size_t)usable_width(striped) : 0;
    if (!width)
        return (struct run){
            MIN(stream->saw_long_offer ? offered : MAX(offered, 2 * stream->run.bytes), LONGEST_PLAIN_RUN)};
    width = MIN(width, offered / SHORTEST_STRIPE);
    size_t stripes = round_up(divide_up(offered, LONGEST_STRIPE), width);
    return (struct run){offered, width, round_up(divide_up(offered, stripes), STRIPE_ALIGNMENT)};
}

static ncclResult_t announce_run(struct striped_link *striped, struct stream *stream, size_t offered)
{
    struct run *run = &stream->run;
    if (stream->announced == sizeof *run) {
        if (stream->sending)
            *run = plan_run(striped, stream, offered);
        stream->announced = stream->done = stream->end = 0;
        stream->saw_long_offer = false;
    }
    size_t moved;
    struct iovec rest = {(char *)run + stream->announced, sizeof *run - stream->announced};
    TRY(link_move(striped->first, stream->sending, &rest, 1, &moved));
    if (moved == rest.iov_len && (!run->bytes || run->width > MOST_STRIPES || (run->width && !run->stripe_bytes)))
        return fail(ncclRemoteError, "the announcement of a long message is damaged");
    stream->announced += moved;
    for (size_t i = 0; moved == rest.iov_len && i < run->width; i++)
        stream->stripes[i].next = i * run->stripe_bytes;
    return ncclSuccess;
}

/* The stripe that holds the first byte not yet reported. */
static struct stripe *foremost(struct stream *stream)
{
    return &stream->stripes[stream->done / stream->run.stripe_bytes % stream->run.width];
}

static void post_stripes(struct striped_link *striped, struct stream *stream)
{
    if (!striped->striping.threads || stream->end - stream->start < SHORTEST_STRIPE)
        return;
    if (!striped->holds_threads)
        socket_threads_hold(striped->striping.threads);
    striped->holds_threads = true;
    struct socket_task *tasks[MOST_STRIPES];
    int count = 0;
    for (struct stripe *stripe = stream->stripes; stripe < stream->stripes + stream->run.width; stripe++)
        if (socket_task_is_back(&stripe->task) && stripe->next < stream->end)
            tasks[count++] = &stripe->task;
    if (count)
        socket_tasks_post(tasks, count);
}

/* The last byte in hand is not reported until every stripe is back. */
static size_t finished_prefix(const struct stream *stream)
{
    size_t prefix = stream->end;
    for (const struct stripe *stripe = stream->stripes; stripe < stream->stripes + stream->run.width; stripe++) {
        size_t limit = socket_task_is_back(&stripe->task) ? SIZE_MAX : stream->end - 1;
        size_t next = stripe->next;
        prefix = MIN(prefix, MIN(next, limit));
    }
    return prefix;
}

static void striped_withdraw(struct link *link, bool sending)
{
    struct stream *stream = &((struct striped_link *)link)->streams[sending];
    stream->withdrawn |= stream->done < stream->end;
    for (int i = 0; i < stream->connected; i++)
        socket_task_recall(&stream->stripes[i].task);
}

static ncclResult_t move_striped(struct striped_link *striped, struct stream *stream, const struct iovec *pieces,
                                 int npieces, size_t *moved)
{
    int width = (int)stream->run.width;
    if (stream->withdrawn)
        return fail(ncclRemoteError, "a message was abandoned half way");
    if (connect_stripes(striped, stream, width) < width)
        return ncclSuccess;
    bool is_new = stream->done == stream->end;
    if (is_new) {
        stream->npieces =
            pieces_slice(stream->pieces, MOST_PIECES, pieces, npieces, 0, stream->run.bytes - stream->done);
        stream->start = stream->done;
        stream->end = stream->start + pieces_bytes(stream->pieces, stream->npieces);
        post_stripes(striped, stream);
    }
    /* New stripes are left to the threads at first, so that the caller can start its other messages. */
    struct stripe *stripe = foremost(stream);
    if (socket_task_is_back(&stripe->task) && stripe->next == stream->done)
        TRY(move_stripe(stripe, &(size_t){0}));
    else
        for (int i = 0; !is_new && i < width && !socket_task_help(&stream->stripes[i].task); i++)
            ;
    *moved = finished_prefix(stream) - stream->done;
    if (*moved)
        post_stripes(striped, stream);
    return ncclSuccess;
}

static ncclResult_t move_run(struct striped_link *striped, bool sending, const struct iovec *pieces, int npieces,
                             size_t *moved)
{
    struct stream *stream = &striped->streams[sending];
    size_t offered = pieces_bytes(pieces, npieces);
    *moved = 0;
    if (offered && (stream->announced < sizeof stream->run || stream->done == stream->run.bytes))
        TRY(announce_run(striped, stream, offered));
    if (!offered || stream->announced < sizeof stream->run)
        return ncclSuccess;
    stream->saw_long_offer |= offered >= LONG_OFFER;
    size_t left = stream->run.bytes - stream->done;
    struct iovec slice[MOST_PIECES];
    ncclResult_t result;
    if (stream->run.width)
        result = move_striped(striped, stream, pieces, npieces, moved);
    else if (offered <= left)
        result = link_move(striped->first, sending, pieces, npieces, moved);
    else
        result = link_move(striped->first, sending, slice, pieces_slice(slice, MOST_PIECES, pieces, npieces, 0, left),
                           moved);
    if (result != ncclSuccess)
        striped_withdraw(&striped->link, sending);
    stream->done += *moved;
    return result;
}

static ncclResult_t move(struct link *link, bool sending, const struct iovec *pieces, int npieces, size_t *moved)
{
    struct striped_link *striped = (struct striped_link *)link;
    const struct stream *stream = &striped->streams[sending];
    if (stream->announced == sizeof stream->run && stream->run.bytes == ENDLESS_RUN)
        return link_move(striped->first, sending, pieces, npieces, moved);
    return move_run(striped, sending, pieces, npieces, moved);
}

static ncclResult_t striped_send(struct link *link, const struct iovec *pieces, int npieces, size_t *moved)
{
    return move(link, true, pieces, npieces, moved);
}

static ncclResult_t striped_recv(struct link *link, const struct iovec *pieces, int npieces, size_t *moved)
{
    return move(link, false, pieces, npieces, moved);
}

static bool striped_arm(struct link *link, bool sending, struct pollfd *event)
{
    struct striped_link *striped = (struct striped_link *)link;
    struct stream *stream = &striped->streams[sending];
    if (stream->announced < sizeof stream->run || !stream->run.width || stream->done == stream->run.bytes)
        return striped->first->methods->arm(striped->first, sending, event);
    *event = (struct pollfd){.fd = -1};
    if (stream->connected < (int)stream->run.width)
        return true;
    struct stripe *stripe = foremost(stream);
    return socket_task_is_back(&stripe->task) && stripe->next == stream->done &&
           stripe->link->methods->arm(stripe->link, sending, event);
}

static void striped_close(struct link *link)
{
    struct striped_link *striped = (struct striped_link *)link;
    striped_withdraw(link, true);
    striped_withdraw(link, false);
    if (striped->holds_threads)
        socket_threads_release();
    connections_of_process -= striped->allowance;
    striped->first->methods->close(striped->first);
    free(striped);
}

ncclResult_t striped_link_open(struct link *first, const struct striping *striping, struct link **link)
{
    struct striped_link *striped = aligned_alloc(CACHE_LINE, sizeof *striped);
    if (!striped) {
        first->methods->close(first);
        return fail(ncclSystemError, "out of host memory for a link");
    }
    *striped = (struct striped_link){{&striped->methods},
                                     {first->methods->name, striped_send, striped_recv, striped_arm, striped_close,
                                      first->methods->header_padding, striped_withdraw},
                                     first,
                                     *striping};
    /* Each stream starts as if a run had just ended. */
    for (struct stream *stream = striped->streams; stream < striped->streams + 2; stream++) {
        *stream =
            (struct stream){{FIRST_RUN / 2}, sizeof stream->run, FIRST_RUN / 2, .sending = stream > striped->streams};
        for (int i = 0; i < MOST_STRIPES; i++)
            stream->stripes[i] = (struct stripe){{step}, stream};
    }
    *link = &striped->link;
    return ncclSuccess;
}
