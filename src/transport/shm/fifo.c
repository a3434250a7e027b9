#include "transport/shm/fifo.h"
#include "transport/pieces.h"

/* Slots shrink as ranks multiply, so that a rank that talks to all its peers touches a few MiB. */
static size_t slot_bytes(int nlocal)
{
    return MAX(256 / MAX(nlocal, 2) * KIB, FIFO_WHOLE_BYTES);
}

size_t fifos_bytes(int nlocal)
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

static inline char *slot_at(const struct fifo *fifo, unsigned slot)
{
    return ring_slot(fifo->rings[slot / RING_SLOTS % 2], fifo->slot_bytes, slot);
}

static inline uint8_t *next_slot(struct fifo *fifo)
{
    return &fifo->slot_for[fifo->out.turns % RING_SLOTS];
}

static bool peer_has_finished(struct fifo *fifo, uint64_t steps)
{
    struct ring_writer *writer = &fifo->writer;
    if (writer->finished >= steps)
        return true;
    /* Acquire: the peer has finished reading the slots that it hands back. */
    uint64_t finished = atomic_load_explicit(&fifo->out.ring->finished, memory_order_acquire);
    for (int turn = 0; turn < RING_SLOTS; turn++)
        if (writer->last_step_in[turn] > writer->finished && writer->last_step_in[turn] <= finished)
            fifo->slot_for[turn] = fifo->out.ring->handed_back[turn];
    writer->finished = finished;
    return finished >= steps;
}

/* The next step's notice, or NULL while the peer has yet to read what that step would overwrite. */
static inline struct notice *notice_to_write(struct fifo *fifo, bool takes_slot)
{
    uint64_t step = fifo->out.steps + 1;
    bool ready = peer_has_finished(fifo, ring_needs(&fifo->writer, step, takes_slot, fifo->out.turns));
    return ready ? ring_notice(fifo->out.ring, step) : NULL;
}

static inline void publish(struct fifo *fifo, struct notice *notice, size_t in_notice, size_t in_slot)
{
    uint64_t step = ++fifo->out.steps;
    notice->detail = (uint64_t)*next_slot(fifo) << DETAIL_SLOT_SHIFT | lengths_of(in_notice, in_slot);
    /* Release: the bytes come before the step. */
    atomic_store_explicit(&notice->step, step, memory_order_release);
    sleepers_wake(fifo->sleepers, fifo->peer, 1, fifo->doorbell);
    ring_claim(ring_notice(fifo->out.ring, step + 1), CACHE_LINE);
    if (!in_slot)
        return;
    fifo->writer.last_step_in[fifo->out.turns++ % RING_SLOTS] = step;
    if (fifo->kept)
        fifo->kept--;
    else if (in_slot <= RING_CLAIM_BYTES)
        ring_claim(slot_at(fifo, *next_slot(fifo)), in_slot);
}

/* Writing is cheapest on lines that a core has just read, so the reader keeps the slot if it has a free one to give. */
static unsigned trade(struct fifo *fifo, unsigned slot)
{
    unsigned turn = (fifo->out.turns + fifo->kept) % RING_SLOTS;
    if (fifo->streaming || fifo->kept == RING_SLOTS || !peer_has_finished(fifo, fifo->writer.last_step_in[turn]))
        return slot;
    unsigned given = fifo->slot_for[turn];
    fifo->slot_for[turn] = slot;
    fifo->kept++;
    return given;
}

static inline void finish_step(struct fifo *fifo, const struct notice *notice, bool took_slot)
{
    if (took_slot)
        fifo->in.ring->handed_back[fifo->in.turns++ % RING_SLOTS] = trade(fifo, slot_in(notice));
    if (ring_finish(fifo->in.ring, ++fifo->in.steps, took_slot))
        sleepers_wake(fifo->sleepers, fifo->peer, 1, fifo->doorbell);
}

static void stage(struct fifo *fifo, char *slot, const char *from, size_t bytes)
{
    if (fifo->kept)
        memcpy(slot, from, bytes);
    else
        copier_copy(&fifo->copier, slot, from, bytes);
}

static void stage_piece(void *fifo, char *slot, char *piece, size_t bytes)
{
    stage(fifo, slot, piece, bytes);
}

static void deliver_piece(void *context, char *slot, char *piece, size_t bytes)
{
    const struct fifo *fifo = context;
    if (fifo->delivers_uncached)
        fifo->copier.copy_uncached(piece, slot, bytes);
    else
        memcpy(piece, slot, bytes);
}

static void make_offer(struct fifo *fifo, struct iovec piece)
{
    struct notice *notice = notice_to_write(fifo, false);
    if (!notice)
        return;
    notice->offer = (struct offer){0, piece.iov_base, piece.iov_len};
    fifo->offer = &notice->offer;
    fifo->offer_moved = 0;
    publish(fifo, notice, 0, 0);
}

/* The bytes that the peer has taken since the last look. */
static size_t follow_offer(struct fifo *fifo)
{
    uint64_t state = offer_state(fifo->offer);
    size_t moved = (state & ~OFFER_CLOSED) - fifo->offer_moved;
    fifo->offer_moved += moved;
    if (offer_is_over(fifo->offer, state)) {
        fifo->refused = state & OFFER_REFUSED;
        fifo->slots_to_fill = fifo->offer_moved < fifo->offer->bytes ? RING_SLOTS : 0;
        fifo->offer = NULL;
    }
    return moved;
}

static ncclResult_t fifo_send(struct link *link, const struct iovec *pieces, int npieces, size_t *moved)
{
    struct fifo *fifo = (struct fifo *)link;
    *moved = fifo->offer ? follow_offer(fifo) : 0;
    if (fifo->offer || *moved)
        return ncclSuccess;
    size_t total = pieces_bytes(pieces, npieces), in_notice = bytes_in_notice(pieces->iov_len, total);
    bool lends = fifo->lends && total >= CMA_FROM_BYTES && !fifo->refused && !fifo->slots_to_fill;
    if (lends && !in_notice) {
        make_offer(fifo, *pieces);
        return ncclSuccess;
    }
    /* Several steps let the reader's copy overlap ours. */
    size_t rest = lends ? 0 : total - in_notice;
    size_t in_slot = MIN(MIN(rest, fifo->slot_bytes), MAX(rest / 2 / KIB, 32) * KIB);

    struct notice *notice = notice_to_write(fifo, in_slot);
    *moved = notice ? in_notice + in_slot : 0;
    if (!notice)
        return ncclSuccess;
    pieces_walk(slot_at(fifo, *next_slot(fifo)), in_slot, pieces, npieces, in_notice, stage_piece, fifo);
    pieces_copy(notice->data, in_notice, pieces, npieces, 0, true);
    publish(fifo, notice, in_notice, in_slot);
    fifo->slots_to_fill -= fifo->slots_to_fill && in_slot;
    return ncclSuccess;
}

/* Takes from the offers that come next. If they give nothing, returns the ordinary step that follows, if any. */
static struct notice *take_offers(struct fifo *fifo, struct iovec piece, size_t *moved)
{
    struct notice *notice;
    *moved = 0;
    while ((notice = fifo_arrival(fifo)) && !lengths_in(notice)) {
        *moved = offer_take(&notice->offer, fifo->remote, piece.iov_base, piece.iov_len);
        if (!offer_is_over(&notice->offer, offer_state(&notice->offer)))
            return NULL;
        finish_step(fifo, notice, false);
        if (*moved)
            return NULL;
    }
    return notice;
}

static ncclResult_t fifo_recv(struct link *link, const struct iovec *pieces, int npieces, size_t *moved)
{
    struct fifo *fifo = (struct fifo *)link;
    struct notice *notice = take_offers(fifo, *pieces, moved);
    if (!notice)
        return ncclSuccess;
    size_t in_notice = notice->detail & 0xff, total = in_notice + (lengths_in(notice) >> 8), at = fifo->taken;
    if (at < in_notice)
        at += pieces_copy(notice->data + at, in_notice - at, pieces, npieces, 0, false);
    if (at >= in_notice)
        at += pieces_walk(slot_at(fifo, slot_in(notice)) + (at - in_notice), total - at, pieces, npieces,
                          at - fifo->taken, deliver_piece, fifo);
    *moved = at - fifo->taken;
    fifo->taken = at < total ? at : 0;
    /* A long message pushes its slots out of the cache, and then a kept one is dearer than any other. */
    size_t wanted = pieces_bytes(pieces, npieces);
    fifo->streaming |= wanted > 2 * fifo->slot_bytes + NOTICE_BYTES;
    if (at == total)
        finish_step(fifo, notice, total > in_notice);
    fifo->streaming &= *moved < wanted;
    return ncclSuccess;
}

bool fifo_send_whole(struct fifo *fifo, struct message_header header, const void *payload)
{
    size_t total = sizeof header + header.bytes, in_notice = bytes_in_notice(sizeof header, total);
    struct notice *notice = notice_to_write(fifo, total > in_notice);
    if (!notice)
        return false;
    if (header.bytes)
        stage(fifo, total > in_notice ? slot_at(fifo, *next_slot(fifo)) : notice->data + sizeof header, payload,
              header.bytes);
    memcpy(notice->data, &header, sizeof header);
    publish(fifo, notice, in_notice, total - in_notice);
    return true;
}

bool fifo_recv_whole(struct fifo *fifo, struct message_header header, void *payload)
{
    size_t total = sizeof header + header.bytes, in_notice = bytes_in_notice(sizeof header, total);
    const struct notice *notice = fifo_arrival(fifo);
    if (fifo->taken || lengths_in(notice) != lengths_of(in_notice, total - in_notice) ||
        memcmp(notice->data, &header, sizeof header) != 0)
        return false;
    if (header.bytes)
        memcpy(payload, total > in_notice ? slot_at(fifo, slot_in(notice)) : notice->data + sizeof header,
               header.bytes);
    finish_step(fifo, notice, total > in_notice);
    return true;
}

/* A sender does not sleep on an offer. It stages instead, so that a send that fits the ring needs no receiver. */
static bool fifo_arm(struct link *link, bool sending, struct pollfd *event)
{
    struct fifo *fifo = (struct fifo *)link;
    if (sending && fifo->offer) {
        offer_withdraw(fifo->offer);
        return false;
    }
    *event = (struct pollfd){.fd = -1};
    return true;
}

void fifo_open(struct fifo *fifo, void *fifos, int nlocal, int rank, int peer, struct sleepers *sleepers,
               const struct doorbell *doorbell, uncached_copier *copy_uncached)
{
    /* No close: a FIFO owns nothing. */
    static const struct link_methods methods = {.name = "SHM", .send = fifo_send, .recv = fifo_recv, .arm = fifo_arm};
    char *rings = fifos;
    size_t each = ring_bytes(slot_bytes(nlocal));
    *fifo = (struct fifo){
        .link.methods = &methods,
        .slot_bytes = slot_bytes(nlocal),
        .out.ring = (struct ring *)(rings + ((size_t)rank * nlocal + peer) * each),
        .in.ring = (struct ring *)(rings + ((size_t)peer * nlocal + rank) * each),
        .copier = {copy_uncached},
        .sleepers = sleepers,
        .doorbell = doorbell,
        .peer = peer,
    };
    int side = rank > peer;
    fifo->rings[side] = fifo->out.ring;
    fifo->rings[!side] = fifo->in.ring;
    for (int turn = 0; turn < RING_SLOTS; turn++)
        fifo->slot_for[turn] = side * RING_SLOTS + turn;
}
