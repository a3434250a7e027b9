/* How the loops of reduce_copy.h reach memory. Their work is cut into 16-byte vectors that are aligned in the first
 * destination. A source that is out of line with it is read in aligned words and shifted. A destination that is out of
 * line is written in pieces, which is slower. All loads are plain ones, so an acquire shows them a peer's stores. */
#pragma once

#include "kernels/reduce_copy_packs.h"

struct threads {
    unsigned index, count;
};

/* The data is outside shared memory, and aligned to its element. A destination may be a source, but may not overlap
 * one in any other way. */
struct operands {
    const void *const *sources;
    void *const *destinations;
    int nsources, ndestinations;
    size_t offset;          /* bytes added to every pointer */
    const uint64_t *factor; /* unless NULL, the element in its low bytes multiplies the lone source of a sum */
    bool prefetches;        /* where several sources are loaded in pairs */
};

/* Offsets from the operands' pointers: whole vectors lie in [begin, end), and single elements on both sides. */
struct vector_span {
    size_t begin, end;
    unsigned lead; /* how many vectors into its cache line the first one is */
};
enum { LINE_VECTORS = 8 };

DEVICE struct vector_span vector_span_of(struct operands operands, size_t bytes)
{
    uintptr_t anchor = (uintptr_t)operands.destinations[0];
    unsigned differences = 0;
    NO_UNROLL
    for (int s = 0; s < operands.nsources; s++)
        differences |= (uintptr_t)operands.sources[s] ^ anchor;
    /* A margin keeps the loads of shifted sources inside their buffers. */
    size_t margin = differences % 16 ? 8 : 0, head = -(anchor + operands.offset + margin) % 16 + margin;
    if (bytes < head + margin)
        return (struct vector_span){operands.offset, operands.offset, 0};
    size_t begin = operands.offset + head;
    return (struct vector_span){begin, begin + (bytes - head - margin) / 16 * 16, (anchor + begin) / 16 % LINE_VECTORS};
}

DEVICE size_t edge_offset(struct operands operands, struct vector_span span, size_t edge_bytes)
{
    size_t at = operands.offset + edge_bytes;
    return at < span.begin ? at : at + (span.end - span.begin);
}

/* The last threads take the elements outside the span, since in a short call they have no vector. */
// NOLINTBEGIN(bugprone-macro-parentheses)
#define FOR_EACH_EDGE(at, operands, span, bytes, bytes_each, threads)                                     \
    NO_UNROLL for (size_t edge = (threads).count - 1 - (threads).index, at;                               \
                   (at = edge_offset(operands, span, edge * (bytes_each))) < (operands).offset + (bytes); \
                   edge += (threads).count)
// NOLINTEND(bugprone-macro-parentheses)

DEVICE uint64_t load_element(const void *base, size_t at, unsigned bytes)
{
    const char *address = (const char *)base + at;
    if (bytes >= 4)
        return bytes == 8 ? *(GLOBAL const uint64_t *)address : *(GLOBAL const uint32_t *)address;
    return bytes == 2 ? *(GLOBAL const uint16_t *)address : *(GLOBAL const uint8_t *)address;
}

DEVICE void store_element(void *base, size_t at, unsigned bytes, uint64_t value)
{
    char *address = (char *)base + at;
    if (bytes == 8)
        *(GLOBAL uint64_t *)address = value;
    else if (bytes == 4)
        *(GLOBAL uint32_t *)address = value;
    else if (bytes == 2)
        *(GLOBAL uint16_t *)address = value;
    else
        *(GLOBAL uint8_t *)address = value;
}

DEVICE void store_elements(struct operands operands, size_t at, unsigned bytes, uint64_t value)
{
    NO_UNROLL
    for (int d = 0; d < operands.ndestinations; d++)
        store_element(operands.destinations[d], at, bytes, value);
}

DEVICE uint64_t pack_of(vector16 vector, int half)
{
    return (uint64_t)(lanes){vector[2 * half], vector[2 * half + 1]};
}

DEVICE vector16 vector_of(uint64_t low, uint64_t high)
{
    return __builtin_shufflevector((lanes)low, (lanes)high, 0, 1, 2, 3);
}

/* In the fewest aligned pieces: their sizes rise to the 16-byte boundary, and fall after it. */
OUTLINED void store_in_pieces(char *address, uint64_t low, uint64_t high)
{
    NO_UNROLL
    for (unsigned left = 16; left;) {
        unsigned bytes = (unsigned)(uintptr_t)address | 0x80000000U >> __builtin_clz(left) | 8;
        bytes &= -bytes;
        store_element(address, 0, bytes, low);
        low = bytes == 8 ? high : low >> 8 * bytes | high << (64 - 8 * bytes);
        high >>= 8 * bytes % 64;
        address += bytes;
        left -= bytes;
    }
}

/* A thread works on a batch of vectors at a time, a row of all threads' vectors apart, so that several loads are in
 * flight. Near the end, it does its last vector again in place of those that it lacks. That needs no branch, and is
 * harmless because a batch's loads all come before its stores. */
struct batch {
    size_t at;
    unsigned row_bytes, last;
};

// NOLINTBEGIN(bugprone-macro-parentheses)
#define FOR_EACH_BATCH(batch, size, span, threads)                                                    \
    NO_UNROLL for (struct batch batch = {first_vector(span, threads), 16 * (threads).count, 0};       \
                   batch.at < (span).end && (batch.last = batch_last(batch, size, (span).end), true); \
                   batch.at += (size_t)(size) * batch.row_bytes)
// NOLINTEND(bugprone-macro-parentheses)

/* The threads are rotated by the lead, so that no wave but the first starts in the middle of a cache line. */
DEVICE size_t first_vector(struct vector_span span, struct threads threads)
{
    unsigned lead = threads.count < LINE_VECTORS ? 0 : span.lead;
    return span.begin + 16 * (size_t)(threads.index - lead + (threads.index < lead ? threads.count : 0));
}

DEVICE unsigned batch_last(struct batch batch, int size, size_t end)
{
    unsigned last = 0;
    UNROLL
    for (int i = 1; i < size; i++)
        last = batch.at + i * batch.row_bytes < end ? i * batch.row_bytes : last;
    return last;
}

DEVICE size_t batch_offset(struct batch batch, int size, int i)
{
    return batch.at + (i == size - 1 ? batch.last : __builtin_elementwise_min(i * batch.row_bytes, batch.last));
}

/* Starts the loads of the aligned words that hold each vector: `spills` gets the two beyond the first four.
 * Gives the shift that batch_shift needs. */
DEVICE unsigned batch_load(struct batch batch, int size, const char *source, vector16 *vectors, lanes *spills)
{
    unsigned shift = ((uintptr_t)source + batch.at) % 16;
    if (shift) {
        UNROLL
        for (int i = 0; i < size; i++) {
            GLOBAL const lanes *words = (GLOBAL const lanes *)(source - shift % 8 + batch_offset(batch, size, i));
            vectors[i] = __builtin_shufflevector(load_in_part(&words[0]), words[1], 0, 1, 2, 3);
            spills[i] = load_in_part(&words[2]);
        }
    } else {
        UNROLL
        for (int i = 0; i < size; i++) {
            vectors[i] = load16(source + batch_offset(batch, size, i));
            spills[i] = (lanes){0}; /* left unset, they would hold their registers throughout the kernel */
        }
    }
    return shift % 8;
}

/* Sources are loaded in pairs. This asks for the last pair early, or if it is the only one, for its next batch.
 * Neighbouring threads take turns at the batch's two rows, since memory comes in sectors of two vectors. */
DEVICE void batch_prefetch(struct batch batch, int size, struct operands operands, struct vector_span span)
{
    int count = operands.nsources;
    size_t at = batch.at + (size_t)((count == 2 ? size : 0) + thread_index() % size) * batch.row_bytes;
    if (at >= span.end)
        return;
    prefetch((const char *)operands.sources[count - 1] + at);
    if (count % 2 == 0)
        prefetch((const char *)operands.sources[count - 2] + at);
}

DEVICE uint32_t funnel(uint32_t low, uint32_t high, unsigned bits)
{
    return ((uint64_t)high << 32 | low) >> bits;
}

DEVICE void batch_shift(int size, vector16 *vectors, const lanes *spills, unsigned shift)
{
    if (!shift)
        return;
    unsigned bits = shift % 4 * 8;
    UNROLL
    for (int i = 0; i < size; i++) {
        vector16 v = shift & 4 ? (vector16){vectors[i][1], vectors[i][2], vectors[i][3], spills[i][0]} : vectors[i];
        lanes spill = spills[i];
        uint32_t fifth = funnel(spill[0], spill[1], (shift & 4) * 8);
        vectors[i] = (vector16){funnel(v[0], v[1], bits), funnel(v[1], v[2], bits), funnel(v[2], v[3], bits),
                                funnel(v[3], fifth, bits)};
    }
}

DEVICE void batch_store(struct batch batch, int size, void *const *destinations, int ndestinations,
                        const vector16 *vectors)
{
    int d = 0;
    NO_UNROLL
    do {
        char *destination = destinations[d];
        if (((uintptr_t)destination + batch.at) % 16 == 0) {
            UNROLL
            for (int i = 0; i < size; i++)
                store16(destination + batch_offset(batch, size, i), vectors[i]);
        } else {
            UNROLL
            for (int i = 0; i < size; i++)
                store_in_pieces(destination + batch_offset(batch, size, i), pack_of(vectors[i], 0),
                                pack_of(vectors[i], 1));
        }
    } while (++d < ndestinations);
}
