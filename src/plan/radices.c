#include "plan/radices.h"
#include "base/util.h"

/* UCC's order, which settles ties and the order of the phases. */
static const int preferred[] = {8, 4, 2, 9, 7, 6, 5, 3};

bool radices_fit(const struct radices *radices, int size)
{
    for (int i = 0; i < radices->count; i++) {
        if (size % radices->at[i])
            return false;
        size /= radices->at[i];
    }
    return size == 1;
}

static int count_peers(const struct radices *radices)
{
    int peers = 0;
    for (int i = 0; i < radices->count; i++)
        peers += radices->at[i] - 1;
    return peers;
}

/* Tries every way to finish `trial` with radices from preferred[from] onwards. */
static void search(int left, size_t from, struct radices *trial, struct radices *best)
{
    if (left == 1) {
        if (!best->count || trial->count < best->count ||
            (trial->count == best->count && count_peers(trial) < count_peers(best)))
            *best = *trial;
        return;
    }
    for (size_t i = from; i < COUNT_OF(preferred) && trial->count < MAX_PHASES; i++) {
        if (left % preferred[i] == 0) {
            trial->at[trial->count++] = preferred[i];
            search(left / preferred[i], i, trial, best);
            trial->count--;
        }
    }
}

bool radices_fewest(int size, struct radices *radices)
{
    struct radices trial = {0};
    *radices = trial;
    search(size, 0, &trial, radices);
    return radices->count > 0;
}

bool radices_prime(int size, struct radices *radices)
{
    *radices = (struct radices){0};
    for (int factor = 2; factor <= 7; factor++)
        for (; size % factor == 0 && radices->count < MAX_PHASES; size /= factor)
            radices->at[radices->count++] = factor;
    return size == 1;
}

int phases_to_reach(int size, int radix)
{
    int phases = 0;
    for (long reach = 1; reach < size; reach *= radix)
        phases++;
    return phases;
}

int radix_power(int radix, int exponent)
{
    int power = 1;
    while (exponent-- > 0)
        power *= radix;
    return power;
}

const char *radices_text(const struct radices *radices, char text[RADICES_TEXT_BYTES])
{
    text[0] = '\0';
    for (int i = 0; i < radices->count; i++)
        APPEND(text, RADICES_TEXT_BYTES, "%s%d", i ? "x" : "", radices->at[i]);
    return text;
}
