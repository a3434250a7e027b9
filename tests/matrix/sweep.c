/* Chooses the trials. */
#include "harness/random.h"
#include "matrix/matrix.h"
#include <stdlib.h>

/* A size is an octave and a variant. Octave 0 holds the smallest counts; the others lie around a power of two bytes. */
enum { VARIANTS = 9, FIRST_POWER = 16, SMALL_OCTAVES = 11, ANY = -1 };

struct lister {
    struct matrix *matrix;
    int nranks, numbered, capacity;
    uint64_t random;
};

/* A threshold may be on a block, on all the blocks together, or on a rank's share of one. */
static size_t count_at(int octave, int variant, size_t element_bytes, int nranks)
{
    if (octave == 0)
        return (size_t[VARIANTS]){0, 1, 2, 3, 5, 7, 11, 13, 23}[variant];
    size_t count = ((size_t)FIRST_POWER << (octave - 1)) / element_bytes;
    size_t centres[] = {count, count * nranks, divide_up(count, nranks)};
    return centres[variant / 3] + variant % 3 - 1;
}

static bool combination_is_wanted(const struct matrix *matrix, enum form form, int type, enum operation operation)
{
    if (!(matrix->types >> type & 1) || form_reduces(form) == (operation == COPY))
        return false;
    /* The inputs of min and max hold NaNs, and the bias is a copy of the input. */
    if (form == ALL_REDUCE_BIAS && (operation == MIN || operation == MAX) && type_at(type, false)->exponent_bits)
        return false;
    return operation == COPY ||
           (matrix->operations >> operation & 1 && operation_applies(operation, type_at(type, false)));
}

static void append(struct lister *lister, struct trial trial)
{
    struct matrix *matrix = lister->matrix;
    trial.number = lister->numbered++;
    trial.root = (int)random_below(&lister->random, lister->nranks);
    trial.unaligned = random_one_in(&lister->random, 2);
    trial.omit_unused = random_one_in(&lister->random, 2);
    trial.grouped = random_one_in(&lister->random, 8);
    trial.salt = random_bits(&lister->random);
    if (trial.number < matrix->first_trial || trial.number > matrix->last_trial)
        return;
    if (matrix->ntrials == lister->capacity) {
        lister->capacity = 2 * lister->capacity + 1024;
        struct trial *trials = realloc(matrix->trials, lister->capacity * sizeof trial);
        REQUIRE(NULL, trials, "out of memory");
        matrix->trials = trials;
    }
    matrix->trials[matrix->ntrials++] = trial;
}

/* Whatever is ANY is chosen at random, among the choices that the options leave. */
static void add(struct lister *lister, enum form form, int type, int operation, int octave, int variant, int in_place)
{
    const struct matrix *matrix = lister->matrix;
    uint64_t *random = &lister->random;
    if (!(matrix->forms >> form & 1) || (in_place == 1 && !form_works_in_place(form)))
        return;
    for (int attempt = 0; attempt < 500; attempt++) {
        struct trial trial = {.form = form};
        trial.type = type == ANY ? (int)random_below(random, NTYPES) : type;
        trial.operation = operation != ANY     ? operation
                          : form_reduces(form) ? (int)random_below(random, OPERATIONS)
                                               : COPY;
        trial.in_place = in_place == ANY ? form_works_in_place(form) && random_one_in(random, 2) : in_place;
        size_t bytes = type_at(trial.type, false)->bytes, blocks = form_has_blocks(form) ? lister->nranks : 1;
        int chosen_octave = octave == ANY ? 1 + (int)random_below(random, SMALL_OCTAVES) : octave;
        int chosen_variant = variant == ANY ? (int)random_below(random, VARIANTS) : variant;
        trial.count = count_at(chosen_octave, chosen_variant, bytes, lister->nranks);
        /* The limit admits the count just above it, so that a threshold there is met from both sides. */
        if (combination_is_wanted(matrix, form, trial.type, trial.operation) &&
            trial.count * bytes * blocks >= matrix->min_bytes &&
            trial.count * bytes * blocks <= matrix->max_bytes + 2 * bytes * blocks) {
            append(lister, trial);
            return;
        }
    }
}

static void add_combination(struct lister *lister, enum form form, int type, int operation, int octaves)
{
    enum sweep sweep = lister->matrix->sweep;
    if (sweep == SWEEP_QUICK)
        add(lister, form, type, operation, ANY, ANY, ANY);
    for (int octave = 0; octave < octaves && sweep == SWEEP_FULL; octave++)
        add(lister, form, type, operation, octave, ANY, ANY);
    for (int size = 0; size < octaves * VARIANTS * 2 && sweep == SWEEP_ALL; size++)
        add(lister, form, type, operation, size / 2 / VARIANTS, size / 2 % VARIANTS, size % 2);
}

static void add_octave(struct lister *lister, enum form form, int octave)
{
    enum sweep sweep = lister->matrix->sweep;
    /* With a power of two ranks, the other variants are another octave's first three. */
    int variants = octave == 0 || lister->nranks & (lister->nranks - 1) ? VARIANTS : 3;
    if (sweep == SWEEP_SMOKE)
        add(lister, form, ANY, ANY, octave, ANY, ANY);
    for (int variant = 0; variant < variants && sweep == SWEEP_QUICK; variant++)
        add(lister, form, ANY, ANY, octave, variant, ANY);
    for (int size = 0; size < 2 * variants && sweep == SWEEP_FULL; size++)
        add(lister, form, ANY, ANY, octave, size / 2, size % 2);
}

static void add_huge(struct lister *lister, enum form form)
{
    if (lister->matrix->forms >> form & 1)
        append(lister, (struct trial){.form = form,
                                      .type = ncclInt8,
                                      .operation = form_reduces(form) ? SUM : COPY,
                                      .count = ((size_t)1 << 31) + 5,
                                      .in_place = form_works_in_place(form)});
}

/* Small sizes come first, so that the first failure is a simple one. */
void matrix_list_trials(struct matrix *matrix, int nranks)
{
    struct lister lister = {.matrix = matrix, .nranks = nranks, .random = matrix->seed};
    matrix->trials = NULL;
    matrix->ntrials = 0;
    int octaves = 1;
    while (((size_t)FIRST_POWER << (octaves - 1)) <= matrix->max_bytes)
        octaves++;
    for (int octave = 0; octave < octaves; octave++)
        for (enum form form = 0; form < FORMS; form++)
            add_octave(&lister, form, octave);
    for (enum form form = 0; form < FORMS; form++) {
        for (int type = 0; type < NTYPES; type++)
            for (int operation = 0; operation <= COPY; operation++)
                if (combination_is_wanted(matrix, form, type, operation))
                    add_combination(&lister, form, type, operation, octaves);
        if (matrix->sweep == SWEEP_HUGE)
            add_huge(&lister, form);
    }
}
