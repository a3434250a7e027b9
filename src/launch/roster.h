/* The shared memory through which the ranks of `tutti run` find each other, whatever their networks. */
#pragma once

#include "launch/launch.h"

/* Holds "LAUNCHER_PID:DESCRIPTOR". */
#define ROSTER_VARIABLE "TUTTIRUN_BOARD"

enum { ROSTER_VERSION = 0x74720001 };

struct roster {
    uint32_t version;
    struct roster_row {
        _Atomic uint32_t posted;   /* notes so far, from all the programs that this rank has run */
        _Atomic uint32_t exited;   /* set by the launcher */
        char notes[2][NOTE_BYTES]; /* used in turn, since a rank can be one note ahead of another */
    } rows[];
};
