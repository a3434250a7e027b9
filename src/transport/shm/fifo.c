#include "transport/shm/fifo.h"
#include "transport/pieces.h"

/* Slots shrink as ranks multiply, so that a rank that talks to all its peers touches a few MiB. */
static size_t slot_bytes(int nlocal)
{
    return MAX(256 / MAX(nlocal, 2) * KIB, PIPE_WHOLE_BYTES);
}

size_t pipes_bytes(int nlocal)
{
    return (size_t)nlocal * nlocal * ring_bytes(slot_bytes(nlocal));
}

/* A step's bytes start in its notice and go on in its slot. The notice's detail holds both lengths, and the slot.
 * A step with neither is an offer. */
enum { DETAIL_SLOT_SHIFT = 56 };

static inline uint64_t lengths_of(size_t in_notice, size_t in_slot)
{
    return in_slot << 8 | in_notice;
}

static inline uint64_t lengths_in(const struct notice *notice)
{
    return notice->detail & ((1ull << DETAIL_SLOT_SHIFT) - 1);
}

static inline unsigned slot_in(const struct notice *notice)
{
    return notice->detail >> DETAIL_SLOT_SHIFT;
}

/* A short first piece is a header; with that out of the way, the data starts on a cache line. */
static inline size_t bytes_in_notice(size_t first_piece, size_t total)
{
    return total <= NOTICE_BYTES ? total : first_piece <= NOTICE_BYTES ? first_piece : 0;
}

static inline char *slot_at(const struct pipe *pipe, unsigned slot)
{
    return ring_slot(pipe->rings[slot / RING_SLOTS % 2], pipe->slot_bytes, slot);
}

static inline uint8_t *next_slot(struct pipe *pipe)
{
    return &pipe->slot_for[pipe->out.turns % RING_SLOTS];
}

static bool peer_has_finished(struct pipe *pipe, uint64_t steps)
{
    struct ring_writer *writer = &pipe->writer;
    if (writer->finished >= steps)
        return true;
    /* Acquire: the peer has finished reading the slots that it hands back. */
    uint64_t finished = atomic_load_explicit(&pipe->out.ring->finished, memory_order_acquire);
    for (int turn = 0; turn < RING_SLOTS; turn++)
        if (writer->last_step_in[turn] > writer->finished && writer->last_step_in[turn] <= finished)
            pipe->slot_for[turn] = pipe->out.ring->handed_back[turn];
    writer->finished = finished;
    return finished >= steps;
}

/* The next step's notice, or NULL while the peer has yet to read what that step would overwrite. */
static inline struct notice *notice_to_write(struct pipe *pipe, bool takes_slot)
{
    uint64_t step = pipe->out.steps + 1;
    bool ready = peer_has_finished(pipe, ring_needs(&pipe->writer, step, takes_slot, pipe->out.turns));
    return ready ? ring_notice(pipe->out.ring, step) : NULL;
}

static inline void publish(struct pipe *pipe, struct notice *notice, size_t in_notice, size_t in_slot)
{
    uint64_t step = ++pipe->out.steps;
    notice->detail = (uint64_t)*next_slot(pipe) << DETAIL_SLOT_SHIFT | lengths_of(in_notice, in_slot);
    /* Release: the bytes come before the step. */
    atomic_store_explicit(&notice->step, step, memory_order_release);
    sleepers_wake(pipe->sleepers, pipe->peer, 1, pipe->bell);
    ring_claim(ring_notice(pipe->out.ring, step + 1), CACHE_LINE);
    if (!in_slot)
        return;
    pipe->writer.last_step_in[pipe->out.turns++ % RING_SLOTS] = step;
    if (pipe->kept)
        pipe->kept--;
    else if (in_slot <= RING_CLAIM_BYTES)
        ring_claim(slot_at(pipe, *next_slot(pipe)), in_slot);
}

/* Writing is cheapest on lines that a core has just read, so the reader keeps the slot if it has a free one to give. */
static unsigned trade(struct pipe *pipe, unsigned slot)
{
    unsigned turn = (pipe->out.turns + pipe->kept) % RING_SLOTS;
    if (pipe->streaming || pipe->kept == RING_SLOTS || !peer_has_finished(pipe, pipe->writer.last_step_in[turn]))
        return slot;
    unsigned given = pipe->slot_for[turn];
    pipe->slot_for[turn] = slot;
    pipe->kept++;
    return given;
}

static inline void finish_step(struct pipe *pipe, const struct notice *notice, bool took_slot)
{
    if (took_slot)
        pipe->in.ring->handed_back[pipe->in.turns++ % RING_SLOTS] = trade(pipe, slot_in(notice));
    if (ring_finish(pipe->in.ring, ++pipe->in.steps, took_slot))
        sleepers_wake(pipe->sleepers, pipe->peer, 1, pipe->bell);
}

static void stage(struct pipe *pipe, char *slot, const char *from, size_t bytes)
{
    if (pipe->kept)
        memcpy(slot, from, bytes);
    else
        stager_copy(&pipe->stager, slot, from, bytes);
}

static void stage_piece(void *pipe, char *slot, char *piece, size_t bytes)
{
    stage(pipe, slot, piece, bytes);
}

static void deliver_piece(void *context, char *slot, char *piece, size_t bytes)
{
    const struct pipe *pipe = context;
    if (pipe->delivers_uncached)
        pipe->stager.copy_uncached(piece, slot, bytes);
    else
        memcpy(piece, slot, bytes);
}

static void make_offer(struct pipe *pipe, struct iovec piece)
{
    struct notice *notice = notice_to_write(pipe, false);
    if (!notice)
        return;
    notice->offer = (struct offer){0, piece.iov_base, piece.iov_len};
    pipe->offer = &notice->offer;
    pipe->offer_moved = 0;
    publish(pipe, notice, 0, 0);
}

/* The bytes that the peer has taken since the last look. */
static size_t follow_offer(struct pipe *pipe)
{
    uint64_t state = offer_state(pipe->offer);
    size_t moved = (state & ~OFFER_CLOSED) - pipe->offer_moved;
    pipe->offer_moved += moved;
    if (offer_is_over(pipe->offer, state)) {
        pipe->refused = state & OFFER_REFUSED;
        pipe->slots_to_fill = pipe->offer_moved < pipe->offer->bytes ? RING_SLOTS : 0;
        pipe->offer = NULL;
    }
    return moved;
}

static ncclResult_t pipe_send(struct link *link, const struct iovec *pieces, int npieces, size_t *moved)
{
    struct pipe *pipe = (struct pipe *)link;
    *moved = pipe->offer ? follow_offer(pipe) : 0;
    if (pipe->offer || *moved)
        return ncclSuccess;
    size_t total = pieces_bytes(pieces, npieces), in_notice = bytes_in_notice(pieces->iov_len, total);
    bool lends = pipe->lends && total >= REMOTE_FROM_BYTES && !pipe->refused && !pipe->slots_to_fill;
    if (lends && !in_notice) {
        make_offer(pipe, *pieces);
        return ncclSuccess;
    }
    /* Several steps let the reader's copy overlap ours. */
    size_t rest = lends ? 0 : total - in_notice;
    size_t in_slot = MIN(MIN(rest, pipe->slot_bytes), MAX(rest / 2 / KIB, 32) * KIB);

    struct notice *notice = notice_to_write(pipe, in_slot);
    *moved = notice ? in_notice + in_slot : 0;
    if (!notice)
        return ncclSuccess;
    pieces_walk(slot_at(pipe, *next_slot(pipe)), in_slot, pieces, npieces, in_notice, stage_piece, pipe);
    pieces_copy(notice->data, in_notice, pieces, npieces, 0, true);
    publish(pipe, notice, in_notice, in_slot);
    pipe->slots_to_fill -= pipe->slots_to_fill && in_slot;
    return ncclSuccess;
}

/* Takes from the offers that come next. If they give nothing, returns the ordinary step that follows, if any. */
static struct notice *take_offers(struct pipe *pipe, struct iovec piece, size_t *moved)
{
    struct notice *notice;
    *moved = 0;
    while ((notice = pipe_arrival(pipe)) && !lengths_in(notice)) {
        *moved = offer_take(&notice->offer, pipe->remote, piece.iov_base, piece.iov_len);
        if (!offer_is_over(&notice->offer, offer_state(&notice->offer)))
            return NULL;
        finish_step(pipe, notice, false);
        if (*moved)
            return NULL;
    }
    return notice;
}

static ncclResult_t pipe_recv(struct link *link, const struct iovec *pieces, int npieces, size_t *moved)
{
    struct pipe *pipe = (struct pipe *)link;
    struct notice *notice = take_offers(pipe, *pieces, moved);
    if (!notice)
        return ncclSuccess;
    size_t in_notice = notice->detail & 0xff, total = in_notice + (lengths_in(notice) >> 8), at = pipe->taken;
    if (at < in_notice)
        at += pieces_copy(notice->data + at, in_notice - at, pieces, npieces, 0, false);
    if (at >= in_notice)
        at += pieces_walk(slot_at(pipe, slot_in(notice)) + (at - in_notice), total - at, pieces, npieces,
                          at - pipe->taken, deliver_piece, pipe);
    *moved = at - pipe->taken;
    pipe->taken = at < total ? at : 0;
    /* A long message pushes its slots out of the cache, and then a kept one is dearer than any other. */
    size_t wanted = pieces_bytes(pieces, npieces);
    pipe->streaming |= wanted > 2 * pipe->slot_bytes + NOTICE_BYTES;
    if (at == total)
        finish_step(pipe, notice, total > in_notice);
    pipe->streaming &= *moved < wanted;
    return ncclSuccess;
}

bool pipe_send_whole(struct pipe *pipe, struct message_header header, const void *payload)
{
    size_t total = sizeof header + header.bytes, in_notice = bytes_in_notice(sizeof header, total);
    struct notice *notice = notice_to_write(pipe, total > in_notice);
    if (!notice)
        return false;
    if (header.bytes)
        stage(pipe, total > in_notice ? slot_at(pipe, *next_slot(pipe)) : notice->data + sizeof header, payload,
              header.bytes);
    memcpy(notice->data, &header, sizeof header);
    publish(pipe, notice, in_notice, total - in_notice);
    return true;
}

bool pipe_recv_whole(struct pipe *pipe, struct message_header header, void *payload)
{
    size_t total = sizeof header + header.bytes, in_notice = bytes_in_notice(sizeof header, total);
    const struct notice *notice = pipe_arrival(pipe);
    if (pipe->taken || lengths_in(notice) != lengths_of(in_notice, total - in_notice) ||
        memcmp(notice->data, &header, sizeof header) != 0)
        return false;
    if (header.bytes)
        memcpy(payload, total > in_notice ? slot_at(pipe, slot_in(notice)) : notice->data + sizeof header,
               header.bytes);
    finish_step(pipe, notice, total > in_notice);
    return true;
}

/* A sender does not sleep on an offer. It stages instead, so that a send that fits the ring needs no receiver. */
static bool pipe_arm(struct link *link, bool sending, struct pollfd *event)
{
    struct pipe *pipe = (struct pipe *)link;
    if (sending && pipe->offer) {
        offer_withdraw(pipe->offer);
        return false;
    }
    *event = (struct pollfd){.fd = -1};
    return true;
}

void pipe_open(struct pipe *pipe, void *pipes, int nlocal, int rank, int peer, struct sleepers *sleepers,
               const struct bell *bell, uncached_copier *copy_uncached)
{
    /* No close: a pipe owns nothing. */
    static const struct link_methods methods = {.name = "SHM", .send = pipe_send, .recv = pipe_recv, .arm = pipe_arm};
    char *rings = pipes;
    size_t each = ring_bytes(slot_bytes(nlocal));
    *pipe = (struct pipe){
        .link.methods = &methods,
        .slot_bytes = slot_bytes(nlocal),
        .out.ring = (struct ring *)(rings + ((size_t)rank * nlocal + peer) * each),
        .in.ring = (struct ring *)(rings + ((size_t)peer * nlocal + rank) * each),
        .stager = {copy_uncached},
        .sleepers = sleepers,
        .bell = bell,
        .peer = peer,
    };
    int side = rank > peer;
    pipe->rings[side] = pipe->out.ring;
    pipe->rings[!side] = pipe->in.ring;
    for (int turn = 0; turn < RING_SLOTS; turn++)
        pipe->slot_for[turn] = side * RING_SLOTS + turn;
}
