/* What the tests of windows and of one-sided calls share. */
#pragma once

#include "harness/runner.h"
#include <string.h>

enum { PAGE = NCCL_WIN_REQUIRED_ALIGNMENT, WORDS = PAGE / 4, MOST_RANKS = 4 };

#define REFUSED(rank, call, code, words)                                                           \
    REQUIRE(rank, (call) == (code) && strstr(ncclGetLastError(NULL), words), "%s said: %s", #call, \
            ncclGetLastError(NULL))

static inline bool on_gpu(const struct rank *rank)
{
    return rank->gpu.kind != DEVICE_HOST;
}

static inline void fetch(const struct rank *rank, void *to, const void *from, size_t bytes)
{
    MUST(rank, rank_wait(rank));
    if (on_gpu(rank))
        MUST(rank, runtime_copy(&rank->gpu, to, from, bytes, rank->stream) ?: rank_wait(rank));
    else
        memcpy(to, from, bytes);
}

static inline uint32_t word_at(const struct rank *rank, const void *address)
{
    uint32_t word;
    fetch(rank, &word, address, sizeof word);
    return word;
}

struct shared {
    struct buffer buffer;
    ncclWindow_t window;
};

static inline uint32_t input_word(int rank, size_t index)
{
    return 1000000 * rank + index;
}

static inline struct buffer numbered_buffer(const struct rank *rank, size_t bytes)
{
    struct buffer buffer = buffer_alloc(rank, BUFFER_MEM_ALLOC, bytes);
    for (size_t i = 0; i < bytes / 4; i++)
        ((uint32_t *)buffer.host)[i] = input_word(rank->rank, i);
    buffer_upload(rank, &buffer, bytes);
    MUST(rank, rank_wait(rank));
    return buffer;
}

static inline struct shared share(const struct rank *rank, size_t bytes)
{
    struct shared shared = {numbered_buffer(rank, bytes)};
    MUST(rank,
         ncclCommWindowRegister(rank->comm, shared.buffer.device, bytes, &shared.window, NCCL_WIN_COLL_SYMMETRIC));
    REQUIRE(rank, shared.window, "the window is NULL");
    return shared;
}

static inline void unshare_all(struct rank *rank, struct shared *shared)
{
    job_barrier(rank, 1);
    MUST(rank, ncclCommWindowDeregister(rank->comm, shared->window));
    buffer_free(rank, &shared->buffer);
}

/* The bodies in one_sided_cases.c. */
void ring(struct rank *ranks, int nranks);
void graphs(struct rank *rank, int nranks);
void long_puts(struct rank *rank, int nranks);
void signals_outlast_their_sender(struct rank *rank, int nranks);
void puts_run_ahead(struct rank *rank, int nranks);
void receiver_leaves_at_once(struct rank *rank, int nranks);
void wait_at_exit(struct rank *rank, int nranks);
void receiver_leaves(struct rank *rank, int nranks);
void put_after_deregistration(struct rank *rank, int nranks);
void receiver_is_stopped(struct rank *rank, int nranks);
void sender_leaves(struct rank *rank, int nranks);
void sender_dies(struct rank *rank, int nranks);
void sender_is_late(struct rank *rank, int nranks);
void abort_while_waiting(struct rank *rank, int nranks);
