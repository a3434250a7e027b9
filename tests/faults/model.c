#include "faults/program.h"
#include "harness/random.h"
#include <stdlib.h>
#include <string.h>

void model_open(struct model *model, int nranks, uint64_t seed)
{
    *model = (struct model){.nranks = nranks, .random = seed, .memory = calloc(nranks, sizeof(memory_words))};
    REQUIRE(NULL, model->memory && nranks <= PROGRAM_RANKS, "cannot model %d ranks", nranks);
    for (int rank = 0; rank < nranks; rank++) {
        uint32_t *words = (uint32_t *)model->memory[rank], value = (uint32_t)random_bits(&model->random);
        for (size_t i = 0; i < sizeof(memory_words) / sizeof *words; i++)
            words[i] = value += 0x9e3779b9 + 2 * rank;
        model->layouts[0].index[rank] = rank;
        for (int layout = 1; layout < LAYOUTS; layout++)
            model->layouts[layout].color[rank] = NCCL_SPLIT_NOCOLOR;
    }
}

void model_close(struct model *model)
{
    free(model->memory);
}

int model_members(const struct model *model, int layout, int rank, int members[PROGRAM_RANKS])
{
    const struct division *division = &model->layouts[layout];
    int size = 0;
    for (int other = 0; other < model->nranks && division->color[rank] != NCCL_SPLIT_NOCOLOR; other++) {
        if (division->color[other] == division->color[rank]) {
            members[division->index[other]] = other;
            size++;
        }
    }
    return size;
}

/* Each octave is as likely as any other. */
static size_t invent_count(uint64_t *random, size_t most)
{
    size_t limit = (size_t)1 << random_below(random, 17);
    return random_below(random, MIN(limit, most - input_offset(PROGRAM_RANKS)) + 1);
}

static struct action invent_action(uint64_t *random, int nranks)
{
    static const ncclRedOp_t ops[] = {ncclSum, ncclSum, ncclMax, tuttiBitXor};
    struct action action = {0};
    action.kind = random_one_in(random, 4) ? DO_TRANSFERS : (enum action_kind)random_below(random, DO_TRANSFERS);
    action.layout = random_one_in(random, 2) ? 0 : (int)random_below(random, LAYOUTS);
    action.source = (int)random_below(random, SLOTS);
    action.op = ops[random_below(random, COUNT_OF(ops))];
    action.root = (unsigned)random_bits(random);
    bool blocks = action.kind != DO_ALL_REDUCE && action.kind != DO_REDUCE && action.kind != DO_BROADCAST;
    action.count = invent_count(random, SLOT_WORDS / (blocks ? nranks : 1) - 1);
    action.nmessages = action.kind == DO_TRANSFERS ? 1 + (int)random_below(random, MESSAGES) : 0;
    for (struct message *message = action.messages; message < action.messages + action.nmessages; message++) {
        message->from = (unsigned)random_bits(random);
        message->to = (unsigned)random_bits(random);
        message->count = invent_count(random, message_offset(1));
    }
    return action;
}

struct step model_invent(struct model *model)
{
    uint64_t *random = &model->random;
    struct step step = {0};
    if (random_one_in(random, model->steps_done < 3 ? 2 : 12)) {
        step.split = 1 + (int)random_below(random, LAYOUTS - 1);
        step.parent = random_one_in(random, 3) ? LAYOUTS - step.split : 0;
        for (int rank = 0; rank < model->nranks; rank++) {
            step.color[rank] = random_one_in(random, 10) ? NCCL_SPLIT_NOCOLOR : (int)random_below(random, 2);
            step.key[rank] = (int)random_below(random, 4);
        }
    }
    step.grouped = random_one_in(random, 2);
    step.checked = random_one_in(random, 3);
    step.sleeper = random_one_in(random, 4) ? (int)random_below(random, model->nranks) : -1;
    /* A few pauses are long enough for the others to look for a fault. */
    step.dawdling = random_one_in(random, 24) ? 0.7 : 0.002;
    step.nactions = 1 + (int)random_below(random, SLOTS);
    for (int i = 0; i < step.nactions; i++)
        step.actions[i] = invent_action(random, model->nranks);
    return step;
}

static int first_member(const struct division *division, int rank)
{
    int first = 0;
    while (division->color[first] != division->color[rank])
        first++;
    return first;
}

static void apply_split(struct model *model, const struct step *step)
{
    const struct division *parent = &model->layouts[step->parent];
    struct division *child = &model->layouts[step->split];
    for (int rank = 0; rank < model->nranks; rank++) {
        bool none = parent->color[rank] == NCCL_SPLIT_NOCOLOR || step->color[rank] == NCCL_SPLIT_NOCOLOR;
        child->color[rank] = none ? NCCL_SPLIT_NOCOLOR : 2 * first_member(parent, rank) + step->color[rank];
    }
    for (int rank = 0; rank < model->nranks; rank++) {
        child->index[rank] = 0;
        for (int other = 0; other < model->nranks; other++)
            child->index[rank] += child->color[other] == child->color[rank] &&
                                  (step->key[other] != step->key[rank] ? step->key[other] < step->key[rank]
                                                                       : parent->index[other] < parent->index[rank]);
    }
}

static void copy(uint32_t *to, const uint32_t *from, size_t count)
{
    memcpy(to, from, count * sizeof *to);
}

static void fold(uint32_t *out, const uint32_t *const *in, int size, size_t first, const struct action *action)
{
    copy(out, in[0] + first, action->count);
    for (int member = 1; member < size; member++) {
        const uint32_t *term = in[member] + first;
        for (size_t i = 0; i < action->count; i++)
            out[i] = action->op == ncclSum   ? out[i] + term[i]
                     : action->op == ncclMax ? MAX(out[i], term[i])
                                             : out[i] ^ term[i];
    }
}

/* What one member of a communicator ends up with. */
static void apply_action(const struct action *action, const uint32_t *const *in, int size, int self, uint32_t *out)
{
    int root = (int)(action->root % size);
    size_t count = action->count;
    if (action->kind == DO_ALL_REDUCE || (action->kind == DO_REDUCE && self == root))
        fold(out, in, size, 0, action);
    if (action->kind == DO_REDUCE_SCATTER)
        fold(out, in, size, self * count, action);
    if (action->kind == DO_BROADCAST || action->kind == DO_SCATTER)
        copy(out, in[root] + (action->kind == DO_SCATTER ? self * count : 0), count);
    if (action->kind == DO_ALL_GATHER || action->kind == DO_ALL_TO_ALL || (action->kind == DO_GATHER && self == root))
        for (int member = 0; member < size; member++)
            copy(out + member * count, in[member] + (action->kind == DO_ALL_TO_ALL ? self * count : 0), count);
    for (int i = 0; i < action->nmessages; i++)
        if (action->messages[i].to % size == (unsigned)self)
            copy(out + message_offset(i), in[action->messages[i].from % size] + message_offset(i),
                 action->messages[i].count);
}

void model_apply(struct model *model, const struct step *step)
{
    if (step->split)
        apply_split(model, step);
    int bank = model->steps_done++ % 2;
    for (int slot = 0; slot < step->nactions; slot++) {
        const struct action *action = &step->actions[slot];
        for (int rank = 0; rank < model->nranks; rank++) {
            int members[PROGRAM_RANKS], size = model_members(model, action->layout, rank, members);
            const uint32_t *in[PROGRAM_RANKS];
            for (int i = 0; i < size; i++)
                in[i] = model->memory[members[i]][bank][action->source] + input_offset(members[i]);
            if (size > 0)
                apply_action(action, in, size, model->layouts[action->layout].index[rank],
                             model->memory[rank][!bank][slot]);
        }
    }
}
