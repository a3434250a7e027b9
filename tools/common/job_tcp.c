/* Carries the notes of a job whose launcher only sets variables. Rank 0 listens, collects
 * each round's notes and hands them to all. */
#include "common/job.h"
#include "common/tool.h"
#include <netdb.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <sys/resource.h>
#include <unistd.h>

struct hello {
    uint64_t job; /* tells this protocol, and this job, from others that use the port */
    int32_t size, rank;
};

enum { PROTOCOL_VERSION = 0x74740001 };

static int *streams; /* to each rank on rank 0, and to rank 0 elsewhere */
static struct launch_note *notes;

static int listen_on(const char *host, const char *port)
{
    /* A host's own name may resolve to loopback on that host alone, so only a literal one narrows the listener. */
    bool loopback = strncmp(host, "127.", 4) == 0 || strcmp(host, "::1") == 0 || strcmp(host, "localhost") == 0;
    struct addrinfo *addresses, hints = {.ai_flags = AI_PASSIVE, .ai_socktype = SOCK_STREAM};
    int error = getaddrinfo(host, port, &hints, &addresses);
    if (!error && !loopback) {
        hints.ai_family = addresses->ai_family;
        freeaddrinfo(addresses);
        error = getaddrinfo(NULL, port, &hints, &addresses);
    }
    if (error)
        die("cannot look up \"%s\", port \"%s\": %s", host, port, gai_strerror(error));
    int listener = socket(addresses->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (listener < 0 || setsockopt(listener, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int)) ||
        bind(listener, addresses->ai_addr, addresses->ai_addrlen) || listen(listener, SOMAXCONN))
        die("cannot listen on port %s: %m. Set MASTER_PORT to a free one", port);
    freeaddrinfo(addresses);
    return listener;
}

static void admit_all(int listener, struct hello own)
{
    struct rlimit files;
    getrlimit(RLIMIT_NOFILE, &files);
    files.rlim_cur = MIN(files.rlim_cur + own.size, files.rlim_max);
    setrlimit(RLIMIT_NOFILE, &files);

    uint64_t deadline = join_deadline();
    for (int rank = 1; rank < own.size; rank++)
        streams[rank] = -1;
    for (int missing = 1; missing < own.size;) {
        if (!socket_is_readable(listener, deadline))
            die("rank %d did not join in time. Check that it started, and can reach MASTER_ADDR", missing);
        int stream = accept4(listener, NULL, NULL, SOCK_CLOEXEC);
        if (stream < 0)
            die("cannot accept a connection: %m");
        struct hello hello;
        if (!socket_is_readable(stream, now_ns() + 10 * SECOND) ||
            recv(stream, &hello, sizeof hello, MSG_DONTWAIT) != sizeof hello || hello.job != own.job) {
            close(stream);
            continue;
        }
        if (hello.size != own.size || hello.rank < 1 || hello.rank >= own.size || streams[hello.rank] >= 0)
            die("a process joined as rank %d of %d, which does not fit this job of %d or is taken", hello.rank,
                hello.size, own.size);
        setsockopt(stream, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
        streams[hello.rank] = stream;
        while (missing < own.size && streams[missing] >= 0)
            missing++;
    }
    close(listener);
}

static ncclResult_t join(void)
{
    struct hello hello = {hash_mix(PROTOCOL_VERSION, launch.identity), launch.size, launch.rank};
    char port[16];
    snprintf(port, sizeof port, "%d", launch.port);
    streams = allocate(launch.size, sizeof *streams);
    notes = allocate(launch.size, sizeof *notes);
    if (launch.rank > 0) {
        TRY(socket_connect(launch.host, port, "rank 0", &streams[0]));
        return socket_send(streams[0], &hello, sizeof hello, "rank 0");
    }
    if (launch.size > 1)
        admit_all(listen_on(launch.host, port), hello);
    return ncclSuccess;
}

static ncclResult_t post(unsigned round, const struct launch_note *note)
{
    (void)round;
    if (launch.rank > 0) {
        TRY(socket_send(streams[0], note, sizeof *note, "rank 0"));
        TRY(socket_receive(streams[0], notes, launch.size * sizeof *note, "rank 0"));
        return ncclSuccess;
    }
    notes[0] = *note;
    char peer[32];
    for (int rank = 1; rank < launch.size; rank++) {
        snprintf(peer, sizeof peer, "rank %d", rank);
        TRY(socket_receive(streams[rank], &notes[rank], sizeof *note, peer));
    }
    for (int rank = 1; rank < launch.size; rank++) {
        snprintf(peer, sizeof peer, "rank %d", rank);
        TRY(socket_send(streams[rank], notes, launch.size * sizeof *note, peer));
    }
    return ncclSuccess;
}

static ncclResult_t fetch(unsigned round, int rank, struct launch_note *note)
{
    (void)round;
    *note = notes[rank];
    return ncclSuccess;
}

const struct launcher launcher_tcp = {join, post, fetch};
