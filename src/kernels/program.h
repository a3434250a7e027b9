/* A program is one rank's part of a plan, in the form that a kernel runs. It is a list of steps, each of which waits
 * for its FIFOs, reduces or copies N operands into M, and signals. The kernel and the checker both follow this header.
 *
 * A call is cut into segments, each of which runs the whole program on one piece of every chunk. A few segments run at
 * a time, on tracks, so that some travel while others are reduced. A beat is the steps that end one round and start the
 * next, and the tracks take turns a beat at a time. */
#pragma once

#include "kernels/fifo_layout.h"
#include "reduce/reduction.h"

enum {
    TRACKS = 4,
    MOST_PORTS = 16,
    MOST_OPERANDS = 32, /* sources of a step, and as many destinations */
};
_Static_assert((int)TRACKS < (int)FIFO_SLOTS,
               "a step takes the slots of its sends before it frees those of its receives");

enum operand_area { AREA_INPUT, AREA_OUTPUT, AREA_BIAS, AREA_SCRATCH, AREA_FIRST_PORT };

struct operand {
    _Alignas(8) uint32_t slice; /* which one, if the plan cuts one buffer into chunks; else 0 */
    uint32_t place : 24;        /* chunks from the start of its area */
    uint32_t area : 8;
};

/* A message that a step reads or writes. One with many chunks may stay open for several steps. */
struct port {
    struct fifo_end fifo;
    uint32_t nchunks, last_slice;
    uint8_t number; /* its area, counted from AREA_FIRST_PORT */
    bool opens, closes;
};

enum action {
    ACTION_COPY,
    ACTION_REDUCE,
    ACTION_COMPLETE, /* the same with every rank's contribution, so that an average divides */
    ACTION_SCALE,    /* by the premultiplier, or to make headroom */
    ACTION_ADD_BIAS,
};

/* Its ports follow it, then the sources of each move, and then the destinations of each. */
struct program_step {
    _Alignas(8) uint8_t action;
    uint8_t nports, count, nsources, ndestinations;
    bool ends_beat;
    /* Unless 0, the lone move has this many sources: its first, put in at `own_at`, and chunks of scratch from its
     * second onwards, whose `slice` is the distance between them. */
    uint32_t gathered, own_at;
};

static inline const struct port *step_ports(const struct program_step *step)
{
    return (const struct port *)(step + 1);
}

static inline const struct operand *step_operands(const struct program_step *step)
{
    return (const struct operand *)(step_ports(step) + step->nports);
}

static inline unsigned step_bytes(const struct program_step *step)
{
    return sizeof *step + step->nports * sizeof(struct port) +
           step->count * (step->nsources + step->ndestinations) * sizeof(struct operand);
}

enum {
    LONGEST_STEP =
        sizeof(struct program_step) + MOST_PORTS * sizeof(struct port) + 2 * sizeof(struct operand) * MOST_OPERANDS
};

/* Where a gathered source lies, given the step's two. */
static inline struct operand gathered_source(const struct program_step *step, unsigned i)
{
    const struct operand *own = step_operands(step), *first = own + 1;
    return i == step->own_at
               ? *own
               : (struct operand){own->slice, first->place + (i - (i > step->own_at)) * first->slice, AREA_SCRATCH};
}

/* For a piece of so many bytes of a common float. */
static inline unsigned compressed_blocks(enum element type, size_t bytes)
{
    return (unsigned)((bytes / (type == ELEMENT_FLOAT32 ? 4 : 2) + COMPRESSED_BLOCK - 1) / COMPRESSED_BLOCK);
}

/* Rounded up to whole vectors, so that the next piece of a message is aligned. */
static inline size_t compressed_piece_bytes(enum element type, size_t bytes)
{
    return ((size_t)compressed_blocks(type, bytes) * (COMPRESSED_BLOCK + 1) + 15) / 16 * 16;
}

/* Which step comes next, and for which segment. It starts as zeros. */
struct program_counter {
    unsigned at, segment;
    unsigned beat, second_beat; /* offsets, like `at` */
    bool wraps;                 /* the track has ended a segment, and is starting its next in the same turn */
};

/* False after the last step. A program has two beats or more. */
static inline bool program_advance(struct program_counter *pc, const struct program_step *step, unsigned program_bytes,
                                   unsigned nsegments)
{
    pc->at += step_bytes(step);
    if (!step->ends_beat)
        return true;
    if (pc->at == program_bytes && pc->segment + TRACKS < nsegments) {
        *pc = (struct program_counter){0, pc->segment + TRACKS, pc->beat, pc->second_beat, true};
        return true;
    }
    unsigned end = pc->wraps ? program_bytes : pc->at;
    pc->segment += pc->wraps ? 1 - TRACKS : 1;
    pc->wraps = false;
    pc->second_beat = pc->beat ? pc->second_beat : end;
    if (pc->segment % TRACKS && pc->segment < nsegments) {
        pc->at = pc->beat;
    } else if (end < program_bytes) {
        pc->segment = (pc->segment - 1) / TRACKS * TRACKS;
        pc->at = pc->beat = end;
    } else {
        pc->at = pc->beat = pc->second_beat;
    }
    return pc->segment < nsegments;
}
