/* Times libraries side by side, by default with all ranks on one GPU. Batches of calls alternate between the libraries,
 * each of whose results is checked first. A figure is the median batch's wall time a call, from a barrier until the
 * last stream has drained. */
#include "base/rms_norm.h"
#include "common/library.h"
#include "gpu/driver/runtime.h"
#include "kernels/images.h"
#include "row_norm.h"
#include "values.h"
#include <fcntl.h>
#include <getopt.h>
#include <math.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/sendfile.h>
#include <sys/wait.h>
#include <unistd.h>

static const char usage[] =
    "usage: gpu_versus [OPTION]... LIBRARY[:windows][:unfused][:NAME=VALUE]...\n"
    "  -n RANKS   (2)\n"
    "  -H RANKS   of each pretended host, which is a copy of the library in this process\n"
    "  -p         ranks are processes, not threads\n"
    "  -d         spread the ranks over all GPUs\n"
    "  -c BLOCKS  the most that a library may use\n"
    "  -k         run a small kernel before each call\n"
    "  -g         replay each batch as a graph\n"
    "  -u         also print how many cores the process kept busy, the ranks' waiting threads included\n"
    "  -f         first print the rate of two opposite copies across PCIe\n"
    "  -o LIST    allreduce allgather reducescatter broadcast alltoall sendrecv norm (allreduce)\n"
    "             norm is the fused call on bfloat16 rows of 8 KiB; :unfused makes it an all-reduce and a kernel\n"
    "  -s LIST    KiB in a rank's larger buffer (1,64,1024,16384,262144)\n"
    "  -v LIST    float32 float16 bfloat16 odd shifted uint8 int32 int64 float64 max max16 (float32)\n";

enum { MOST_RANKS = 32, MOST_ENTRANTS = 8, MOST_SIZES = 32, MOST_BATCHES = 15, FEWEST_BATCHES = 5, MOST_CALLS = 500 };
enum { MOST_HOSTS = 8, MOST_SETTINGS = 8 };
enum { ROW_BYTES = NORM_WIDTH * sizeof(uint16_t) };
static const float EPSILON = 1e-6F;
static const uint64_t BATCH_TIME = 4 * MILLISECOND;

enum operation { ALL_REDUCE, ALL_GATHER, REDUCE_SCATTER, BROADCAST, ALL_TO_ALL, SEND_RECV, NORM, OPERATIONS };
static const char *const operations[] = {"allreduce", "allgather", "reducescatter", "broadcast",
                                         "alltoall",  "sendrecv",  "norm"};
enum variant { FLOAT32, FLOAT16, BFLOAT16, ODD, SHIFTED, UINT8, INT32, INT64, FLOAT64, MAX32, MAX16, VARIANTS };
static const char *const variants[] = {"float32", "float16", "bfloat16", "odd", "shifted", "uint8",
                                       "int32",   "int64",   "float64",  "max", "max16"};
static const enum element types[] = {ELEMENT_FLOAT32, ELEMENT_FLOAT16, ELEMENT_BFLOAT16, ELEMENT_FLOAT32,
                                     ELEMENT_FLOAT32, ELEMENT_UINT8,   ELEMENT_INT32,    ELEMENT_INT64,
                                     ELEMENT_FLOAT64, ELEMENT_FLOAT32, ELEMENT_BFLOAT16};

extern const struct kernel_image bench_images[];

static struct {
    int nranks, host_ranks, blocks, nentrants, nsizes;
    bool processes, between, graphs, cores, floor, spread;
    unsigned operations, variants;
    size_t sizes[MOST_SIZES], largest;
    struct contender {
        const char *path;
        bool windows, unfused;
        char *settings[MOST_SETTINGS + 1];
        struct library hosts[MOST_HOSTS];
    } contenders[MOST_ENTRANTS];
} bench = {.nranks = 2};

/* Of the ratios to the fastest other library. */
static struct {
    int points;
    double log_sum, lowest;
} summary;

struct timing {
    uint64_t wall, processor; /* nanoseconds a call */
};

static struct {
    _Atomic unsigned arrivals;
    ncclUniqueId id;
    struct timing batch;
} *shared;

struct entrant {
    const struct library *library;
    ncclComm_t comm;
    char *send, *recv;
    bool unfused;
};

struct rank {
    int rank;
    unsigned barriers;
    struct gpu_device gpu;
    struct gpu_kernel values, row_norm;
    void *stream;
    char *send, *recv, *residual, *weight;
    uint32_t *scratch, *wrong;
    struct entrant entrants[MOST_ENTRANTS];
};

struct point {
    enum operation operation;
    enum element type;
    size_t count, shift;
    enum reduce_op op;
};

#define GPU(call) ((call) == ncclSuccess ? (void)0 : die("%s: %s", #call, error_text()))
#define CALL(entrant, function, ...)                          \
    ((entrant)->library->function(__VA_ARGS__) == ncclSuccess \
         ? (void)0                                            \
         : die("%s: " #function ": %s", (entrant)->library->name, (entrant)->library->ncclGetLastError(NULL)))

static void barrier(struct rank *rank)
{
    rank->barriers += bench.nranks;
    for (shared->arrivals++; shared->arrivals < rank->barriers;)
        sched_yield();
}

static void drain(struct rank *rank)
{
    GPU(runtime_stream_synchronize(&rank->gpu, rank->stream));
    barrier(rank);
}

static void run_values(struct rank *rank, struct values values)
{
    GPU(runtime_launch(&rank->gpu, &rank->values, (int)MIN(divide_up(values.count, 128), 1024),
                       MIN(rank->values.max_threads, 128), &values, rank->stream));
}

static void call_with_norm(struct rank *rank, const struct entrant *entrant, size_t count)
{
    struct rms_norm norm = {entrant->recv, rank->residual, rank->weight, count / NORM_WIDTH, NORM_WIDTH, EPSILON};
    if (!entrant->unfused)
        return CALL(entrant, tuttiAllReduceAddRMSNorm, entrant->send, norm.data, norm.residual, norm.weight, norm.rows,
                    NORM_WIDTH, EPSILON, ncclBfloat16, entrant->comm, rank->stream);
    CALL(entrant, ncclAllReduce, entrant->send, norm.data, count, ncclBfloat16, ncclSum, entrant->comm, rank->stream);
    GPU(runtime_launch(&rank->gpu, &rank->row_norm, (int)norm.rows, NORM_THREADS, &norm, rank->stream));
}

static void call(struct rank *rank, const struct entrant *entrant, struct point point)
{
    char *send = entrant->send + point.shift, *recv = entrant->recv + point.shift;
    ncclDataType_t type = (ncclDataType_t)point.type;
    int n = bench.nranks;
    switch (point.operation) {
    case ALL_REDUCE:
        return CALL(entrant, ncclAllReduce, send, recv, point.count, type, (ncclRedOp_t)point.op, entrant->comm,
                    rank->stream);
    case ALL_GATHER:
        return CALL(entrant, ncclAllGather, send, recv, point.count, type, entrant->comm, rank->stream);
    case REDUCE_SCATTER:
        return CALL(entrant, ncclReduceScatter, send, recv, point.count, type, (ncclRedOp_t)point.op, entrant->comm,
                    rank->stream);
    case BROADCAST:
        return CALL(entrant, ncclBroadcast, send, recv, point.count, type, 0, entrant->comm, rank->stream);
    case ALL_TO_ALL:
        return CALL(entrant, ncclAlltoAll, send, recv, point.count, type, entrant->comm, rank->stream);
    case NORM:
        return call_with_norm(rank, entrant, point.count);
    default:
        CALL(entrant, ncclGroupStart);
        CALL(entrant, ncclSend, send, point.count, type, (rank->rank + 1) % n, entrant->comm, rank->stream);
        CALL(entrant, ncclRecv, recv, point.count, type, (rank->rank + n - 1) % n, entrant->comm, rank->stream);
        CALL(entrant, ncclGroupEnd);
    }
}

static void check(struct rank *rank, const struct entrant *entrant, struct point point)
{
    enum operation operation = point.operation;
    int n = bench.nranks, blocks_out = operation == ALL_GATHER || operation == ALL_TO_ALL ? n : 1;
    bool cut = operation == REDUCE_SCATTER || operation == ALL_TO_ALL;
    bool sums = operation == ALL_REDUCE || operation == REDUCE_SCATTER;
    size_t bytes = point.count * element_bytes(point.type);
    run_values(rank,
               (struct values){entrant->send + point.shift, point.count * (cut ? n : 1), 0, point.type, rank->rank, 1});
    GPU(runtime_fill(&rank->gpu, entrant->recv + point.shift, 0xff, bytes * blocks_out, rank->stream));
    drain(rank);
    call(rank, entrant, point);
    drain(rank);
    for (int i = 0; i < blocks_out; i++)
        run_values(rank, (struct values){entrant->recv + point.shift + i * bytes, point.count,
                                         cut ? rank->rank * point.count : 0, point.type,
                                         operation == SEND_RECV ? (rank->rank + n - 1) % n : i, sums ? n : 1,
                                         rank->wrong, point.op});
    drain(rank);
    if (*rank->wrong)
        die("%s: wrong result of %s, count %zu", entrant->library->name, operations[operation], point.count);
}

static void fetch_row(struct rank *rank, const char *row, double *values)
{
    uint16_t halves[NORM_WIDTH];
    GPU(runtime_copy(&rank->gpu, halves, row, ROW_BYTES, rank->stream));
    GPU(runtime_stream_synchronize(&rank->gpu, rank->stream));
    for (int i = 0; i < NORM_WIDTH; i++) {
        float value;
        memcpy(&value, &(uint32_t){(uint32_t)halves[i] << 16}, sizeof value);
        values[i] = value;
    }
}

/* Against float64, to within bfloat16's rounding. */
static bool row_is_normalized(struct rank *rank, const char *output, const char *residual)
{
    double outputs[NORM_WIDTH], residuals[NORM_WIDTH], weights[NORM_WIDTH], squares = 0;
    fetch_row(rank, output, outputs);
    fetch_row(rank, residual, residuals);
    fetch_row(rank, rank->weight, weights);
    for (int i = 0; i < NORM_WIDTH; i++)
        squares += residuals[i] * residuals[i];
    bool right = true;
    for (int i = 0; i < NORM_WIDTH; i++) {
        double exact = residuals[i] / sqrt(squares / NORM_WIDTH + EPSILON) * weights[i];
        right &= fabs(outputs[i] - exact) <= exact / 255;
    }
    return right;
}

/* The residual starts as the input of one more rank. */
static void check_norm(struct rank *rank, const struct entrant *entrant, struct point point)
{
    int n = bench.nranks;
    run_values(rank, (struct values){entrant->send, point.count, 0, point.type, rank->rank, 1});
    run_values(rank, (struct values){rank->residual, point.count, 0, point.type, n, 1});
    run_values(rank, (struct values){rank->weight, NORM_WIDTH, 0, point.type, n + 1, 1});
    GPU(runtime_fill(&rank->gpu, entrant->recv, 0xff, point.count / NORM_WIDTH * ROW_BYTES, rank->stream));
    drain(rank);
    call(rank, entrant, point);
    drain(rank);
    run_values(rank, (struct values){rank->residual, point.count, 0, point.type, 0, n + 1, rank->wrong, OP_SUM});
    for (size_t at = 0; at < point.count / NORM_WIDTH * ROW_BYTES; at += ROW_BYTES)
        if (!row_is_normalized(rank, entrant->recv + at, rank->residual + at) || *rank->wrong)
            die("%s: wrong result of norm, count %zu", entrant->library->name, point.count);
    drain(rank);
}

static void enqueue_batch(struct rank *rank, const struct entrant *entrant, struct point point, uint64_t calls)
{
    for (uint64_t i = 0; i < calls; i++) {
        if (bench.between)
            run_values(rank, (struct values){rank->scratch, 1, 0, ELEMENT_FLOAT32, 0, 1});
        call(rank, entrant, point);
    }
}

static uint64_t processor_ns(void)
{
    struct timespec used;
    clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &used);
    return used.tv_sec * SECOND + used.tv_nsec;
}

/* The same on all ranks. */
static struct timing time_batch(struct rank *rank, const struct entrant *entrant, struct point point, uint64_t calls)
{
    void *graph = NULL;
    if (bench.graphs) {
        GPU(runtime_capture_begin(&rank->gpu, rank->stream, CAPTURE_THREAD_LOCAL));
        enqueue_batch(rank, entrant, point, calls);
        GPU(runtime_capture_end(&rank->gpu, rank->stream, &graph));
        barrier(rank);
        GPU(runtime_graph_launch(&rank->gpu, graph, rank->stream));
    }
    drain(rank);
    uint64_t used = bench.cores && rank->rank == 0 ? processor_ns() : 0, start = now_ns();
    if (graph)
        GPU(runtime_graph_launch(&rank->gpu, graph, rank->stream));
    else
        enqueue_batch(rank, entrant, point, calls);
    drain(rank);
    uint64_t elapsed = now_ns() - start;
    if (rank->rank == 0)
        shared->batch = (struct timing){elapsed / calls, (processor_ns() - used) / calls};
    runtime_graph_destroy(&rank->gpu, graph);
    barrier(rank);
    return shared->batch;
}

static int compare_times(const void *a, const void *b)
{
    return compare_integers((int64_t)((const struct timing *)a)->wall, (int64_t)((const struct timing *)b)->wall);
}

static uint64_t calls_for(uint64_t time_each)
{
    return MAX(time_each < BATCH_TIME ? 8 : 3, MIN(MOST_CALLS, BATCH_TIME / time_each));
}

static void print_times(struct timing times[][MOST_BATCHES], int batches)
{
    double best = INFINITY;
    int middle = batches / 2;
    for (int e = 0; e < bench.nentrants; e++) {
        qsort(times[e], batches, sizeof **times, compare_times);
        struct timing median = times[e][middle];
        double ratio = (double)median.wall / (double)times[0][middle].wall;
        printf(" %9.1f", (double)median.wall / MICROSECOND);
        if (e)
            printf(" (%5.2fx)", ratio);
        if (bench.cores)
            printf(" [%4.1f]", (double)median.processor / (double)median.wall);
        best = e ? fmin(best, ratio) : best;
    }
    summary.lowest = summary.points++ ? fmin(summary.lowest, best) : best;
    summary.log_sum += log(best);
    printf("\n");
    fflush(stdout);
}

static void measure(struct rank *rank, enum operation operation, enum variant variant, size_t bytes)
{
    struct point point = {operation, types[variant], .op = variant >= MAX32 ? OP_MAX : OP_SUM};
    bool blocked = operation == ALL_GATHER || operation == REDUCE_SCATTER || operation == ALL_TO_ALL;
    point.count = (blocked ? bytes / bench.nranks / 16 * 16 : bytes) / element_bytes(point.type) - (variant == ODD);
    point.shift = variant == SHIFTED ? element_bytes(point.type) : 0;
    if (operation == NORM && (variant != BFLOAT16 || bytes % ROW_BYTES))
        die("norm takes -v bfloat16, and sizes that are whole rows\n%s", usage);
    uint64_t calls[MOST_ENTRANTS] = {0};
    struct timing times[MOST_ENTRANTS][MOST_BATCHES];
    int batches = MOST_BATCHES, nentrants = bench.nentrants;
    for (int e = 0; e < nentrants; e++) {
        (operation == NORM ? check_norm : check)(rank, &rank->entrants[e], point);
        uint64_t guess = time_batch(rank, &rank->entrants[e], point, 2).wall;
        /* A short batch is mostly its start and end, so the guess is made again with longer ones. */
        for (int round = 0; round < 2 && guess < BATCH_TIME; round++)
            guess = time_batch(rank, &rank->entrants[e], point, calls_for(guess)).wall;
        calls[e] = calls_for(guess);
        batches = guess < BATCH_TIME ? batches : FEWEST_BATCHES;
    }
    for (int batch = 0; batch < batches; batch++)
        for (int e = 0; e < nentrants; e++) {
            /* A library's network threads poll for a while after its last call, and take cores from the next. */
            if (bench.host_ranks && batches == MOST_BATCHES)
                time_batch(rank, &rank->entrants[e], point, divide_up(calls[e], 2));
            times[e][batch] = time_batch(rank, &rank->entrants[e], point, calls[e]);
        }
    if (rank->rank != 0)
        return;
    printf("%-13s %-8s %7zu KiB", operations[operation], variants[variant], bytes / KIB);
    print_times(times, batches);
}

static void apply_settings(const struct contender *contender, bool on)
{
    for (char *const *setting = contender->settings; *setting; setting++) {
        if (on)
            setenv(*setting, *setting + strlen(*setting) + 1, 1);
        else
            unsetenv(*setting);
    }
}

static void pretend_host(int host)
{
    char name[32];
    snprintf(name, sizeof name, "pretended-%d", host);
    setenv("NCCL_HOSTID", name, 1);
}

/* Each host's copy is a library of its own. NCCL reads its settings once, so a lone communicator makes it read them. */
static void open_copy(struct contender *contender, int host)
{
    char path[] = "/tmp/gpu_versus.XXXXXX";
    int from = open(contender->path, O_RDONLY), to = mkstemp(path);
    ssize_t copied = -1;
    while (from >= 0 && to >= 0 && (copied = sendfile(to, from, NULL, GIB)) > 0)
        ;
    if (copied < 0)
        die("cannot copy %s: %m", contender->path);
    close(from);
    close(to);
    library_open(path);
    unlink(path);
    contender->hosts[host] = library;
    pretend_host(host);
    ncclUniqueId id;
    ncclComm_t alone;
    LIBRARY(ncclGetUniqueId, &id);
    LIBRARY(ncclCommInitRank, &alone, 1, id, 0);
}

/* Tutti reads the environment in each rank's call, so the hosts take turns. */
static void join(struct rank *rank, struct entrant *entrant, ncclConfig_t *config)
{
    CALL(entrant, ncclGroupStart);
    for (int turn = 0; turn < bench.nranks; turn++) {
        if (turn == rank->rank && bench.host_ranks)
            pretend_host(turn / bench.host_ranks);
        if (turn == rank->rank)
            CALL(entrant, ncclCommInitRankConfig, &entrant->comm, bench.nranks, shared->id, rank->rank, config);
        barrier(rank);
    }
    CALL(entrant, ncclGroupEnd);
    barrier(rank);
}

/* NCCL has to be told that ranks share a GPU, and to keep them all resident. */
static void enter(struct rank *rank, int e)
{
    struct contender *contender = &bench.contenders[e];
    struct entrant *entrant = &rank->entrants[e];
    int host = bench.host_ranks ? rank->rank / bench.host_ranks : 0;
    *entrant = (struct entrant){&contender->hosts[host], NULL, rank->send, rank->recv, contender->unfused};
    barrier(rank);
    if (rank->rank == 0 || bench.processes) {
        if (e)
            apply_settings(contender - 1, false);
        apply_settings(contender, true);
        for (int each = 0; bench.host_ranks && each * bench.host_ranks < bench.nranks; each++)
            open_copy(contender, each);
    }
    barrier(rank);
    if (bench.operations >> NORM & 1 && !contender->unfused && !entrant->library->tuttiAllReduceAddRMSNorm)
        die("%s has no fused call, so add :unfused to its path", entrant->library->name);
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    if (bench.blocks)
        config.minCTAs = config.maxCTAs = bench.blocks;
    else if (!entrant->library->tuttiGetVersion && bench.nranks > 2 && !bench.spread)
        config.maxCTAs = 128 / bench.nranks;
    size_t free_before, free_after;
    barrier(rank);
    GPU(runtime_memory_left(&rank->gpu, &free_before));
    uint64_t start = now_ns();
    if (rank->rank == 0)
        CALL(entrant, ncclGetUniqueId, &shared->id);
    barrier(rank);
    join(rank, entrant, &config);
    call(rank, entrant, (struct point){ALL_REDUCE, ELEMENT_FLOAT32, 1});
    drain(rank);
    GPU(runtime_memory_left(&rank->gpu, &free_after));
    if (rank->rank == 0)
        printf("# %s%s: first result after %.0f ms, %zu MiB a rank\n", entrant->library->name,
               contender->windows ? " with windows" : "", (double)(now_ns() - start) / MILLISECOND,
               (free_before - free_after) / (bench.spread ? 1 : bench.nranks) / MIB);
    barrier(rank);
    for (int i = 0; contender->windows && i < 2; i++) {
        void **buffer = (void **)(i ? &entrant->recv : &entrant->send);
        ncclWindow_t window;
        CALL(entrant, ncclMemAlloc, buffer, bench.largest);
        barrier(rank);
        CALL(entrant, ncclCommWindowRegister, entrant->comm, *buffer, bench.largest, &window, NCCL_WIN_COLL_SYMMETRIC);
        barrier(rank);
    }
}

static void measure_floor(struct rank *rank)
{
    void *other, *pinned;
    GPU(runtime_stream_create(&rank->gpu, &other));
    GPU(runtime_alloc(&rank->gpu, MEMORY_PINNED, 2 * bench.largest, &pinned));
    uint64_t best = UINT64_MAX;
    for (int trial = 0; trial < FEWEST_BATCHES; trial++) {
        uint64_t start = now_ns();
        GPU(runtime_copy(&rank->gpu, pinned, rank->send, bench.largest, rank->stream));
        GPU(runtime_copy(&rank->gpu, rank->recv, (char *)pinned + bench.largest, bench.largest, other));
        GPU(runtime_stream_synchronize(&rank->gpu, rank->stream));
        GPU(runtime_stream_synchronize(&rank->gpu, other));
        best = MIN(best, now_ns() - start);
    }
    printf("# the copy engines cross PCIe at %.1f GB/s each way at once\n", (double)bench.largest / (double)best);
}

/* The kernel's first launch may wait for the whole GPU, so it comes before any library's kernels. */
static void prepare_norm(struct rank *rank)
{
    GPU(runtime_kernel_in(&rank->gpu, bench_images, "row_norm", "row_norm", &rank->row_norm));
    GPU(runtime_alloc(&rank->gpu, MEMORY_DEVICE, ROW_BYTES + MAX(ROW_BYTES, bench.largest), (void **)&rank->weight));
    rank->residual = rank->weight + ROW_BYTES;
    struct rms_norm norm = {rank->residual, rank->residual, rank->weight};
    GPU(runtime_launch(&rank->gpu, &rank->row_norm, 1, NORM_THREADS, &norm, rank->stream));
    drain(rank);
}

static void *run_rank(void *number)
{
    struct rank rank = {(int)(intptr_t)number};
    void *previous;
    GPU(gpu_find_device(DEVICE_AUTO, 0, &rank.gpu));
    if (rank.gpu.kind == DEVICE_HOST)
        die("there is no GPU");
    if (bench.spread)
        GPU(gpu_find_device(rank.gpu.kind, rank.rank % runtime_count_devices(rank.gpu.kind), &rank.gpu));
    GPU(runtime_enter(&rank.gpu, &previous));
    GPU(runtime_kernel_in(&rank.gpu, bench_images, "values", "values", &rank.values));
    GPU(runtime_stream_create(&rank.gpu, &rank.stream));
    GPU(runtime_alloc(&rank.gpu, MEMORY_DEVICE, bench.largest, (void **)&rank.send));
    GPU(runtime_alloc(&rank.gpu, MEMORY_DEVICE, bench.largest, (void **)&rank.recv));
    GPU(runtime_alloc(&rank.gpu, MEMORY_DEVICE, sizeof *rank.scratch, (void **)&rank.scratch));
    GPU(runtime_alloc(&rank.gpu, MEMORY_PINNED, sizeof *rank.wrong, (void **)&rank.wrong));
    *rank.wrong = 0;
    if (bench.operations >> NORM & 1)
        prepare_norm(&rank);
    if (bench.floor && rank.rank == 0)
        measure_floor(&rank);
    for (int e = 0; e < bench.nentrants; e++)
        enter(&rank, e);
    for (int operation = 0; operation < OPERATIONS; operation++)
        for (int variant = 0; variant < VARIANTS; variant++)
            for (int i = 0; i < bench.nsizes && bench.operations >> operation & bench.variants >> variant & 1; i++)
                measure(&rank, operation, variant, bench.sizes[i]);
    if (rank.rank == 0 && bench.nentrants > 1)
        printf("# against the fastest other at each point: geometric mean %.2fx, lowest %.2fx\n",
               exp(summary.log_sum / summary.points), summary.lowest);
    fflush(stdout);
    return NULL;
}

static unsigned parse_set(char *list, const char *const *words, int count)
{
    unsigned set = 0;
    for (const char *word; (word = strsep(&list, ","));) {
        int i = 0;
        while (i < count && strcmp(word, words[i]) != 0)
            i++;
        if (i == count)
            die("\"%s\" is unknown\n%s", word, usage);
        set |= 1U << i;
    }
    return set;
}

static void parse_contender(struct contender *contender, char *text)
{
    contender->path = strsep(&text, ":");
    char **next = contender->settings;
    for (char *word; (word = strsep(&text, ":"));) {
        char *equals = strchr(word, '=');
        bool windows = strcmp(word, "windows") == 0, unfused = strcmp(word, "unfused") == 0;
        contender->windows |= windows;
        contender->unfused |= unfused;
        if (windows || unfused)
            continue;
        if (!equals || next == contender->settings + MOST_SETTINGS)
            die("\"%s\" is no setting, or is one too many\n%s", word, usage);
        printf("# library %d has %s\n", bench.nentrants, word);
        *equals = 0;
        *next++ = word;
    }
    if (bench.host_ranks)
        return;
    library_open(contender->path);
    contender->hosts[0] = library;
}

static void parse(int argc, char **argv)
{
    char *sizes = (char[]){"1,64,1024,16384,262144"};
    bench.operations = bench.variants = 1;
    for (int option; (option = getopt(argc, argv, "n:H:c:dpkgufo:s:v:")) != -1;) {
        bench.processes |= option == 'p';
        bench.between |= option == 'k';
        bench.graphs |= option == 'g';
        bench.cores |= option == 'u';
        bench.spread |= option == 'd';
        bench.floor |= option == 'f';
        if (option == 'H')
            bench.host_ranks = (int)parse_number("-H", optarg, 1, MOST_RANKS);
        else if (option == 'c')
            bench.blocks = (int)parse_number("-c", optarg, 1, INT_MAX);
        else if (option == 'n')
            bench.nranks = (int)parse_number("-n", optarg, 1, MOST_RANKS);
        else if (option == 'o')
            bench.operations = parse_set(optarg, operations, OPERATIONS);
        else if (option == 'v')
            bench.variants = parse_set(optarg, variants, VARIANTS);
        else if (option == 's')
            sizes = optarg;
        else if (option == '?')
            die("%s", usage);
    }
    while (sizes && bench.nsizes < MOST_SIZES) {
        size_t bytes = bench.sizes[bench.nsizes++] = (size_t)parse_number("-s", strsep(&sizes, ","), 1, INT_MAX) * KIB;
        bench.largest = MAX(bench.largest, bytes + 4 * KIB);
    }
    if (sizes || optind == argc || argc - optind > MOST_ENTRANTS)
        die("give 1 to %d libraries and at most %d sizes\n%s", MOST_ENTRANTS, MOST_SIZES, usage);
    if (bench.host_ranks && (bench.processes || bench.nranks > MOST_HOSTS * bench.host_ranks))
        die("-H takes threads, and at most %d hosts", MOST_HOSTS);
    printf("\n# %d %s%s%s", bench.nranks, bench.processes ? "processes" : "threads",
           bench.between ? ", a kernel between calls" : "", bench.graphs ? ", in graphs" : "");
    if (bench.host_ranks)
        printf(", %d a host", bench.host_ranks);
    if (bench.blocks)
        printf(", %d blocks", bench.blocks);
    printf("; microseconds a call, and the ratio to the first library\n");
    for (; optind < argc; optind++)
        parse_contender(&bench.contenders[bench.nentrants++], argv[optind]);
    fflush(stdout);
}

/* Leaves without tearing down, which takes some libraries longer than the measurements. */
int main(int argc, char **argv)
{
    setenv("NCCL_MULTI_RANK_GPU_ENABLE", "1", 0);
    parse(argc, argv);
    shared = mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (shared == MAP_FAILED)
        die("cannot map shared memory: %m");
    pthread_t threads[MOST_RANKS];
    for (intptr_t rank = 0; rank < bench.nranks; rank++) {
        pid_t child = bench.processes ? fork() : pthread_create(&threads[rank], NULL, run_rank, (void *)rank) ? -1 : 1;
        if (child < 0)
            die("cannot start rank %td", rank);
        if (child == 0) {
            prctl(PR_SET_PDEATHSIG, SIGKILL);
            run_rank((void *)rank);
            _exit(0);
        }
    }
    for (int rank = 0, status = 0; rank < bench.nranks; rank++)
        if (bench.processes ? wait(&status) < 0 || status : pthread_join(threads[rank], NULL))
            die("a rank has failed");
    _exit(0);
}
