/* Times libraries side by side, with all ranks on one GPU. Batches of calls alternate between the libraries, each of
 * whose results is checked first. A figure is the median batch's wall time a call, from a barrier until the last stream
 * has drained. */
#include "common/library.h"
#include "gpu/driver/runtime.h"
#include "kernels/images.h"
#include "values.h"
#include <getopt.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

static const char usage[] = "usage: gpu_versus [OPTION]... LIBRARY[:windows]...\n"
                            "  -n RANKS   (2)\n"
                            "  -p         ranks are processes, not threads\n"
                            "  -k         run a small kernel before each call\n"
                            "  -g         replay each batch as a graph\n"
                            "  -o LIST    allreduce allgather reducescatter broadcast alltoall sendrecv (allreduce)\n"
                            "  -s LIST    KiB in a rank's larger buffer (1,64,1024,16384,262144)\n"
                            "  -v LIST    float32 float16 bfloat16 odd shifted (float32)\n";

enum { MOST_RANKS = 32, MOST_ENTRANTS = 8, MOST_SIZES = 32, MOST_BATCHES = 15, FEWEST_BATCHES = 5, MOST_CALLS = 500 };
static const uint64_t BATCH_TIME = 4 * MILLISECOND;

enum operation { ALL_REDUCE, ALL_GATHER, REDUCE_SCATTER, BROADCAST, ALL_TO_ALL, SEND_RECV, OPERATIONS };
static const char *const operations[] = {"allreduce", "allgather", "reducescatter",
                                         "broadcast", "alltoall",  "sendrecv"};
enum variant { FLOAT32, FLOAT16, BFLOAT16, ODD, SHIFTED, VARIANTS };
static const char *const variants[] = {"float32", "float16", "bfloat16", "odd", "shifted"};

extern const struct kernel_image bench_images[];

static struct {
    int nranks, nentrants, nsizes;
    bool processes, between, graphs;
    unsigned operations, variants;
    size_t sizes[MOST_SIZES], largest;
    struct library libraries[MOST_ENTRANTS];
    bool windows[MOST_ENTRANTS];
} autotune = {.nranks = 2};

static struct {
    _Atomic unsigned arrivals;
    ncclUniqueId id;
    uint64_t elapsed;
} *shared;

struct entrant {
    const struct library *library;
    ncclComm_t comm;
    char *send, *recv;
};

struct rank {
    int rank;
    unsigned barriers;
    struct gpu_device gpu;
    struct gpu_kernel values;
    void *stream;
    char *send, *recv;
    uint32_t *scratch, *wrong;
    struct entrant entrants[MOST_ENTRANTS];
};

struct point {
    enum operation operation;
    enum element type;
    size_t count, shift;
};

#define GPU(call) ((call) == ncclSuccess ? (void)0 : die("%s: %s", #call, error_text()))
#define CALL(entrant, function, ...)                          \
    ((entrant)->library->function(__VA_ARGS__) == ncclSuccess \
         ? (void)0                                            \
         : die("%s: " #function ": %s", (entrant)->library->name, (entrant)->library->ncclGetLastError(NULL)))

static void barrier(struct rank *rank)
{
    rank->barriers += autotune.nranks;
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

static void call(struct rank *rank, const struct entrant *entrant, struct point point)
{
    char *send = entrant->send + point.shift, *recv = entrant->recv + point.shift;
    ncclDataType_t type = (ncclDataType_t)point.type;
    int n = autotune.nranks;
    switch (point.operation) {
    case ALL_REDUCE:
        return CALL(entrant, ncclAllReduce, send, recv, point.count, type, ncclSum, entrant->comm, rank->stream);
    case ALL_GATHER:
        return CALL(entrant, ncclAllGather, send, recv, point.count, type, entrant->comm, rank->stream);
    case REDUCE_SCATTER:
        return CALL(entrant, ncclReduceScatter, send, recv, point.count, type, ncclSum, entrant->comm, rank->stream);
    case BROADCAST:
        return CALL(entrant, ncclBroadcast, send, recv, point.count, type, 0, entrant->comm, rank->stream);
    case ALL_TO_ALL:
        return CALL(entrant, ncclAlltoAll, send, recv, point.count, type, entrant->comm, rank->stream);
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
    int n = autotune.nranks, blocks_out = operation == ALL_GATHER || operation == ALL_TO_ALL ? n : 1;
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
        run_values(rank,
                   (struct values){entrant->recv + point.shift + i * bytes, point.count,
                                   cut ? rank->rank * point.count : 0, point.type,
                                   operation == SEND_RECV ? (rank->rank + n - 1) % n : i, sums ? n : 1, rank->wrong});
    drain(rank);
    if (*rank->wrong)
        die("%s: wrong result of %s, count %zu", entrant->library->name, operations[operation], point.count);
}

static void enqueue_batch(struct rank *rank, const struct entrant *entrant, struct point point, uint64_t calls)
{
    for (uint64_t i = 0; i < calls; i++) {
        if (autotune.between)
            run_values(rank, (struct values){rank->scratch, 1, 0, ELEMENT_FLOAT32, 0, 1});
        call(rank, entrant, point);
    }
}

/* Nanoseconds a call, the same on all ranks. */
static uint64_t time_batch(struct rank *rank, const struct entrant *entrant, struct point point, uint64_t calls)
{
    void *graph = NULL;
    if (autotune.graphs) {
        GPU(runtime_capture_begin(&rank->gpu, rank->stream, CAPTURE_THREAD_LOCAL));
        enqueue_batch(rank, entrant, point, calls);
        GPU(runtime_capture_end(&rank->gpu, rank->stream, &graph));
        barrier(rank);
        GPU(runtime_graph_launch(&rank->gpu, graph, rank->stream));
    }
    drain(rank);
    uint64_t start = now_ns();
    if (graph)
        GPU(runtime_graph_launch(&rank->gpu, graph, rank->stream));
    else
        enqueue_batch(rank, entrant, point, calls);
    drain(rank);
    if (rank->rank == 0)
        shared->elapsed = now_ns() - start;
    runtime_graph_destroy(&rank->gpu, graph);
    barrier(rank);
    return shared->elapsed / MAX(calls, 1);
}

static int compare_times(const void *a, const void *b)
{
    return (*(const uint64_t *)a > *(const uint64_t *)b) - (*(const uint64_t *)a < *(const uint64_t *)b);
}

static uint64_t calls_for(uint64_t time_each)
{
    return MAX(time_each < BATCH_TIME ? 8 : 3, MIN(MOST_CALLS, BATCH_TIME / time_each));
}

static void measure(struct rank *rank, enum operation operation, enum variant variant, size_t bytes)
{
    struct point point = {operation, variant == FLOAT16    ? ELEMENT_FLOAT16
                                     : variant == BFLOAT16 ? ELEMENT_BFLOAT16
                                                           : ELEMENT_FLOAT32};
    bool blocked = operation == ALL_GATHER || operation == REDUCE_SCATTER || operation == ALL_TO_ALL;
    point.count = (blocked ? bytes / autotune.nranks / 16 * 16 : bytes) / element_bytes(point.type) - (variant == ODD);
    point.shift = variant == SHIFTED ? element_bytes(point.type) : 0;
    uint64_t calls[MOST_ENTRANTS] = {0}, times[MOST_ENTRANTS][MOST_BATCHES];
    int batches = MOST_BATCHES;
    for (int e = 0; e < autotune.nentrants; e++) {
        check(rank, &rank->entrants[e], point);
        uint64_t guess = time_batch(rank, &rank->entrants[e], point, 2);
        /* A short batch is mostly its start and end, so the guess is made again with longer ones. */
        for (int round = 0; round < 2 && guess < BATCH_TIME; round++)
            guess = time_batch(rank, &rank->entrants[e], point, calls_for(guess));
        calls[e] = calls_for(guess);
        batches = guess < BATCH_TIME ? batches : FEWEST_BATCHES;
    }
    for (int batch = 0; batch < batches; batch++)
        for (int e = 0; e < autotune.nentrants; e++)
            times[e][batch] = time_batch(rank, &rank->entrants[e], point, calls[e]);
    if (rank->rank != 0)
        return;
    printf("%-13s %-8s %7zu KiB", operations[operation], variants[variant], bytes / KIB);
    for (int e = 0; e < autotune.nentrants; e++) {
        qsort(times[e], batches, sizeof(uint64_t), compare_times);
        uint64_t median = times[e][batches / 2], first = times[0][batches / 2];
        printf(" %9.1f", (double)median / MICROSECOND);
        if (e)
            printf(" (%5.2fx)", (double)median / (double)first);
    }
    printf("\n");
    fflush(stdout);
}

/* NCCL has to be told that ranks share a GPU, and to keep them all resident. */
static void enter(struct rank *rank, int e)
{
    struct entrant *entrant = &rank->entrants[e];
    *entrant = (struct entrant){&autotune.libraries[e], NULL, rank->send, rank->recv};
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    if (!entrant->library->tuttiGetVersion && autotune.nranks > 2)
        config.maxCTAs = 128 / autotune.nranks;
    size_t free_before, free_after;
    barrier(rank);
    GPU(runtime_memory_left(&rank->gpu, &free_before));
    uint64_t start = now_ns();
    if (rank->rank == 0)
        CALL(entrant, ncclGetUniqueId, &shared->id);
    barrier(rank);
    CALL(entrant, ncclCommInitRankConfig, &entrant->comm, autotune.nranks, shared->id, rank->rank, &config);
    barrier(rank);
    call(rank, entrant, (struct point){ALL_REDUCE, ELEMENT_FLOAT32, 1});
    drain(rank);
    GPU(runtime_memory_left(&rank->gpu, &free_after));
    if (rank->rank == 0)
        printf("# %s%s: first result after %.0f ms, %zu MiB a rank\n", entrant->library->name,
               autotune.windows[e] ? " with windows" : "", (double)(now_ns() - start) / MILLISECOND,
               (free_before - free_after) / autotune.nranks / MIB);
    barrier(rank);
    for (int i = 0; autotune.windows[e] && i < 2; i++) {
        void **buffer = (void **)(i ? &entrant->recv : &entrant->send);
        ncclWindow_t window;
        CALL(entrant, ncclMemAlloc, buffer, autotune.largest);
        barrier(rank);
        CALL(entrant, ncclCommWindowRegister, entrant->comm, *buffer, autotune.largest, &window,
             NCCL_WIN_COLL_SYMMETRIC);
        barrier(rank);
    }
}

static void *run_rank(void *number)
{
    struct rank rank = {(int)(intptr_t)number};
    void *previous;
    GPU(gpu_find_device(DEVICE_AUTO, 0, &rank.gpu));
    if (rank.gpu.kind == DEVICE_HOST)
        die("there is no GPU");
    GPU(runtime_enter(&rank.gpu, &previous));
    GPU(runtime_kernel_in(&rank.gpu, bench_images, "values", "values", &rank.values));
    GPU(runtime_stream_create(&rank.gpu, &rank.stream));
    GPU(runtime_alloc(&rank.gpu, MEMORY_DEVICE, autotune.largest, (void **)&rank.send));
    GPU(runtime_alloc(&rank.gpu, MEMORY_DEVICE, autotune.largest, (void **)&rank.recv));
    GPU(runtime_alloc(&rank.gpu, MEMORY_DEVICE, sizeof *rank.scratch, (void **)&rank.scratch));
    GPU(runtime_alloc(&rank.gpu, MEMORY_PINNED, sizeof *rank.wrong, (void **)&rank.wrong));
    *rank.wrong = 0;
    for (int e = 0; e < autotune.nentrants; e++)
        enter(&rank, e);
    for (int operation = 0; operation < OPERATIONS; operation++)
        for (int variant = 0; variant < VARIANTS; variant++)
            for (int i = 0; i < autotune.nsizes && autotune.operations >> operation & autotune.variants >> variant & 1;
                 i++)
                measure(&rank, operation, variant, autotune.sizes[i]);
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

static void parse(int argc, char **argv)
{
    char *sizes = (char[]){"1,64,1024,16384,262144"};
    autotune.operations = autotune.variants = 1;
    for (int option; (option = getopt(argc, argv, "n:pkgo:s:v:")) != -1;) {
        autotune.processes |= option == 'p';
        autotune.between |= option == 'k';
        autotune.graphs |= option == 'g';
        if (option == 'n')
            autotune.nranks = (int)parse_number("-n", optarg, 1, MOST_RANKS);
        else if (option == 'o')
            autotune.operations = parse_set(optarg, operations, OPERATIONS);
        else if (option == 'v')
            autotune.variants = parse_set(optarg, variants, VARIANTS);
        else if (option == 's')
            sizes = optarg;
        else if (option == '?')
            die("%s", usage);
    }
    while (sizes && autotune.nsizes < MOST_SIZES) {
        size_t bytes = autotune.sizes[autotune.nsizes++] =
            (size_t)parse_number("-s", strsep(&sizes, ","), 1, INT_MAX) * KIB;
        autotune.largest = MAX(autotune.largest, bytes + 4 * KIB);
    }
    if (sizes || optind == argc || argc - optind > MOST_ENTRANTS)
        die("give 1 to %d libraries and at most %d sizes\n%s", MOST_ENTRANTS, MOST_SIZES, usage);
    printf("\n# %d %s%s%s; microseconds a call, and the ratio to the first library\n", autotune.nranks,
           autotune.processes ? "processes" : "threads", autotune.between ? ", a kernel between calls" : "",
           autotune.graphs ? ", in graphs" : "");
    for (; optind < argc; optind++) {
        char *suffix = strrchr(argv[optind], ':');
        bool windows = autotune.windows[autotune.nentrants] = suffix && strcmp(suffix, ":windows") == 0;
        if (windows)
            *suffix = 0;
        library_open(argv[optind]);
        autotune.libraries[autotune.nentrants++] = library;
    }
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
    for (intptr_t rank = 0; rank < autotune.nranks; rank++) {
        pid_t child = autotune.processes                                             ? fork()
                      : pthread_create(&threads[rank], NULL, run_rank, (void *)rank) ? -1
                                                                                     : 1;
        if (child < 0)
            die("cannot start rank %td", rank);
        if (child == 0) {
            prctl(PR_SET_PDEATHSIG, SIGKILL);
            run_rank((void *)rank);
            _exit(0);
        }
    }
    for (int rank = 0, status = 0; rank < autotune.nranks; rank++)
        if (autotune.processes ? wait(&status) < 0 || status : pthread_join(threads[rank], NULL))
            die("a rank has failed");
    _exit(0);
}
