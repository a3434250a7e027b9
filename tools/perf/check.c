#include "check.h"
#include "options.h"

static void fill(const struct rank *rank, char *memory, size_t count, const char *table, size_t start)
{
    const struct pattern *pattern = &rank->pattern;
    size_t bytes = count * pattern->element_bytes, done = MIN(count, pattern->period) * pattern->element_bytes;
    device_copy(&rank->device, memory, table + start % pattern->period * pattern->element_bytes, done);
    for (; done < bytes; done *= 2)
        device_copy(&rank->device, memory + done, memory, MIN(done, bytes - done));
}

static size_t count_wrong(const struct rank *rank, const char *memory, size_t count, const char *table, size_t start)
{
    size_t element = rank->pattern.element_bytes, wrong = 0;
    for (size_t done = 0, run; (run = MIN(count - done, DEVICE_VIEW_BYTES / element)); done += run) {
        const char *view = device_view(&rank->device, memory + done * element, run * element);
        wrong += pattern_count_wrong(&rank->pattern, table, start + done, view, run);
    }
    return wrong;
}

void check_fill_all(const struct rank *rank, size_t bytes)
{
    device_use(&rank->device);
    for (int side = SEND; side <= RECV; side++)
        fill(rank, rank->buffers[side], bytes / rank->pattern.element_bytes, rank->pattern.input, 0);
    if (!rank->weight)
        return;
    fill(rank, rank->residual, bytes / rank->pattern.element_bytes, rank->pattern.residual, 0);
    fill(rank, rank->weight, NORM_WIDTH, rank->pattern.weight, 0);
}

static size_t input_start(const struct rank *rank, int owner, size_t round)
{
    return round * 1009 + owner * rank->pattern.rank_shift;
}

/* Visits the blocks of the result and the guard after them: to poison them, or to count what is wrong. */
static size_t visit_result(const struct test *test, const struct rank *rank, size_t round, bool poison)
{
    const struct pattern *pattern = &rank->pattern;
    bool written = call_writes(&(struct call){.kind = collective->like, .peer = test->root}, rank->number);
    if (!written && test->in_place && !poison)
        return 0;
    char *memory = collective_operands(test, rank, 0).recv;
    size_t wrong = 0;
    for (int block = 0; block < (kind_receives_blocks(collective->like) ? rank->nranks : 1); block++) {
        struct origin origin = collective_origin(test, rank, block);
        size_t start = input_start(rank, origin.rank, round) + origin.offset;
        if (poison)
            fill(rank, memory, origin.count, pattern->poison, start);
        else
            wrong += count_wrong(rank, memory, origin.count, written ? pattern->result : pattern->poison, start);
        memory += origin.count * pattern->element_bytes;
    }
    if (test->in_place && kind_sends_blocks(collective->like))
        memory += (rank->nranks - 1 - rank->number) * test->count * pattern->element_bytes;
    if (poison)
        fill(rank, memory, GUARD_BYTES / pattern->element_bytes, pattern->poison, round);
    else
        wrong += count_wrong(rank, memory, GUARD_BYTES / pattern->element_bytes, pattern->poison, round);
    return wrong;
}

void check_prepare(const struct test *test, const struct rank *rank, size_t round)
{
    device_use(&rank->device);
    visit_result(test, rank, round, true);
    if (test->op == OP_RMS_NORM)
        fill(rank, rank->residual, test->count, rank->pattern.residual, input_start(rank, rank->number, round));
    bool has_input =
        test->root == rank->number || (collective->like != CALL_BROADCAST && collective->like != CALL_SCATTER);
    if (has_input || !test->in_place)
        fill(rank, (char *)collective_operands(test, rank, 0).send, collective_send_count(test, rank),
             rank->pattern.input, input_start(rank, rank->number, round));
}

size_t check_count_wrong(const struct test *test, const struct rank *rank, size_t round)
{
    device_use(&rank->device);
    size_t wrong = visit_result(test, rank, round, false);
    if (test->op == OP_RMS_NORM)
        wrong += count_wrong(rank, rank->residual, test->count, rank->pattern.new_residual,
                             input_start(rank, rank->number, round));
    return wrong;
}
