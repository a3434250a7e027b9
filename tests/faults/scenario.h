/* A scenario is a job in which something goes wrong, and what its ranks must then see. */
#pragma once

#include "harness/runner.h"

/* A scenario's flags, beside the runner's ON_HOST and ON_GPU. */
enum {
    ACROSS_HOSTS = 1 << 3, /* also with each rank on a pretended host */
    ANYWHERE = ON_ANY | ACROSS_HOSTS,
    UNJOINED = 1 << 4,
    THREADS = 1 << 5,
    HOST_STREAMS = 1 << 6,
    OWN_NAMESPACE = 1 << 7, /* in which its ranks are privileged */
};

struct scenario {
    const char *name;
    int nranks;
    unsigned flags;
    void (*body)(struct rank *rank);
    int variant;
    const char *setting; /* NAME=value */
    void (*supervise)(const struct job *job);
    /* Gets what the job wrote on standard error. Without it, the job must write nothing there. */
    void (*check_output)(const char *output);
};

/* The job's context, which its processes share. */
struct stage {
    const struct scenario *scenario;
    _Atomic int cue;
    _Atomic double fault_at, noticed_at;
};

/* Each ends with an empty one. */
extern const struct scenario loss_scenarios[], mismatch_scenarios[], stall_scenarios[], insight_scenarios[],
    recovery_scenarios[], surroundings_scenarios[];

static inline struct stage *stage_of(const struct job *job)
{
    return job->context;
}

static inline int variant_of(const struct rank *rank)
{
    return stage_of(rank->job)->scenario->variant;
}

void cue_give(const struct job *job);
/* Waits until this many cues have been given in all. */
void cue_await(const struct job *job, int count);
/* The time from here until the last rank's expect_failure is reported. */
void fault_begins(const struct job *job);
/* Waits until the job has written this on standard error. */
void output_await(const char *text);
int occurrences(const char *text, const char *part);

/* Each rank's memory, which lasts as long as the scenario. */
char *memory_of(const struct rank *rank);
const struct buffer *buffer_of(const struct rank *rank);
enum { MEMORY_BYTES = 8 << 20 };

/* The outcome of a call once its stream has drained. */
ncclResult_t outcome(const struct rank *rank, ncclResult_t issued);
/* Unless a call has failed already, polls until the communicator fails. */
ncclResult_t await_failure(const struct rank *rank, ncclResult_t result);
/* Sums `count` floats in place, and waits. */
ncclResult_t all_reduce(const struct rank *rank, size_t count);
/* A graph of a small one. */
void *capture_all_reduce(const struct rank *rank);
/* Requires a sum over `comm` to give the right answer. */
void expect_working(const struct rank *rank, ncclComm_t comm);

/* Requires that code, with a text that has each of the parts, or lacks those that start with '!'. */
#define EXPECT_FAILURE(rank, result, code, ...) \
    expect_failure(rank, __FILE__, __LINE__, result, code, (const char *[]){__VA_ARGS__, NULL})
#define EXPECT_TEXT(rank, text, ...) expect_text(rank, __FILE__, __LINE__, text, (const char *[]){__VA_ARGS__, NULL})
void expect_failure(const struct rank *rank, const char *file, int line, ncclResult_t result, ncclResult_t code,
                    const char *const *parts);
void expect_text(const struct rank *rank, const char *file, int line, const char *text, const char *const *parts);
/* "rank 2 (node7, pid 4410)", in a buffer that lasts for a few calls. */
const char *named(const struct job *job, int rank);
