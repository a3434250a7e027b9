/* The table of nccl-tests, column for column, since people's scripts read it. */
#include "common/library.h"
#include "options.h"
#include "results.h"
#include <inttypes.h>
#include <stdio.h>

static bool shows(bool in_place)
{
    return options.only_out_of_place != in_place;
}

static void print_titles(const char *const titles[static 17])
{
    printf("# %10s  %12s  %8s  %6s  %6s", titles[0], titles[1], titles[2], titles[3], titles[4]);
    for (int in_place = 0; in_place < 2; in_place++) {
        if (shows(in_place))
            printf("  %7s  %6s  %6s  %6s", titles[5], titles[6], titles[7], titles[8]);
        if (shows(in_place) && options.per_iteration)
            printf("  %7s  %7s  %7s  %7s", titles[9], titles[10], titles[11], titles[12]);
    }
    if (options.algorithms)
        printf("  %12s  %8s  %9s", titles[13], titles[14], titles[15]);
    printf("%*s\n", options.timestamps ? 21 : 0, options.timestamps ? titles[16] : "");
}

void table_begin(const struct setup *setup)
{
    bool multiplies = options.step_factor > 1;
    printf("# tutti perf suite %s nccl-headers=%d nccl-library=%d\n", TUTTI_VERSION, NCCL_VERSION_CODE,
           library.version);
    printf("# Collective test starting: %s\n", collective->name);
    printf("# Library: %s (%s)\n", library.name, library.path);
    printf(
        "# nThread %ld nGpus %ld minBytes %zu maxBytes %zu step: %zu(%s) warmup iters: %ld iters: %ld agg iters: %ld "
        "validation: %ld graph: %ld unalign: %ld\n",
        options.threads, options.ranks_per_thread, options.min_bytes, options.max_bytes,
        multiplies ? (size_t)options.step_factor : options.step_bytes, multiplies ? "factor" : "bytes", options.warmups,
        options.iterations, options.aggregated, options.checks, options.graph_launches, options.unalign);
    puts("#\n# Using devices");
    for (const struct rank_description *rank = setup->ranks; rank < setup->ranks + setup->nranks; rank++)
        printf("#  Rank %2d Group %2d Pid %6d on %10s device %2d [%s] %s\n", rank->rank, rank->group, rank->pid,
               rank->host, rank->ordinal, rank->bus_id, rank->name);

    int indent = options.per_iteration ? 18 : 0;
    printf("#\n#%49s", "");
    for (int in_place = 0; in_place < 2; in_place++)
        if (shows(in_place))
            printf("%*s%*s", 23 + indent, in_place ? "in-place" : "out-of-place", 10 + indent, "");
    putchar('\n');
    print_titles((const char *[]){"size", "count", "type", "redop", "root", options.cpu_time ? "cputime" : "time",
                                  "algbw", "busbw", "#wrong", "i_min", "i_max", "i_p99", "i_cv%", "algo", "proto",
                                  "nchannels", "timestamp"});
    print_titles((const char *[]){"(B)", "(elements)", "", "", "", "(us)", "(GB/s)", "(GB/s)", "", "(us)", "(us)",
                                  "(us)", "(%)", "", "", "", ""});
    fflush(stdout);
}

/* With as many decimals, up to two, as fit. A wider number pushes the line out and keeps its digits. */
static void print_number(double value, int width)
{
    int decimals = 2;
    while (decimals > 0 && snprintf(NULL, 0, "%.*f", decimals, value) > width)
        decimals--;
    printf("  %*.*f", width, decimals, value);
}

static void print_half(const struct measurement *half)
{
    print_number(reported_microseconds(half), 7);
    print_number(half->algorithm_bandwidth, 6);
    print_number(half->bus_bandwidth, 6);
    if (half->checked)
        printf("  %6" PRIu64, half->wrong);
    else
        printf("  %6s", "N/A");
    if (options.per_iteration) {
        struct spread spread = spread_of(half);
        print_number(spread.min, 7);
        print_number(spread.max, 7);
        print_number(spread.p99, 7);
        print_number(spread.variation_percent, 7);
    }
}

/* A line is written whole, so that the library's log cannot land inside it. */
void table_add(const struct row *row)
{
    flockfile(stdout);
    printf("%12zu  %12zu  %8s  %6s  %6d", row_bytes(row), row->test.count, type_names[row->test.type], row_op(row),
           row->test.root);
    for (int in_place = 0; in_place < 2; in_place++)
        if (row->halves[in_place].taken)
            print_half(&row->halves[in_place]);
    if (row->algorithm)
        printf("  %12s  %8s  %9d", row->algorithm, row->protocol, row->channels);
    else if (options.algorithms)
        printf("  %12s  %8s  %9s", "N/A", "N/A", "N/A");
    char now[32];
    format_now(now);
    printf("%*s\n", options.timestamps ? 21 : 0, options.timestamps ? now : "");
    fflush(stdout);
    funlockfile(stdout);
}

void table_end(const struct verdict *verdict)
{
    if (options.memory_report)
        printf("# %-20s : initialization %.1f MiB, buffers %.1f MiB, collectives %.1f MiB\n", "Memory usage",
               (double)verdict->init_bytes / MIB, (double)verdict->buffer_bytes / MIB,
               (double)verdict->collective_bytes / MIB);
    printf("# %-20s : %ld %s\n", "Out of bounds values", verdict->failed_measurements,
           verdict->failed_measurements ? "FAILED" : "OK");
    printf("# %-20s : %g %s\n", "Avg bus bandwidth", verdict->bus_bandwidth,
           options.min_bandwidth < 0 ? ""
           : verdict->too_slow       ? "FAILED"
                                     : "OK");
    printf("#\n# Collective test concluded: %s\n", collective->name);
    if (fflush(stdout) || ferror(stdout))
        die("cannot write to standard output: %m");
}
