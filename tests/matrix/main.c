#include "harness/runner.h"
#include "matrix/matrix.h"
#include <getopt.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const char usage[] =
    "usage: matrix_test [OPTION]...\n"
    "Checks calls against an independent reference. A LIST is separated by commas.\n"
    "  -n, --ranks LIST     rank counts, a job for each (2)\n"
    "  -l, --layout LIST    processes, threads, group (processes)\n"
    "  -d, --device LIST    host, cuda, hip, for rank 0, rank 1 and so on, repeating (host)\n"
    "  -H, --hosts N|LIST   pretend that there are N ranks a host, or give each rank's host, repeating\n"
    "  -s, --sweep WORD     smoke, quick, full, all, or huge for a count above 2^31 (quick)\n"
    "  -b, --min-bytes N    of a rank's largest buffer; K, M and G are binary (0)\n"
    "  -e, --max-bytes N    (256K)\n"
    "  -f, --forms LIST     allreduce allreducebias reduce reducescatter reducescatterv allgather allgatherv\n"
    "                       broadcast alltoall alltoallv gather scatter ring pairs chain\n"
    "  -t, --types LIST     int8 uint8 int32 uint32 int64 uint64 float16 float32 float64 bfloat16 e4m3 e5m2\n"
    "  -o, --ops LIST       sum prod max min avg premulsum and or xor\n"
    "  -T, --trials N[-M]   only these, of those that the other options give\n"
    "  -m, --memory WORD    plain, managed, pinned, alloc, registered, window (plain)\n"
    "  -i, --inputs WORD    exact; round-once, which needs float32 accumulation (the default where that is promised);\n"
    "                       ordered, which sets TUTTI_REPRODUCIBLE=1 and needs the bits of a fold in rank order\n"
    "  -g, --graph          capture the calls, and replay them twice on different data\n"
    "  -p, --path LIST      spin, turns, relay: the path that every GPU rank must take as processes, as threads and\n"
    "                       in a group. The last word repeats. Ranks with a GPU each must spin in place of turns.\n"
    "  -L, --logged TEXT    with --path, must be in each rank's log line about its path\n"
    "  -S, --host-streams\n"
    "  -r, --rank N --id-file PATH   be one rank of a job whose others are started likewise; PATH must be new\n"
    "  -u, --unforked       run a job of one process in this one, for a debugger\n"
    "  -D, --deadline S     for each job (120)\n"
    "  -j, --jobs N         at once (1)\n"
    "  -x, --seed N\n"
    "  -v, --verbose        name each trial as it is issued\n";

static const struct option options[] = {{"ranks", 1, 0, 'n'},     {"layout", 1, 0, 'l'},
                                        {"device", 1, 0, 'd'},    {"hosts", 1, 0, 'H'},
                                        {"sweep", 1, 0, 's'},     {"min-bytes", 1, 0, 'b'},
                                        {"max-bytes", 1, 0, 'e'}, {"forms", 1, 0, 'f'},
                                        {"types", 1, 0, 't'},     {"ops", 1, 0, 'o'},
                                        {"trials", 1, 0, 'T'},    {"memory", 1, 0, 'm'},
                                        {"inputs", 1, 0, 'i'},    {"graph", 0, 0, 'g'},
                                        {"path", 1, 0, 'p'},      {"logged", 1, 0, 'L'},
                                        {"jobs", 1, 0, 'j'},      {"host-streams", 0, 0, 'S'},
                                        {"rank", 1, 0, 'r'},      {"id-file", 1, 0, 'I'},
                                        {"unforked", 0, 0, 'u'},  {"deadline", 1, 0, 'D'},
                                        {"seed", 1, 0, 'x'},      {"verbose", 0, 0, 'v'},
                                        {"help", 0, 0, 'h'},      {0}};

__attribute__((noreturn)) static void refuse(const char *word)
{
    fprintf(stderr, "matrix_test: cannot make sense of \"%s\"; try --help\n", word);
    exit(2);
}

static size_t parse_number(const char *word)
{
    char *end;
    size_t number = strtoull(word, &end, 10);
    const char *units = "KMG", *unit = *end ? strchr(units, *end) : NULL;
    if (end == word || end[unit != NULL] || number > 1024 * GIB)
        refuse(word);
    return unit ? number << 10 * (unit - units + 1) : number;
}

static int parse_word(const char *word, const char *const *words, int count)
{
    for (int i = 0; i < count; i++)
        if (strcmp(word, words[i]) == 0)
            return i;
    refuse(word);
}

static unsigned parse_set(int option, char *list)
{
    const char *words[32];
    int count = option == 'f' ? FORMS : option == 't' ? NTYPES : option == 'o' ? OPERATIONS : AS_GROUP + 1;
    for (int i = 0; i < count; i++)
        words[i] = option == 'f'   ? form_name(i)
                   : option == 't' ? type_at(i, false)->name
                   : option == 'o' ? operation_name(i)
                                   : layout_name(i);
    unsigned set = 0;
    while (list)
        set |= 1u << parse_word(strsep(&list, ","), words, count);
    return set;
}

static void parse_matrix_option(int option, struct matrix *matrix)
{
    static const char *const sweeps[] = {"smoke", "quick", "full", "all", "huge"};
    static const char *const inputs[] = {"exact", "round-once", "ordered"};
    static const char *const memories[] = {"plain", "managed", "pinned", "alloc", "registered", "window"};
    static const char *const paths[] = {"spin", "turns", "relay"};
    switch (option) {
    case 'p':
        matrix->checks_path = true;
        for (enum layout layout = 0; layout <= AS_GROUP; layout++)
            matrix->paths[layout] = optarg ? (enum path)parse_word(strsep(&optarg, ","), paths, COUNT_OF(paths))
                                           : matrix->paths[layout - 1];
        if (optarg)
            refuse(optarg);
        break;
    case 'L':
        matrix->logged = optarg;
        break;
    case 's':
        matrix->sweep = parse_word(optarg, sweeps, COUNT_OF(sweeps));
        break;
    case 'b':
    case 'e':
        *(option == 'b' ? &matrix->min_bytes : &matrix->max_bytes) = parse_number(optarg);
        break;
    case 'f':
    case 't':
    case 'o':
        *(option == 'f'   ? &matrix->forms
          : option == 't' ? &matrix->types
                          : &matrix->operations) = parse_set(option, optarg);
        break;
    case 'T':
        matrix->first_trial = (int)parse_number(strsep(&optarg, "-"));
        matrix->last_trial = optarg ? (int)parse_number(optarg) : matrix->first_trial;
        break;
    case 'm': {
        int memory = parse_word(optarg, memories, COUNT_OF(memories));
        matrix->buffers = MIN(memory, BUFFER_MEM_ALLOC);
        matrix->memory = memory - matrix->buffers;
        break;
    }
    case 'i':
        matrix->inputs = parse_word(optarg, inputs, COUNT_OF(inputs));
        break;
    case 'x':
        matrix->seed = parse_number(optarg);
        break;
    case 'g':
    case 'v':
        *(option == 'g' ? &matrix->graph : &matrix->verbose) = true;
        break;
    default:
        fputs(usage, option == 'h' ? stdout : stderr);
        exit(option == 'h' ? 0 : 2);
    }
}

static bool parse_job_option(int option, struct job *job)
{
    switch (option) {
    case 'H':
        job->hosts = optarg;
        return true;
    case 'S':
        return job->host_streams = true;
    case 'u':
        return job->unforked = true;
    case 'r':
        job->only_rank = (int)parse_number(optarg);
        return true;
    case 'I':
        job->id_file = optarg;
        return true;
    default:
        return runner_option(option, optarg);
    }
}

/* Narrow floats round once within one machine, unless a plan runs there as it would between machines. */
static enum inputs default_inputs(const struct job *job)
{
    bool planned = getenv("TUTTI_ALGO") || getenv("NCCL_ALGO") || getenv("NCCL_SHM_DISABLE");
    return job->hosts || job->id_file || planned ? INPUTS_EXACT : INPUTS_ROUND_ONCE;
}

static void add_job(struct job *job, struct matrix *matrix)
{
    matrix_list_trials(matrix, job->nranks);
    REQUIRE(NULL, matrix->ntrials > 0, "these options leave no trial");
    char name[64];
    snprintf(name, sizeof name, "%d trials%s", matrix->ntrials, matrix->graph ? " in graphs" : "");
    runner_add(&(struct test_case){name, *job, ON_ANY, matrix->checks_path ? matrix_run_on_path : NULL});
    free(matrix->trials);
}

int main(int argc, char **argv)
{
    const enum inputs unset = INPUTS_ORDERED + 1;
    struct matrix matrix = {.sweep = SWEEP_QUICK,
                            .max_bytes = 256 * KIB,
                            .types = ~0u,
                            .operations = ~0u,
                            .last_trial = INT_MAX,
                            .inputs = unset};
    struct job job = {.seconds = 120, .body = matrix_run, .context = &matrix};
    char *rank_counts = (char[]){"2"};
    unsigned layouts = 1u << AS_PROCESSES;
    const char *letters = RUNNER_OPTIONS "n:l:H:s:b:e:f:t:o:T:m:i:gp:L:Sr:ux:vh";
    for (int option; (option = getopt_long(argc, argv, letters, options, 0)) != -1;) {
        if (option == 'n')
            rank_counts = optarg;
        else if (option == 'l')
            layouts = parse_set(option, optarg);
        else if (!parse_job_option(option, &job))
            parse_matrix_option(option, &matrix);
    }
    if (optind < argc)
        refuse(argv[optind]);
    REQUIRE(NULL, matrix.checks_path ? !job.unforked && !job.id_file : !matrix.logged,
            "--logged needs --path, which goes with neither --unforked nor --id-file");
    if (!matrix.forms)
        matrix.forms = matrix.sweep == SWEEP_HUGE ? 1u << ALL_REDUCE | 1u << BROADCAST : ~0u;
    if (matrix.inputs == unset)
        matrix.inputs = default_inputs(&job);
    if (matrix.inputs == INPUTS_ORDERED)
        setenv("TUTTI_REPRODUCIBLE", "1", 1);

    while (rank_counts) {
        const char *word = strsep(&rank_counts, ",");
        if (parse_number(word) < 1 || parse_number(word) > HARNESS_MAX_RANKS)
            refuse(word);
        job.nranks = (int)parse_number(word);
        for (job.layout = 0; job.layout <= AS_GROUP; job.layout++)
            if (layouts >> job.layout & 1)
                add_job(&job, &matrix);
    }
    return runner_finish();
}
