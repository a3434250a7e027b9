/* Gathers a report from every rank of a job, for `tutti status`. One rank asks through the control graph, and appends
 * the answers to a file in memory, which the tool reads through /proc. */
#pragma once

#include "bootstrap/team.h"
#include "diag/snapshot.h"

#define CENSUS_FILE "tutti-census"

/* In rising order of what is known. */
enum attendance { CENSUS_UNKNOWN, CENSUS_SILENT, CENSUS_GONE, CENSUS_ANSWERED };

/* A rank that has answered is followed by its snapshot. Of any other, only who it is is filled in. */
struct rank_report {
    uint32_t note_type; /* first, as in every note */
    uint32_t attendance;
    uint64_t size; /* with the snapshot */
    struct recorder_label label;
    uint64_t calls, bytes, waited_ns, errors;
    struct summary summary;
};

/* NULL if out of memory, or if the recorder is not open yet. The caller frees it. */
struct rank_report *report_take(const struct recorder *recorder);

void census_tick(struct team *team);
/* False if the note is not one of the census. */
bool census_hear(struct team *team, int from, const void *note, size_t size);
