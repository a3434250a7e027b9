/* What the leader reports: as a table on standard output (table.c), and in files (files.c). */
#pragma once

#include "measure.h"

struct rank_description {
    int rank, group, pid, ordinal;
    char host[72], bus_id[32], name[128];
};

struct setup {
    char **arguments;
    const struct rank_description *ranks; /* of all groups */
    int nranks, group_size, processes;
};

struct row {
    struct test test;
    long cycle;
    struct measurement halves[2];     /* out of place, in place */
    const char *algorithm, *protocol; /* with -A; NULL if unknown */
    int channels;
};

struct verdict {
    long failed_measurements;
    double bus_bandwidth; /* the mean */
    bool too_slow;
    int64_t init_bytes, buffer_bytes, collective_bytes; /* with -M: the most that a worker saw taken */
};

/* Of -I's times, in microseconds. */
struct spread {
    double min, max, mean, p50, p95, p99, deviation, variation_percent;
};

struct spread spread_of(const struct measurement *half);
size_t row_bytes(const struct row *row);
const char *row_op(const struct row *row);
double reported_microseconds(const struct measurement *half);
void format_now(char text[static 32]);

void table_begin(const struct setup *setup);
void table_add(const struct row *row);
void table_end(const struct verdict *verdict);

/* Opens the files at once, so that a bad path is known before the run. */
void files_open(void);
void files_begin(const struct setup *setup);
void files_add(const struct row *row);
void files_end(const struct verdict *verdict);
