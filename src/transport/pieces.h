/* The pieces that a link is offered, seen as one run of bytes. */
#pragma once

#include "base/byte_queue.h"
#include <stdbool.h>
#include <string.h>
#include <sys/param.h>
#include <sys/uio.h>

/* What a link that cuts up an offer looks at in one call. */
enum { MOST_PIECES = 80 };

static inline size_t pieces_bytes(const struct iovec *pieces, int npieces)
{
    size_t total = 0;
    for (int i = 0; i < npieces; i++)
        total += pieces[i].iov_len;
    return total;
}

/* Describes up to `size` bytes of the pieces, after their first `skip`, in at most `room` pieces. Returns how many. */
static inline int pieces_slice(struct iovec *slice, int room, const struct iovec *pieces, int npieces, size_t skip,
                               size_t size)
{
    int count = 0;
    for (int i = 0; i < npieces && size && count < room; skip -= MIN(skip, pieces[i].iov_len), i++) {
        if (skip >= pieces[i].iov_len)
            continue;
        slice[count] = (struct iovec){(char *)pieces[i].iov_base + skip, MIN(pieces[i].iov_len - skip, size)};
        size -= slice[count++].iov_len;
    }
    return count;
}

typedef void piece_copier(void *context, char *flat, char *piece, size_t bytes);

/* Pairs up to `size` bytes of flat memory with the pieces, whose first `skip` bytes are left out. */
static inline size_t pieces_walk(char *flat, size_t size, const struct iovec *pieces, int npieces, size_t skip,
                                 piece_copier *copy, void *context)
{
    size_t done = 0;
    for (int i = 0; i < npieces && done < size; skip -= MIN(skip, pieces[i].iov_len), i++) {
        if (skip >= pieces[i].iov_len)
            continue;
        char *piece = (char *)pieces[i].iov_base + skip;
        size_t part = MIN(pieces[i].iov_len - skip, size - done);
        copy(context, flat + done, piece, part);
        done += part;
    }
    return done;
}

static inline void copy_either_way(void *into_flat, char *flat, char *piece, size_t bytes)
{
    memcpy(*(bool *)into_flat ? flat : piece, *(bool *)into_flat ? piece : flat, bytes);
}

static inline size_t pieces_copy(char *flat, size_t size, const struct iovec *pieces, int npieces, size_t skip,
                                 bool into_flat)
{
    return pieces_walk(flat, size, pieces, npieces, skip, copy_either_way, &into_flat);
}

/* Moves the queue's first bytes into the pieces. */
static inline size_t queue_take(struct byte_queue *queue, const struct iovec *pieces, int npieces)
{
    size_t size = queue_size(queue),
           taken = size ? pieces_copy(queue->bytes + queue->start, size, pieces, npieces, 0, false) : 0;
    queue->start += taken;
    return taken;
}
