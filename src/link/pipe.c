#include "link/pipe.h"
#include <string.h>

/* Slots shrink as ranks multiply, so that a rank that talks to all its peers touches a few MiB. */
static size_t slot_bytes(int nlocal)
{
    return MAX(256 / MAX(nlocal, 2), 4) * KIB;
}

size_t pipes_bytes(int nlocal)
{
    return (size_t)nlocal * nlocal * ring_bytes(slot_bytes(nlocal));
}

/* Copies between shared memory and the pieces, from `skip` bytes into those, until either ends. */
static inline size_t copy_pieces(char *shared, size_t bytes, const struct iovec *pieces, int npieces, size_t skip,
                                 bool filling)
{
    size_t done = 0;
    for (int i = 0; i < npieces && done < bytes; i++) {
        size_t skipped = MIN(skip, pieces[i].iov_len), length = MIN(pieces[i].iov_len - skipped, bytes - done);
        char *own = (char *)pieces[i].iov_base + skipped;
        if (length)
            memcpy(filling ? shared + done : own, filling ? own : shared + done, length);
        skip -= skipped;
        done += length;
    }
    return done;
}

/* A step's bytes start in its notice and go on in its slot. The notice's detail holds both lengths. */
static ncclResult_t pipe_send(struct link *link, const struct iovec *pieces, int npieces, size_t *moved)
{
    struct pipe *pipe = (struct pipe *)link;
    struct ring *ring = pipe->out.ring;
    size_t total = 0;
    for (int i = 0; i < npieces; i++)
        total += pieces[i].iov_len;
    /* A short first piece is a header; with that out of the way, the data starts on a cache line. */
    size_t in_notice = total <= NOTICE_BYTES ? total : pieces->iov_len <= NOTICE_BYTES ? pieces->iov_len : 0;
    /* Several steps let the reader's copy overlap ours. */
    size_t rest = total - in_notice;
    size_t in_slot = MIN(MIN(rest, pipe->slot_bytes), MAX(rest / 2 / KIB, 32) * KIB);

    *moved = 0;
    uint64_t step = pipe->out.steps + 1, needed = ring_needs(&pipe->writer, step, in_slot, pipe->out.turns);
    /* Acquire: the peer has finished reading what we overwrite. */
    if (pipe->writer.finished < needed &&
        (pipe->writer.finished = atomic_load_explicit(&ring->finished, memory_order_acquire)) < needed)
        return ncclSuccess;
    if (in_slot) {
        pipe->writer.last_step_in[pipe->out.turns % RING_SLOTS] = step;
        copy_pieces(ring_slot(ring, pipe->slot_bytes, pipe->out.turns++), in_slot, pieces, npieces, in_notice, true);
    }
    struct notice *notice = ring_notice(ring, step);
    copy_pieces(notice->data, in_notice, pieces, npieces, 0, true);
    notice->detail = in_slot << 8 | in_notice;
    /* Release: the bytes come before the step. */
    atomic_store_explicit(&notice->step, pipe->out.steps = step, memory_order_release);
    sleepers_wake(pipe->sleepers, pipe->peer, 1, pipe->bell);
    ring_claim(ring_notice(ring, step + 1), CACHE_LINE);
    if (in_slot <= RING_CLAIM_BYTES)
        ring_claim(ring_slot(ring, pipe->slot_bytes, pipe->out.turns), in_slot);
    *moved = in_notice + in_slot;
    return ncclSuccess;
}

static ncclResult_t pipe_recv(struct link *link, const struct iovec *pieces, int npieces, size_t *moved)
{
    struct pipe *pipe = (struct pipe *)link;
    struct ring *ring = pipe->in.ring;
    struct notice *notice = ring_notice(ring, pipe->in.steps + 1);
    *moved = 0;
    /* Acquire: pairs with the sender's release. */
    if (atomic_load_explicit(&notice->step, memory_order_acquire) != pipe->in.steps + 1)
        return ncclSuccess;
    size_t in_notice = notice->detail & 0xff, total = in_notice + (notice->detail >> 8), at = pipe->taken;
    if (at < in_notice)
        at += copy_pieces(notice->data + at, in_notice - at, pieces, npieces, 0, false);
    if (at >= in_notice)
        at += copy_pieces(ring_slot(ring, pipe->slot_bytes, pipe->in.turns) + (at - in_notice), total - at, pieces,
                          npieces, at - pipe->taken, false);
    *moved = at - pipe->taken;
    pipe->taken = at < total ? at : 0;
    if (at == total) {
        pipe->in.turns += total > in_notice;
        /* Release: our reads come before the sender's reuse of the memory. */
        atomic_store_explicit(&ring->finished, ++pipe->in.steps, memory_order_release);
        sleepers_wake(pipe->sleepers, pipe->peer, 1, pipe->bell);
    }
    return ncclSuccess;
}

static bool pipe_arm(struct link *link, bool sending, struct pollfd *event)
{
    (void)link, (void)sending;
    *event = (struct pollfd){.fd = -1};
    return true;
}

void pipe_open(struct pipe *pipe, void *pipes, int nlocal, int rank, int peer, struct sleepers *sleepers,
               const struct bell *bell)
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
        .sleepers = sleepers,
        .bell = bell,
        .peer = peer,
    };
}
