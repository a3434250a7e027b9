/* Results in files: a JSON document with nccl-tests' keys, and flat records with rccl-tests', as JSON or CSV.
 * Both are written row by row, so a run that fails leaves what it had measured. */
#include "common/library.h"
#include "options.h"
#include "results.h"
#include <errno.h>
#include <inttypes.h>
#include <jansson.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

/* Ours, and that of the nccl-tests layout which the document follows. */
enum { FORMAT_VERSION = 1, NCCL_TESTS_FORMAT = 3 };

/* The titles of a record's fields, in order. */
static const char csv_header[] =
    "numCycle,collective,ranks,rankspernode,gpusperrank,size,type,redop,inplace,time,algbw,"
    "busbw,#wrong,nodes,count,root,groupsize,library,tutti_format\n";

static struct output {
    enum { DOCUMENT, RECORDS_JSON, RECORDS_CSV } layout;
    char *path;
    FILE *file;
    long items;
} outputs[2];
static size_t noutputs;
static struct setup run;

static bool ends_with(const char *text, const char *suffix)
{
    size_t length = strlen(text);
    return length >= strlen(suffix) && strcasecmp(text + length - strlen(suffix), suffix) == 0;
}

void files_open(void)
{
    const char *path = options.output_file;
    if (path && !ends_with(path, ".json") && !ends_with(path, ".csv"))
        die_usage("-J takes a file whose name ends in .json or .csv, not \"%s\"", path);
    if (path) {
        /* As in nccl-tests, an earlier result is kept and the new one gets a number. */
        struct output *output = &outputs[noutputs++];
        *output = (struct output){ends_with(path, ".csv") ? RECORDS_CSV : DOCUMENT, text_of("%s", path)};
        for (int number = 0; !(output->file = fopen(output->path, "wxe")) && errno == EEXIST; number++) {
            free(output->path);
            output->path = text_of("%s.%d", path, number);
        }
        if (!output->file)
            die("cannot create %s: %m", output->path);
    }
    if ((path = options.records_file)) {
        bool json = options.records_format == ALL ? ends_with(path, ".json") : options.records_format == FORMAT_JSON;
        struct output *output = &outputs[noutputs++];
        *output = (struct output){json ? RECORDS_JSON : RECORDS_CSV, text_of("%s", path), fopen(path, "we")};
        if (!output->file)
            die("cannot create %s: %m", path);
    }
    for (size_t i = 0; i < noutputs; i++)
        printf("# Writing results to %s\n", outputs[i].path);
}

/* Paths and arguments need not be UTF-8, as JSON must. */
static json_t *string_of(const char *text)
{
    json_t *string = json_string(text);
    return string ? string : json_string("(not UTF-8)");
}

static void write_json(const struct output *output, json_t *value, size_t flags)
{
    if (json_dumpf(value, output->file, flags | JSON_REAL_PRECISION(9)))
        die("cannot write %s: %m", output->path);
    json_decref(value);
}

static void write_item(struct output *output, json_t *item)
{
    fputs(output->items++ ? ",\n" : "\n", output->file);
    write_json(output, item, 0);
}

/* Only what tunes the libraries: the rest of the environment may hold secrets. */
static json_t *settings_list(void)
{
    json_t *list = json_array();
    for (char **entry = environ; *entry; entry++)
        if ((!strncmp(*entry, "NCCL_", 5) || !strncmp(*entry, "RCCL_", 5) || !strncmp(*entry, "TUTTI_", 6)) &&
            !strstr(*entry, "KEY=") && !strstr(*entry, "PSK="))
            json_array_append_new(list, string_of(*entry));
    return list;
}

static json_t *configuration(void)
{
    json_t *devices = json_array();
    for (const struct rank_description *rank = run.ranks; rank < run.ranks + run.nranks; rank++)
        json_array_append_new(devices,
                              json_pack("{si si si so si ss so}", "rank", rank->rank, "group", rank->group, "pid",
                                        rank->pid, "hostname", string_of(rank->host), "device", rank->ordinal,
                                        "device_hex", rank->bus_id, "device_info", string_of(rank->name)));
    const struct {
        const char *key;
        json_int_t value;
    } numbers[] = {
        {"nthreads", options.threads},
        {"ngpus", options.ranks_per_thread},
        {"minimum_bytes", options.min_bytes},
        {"maximum_bytes", options.max_bytes},
        {options.step_factor > 1 ? "step_factor" : "step_bytes",
         options.step_factor > 1 ? options.step_factor : (json_int_t)options.step_bytes},
        {"warmup_iters", options.warmups},
        {"iterations", options.iterations},
        {"aggregated_iterations", options.aggregated},
        {"validation", options.checks},
        {"graph", options.graph_launches},
        {"per_iter_skip", options.skipped_iterations},
    };
    json_t *config =
        json_pack("{sb sb sb so}", "blocking_collectives", options.blocking != 0, "per_iter_timing",
                  options.per_iteration != 0, "parallel_init", options.parallel_init != 0, "devices", devices);
    for (size_t i = 0; i < COUNT_OF(numbers); i++)
        json_object_set_new(config, numbers[i].key, json_integer(numbers[i].value));
    return config;
}

static void begin_document(const struct output *output)
{
    char now[32];
    format_now(now);
    json_t *arguments = json_array();
    for (char **argument = run.arguments; *argument; argument++)
        json_array_append_new(arguments, string_of(*argument));
    fputc('{', output->file);
    write_json(output,
               json_pack("{si si ss so so ss so so si so}", "tutti_format", FORMAT_VERSION, "version",
                         NCCL_TESTS_FORMAT, "program", collective->name, "library", string_of(library.name),
                         "library_path", string_of(library.path), "start_time", now, "args", arguments, "env",
                         settings_list(), "nccl_version", library.version, "config", configuration()),
               JSON_EMBED);
    fputs(", \"results\": [", output->file);
}

void files_begin(const struct setup *setup)
{
    run = *setup;
    for (const struct output *output = outputs; output < outputs + noutputs; output++) {
        if (output->layout == DOCUMENT)
            begin_document(output);
        else
            fputs(output->layout == RECORDS_JSON ? "[" : csv_header, output->file);
    }
}

static json_t *wrong_of(const struct measurement *half)
{
    return half->checked ? json_integer((json_int_t)half->wrong) : json_null();
}

static json_t *iterations_of(const struct measurement *half)
{
    struct spread spread = spread_of(half);
    json_t *times = json_array();
    for (long i = 0; i < options.iterations; i++)
        json_array_append_new(times, json_real(half->iteration_seconds[i] * 1e6));
    return json_pack("{si sf sf sf sf sf sf sf sf so}", "skipped_iterations", (int)options.skipped_iterations, "min_us",
                     spread.min, "max_us", spread.max, "avg_us", spread.mean, "p50_us", spread.p50, "p95_us",
                     spread.p95, "p99_us", spread.p99, "stdev_us", spread.deviation, "cv_pct", spread.variation_percent,
                     "times_us", times);
}

static json_t *result_of(const struct row *row)
{
    static const char *const keys[2][2] = {{"out_of_place", "out_of_place_per_iter"},
                                           {"in_place", "in_place_per_iter"}};
    json_t *result =
        json_pack("{sI sI ss ss so si}", "size", (json_int_t)row_bytes(row), "count", (json_int_t)row->test.count,
                  "type", type_names[row->test.type], "redop", row_op(row), "root", json_sprintf("%6d", row->test.root),
                  "actual_iterations", (int)options.iterations);
    for (int in_place = 0; in_place < 2; in_place++) {
        const struct measurement *half = &row->halves[in_place];
        json_object_set_new(result, keys[in_place][0],
                            half->taken ? json_pack("{sf sf sf so}", options.cpu_time ? "cpu_time" : "time",
                                                    reported_microseconds(half), "alg_bw", half->algorithm_bandwidth,
                                                    "bus_bw", half->bus_bandwidth, "nwrong", wrong_of(half))
                                        : json_null());
        if (half->iteration_seconds)
            json_object_set_new(result, keys[in_place][1], iterations_of(half));
    }
    if (row->algorithm)
        json_object_update_new(result, json_pack("{ss ss si}", "algo", row->algorithm, "proto", row->protocol,
                                                 "nchannels", row->channels));
    return result;
}

static int count_hosts(void)
{
    int hosts = 0;
    for (int i = 0; i < run.nranks; i++) {
        int earlier = i - 1;
        while (earlier >= 0 && strcmp(run.ranks[earlier].host, run.ranks[i].host) != 0)
            earlier--;
        hosts += earlier < 0;
    }
    return MAX(hosts, 1);
}

/* In rccl-tests' records, a "rank" is a process. */
static json_t *record_of(const struct row *row, int in_place)
{
    const struct measurement *half = &row->halves[in_place];
    int hosts = count_hosts();
    json_t *wrong = half->checked ? json_sprintf("%" PRIu64, half->wrong) : json_string("N/A");
    return json_pack("{sI ss si si si sI ss ss si sf sf sf so si sI si si so si}", "numCycle", (json_int_t)row->cycle,
                     "name", collective->title, "ranks", run.processes, "ranksPerNode", run.processes / hosts,
                     "gpusPerRank", run.nranks / run.processes, "size", (json_int_t)row_bytes(row), "type",
                     type_names[row->test.type], "redop", row_op(row), "inPlace", in_place, "time", half->seconds * 1e6,
                     "algBw", half->algorithm_bandwidth, "busBw", half->bus_bandwidth, "wrong", wrong, "nodes", hosts,
                     "count", (json_int_t)row->test.count, "root", row->test.root, "groupSize", run.group_size,
                     "library", string_of(library.name), "tutti_format", FORMAT_VERSION);
}

/* Every text here is the suite's own, with no comma in it and no formula. */
static void write_csv(struct output *output, json_t *record)
{
    const char *key, *separator = "";
    json_t *value;
    json_object_foreach(record, key, value) {
        fputs(separator, output->file);
        separator = ",";
        if (json_is_string(value))
            fputs(json_string_value(value), output->file);
        else
            write_json(output, json_incref(value), JSON_ENCODE_ANY);
    }
    fputc('\n', output->file);
    json_decref(record);
}

void files_add(const struct row *row)
{
    for (struct output *output = outputs; output < outputs + noutputs; output++) {
        if (output->layout == DOCUMENT)
            write_item(output, result_of(row));
        for (int in_place = 0; output->layout != DOCUMENT && in_place < 2; in_place++)
            if (row->halves[in_place].taken)
                (output->layout == RECORDS_CSV ? write_csv : write_item)(output, record_of(row, in_place));
        if (fflush(output->file))
            die("cannot write %s: %m", output->path);
    }
}

static void end_document(const struct output *output, const struct verdict *verdict)
{
    char now[32];
    format_now(now);
    fputs("\n], ", output->file);
    write_json(output,
               json_pack("{s{sI sb} s{sf so} ss}", "out_of_bounds", "count", (json_int_t)verdict->failed_measurements,
                         "okay", !verdict->failed_measurements, "average_bus_bandwidth", "bandwidth",
                         verdict->bus_bandwidth, "okay",
                         options.min_bandwidth < 0 ? json_string("unchecked") : json_boolean(!verdict->too_slow),
                         "end_time", now),
               JSON_EMBED);
    fputs("}\n", output->file);
}

void files_end(const struct verdict *verdict)
{
    for (struct output *output = outputs; output < outputs + noutputs; output++) {
        if (output->layout == DOCUMENT)
            end_document(output, verdict);
        else if (output->layout == RECORDS_JSON)
            fputs("\n]\n", output->file);
        if (fclose(output->file))
            die("cannot write %s: %m", output->path);
        free(output->path);
    }
}
