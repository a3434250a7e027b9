/* The arguments of the kernels in device_test_kernels.c. */
#pragma once

#include <tutti_device.h>
#include <tutti_device/gin_queue.h>

enum { WARPS = 4, MOST_THREADS = WARPS * 64, BARRIER_BLOCKS = 3, MOST_RANKS = 8 };

/* LANES splits each warp into two groups by LANE_PATTERN, and SPAN splits the block into two pairs of warps. */
enum coop_kind { COOP_THREAD, COOP_WARP, COOP_LANES, COOP_SPAN, COOP_CTA, COOP_KINDS };
#define LANE_PATTERN UINT64_C(0x80f0000155aa0c36)

struct arithmetic_arguments {
    ncclWindow_t window;
    size_t offset;
    ncclTeam team;
    int peer;
    void **answers; /* local, LSA, world, team */
};

/* Thread t writes its rank, plus 1, to rank t: in word 4 * rank + i through each form i of the pointer calls. */
struct greet_arguments {
    ncclDevComm comm;
    ncclWindow_t window;
    struct greet_answers {
        ncclTeam world, lsa, rail;
        int last_in_world, last_in_lsa;
        size_t session_bytes;
    } *answers;
};

struct coop_arguments {
    enum coop_kind kind;
    uint32_t *scratch; /* MOST_THREADS words for each thread */
    struct coop_answers {
        int size, threads, rank, full_mask_size;
        uint32_t stale;
    } *answers;
};

/* In each round, one group of each block writes to its peers' `mail`, and checks its own after the barrier. */
struct barrier_arguments {
    ncclDevComm comm;
    ncclTeam team;
    ncclLsaBarrierHandle barrier;
    ncclDevResourceHandle mail;
    enum coop_kind kind;
    uint32_t first_round, rounds;
    uint32_t *good; /* counts each thread's letters that were right */
};

typedef uint32_t mailboxes[BARRIER_BLOCKS][MOST_RANKS][MOST_THREADS];

/* In each round, each block sends every rank a letter in each of the ways that GIN has, on a context of its own. */
enum { GIN_BLOCKS = 2, LETTER_WORDS = 37, GIN_SIGNALS = 2, GIN_COUNTERS = 1, BURST = 150 };

struct gin_mail {
    uint32_t outbox[MOST_RANKS][LETTER_WORDS], inbox[MOST_RANKS][LETTER_WORDS], fetched[MOST_RANKS][LETTER_WORDS];
    uint64_t values[MOST_RANKS], fenced[MOST_RANKS];
};

struct gin_arguments {
    ncclDevComm comm;
    ncclWindow_t window; /* has a gin_mail for each block */
    enum coop_kind kind;
    uint32_t first_round, rounds;
    uint32_t *good; /* counts each block's right answers */
};

/* One thread posts a descriptor as it is given, `count` times, and then waits for its own signal 0. If that count is
 * negative, it does not even flush. */
struct post_arguments {
    ncclDevComm comm;
    int peer, count;
    tuttiGinDescriptor descriptor;
    int awaited;
    bool is_short; /* of 8 words, as before NCCL 2.30 */
};
