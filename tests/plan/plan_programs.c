/* The checker must reject each way of breaking a program, and a call's cut must fit what a kernel has. */
#include "checker.h"
#include "harness/random.h"
#include "plan/program.h"
#include <setjmp.h>
#include <stdarg.h>
#undef fail
#include <cmocka.h>

enum { NRANKS = 6 };

static struct algorithm_table table;
static struct layout layout;

static struct port *ports_of(struct program_step *step)
{
    return (struct port *)step_ports(step);
}

static struct operand *operands_of(struct program_step *step)
{
    return (struct operand *)step_operands(step);
}

static struct operand *first_destination(struct program_step *step)
{
    return operands_of(step) + step->count * step->nsources;
}

static void send_elsewhere(int rank, int number, struct program_step *step)
{
    if (rank == 0 && number == 0)
        ports_of(step)->fifo.peer = 3;
}

static void never_post(int rank, int number, struct program_step *step)
{
    if (rank == 2 && number == 0)
        ports_of(step)->closes = false;
}

static void expect_more(int rank, int number, struct program_step *step)
{
    if (rank == 1 && number == 1)
        ports_of(step)->nchunks++;
}

static void announce_another_slice(int rank, int number, struct program_step *step)
{
    if (rank == 1 && number == 0)
        ports_of(step)->last_slice++;
}

static void take_another_length(int rank, int number, struct program_step *step)
{
    if (rank == 4 && number == 1)
        operands_of(step)->slice++;
}

static void overrun_scratch(int rank, int number, struct program_step *step)
{
    if (rank == 3 && number == 1)
        *first_destination(step) = (struct operand){0, 1000, AREA_SCRATCH};
}

static void write_input(int rank, int number, struct program_step *step)
{
    if (rank == 3 && number == 1)
        *first_destination(step) = (struct operand){0, 0, AREA_INPUT};
}

static void never_divide(int rank, int number, struct program_step *step)
{
    (void)number;
    if (rank == 5 && step->action == ACTION_COMPLETE)
        step->action = ACTION_REDUCE;
}

static void never_scale(int rank, int number, struct program_step *step)
{
    (void)number;
    if (rank == 5 && step->action == ACTION_SCALE)
        step->action = ACTION_COPY;
}

static void add_output_for_bias(int rank, int number, struct program_step *step)
{
    (void)number;
    if (rank == 0 && step->action == ACTION_ADD_BIAS)
        operands_of(step)[1].area = AREA_OUTPUT;
}

static void read_a_neighbours_result(int rank, int number, struct program_step *step)
{
    (void)number;
    if (rank == 0 && step->action == ACTION_SCALE)
        operands_of(step)[0] = first_destination(step)[1];
}

static void swap_sources(int rank, int number, struct program_step *step)
{
    (void)number;
    struct operand *sources = operands_of(step);
    if (rank == 2 && step->action == ACTION_COMPLETE) {
        struct operand first = sources[0];
        sources[0] = sources[1];
        sources[1] = first;
    }
}

static const struct plan *all_reduce_by(enum algorithm algorithm)
{
    algorithm_table_fill(&table, CALL_ALL_REDUCE, &layout);
    const struct plan *plan = table.plans;
    while (plan < table.plans + table.count && plan->algorithm != algorithm)
        plan++;
    assert_true(plan < table.plans + table.count);
    return plan;
}

static void each_fault_gets_its_verdict(void **state)
{
    (void)state;
    static const struct {
        void (*tamper)(int rank, int number, struct program_step *step);
        enum verdict verdict;
        enum algorithm algorithm;
        bool adjusted;
    } faults[] = {
        {send_elsewhere, PLAN_WRONG_CHUNK, ALGORITHM_RING},
        {never_post, PLAN_HAZARD, ALGORITHM_RING},
        {expect_more, PLAN_UNMATCHED, ALGORITHM_RING},
        {announce_another_slice, PLAN_WRONG_CHUNK, ALGORITHM_RING},
        {take_another_length, PLAN_WRONG_CHUNK, ALGORITHM_RING},
        {overrun_scratch, PLAN_OUT_OF_BOUNDS, ALGORITHM_RING},
        {write_input, PLAN_OUT_OF_BOUNDS, ALGORITHM_RING},
        {never_divide, PLAN_WRONG_RESULT, ALGORITHM_RING},
        {never_scale, PLAN_WRONG_RESULT, ALGORITHM_RING, true},
        {add_output_for_bias, PLAN_WRONG_RESULT, ALGORITHM_RING, true},
        {read_a_neighbours_result, PLAN_HAZARD, ALGORITHM_RING, true},
        {swap_sources, PLAN_BITS_DIFFER, ALGORITHM_DIRECT},
    };
    for (size_t i = 0; i < COUNT_OF(faults); i++) {
        struct check check = {all_reduce_by(faults[i].algorithm), .scaled = faults[i].adjusted,
                              .biased = faults[i].adjusted, .nsegments = TRACKS + 1, .fifo_slots = FIFO_SLOTS};
        assert_int_equal(check_program(&check), PLAN_IS_SOUND);
        check.tamper_step = faults[i].tamper;
        enum verdict verdict = check_program(&check);
        if (verdict != faults[i].verdict)
            print_error("fault %zu\n", i);
        assert_int_equal(verdict, faults[i].verdict);
    }
}

static void a_ring_needs_more_slots_than_tracks(void **state)
{
    (void)state;
    struct check check = {all_reduce_by(ALGORITHM_RING), .nsegments = 3 * TRACKS, .fifo_slots = TRACKS};
    assert_int_equal(check_program(&check), PLAN_DEADLOCK);
    check.fifo_slots++;
    assert_int_equal(check_program(&check), PLAN_IS_SOUND);
}

static size_t random_size(uint64_t *random, int most_bits)
{
    size_t size = (size_t)1 << random_below(random, most_bits + 1);
    return random_one_in(random, 2) ? size - 1 + random_below(random, 3) : random_below(random, size);
}

static void check_cut(const struct plan *plan, uint64_t *random)
{
    enum { VECTOR = 16 };
    size_t bytes = random_size(random, 36);
    struct program_limits limits = {1 + (int)random_below(random, 32), 64 * (1 + random_size(random, 14)),
                                    random_size(random, 26)};
    enum element type = random_one_in(random, 2) ? ELEMENT_FLOAT32 : ELEMENT_BFLOAT16;
    limits.compressed_bytes = random_one_in(random, 2) ? COMPRESSED_BLOCK * element_bytes(type) : 0;
    size_t least = limits.compressed_bytes ?: VECTOR;
    struct program_cut cut = program_cut(plan, bytes, kind_reduces(plan->kind) && random_one_in(random, 2), limits);
    size_t least_sent = limits.compressed_bytes ? compressed_piece_bytes(type, least) : least;
    bool has_room = limits.scratch_bytes >= TRACKS * MAX(1, cut.scratch_chunks) * least_sent;
    assert_int_equal(cut.piece > 0, has_room);
    if (!has_room)
        return;
    size_t segment = cut.blocks * cut.piece * (kind_is_sliced(plan->kind) ? plan->nchunks : 1);
    assert_in_range(cut.blocks, 1, limits.blocks);
    assert_int_equal(cut.piece % least, 0);
    assert_in_range(MAX(1, bytes), (cut.nsegments - 1) * segment + 1, cut.nsegments * segment);
    size_t sent = limits.compressed_bytes ? compressed_piece_bytes(type, cut.piece) : cut.piece;
    assert_true(sent <= cut.piece);
    assert_true(sent * (cut.packed ? plan->nchunks : 1) <= limits.slot_bytes);
    assert_true(sent * cut.blocks * TRACKS * cut.scratch_chunks <= limits.scratch_bytes);
}

static void cuts_cover_the_bytes_and_fit(void **state)
{
    (void)state;
    uint64_t random = 1;
    for (int trial = 0; trial < 200; trial++) {
        struct layout other;
        int hosts[1026], nranks = 2 + (int)random_size(&random, 9);
        distribute_ranks(random_below(&random, DISTRIBUTIONS), nranks, hosts);
        assert_int_equal(layout_create(&other, nranks, hosts), ncclSuccess);
        algorithm_table_fill(&table, random_below(&random, COLLECTIVE_KINDS), &other);
        for (int i = 0; i < 100 * table.count; i++)
            check_cut(&table.plans[i % table.count], &random);
        layout_destroy(&other);
    }
}

int main(void)
{
    if (layout_create(&layout, NRANKS, (int[]){0, 1, 0, 2, 1, 0}) != ncclSuccess)
        return 1;
    const struct CMUnitTest tests[] = {cmocka_unit_test(each_fault_gets_its_verdict),
                                       cmocka_unit_test(a_ring_needs_more_slots_than_tracks),
                                       cmocka_unit_test(cuts_cover_the_bytes_and_fit)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
