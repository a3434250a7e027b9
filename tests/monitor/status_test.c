/* The judgement and the output of `tutti status`, on reports that are made up, so that no clock is involved. */
#include "common/tool.h"
#include "tutti/status.h"
#include <jansson.h>
#include <setjmp.h>
#include <stdarg.h>

#undef fail
#include <cmocka.h>

#define PERIOD (1600 * MILLISECOND)
enum { WORLD = 1, PAIR = 2, TRIALS = 200 };

struct made_report {
    struct rank_report report;
    struct snapshot snapshot; /* without entries: `add` gives one to a rank that has a call pending */
};

static struct status status;
static char *printed;
static uint64_t seed;

static double uniform(void)
{
    return (double)((seed = hash_mix(seed, 7)) % 10000) / 10000;
}

/* A rank that has finished 40 all-reduces, and waits for that share of the time. Its pid is 1000 + `process`. */
static struct made_report made(uint64_t comm, int rank, int nranks, int process, double share)
{
    struct made_report new = {.report = {.attendance = CENSUS_ANSWERED,
                                         .label = {comm, rank, nranks, .pid = 1000 + process},
                                         .summary.process = process + 1},
                              .snapshot = {.issued = 40, .completed = 40, .group_end = 40, .collectives = 40}};
    snprintf(new.report.label.name, TEAM_NAME_BYTES, "%s", comm == WORLD ? "world" : "pair");
    sprintf(new.report.summary.hostname, "node%d", process / 2);
    for (int i = 0; i < PERIODS_KEPT; i++)
        new.report.summary.recent[PERIOD_SHORT][i] = (struct period){PERIOD, 20, (uint64_t)(share * PERIOD)};
    return new;
}

static void add(struct made_report new)
{
    struct recorder_entry pending = {.sequence = 41, .count = 1, .kind = CALL_ALL_REDUCE, .starts_group = 1};
    char bytes[sizeof new + sizeof pending];
    memcpy(mempcpy(bytes, &new, sizeof new), &pending, sizeof pending);
    assert_non_null(status_add(&status, bytes, sizeof new.report + snapshot_bytes(&new.snapshot)));
}

static struct made_report waiting(struct made_report new, int seconds)
{
    new.snapshot.issued = new.snapshot.group_end = new.snapshot.collectives = 41;
    new.snapshot.waiting = new.snapshot.nentries = 1;
    new.snapshot.stalled_ns = seconds *SECOND;
    return new;
}

static int reset(__attribute__((unused)) void **state)
{
    status_free(&status);
    status = (struct status){0};
    free(printed);
    printed = NULL;
    return 0;
}

static const struct seen_comm *judge(void)
{
    status_judge(&status, STALL_TIME);
    return status.comms[0];
}

static void print_text(const struct status *shown, FILE *out)
{
    status_print_verdicts(shown, out);
    status_print_ranks(shown, false, out);
}

static const char *output_of(void (*print)(const struct status *, FILE *))
{
    size_t size;
    free(printed);
    FILE *out = open_memstream(&printed, &size);
    print(&status, out);
    fclose(out);
    return printed;
}

#define TEST(name) static void name(__attribute__((unused)) void **state)
#define assert_has(text, part) (strstr(text, part) ? (void)0 : ({ fail_msg("no \"%s\" in:\n%s", part, printed); }))

/* Steps of 30 to 500 ms, of which all ranks wait for up to 2%, with noise of up to 0.8%. */
TEST(a_late_rank_is_named_and_an_even_job_names_nobody)
{
    for (int trial = 0; trial < 2 * TRIALS; trial++, reset(NULL)) {
        seed = trial;
        int nranks = 2 + trial / 2 % 15, late = trial % 2 ? (int)(uniform() * nranks) : -1;
        double step = 0.03 + 0.47 * uniform(), common = 0.02 * uniform(), lost = late < 0 ? 0 : 0.02 / step;
        for (int rank = 0; rank < nranks; rank++)
            add(made(WORLD, rank, nranks, rank, common + 0.008 * uniform() + (rank == late ? 0 : lost)));
        const struct seen_comm *world = judge();
        assert_int_equal(world->findings.nstragglers, late >= 0);
        assert_int_equal(world->state, late < 0 ? JOB_RUNNING : JOB_SLOW);
        assert_ptr_equal(world->culprit, late < 0 ? NULL : &world->ranks[late]);
    }
}

TEST(one_hiccup_or_no_part_in_the_calls_names_nobody)
{
    for (int rank = 0; rank < 6; rank++) {
        struct made_report new = made(WORLD, rank, 6, rank, 0.5);
        struct period *recent = new.report.summary.recent[PERIOD_SHORT];
        if (rank == 0)
            recent[1].waited_ns = 0;
        if (rank == 1)
            recent[0] = recent[1] = (struct period){PERIOD};
        add(new);
    }
    assert_int_equal(judge()->findings.nstragglers, 0);
}

TEST(long_steps_and_graphs_are_judged_too)
{
    for (int in_graph = 0; in_graph < 2; in_graph++, reset(NULL)) {
        for (int rank = 0; rank < 3; rank++) {
            struct made_report new = made(WORLD, rank, 3, rank, in_graph && rank != 2 ? 0.1 : 0);
            for (int i = 0; i < PERIODS_KEPT; i++) {
                new.report.summary.recent[PERIOD_SHORT][i].calls = 0;
                new.report.summary.recent[PERIOD_LONG][i] =
                    (struct period){20 * PERIOD, in_graph ? 0 : 4, in_graph || rank == 2 ? 0 : 2 * PERIOD};
            }
            add(new);
        }
        judge();
        assert_has(output_of(print_text), "rank 2 (node1, pid 1002) is a straggler: the others wait for it 10% of");
        assert_has(printed, in_graph ? "of the time\n" : "of the time, 800 ms a call\n");
    }
}

TEST(a_slow_link_is_named_unless_all_are_alike)
{
    for (int all_alike = 0; all_alike < 2; all_alike++, reset(NULL)) {
        for (int rank = 0; rank < 4; rank++) {
            struct made_report new = made(WORLD, rank, 4, rank, 0.9);
            struct link_period each = {0, 1600000, all_alike || rank == 2 ? PERIOD / 2 : PERIOD / 100};
            new.report.summary.links[new.report.summary.nlinks++] =
                (struct link_summary){(rank + 3) % 4, .recent = {each, each}};
            add(new);
        }
        const struct seen_comm *world = judge();
        assert_int_equal(world->findings.nstragglers, 0);
        assert_int_equal(world->findings.nslow_links, !all_alike);
        assert_string_equal(world->verdict, all_alike ? "no rank or link is holding it up"
                                                      : "the link from rank 1 (node0, pid 1001) to rank 2 (node1, pid "
                                                        "1002) is slow: it delivers 2 MB/s");
    }
}

/* Process 2 is late in the world only because it waits for process 3 in a pair. */
TEST(verdicts_follow_waits_across_communicators)
{
    for (int rank = 0; rank < 4; rank++)
        add(rank == 2 || rank == 3 ? made(WORLD, rank, 4, rank, 0) : waiting(made(WORLD, rank, 4, rank, 0), 9));
    add(waiting(made(PAIR, 0, 2, 2, 0), 8));
    add(made(PAIR, 1, 2, 3, 0));
    assert_string_equal(judge()->verdict,
                        "communicator \"world\" has waited 9.0 s for rank 3 (node1, pid 1003), which is idle");
    reset(NULL);

    for (int rank = 0; rank < 4; rank++)
        add(made(WORLD, rank, 4, rank, 0));
    add(waiting(made(PAIR, 0, 2, 0, 0), 9));
    add(made(PAIR, 1, 2, 2, 0));
    add(waiting(made(PAIR + 1, 1, 2, 2, 0), 8));
    add(made(PAIR + 1, 0, 2, 3, 0));
    assert_string_equal(judge()->verdict,
                        "communicator \"pair\" has waited 9.0 s, by way of \"pair\", for rank 3 (node1, "
                        "pid 1003), which is idle");
    reset(NULL);

    for (int rank = 0; rank < 4; rank++)
        add(made(WORLD, rank, 4, rank, 0));
    add(made(PAIR, 0, 2, 0, 0.45));
    add(made(PAIR, 1, 2, 2, 0));
    add(made(PAIR + 1, 1, 2, 2, 0.4));
    add(made(PAIR + 1, 0, 2, 3, 0));
    assert_int_equal(judge()->culprit->global_rank, 3);
}

TEST(a_thousand_ranks_fit_a_screen)
{
    for (int rank = 0; rank < 1000; rank++) {
        add(rank == 777 ? made(WORLD, rank, 1000, rank, 0) : waiting(made(WORLD, rank, 1000, rank, 0), 5));
        add(made(PAIR + rank / 8, rank % 8, 8, rank, 0));
    }
    judge();
    assert_has(output_of(print_text),
               "1000 ranks, stalled: communicator \"world\" has waited 5.0 s for rank 777 (node388");
    assert_has(printed, "ranks: 1 idle, 999 waiting\n");
    assert_has(printed, "125 more communicators");
    int lines = 0;
    for (const char *at = printed; *at; at++)
        lines += *at == '\n';
    assert_in_range(lines, 5, 24);
}

TEST(names_stay_text)
{
    struct made_report new = made(WORLD, 0, 2, 0, 0);
    strcpy(new.report.label.name, "\"} 1\n\\\033[2J\xc2\x9b\xc3\xa9\xe2\x82");
    add(new);
    judge();
    assert_has(output_of(print_text), "\"\"} 1 \\?[2J?\xc3\xa9??\"");
    assert_has(output_of(status_print_prometheus), ",name=\"\\\"} 1\\n\\\\\033[2J\xc2\x9b\xc3\xa9??\"} 2\n");
    json_t *document = json_loads(output_of(status_print_json), 0, NULL);
    const char *name, *second;
    int version;
    assert_int_equal(json_unpack(document, "{si s[{ss s[!] s[{}{ss}]}]}", "version", &version, "communicators", "name",
                                 &name, "stragglers", "ranks", "state", &second),
                     0);
    assert_int_equal(version, 1);
    assert_string_equal(name, "\"} 1\n\\\033[2J\xc2\x9b\xc3\xa9??");
    assert_string_equal(second, "silent");
    json_decref(document);
}

TEST(unsound_reports_are_dropped)
{
    struct made_report reports[] = {made(WORLD, 2, 2, 0, 0), made(WORLD, 0, INT32_MAX, 0, 0), made(WORLD, 0, 2, 0, 0),
                                    made(WORLD, 0, 2, 0, 0), made(WORLD, 0, 2, 0, 0)};
    reports[2].report.summary.nlinks = SUMMARY_LINKS + 1;
    reports[3].report.summary.links[reports[3].report.summary.nlinks++].peer = 2;
    reports[4].snapshot.nentries = 9;
    for (size_t i = 0; i < COUNT_OF(reports); i++)
        assert_null(status_add(&status, &reports[i], sizeof *reports));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_teardown(a_late_rank_is_named_and_an_even_job_names_nobody, reset),
        cmocka_unit_test_teardown(one_hiccup_or_no_part_in_the_calls_names_nobody, reset),
        cmocka_unit_test_teardown(long_steps_and_graphs_are_judged_too, reset),
        cmocka_unit_test_teardown(a_slow_link_is_named_unless_all_are_alike, reset),
        cmocka_unit_test_teardown(verdicts_follow_waits_across_communicators, reset),
        cmocka_unit_test_teardown(a_thousand_ranks_fit_a_screen, reset),
        cmocka_unit_test_teardown(names_stay_text, reset),
        cmocka_unit_test_teardown(unsound_reports_are_dropped, reset),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
