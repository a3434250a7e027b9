/* The pieces that a link is offered, seen as one run of bytes. */
#pragma once

#include <stdbool.h>
#include <string.h>
#include <sys/param.h>
#include <sys/uio.h>

static inline size_t pieces_bytes(const struct iovec *pieces, int npieces)
{
    size_t total = 0;
    for (int i = 0; i < npieces; i++)
        total += pieces[i].iov_len;
    return total;
}

/* Copies up to `size` bytes between flat memory and the pieces, whose first `skip` bytes are left out. */
static inline size_t pieces_copy(char *flat, size_t size, const struct iovec *pieces, int npieces, size_t skip,
                                 bool into_flat)
{
    size_t done = 0;
    for (int i = 0; i < npieces && done < size; skip -= MIN(skip, pieces[i].iov_len), i++) {
        if (skip >= pieces[i].iov_len)
            continue;
        char *piece = (char *)pieces[i].iov_base + skip;
        size_t part = MIN(pieces[i].iov_len - skip, size - done);
        memcpy(into_flat ? flat + done : piece, into_flat ? piece : flat + done, part);
        done += part;
    }
    return done;
}
