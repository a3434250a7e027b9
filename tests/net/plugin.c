/* A net plug-in of version VERSION, over Unix sockets. It is as awkward as the interface allows: calls often succeed
 * with nothing, test reports the size posted, init rewrites the table, closing a connection with receives posted
 * breaks all the others, an unfinished request's memory is read after that, and misuse ends the process.
 * It moves GPU memory with the driver's copies, and what it has received gets there only with a flush.
 *
 * TEST_PLUGIN may say that it "declines", that its port is "dead", that it "alters" data, that it "listens_slowly",
 * that it "refuses_sends", that it "refuses_gpu" memory, or that it "misses_gpu" memory when it writes.
 * TEST_PLUGIN_MEMORY is the sum of the kinds that it offers, and TEST_PLUGIN_DEVICE0 and TEST_PLUGIN_DEVICE1 are its
 * devices' paths. */
#include "gpu/driver/visit.h"
#include "net/plugin_tally.h"
#include <dlfcn.h>
#include <errno.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#if VERSION >= 9
typedef size_t length_t;
#else
typedef int length_t;
#endif
#if VERSION >= 10
#define FROM_10(...) __VA_ARGS__,
#else
#define FROM_10(...)
#endif
#if VERSION >= 11
#define FROM_11(...) __VA_ARGS__,
#else
#define FROM_11(...)
#endif
#define DEMAND(condition) ((condition) ? (void)0 : (fprintf(stderr, "plug-in misused: %s\n", #condition), abort()))

enum { MOST_REQUESTS = 32, MOST_KEYS = 2, DEVICES = 2, MOST_GPUS = 16 };
enum { HOST_MEMORY = 1, GPU_MEMORY = 2, DMA_BUF = 4 };
typedef void logger(int level, unsigned long topics, const char *file, int line, const char *format, ...);

struct properties {
    const char *name, *path;
    uint64_t guid;
    int memory_kinds, keys_are_global;
#if VERSION >= 9
    int forces_flush;
#endif
    int speed, port;
    float latency;
    int most_connections, most_grouped, offload, offload_version;
    char later_fields[VERSION >= 12 ? 64 : VERSION >= 9 ? 40 : 4];
};

struct handle {
    struct sockaddr_un address;
    socklen_t length;
    int calls;
};

struct key {
    char *start; /* NULL unless it is registered */
    size_t bytes;
    enum memory_kind kind;
    struct gpu_device gpu;
};

struct request {
    struct connection *connection;
    const struct key *key;
    char *start, *copy;            /* GPU memory goes through the copy */
    uint64_t posted, bytes, moved; /* `bytes` goes before the payload */
    int flush_polls;               /* 0 unless it is a flush */
};

struct connection {
    int fd, calls, era;
    bool sends;
    struct key keys[MOST_KEYS];
    unsigned first, end;
    struct request requests[MOST_REQUESTS];
    struct request unflushed[MOST_REQUESTS]; /* those that have a copy */
};

__attribute__((visibility("default"))) struct plugin_tally test_plugin_tally;
const struct kernel_image kernel_images[1]; /* keeps the library's kernels out */
static int own_context, inits;
static _Atomic int era;
static _Thread_local bool has_listened; /* one thread must set up both directions */

static bool behaves(const char *how)
{
    return strcmp(getenv("TEST_PLUGIN") ?: "", how) == 0;
}

static int memory_offered(void)
{
    return atoi(getenv("TEST_PLUGIN_MEMORY") ?: "1");
}

/* Only the tests of GPU ranks set the variable. */
static void demand_a_gpu(void)
{
    void *library = getenv("TEST_PLUGIN_MEMORY") ? dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD) : NULL,
         *context = NULL;
    if (!library)
        return;
    DEMAND(((int (*)(void **))dlsym(library, "cuCtxGetCurrent"))(&context) == 0 && context);
    dlclose(library);
}

static ncclResult_t count_devices(int *count)
{
    *count = DEVICES;
    return ncclSuccess;
}

static ncclResult_t describe_device(int device, struct properties *properties)
{
    const char *path = getenv(device ? "TEST_PLUGIN_DEVICE1" : "TEST_PLUGIN_DEVICE0");
    *properties = (struct properties){"test", path, device, memory_offered(),    1, .speed = 1000, 1,
                                      1,      1024, 1,      .offload_version = 7};
    return ncclSuccess;
}

static struct connection *wrap(int fd, bool sends)
{
    struct connection *connection = calloc(1, sizeof *connection);
    *connection = (struct connection){fd, .era = era, sends};
    return connection;
}

static ncclResult_t listen_for_peer(FROM_11(int *context) int device, struct handle *handle, void **listener)
{
    FROM_11(DEMAND(context == &own_context)) DEMAND(device >= 0 && device < DEVICES);
    demand_a_gpu();
    if (behaves("listens_slowly"))
        usleep(200000);
    *handle = (struct handle){{AF_UNIX}, sizeof handle->address};
    int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    DEMAND(fd >= 0);
    struct sockaddr *address = (struct sockaddr *)&handle->address;
    if (bind(fd, address, sizeof(sa_family_t)) || listen(fd, 1) || getsockname(fd, address, &handle->length))
        return ncclSystemError;
    has_listened = true;
    test_plugin_tally.devices |= 1U << device;
    *listener = wrap(fd, false);
    return ncclSuccess;
}

#if VERSION == 10
static ncclResult_t connect_to_peer(int device, const int *config, struct handle *handle, void **made, void **offload)
{
    DEMAND(*config == -1);
#else
static ncclResult_t connect_to_peer(FROM_11(int *context) int device, struct handle *handle, void **made,
                                    void **offload)
{
#endif
    FROM_11(DEMAND(context == &own_context)) DEMAND(device >= 0 && device < DEVICES && !*offload);
    DEMAND(has_listened);
    *made = NULL;
    if (test_plugin_tally.stalls == STALLS_CONNECTS || ++handle->calls < 3)
        return ncclSuccess;
    int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    DEMAND(fd >= 0);
    if (connect(fd, (struct sockaddr *)&handle->address, handle->length) != 0) {
        close(fd);
        test_plugin_tally.refused_connects++;
        return ncclSystemError;
    }
    test_plugin_tally.devices |= 1U << device;
    *made = wrap(fd, true);
    return ncclSuccess;
}

static ncclResult_t accept_peer(const struct connection *listener, void **made, void **offload)
{
    DEMAND(!*offload);
    int fd = accept4(listener->fd, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);
    *made = fd < 0 ? NULL : wrap(fd, false);
    return fd >= 0 || errno == EAGAIN ? ncclSuccess : ncclSystemError;
}

/* Only a process that asks for more than host memory has a driver to ask. */
static void identify(struct key *key)
{
    struct pointer_info info = {MEMORY_PAGEABLE};
    if (getenv("TEST_PLUGIN_MEMORY")) {
        struct gpu_device first;
        DEMAND(gpu_find_device(DEVICE_AUTO, 0, &first) == ncclSuccess);
        GPU_VISIT(&first);
        DEMAND(runtime_pointer_info(&first, key->start, &info) == ncclSuccess);
        DEMAND(info.kind != MEMORY_DEVICE || gpu_find_device(first.kind, info.ordinal, &key->gpu) == ncclSuccess);
    }
    key->kind = info.kind;
}

/* A GPU's stream is made at init, by the trial, since to make one may wait for kernels. */
static void copy_with_gpu(const struct gpu_device *gpu, void *to, const void *from, size_t bytes)
{
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    static void *streams[MOST_GPUS];
    LOCK_GUARD(&lock);
    GPU_VISIT(gpu);
    DEMAND(visit.result == ncclSuccess && gpu->ordinal < MOST_GPUS);
    void **stream = &streams[gpu->ordinal];
    DEMAND(*stream || runtime_stream_create(gpu, stream) == ncclSuccess);
    DEMAND(runtime_copy(gpu, to, from, bytes, *stream) == ncclSuccess);
    DEMAND(runtime_stream_synchronize(gpu, *stream) == ncclSuccess);
}

static ncclResult_t add_key(struct connection *connection, char *start, size_t bytes, int kind, struct key **made)
{
    struct key *key = &connection->keys[connection->keys[0].start != NULL];
    DEMAND(!key->start && (kind == HOST_MEMORY || kind == GPU_MEMORY));
    if (kind == GPU_MEMORY && behaves("refuses_gpu"))
        return ncclSystemError;
    *key = (struct key){start, bytes};
    identify(key);
    DEMAND((key->kind == MEMORY_DEVICE) == (kind == GPU_MEMORY));
    test_plugin_tally.keys++;
    *made = key;
    return ncclSuccess;
}

static ncclResult_t register_memory(struct connection *connection, char *start, size_t bytes, int kind,
                                    struct key **key)
{
    DEMAND(kind & memory_offered());
    return add_key(connection, start, bytes, kind, key);
}

static ncclResult_t register_dma_buf(struct connection *connection, char *start, size_t bytes, int kind,
                                     uint64_t offset, int fd, struct key **key)
{
    DEMAND(memory_offered() & DMA_BUF && kind == GPU_MEMORY && offset == 0 && lseek(fd, 0, SEEK_END) >= (off_t)bytes);
    test_plugin_tally.dma_bufs++;
    return add_key(connection, start, bytes, kind, key);
}

static bool is_registered(const struct connection *connection, const struct key *key, const char *start, size_t bytes)
{
    return (key == &connection->keys[0] || key == &connection->keys[1]) && key->start && start >= key->start &&
           start + bytes <= key->start + key->bytes;
}

/* GPU memory must still be there. */
static ncclResult_t deregister_memory(struct connection *connection, struct key *key)
{
    DEMAND(is_registered(connection, key, key->start, 0));
    if (key->kind == MEMORY_DEVICE) {
        identify(key);
        DEMAND(key->kind == MEMORY_DEVICE);
    }
    key->start = NULL;
    test_plugin_tally.keys--;
    return ncclSuccess;
}

/* With a NULL start, it finds room for another. */
static struct request *find_unflushed(struct connection *connection, const char *start)
{
    for (int i = 0; i < MOST_REQUESTS; i++)
        if (connection->unflushed[i].start == start)
            return &connection->unflushed[i];
    return NULL;
}

static bool stalls(enum stall what, const struct key *key)
{
    return test_plugin_tally.stalls == what && key->kind != MEMORY_PAGEABLE &&
           (test_plugin_tally.stalled_in = key->start);
}

static ncclResult_t post(struct connection *connection, char *start, size_t bytes, const struct key *key,
                         void **request)
{
    DEMAND(is_registered(connection, key, start, bytes) && !find_unflushed(connection, start));
    DEMAND(connection->end - connection->first < MOST_REQUESTS && !*request);
    if (++connection->calls % 5 == 0 || (connection->sends && stalls(STALLS_SENDS, key)))
        return ncclSuccess;
    struct request *made = *request = &connection->requests[connection->end++ % MOST_REQUESTS];
    *made = (struct request){connection, key,
                             start,      key->kind == MEMORY_DEVICE ? malloc(bytes) : NULL,
                             bytes,      connection->sends ? bytes : 0};
    if (made->copy && connection->sends)
        copy_with_gpu(&key->gpu, made->copy, start, bytes);
    return ncclSuccess;
}

static ncclResult_t post_send(struct connection *connection, char *start, length_t bytes, int tag,
                              const struct key *key, FROM_10(const void *event) void **request)
{
    FROM_10(DEMAND(!event)) DEMAND(connection->sends && tag == 0);
    if (behaves("refuses_sends"))
        return ncclSystemError;
    return post(connection, start, bytes, key, request);
}

static ncclResult_t post_recv(struct connection *connection, int count, char **starts, const length_t *bytes,
                              const int *tags, struct key **keys, FROM_10(void *const *events) void **request)
{
    FROM_10(DEMAND(!events[0])) DEMAND(!connection->sends && count == 1 && tags[0] == 0);
    return post(connection, starts[0], bytes[0], keys[0], request);
}

static void end_flush(struct request *flush)
{
    DEMAND(flush->key->start);
    if (!behaves("misses_gpu"))
        copy_with_gpu(&flush->key->gpu, flush->start, flush->copy, flush->bytes);
    free(flush->copy);
    *flush = (struct request){0};
}

/* A flush that gives no request has ended. */
static ncclResult_t post_flush(struct connection *connection, int count, char **starts, const int *bytes,
                               struct key **keys, void **request)
{
    demand_a_gpu();
    struct request *flush = find_unflushed(connection, starts[0]);
    DEMAND(count == 1 && flush && !flush->flush_polls && keys[0] == flush->key && bytes[0] == (int)flush->bytes);
    DEMAND(!*request);
    flush->flush_polls = ++connection->calls % 3;
    if (flush->flush_polls)
        *request = flush;
    else
        end_flush(flush);
    return ncclSuccess;
}

static void end_transfer(struct connection *connection, struct request *request)
{
    bool is_on_gpu = request->key->kind == MEMORY_DEVICE;
    if (is_on_gpu || request->key->kind == MEMORY_PINNED)
        (is_on_gpu ? test_plugin_tally.gpu_bytes : test_plugin_tally.pinned_bytes)[connection->sends] += request->bytes;
    if (is_on_gpu && !connection->sends) {
        struct request *room = find_unflushed(connection, NULL);
        DEMAND(room);
        *room = *request;
    } else {
        free(request->copy);
    }
    request->copy = NULL;
    connection->first++;
}

static ncclResult_t test(struct request *request, int *done, int *bytes)
{
    struct connection *connection = request->connection;
    if (request->flush_polls) {
        if ((*done = !--request->flush_polls))
            end_flush(request);
        return ncclSuccess;
    }
    char *payload = request->copy ?: request->start;
    DEMAND(request->key->start);
    DEMAND(request == &connection->requests[connection->first % MOST_REQUESTS]);
    *done = false;
    if (connection->era != era)
        return ncclInternalError;
    if (!connection->sends && stalls(STALLS_RECEIVES, request->key))
        return ncclSuccess;
    for (const size_t head = sizeof request->bytes; request->moved < head + request->bytes;) {
        bool in_head = request->moved < head;
        DEMAND(in_head || request->bytes <= request->posted);
        char *next = in_head ? (char *)&request->bytes + request->moved : payload + (request->moved - head);
        size_t left = head + (in_head ? 0 : request->bytes) - request->moved;
        ssize_t moved =
            connection->sends ? send(connection->fd, next, left, MSG_NOSIGNAL) : recv(connection->fd, next, left, 0);
        if (moved <= 0)
            return moved < 0 && errno == EAGAIN ? ncclSuccess : ncclRemoteError;
        request->moved += moved;
    }
    if (!connection->sends && behaves("dead"))
        return ncclSuccess;
    if (!connection->sends && behaves("alters"))
        payload[request->bytes - 1] ^= 1;
    end_transfer(connection, request);
    *done = true;
    *bytes = (int)request->posted;
    return ncclSuccess;
}

static ncclResult_t close_connection(struct connection *connection)
{
    demand_a_gpu();
    DEMAND(!connection->keys[0].start && !connection->keys[1].start);
    era += !connection->sends && connection->first != connection->end;
    static const volatile char *_Atomic unfinished;
    if (unfinished)
        (void)*unfinished;
    const struct request *first = &connection->requests[connection->first % MOST_REQUESTS];
    if (connection->first != connection->end && !first->copy)
        unfinished = first->start;
    for (int i = 0; i < MOST_REQUESTS; i++) {
        free(connection->requests[i].copy);
        free(connection->unflushed[i].copy);
    }
    close(connection->fd);
    free(connection);
    return ncclSuccess;
}

#define PASTE(name, version) name##version
#define NAMED(name, version) PASTE(name, version)
#define TABLE NAMED(ncclNetPlugin_v, VERSION)
extern const void *TABLE[];

#if VERSION >= 11
static ncclResult_t init(int **context, uint64_t job, const int *config, logger *log, const void *profiler)
{
    DEMAND(job && *config == -1 && profiler);
    *context = &own_context;
#elif VERSION == 10
static ncclResult_t init(logger *log, const void *profiler)
{
    DEMAND(profiler);
#else
static ncclResult_t init(logger *log)
{
#endif
    DEMAND(!inits++ && !own_context);
    log(3, 0x10, __FILE__, __LINE__, "the test plug-in starts, as version %d", VERSION);
    TABLE[2] = count_devices;
    return behaves("declines") ? ncclInternalError : ncclSuccess;
}

__attribute__((visibility("default"))) const void *TABLE[22] = {"Test net",
                                                                init,
                                                                NULL,
                                                                describe_device,
                                                                listen_for_peer,
                                                                connect_to_peer,
                                                                accept_peer,
                                                                register_memory,
                                                                register_dma_buf,
                                                                deregister_memory,
                                                                post_send,
                                                                post_recv,
                                                                post_flush,
                                                                test,
                                                                close_connection,
                                                                close_connection,
                                                                close_connection};
