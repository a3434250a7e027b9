#include "traffic.h"
#include "common/tool.h"
#include "options.h"
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define PREFIX "NCCL_TESTS_ALLTOALLV_"

static double spread = 1;
static size_t *matrix; /* nranks by nranks, or NULL */
static bool summary;

static double number_from(const char *name, double preset, double max)
{
    return variable(name) ? parse_number(name, variable(name), 0, max) : preset;
}

/* A larger matrix is cut to the job's size. */
static void read_matrix(const char *path, int nranks)
{
    double scale = number_from(PREFIX "MATRIX_SCALE", 1, 1e12);
    FILE *file = fopen(path, "re");
    if (!file)
        die_usage("cannot open the traffic matrix %s: %m", path);
    matrix = allocate((size_t)nranks * nranks, sizeof *matrix);
    char *line = NULL;
    size_t capacity = 0;
    int row = 0;
    for (int number = 1; row < nranks && getline(&line, &capacity, file) > 0; number++) {
        char *what = text_of("line %d of %s", number, path), *rest = line;
        int column = 0;
        for (const char *word; column < nranks && (word = strtok_r(rest, " \t\r\n", &rest)); column++) {
            double bytes = parse_number(what, word, 0, 1e15) * scale;
            matrix[row * nranks + column] = (size_t)MIN(bytes, 1e13) / 16 * 16;
        }
        if (column && column < nranks)
            die_usage("%s has %d numbers, and the job has %d ranks", what, column, nranks);
        row += column > 0;
        free(what);
    }
    if (row < nranks)
        die_usage("the traffic matrix %s has %d rows, and the job has %d ranks", path, row, nranks);
    free(line);
    fclose(file);
}

void traffic_load(int nranks)
{
    spread = number_from(PREFIX "SPREAD", 1, 1);
    summary = number_from(PREFIX "PRINT_SUMMARY", 0, 1);
    if (!variable(PREFIX "MATRIX_FILE"))
        return;
    read_matrix(variable(PREFIX "MATRIX_FILE"), nranks);
    size_t needed = traffic_busiest(nranks, 0);
    if (options.min_bytes != options.max_bytes || options.max_bytes < needed)
        die_usage("with this traffic matrix, -b and -e must be equal and at least %zu", needed);
}

size_t traffic_bytes(int from, int to, int nranks, size_t total)
{
    if (matrix)
        return matrix[from * nranks + to];
    int distance = (to - from + nranks) % nranks;
    double even = (double)total / nranks;
    double weighted = nranks > 1 ? 2 * even * distance / (nranks - 1) : even;
    return (size_t)((1 - spread) * even + spread * weighted) / 16 * 16;
}

static size_t busier_way(int rank, int nranks, size_t total, size_t *sent, size_t *received)
{
    *sent = *received = 0;
    for (int peer = 0; peer < nranks; peer++) {
        *sent += traffic_bytes(rank, peer, nranks, total);
        *received += traffic_bytes(peer, rank, nranks, total);
    }
    return MAX(*sent, *received);
}

size_t traffic_busiest(int nranks, size_t total)
{
    size_t most = 0, sent, received;
    for (int rank = 0; rank < (matrix ? nranks : 1); rank++) {
        size_t bytes = busier_way(rank, nranks, total, &sent, &received);
        most = MAX(most, bytes);
    }
    return most;
}

void traffic_print_summary(int nranks, size_t total, double seconds)
{
    for (int rank = 0; summary && rank < nranks; rank++) {
        size_t sent, received;
        double bandwidth = (double)busier_way(rank, nranks, total, &sent, &received) / 1e9 / seconds;
        printf("#   rank=%d send_bytes=%zu recv_bytes=%zu alg_bw=%.2f bus_bw=%.2f\n", rank, sent, received, bandwidth,
               bandwidth * (nranks - 1) / nranks);
    }
}
