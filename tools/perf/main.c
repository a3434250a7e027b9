/* The perf programs: sets up a job, sweeps its types, operators, roots and sizes, and gives a verdict. */
#include "check.h"
#include "common/job.h"
#include "common/library.h"
#include "options.h"
#include "ranks.h"
#include "results.h"
#include "support.h"
#include "traffic.h"
#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static const struct launch_state *job;
static ncclUniqueId id;
static struct verdict verdict;
static long measurements;
static int64_t memory_at_start, memory_connected;

static void ask_for_algorithm(struct row *row, const struct rank *rank)
{
    int algorithm, protocol;
    if (!options.algorithms || collective->rccl_function < 0 ||
        library.rcclGetAlgoInfo(rank->comm, collective->rccl_function, row->test.count, row->test.type, 0, 0, 1,
                                &algorithm, &protocol, &row->channels) != ncclSuccess)
        return;
    LIBRARY(rcclGetAlgoName, algorithm, &row->algorithm);
    LIBRARY(rcclGetProtocolName, protocol, &row->protocol);
}

static void report(struct row *row, const struct rank *rank)
{
    ask_for_algorithm(row, rank);
    table_add(row);
    files_add(row);
    if (collective->uneven)
        traffic_print_summary(rank->nranks, row->test.count * rank->nranks * rank->pattern.element_bytes,
                              row->halves[!row->halves[0].taken].seconds);
    for (const struct measurement *half = row->halves; half < row->halves + 2; half++) {
        verdict.failed_measurements += half->wrong > 0;
        if (half->taken)
            verdict.bus_bandwidth += (half->bus_bandwidth - verdict.bus_bandwidth) / (double)++measurements;
    }
}

static void run_row(const struct worker *worker, struct row row)
{
    for (int in_place = 0; in_place < 2; in_place++) {
        if (in_place)
            usleep(options.delay);
        row.test.in_place = in_place;
        if (options.only_out_of_place != in_place)
            row.halves[in_place] = measure(worker, &row.test);
    }
    if (worker->leads)
        report(&row, worker->ranks);
    free(row.halves[0].iteration_seconds);
    free(row.halves[1].iteration_seconds);
}

static size_t next_size(size_t bytes)
{
    return MAX(options.step_factor > 1 ? bytes * options.step_factor : bytes + options.step_bytes, bytes + 1);
}

static void sweep_sizes(const struct worker *worker, struct test test)
{
    int nranks = worker->ranks->nranks;
    for (size_t bytes = options.min_bytes; bytes <= options.max_bytes; bytes = MAX(2 * bytes, 1)) {
        collective_size(&test, bytes, nranks);
        measure_warm_up(worker, &test);
    }
    for (long cycle = 0; !options.cycles || cycle < options.cycles; cycle++) {
        for (size_t bytes = options.min_bytes; bytes <= options.max_bytes; bytes = next_size(bytes)) {
            collective_size(&test, bytes, nranks);
            run_row(worker, (struct row){test, cycle});
        }
    }
}

static bool chosen(long option, int value)
{
    return option == ALL || option == value;
}

static void sweep_roots(const struct worker *worker, struct test test)
{
    FOR_EACH_RANK(rank, worker) {
        pattern_create(&rank->pattern, measure_element(&test, rank), test.op, rank->number, rank->nranks);
        check_fill_all(rank, ranks_buffer_bytes());
    }
    measure_settle(worker);
    if (!kind_has_root(collective->like))
        sweep_sizes(worker, test);
    for (test.root = 0; kind_has_root(collective->like) && test.root < worker->ranks->nranks; test.root++)
        if (chosen(options.root, test.root))
            sweep_sizes(worker, test);
    FOR_EACH_RANK(rank, worker)
        pattern_destroy(&rank->pattern);
}

static void sweep(const struct worker *worker)
{
    for (int type = 0; type < ncclNumTypes; type++) {
        for (int op = NO_REDUCTION; op <= MAX(OP_MULSUM, options.op); op++) {
            bool wanted = kind_reduces(collective->like) ? op >= 0 && chosen(options.op, op) : op == NO_REDUCTION;
            if (wanted && chosen(options.type, type) && support_has_type(type) && support_has_op(op))
                sweep_roots(worker, (struct test){(ncclDataType_t)type, op, .root = -1});
        }
    }
}

static int64_t memory_left(const struct worker *worker)
{
    device_use(&worker->ranks->device);
    return options.memory_report ? device_memory_left(&worker->ranks->device) : 0;
}

static void set_up(const struct worker *owner)
{
    ranks_connect(owner, &id);
    if (options.parallel_init)
        workers_barrier();
    if (owner->index == 0)
        memory_connected = memory_left(owner);
    if (options.parallel_init)
        workers_barrier();
    ranks_allocate(owner);
}

static void *work(void *argument)
{
    const struct worker *worker = argument;
    ranks_drive(worker);
    if (options.parallel_init)
        set_up(worker);
    /* Host memory is taken when it is first written. */
    FOR_EACH_RANK(rank, worker)
        for (int side = SEND; side <= RECV && !device_is_gpu(&rank->device) && options.memory_report; side++)
            memset(rank->buffers[side], 0, ranks_buffer_bytes());
    workers_barrier();
    int64_t allocated = memory_left(worker);
    sweep(worker);

    double used[3] = {0};
    if (worker->index == 0) {
        used[0] = (double)(memory_at_start - memory_connected);
        used[1] = (double)(memory_connected - allocated);
        used[2] = (double)(allocated - memory_left(worker));
    }
    workers_reduce(worker, used, COUNT_OF(used), &(enum statistic){STATISTIC_MAX}, 1);
    if (worker->leads) {
        verdict.init_bytes = (int64_t)used[0];
        verdict.buffer_bytes = (int64_t)used[1];
        verdict.collective_bytes = (int64_t)used[2];
    }
    return NULL;
}

static void run_workers(const struct worker *process)
{
    struct worker *workers = allocate(options.threads, sizeof *workers);
    for (int i = options.threads - 1; i >= 0; i--) {
        workers[i] = (struct worker){i, process->leads && i == 0, process->ranks + i * options.ranks_per_thread,
                                     options.ranks_per_thread};
        if (i > 0)
            must(thread_start(&workers[i].thread, "perf", work, &workers[i]));
    }
    work(&workers[0]);
    for (int i = 1; i < options.threads; i++)
        pthread_join(workers[i].thread, NULL);
    free(workers);
}

static void refuse_other_flags(void)
{
    uint64_t own = hash_mix(hash_mix(options_hash(), collective->like), collective->bus + 8 * collective->uneven);
    uint64_t first = own;
    job_broadcast(&first, sizeof first, 0);
    if (first != own)
        die_usage("process %d runs another program, or has other flags, than process 0", job->rank);
}

/* Numbers this process's ranks within its group, and gets the id that the group's first process makes. */
static struct worker join_group(void)
{
    int place = 0, size = 0, first = -1;
    for (int process = 0; process < job->size; process++) {
        if (options_group_of(process) != options_group_of(job->rank))
            continue;
        first = size++ ? first : process;
        place += process < job->rank;
    }
    struct worker process = {.leads = job->rank == 0, .count = options.threads * options.ranks_per_thread};
    process.ranks = allocate(process.count, sizeof *process.ranks);
    long first_gpu = options.first_gpu >= 0 ? options.first_gpu : job->local_rank * process.count;
    for (int i = 0; i < process.count; i++) {
        process.ranks[i] = (struct rank){place * process.count + i, size * process.count};
        ranks_open_device(&process.ranks[i], first_gpu + i);
    }
    if (job->rank == first)
        LIBRARY(ncclGetUniqueId, &id);
    if (size == job->size) {
        job_broadcast(&id, sizeof id, 0);
    } else {
        ncclUniqueId *ids = allocate(job->size, sizeof id);
        job_gather(&id, sizeof id, ids);
        id = ids[first];
        free(ids);
    }
    return process;
}

static struct rank_description *describe_ranks(const struct worker *process)
{
    struct rank_description *own = allocate(process->count, sizeof *own);
    for (int i = 0; i < process->count; i++) {
        const struct gpu_device *gpu = &process->ranks[i].device.gpu;
        struct gpu_properties properties = {.name = "CPU", .bus_id = "host"};
        if (gpu->kind != DEVICE_HOST)
            must(runtime_properties(gpu, &properties));
        own[i] = (struct rank_description){job->rank * process->count + i, options_group_of(job->rank), getpid(),
                                           gpu->ordinal};
        gethostname(own[i].host, sizeof own[i].host - 1);
        memcpy(own[i].bus_id, properties.bus_id, sizeof own[i].bus_id);
        memcpy(own[i].name, properties.name, sizeof own[i].name);
    }
    struct rank_description *all = process->leads ? allocate(job->size * process->count, sizeof *all) : NULL;
    job_gather(own, process->count * sizeof *own, all);
    free(own);
    return all;
}

/* All groups make the same number of measurements, so their size matters only where it sets that number. */
static bool suits_size(int nranks)
{
    if (kind_has_root(collective->like) && options.root >= nranks)
        die_usage("the root (-r) is %ld, and the ranks go up to %d", options.root, nranks - 1);
    int first = nranks;
    job_broadcast(&first, sizeof first, 0);
    bool doubles = collective->bus == BUS_HYPERCUBE;
    if (first != nranks && (doubles || (kind_has_root(collective->like) && options.root == ALL)))
        die_usage("this test needs NCCL_TESTS_SPLIT to make groups of one size, not %d and %d", first, nranks);
    if (collective->uneven)
        traffic_load(nranks);
    if (doubles && !powerof2(nranks) && job->rank == 0)
        printf("# Nothing is measured: a hypercube needs a power of two of ranks, not %d\n", nranks);
    return !doubles || powerof2(nranks);
}

static void on_alarm(int number)
{
    static const char text[] = "Test timeout: a measurement took longer than -T allows\n";
    (void)number;
    (void)!write(STDERR_FILENO, text, sizeof text - 1);
    _exit(EXIT_FAILURE);
}

static void measure_all(const struct worker *process, char **arguments)
{
    struct rank_description *descriptions = describe_ranks(process);
    struct setup setup = {arguments, descriptions, job->size * process->count, process->ranks->nranks, job->size};
    if (process->leads) {
        files_open();
        files_begin(&setup);
        table_begin(&setup);
    }
    signal(SIGALRM, on_alarm);
    workers_start(job->size);
    memory_at_start = memory_left(process);
    ranks_drive(process);
    if (!options.parallel_init)
        set_up(process);
    run_workers(process);
    alarm(0);
    ranks_drive(process);
    ranks_close(process);
    if (process->leads) {
        verdict.too_slow = verdict.bus_bandwidth < 0.9 * options.min_bandwidth;
        files_end(&verdict);
        table_end(&verdict);
    }
    free(descriptions);
}

int main(int argc, char **argv)
{
    collective_choose(program_invocation_short_name);
    options_parse(argc, argv);
    library_open(options.library);
    job = job_join();
    refuse_other_flags();
    struct worker process = join_group();
    support_trim_options(process.ranks, process.leads);
    if (suits_size(process.ranks->nranks))
        measure_all(&process, argv);
    free(process.ranks);

    /* The others end well, so that no launcher cuts the report short. */
    job_leave();
    return verdict.failed_measurements || verdict.too_slow ? EXIT_FAILURE : EXIT_SUCCESS;
}
