#include "results.h"
#include "options.h"
#include <math.h>
#include <stdlib.h>

static int compare_doubles(const void *left, const void *right)
{
    double a = *(const double *)left, b = *(const double *)right;
    return (a > b) - (a < b);
}

/* By nearest rank. */
static double percentile(const double *sorted, size_t count, size_t percent)
{
    return sorted[divide_up(count * percent, 100) - 1];
}

struct spread spread_of(const struct measurement *half)
{
    size_t count = options.iterations - options.skipped_iterations;
    double *times = allocate(count, sizeof *times), mean = 0, variance = 0;
    for (size_t i = 0; i < count; i++) {
        times[i] = half->iteration_seconds[options.skipped_iterations + i] * 1e6;
        mean += times[i] / (double)count;
    }
    for (size_t i = 0; i < count; i++)
        variance += (times[i] - mean) * (times[i] - mean) / (double)count;
    qsort(times, count, sizeof *times, compare_doubles);
    struct spread spread = {.min = times[0],
                            .max = times[count - 1],
                            .mean = mean,
                            .p50 = percentile(times, count, 50),
                            .p95 = percentile(times, count, 95),
                            .p99 = percentile(times, count, 99),
                            .deviation = sqrt(variance),
                            .variation_percent = mean > 0 ? 100 * sqrt(variance) / mean : 0};
    free(times);
    return spread;
}

size_t row_bytes(const struct row *row)
{
    return row->test.total_count * element_bytes((enum element)row->test.type);
}

const char *row_op(const struct row *row)
{
    return row->test.op == NO_REDUCTION ? collective->op_column : op_names[row->test.op];
}

double reported_microseconds(const struct measurement *half)
{
    return 1e6 * (options.cpu_time ? half->cpu_seconds : half->seconds);
}

void format_now(char text[static 32])
{
    time_t now = time(NULL);
    struct tm local;
    strftime(text, 32, "%Y-%m-%d %H:%M:%S", localtime_r(&now, &local));
}
