#include "transport/shm/fifo.h"
#include "transport/pieces.h"

/* Slots shrink as ranks multiply, so that a rank that talks to all its peers touches a few MiB. */
static size_t slot_bytes(int nlocal, bool deep)
{
    return MAX(256 / MAX(nlocal, 2) * KIB, deep ? 64 * KIB : FIFO_WHOLE_BYTES);
}

size_t fifos_bytes(int nlocal, bool deep)
{
    return (size_t)nlocal * nlocal * ring_bytes(slot_bytes(nlocal, deep));
}

/* A short first piece is a header; with that out of the way, the data starts on a cache line. */
static inline size_t bytes_in_cell(size_t first_piece, size_t total)
{
    return total <= CELL_BYTES ? total : first_piece <= CELL_BYTES ? first_piece : 0;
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

/* The next step's cell, or NULL while the peer has yet to read what that step would overwrite. */
static inline struct ring_cell *cell_to_write(struct fifo *fifo, bool takes_slot)
{
    uint64_t step = fifo->out.steps + 1;
    bool ready = peer_has_finished(fifo, ring_needs(&fifo->writer, step, takes_slot, fifo->out.turns));
    return ready ? ring_cell(fifo->out.ring, step) : NULL;
}

static inline void publish(struct fifo *fifo, struct ring_cell *cell, size_t in_cell, size_t in_slot)
{
    uint64_t step = ++fifo->out.steps;
    cell->in_slot = in_slot;
    cell->in_cell = in_cell;
    cell->slot = *next_slot(fifo);
    /* Release: the bytes come before the step. */
    atomic_store_explicit(&cell->step, step, memory_order_release);
    sleepers_wake(fifo->sleepers, fifo->peer, 1, fifo->doorbell);
    ring_claim(ring_cell(fifo->out.ring, step + 1), CACHE_LINE);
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

static inline void finish_step(struct fifo *fifo, const struct ring_cell *cell, bool took_slot)
{
    if (took_slot)
        fifo->in.ring->handed_back[fifo->in.turns++ % RING_SLOTS] = trade(fifo, cell->slot);
    if (ring_finish(fifo->in.ring, ++fifo->in.steps, took_slot))
        sleepers_wake(fifo->sleepers, fifo->peer, 1, fifo->doorbell);
}

static void stage(void *context, char *slot, char *from, size_t bytes)
{
    struct fifo *fifo = context;
    if (fifo->kept)
        memcpy(slot, from, bytes);
    else
        nontemporal_copy(&fifo->nontemporal, slot, from, bytes);
}

static void deliver_piece(void *context, char *slot, char *piece, size_t bytes)
{
    const struct fifo *fifo = context;
    if (fifo->delivers_uncached)
        fifo->nontemporal.copy_uncached(piece, slot, bytes);
    else
        memcpy(piece, slot, bytes);
}

static void start_rendezvous(struct fifo *fifo, struct iovec piece)
{
    struct ring_cell *cell = cell_to_write(fifo, false);
    if (!cell)
        return;
    cell->rendezvous = (struct shm_rendezvous){0, piece.iov_base, piece.iov_len};
    fifo->rendezvous = &cell->rendezvous;
    fifo->rendezvous_moved = 0;
    publish(fifo, cell, 0, 0);
}

/* The bytes that the peer has taken since the last look. */
static size_t follow_rendezvous(struct fifo *fifo)
{
    uint64_t state = rendezvous_state(fifo->rendezvous);
    size_t moved = (state & ~RENDEZVOUS_CLOSED) - fifo->rendezvous_moved;
    fifo->rendezvous_moved += moved;
    if (rendezvous_is_over(fifo->rendezvous, state)) {
        fifo->refused = state & RENDEZVOUS_REFUSED;
        fifo->slots_to_fill = fifo->rendezvous_moved < fifo->rendezvous->bytes ? RING_SLOTS : 0;
        fifo->rendezvous = NULL;
    }
    return moved;
}

static ncclResult_t fifo_send(struct link *link, const struct iovec *pieces, int npieces, size_t *moved)
{
    struct fifo *fifo = (struct fifo *)link;
    *moved = fifo->rendezvous ? follow_rendezvous(fifo) : 0;
    if (fifo->rendezvous || *moved)
        return ncclSuccess;
    size_t total = pieces_bytes(pieces, npieces), in_cell = bytes_in_cell(pieces->iov_len, total);
    bool allows_cma = fifo->allows_cma && total >= CMA_FROM_BYTES && !fifo->refused && !fifo->slots_to_fill;
    if (allows_cma && !in_cell) {
        start_rendezvous(fifo, *pieces);
        return ncclSuccess;
    }
    /* Several steps let the reader's copy overlap ours. */
    size_t rest = allows_cma ? 0 : total - in_cell;
    size_t in_slot = MIN(MIN(rest, fifo->slot_bytes), MAX(rest / 2 / KIB, 32) * KIB);

    struct ring_cell *cell = cell_to_write(fifo, in_slot);
    *moved = cell ? in_cell + in_slot : 0;
    if (!cell)
        return ncclSuccess;
    pieces_walk(slot_at(fifo, *next_slot(fifo)), in_slot, pieces, npieces, in_cell, stage, fifo);
    pieces_copy(cell->data, in_cell, pieces, npieces, 0, true);
    publish(fifo, cell, in_cell, in_slot);
    fifo->slots_to_fill -= fifo->slots_to_fill && in_slot;
    return ncclSuccess;
}

/* Fetches from each rendezvous that comes next. If none gives anything, returns the ordinary step that follows, if any.
 */
static struct ring_cell *take_rendezvous(struct fifo *fifo, struct iovec piece, size_t *moved)
{
    struct ring_cell *cell;
    *moved = 0;
    while ((cell = fifo_arrival(fifo)) && !cell->in_cell && !cell->in_slot) {
        *moved = rendezvous_take(&cell->rendezvous, fifo->cma_peer, piece.iov_base, piece.iov_len);
        if (!rendezvous_is_over(&cell->rendezvous, rendezvous_state(&cell->rendezvous)))
            return NULL;
        finish_step(fifo, cell, false);
        if (*moved)
            return NULL;
    }
    return cell;
}

static ncclResult_t fifo_recv(struct link *link, const struct iovec *pieces, int npieces, size_t *moved)
{
    struct fifo *fifo = (struct fifo *)link;
    struct ring_cell *cell = take_rendezvous(fifo, *pieces, moved);
    if (!cell)
        return ncclSuccess;
    size_t in_cell = cell->in_cell, total = in_cell + cell->in_slot, at = fifo->taken;
    if (at < in_cell)
        at += pieces_copy(cell->data + at, in_cell - at, pieces, npieces, 0, false);
    if (at >= in_cell)
        at += pieces_walk(slot_at(fifo, cell->slot) + (at - in_cell), total - at, pieces, npieces, at - fifo->taken,
                          deliver_piece, fifo);
    *moved = at - fifo->taken;
    fifo->taken = at < total ? at : 0;
    /* A long message pushes its slots out of the cache, and then a kept one is dearer than any other. */
    size_t wanted = pieces_bytes(pieces, npieces);
    fifo->streaming |= wanted > 2 * fifo->slot_bytes + CELL_BYTES;
    if (at == total)
        finish_step(fifo, cell, total > in_cell);
    fifo->streaming &= *moved < wanted;
    return ncclSuccess;
}

bool fifo_send_whole(struct fifo *fifo, struct message_header header, const void *payload)
{
    size_t total = sizeof header + header.bytes, in_cell = bytes_in_cell(sizeof header, total);
    struct ring_cell *cell = cell_to_write(fifo, total > in_cell);
    if (!cell)
        return false;
    if (header.bytes)
        stage(fifo, total > in_cell ? slot_at(fifo, *next_slot(fifo)) : cell->data + sizeof header, (char *)payload,
              header.bytes);
    memcpy(cell->data, &header, sizeof header);
    publish(fifo, cell, in_cell, total - in_cell);
    return true;
}

bool fifo_recv_whole(struct fifo *fifo, struct message_header header, void *payload)
{
    size_t total = sizeof header + header.bytes, in_cell = bytes_in_cell(sizeof header, total);
    const struct ring_cell *cell = fifo_arrival(fifo);
    if (fifo->taken || cell->in_cell != in_cell || cell->in_slot != total - in_cell ||
        memcmp(cell->data, &header, sizeof header) != 0)
        return false;
    if (header.bytes)
        memcpy(payload, total > in_cell ? slot_at(fifo, cell->slot) : cell->data + sizeof header, header.bytes);
    finish_step(fifo, cell, total > in_cell);
    return true;
}

/* A sender does not sleep on a rendezvous. It stages instead, so that a send that fits the ring needs no receiver. */
static bool fifo_arm(struct link *link, bool sending, struct pollfd *event)
{
    struct fifo *fifo = (struct fifo *)link;
    if (sending && fifo->rendezvous) {
        rendezvous_withdraw(fifo->rendezvous);
        return false;
    }
    *event = (struct pollfd){.fd = -1};
    return true;
}

void fifo_open(struct fifo *fifo, void *fifos, int nlocal, bool deep, int rank, int peer, struct sleepers *sleepers,
               const struct doorbell *doorbell, uncached_copy *copy_uncached)
{
    /* No close: a FIFO owns nothing. */
    static const struct link_methods methods = {.name = "SHM", .send = fifo_send, .recv = fifo_recv, .arm = fifo_arm};
    char *rings = fifos;
    size_t each = ring_bytes(slot_bytes(nlocal, deep));
    *fifo = (struct fifo){
        .link.methods = &methods,
        .slot_bytes = slot_bytes(nlocal, deep),
        .out.ring = (struct ring *)(rings + ((size_t)rank * nlocal + peer) * each),
        .in.ring = (struct ring *)(rings + ((size_t)peer * nlocal + rank) * each),
        .nontemporal = {copy_uncached},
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
