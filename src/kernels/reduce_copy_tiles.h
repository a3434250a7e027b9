/* The loops for the usual case: copies and common sums of whole, aligned vectors. A wave moves a tile at a time, whose
 * rows lie at constant distances. That takes few instructions, and leaves the registers to the loads in flight. */
#pragma once

#include "kernels/reduce_copy.h"

/* A row is a vector for each lane. Sums load two tiles at once, and those of 16-bit floats widen them. */
enum { COPY_ROWS = 8, FLOAT_ROWS = 4, HALF_ROWS = 3, MOST_ROWS = COPY_ROWS };

struct tile {
    size_t at;
    unsigned bytes; /* a move's last tile may lack some */
    int rows;
};

DEVICE unsigned row_bytes(void)
{
    return 16 * wave_lanes();
}

/* The waves take tiles in rotation. It carries over from move to move, so that the latencies of short ones overlap. */
struct rotation {
    unsigned turn;         /* how many tiles come before this wave's next */
    unsigned first_thread; /* the waves before it take no part */
};

DEVICE bool next_tile(struct tile *tile, size_t bytes, struct rotation *rotation)
{
    unsigned tile_bytes = tile->rows * row_bytes();
    if (tile->at >= bytes) {
        rotation->turn = (unsigned)(tile->at - bytes) / tile_bytes;
        return false;
    }
    tile->bytes = __builtin_elementwise_min(bytes - tile->at, (size_t)tile_bytes);
    return true;
}

// NOLINTBEGIN(bugprone-macro-parentheses)
#define FOR_EACH_TILE(tile, nrows, bytes, rotation)                                         \
    NO_UNROLL for (struct tile tile = {(rotation)->turn * (nrows) * row_bytes(), 0, nrows}; \
                   next_tile(&tile, bytes, rotation);                                       \
                   tile.at += 16 * (nrows) * (block_threads() - (rotation)->first_thread))
#define FOR_EACH_ROW(row, tile) UNROLL for (int row = 0; row < MOST_ROWS; row++) if (row < (tile).rows)
// NOLINTEND(bugprone-macro-parentheses)

DEVICE void load_tile(struct tile tile, unsigned column, const char *source, vector16 *vectors)
{
    FOR_EACH_ROW(row, tile)
        if (column + row * row_bytes() < tile.bytes)
            vectors[row] = load16(source + tile.at + column + row * row_bytes());
}

DEVICE void store_tile(struct tile tile, unsigned column, struct operands operands, const vector16 *vectors)
{
    int d = 0;
    NO_UNROLL
    do {
        char *destination = (char *)operands.destinations[d] + tile.at + column;
        FOR_EACH_ROW(row, tile)
            if (column + row * row_bytes() < tile.bytes)
                store16(destination + row * row_bytes(), vectors[row]);
    } while (++d < operands.ndestinations);
}

DEVICE void copy_tiles(struct operands operands, size_t bytes, struct rotation *rotation)
{
    unsigned column = 16 * lane_index();
    FOR_EACH_TILE(tile, COPY_ROWS, bytes, rotation) {
        vector16 vectors[MOST_ROWS] = {0};
        load_tile(tile, column, operands.sources[0], vectors);
        store_tile(tile, column, operands, vectors);
    }
}

DEVICE void add_tile(enum shape shape, struct tile tile, const vector16 *vectors, struct accumulator (*sums)[2])
{
    FOR_EACH_ROW(row, tile) {
        sums[row][0] = common_add(shape, sums[row][0], pack_of(vectors[row], 0));
        sums[row][1] = common_add(shape, sums[row][1], pack_of(vectors[row], 1));
    }
}

DEVICE void sum_tiles(enum shape shape, float factor, struct operands operands, size_t bytes, struct rotation *rotation)
{
    unsigned column = 16 * lane_index();
    FOR_EACH_TILE(tile, shape == SHAPE_FLOAT32 ? FLOAT_ROWS : HALF_ROWS, bytes, rotation) {
        vector16 even[MOST_ROWS] = {0}, odd[MOST_ROWS] = {0};
        struct accumulator sums[MOST_ROWS][2];
        FOR_EACH_ROW(row, tile)
            sums[row][0] = sums[row][1] = common_nothing();
        int s = 0;
        NO_UNROLL
        do {
            bool paired = s + 1 < operands.nsources;
            load_tile(tile, column, operands.sources[s], even);
            if (paired)
                load_tile(tile, column, operands.sources[s + 1], odd);
            add_tile(shape, tile, even, sums);
            if (paired)
                add_tile(shape, tile, odd, sums);
        } while ((s += 2) < operands.nsources);
        FOR_EACH_ROW(row, tile)
            even[row] = vector_of((uint64_t)acc_narrow(shape, 0, common_scale(sums[row][0], factor)),
                                  (uint64_t)acc_narrow(shape, 0, common_scale(sums[row][1], factor)));
        store_tile(tile, column, operands, even);
    }
}
