#include "options.h"
#include "common/tool.h"
#include <errno.h>
#include <getopt.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

const char *const type_names[] = {"int8",  "uint8",  "int32",    "uint32", "int64",  "uint64", "half",
                                  "float", "double", "bfloat16", "f8e4m3", "f8e5m2", NULL};
const char *const op_names[] = {"sum", "prod", "max", "min", "avg", "mulsum", "sum8", "norm", NULL};
static const char *const memory_names[] = {"coarse", "fine", "host", "managed", NULL};
static const char *const format_names[] = {"csv", "json", NULL};

struct options options = {.only_out_of_place = ALL, .records_format = ALL, .first_gpu = -1, .min_bandwidth = -1};
static char split_operator = '&';
static long split_operand;

enum { LIB = 256, MANY = 100000000 };

struct flag {
    int letter;
    const char *name, *preset, *help;
    long *integer, min, max;
    const char *const *words; /* instead of a range */
    bool takes_all;
    size_t *bytes;
    const char **text;
};

#define RANGE(field, low, high) .integer = &options.field, .min = (low), .max = (high)
#define SWITCH(field) RANGE(field, 0, 1)
#define WORDS(field, list) .integer = &options.field, .words = (list)

static const struct flag flags[] = {
    {LIB, "lib", NULL, "the library to measure, in place of Tutti", .text = &options.library},
    {'t', "nthreads", "1", "threads in each process", RANGE(threads, 1, 1024)},
    {'g', "ngpus", "1", "ranks that each thread drives", RANGE(ranks_per_thread, 1, 1024)},
    {'p', "parallel_init", "0", "1: each thread creates its own communicators", SWITCH(parallel_init)},
    {'b', "minbytes", "32M", "the first size", .bytes = &options.min_bytes},
    {'e', "maxbytes", "32M", "the last size", .bytes = &options.max_bytes},
    {'i', "stepbytes", "1M", "added from one size to the next", .bytes = &options.step_bytes},
    {'f', "stepfactor", "1", "above 1, multiplies the size instead", RANGE(step_factor, 0, 1 << 20)},
    {'o', "op", "sum", "sum, prod, max, min, avg, mulsum or all; sum8 is compressed, and norm fused with RMSNorm",
     WORDS(op, op_names), .takes_all = true},
    {'d', "datatype", "float", "[u]int8, [u]int32, [u]int64, half, float, double, bfloat16, f8e4m3, f8e5m2 or all",
     WORDS(type, type_names), .takes_all = true},
    {'r', "root", "0", "a rank, or all", RANGE(root, ALL, INT_MAX), .takes_all = true},
    {'n', "iters", "20", "timed iterations", RANGE(iterations, 1, MANY)},
    {'w', "warmup_iters", "1", "untimed iterations at each size, before the sweep", RANGE(warmups, 0, MANY)},
    {'m', "agg_iters", "1", "calls in the group of one iteration", RANGE(aggregated, 1, 1 << 20)},
    {'N', "run_cycles", "1", "sweeps; 0 goes on for ever", RANGE(cycles, 0, MANY)},
    {'c', "check", "1", "checked calls after the timed ones", RANGE(checks, 0, MANY)},
    {'T', "timeout", "0", "fail if one measurement takes more seconds than this", RANGE(timeout, 0, MANY)},
    {'z', "blocking", "0", "after each iteration, wait (2), or wait and meet: timed (1) or not (3)",
     RANGE(blocking, 0, 3)},
    {'y', "stream_null", "0", "1: use the NULL stream", SWITCH(null_stream)},
    {'G', "cudagraph", "0", "capture the iterations in a graph, and launch it this often",
     RANGE(graph_launches, 0, MANY)},
    {'R', "local_register", "0", "register the buffers (1), or make them windows (2)", RANGE(registration, 0, 2)},
    {'u', "unalign", "0", "offset the buffers by this many elements", RANGE(unalign, 0, 1 << 20)},
    {'x', "cta_policy", "0", "the communicator's CTAPolicy", RANGE(cta_policy, 0, 2)},
    {'D', "device_implementation", "0", "1: all-reduce by a kernel on the device API; needs -R 2",
     SWITCH(device_kernel)},
    {'V', "device_cta_count", "16", "that kernel's thread blocks", RANGE(device_blocks, 1, 127)},
    {'a', "average", "1", "the time of rank 0 (0), or the mean (1), least (2) or greatest (3)", RANGE(average, 0, 3)},
    {'C', "report_cputime", "0", "1: report the time to make the calls, not to finish them", SWITCH(cpu_time)},
    {'S', "report_timestamps", "0", "1: end each line with the time of day", SWITCH(timestamps)},
    {'M', "memory", "0", "1: report the memory used", SWITCH(memory_report)},
    {'I', "per_iter_timing", "0", "1: add the spread of the iterations' times", SWITCH(per_iteration)},
    {'K', "per_iter_skip", "0", "iterations left out of that spread", RANGE(skipped_iterations, 0, MANY)},
    {'A', "output_algo_proto_channels", "0", "1: add the algorithm, protocol and channels", SWITCH(algorithms)},
    {'J', "output_file", NULL, "also write FILE.json, in nccl-tests' layout, or FILE.csv",
     .text = &options.output_file},
    {'X', "rccl_output_file", NULL, "also write records, in rccl-tests' layout", .text = &options.records_file},
    {'Z', "rccl_output_format", NULL, "csv or json, for -X", WORDS(records_format, format_names)},
    {'Y', "memory_type", "coarse", "GPU buffers are coarse, fine, host or managed", WORDS(memory_type, memory_names)},
    {'U', "cumask", NULL, "AMD: the compute units to use, as up to four hexadecimal words, with commas",
     .text = &options.cu_mask_text},
    {'O', "out_of_place", NULL, "only in place (0), or only out of place (1)", SWITCH(only_out_of_place)},
    {'q', "delay_inout_place", "10", "microseconds between the two", RANGE(delay, 0, MANY)},
    {'F', "cache_flush", "0", "AMD: flush the instruction cache at every Nth iteration", RANGE(cache_flush, 0, MANY)},
    {'E', "rotating_tensor", "0", "1: alternate between buffers 192 MiB apart", SWITCH(rotate)},
};

static long parse_word(const struct flag *flag, const char *what, const char *text)
{
    static const char *const synonyms[][2] = {{"fp8_e4m3", "f8e4m3"}, {"fp8_e5m2", "f8e5m2"}, {"bf16", "bfloat16"},
                                              {"float16", "half"},    {"float32", "float"},   {"float64", "double"}};
    const char *word = text;
    for (size_t i = 0; i < COUNT_OF(synonyms); i++)
        if (strcasecmp(text, synonyms[i][0]) == 0)
            word = synonyms[i][1];
    for (long i = 0; flag->words[i]; i++)
        if (strcasecmp(word, flag->words[i]) == 0)
            return i;
    die_usage("%s does not take \"%s\": %s", what, text, flag->help);
}

static void set_flag(const struct flag *flag, const char *text)
{
    char what[64];
    snprintf(what, sizeof what, "-%c (--%s)", flag->letter, flag->name);
    if (flag->text)
        *flag->text = text;
    else if (flag->bytes)
        *flag->bytes = parse_bytes(what, text);
    else if (flag->takes_all && strcasecmp(text, "all") == 0)
        *flag->integer = ALL;
    else if (flag->words)
        *flag->integer = parse_word(flag, what, text);
    else
        *flag->integer = parse_integer(what, text, flag->min, flag->max);
}

static void print_help(void)
{
    printf("Usage: %s [FLAG VALUE]...\n\n"
           "Checks and times one collective. Start several processes with `tutti run`, mpirun, srun or torchrun.\n\n",
           program_invocation_short_name);
    for (const struct flag *flag = flags; flag < flags + COUNT_OF(flags); flag++) {
        printf(flag->letter == LIB ? "      " : "  -%c, ", flag->letter);
        printf("--%-27s %s", flag->name, flag->help);
        printf(flag->preset ? " [%s]\n" : "\n", flag->preset);
    }
}

static long parse_operand(const char *name, const char *text)
{
    text += strspn(text, " ");
    if (strncasecmp(text, "0b", 2) == 0 && text[2] && !text[2 + strspn(text + 2, "01")])
        return strtol(text + 2, NULL, 2) & INT_MAX;
    return parse_integer(name, text, split_operator == '%' || split_operator == '/', INT_MAX);
}

static long parse_mask(const char *text)
{
    char *end;
    unsigned long mask = strtoul(text, &end, 16);
    if (end == text || end[strspn(end, " ")])
        die_usage("NCCL_TESTS_SPLIT_MASK takes a hexadecimal number, not \"%s\"", text);
    return (long)(mask & INT_MAX);
}

static void parse_split(const char *text)
{
    static const char *const names[] = {"AND", "OR", "MOD", "DIV"};
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        split_operator = "&|%/"[i];
        size_t length = *text == split_operator ? 1 : strlen(names[i]);
        if (*text == split_operator || strncasecmp(text, names[i], length) == 0) {
            split_operand = parse_operand("NCCL_TESTS_SPLIT", text + length);
            return;
        }
    }
    die_usage("NCCL_TESTS_SPLIT takes AND, OR, MOD or DIV and a number, not \"%s\"", text);
}

static void read_variables(void)
{
    const char *text;
    if ((text = variable("NCCL_TESTS_DEVICE")))
        options.first_gpu = parse_integer("NCCL_TESTS_DEVICE", text, -1, 1 << 20);
    if ((text = variable("NCCL_TESTS_MIN_BW")))
        options.min_bandwidth = parse_number("NCCL_TESTS_MIN_BW", text, 0, 1e9);
    if ((text = variable("NCCL_TESTS_SPLIT_MASK")))
        split_operand = parse_mask(text);
    else if ((text = variable("NCCL_TESTS_SPLIT")))
        parse_split(text);
}

static void parse_cu_mask(const char *text)
{
    const char *word = text;
    for (size_t i = 0; i < COUNT_OF(options.cu_mask); i++) {
        char *end;
        unsigned long value = strtoul(word, &end, 16);
        if (end == word || value > UINT32_MAX || (*end && *end != ','))
            break;
        options.cu_mask[i] = value;
        if (!*end)
            return;
        word = end + 1;
    }
    die_usage("-U takes up to four hexadecimal words, such as ffff,0,0,0, not \"%s\"", text);
}

static void refuse_conflicts(void)
{
    if (options.min_bytes > options.max_bytes)
        die_usage("the first size (-b, %zu) is above the last (-e, %zu)", options.min_bytes, options.max_bytes);
    if (!options.step_bytes && options.step_factor < 2 && options.min_bytes < options.max_bytes)
        die_usage("the size would never grow: give -i above 0, or -f above 1");
    if (options.threads * options.ranks_per_thread > 1024)
        die_usage("-t times -g may be at most 1024");
    if (options.per_iteration && (options.skipped_iterations >= options.iterations || options.iterations > 100000))
        die_usage("-I needs more iterations (-n) than -K skips, and at most 100000");
    if (options.graph_launches && (options.per_iteration || options.blocking || options.null_stream))
        die_usage("-G cannot go with -I, -z or -y: a capture has no waits, and needs a stream");
    if (options.device_kernel && options.registration != REGISTER_WINDOW)
        die_usage("-D needs windows: add -R 2");
    if (options.registration == REGISTER_WINDOW && options.memory_type != MEMORY_TYPE_COARSE)
        die_usage("-R 2 takes its memory from ncclMemAlloc, so it cannot go with -Y");
    if (options.records_format != ALL && !options.records_file)
        die_usage("-Z needs a file: add -X");
}

void options_parse(int argc, char **argv)
{
    /* The second is an older name in rccl-tests. */
    struct option long_flags[COUNT_OF(flags) + 3] = {{"help", no_argument, NULL, 'h'},
                                                     {"output_format", required_argument, NULL, 'Z'}};
    char letters[2 * COUNT_OF(flags) + 2] = "h", *end = letters + 1;
    for (size_t i = 0; i < COUNT_OF(flags); i++) {
        long_flags[i + 2] = (struct option){flags[i].name, required_argument, NULL, flags[i].letter};
        if (flags[i].letter != LIB) {
            *end++ = (char)flags[i].letter;
            *end++ = ':';
        }
        if (flags[i].preset)
            set_flag(&flags[i], flags[i].preset);
    }
    for (int letter; (letter = getopt_long(argc, argv, letters, long_flags, NULL)) != -1;) {
        if (letter == '?')
            die_usage("--help lists the flags");
        if (letter == 'h') {
            print_help();
            exit(0);
        }
        for (size_t i = 0; i < COUNT_OF(flags); i++)
            if (flags[i].letter == letter)
                set_flag(&flags[i], optarg);
    }
    if (optind < argc)
        die_usage("\"%s\" belongs to no flag. --help lists them", argv[optind]);
    if (options.cu_mask_text)
        parse_cu_mask(options.cu_mask_text);
    /* Where rccl-tests had --output_format, its --output_file was the file of records. */
    if (options.records_format != ALL && !options.records_file) {
        options.records_file = options.output_file;
        options.output_file = NULL;
    }
    read_variables();
    refuse_conflicts();
}

uint64_t options_hash(void)
{
    uint64_t hash = hash_mix(split_operator, split_operand);
    for (const struct flag *flag = flags; flag < flags + COUNT_OF(flags); flag++)
        if (!flag->text && !strchr("YZ", flag->letter))
            hash = hash_mix(hash, flag->bytes ? *flag->bytes : (uint64_t)*flag->integer);
    return hash;
}

int options_group_of(int process)
{
    switch (split_operator) {
    case '|':
        return process | split_operand;
    case '%':
        return process % split_operand;
    case '/':
        return process / split_operand;
    default:
        return process & split_operand;
    }
}
