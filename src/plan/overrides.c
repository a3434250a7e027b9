#include "plan/overrides.h"
#include "base/log.h"
#include "plan/algorithms.h"
#include <ctype.h>
#include <stdatomic.h>

#define ANY_ALGORITHM ((1U << ALGORITHMS) - 1)

static char *trim(char *text)
{
    text += strspn(text, " \t");
    size_t length = strlen(text);
    while (length && isblank((unsigned char)text[length - 1]))
        text[--length] = '\0';
    return text;
}

bool kind_from_name(const char *name, enum call_kind *kind)
{
    for (enum call_kind candidate = 0; candidate < (enum call_kind)COLLECTIVE_KINDS; candidate++) {
        const char *given = name, *wanted = kind_name(candidate);
        for (; *wanted && tolower((unsigned char)*given) == tolower((unsigned char)*wanted); wanted++)
            given += 1 + (wanted[1] && (given[1] == '_' || given[1] == '-'));
        if (!*wanted && !*given) {
            *kind = candidate;
            return true;
        }
    }
    return false;
}

/* Both settings are lists such as "ring;allreduce:^tree,pat", in which later entries win. */
struct dialect {
    const char *setting, *words;
    enum call_kind last_kind; /* that an entry with no collective applies to */
    bool (*parse_word)(const char *word, unsigned *algorithms);
    bool strict; /* a mistake, or naming a collective with none of its algorithms, is an error */
};

static bool parse_own_word(const char *word, unsigned *algorithms)
{
    *algorithms = strcasecmp(word, "auto") ? 0 : ANY_ALGORITHM;
    for (int algorithm = 0; algorithm < ALGORITHMS; algorithm++)
        if (!strcasecmp(word, algorithm_name(algorithm)))
            *algorithms = 1U << algorithm;
    return *algorithms;
}

static bool parse_nccl_word(const char *word, unsigned *algorithms)
{
    /* The last four need switches that reduce, so they allow nothing here. */
    static const struct {
        const char *word;
        unsigned algorithms;
    } words[] = {{"Ring", 1U << ALGORITHM_RING},
                 {"Tree", 1U << ALGORITHM_KNOMIAL},
                 {"PAT", 1U << ALGORITHM_CIRCULANT},
                 {"CollnetChain"},
                 {"CollnetDirect"},
                 {"NVLS"},
                 {"NVLSTree"}};
    for (size_t i = 0; i < COUNT_OF(words); i++) {
        if (!strcasecmp(word, words[i].word)) {
            *algorithms = words[i].algorithms;
            return true;
        }
    }
    return false;
}

static const struct dialect own_dialect = {
    "TUTTI_ALGO", "auto, direct, ring, knomial, radix, circulant, exchange, bruck, pairwise or twolevel", CALL_BARRIER,
    parse_own_word, true};
static const struct dialect nccl_dialect = {
    "NCCL_ALGO", "Ring, Tree, PAT, CollnetChain, CollnetDirect, NVLS or NVLSTree", CALL_REDUCE, parse_nccl_word, false};

static unsigned algorithms_for(enum call_kind kind)
{
    unsigned algorithms = 0;
    for (enum algorithm algorithm = 0; algorithm < ALGORITHMS; algorithm++)
        algorithms |= (unsigned)algorithm_covers(algorithm, kind) << algorithm;
    return algorithms;
}

static ncclResult_t refuse_word(const struct dialect *dialect, const char *value, const char *word, bool collective,
                                struct overrides *overrides)
{
    static atomic_flag noticed = ATOMIC_FLAG_INIT;
    char text[4 * sizeof(setting_TEXT)] = "";
    APPEND(text, sizeof text, "%s=\"%s\": \"%s\" is not %s%s", dialect->setting, value, word,
           collective ? "a collective" : "an algorithm; use ", collective ? "" : dialect->words);
    if (dialect->strict)
        return fail(ncclInvalidArgument, "%s", text);
    overrides->ignores_a_word = true;
    if (!atomic_flag_test_and_set(&noticed))
        log_notice("%s. Going on without it", text);
    return ncclSuccess;
}

static ncclResult_t parse_entry(const struct dialect *dialect, const char *value, char *entry,
                                struct overrides *overrides)
{
    enum call_kind first = 0, last = dialect->last_kind;
    const char *collective = strchr(entry, ':') ? trim(strsep(&entry, ":")) : NULL;
    if (collective && !kind_from_name(collective, &first))
        return refuse_word(dialect, value, collective, true, overrides);
    if (collective)
        last = first;

    entry = trim(entry);
    bool excluding = *entry == '^';
    unsigned named = 0;
    for (entry += excluding; entry;) {
        const char *word = trim(strsep(&entry, ","));
        unsigned algorithms = 0;
        if ((*word || dialect->strict) && !dialect->parse_word(word, &algorithms))
            TRY(refuse_word(dialect, value, word, false, overrides));
        named |= algorithms;
    }

    for (enum call_kind kind = first; kind <= last; kind++) {
        unsigned allowed = (excluding ? ~named : named) & algorithms_for(kind);
        if (allowed)
            overrides->choices[kind] = (struct choice){allowed, !excluding && named != ANY_ALGORITHM};
        else if (collective && dialect->strict)
            return fail(ncclInvalidArgument, "%s=\"%s\" leaves %s no algorithm; `tutti plan %s --ranks N` lists them",
                        dialect->setting, value, kind_name(kind), collective);
    }
    return ncclSuccess;
}

static ncclResult_t parse_algorithms(const struct dialect *dialect, const setting_TEXT value,
                                     struct overrides *overrides)
{
    setting_TEXT copy;
    for (char *rest = memcpy(copy, value, sizeof copy); rest;) {
        char *entry = trim(strsep(&rest, ";"));
        if (*entry)
            TRY(parse_entry(dialect, value, entry, overrides));
    }
    return ncclSuccess;
}

/* Leaves *text at the first character after the digits. */
static bool parse_number(char **text, size_t most, size_t *number)
{
    if (!isdigit((unsigned char)**text))
        return false;
    *number = strtoull(*text, text, 10);
    return *number <= most;
}

static bool parse_bound(char *text, size_t *bytes)
{
    static const char units[] = "KMGT";
    *bytes = SIZE_MAX;
    if (!strcasecmp(text, "inf"))
        return true;
    if (!parse_number(&text, SIZE_MAX / 2, bytes))
        return false;
    const char *unit = *text ? strchr(units, toupper((unsigned char)*text)) : NULL;
    if (!unit)
        return !*text;
    return !text[1] && !__builtin_mul_overflow(*bytes, (size_t)1 << 10 * (unit - units + 1), bytes);
}

static bool parse_radices(char *text, struct radices *radices)
{
    *radices = (struct radices){0};
    if (!strcasecmp(text, "auto"))
        return true;
    for (;; text++) {
        size_t radix;
        if (radices->count == MAX_PHASES || !parse_number(&text, 1U << MAX_PHASES, &radix) || radix < 2)
            return false;
        radices->at[radices->count++] = (int)radix;
        if (tolower((unsigned char)*text) != 'x')
            return !*text;
    }
}

static bool parse_rule(char *text, struct radix_rule *rule)
{
    *rule = (struct radix_rule){.to = SIZE_MAX};
    if (strchr(text, ':')) {
        char *to = strsep(&text, ":"), *from = strsep(&to, "-");
        if (!to || !parse_bound(trim(from), &rule->from) || !parse_bound(trim(to), &rule->to) || rule->from >= rule->to)
            return false;
    }
    return parse_radices(trim(text), &rule->radices);
}

static ncclResult_t parse_radix_rules(const setting_TEXT value, struct overrides *overrides)
{
    setting_TEXT copy;
    memcpy(copy, value, sizeof copy);
    for (char *rest = *copy ? copy : NULL; rest; overrides->nrules++) {
        char *text = strsep(&rest, ",");
        /* A rule with no range covers every size, so none can follow it. */
        if (overrides->nrules == MAX_RADIX_RULES || (rest && !strchr(text, ':')) ||
            !parse_rule(text, &overrides->rules[overrides->nrules]))
            return fail(ncclInvalidArgument,
                        "TUTTI_ALLGATHER_RADIX=\"%s\" is not auto, a radix of 2 or more, a sequence such as 8x6, or up "
                        "to %d size ranges such as 0-4K:8x6,4K-inf:auto",
                        value, MAX_RADIX_RULES);
    }
    return ncclSuccess;
}

ncclResult_t overrides_parse(const struct settings *settings, struct overrides *overrides)
{
    overrides->nrules = 0;
    overrides->ignores_a_word = false;
    for (int kind = 0; kind < COLLECTIVE_KINDS; kind++)
        overrides->choices[kind] = (struct choice){.allowed = algorithms_for(kind)};
    TRY(parse_algorithms(&nccl_dialect, settings->nccl_algo, overrides));
    TRY(parse_algorithms(&own_dialect, settings->algorithm, overrides));
    return parse_radix_rules(settings->allgather_radix, overrides);
}
