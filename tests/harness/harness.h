/* Runs a test's function on the ranks of a job, through the public API. The caller must not have used a GPU or the
 * library yet, since the ranks' processes are forked from it. */
#pragma once

#include "base/util.h"
#include "gpu/driver/runtime.h"
#include <rccl/rccl.h>
#include <stdatomic.h>
#include <sys/types.h>
#include <tutti.h>

enum { HARNESS_MAX_RANKS = 256, EXIT_SKIPPED = 77 };

/* With THREADS and GROUP each host is one process. In a GROUP one thread drives all of a process's ranks. */
enum layout { AS_PROCESSES, AS_THREADS, AS_GROUP };

struct rank {
    const struct job *job;
    int rank, nranks;
    ncclComm_t comm;       /* destroyed after the body, unless that sets it to NULL */
    void *stream;          /* NULL on the host, unless the job asks for host streams */
    struct gpu_device gpu; /* current while the body runs; in a GROUP, see rank_select */
};

struct job {
    int nranks;
    enum layout layout;
    const char *devices;  /* "host" (the default), "cuda", "hip", or a list that repeats, as "cuda,host" */
    const char *hosts;    /* pretended hosts: NULL, ranks a host ("2"), or a list that repeats, as "0,1,1" */
    const char *settings; /* for the ranks' environment, as "TUTTI_TIMEOUT=2 NCCL_SHM_DISABLE=1" */
    bool host_streams;
    bool unjoined;  /* the body calls rank_join itself, or joins in its own way with job_id */
    bool unforked;  /* run in the caller's process, for debuggers: only for a job of one process */
    double seconds; /* the deadline; 60 if 0 */

    /* Runs just one rank; the others are started elsewhere. Rank 0 leaves the id in this file. */
    const char *id_file;
    int only_rank;

    /* `nranks` is 1 unless in a GROUP. */
    void (*body)(struct rank *ranks, int nranks);
    /* If set, runs in the caller's process while the ranks run. */
    void (*supervise)(const struct job *job);
    void *context;

    struct job_state *state; /* private */
};

/* 0 if every rank's body returned in time, EXIT_SKIPPED if there is no such GPU, or else 1 after saying why. */
int job_run(struct job *job);
const char *layout_name(enum layout layout);
/* Says why, and gives EXIT_SKIPPED. */
int skipped(const char *reason);
enum device_kind device_of_rank(const char *devices, int rank);

/* Zeroed memory that the processes forked later share. */
void *shared_alloc(size_t bytes);
void sleep_seconds(double seconds);
/* Waits until that thread of this process is blocked, as it is in a call that waits for a peer. */
void await_blocked(pid_t thread);
double seconds_now(void);
/* Of all the process's threads. */
double processor_seconds(void);

/* Waits until rank 0 has made the id. */
ncclUniqueId job_id(const struct job *job);
pid_t job_pid(const struct job *job, int rank);
/* Sends a signal to a rank's process, whose death is then no failure. */
void job_signal(const struct job *job, int rank, int signal);
/* Waits for all the job's ranks, without the library. A GROUP passes all its ranks at once. */
void job_barrier(struct rank *ranks, int nranks);

/* Makes the rank's GPU and kind of device this thread's. */
void rank_select(const struct rank *rank);
void rank_join(struct rank *rank);
/* Waits for the rank's stream. Gives the communicator's error, if it has one. */
ncclResult_t rank_wait(const struct rank *rank);
/* What to say of the rank if it fails, crashes or misses the deadline. */
__attribute__((format(printf, 2, 3))) void rank_doing(const struct rank *rank, const char *format, ...);
/* Ends the process, and so the job. `rank` may be NULL. */
__attribute__((noreturn, format(printf, 4, 5))) void rank_fail(const struct rank *rank, const char *file, int line,
                                                               const char *format, ...);
void rank_expect_success(const struct rank *rank, const char *file, int line, const char *call, ncclResult_t result);

#define REQUIRE(rank, condition, ...) ((condition) ? (void)0 : rank_fail(rank, __FILE__, __LINE__, __VA_ARGS__))
#define MUST(rank, call) rank_expect_success(rank, __FILE__, __LINE__, #call, call)
/* The same, where `rank` is in scope. */
#define CHECK(condition) REQUIRE(rank, condition, "%s", #condition)
#define OK(call) MUST(rank, call)

/* Memory to give to the library, at `device`, and a copy for the test, at `host`. On the host they are the same. */
struct buffer {
    char *host, *device;
    size_t bytes;
    enum buffer_kind { BUFFER_PLAIN, BUFFER_MANAGED, BUFFER_PINNED, BUFFER_MEM_ALLOC } kind;
};

/* Allocating and freeing may wait for the whole GPU: keep them a job_barrier away from calls that ranks wait in. */
struct buffer buffer_alloc(const struct rank *rank, enum buffer_kind kind, size_t bytes);
void buffer_free(const struct rank *rank, struct buffer *buffer);
/* Both copy the first `bytes`, in the order of the rank's stream. */
void buffer_upload(const struct rank *rank, const struct buffer *buffer, size_t bytes);
void buffer_download(const struct rank *rank, const struct buffer *buffer, size_t bytes);
