/* Two segments run at a time, each on a track of its own, so that one is reduced while the other's data travels.
 *
 * Both ends of a link must put its messages in one order: by pair of segments, then by round, then by track. So the
 * tracks take turns to send, and take turns to receive.
 *
 * A compressed reduction quantizes its input and each result. Whatever travels then compresses without loss, so all
 * ranks get the same bits, whichever of their links cross the network. */
#include "host/planned.h"
#include "base/log.h"
#include "plan/compression.h"
#include "plan/predict.h"

enum { TRACKS = 2 };
enum direction { SENDING, RECEIVING, DIRECTIONS };

/* A transfer under way, as one message. */
struct flow {
    const struct transfer *transfer;
    int posted_chunks;
    size_t posted_bytes;
    struct message message;
    struct iovec pieces[MESSAGE_PIECES];
    uint8_t *codes; /* what travels, if it is compressed */
    size_t codes_room;
};

/* Where one of the plan's buffers lies for a segment. */
struct area {
    char *start;
    size_t pitch;
    const int *order;
};

struct track {
    bool running;
    size_t segment;
    size_t chunk_bytes;
    size_t bytes_left; /* in a sliced buffer, from the segment's start */
    struct area areas[BUFFERS];

    int next_round;
    bool had_turn[DIRECTIONS];
    unsigned unfinished[DIRECTIONS]; /* a bit for each flow */
    struct round round;
    bool overwrites_sent; /* the round's reduction may write where one of its sends reads */
    int slot_in_place;    /* the inbox slot that is received where the reduction writes, or -1 */
    struct flow flows[DIRECTIONS][FANOUT];
};

struct workspace {
    _Alignas(CACHE_LINE) char scratch[TRACKS][SEGMENT_SCRATCH];
    struct track tracks[TRACKS];
    const void *sources[]; /* one for each rank */
};

struct planned {
    struct host_rank *rank;
    struct team *team;
    const struct reduce_kernels *kernels;
    struct selector selector;
    struct workspace *workspace; /* made at first use */

    const struct call *call;
    const struct plan *plan; /* NULL if the call could not start */
    struct role role;
    struct cut cut;
    size_t bytes;
    int headroom; /* inputs are divided by 2 to this power */
    bool compresses, has_given_notice;
    int turn[DIRECTIONS];
};

ncclResult_t planned_open(struct host_rank *rank, struct team *team, const struct reduce_kernels *kernels,
                          struct planned **planned)
{
    struct planned *made = TRY_ALLOC(malloc(sizeof *made), "a communicator's plans");
    *made = (struct planned){.rank = rank, .team = team, .kernels = kernels};
    ncclResult_t result = selector_open_for(&made->selector, team);
    if (result == ncclSuccess)
        *planned = made;
    else
        free(made);
    return result;
}

void planned_close(struct planned *planned)
{
    if (!planned)
        return;
    selector_close(&planned->selector);
    for (int i = 0; planned->workspace && i < TRACKS; i++)
        for (int direction = 0; direction < DIRECTIONS; direction++)
            for (int flow = 0; flow < FANOUT; flow++)
                free(planned->workspace->tracks[i].flows[direction][flow].codes);
    free(planned->workspace);
    free(planned);
}

bool planned_is_forced(const struct planned *planned, enum call_kind kind)
{
    return selector_is_forced(&planned->selector, kind);
}

bool planned_is_direct(struct planned *planned, const struct call *call)
{
    const struct plan *plan;
    ncclResult_t result = selector_choose(&planned->selector, call, &plan);
    if (result != ncclSuccess)
        team_fail(planned->team, result, "%s", error_text());
    return result == ncclSuccess && plan_is_direct(plan);
}

static struct iovec locate(const struct planned *planned, const struct track *track, const struct span *span, int i)
{
    const struct area *area = &track->areas[span->buffer];
    size_t chunk = span_chunk(span, i), bytes = track->chunk_bytes;
    if (kind_is_sliced(planned->call->kind))
        bytes = MIN(bytes, track->bytes_left - MIN(track->bytes_left, chunk * bytes));
    if (!bytes)
        return (struct iovec){0};
    if (span->buffer == BUFFER_INBOX)
        chunk = (size_t)span->slot * span->count + i;
    return (struct iovec){area->start + (area->order ? (size_t)area->order[chunk] : chunk) * area->pitch, bytes};
}

/* Gives the message the next of its chunks. If they lie in more pieces than it can hold, the first and last piece only
 * stand for the bytes before and after them. Sliced buffers, whose chunks differ in size, never lie in so many. */
static void post_chunks(const struct planned *planned, const struct track *track, struct flow *flow)
{
    const struct span *span = &flow->transfer->span;
    struct iovec *next = flow->pieces;
    if (flow->posted_bytes)
        *next++ = (struct iovec){NULL, flow->posted_bytes};
    while (flow->posted_chunks < span->count && track->chunk_bytes && next < flow->pieces + MESSAGE_PIECES - 1) {
        struct iovec piece = locate(planned, track, span, flow->posted_chunks++);
        flow->posted_bytes += piece.iov_len;
        if (next > flow->pieces && (uintptr_t)next[-1].iov_base + next[-1].iov_len == (uintptr_t)piece.iov_base)
            next[-1].iov_len += piece.iov_len;
        else if (piece.iov_len)
            *next++ = piece;
    }
    flow->message.held_back = (span->count - flow->posted_chunks) * track->chunk_bytes;
    if (flow->message.held_back)
        *next++ = (struct iovec){NULL, flow->message.held_back};
    flow->message.npieces = (int)(next - flow->pieces);
}

static bool is_compressed(const struct planned *planned, const struct flow *flow)
{
    const struct team *team = planned->team;
    return planned->compresses && team->members[flow->transfer->peer].host != team->members[team->rank].host;
}

enum conversion { ONLY_MEASURE, COMPRESS, EXPAND };

/* Between a flow's chunks and its codes. Gives the length of those. */
static size_t convert(const struct planned *planned, const struct track *track, const struct flow *flow,
                      enum conversion conversion)
{
    enum element type = planned->call->type;
    size_t bytes = 0;
    for (int i = 0; i < flow->transfer->span.count; i++) {
        struct iovec chunk = locate(planned, track, &flow->transfer->span, i);
        size_t count = chunk.iov_len / element_bytes(type);
        if (count && conversion == COMPRESS)
            planned->kernels->compress(type, chunk.iov_base, flow->codes + bytes, count);
        if (count && conversion == EXPAND)
            planned->kernels->expand(type, flow->codes + bytes, chunk.iov_base, count);
        bytes += compressed_bytes(count);
    }
    return bytes;
}

static void post_codes(const struct planned *planned, const struct track *track, struct flow *flow)
{
    size_t bytes = convert(planned, track, flow, ONLY_MEASURE);
    if (bytes > flow->codes_room) {
        free(flow->codes);
        flow->codes_room = (flow->codes = malloc(bytes)) ? bytes : 0;
    }
    if (bytes > flow->codes_room)
        team_fail(planned->team, ncclSystemError, "out of host memory for %zu compressed bytes", bytes);
    else if (flow->message.sending)
        convert(planned, track, flow, COMPRESS);
    flow->pieces[0] = (struct iovec){flow->codes, bytes};
    flow->message.npieces = 1;
}

static void post_transfers(const struct planned *planned, struct track *track, enum direction direction,
                           const struct transfer *transfers, int count)
{
    track->had_turn[direction] = false;
    track->unfinished[direction] = 0;
    for (int i = 0; i < count; i++) {
        track->unfinished[direction] |= 1U << i;
        struct flow *flow = &track->flows[direction][i];
        flow->transfer = &transfers[i];
        flow->posted_chunks = 0;
        flow->posted_bytes = 0;
        flow->message = (struct message){.call = planned->call,
                                         .peer = transfers[i].peer,
                                         .lane = LANE_COLLECTIVE,
                                         .sending = direction == SENDING,
                                         .pieces = flow->pieces};
        (is_compressed(planned, flow) ? post_codes : post_chunks)(planned, track, flow);
    }
}

static void reduce_chunks(const struct planned *planned, const struct track *track, const struct reduce_step *reduce)
{
    const struct call *call = planned->call;
    const void **sources = planned->workspace->sources;
    struct reduction how = {.type = call->type,
                            .op = call->op == OP_AVG && !reduce->completes ? OP_SUM : call->op,
                            .divisor = planned->team->nranks,
                            .headroom = planned->headroom};
    for (int i = 0; i < reduce->out.count; i++) {
        struct iovec out = locate(planned, track, &reduce->out, i);
        if (!out.iov_len)
            continue;
        for (int source = 0; source < reduce->nsources; source++) {
            int slot = source - (source > reduce->own_at);
            size_t in_inbox = ((size_t)slot * reduce->out.count + i) * track->chunk_bytes;
            sources[source] = source == reduce->own_at       ? locate(planned, track, &reduce->own, i).iov_base
                              : slot == track->slot_in_place ? out.iov_base
                                                             : track->areas[BUFFER_INBOX].start + in_inbox;
        }
        planned->kernels->reduce(how, sources, reduce->nsources, out.iov_base, NULL,
                                 out.iov_len / element_bytes(call->type), false);
        if (planned->compresses)
            planned->kernels->quantize(call->type, out.iov_base, out.iov_base, out.iov_len / element_bytes(call->type));
    }
}

static void copy_chunks(const struct planned *planned, const struct track *track, const struct copy *copy)
{
    for (int i = 0; i < copy->to.count; i++) {
        struct iovec from = locate(planned, track, &copy->from, i), to = locate(planned, track, &copy->to, i);
        if (from.iov_len && to.iov_len && from.iov_base != to.iov_base)
            memcpy(to.iov_base, from.iov_base, to.iov_len);
    }
}

static bool scales_input(const struct planned *planned)
{
    return kind_reduces(planned->call->kind) &&
           (planned->call->premultiplier.present || planned->headroom || planned->compresses);
}

/* Makes a scaled copy of the segment's input, which the plan then reads instead. */
static void scale_input(const struct planned *planned, struct track *track, struct area scaled)
{
    const struct call *call = planned->call;
    const void *factor = call->premultiplier.address ? call->premultiplier.address : &call->premultiplier.bits;
    struct reduction shrink = {.type = call->type, .op = OP_AVG, .divisor = 1 << planned->headroom};
    struct span all = {.buffer = BUFFER_INPUT, .count = planned->plan->nchunks, .wrap = planned->plan->nchunks};
    for (int chunk = 0; chunk < all.count; chunk++) {
        struct iovec in = locate(planned, track, &all, chunk);
        size_t count = in.iov_len / element_bytes(call->type);
        char *out = scaled.start + chunk * scaled.pitch;
        if (count && call->premultiplier.present)
            planned->kernels->scale(call->type, in.iov_base, factor, out, count);
        else if (count && planned->headroom)
            planned->kernels->reduce(shrink, (const void *[]){in.iov_base}, 1, out, NULL, count, false);
        if (count && planned->compresses)
            planned->kernels->quantize(call->type, call->premultiplier.present || planned->headroom ? out : in.iov_base,
                                       out, count);
    }
    track->areas[BUFFER_INPUT] = scaled;
}

static struct area user_area(const struct planned *planned, const void *buffer, size_t offset, bool chunk_each)
{
    struct area area = {.start = buffer ? (char *)buffer + offset : NULL};
    if (kind_is_sliced(planned->call->kind))
        area.pitch = planned->cut.chunk_bytes;
    else if (chunk_each)
        area = (struct area){area.start, planned->call->stride, planned->plan->order};
    return area;
}

static void start_segment(const struct planned *planned, struct track *track, size_t segment)
{
    const struct call *call = planned->call;
    const struct plan *plan = planned->plan;
    bool sliced = kind_is_sliced(call->kind);
    size_t offset = segment * planned->cut.chunk_bytes * (sliced ? plan->nchunks : 1);
    track->segment = segment;
    track->next_round = 0;
    track->bytes_left = planned->bytes - offset;
    track->chunk_bytes = sliced ? planned->cut.chunk_bytes : MIN(planned->cut.chunk_bytes, track->bytes_left);

    char *scratch = planned->workspace->scratch[segment % TRACKS];
    size_t pitch = track->chunk_bytes;
    track->areas[BUFFER_INPUT] = user_area(planned, call->send, offset, kind_sends_blocks(call->kind));
    track->areas[BUFFER_OUTPUT] = user_area(planned, call->recv, offset, kind_receives_blocks(call->kind));
    track->areas[BUFFER_INBOX] = (struct area){scratch, pitch};
    track->areas[BUFFER_WORK] = (struct area){scratch + plan->inbox_chunks * pitch, pitch};
    if (scales_input(planned)) {
        struct area staging = {scratch + (plan->inbox_chunks + plan->work_chunks) * pitch, pitch};
        scale_input(planned, track, call->kind == CALL_ALL_REDUCE ? track->areas[BUFFER_OUTPUT] : staging);
    }
}

/* The memory from a span's lowest chunk to its highest. */
static struct iovec extent(const struct planned *planned, const struct track *track, const struct span *span)
{
    char *start = NULL, *end = NULL;
    for (int i = 0; i < span->count; i++) {
        struct iovec chunk = locate(planned, track, span, i);
        if (chunk.iov_len) {
            start = start ? MIN(start, (char *)chunk.iov_base) : chunk.iov_base;
            end = MAX(end ?: start, (char *)chunk.iov_base + chunk.iov_len);
        }
    }
    return (struct iovec){start, end - start};
}

/* It goes by addresses, since a call's input and output may be the same memory. */
static bool may_overwrite(const struct planned *planned, const struct track *track, const struct span *span)
{
    struct iovec out = extent(planned, track, &track->round.reduce.out), in = extent(planned, track, span);
    return ranges_overlap(out.iov_base, out.iov_len, in.iov_base, in.iov_len);
}

/* If nothing else reads the result's place, one source is received there, which spares the caches an inbox slot. */
static void prepare_reduction(const struct planned *planned, struct track *track)
{
    struct round *round = &track->round;
    const struct reduce_step *reduce = &round->reduce;
    track->overwrites_sent = false;
    for (int i = 0; i < round->nsends; i++)
        track->overwrites_sent |= may_overwrite(planned, track, &round->sends[i].span);
    struct span *arrival = &round->recvs[0].span;
    bool is_free = !track->overwrites_sent && !may_overwrite(planned, track, &reduce->own);
    track->slot_in_place = is_free && round->nrecvs && arrival->buffer == BUFFER_INBOX ? arrival->slot : -1;
    if (track->slot_in_place >= 0)
        *arrival = reduce->out;
}

/* Posts the track's next round that has work for this rank, or else stops the track. */
static void start_round(struct planned *planned, struct track *track)
{
    struct round *round = &track->round;
    do {
        if (track->next_round == planned->plan->nrounds) {
            track->running = track->segment + TRACKS < planned->cut.nsegments;
            if (!track->running)
                return;
            start_segment(planned, track, track->segment + TRACKS);
        }
        plan_round(planned->plan, &planned->role, track->next_round, round);
        track->next_round += 1 + round->skip;
    } while (round_is_idle(round));
    if (round->reduce.nsources)
        prepare_reduction(planned, track);
    post_transfers(planned, track, SENDING, round->sends, round->nsends);
    post_transfers(planned, track, RECEIVING, round->recvs, round->nrecvs);
}

static ncclResult_t prepare(struct planned *planned, const struct call *call)
{
    size_t bytes = round_up(sizeof(struct workspace) + planned->team->nranks * sizeof(void *), CACHE_LINE);
    if (!planned->workspace) {
        planned->workspace = TRY_ALLOC(aligned_alloc(CACHE_LINE, bytes), "%zu bytes of scratch memory", bytes);
        memset(planned->workspace->tracks, 0, sizeof planned->workspace->tracks);
    }
    return selector_choose(&planned->selector, call, &planned->plan);
}

void planned_start(struct planned *planned, const struct call *call)
{
    planned->plan = NULL;
    ncclResult_t result = prepare(planned, call);
    if (result != ncclSuccess) {
        team_fail(planned->team, result, "%s", error_text());
        return;
    }
    planned->call = call;
    planned->role = (struct role){planned->team->rank, call->peer, call->send == call->recv};
    planned->bytes = call->kind == CALL_BARRIER ? 0 : call_bytes(call);
    planned->headroom = plan_headroom(planned->plan, call);
    planned->compresses =
        planned->team->nhosts > 1 && decide_to_compress(planned->team, call, &planned->has_given_notice);
    planned->cut = plan_cut(planned->plan, planned->bytes, scales_input(planned) && call->kind != CALL_ALL_REDUCE);
    planned->turn[SENDING] = planned->turn[RECEIVING] = 0;

    char text[PLAN_TEXT_BYTES];
    log_info(LOG_TUNING, "%s of %zu bytes: %s; rounds %d, segments %zu", kind_name(call->kind), planned->bytes,
             plan_describe(planned->plan, text), planned->plan->nrounds, planned->cut.nsegments);
    for (size_t segment = 0; segment < TRACKS; segment++) {
        struct track *track = &planned->workspace->tracks[segment];
        track->running = segment < planned->cut.nsegments;
        if (track->running) {
            start_segment(planned, track, segment);
            start_round(planned, track);
        }
    }
}

/* Advances the flows of the track whose turn it is, and passes the turn on when they are all done. */
static enum host_progress take_turn(struct planned *planned, enum direction direction)
{
    int *turn = &planned->turn[direction];
    if (!planned->workspace->tracks[*turn].running)
        *turn = !*turn;
    struct track *track = &planned->workspace->tracks[*turn];
    if (track->had_turn[direction])
        return PROGRESS_STALLED;

    bool moved = false;
    for (unsigned left = track->unfinished[direction]; left; left &= left - 1) {
        int i = __builtin_ctz(left);
        struct flow *flow = &track->flows[direction][i];
        enum host_progress progress = message_advance(planned->rank, &flow->message);
        if (progress == PROGRESS_FAILED)
            return PROGRESS_FAILED;
        moved |= progress != PROGRESS_STALLED;
        if (progress == PROGRESS_DONE && direction == RECEIVING && is_compressed(planned, flow))
            convert(planned, track, flow, EXPAND);
        if (progress == PROGRESS_DONE)
            track->unfinished[direction] &= ~(1U << i);
        else if (flow->message.held_back && message_payload_moved(&flow->message) == flow->posted_bytes)
            post_chunks(planned, track, flow);
    }
    if (track->unfinished[direction])
        return moved ? PROGRESS_MOVED : PROGRESS_STALLED;
    track->had_turn[direction] = true;
    *turn = !*turn;
    return PROGRESS_DONE;
}

/* A long send lasts until its peer has confirmed it, so the reduction waits for that only if it has to. */
static void follow_receives(struct planned *planned, struct track *track)
{
    struct round *round = &track->round;
    if (round->reduce.nsources && (track->had_turn[SENDING] || !track->overwrites_sent)) {
        reduce_chunks(planned, track, &round->reduce);
        round->reduce.nsources = 0;
    }
    if (!track->had_turn[SENDING])
        return;
    for (int i = 0; i < round->ncopies; i++)
        copy_chunks(planned, track, &round->copies[i]);
    start_round(planned, track);
}

/* Flattened, since each return that follows a system call is mispredicted. */
__attribute__((flatten)) enum host_progress planned_advance(struct planned *planned)
{
    if (!planned->plan || planned->team->failure)
        return PROGRESS_FAILED;
    /* All that can be sent goes first, so that it travels during the work below. */
    enum host_progress progress;
    bool moved = false;
    while ((progress = take_turn(planned, SENDING)) == PROGRESS_DONE)
        moved = true;
    moved |= progress == PROGRESS_MOVED;
    if (progress == PROGRESS_FAILED || (progress = take_turn(planned, RECEIVING)) == PROGRESS_FAILED)
        return PROGRESS_FAILED;
    moved |= progress != PROGRESS_STALLED;

    bool running = false;
    for (struct track *track = planned->workspace->tracks; track < planned->workspace->tracks + TRACKS; track++) {
        if (track->running && track->had_turn[RECEIVING])
            follow_receives(planned, track);
        running |= track->running;
    }
    return !running ? PROGRESS_DONE : moved ? PROGRESS_MOVED : PROGRESS_STALLED;
}

void planned_abandon(struct planned *planned)
{
    for (int i = 0; planned && planned->plan && i < TRACKS; i++) {
        const struct track *track = &planned->workspace->tracks[i];
        for (int direction = 0; track->running && direction < DIRECTIONS; direction++)
            for (unsigned left = track->unfinished[direction]; left; left &= left - 1)
                link_withdraw(track->flows[direction][__builtin_ctz(left)].message.link, direction == SENDING);
    }
}
