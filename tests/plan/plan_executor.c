/* The executor on real data. All ranks run on this thread in a random order, over links that buffer nothing and move a
 * random number of bytes at a time. */
#include "../reduce/from_double.h"
#include "checker.h"
#include "host/planned.h"
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#undef fail
#include <cmocka.h>

enum { MOST_RANKS = 150, UNTOUCHED = 0xa5 };

struct host_rank {
    struct team team;
    struct planned *planned;
    struct call call;
    char *input, *output, *wanted;
    struct offer {
        struct message *message;
        size_t seen;
        bool accepted;
    } offers[MOST_RANKS]; /* by receiver */
    size_t bytes_sent, messages_sent;
};

static struct host_rank ranks[MOST_RANKS];
static int nranks;
static const struct reduce_kernels *kernels;
static uint64_t seed = 1;

static size_t random_below(size_t limit)
{
    seed = hash_mix(seed, 1);
    return (seed >> 8) % limit;
}

ncclResult_t team_fail(struct team *team, ncclResult_t code, const char *format, ...)
{
    fail_msg("rank %d failed: %s", team->rank, format);
    return code;
}

static size_t message_bytes(const struct message *message)
{
    size_t bytes = 0;
    assert_in_range(message->npieces, 0, MESSAGE_PIECES);
    for (int i = 0; i < message->npieces; i++)
        bytes += message->pieces[i].iov_len;
    return bytes;
}

/* The next bytes that may move, of which there are none while the rest is held back. */
static struct iovec unmoved(const struct message *message)
{
    const struct iovec *piece = message->pieces;
    size_t offset = message->moved - sizeof message->head.header;
    if (offset == message_bytes(message) - message->held_back)
        return (struct iovec){0};
    for (; offset >= piece->iov_len; piece++)
        offset -= piece->iov_len;
    return (struct iovec){(char *)piece->iov_base + offset, piece->iov_len - offset};
}

/* A sender only shows its message. The receiver copies from it, and the sender hears of that when it next looks. */
static enum host_progress offer(struct host_rank *rank, struct message *message, size_t total)
{
    struct offer *offer = &rank->offers[message->peer];
    if (!offer->message) {
        message->moved = sizeof message->head.header;
        *offer = (struct offer){message};
        rank->bytes_sent += message_bytes(message);
        rank->messages_sent++;
    }
    assert_ptr_equal(offer->message, message);
    bool moved = offer->seen != message->moved;
    offer->seen = message->moved;
    if (!offer->accepted || message->moved < total)
        return moved ? PROGRESS_MOVED : PROGRESS_STALLED;
    offer->message = NULL;
    return PROGRESS_DONE;
}

enum host_progress message_advance(struct host_rank *rank, struct message *message)
{
    size_t total = sizeof message->head.header + message_bytes(message), before = message->moved;
    if (message->sending)
        return offer(rank, message, total);
    struct offer *theirs = &ranks[message->peer].offers[rank->team.rank];
    if (!theirs->message || (theirs->accepted && !before))
        return PROGRESS_STALLED;
    assert_int_equal(message_bytes(theirs->message), message_bytes(message));
    theirs->accepted = true;
    message->moved = theirs->message->moved;
    do {
        struct iovec from = unmoved(theirs->message), to = unmoved(message);
        size_t most = 1 + random_below(2 * total), count = MIN(most, MIN(from.iov_len, to.iov_len));
        if (!count)
            break;
        memcpy(to.iov_base, from.iov_base, count);
        theirs->message->moved = message->moved += count;
    } while (random_below(8));
    return message->moved == total ? PROGRESS_DONE : message->moved > before ? PROGRESS_MOVED : PROGRESS_STALLED;
}

static void open_job(int size, enum distribution distribution, const char *algorithm, bool reproducible)
{
    static struct member members[MOST_RANKS];
    int hosts[MOST_RANKS];
    distribute_ranks(distribution, size, hosts);
    nranks = size;
    for (int rank = 0; rank < nranks; rank++)
        members[rank].host = hosts[rank];
    for (int rank = 0; rank < nranks; rank++) {
        struct team *team = &ranks[rank].team;
        *team =
            (struct team){.rank = rank, .nranks = nranks, .members = members, .settings.reproducible = reproducible};
        snprintf(team->settings.algorithm, sizeof team->settings.algorithm, "%s", algorithm);
        assert_int_equal(planned_open(&ranks[rank], team, kernels, &ranks[rank].planned), ncclSuccess);
    }
}

static void close_job(void)
{
    for (int rank = 0; rank < nranks; rank++)
        planned_close(ranks[rank].planned);
}

static void run_calls(void)
{
    bool done[MOST_RANKS] = {0};
    for (int rank = 0; rank < nranks; rank++) {
        ranks[rank].bytes_sent = ranks[rank].messages_sent = 0;
        planned_start(ranks[rank].planned, &ranks[rank].call);
    }
    for (int left = nranks; left;) {
        bool moved = false;
        for (int i = 0, first = (int)random_below(nranks); i < nranks; i++) {
            int rank = (first + i) % nranks;
            for (size_t turns = 1 + random_below(4); turns && !done[rank]; turns--) {
                enum host_progress progress = planned_advance(ranks[rank].planned);
                assert_int_not_equal(progress, PROGRESS_FAILED);
                moved |= progress != PROGRESS_STALLED;
                left -= done[rank] = progress == PROGRESS_DONE;
            }
        }
        assert_true(moved);
    }
}

enum values {
    SMALL_INTEGERS, /* whose sums are exact in any order */
    RANDOM_BITS,
    NEAR_OVERFLOW,
};

struct trial {
    struct call call; /* `stride` is the gap between chunks */
    enum placing placing;
    enum values values;
};

static size_t buffer_bytes(const struct call *call)
{
    return kind_is_sliced(call->kind) ? call_bytes(call) : nranks * call->stride;
}

static void fill(char *at, const struct call *call, enum values values, int rank)
{
    enum { PERIOD = 251 };
    size_t each = element_bytes(call->type), period = MIN(PERIOD, call->count) * each;
    for (size_t i = 0; i < period; i += each) {
        /* Few ranks contribute to an element, so that even the sums of fp8 are exact. */
        double small = (i / each + rank) % nranks < 3 ? (double)random_below(3) : 0;
        double large = call->type == ELEMENT_FLOAT16 ? 32768 : 256;
        uint64_t bits = values == RANDOM_BITS
                            ? random_below(SIZE_MAX) * 0x101
                            : element_from_double(call->type, values == NEAR_OVERFLOW ? large : small);
        memcpy(at + i, &bits, each);
    }
    for (size_t i = period; i < call_bytes(call); i += period)
        memcpy(at + i, at, MIN(period, call_bytes(call) - i));
}

/* Both buffers have room for a chunk of each rank. One that holds a single chunk has it where it would be in place. */
static void prepare_rank(int rank, const struct trial *trial)
{
    struct host_rank *me = &ranks[rank];
    struct call *call = &me->call;
    *call = trial->call;
    call->stride += call_bytes(call);
    call->premultiplier.bits = element_from_double(call->type, 1 + rank % 2);
    size_t bytes = buffer_bytes(call), own = kind_is_sliced(call->kind) ? 0 : rank * call->stride;
    bool in_place = trial->placing == IN_PLACE || (trial->placing == ODD_RANKS_IN_PLACE && rank % 2);
    me->input = malloc(3 * bytes + 1);
    assert_non_null(me->input);
    memset(me->input, UNTOUCHED, 3 * bytes);
    me->output = me->input + (in_place ? 0 : bytes);
    me->wanted = me->input + 2 * bytes;
    char *send = me->input + (kind_sends_blocks(call->kind) ? 0 : own);
    for (int chunk = 0; chunk < (kind_sends_blocks(call->kind) ? nranks : 1); chunk++)
        fill(send + chunk * call->stride, call, trial->values, rank);
    call->send = call_reads(call, rank) ? send : NULL;
    call->recv = call_writes(call, rank) ? me->output + (kind_receives_blocks(call->kind) ? 0 : own) : NULL;
    memcpy(me->wanted, me->output, bytes);
}

static void want_reduction(const struct call *call, size_t offset, char *out)
{
    const void *sources[MOST_RANKS];
    char *scaled = malloc(call->premultiplier.present ? nranks * call_bytes(call) : 1);
    assert_non_null(scaled);
    for (int rank = 0; rank < nranks; rank++) {
        sources[rank] = ranks[rank].input + offset;
        if (call->premultiplier.present) {
            char *copy = scaled + rank * call_bytes(call);
            kernels->scale(call->type, sources[rank], &ranks[rank].call.premultiplier.bits, copy, call->count);
            sources[rank] = copy;
        }
    }
    kernels->reduce((struct reduction){call->type, call->op, nranks}, sources, nranks, out, NULL, call->count, false);
    free(scaled);
}

static void want_output(int rank)
{
    const struct call *call = &ranks[rank].call;
    size_t own = kind_is_sliced(call->kind) ? 0 : rank * call->stride;
    if (!call->recv || call->kind == CALL_BARRIER)
        return;
    if (kind_reduces(call->kind))
        want_reduction(call, own, ranks[rank].wanted + own);
    else if (!kind_receives_blocks(call->kind))
        memcpy(ranks[rank].wanted + own, ranks[call->peer].input + own, call_bytes(call));
    for (int from = 0; from < nranks && kind_receives_blocks(call->kind); from++)
        memcpy(ranks[rank].wanted + from * call->stride,
               ranks[from].input + (call->kind == CALL_ALL_TO_ALL ? own : from * call->stride), call_bytes(call));
}

/* Every byte of every output must be as in one reduction in rank order, and the gaps between chunks untouched. */
static void try(struct trial trial)
{
    trial.call.peer = kind_has_root(trial.call.kind) ? (int)random_below(nranks) : 0;
    trial.call.count *= trial.call.kind != CALL_BARRIER;
    for (int rank = 0; rank < nranks; rank++)
        prepare_rank(rank, &trial);
    for (int rank = 0; rank < nranks; rank++)
        want_output(rank);
    run_calls();
    for (int rank = 0; rank < nranks; rank++) {
        if (memcmp(ranks[rank].output, ranks[rank].wanted, buffer_bytes(&ranks[rank].call)) != 0)
            fail_msg("%s of %zu %s (%s) by \"%s\" is wrong on rank %d of %d", kind_name(trial.call.kind),
                     trial.call.count, element_name(trial.call.type), op_name(trial.call.op),
                     ranks[0].team.settings.algorithm, rank, nranks);
        free(ranks[rank].input);
    }
}

static struct trial random_trial(enum call_kind kind, size_t bytes)
{
    static const enum reduce_op ops[] = {OP_SUM, OP_SUM, OP_AVG, OP_MAX};
    struct trial trial = {{kind, random_below(ELEMENT_E5M2 + 1)}, .placing = random_below(3)};
    struct call *call = &trial.call;
    call->op = kind_reduces(kind) ? ops[random_below(COUNT_OF(ops))] : OP_SUM;
    call->count = divide_up(bytes, element_bytes(call->type));
    call->stride = random_below(2) * 24;
    call->premultiplier.present =
        kind_reduces(kind) && call->op == OP_SUM && call->type != ELEMENT_E5M2 && random_below(2);
    trial.values = kind_reduces(kind) && !element_is_integer(call->type) ? SMALL_INTEGERS : RANDOM_BITS;
    return trial;
}

/* Runs a function for each algorithm and each kind that it covers. */
static void with_each_algorithm(int size, enum distribution distribution, bool reproducible,
                                void (*run)(enum call_kind kind))
{
    for (enum algorithm algorithm = 0; algorithm < ALGORITHMS; algorithm++) {
        open_job(size, distribution, algorithm_name(algorithm), reproducible);
        for (enum call_kind kind = 0; kind <= CALL_BARRIER; kind++)
            if (algorithm_covers(algorithm, kind))
                run(kind);
        close_job();
    }
}

static void small_calls(enum call_kind kind)
{
    for (size_t most = 4; most < 40000 / (size_t)nranks; most *= 8)
        try(random_trial(kind, 1 + random_below(most)));
}

static void small_calls_are_right(void **state)
{
    (void)state;
    for (int size = 2; size <= 19; size++)
        with_each_algorithm(size, 1 + size % (DISTRIBUTIONS - 1), false, small_calls);
}

static void tiny_call(enum call_kind kind)
{
    struct trial trial = random_trial(kind, 9);
    trial.call.stride = 8;
    try(trial);
}

static void messages_of_many_pieces_are_right(void **state)
{
    (void)state;
    with_each_algorithm(MOST_RANKS, ONE_LONE_RANK, false, tiny_call);
}

static void segmented_call(enum call_kind kind)
{
    size_t chunk = nranks == 2 && !kind_reduces(kind) ? 2 * MIB : 512 * KIB;
    size_t each_segment = chunk * (kind == CALL_ALL_REDUCE ? nranks : 1);
    try(random_trial(kind, each_segment + 1 + random_below(3 * each_segment)));
}

static void calls_of_several_segments_are_right(void **state)
{
    (void)state;
    with_each_algorithm(2, HOST_EACH, false, segmented_call);
    with_each_algorithm(5, UNEVEN_HOSTS, false, segmented_call);
}

static void extreme_averages(enum call_kind kind)
{
    for (enum element type = ELEMENT_FLOAT16; type <= ELEMENT_E4M3 && kind_reduces(kind); type += 4)
        try((struct trial){{kind, type, OP_AVG, .count = 100}, .values = NEAR_OVERFLOW});
}

static void averages_do_not_overflow(void **state)
{
    (void)state;
    for (int size = 2; size <= 12; size++)
        with_each_algorithm(size, EVEN_HOSTS, false, extreme_averages);
}

static void inexact_reductions(enum call_kind kind)
{
    static const enum reduce_op ops[] = {OP_SUM, OP_PROD, OP_AVG};
    for (enum element type = ELEMENT_FLOAT16; type <= ELEMENT_E5M2 && kind_reduces(kind); type++)
        try((struct trial){{kind, type, ops[random_below(3)], .count = 1 + random_below(1 << random_below(13))},
                           random_below(3),
                           RANDOM_BITS});
}

static void reproducible_bits_are_those_of_rank_order(void **state)
{
    (void)state;
    for (enum distribution distribution = 0; distribution < DISTRIBUTIONS; distribution++)
        with_each_algorithm(3 + 2 * (int)distribution, distribution, true, inexact_reductions);
}

static void one_host_rounds_narrow_floats_once(void **state)
{
    (void)state;
    open_job(12, ONE_HOST, "", false);
    for (size_t count = 1; count < 200000; count *= 20)
        try((struct trial){{CALL_ALL_REDUCE, ELEMENT_BFLOAT16, OP_SUM, .count = count}, .values = RANDOM_BITS});
    close_job();
}

static void expect_traffic(int size, enum call_kind kind, size_t messages, size_t bytes)
{
    open_job(size, HOST_EACH, "", false);
    try((struct trial){{kind, ELEMENT_INT32, .count = 2}, .values = RANDOM_BITS});
    for (int rank = 0; rank < nranks; rank++) {
        assert_int_equal(ranks[rank].messages_sent, messages);
        assert_int_equal(ranks[rank].bytes_sent, bytes);
    }
    close_job();
}

static void default_plans_send_no_more_than_they_must(void **state)
{
    (void)state;
    expect_traffic(2, CALL_ALL_REDUCE, 1, 8);
    expect_traffic(96, CALL_ALL_GATHER, 3 + 3 + 5, 95 * 8);
    expect_traffic(97, CALL_ALL_GATHER, 7, 96 * 8);
}

int main(void)
{
    if (reduce_kernels_for(SIMD_AUTO, &kernels) != ncclSuccess)
        return 1;
    const struct CMUnitTest tests[] = {cmocka_unit_test(small_calls_are_right),
                                       cmocka_unit_test(messages_of_many_pieces_are_right),
                                       cmocka_unit_test(calls_of_several_segments_are_right),
                                       cmocka_unit_test(averages_do_not_overflow),
                                       cmocka_unit_test(reproducible_bits_are_those_of_rank_order),
                                       cmocka_unit_test(one_host_rounds_narrow_floats_once),
                                       cmocka_unit_test(default_plans_send_no_more_than_they_must)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
