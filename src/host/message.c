#include "diag/diagnose.h"
#include "host/wait.h"
#include "transport/pieces.h"

struct fifo *message_fifo(struct host_rank *rank, int peer, enum lane lane)
{
    struct team *team = rank->team;
    struct fifo *fifo = rank_fifo(rank, peer, lane);
    if (fifo && !fifo->link.methods) {
        fifo_open(fifo, rank->fifo_memory[lane], team->nlocal, rank->proxied, team->local_rank,
                  team->members[peer].local_rank, rank->sleepers, &team->doorbell, rank->kernels->copy_uncached);
        fifo->cma_peer = &rank->cma_peers[fifo->peer];
    }
    return fifo;
}

static ncclResult_t find_link(struct host_rank *rank, const struct message *message, struct link **link)
{
    struct fifo *fifo = message_fifo(rank, message->peer, message->lane);
    if (!fifo)
        return team_link(rank->team, message->peer, message->lane, link);
    if (message->sending)
        fifo->allows_cma = message->allows_cma;
    else
        fifo->delivers_uncached = pieces_bytes(message->pieces, message->npieces) >= rank->uncached_from;
    *link = &fifo->link;
    return ncclSuccess;
}

/* The header, its padding and the pieces, from where the message has got to and up to `end`. */
static int remaining_pieces(struct message *message, size_t end, struct iovec remaining[MESSAGE_PIECES + 1])
{
    int count = 0;
    size_t start = 0;
    struct iovec head = {&message->head, sizeof message->head.header + message->padding};
    for (int i = -1; i < message->npieces; i++) {
        struct iovec piece = i < 0 ? head : message->pieces[i];
        size_t from = MAX(start, message->moved), to = MIN(start + piece.iov_len, end);
        if (from < to)
            remaining[count++] = (struct iovec){(char *)piece.iov_base + (from - start), to - from};
        start += piece.iov_len;
    }
    return count;
}

enum host_progress message_advance(struct host_rank *rank, struct message *message)
{
    struct link *link;
    ncclResult_t result = find_link(rank, message, &link);
    if (result != ncclSuccess) {
        team_fail(rank->team, result, "%s", error_text());
        return PROGRESS_FAILED;
    }
    struct message_header expected = {message->call->signature, pieces_bytes(message->pieces, message->npieces)};
    if (message->sending && !message->link) /* after that, a socket thread may be reading it */
        message->head.header = expected;
    message->link = link;
    message->padding = link ? link->methods->header_padding : 0;
    size_t total = sizeof expected + message->padding + expected.bytes, moved = 0;
    struct iovec pieces[MESSAGE_PIECES + 1];
    int npieces = remaining_pieces(message, total - message->held_back, pieces);
    if (!link || !npieces) {
        rank->awaited = message->peer;
        return PROGRESS_STALLED;
    }

    /* A receive asks for its own size only, so a longer message cannot overrun it. */
    if ((message->sending ? link->methods->send : link->methods->recv)(link, pieces, npieces, &moved) != ncclSuccess) {
        diagnose_lost_link(rank->team, message->peer);
        return PROGRESS_FAILED;
    }
    if (!rank_fifo(rank, message->peer, message->lane))
        link_count(&rank->team->recorder->counts[message->peer].link, message->sending, message->moved, moved);
    if (!moved) {
        rank->awaited = message->peer;
        if (rank->sleeper)
            wait_for_link(rank->sleeper, link, message->sending);
        return PROGRESS_STALLED;
    }
    message->moved += moved;
    if (message->moved >= sizeof expected && memcmp(&message->head.header, &expected, sizeof expected) != 0) {
        diagnose_mismatch(rank->team, message->peer, message->call->index);
        return PROGRESS_FAILED;
    }
    return message->moved == total ? PROGRESS_DONE : PROGRESS_MOVED;
}

void message_abandon(struct host_rank *rank, const struct message *message)
{
    struct fifo *fifo = rank_fifo(rank, message->peer, message->lane);
    if (fifo && message->sending)
        fifo_withdraw(fifo);
    link_withdraw(message->link, message->sending);
}
