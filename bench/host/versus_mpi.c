/* Times Tutti beside the MPI that launched it, in alternating batches inside the same processes, and checks both.
 *
 * usage: versus_mpi CASE...      where CASE is OPERATION:BYTES[:VARIANT]
 *
 * Prints "CASE ours theirs ratio" for each: median microseconds a call, and the median of the batches' ratios.
 * The variant "rewritten" writes the input anew before each call. With "float16", "bfloat16", "odd" and "offset",
 * "theirs" is Tutti too, on aligned float32. With "pipes", it is a small all-reduce through a pipe for each pair.
 * With "NAME=VALUE", it is Tutti with that setting.
 * The case "memory" prints the largest rank's resident staging in MiB. */
#include <fcntl.h>
#include <mpi.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <tutti.h>
#include <unistd.h>

enum operation { ALL_REDUCE, ALL_GATHER, REDUCE_SCATTER, BROADCAST, ALL_TO_ALL, SEND_RECV, OPERATIONS };
static const char *const operation_names[] = {"allreduce", "allgather", "reducescatter",
                                              "broadcast", "alltoall",  "sendrecv"};
enum { BATCHES = 15, PERIOD = 31, MOST_PIPED = 8, PIPED_BYTES = 4096 };

struct contender {
    enum operation operation;
    bool mpi, pipes, rewritten;
    ncclDataType_t type;
    size_t count; /* of one rank's block */
    char *send, *recv;
    int calls; /* in a batch */
    ncclComm_t comm;
};

static int rank, nranks;
static ncclComm_t comm;
static int pipes_in[MOST_PIPED], pipes_out[MOST_PIPED];
static double batch_microseconds = 3000;
static bool beside_neighbours;

static void require(bool condition, const char *what)
{
    if (condition)
        return;
    fprintf(stderr, "versus_mpi: rank %d: %s\n", rank, what);
    MPI_Abort(MPI_COMM_WORLD, 1);
    exit(1);
}

static void must(ncclResult_t result)
{
    if (result != ncclSuccess)
        require(false, ncclGetLastError(NULL));
}

static void call_mpi(const struct contender *c)
{
    int count = (int)c->count;
    MPI_Comm world = MPI_COMM_WORLD;
    if (c->operation == ALL_REDUCE)
        MPI_Allreduce(c->send, c->recv, count, MPI_FLOAT, MPI_SUM, world);
    else if (c->operation == ALL_GATHER)
        MPI_Allgather(c->send, count, MPI_FLOAT, c->recv, count, MPI_FLOAT, world);
    else if (c->operation == REDUCE_SCATTER)
        MPI_Reduce_scatter_block(c->send, c->recv, count, MPI_FLOAT, MPI_SUM, world);
    else if (c->operation == BROADCAST)
        MPI_Bcast(rank ? c->recv : c->send, count, MPI_FLOAT, 0, world);
    else if (c->operation == ALL_TO_ALL)
        MPI_Alltoall(c->send, count, MPI_FLOAT, c->recv, count, MPI_FLOAT, world);
    else
        MPI_Sendrecv(c->send, count, MPI_FLOAT, (rank + 1) % nranks, 0, c->recv, count, MPI_FLOAT,
                     (rank + nranks - 1) % nranks, 0, world, MPI_STATUS_IGNORE);
}

static ncclResult_t call_tutti(const struct contender *c)
{
    if (c->operation == ALL_REDUCE)
        return ncclAllReduce(c->send, c->recv, c->count, c->type, ncclSum, c->comm, NULL);
    if (c->operation == ALL_GATHER)
        return ncclAllGather(c->send, c->recv, c->count, c->type, c->comm, NULL);
    if (c->operation == REDUCE_SCATTER)
        return ncclReduceScatter(c->send, c->recv, c->count, c->type, ncclSum, c->comm, NULL);
    if (c->operation == BROADCAST)
        return ncclBcast(rank ? c->recv : c->send, c->count, c->type, 0, c->comm, NULL);
    if (c->operation == ALL_TO_ALL)
        return ncclAlltoAll(c->send, c->recv, c->count, c->type, c->comm, NULL);
    must(ncclGroupStart());
    must(ncclSend(c->send, c->count, c->type, (rank + 1) % nranks, c->comm, NULL));
    must(ncclRecv(c->recv, c->count, c->type, (rank + nranks - 1) % nranks, c->comm, NULL));
    return ncclGroupEnd();
}

static void open_pipes(size_t bytes)
{
    int own[MOST_PIPED][2], theirs[MOST_PIPED][2]; /* a process, and its descriptor of a pipe's writing end */
    require(nranks <= MOST_PIPED && bytes <= PIPED_BYTES, "too many ranks or bytes for pipes");
    for (int peer = 0; peer < nranks; peer++) {
        require(pipe(own[peer]) == 0, "cannot make a pipe");
        pipes_in[peer] = own[peer][0];
        own[peer][0] = getpid();
    }
    MPI_Alltoall(own, 2, MPI_INT, theirs, 2, MPI_INT, MPI_COMM_WORLD);
    for (int peer = 0; peer < nranks; peer++) {
        char path[64];
        snprintf(path, sizeof path, "/proc/%d/fd/%d", theirs[peer][0], theirs[peer][1]);
        pipes_out[peer] = open(path, O_WRONLY);
        require(pipes_out[peer] >= 0, "cannot open another rank's pipe");
    }
}

static void call_pipes(const struct contender *c)
{
    ssize_t bytes = (ssize_t)(c->count * sizeof(float));
    float theirs[PIPED_BYTES / sizeof(float)];
    for (int step = 1; step < nranks; step++)
        require(write(pipes_out[(rank + step) % nranks], c->send, bytes) == bytes, "a pipe failed");
    memcpy(c->recv, c->send, bytes);
    for (int step = 1; step < nranks; step++) {
        require(read(pipes_in[(rank + step) % nranks], theirs, bytes) == bytes, "a pipe failed");
        for (size_t i = 0; i < c->count; i++)
            ((float *)c->recv)[i] += theirs[i];
    }
}

static void call(const struct contender *c)
{
    if (c->pipes)
        call_pipes(c);
    else if (c->mpi)
        call_mpi(c);
    else
        must(call_tutti(c));
}

/* Small whole numbers, whose sums every type holds exactly. */
static float input(int of_rank, size_t index)
{
    return (float)((index + 7 * (size_t)of_rank) % PERIOD + 1);
}

static float expected(const struct contender *c, size_t index)
{
    size_t own_block = rank * c->count + index % c->count;
    float sum = 0;
    switch (c->operation) {
    case ALL_GATHER:
        return input((int)(index / c->count), index % c->count);
    case BROADCAST:
        return input(0, index);
    case ALL_TO_ALL:
        return input((int)(index / c->count), own_block);
    case SEND_RECV:
        return input((rank + nranks - 1) % nranks, index);
    default:
        for (int peer = 0; peer < nranks; peer++)
            sum += input(peer, c->operation == ALL_REDUCE ? index : own_block);
        return sum;
    }
}

static size_t element_size(ncclDataType_t type)
{
    return type == ncclFloat32 ? 4 : 2;
}

/* The value must be one that the type holds exactly. */
static uint32_t encode(ncclDataType_t type, float value)
{
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return type == ncclFloat16 ? (bits >> 13) - ((127 - 15) << 10) : type == ncclBfloat16 ? bits >> 16 : bits;
}

static size_t send_count(const struct contender *c)
{
    return c->count * (c->operation == REDUCE_SCATTER || c->operation == ALL_TO_ALL ? nranks : 1);
}

static void fill_and_check(const struct contender *c)
{
    size_t size = element_size(c->type);
    size_t received = c->count * (c->operation == ALL_GATHER || c->operation == ALL_TO_ALL ? nranks : 1);
    for (size_t i = 0; i < send_count(c); i++)
        memcpy(c->send + i * size, &(uint32_t){encode(c->type, input(rank, i))}, size);
    memset(c->recv, 0xff, received * size);
    call(c);
    for (size_t i = 0; i < received && (rank || c->operation != BROADCAST); i++)
        require(!memcmp(c->recv + i * size, &(uint32_t){encode(c->type, expected(c, i))}, size), "wrong result");
}

static double microseconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec * 1e6 + (double)now.tv_nsec / 1e3;
}

/* The slowest rank's time a call. Rewriting is left out of it. */
static double time_batch(const struct contender *c, int calls)
{
    call(c);
    MPI_Barrier(MPI_COMM_WORLD);
    if (beside_neighbours) /* ranks leave MPI's barrier whole time slices apart */
        call(c);
    double start = microseconds();
    for (int i = 0; i < calls; i++) {
        if (c->rewritten) {
            double before = microseconds();
            memset(c->send, 0x38 + i % 8, send_count(c) * element_size(c->type));
            start += microseconds() - before;
        }
        call(c);
    }
    double each = (microseconds() - start) / calls;
    MPI_Allreduce(MPI_IN_PLACE, &each, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    return each;
}

static int compare_doubles(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static double median(double values[BATCHES])
{
    qsort(values, BATCHES, sizeof *values, compare_doubles);
    return values[BATCHES / 2];
}

static void compare(const char *name, struct contender sides[2])
{
    double times[2][BATCHES], ratios[BATCHES];
    for (int side = 0; side < 2; side++) {
        fill_and_check(&sides[side]);
        sides[side].calls = 2 + (int)(batch_microseconds / time_batch(&sides[side], 4));
        /* A few calls may all fall into one time slice, or all wait one out. */
        for (int again = 0; again < 3 && beside_neighbours; again++)
            sides[side].calls = 2 + (int)(batch_microseconds / time_batch(&sides[side], sides[side].calls));
    }
    for (int batch = 0; batch < BATCHES; batch++) {
        for (int side = 0; side < 2; side++)
            times[side][batch] = time_batch(&sides[side], sides[side].calls);
        ratios[batch] = times[1][batch] / times[0][batch];
    }
    if (rank == 0)
        printf("%s %.4g %.4g %.3f\n", name, median(times[0]), median(times[1]), median(ratios));
    fflush(stdout);
}

static ncclComm_t join(void)
{
    ncclUniqueId id;
    ncclComm_t joined;
    if (rank == 0)
        must(ncclGetUniqueId(&id));
    MPI_Bcast(&id, sizeof id, MPI_BYTE, 0, MPI_COMM_WORLD);
    must(ncclCommInitRank(&joined, nranks, id, rank));
    return joined;
}

static void run_case(const char *name)
{
    char operation_name[32], variant[32] = "";
    size_t bytes;
    require(sscanf(name, "%31[a-z]:%zu:%31s", operation_name, &bytes, variant) >= 2, "bad case");
    enum operation operation = 0;
    while (operation < OPERATIONS && strcmp(operation_name, operation_names[operation]) != 0)
        operation++;
    require(operation < OPERATIONS, "unknown operation");
    bool in_blocks = operation == ALL_GATHER || operation == REDUCE_SCATTER || operation == ALL_TO_ALL;
    size_t count = bytes / sizeof(float) / (in_blocks ? nranks : 1), room = (bytes / 4096 + 2) * 4096;
    require(count > 0, "too few bytes for the ranks");

    char *send = aligned_alloc(4096, room), *recv = aligned_alloc(4096, room);
    require(send && recv, "out of memory");
    bool rewritten = !strcmp(variant, "rewritten");
    struct contender ours = {operation, false, false, rewritten, ncclFloat32, count, send, recv, 0, comm},
                     theirs = ours;
    theirs.mpi = rewritten || !variant[0];
    if (strstr(variant, "float16")) {
        ours.type = variant[0] == 'b' ? ncclBfloat16 : ncclFloat16;
        ours.count *= 2;
    } else if (!strcmp(variant, "pipes")) {
        theirs.pipes = true;
        open_pipes(bytes);
    } else if (!strcmp(variant, "odd")) {
        ours.count |= 1;
    } else if (!strcmp(variant, "offset")) {
        ours.send += sizeof(float);
        ours.recv += sizeof(float);
    } else if (strchr(variant, '=')) {
        ours.comm = join(); /* as new as theirs */
        char *value = strchr(variant, '=');
        *value++ = 0;
        setenv(variant, value, 1);
        theirs.comm = join();
        unsetenv(variant);
    } else {
        require(theirs.mpi, "unknown variant");
    }
    compare(name, (struct contender[]){ours, theirs});
    if (ours.comm != comm) {
        must(ncclCommDestroy(ours.comm));
        must(ncclCommDestroy(theirs.comm));
    }
    free(send);
    free(recv);
}

static void report_memory(void)
{
    FILE *maps = fopen("/proc/self/smaps", "r");
    require(maps, "cannot read /proc/self/smaps");
    long total = 0, kib;
    bool ours = false;
    for (char line[512]; fgets(line, sizeof line, maps);) {
        ours |= strstr(line, "/memfd:tutti") != NULL;
        if (sscanf(line, "Rss: %ld", &kib) == 1) {
            total += ours ? kib : 0;
            ours = false;
        }
    }
    fclose(maps);
    MPI_Allreduce(MPI_IN_PLACE, &total, 1, MPI_LONG, MPI_MAX, MPI_COMM_WORLD);
    if (rank == 0)
        printf("memory %.1f 0 0\n", (double)total / 1024);
}

int main(int argc, char **argv)
{
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &nranks);
    if (getenv("PRETEND_HOSTS"))
        setenv("NCCL_HOSTID", (char[]){(char)('a' + rank), 0}, 1);
    /* Beside busy processes, a batch must span many time slices. */
    beside_neighbours = getenv("BUSY_NEIGHBOURS");
    if (beside_neighbours)
        batch_microseconds = 30000;
    must(tuttiSetDeviceKind(tuttiDeviceHost));
    comm = join();
    for (int i = 1; i < argc; i++) {
        if (strcmp(argv[i], "memory") == 0)
            report_memory();
        else
            run_case(argv[i]);
    }
    must(ncclCommDestroy(comm));
    return MPI_Finalize();
}
