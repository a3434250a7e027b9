/* What kernels promise to whoever watches their flags, each shown with launches of one thread.
 *
 * The checker sees no host, so a second GPU's stream takes its place. It waits for a flag, and then makes a plain read
 * of what the flag vouches for. One thread enqueues everything, and waits only at the end, since that would order it.
 */
#include "harness/runner.h"
#include "kernels/proxy.h"
#include "kernels/signals.h"
#include "kernels/work.h"

enum { SIGNATURE = 5, BYTES = 64, LONGEST = (FIFO_SLOTS + 1) * BYTES };

/* In pinned memory. */
struct board {
    struct status_page page;
    struct fifo_words words;
    struct fifo_cursor cursors[2];
    _Alignas(64) char slots[FIFO_SLOTS * BYTES], data[2][LONGEST], seen[BYTES];
    uint64_t counts[4];
    tuttiGinDescriptor queue;
    uint32_t one;
};

static struct board *board;
static struct arena *arenas[2];
static struct gpu_kernel kernels[2];

static void set_up(struct rank *ranks, const char *module, const char *name)
{
    for (struct rank *rank = ranks; rank < ranks + 2; rank++) {
        struct arena **arena = &arenas[rank->rank];
        rank_select(rank);
        OK(runtime_kernel(&rank->gpu, module, name, &kernels[rank->rank]));
        OK(runtime_alloc(&rank->gpu, MEMORY_FLAGS, sizeof **arena, (void **)arena));
        OK(runtime_fill(&rank->gpu, &(*arena)->failed, 0, sizeof(uint32_t), rank->stream));
        OK(runtime_fill(&rank->gpu, (*arena)->states, 0, sizeof *(*arena)->states, rank->stream));
        OK(runtime_stream_synchronize(&rank->gpu, rank->stream));
    }
    MUST(ranks, runtime_alloc(&ranks[1].gpu, MEMORY_PINNED, sizeof *board, (void **)&board));
    *board = (struct board){.one = 1};
}

static void launch(struct rank *rank, const void *arguments)
{
    rank_select(rank);
    OK(runtime_launch(&rank->gpu, &kernels[rank->rank], 1, 1, arguments, rank->stream));
}

/* A copy of one word would count as an atomic load. */
static void read_and_finish(struct rank *ranks, const void *vouched_for)
{
    rank_select(&ranks[1]);
    MUST(ranks, runtime_copy(&ranks[1].gpu, board->seen, vouched_for, 12, ranks[1].stream));
    for (int i = 1; i >= 0; i--)
        MUST(ranks, runtime_stream_synchronize(&ranks[i].gpu, ranks[i].stream));
    REQUIRE(ranks, memcmp(board->seen, (char[12]){0}, 12) != 0, "the flag came without what it vouches for");
}

static void watch(struct rank *ranks, uint32_t *flag, const void *vouched_for)
{
    rank_select(&ranks[1]);
    MUST(ranks,
         runtime_stream_values(&ranks[1].gpu, ranks[1].stream, &(struct stream_value){VALUE_WAIT_EQUAL, 1, flag}, 1));
    read_and_finish(ranks, vouched_for);
}

/* A launch of one send or receive, in a team whose status page has `nranks`. */
static struct p2p_launch one_transfer(int rank, int nranks, bool sends)
{
    struct fifo_end fifo = {board->slots, &board->words, &board->words, &board->cursors[rank],
                            BYTES,        1 - rank,      sends,         1};
    struct work work = {(char *)arenas[0],     .arena_stride = (char *)arenas[1] - (char *)arenas[0],
                        .page = &board->page,  .blocks = 1,
                        .nchannels = 1,        .rank = rank,
                        .nranks = nranks,      .task = TASK_TRANSFERS,
                        .inline_transfers = 1, .rings = 1,
                        .distant = true};
    return (struct p2p_launch){{work, 1}, {{fifo, board->data[rank], STAGED, BYTES, BYTES, SIGNATURE, .blocks = 1}}};
}

static void receive_from_another_call(struct rank *ranks, const char *module, const char *name)
{
    set_up(ranks, module, name);
    board->words.flags[1] =
        (struct message_flag){flag_word(1, SIGNATURE + 1), flag_word(1, payload_in_slots(BYTES, 1))};
    struct p2p_launch receive = one_transfer(0, 1, false);
    launch(ranks, &receive);
}

BODY(a_stop_follows_its_cause)
{
    receive_from_another_call(rank, "transfers", "run_p2p");
    watch(rank, &board->page.stopped, &board->page.ranks[0].mismatch);
}

BODY(a_failure_follows_the_stop)
{
    receive_from_another_call(rank, "transfers", "run_p2p");
    watch(rank, &arenas[0]->failed, &board->page.stopped);
}

BODY(a_failed_wait_follows_its_cause)
{
    receive_from_another_call(rank, "short_transfers", "run_short_p2p");
    watch(rank, &arenas[0]->failed, &board->page.ranks[0].mismatch);
}

BODY(a_doorbell_follows_its_message)
{
    set_up(rank, "transfers", "run_p2p");
    struct p2p_launch send = one_transfer(0, 2, true);
    send.launch.work.time_sliced = true;
    launch(rank, &send);
    watch(rank, &board->page.ranks[1].doorbell.open, &board->words.flags[1]);
}

BODY(a_ring_is_reused)
{
    set_up(rank, "transfers", "run_p2p");
    memset(board->data[0], 7, LONGEST);
    for (int i = 0; i < 2; i++) {
        struct p2p_launch side = one_transfer(i, 2, i == 0);
        side.transfers[0].bytes = side.transfers[0].slice = LONGEST;
        side.launch.work.distant = rank[0].gpu.ordinal != rank[1].gpu.ordinal;
        launch(&rank[i], &side);
    }
    read_and_finish(rank, board->data[1] + LONGEST - BYTES);
}

/* Rank 1 reads rank 0's buffer. Rank 0 then fails, and its application overwrites the buffer. */
BODY(a_failed_kernel_outlasts_its_borrowers)
{
    set_up(rank, "transfers", "run_p2p");
    char *lent = arenas[0]->inboxes[0][0];
    struct p2p_launch borrow = one_transfer(1, 2, false), fail = one_transfer(0, 2, false);
    borrow.transfers[0].as = (reference)lent;
    OK(runtime_fill(&rank[1].gpu, lent, 3, BYTES, rank[1].stream));
    OK(runtime_stream_synchronize(&rank[1].gpu, rank[1].stream));
    launch(&rank[1], &borrow);
    OK(runtime_stream_values(&rank[1].gpu, rank[1].stream, &(struct stream_value){VALUE_WRITE, 1, board->counts}, 1));
    while (!__atomic_load_n(board->counts, __ATOMIC_ACQUIRE))
        sleep_seconds(0.001);

    fail.launch.work.shares_buffers = true;
    rank_select(rank);
    OK(runtime_copy(&rank->gpu, &arenas[0]->failed, &board->one, sizeof board->one, rank->stream));
    launch(rank, &fail);
    OK(runtime_fill(&rank->gpu, lent, 7, BYTES, rank->stream));
    OK(runtime_stream_synchronize(&rank->gpu, rank->stream));
    CHECK(board->page.stopped && board->data[1][0] == 3);
}

BODY(a_proxy_flag_follows_the_copies)
{
    set_up(rank, "proxy", "proxy_flag");
    rank_select(rank);
    OK(runtime_fill(&rank->gpu, board->data[0], 7, BYTES, rank->stream));
    for (int i = 0; i < 2; i++)
        launch(&rank[i], &(struct proxy_flag_arguments){.flag = (void *)board->counts, .value = 1, .wait = i});
    read_and_finish(rank, board->data[0]);
}

BODY(the_end_of_a_call_follows_its_signal)
{
    set_up(rank, "signals", "step_signal");
    uint64_t *counts = board->counts;
    launch(rank, &(struct signal_step){&counts[0], .done = &counts[2], .number = 1});
    launch(&rank[1], &(struct signal_step){&counts[2], &counts[3], .awaited = 1});
    read_and_finish(rank, &counts[0]);
}

BODY(a_post_follows_its_source)
{
    set_up(rank, "signals", "step_signal");
    uint32_t *counts = (uint32_t *)board->counts, *flag = (uint32_t *)&board->queue.words[TUTTI_GIN_WORDS - 1];
    rank_select(rank);
    OK(runtime_fill(&rank->gpu, board->data[0], 7, BYTES, rank->stream));
    launch(rank, &(struct signal_step){.proxy = {1, 1, &board->queue, &arenas[0]->failed, counts}});
    rank_select(&rank[1]);
    OK(runtime_stream_values(&rank[1].gpu, rank[1].stream,
                             (struct stream_value[]){{VALUE_WAIT_EQUAL, 1, flag}, {VALUE_WRITE, 1, counts}}, 2));
    read_and_finish(rank, board->data[0]);
}

#define LITMUS(function) CASE_ON(ON_GPU, function, .nranks = 2, .layout = AS_GROUP, .unjoined = true)

static const struct test_case cases[] = {
    LITMUS(a_stop_follows_its_cause),
    LITMUS(a_failure_follows_the_stop),
    LITMUS(a_failed_wait_follows_its_cause),
    LITMUS(a_doorbell_follows_its_message),
    LITMUS(a_ring_is_reused),
    LITMUS(a_failed_kernel_outlasts_its_borrowers),
    LITMUS(a_proxy_flag_follows_the_copies),
    LITMUS(a_post_follows_its_source),
    LITMUS(the_end_of_a_call_follows_its_signal),
};

int main(int argc, char **argv)
{
    return runner_main(argc, argv, cases, COUNT_OF(cases));
}
