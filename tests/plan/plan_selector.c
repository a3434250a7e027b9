/* Automatic radices, the settings that override them, and what the cost model chooses. */
#include "checker.h"
#include "plan/selector.h"
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#undef fail
#include <cmocka.h>

static int hosts[1 << MAX_PHASES];
static const struct fabric tcp = {{MEDIUM_MEMORY, MEDIUM_TCP}};

static void radices_follow_the_stated_rule(void **state)
{
    (void)state;
    static const struct {
        int size;
        const char *fewest, *prime;
    } cases[] = {{2, "2", "2"},
                 {9, "9", "3x3"},
                 {12, "4x3", "2x2x3"},
                 {16, "4x4", "2x2x2x2"},
                 {24, "4x6", "2x2x2x3"},
                 {36, "6x6", "2x2x3x3"},
                 {48, "8x6", "2x2x2x2x3"},
                 {72, "8x9", "2x2x2x3x3"},
                 {96, "4x4x6", "2x2x2x2x2x3"},
                 {210, "7x6x5", "2x3x5x7"}};
    struct radices radices;
    char text[RADICES_TEXT_BYTES];
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        assert_true(radices_fewest(cases[i].size, &radices));
        assert_string_equal(radices_text(&radices, text), cases[i].fewest);
        assert_true(radices_prime(cases[i].size, &radices));
        assert_string_equal(radices_text(&radices, text), cases[i].prime);
    }
    for (int size = 11; size < 1000; size += 11)
        assert_false(radices_fewest(size, &radices) || radices_prime(size, &radices));
}

/* The description of the plan for a float32 sum whose largest buffer has about this many bytes. */
static const char *chosen(struct settings settings, int nranks, enum distribution distribution, enum call_kind kind,
                          size_t bytes)
{
    static char text[PLAN_TEXT_BYTES];
    struct selector selector;
    const struct plan *plan;
    struct call call = {kind, ELEMENT_FLOAT32, .count = divide_up(bytes, kind_is_sliced(kind) ? 4 : 4 * nranks)};
    distribute_ranks(distribution, nranks, hosts);
    assert_int_equal(selector_open(&selector, &settings, nranks, hosts, tcp), ncclSuccess);
    assert_int_equal(selector_choose(&selector, &call, &plan), ncclSuccess);
    plan_describe(plan, text);
    selector_close(&selector);
    return text;
}

#define EXPECT_PLAN(text, nranks, kind, bytes, ...) \
    assert_string_equal(chosen((struct settings){__VA_ARGS__}, nranks, HOST_EACH, kind, bytes), text)

static void radix_setting_is_followed(void **state)
{
    (void)state;
    EXPECT_PLAN("radix 4x4x6", 96, CALL_ALL_GATHER, MIB, .allgather_radix = "auto");
    EXPECT_PLAN("radix 4x4x6", 96, CALL_ALL_GATHER, GIB - KIB, .algorithm = "radix");
    EXPECT_PLAN("radix 2x2x2x2x2x3", 96, CALL_ALL_GATHER, GIB, .algorithm = "radix");
    EXPECT_PLAN("circulant", 97, CALL_ALL_GATHER, MIB, .algorithm = "radix");
    EXPECT_PLAN("radix 6x8", 48, CALL_ALL_GATHER, MIB, .allgather_radix = "6x8");
    EXPECT_PLAN("radix 8x6", 48, CALL_ALL_GATHER, MIB, .allgather_radix = "5x5");
    EXPECT_PLAN("circulant", 22, CALL_ALL_GATHER, MIB, .allgather_radix = "5x5");
    EXPECT_PLAN("radix 2x11", 22, CALL_ALL_GATHER, MIB, .allgather_radix = "2X11");
    EXPECT_PLAN("radix 4x4x4", 64, CALL_ALL_GATHER, MIB, .allgather_radix = "4");
    EXPECT_PLAN("bruck 4", 48, CALL_ALL_GATHER, MIB, .allgather_radix = "4");
    EXPECT_PLAN("radix 3", 3, CALL_ALL_GATHER, MIB, .allgather_radix = "8");
    EXPECT_PLAN("radix 2x8", 16, CALL_ALL_GATHER, 4 * KIB - 64, .allgather_radix = "0-4K:2x8,4K-inf:auto");
    EXPECT_PLAN("radix 4x4", 16, CALL_ALL_GATHER, 4 * KIB, .allgather_radix = "0-4K:2x8,4K-inf:auto");
    EXPECT_PLAN("ring", 48, CALL_ALL_GATHER, MIB, .allgather_radix = "6x8", .algorithm = "ring");
}

static void algorithm_settings_are_followed(void **state)
{
    (void)state;
    EXPECT_PLAN("ring", 16, CALL_ALL_REDUCE, 8, .algorithm = "RING");
    EXPECT_PLAN("ring", 16, CALL_ALL_REDUCE, 8, .nccl_algo = "NVLS,Ring");
    EXPECT_PLAN("ring", 16, CALL_ALL_REDUCE, 8, .nccl_algo = "Spiral,Ring,");
    EXPECT_PLAN("circulant", 16, CALL_ALL_REDUCE, 8, .nccl_algo = "Ring", .algorithm = "circulant");
    EXPECT_PLAN("circulant", 16, CALL_ALL_GATHER, 8, .nccl_algo = "ring;allgather:pat");
    EXPECT_PLAN("ring", 16, CALL_BROADCAST, 8, .algorithm = "all_reduce:direct; broadcast:ring");
    EXPECT_PLAN("exchange 4x4", 16, CALL_ALL_REDUCE, 8, .algorithm = "ring;AllReduce:auto");
    EXPECT_PLAN("exchange 4x4", 16, CALL_ALL_REDUCE, 8, .nccl_algo = "NVLS");
    EXPECT_PLAN("exchange 4x4", 16, CALL_ALL_REDUCE, 8, .algorithm = "twolevel");
    EXPECT_PLAN("pairwise", 64, CALL_ALL_TO_ALL, 8, .algorithm = "^bruck");
    EXPECT_PLAN("direct", 16, CALL_ALL_REDUCE, 8, .algorithm = "ring", .reproducible = true);
    EXPECT_PLAN("direct in slices", 16, CALL_ALL_REDUCE, GIB, .reproducible = true);
}

static bool is_forced(struct settings settings, enum call_kind kind)
{
    struct selector selector;
    assert_int_equal(selector_open(&selector, &settings, 2, (int[]){0, 0}, tcp), ncclSuccess);
    bool forced = selector_is_forced(&selector, kind);
    selector_close(&selector);
    return forced;
}

static void only_naming_an_algorithm_forces_it(void **state)
{
    (void)state;
    assert_true(is_forced((struct settings){.nccl_algo = "Tree"}, CALL_ALL_REDUCE));
    assert_true(is_forced((struct settings){.allgather_radix = "2"}, CALL_ALL_GATHER));
    assert_false(is_forced((struct settings){.allgather_radix = "auto"}, CALL_ALL_GATHER));
    assert_false(is_forced((struct settings){.nccl_algo = "Tree"}, CALL_ALL_GATHER));
    assert_false(is_forced((struct settings){.nccl_algo = "^NVLS"}, CALL_ALL_REDUCE));
    assert_false(is_forced((struct settings){.algorithm = "auto"}, CALL_ALL_REDUCE));
}

static void expect_refusal(size_t field, const char *value)
{
    struct settings settings = {0};
    struct overrides overrides;
    char quoted[300];
    snprintf((char *)&settings + field, sizeof(setting_TEXT), "%s", value);
    snprintf(quoted, sizeof quoted, "=\"%s\"", value);
    if (overrides_parse(&settings, &overrides) != ncclInvalidArgument || !strstr(error_text(), quoted))
        fail_msg("\"%s\" was not refused in so many words", value);
}

static void bad_values_are_refused_and_quoted(void **state)
{
    (void)state;
    static const char *const radices[] = {"0",
                                          "1",
                                          "-4",
                                          "8x",
                                          "x8",
                                          "8x1",
                                          "8xx6",
                                          "4.5",
                                          "eight",
                                          "8x6,",
                                          "8,6",
                                          ":",
                                          "4K:8",
                                          "4K-1K:8",
                                          "0-4Q:8",
                                          "0-4KK:8",
                                          "0-4K:",
                                          "-4K:8",
                                          "inf-inf:2",
                                          "0-4K:8:6",
                                          "99999999999999999999",
                                          "0-99999999999T:2",
                                          "2x2x2x2x2x2x2x2x2x2x2x2x2x2x2x2x2x2"};
    static const char *const algorithms[] = {"rign", "ring,", "^", "allreduce:", "allreduc:ring", ":ring", "a:b:c"};
    for (size_t i = 0; i < COUNT_OF(radices); i++)
        expect_refusal(offsetof(struct settings, allgather_radix), radices[i]);
    for (size_t i = 0; i < COUNT_OF(algorithms); i++) {
        expect_refusal(offsetof(struct settings, algorithm), algorithms[i]);
        struct settings tolerated = {0};
        struct overrides overrides;
        snprintf(tolerated.nccl_algo, sizeof tolerated.nccl_algo, "%s", algorithms[i]);
        assert_int_equal(overrides_parse(&tolerated, &overrides), ncclSuccess);
    }
    expect_refusal(offsetof(struct settings, algorithm), "alltoall:ring");
}

static void expect_family(const char *prefix, int nranks, enum distribution distribution, enum call_kind kind,
                          size_t bytes)
{
    const char *text = chosen((struct settings){0}, nranks, distribution, kind, bytes);
    if (strncmp(text, prefix, strlen(prefix)) != 0)
        fail_msg("%s of %zu bytes on %d ranks takes %s, not %s", kind_name(kind), bytes, nranks, text, prefix);
}

static void the_model_trades_rounds_against_bytes(void **state)
{
    (void)state;
    expect_family("exchange", 64, HOST_EACH, CALL_ALL_REDUCE, 8);
    expect_family("twolevel exchange", 64, EVEN_HOSTS, CALL_ALL_REDUCE, 8);
    expect_family("twolevel", 64, SCATTERED_HOSTS, CALL_ALL_REDUCE, 64 * MIB);
    expect_family("knomial", 64, HOST_EACH, CALL_BROADCAST, 8);
    expect_family("ring", 64, HOST_EACH, CALL_BROADCAST, GIB);
    expect_family("bruck", 256, HOST_EACH, CALL_ALL_TO_ALL, KIB);
    expect_family("pairwise", 256, HOST_EACH, CALL_ALL_TO_ALL, GIB);
}

static int count_peers(const struct plan *plan, int rank)
{
    bool met[1024] = {0};
    int peers = 0;
    for (int k = 0; k < plan->nrounds; k++) {
        struct round round;
        plan_round(plan, &(struct role){rank}, k, &round);
        for (int i = 0; i < round.nsends + round.nrecvs; i++) {
            int peer = i < round.nsends ? round.sends[i].peer : round.recvs[i - round.nsends].peer;
            peers += !met[peer];
            met[peer] = true;
        }
    }
    return peers;
}

/* For any size, distribution and kind there is a plan, its scratch fits, and an all-reduce has few peers. */
static void every_choice_is_within_bounds(void **state)
{
    (void)state;
    for (int nranks = 2; nranks <= 1024; nranks += 1 + nranks / 8) {
        struct selector selector;
        distribute_ranks(nranks % 2 ? HOST_EACH : nranks / 2 % DISTRIBUTIONS, nranks, hosts);
        assert_int_equal(selector_open(&selector, &(struct settings){0}, nranks, hosts, tcp), ncclSuccess);
        for (enum call_kind kind = 0; kind <= CALL_BARRIER; kind++) {
            for (size_t bytes = 1; bytes < 64 * GIB; bytes = bytes * 7 + 1) {
                const struct plan *plan;
                assert_int_equal(selector_choose(&selector, &(struct call){kind, .count = bytes}, &plan), ncclSuccess);
                struct cut cut = plan_cut(plan, bytes, true);
                size_t per_segment = cut.chunk_bytes * (kind_is_sliced(kind) ? plan->nchunks : 1);
                assert_int_equal(divide_up(bytes, per_segment), cut.nsegments);
                assert_true((plan->work_chunks + plan->inbox_chunks + plan->nchunks) * cut.chunk_bytes <=
                            SEGMENT_SCRATCH);
                if (kind == CALL_ALL_REDUCE && selector.layout.nhosts == nranks)
                    assert_in_range(count_peers(plan, 0), 1, 3 * phases_to_reach(nranks, 2));
            }
        }
        selector_close(&selector);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(radices_follow_the_stated_rule),    cmocka_unit_test(radix_setting_is_followed),
        cmocka_unit_test(algorithm_settings_are_followed),   cmocka_unit_test(only_naming_an_algorithm_forces_it),
        cmocka_unit_test(bad_values_are_refused_and_quoted), cmocka_unit_test(the_model_trades_rounds_against_bytes),
        cmocka_unit_test(every_choice_is_within_bounds)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
