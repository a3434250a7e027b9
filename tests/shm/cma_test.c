/* Long exchanges between two ranks, while this program counts, refuses and delays their CMA copies. */
#include "harness/runner.h"
#include <errno.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

/* A short block fits a FIFO's ring. A long one takes several copies. */
enum { SHORT_WORDS = 100001, LONG_WORDS = 300001 };
enum exchange { SEND_RECV, ALL_TO_ALL, ALL_GATHER, ALL_GATHER_IN_PLACE, EXCHANGES };

static _Thread_local struct {
    int asked, refuse_from; /* copies count from 1 */
    _Atomic int *wait_for;  /* a copy starts only once this has reached `round` */
    int round;
} copies;

/* The library finds this before the C library's. */
__attribute__((visibility("default"))) ssize_t process_vm_readv(pid_t pid, const struct iovec *lvec,
                                                                unsigned long liovcnt, const struct iovec *rvec,
                                                                unsigned long riovcnt, unsigned long flags)
{
    if (++copies.asked >= copies.refuse_from && copies.refuse_from) {
        errno = EPERM;
        return -1;
    }
    while (copies.wait_for && *copies.wait_for < copies.round)
        sleep_seconds(0.001);
    return syscall(SYS_process_vm_readv, pid, lvec, liovcnt, rvec, riovcnt, flags);
}

static _Thread_local uint32_t *out, *in;

static uint32_t word(int of_rank, size_t index)
{
    return (uint32_t)(copies.round * 7919 + index) * 2 + of_rank;
}

static void fill(const struct rank *rank, uint32_t *words, size_t count)
{
    copies.round++;
    for (size_t i = 0; i < count; i++)
        words[i] = word(rank->rank, i);
}

static void expect(const struct rank *rank, const uint32_t *words, size_t count, int from, size_t first)
{
    for (size_t i = 0; i < count; i++)
        REQUIRE(rank, words[i] == word(from, first + i), "word %zu from rank %d is wrong", i, from);
}

static void send_and_receive(const struct rank *rank, size_t count)
{
    OK(ncclGroupStart());
    OK(ncclSend(out, count, ncclUint32, !rank->rank, rank->comm, NULL));
    OK(ncclRecv(in, count, ncclUint32, !rank->rank, rank->comm, NULL));
    OK(ncclGroupEnd());
}

static void exchange(const struct rank *rank, enum exchange kind, size_t count)
{
    uint32_t *input = kind == ALL_GATHER_IN_PLACE ? in + rank->rank * count : out;
    fill(rank, input, kind == ALL_TO_ALL ? 2 * count : count);
    OK(tuttiBarrier(rank->comm, NULL));
    if (kind == SEND_RECV) {
        send_and_receive(rank, count);
        expect(rank, in, count, !rank->rank, 0);
        return;
    }
    OK((kind == ALL_TO_ALL ? ncclAlltoAll : ncclAllGather)(input, in, count, ncclUint32, rank->comm, NULL));
    for (int from = 0; from < 2; from++)
        expect(rank, in + from * count, count, from, kind == ALL_TO_ALL ? rank->rank * count : 0);
}

/* A sender that is kept waiting stages after all, so on a busy machine a test may need several tries. */
static bool holds_on_both(const struct rank *rank, int condition)
{
    OK(ncclAllReduce(&condition, &condition, 1, ncclInt, ncclMin, rank->comm, NULL));
    return condition;
}

static void each_exchange_is_fetched(struct rank *rank)
{
    for (enum exchange kind = 0; kind < EXCHANGES; kind++) {
        copies.asked = 0;
        do
            exchange(rank, kind, SHORT_WORDS);
        while (!holds_on_both(rank, copies.asked > 2));
        exchange(rank, kind, LONG_WORDS);
    }
}

static void refuse(struct rank *rank, enum exchange kind, size_t count, int from)
{
    copies.asked = 0;
    copies.refuse_from = rank->rank ? from : 0;
    do
        exchange(rank, kind, count);
    while (!holds_on_both(rank, copies.asked >= copies.refuse_from));
    int asked = copies.asked;
    for (int i = 0; i < 5; i++)
        exchange(rank, kind, count);
    /* A refusal may come too late for an rendezvous that has been withdrawn. */
    CHECK(!rank->rank || copies.asked < asked + 3);
}

static void a_refused_exchange_is_staged(struct rank *rank)
{
    refuse(rank, SEND_RECV, SHORT_WORDS, 1);
    refuse(rank, ALL_GATHER_IN_PLACE, SHORT_WORDS, 1);
}

static void a_refusal_may_come_midway(struct rank *rank)
{
    refuse(rank, SEND_RECV, LONG_WORDS, 2);
    refuse(rank, ALL_TO_ALL, LONG_WORDS, 2);
}

/* Rank 0 ends its exchange and overwrites its buffer while rank 1 is held inside the copy. */
static void a_copy_from_a_reused_buffer_does_not_count(struct rank *rank)
{
    _Atomic int *overwritten = rank->job->context;
    do {
        fill(rank, out, SHORT_WORDS);
        if (rank->rank == 0) {
            send_and_receive(rank, SHORT_WORDS);
            for (size_t i = 0; i < SHORT_WORDS; i++)
                out[i] = 0;
            *overwritten = copies.round;
        } else {
            copies.wait_for = overwritten;
            OK(ncclSend(out, SHORT_WORDS, ncclUint32, 0, rank->comm, NULL));
            OK(ncclRecv(in, SHORT_WORDS, ncclUint32, 0, rank->comm, NULL));
        }
        expect(rank, in, SHORT_WORDS, !rank->rank, 0);
    } while (!holds_on_both(rank, rank->rank == 0 || copies.asked));
}

/* Whichever way wins here, a period holds trials of both. */
static void both_ways_are_tried(struct rank *rank)
{
    for (enum exchange kind = 0; kind <= ALL_GATHER; kind++) {
        int exchanges[2] = {0}; /* by whether they went by CMA */
        do {
            copies.asked = 0;
            exchange(rank, kind, SHORT_WORDS);
            exchanges[copies.asked > 0]++;
            CHECK(exchanges[false] > 0);
        } while (!holds_on_both(rank, exchanges[false] >= 5 && exchanges[true] >= 5));
    }
}

static void the_setting_keeps_the_kernel_out(struct rank *rank)
{
    for (int i = 0; i < 3 * EXCHANGES; i++)
        exchange(rank, i % EXCHANGES, SHORT_WORDS);
    CHECK(copies.asked == 0);
}

#define CMA_CASE(body, when) {#body, body, "TUTTI_KERNEL_COPY=" when}
static const struct cma_case {
    const char *name;
    void (*body)(struct rank *rank);
    const char *setting;
} cases[] = {CMA_CASE(each_exchange_is_fetched, "always"),
             CMA_CASE(a_refused_exchange_is_staged, "always"),
             CMA_CASE(a_refusal_may_come_midway, "always"),
             CMA_CASE(a_copy_from_a_reused_buffer_does_not_count, "always"),
             CMA_CASE(both_ways_are_tried, "auto"),
             CMA_CASE(the_setting_keeps_the_kernel_out, "never")},
  *current;

static void run_case(struct rank *rank, int nranks)
{
    /* Yama would keep sibling processes apart. */
    prctl(PR_SET_PTRACER, getppid());
    out = calloc((size_t)4 * LONG_WORDS, sizeof *out);
    CHECK(out && nranks == 1);
    in = out + (size_t)2 * LONG_WORDS;
    current->body(rank);
    free(out);
}

static int run_on_two_processors(struct job *job)
{
    cpu_set_t processors;
    if (sched_getaffinity(0, sizeof processors, &processors) || CPU_COUNT(&processors) < 2)
        return skipped("CMA needs a processor for each rank");
    job->context = shared_alloc(sizeof(int));
    return job_run(job);
}

int main(int argc, char **argv)
{
    runner_parse(argc, argv, "", "");
    for (current = cases; current < cases + COUNT_OF(cases); current++) {
        for (enum layout layout = AS_PROCESSES; layout <= AS_THREADS; layout++) {
            struct job job = {2, layout, .settings = current->setting, .body = run_case};
            runner_add(&(struct test_case){current->name, job, .run = run_on_two_processors});
        }
    }
    return runner_finish();
}
