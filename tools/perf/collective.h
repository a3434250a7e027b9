/* The eleven collectives: their sizes, their calls and where each part of a result comes from. */
#pragma once

#include "common/device.h"
#include "pattern.h"
#include <tutti_device.h>

struct rank {
    int number, nranks;
    struct device device;
    ncclComm_t comm;
    char *buffers[2]; /* SEND and RECV */
    void *registrations[2];
    char *residual, *weight; /* for -o norm */
    char *scratch;           /* for the small call in which ranks meet */
    struct pattern pattern;
    void **events;
    void *graph;
    struct gpu_kernel flush; /* for -F */
    int flush_blocks;
    struct gpu_kernel device_kernel; /* for -D */
    ncclDevComm device_comm;
};

enum { SEND, RECV };
enum { NORM_WIDTH = 4096 };

/* One line of the table. Counts are elements. */
struct test {
    ncclDataType_t type;
    int op;             /* as for pattern_create */
    int root;           /* -1 if there is none */
    size_t count;       /* the call's argument */
    size_t total_count; /* the larger buffer */
    bool in_place;
};

/* A stretch of a result, and its place in a rank's input. */
struct origin {
    int rank;
    size_t offset, count;
};

struct operands {
    const char *send;
    char *recv;
    ncclRedOp_t op;
    int step;
};

struct collective {
    const char *name, *title;
    enum call_kind like; /* says whether it reduces, has a root, and which buffers hold a block for each rank */
    enum { BUS_ONCE, BUS_OTHERS, BUS_OTHERS_TWICE, BUS_HYPERCUBE } bus;
    const char *op_column; /* where nothing is reduced */
    int rccl_function;     /* for rcclGetAlgoInfo, or -1 */
    bool uneven;
    void (*enqueue)(const struct test *test, const struct rank *rank, const struct operands *operands);
};

/* This program's. */
extern const struct collective *collective;
void collective_choose(const char *program);

/* Sets the counts for a size of the sweep. */
void collective_size(struct test *test, size_t bytes, int nranks);
/* Steps depend on each other, so each is a group of its own. */
int collective_steps(int nranks);
/* In place, these have no defined result. They are timed all the same. */
bool collective_checks(const struct test *test);
size_t collective_send_count(const struct test *test, const struct rank *rank);
/* A result has one block, or one for each rank. */
struct origin collective_origin(const struct test *test, const struct rank *rank, int block);
/* Buffer addresses, `shift` bytes into the rank's memory. */
struct operands collective_operands(const struct test *test, const struct rank *rank, size_t shift);
void collective_bandwidths(const struct test *test, int nranks, double seconds, double *algorithm, double *bus);
