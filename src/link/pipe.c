#include "link/pipe.h"
#include <string.h>

enum { CELLS = 8, PAGE = 4096 };

/* A short message shares its cache line with the flag that announces it. */
struct cell {
    _Atomic uint64_t number; /* from 1 */
    uint64_t bytes;
    char data[];
};

struct pipe_ring {
    _Atomic uint64_t emptied;
    _Alignas(2 * CACHE_LINE) char cells[];
};

/* Cells shrink as ranks multiply, so that a rank that talks to all its peers touches a few MiB. */
static size_t cell_bytes(int nlocal)
{
    return MAX(MIN(32 * KIB, 512 * KIB / nlocal / PAGE * PAGE), PAGE);
}

static size_t ring_bytes(int nlocal)
{
    return sizeof(struct pipe_ring) + CELLS * (cell_bytes(nlocal) + CACHE_LINE);
}

size_t pipes_bytes(int nlocal)
{
    return (size_t)nlocal * nlocal * ring_bytes(nlocal);
}

static struct cell *next_cell(const struct pipe *pipe, const struct pipe_end *end)
{
    return (struct cell *)(end->ring->cells + end->cells % CELLS * (pipe->cell_bytes + CACHE_LINE));
}

/* Copies between a cell and the pieces, until either ends. */
static inline size_t copy_pieces(char *cell, size_t bytes, const struct iovec *pieces, int npieces, bool filling)
{
    size_t done = 0;
    for (int i = 0; i < npieces && done < bytes; i++) {
        size_t length = MIN(pieces[i].iov_len, bytes - done);
        if (filling)
            memcpy(cell + done, pieces[i].iov_base, length);
        else
            memcpy(pieces[i].iov_base, cell + done, length);
        done += length;
    }
    return done;
}

static ncclResult_t pipe_send(struct link *link, const struct iovec *pieces, int npieces, size_t *moved)
{
    struct pipe *pipe = (struct pipe *)link;
    *moved = 0;
    if (pipe->out.cells - pipe->emptied_by_peer == CELLS) {
        /* Acquire: the peer has finished reading the cell that we overwrite. */
        pipe->emptied_by_peer = atomic_load_explicit(&pipe->out.ring->emptied, memory_order_acquire);
        if (pipe->out.cells - pipe->emptied_by_peer == CELLS)
            return ncclSuccess;
    }
    struct cell *cell = next_cell(pipe, &pipe->out);
    /* The spare room lets a message's header ride along with a whole power of two of data. */
    *moved = copy_pieces(cell->data, pipe->cell_bytes + CACHE_LINE - sizeof *cell, pieces, npieces, true);
    cell->bytes = *moved;
    /* Release: the cell's bytes come before its number. */
    atomic_store_explicit(&cell->number, ++pipe->out.cells, memory_order_release);
    sleepers_wake(pipe->sleepers, pipe->peer, 1, pipe->bell);
    return ncclSuccess;
}

static ncclResult_t pipe_recv(struct link *link, const struct iovec *pieces, int npieces, size_t *moved)
{
    struct pipe *pipe = (struct pipe *)link;
    struct cell *cell = next_cell(pipe, &pipe->in);
    *moved = 0;
    /* Acquire: pairs with the sender's release. */
    if (atomic_load_explicit(&cell->number, memory_order_acquire) != pipe->in.cells + 1)
        return ncclSuccess;
    size_t bytes = cell->bytes;
    *moved = copy_pieces(cell->data + pipe->taken, bytes - pipe->taken, pieces, npieces, false);
    pipe->taken += *moved;
    if (pipe->taken == bytes) {
        pipe->taken = 0;
        /* Release: our reads come before the sender's reuse of the cell. */
        atomic_store_explicit(&pipe->in.ring->emptied, ++pipe->in.cells, memory_order_release);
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
    *pipe = (struct pipe){
        .link.methods = &methods,
        .cell_bytes = cell_bytes(nlocal),
        .out.ring = (struct pipe_ring *)(rings + ((size_t)rank * nlocal + peer) * ring_bytes(nlocal)),
        .in.ring = (struct pipe_ring *)(rings + ((size_t)peer * nlocal + rank) * ring_bytes(nlocal)),
        .sleepers = sleepers,
        .bell = bell,
        .peer = peer,
    };
}
