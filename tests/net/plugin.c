/* A net plug-in of version VERSION, over Unix sockets. It is as awkward as the interface allows: calls often succeed
 * with nothing, test reports the size posted, init rewrites the table, closing a connection with receives posted
 * breaks all the others, an unfinished request's memory is read after that, and misuse ends the process.
 * TEST_PLUGIN may say that it "declines", that its port is "dead", or that it "alters" data. */
#include <errno.h>
#include <nccl.h>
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

enum { MOST_REQUESTS = 32, DEVICES = 2 };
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

struct request {
    struct connection *connection;
    char *start;
    uint64_t posted, bytes, moved; /* `bytes` goes before the payload */
};

struct connection {
    int fd, calls, era;
    bool sends;
    char *registered;
    size_t registered_bytes;
    unsigned first, end;
    struct request requests[MOST_REQUESTS];
};

static int own_context, inits;
static _Atomic int era;
static _Thread_local bool has_listened; /* one thread must set up both directions */

static bool behaves(const char *how)
{
    return strcmp(getenv("TEST_PLUGIN") ?: "", how) == 0;
}

static ncclResult_t count_devices(int *count)
{
    *count = DEVICES;
    return ncclSuccess;
}

static ncclResult_t describe_device(int device, struct properties *properties)
{
    *properties = (struct properties){"test", NULL, device, 1, 1, .speed = 1000, 1, 1, 1024, 1, .offload_version = 7};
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
    *handle = (struct handle){{AF_UNIX}, sizeof handle->address};
    int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    DEMAND(fd >= 0);
    struct sockaddr *address = (struct sockaddr *)&handle->address;
    if (bind(fd, address, sizeof(sa_family_t)) || listen(fd, 1) || getsockname(fd, address, &handle->length))
        return ncclSystemError;
    has_listened = true;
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
    if (++handle->calls < 3)
        return ncclSuccess;
    int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    DEMAND(fd >= 0);
    if (connect(fd, (struct sockaddr *)&handle->address, handle->length) != 0) {
        close(fd);
        return ncclSystemError;
    }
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

static ncclResult_t register_memory(struct connection *connection, char *start, size_t bytes, int kind, void **key)
{
    DEMAND(kind == 1 && !connection->registered);
    connection->registered = start;
    connection->registered_bytes = bytes;
    *key = &connection->registered;
    return ncclSuccess;
}

static ncclResult_t deregister_memory(struct connection *connection, char **key)
{
    DEMAND(key == &connection->registered);
    *key = NULL;
    return ncclSuccess;
}

static ncclResult_t post(struct connection *connection, char *start, size_t bytes, char **key, void **request)
{
    DEMAND(key == &connection->registered && start >= *key && start + bytes <= *key + connection->registered_bytes);
    DEMAND(connection->end - connection->first < MOST_REQUESTS && !*request);
    if (++connection->calls % 5 == 0)
        return ncclSuccess;
    struct request *made = *request = &connection->requests[connection->end++ % MOST_REQUESTS];
    *made = (struct request){connection, start, bytes, connection->sends ? bytes : 0};
    return ncclSuccess;
}

static ncclResult_t post_send(struct connection *connection, char *start, length_t bytes, int tag, char **key,
                              FROM_10(const void *event) void **request)
{
    FROM_10(DEMAND(!event)) DEMAND(connection->sends && tag == 0);
    return post(connection, start, bytes, key, request);
}

static ncclResult_t post_recv(struct connection *connection, int count, char **starts, const length_t *bytes,
                              const int *tags, char ***keys, FROM_10(void *const *events) void **request)
{
    FROM_10(DEMAND(!events[0])) DEMAND(!connection->sends && count == 1 && tags[0] == 0);
    return post(connection, starts[0], bytes[0], keys[0], request);
}

static ncclResult_t test(struct request *request, int *done, int *bytes)
{
    struct connection *connection = request->connection;
    DEMAND(request == &connection->requests[connection->first % MOST_REQUESTS]);
    *done = false;
    if (connection->era != era)
        return ncclInternalError;
    for (const size_t head = sizeof request->bytes; request->moved < head + request->bytes;) {
        bool in_head = request->moved < head;
        DEMAND(in_head || request->bytes <= request->posted);
        char *next = in_head ? (char *)&request->bytes + request->moved : request->start + (request->moved - head);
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
        request->start[request->bytes - 1] ^= 1;
    connection->first++;
    *done = true;
    *bytes = (int)request->posted;
    return ncclSuccess;
}

static ncclResult_t close_connection(struct connection *connection)
{
    DEMAND(!connection->registered);
    era += !connection->sends && connection->first != connection->end;
    static const volatile char *_Atomic unfinished;
    if (unfinished)
        (void)*unfinished;
    if (connection->first != connection->end)
        unfinished = connection->requests[connection->first % MOST_REQUESTS].start;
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
                                                                NULL,
                                                                deregister_memory,
                                                                post_send,
                                                                post_recv,
                                                                NULL,
                                                                test,
                                                                close_connection,
                                                                close_connection,
                                                                close_connection};
