/* Memory, windows and one-sided calls through the public API. */
#include "windows_test.h"
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* NCCL declares these in its device header. */
ncclResult_t ncclGetPeerDevicePointer(ncclWindow_t window, size_t offset, int peer, void **address);
ncclResult_t ncclGetLsaDevicePointer(ncclWindow_t window, size_t offset, int local_rank, void **address);
ncclResult_t ncclGetLsaMultimemDevicePointer(ncclWindow_t window, size_t offset, void **address);

/* Windows of unequal sizes inside their allocations, read through every way of naming a peer's. */
static void addresses(struct rank *rank, int nranks)
{
    (void)nranks;
    struct buffer buffer = numbered_buffer(rank, 8 * PAGE);
    ncclWindow_t windows[2];
    ncclGroupStart();
    for (int w = 0; w < 2; w++)
        MUST(rank,
             ncclCommWindowRegister(rank->comm, buffer.device + w * PAGE, (1 + rank->rank) * PAGE, &windows[w], 0));
    MUST(rank, ncclGroupEnd());

    for (int w = 0; w < 2; w++) {
        struct {
            void *host;
            char *flat;
            int local_rank, rank;
            uint32_t stride_4g;
        } seen;
        void *address, *again;
        if (on_gpu(rank))
            fetch(rank, &seen, windows[w], sizeof seen);
        for (int peer = 0; peer < rank->nranks; peer++) {
            size_t last = (1 + peer) * PAGE - 4;
            MUST(rank, ncclGetPeerDevicePointer(windows[w], last, peer, &address));
            MUST(rank, ncclGetLsaDevicePointer(windows[w], last, peer, &again));
            REQUIRE(rank, address == again && word_at(rank, address) == 1000000 * peer + w * WORDS + last / 4,
                    "wrong word of rank %d", peer);
            REQUIRE(rank,
                    !on_gpu(rank) || (seen.rank == rank->rank && seen.local_rank == rank->rank &&
                                      seen.flat + ((size_t)peer * seen.stride_4g << 32) + last == address),
                    "the device's struct differs");
            REFUSED(rank, ncclGetPeerDevicePointer(windows[w], last + 4, peer, &address), ncclInvalidArgument,
                    "beyond");
        }
        MUST(rank, ncclWinGetUserPtr(rank->comm, windows[w], &address));
        MUST(rank, ncclGetLsaMultimemDevicePointer(windows[w], 0, &again));
        REQUIRE(rank, address == buffer.device + w * PAGE && !again, "wrong user or multicast pointer");
        MUST(rank, ncclCommWindowDeregister(rank->comm, windows[w]));
        REFUSED(rank, ncclCommWindowDeregister(rank->comm, windows[w]), ncclInvalidArgument, "not a window");
    }
    job_barrier(rank, 1);
    buffer_free(rank, &buffer);
}

static void refusals(struct rank *rank, int nranks)
{
    (void)nranks;
    struct shared shared = share(rank, PAGE);
    struct buffer plain = buffer_alloc(rank, BUFFER_PLAIN, 2 * PAGE);
    char *mine = shared.buffer.device, *unshareable = plain.device + -(uintptr_t)plain.device % PAGE;
    ncclComm_t comm = rank->comm;
    ncclWindow_t window;
    void *memory;
    job_barrier(rank, 1);
    REFUSED(rank, ncclCommWindowRegister(comm, NULL, PAGE, &window, 0), ncclInvalidArgument, "cannot be");
    REFUSED(rank, ncclCommWindowRegister(comm, mine + 8, 8, &window, 0), ncclInvalidArgument, "multiple of 4096");
    REFUSED(rank, ncclCommWindowRegister(comm, mine, GIB, &window, 0), ncclInvalidArgument, "must lie in one");
    if (rank->rank == 1)
        REFUSED(rank, ncclCommWindowRegister(comm, unshareable, PAGE, &window, 0), ncclInvalidArgument, "ncclMemAlloc");
    else
        REFUSED(rank, ncclCommWindowRegister(comm, mine, PAGE, &window, 0), ncclRemoteError, "rank 1");

    REFUSED(rank, ncclPutSignal(mine, WORDS, ncclInt32, 0, shared.window, 4, 0, 0, 0, comm, rank->stream),
            ncclInvalidArgument, "do not fit");
    REFUSED(rank, ncclPutSignal(mine, 1, ncclInt32, 0, (ncclWindow_t)mine, 0, 0, 0, 0, comm, rank->stream),
            ncclInvalidArgument, "not a window");
    REFUSED(rank, ncclSignal(rank->nranks, 0, 0, 0, comm, rank->stream), ncclInvalidArgument, "the peer is");
    REFUSED(rank, ncclSignal(0, 32, 0, 0, comm, rank->stream), ncclInvalidArgument, "signals are 0 to 31");
    REFUSED(rank, ncclSignal(0, 0, 0, 1, comm, rank->stream), ncclInvalidArgument, "flags");
    REFUSED(rank, ncclWaitSignal(1, &(ncclWaitSignalDesc_t){0}, comm, rank->stream), ncclInvalidArgument, "opCnt");
    REFUSED(rank, ncclMemFree(mine + PAGE), ncclInvalidArgument, "did not come from");
    REFUSED(rank, ncclMemAlloc(&memory, SIZE_MAX), ncclInvalidArgument, "more than memory");
    REFUSED(rank, ncclMemAlloc(&memory, (size_t)1 << 46), on_gpu(rank) ? ncclUnhandledCudaError : ncclSystemError,
            on_gpu(rank) ? "out of memory" : "more memory than this machine has");
    CHECK(!memory);

    MUST(rank, ncclAllReduce(mine, mine, 2, ncclInt32, ncclMax, comm, rank->stream));
    REQUIRE(rank, word_at(rank, mine + 4) == 1000000U * (rank->nranks - 1) + 1, "the communicator no longer works");
    unshare_all(rank, &shared);
    buffer_free(rank, &plain);
}

static int mappings_of_buffers(void)
{
    FILE *maps = fopen("/proc/self/maps", "r");
    int count = 0;
    for (char line[512]; maps && fgets(line, sizeof line, maps);)
        count += strstr(line, "tutti-buffer") != NULL;
    if (maps)
        fclose(maps);
    return count;
}

static void wait_for_mappings(const struct rank *rank, int count)
{
    rank_doing(rank, "waiting to have %d mappings", count);
    while (mappings_of_buffers() != count)
        sleep_seconds(0.002);
}

/* More windows than there are slots, and one that a late rank keeps alive for its peer. */
static void unmapping(struct rank *rank, int nranks)
{
    struct shared kept = share(rank, PAGE);
    for (int i = 0; i < 2200; i++) {
        ncclWindow_t window;
        MUST(rank, ncclCommWindowRegister(rank->comm, kept.buffer.device, PAGE, &window, 0));
        MUST(rank, ncclCommWindowDeregister(rank->comm, window));
    }
    wait_for_mappings(rank, 1 + rank->nranks);
    if (rank->rank == 0) {
        MUST(rank, ncclCommWindowDeregister(rank->comm, kept.window));
        sleep_seconds(0.05);
        REQUIRE(rank, mappings_of_buffers() == 1 + rank->nranks, "a window went before its peer had deregistered it");
    }
    job_barrier(rank, nranks);
    if (rank->rank != 0)
        MUST(rank, ncclCommWindowDeregister(rank->comm, kept.window));
    wait_for_mappings(rank, 1);
    buffer_free(rank, &kept.buffer);
    wait_for_mappings(rank, 0);
}

static void sum_and_check(const struct rank *rank, char *buffer, size_t words)
{
    MUST(rank, ncclAllReduce(buffer, buffer + 4 * words, words, ncclInt32, ncclSum, rank->comm, rank->stream));
    uint32_t found = word_at(rank, buffer + 8 * words - 4);
    REQUIRE(rank, found == rank->nranks * (500000 * (rank->nranks - 1) + words - 1), "the sum is %u", found);
}

/* More allocations than peers keep mapped, each registered by its rank alone; and now and then one that is not. */
static void lone_registration(struct rank *rank, int nranks)
{
    (void)nranks;
    enum { COUNT = 128 * WORDS + 1, ROUNDS = 400 };
    for (int round = 0; round < ROUNDS; round++) {
        struct buffer buffer = numbered_buffer(rank, 8 * COUNT);
        void *handle = NULL;
        if (round % 7 != rank->rank)
            MUST(rank, ncclCommRegister(rank->comm, buffer.device, buffer.bytes, &handle));
        sum_and_check(rank, buffer.device, COUNT);
        MUST(rank, ncclCommDeregister(rank->comm, handle));
        buffer_free(rank, &buffer);
    }
    int cached = mappings_of_buffers();
    REQUIRE(rank, cached == 128 * (rank->nranks - 1), "%d of the peers' buffers are mapped", cached);
}

/* A buffer that is freed while it is registered, and whose address is given out again, must not be taken for the old.
 */
static void freed_early(struct rank *rank, int nranks)
{
    enum { COUNT = 128 * WORDS };
    for (int as_window = 0; as_window < 2; as_window++) {
        struct shared shared = as_window ? share(rank, 8 * COUNT) : (struct shared){numbered_buffer(rank, 8 * COUNT)};
        void *handle;
        if (!as_window)
            MUST(rank, ncclCommRegister(rank->comm, shared.buffer.device, 8 * COUNT, &handle));
        for (int i = 0; i < 3; i++)
            MUST(rank, ncclAllReduce(shared.buffer.device, shared.buffer.device, COUNT, ncclInt32, ncclSum, rank->comm,
                                     rank->stream)
                           ?: rank_wait(rank));
        job_barrier(rank, nranks);
        buffer_free(rank, &shared.buffer);
        struct buffer again = numbered_buffer(rank, 8 * COUNT);
        sum_and_check(rank, again.device, COUNT);
        job_barrier(rank, nranks);
        buffer_free(rank, &again);
    }
}

/* More registrations than a rank has slots in the registration cache. */
static void many_registrations(struct rank *rank, int nranks)
{
    enum { COUNT = 16 * WORDS + 1 };
    for (int round = 0; round < 70; round++) {
        struct buffer buffer = numbered_buffer(rank, 8 * COUNT);
        void *handle = NULL;
        if (round % 7 != rank->rank) {
            MUST(rank, ncclCommRegister(rank->comm, buffer.device, buffer.bytes, &handle));
            REQUIRE(rank, handle, "registration %d gave no handle", round);
        }
        for (int i = 0; i < 3; i++)
            sum_and_check(rank, buffer.device, COUNT);
        MUST(rank, ncclCommDeregister(rank->comm, handle));
        if (handle)
            REFUSED(rank, ncclCommDeregister(rank->comm, handle), ncclInvalidUsage, "not a registration");
        job_barrier(rank, nranks);
        buffer_free(rank, &buffer);
    }
}

/* Rank 2 registers and leaves before the others have heard of it. */
static void owner_leaves(struct rank *rank, int nranks)
{
    struct buffer buffer = numbered_buffer(rank, PAGE);
    void *handle;
    job_barrier(rank, nranks);
    if (rank->rank == 2) {
        MUST(rank, ncclCommRegister(rank->comm, buffer.device, PAGE, &handle));
        MUST(rank, ncclCommDestroy(rank->comm));
        rank->comm = NULL;
    }
    job_barrier(rank, nranks);
    if (rank->rank == 0)
        MUST(rank, ncclSend(buffer.device + 4, 1, ncclInt32, 1, rank->comm, rank->stream) ?: rank_wait(rank));
    if (rank->rank == 1) {
        MUST(rank, ncclRecv(buffer.device, 1, ncclInt32, 0, rank->comm, rank->stream));
        REQUIRE(rank, word_at(rank, buffer.device) == input_word(0, 1), "the wrong word came");
    }
    job_barrier(rank, nranks);
    buffer_free(rank, &buffer);
}

static ncclResult_t start_collective(const struct rank *rank, int kind, const void *in, void *out, size_t count)
{
    int root = rank->nranks - 1;
    switch (kind) {
    case CALL_ALL_REDUCE:
        return ncclAllReduce(in, out, count, ncclUint32, ncclSum, rank->comm, rank->stream);
    case CALL_ALL_GATHER:
        return ncclAllGather(in, out, count, ncclUint32, rank->comm, rank->stream);
    case CALL_REDUCE_SCATTER:
        return ncclReduceScatter(in, out, count, ncclUint32, ncclSum, rank->comm, rank->stream);
    case CALL_BROADCAST:
        return ncclBroadcast(in, out, count, ncclUint32, root, rank->comm, rank->stream);
    case CALL_REDUCE:
        return ncclReduce(in, out, count, ncclUint32, ncclSum, root, rank->comm, rank->stream);
    case CALL_ALL_TO_ALL:
        return ncclAlltoAll(in, out, count, ncclUint32, rank->comm, rank->stream);
    case CALL_GATHER:
        return ncclGather(in, out, count, ncclUint32, root, rank->comm, rank->stream);
    default:
        return ncclScatter(in, out, count, ncclUint32, root, rank->comm, rank->stream);
    }
}

static uint32_t output_word(const struct rank *rank, int kind, size_t count, size_t index)
{
    size_t place = index % count + (kind_sends_blocks(kind) ? rank->rank * count : 0);
    uint32_t sum = 0;
    for (int peer = 0; peer < rank->nranks; peer++)
        sum += input_word(peer, place);
    return kind_reduces(kind) ? sum
                              : input_word(kind_receives_blocks(kind) ? (int)(index / count) : rank->nranks - 1, place);
}

/* Large enough to be read in place, in more than one step. */
static void collectives(struct rank *rank, int nranks)
{
    (void)nranks;
    const size_t count = MIB / 4 + 37, half = 4 * count * rank->nranks;
    struct shared shared = share(rank, 2 * half);
    const uint32_t *found = (uint32_t *)(shared.buffer.host + half);
    for (int kind = CALL_ALL_REDUCE; kind <= CALL_SCATTER; kind++) {
        MUST(rank, start_collective(rank, kind, shared.buffer.device, shared.buffer.device + half, count));
        buffer_download(rank, &shared.buffer, 2 * half);
        MUST(rank, rank_wait(rank));
        bool writes = call_writes(&(struct call){kind, .peer = rank->nranks - 1}, rank->rank);
        for (size_t i = 0; writes && i < count * (kind_receives_blocks(kind) ? rank->nranks : 1); i++)
            REQUIRE(rank, found[i] == output_word(rank, kind, count, i), "%s: word %zu is %u", kind_name(kind), i,
                    found[i]);
    }
    /* Its own, each rank's window, and each peer's again to read in place. */
    if (!on_gpu(rank))
        REQUIRE(rank, mappings_of_buffers() == 2 * rank->nranks, "%d buffers are mapped", mappings_of_buffers());
    unshare_all(rank, &shared);
}

static void other_hosts(struct rank *rank, int nranks)
{
    (void)nranks;
    struct shared shared = share(rank, 2 * PAGE);
    void *near, *far;
    MUST(rank, ncclGetPeerDevicePointer(shared.window, 0, rank->rank ^ 1, &near));
    MUST(rank, ncclGetPeerDevicePointer(shared.window, 0, rank->rank ^ 2, &far));
    REQUIRE(rank, !far && word_at(rank, near) == 1000000U * (rank->rank ^ 1), "wrong addresses");
    REFUSED(rank,
            ncclPutSignal(near, 2, ncclInt32, rank->rank ^ 2, shared.window, 2 * PAGE - 4, 0, 0, 0, rank->comm,
                          rank->stream),
            ncclInvalidArgument, "do not fit");
    sum_and_check(rank, shared.buffer.device, WORDS);
    unshare_all(rank, &shared);
}

static void no_window(struct rank *rank, int nranks)
{
    struct buffer buffer = numbered_buffer(rank, 2 * PAGE);
    ncclWindow_t window;
    MUST(rank, ncclCommWindowRegister(rank->comm, buffer.device, PAGE, &window, 0));
    REQUIRE(rank, !window, "there is a window");
    sum_and_check(rank, buffer.device, WORDS);
    MUST(rank, ncclCommWindowDeregister(rank->comm, window));
    job_barrier(rank, nranks);
    buffer_free(rank, &buffer);
}

static const struct test_case cases[] = {
    CASE_ON(ON_ANY, addresses, .nranks = 3, .layout = AS_PROCESSES),
    CASE_ON(ON_ANY, addresses, .nranks = 2, .layout = AS_THREADS),
    CASE_ON(ON_ANY, addresses, .nranks = 1),
    CASE_ON(ON_ANY, refusals, .nranks = 3),
    CASE_ON(ON_ANY, ring, .nranks = 1),
    CASE_ON(ON_ANY, ring, .nranks = 3, .layout = AS_PROCESSES),
    CASE_ON(ON_ANY, ring, .nranks = 2, .layout = AS_THREADS, .host_streams = true),
    CASE_ON(ON_ANY, ring, .nranks = 3, .layout = AS_GROUP),
    CASE_ON(ON_ANY, collectives, .nranks = 2),
    CASE_ON(ON_ANY, collectives, .nranks = 3),
    CASE_ON(ON_GPU, graphs, .nranks = 2),
    CASE_ON(ON_ANY, sender_leaves, .nranks = 2),
    CASE_ON(ON_ANY, sender_dies, .nranks = 2),
    CASE_ON(ON_ANY, sender_is_late, .nranks = 2, .settings = "TUTTI_TIMEOUT=1"),
    CASE_ON(ON_ANY, abort_while_waiting, .nranks = 2, .host_streams = true),
    CASE_ON(ON_HOST, unmapping, .nranks = 2),
    CASE_ON(ON_HOST, lone_registration, .nranks = 2),
    CASE_ON(ON_ANY, freed_early, .nranks = 2),
    CASE_ON(ON_GPU, many_registrations, .nranks = 3),
    CASE_ON(ON_GPU, many_registrations, .nranks = 2, .settings = "TUTTI_GPU_PATH=spin"),
    CASE_ON(ON_GPU, owner_leaves, .nranks = 3),
    CASE_ON(ON_ANY, other_hosts, .nranks = 4, .hosts = "2"),
    CASE_ON(ON_ANY, ring, .nranks = 4, .hosts = "2"),
    CASE_ON(ON_ANY, ring, .nranks = 4, .hosts = "0,1,1,0", .layout = AS_GROUP, .host_streams = true),
    CASE_ON(ON_GPU, graphs, .nranks = 2, .hosts = "1"),
    CASE_ON(ON_ANY, long_puts, .nranks = 3, .hosts = "1"),
    CASE_ON(ON_ANY, long_puts, .nranks = 3, .hosts = "2", .settings = "TUTTI_CHECKSUM=1 NCCL_SOCKET_NTHREADS=2"),
    CASE_ON(ON_ANY, signals_outlast_their_sender, .nranks = 2, .hosts = "1"),
    CASE_ON(ON_ANY, puts_run_ahead, .nranks = 2, .hosts = "1"),
    CASE_ON(ON_HOST, receiver_leaves_at_once, .nranks = 2, .hosts = "1"),
    CASE_ON(ON_HOST, wait_at_exit, .nranks = 2, .hosts = "1", .host_streams = true),
    CASE_ON(ON_ANY, receiver_leaves, .nranks = 2, .hosts = "1"),
    CASE_ON(ON_ANY, put_after_deregistration, .nranks = 2, .hosts = "1"),
    CASE_ON(ON_ANY, receiver_is_stopped, .nranks = 2, .hosts = "1", .settings = "TUTTI_TIMEOUT=1"),
    CASE_ON(ON_ANY, sender_leaves, .nranks = 2, .hosts = "1"),
    CASE_ON(ON_ANY, sender_dies, .nranks = 2, .hosts = "1"),
    CASE_ON(ON_ANY, sender_is_late, .nranks = 2, .hosts = "1", .settings = "TUTTI_TIMEOUT=1"),
    CASE_ON(ON_ANY, abort_while_waiting, .nranks = 2, .hosts = "1", .host_streams = true),
    CASE_ON(ON_ANY, no_window, .nranks = 2, .settings = "NCCL_SHM_DISABLE=1"),
};

int main(int argc, char **argv)
{
    setenv("NCCL_SOCKET_IFNAME", "lo", 1);
    return runner_main(argc, argv, cases, COUNT_OF(cases));
}
