/* Joins a job whose launcher only sets variables: PyTorch's four, or those of a plain srun. Rank 0 listens, collects
 * each round's notes and hands them to all. */
#include "common/launcher.h"
#include <netdb.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

struct hello {
    uint64_t job; /* tells this protocol, and this job, from others that use the port */
    int32_t size, rank;
};

enum { PROTOCOL_VERSION = 0x74740001 };

static int *streams; /* to each rank on rank 0, and to rank 0 elsewhere */
static struct note *notes;

/* The first name of a list such as "gpu[03-08,11],cpu1". */
static char *first_node(const char *list)
{
    char *name = allocate(strlen(list) + 1, 1), *end = name;
    while (*list && *list != ',') {
        bool range = *list == '[';
        size_t length = range ? strcspn(++list, "-,]") : 1;
        end = mempcpy(end, list, length);
        list += range ? strcspn(list, "]") : 1;
        list += range && *list;
    }
    return name;
}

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

static bool readable(int stream, uint64_t deadline)
{
    uint64_t now = now_ns();
    struct pollfd poller = {stream, POLLIN};
    return now < deadline && poll(&poller, 1, MIN((deadline - now) / MILLISECOND + 1, INT_MAX)) > 0;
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
        if (!readable(listener, deadline))
            die("rank %d did not join in time. Check that it started, and can reach MASTER_ADDR", missing);
        int stream = accept4(listener, NULL, NULL, SOCK_CLOEXEC);
        if (stream < 0)
            die("cannot accept a connection: %m");
        struct hello hello;
        if (!readable(stream, now_ns() + 10 * SECOND) ||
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

static void meet(const struct job *job, const char *host, const char *port, uint64_t identity)
{
    struct hello hello = {hash_mix(PROTOCOL_VERSION, identity), job->size, job->rank};
    streams = allocate(job->size, sizeof *streams);
    notes = allocate(job->size, sizeof *notes);
    if (job->rank > 0) {
        streams[0] = wire_connect(host, port, "rank 0");
        wire_send(streams[0], &hello, sizeof hello, "rank 0");
    } else if (job->size > 1) {
        admit_all(listen_on(host, port), hello);
    }
}

static bool join(struct job *job)
{
    const char *host = variable("MASTER_ADDR"), *port = variable("MASTER_PORT");
    if (host && port && job_from_variables(job, "MASTER_ADDR", "RANK", "WORLD_SIZE")) {
        meet(job, host, port, 0);
        return true;
    }
    /* A batch script has SLURM_NTASKS too, but is one process. Only srun sets the step's variables. */
    const char *nodes = variable("SLURM_STEP_NODELIST"), *id = variable("SLURM_JOB_ID"),
               *step = variable("SLURM_STEP_ID");
    if (!nodes || !id || !step || !job_from_variables(job, "srun", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS"))
        return false;
    uint64_t identity = hash_mix(hash_mix(0, atol(id)), atol(step));
    char *first = first_node(nodes), *own_port = text_of("%d", (int)(20000 + identity % 12000));
    meet(job, host ? host : strcmp(first, nodes) == 0 ? "127.0.0.1" : first, port ? port : own_port, identity);
    free(first);
    free(own_port);
    return true;
}

static void post(const struct job *job, unsigned round, const struct note *note)
{
    (void)round;
    if (job->rank > 0) {
        wire_send(streams[0], note, sizeof *note, "rank 0");
        wire_receive(streams[0], notes, job->size * sizeof *note, "rank 0");
        return;
    }
    notes[0] = *note;
    char peer[32];
    for (int rank = 1; rank < job->size; rank++) {
        snprintf(peer, sizeof peer, "rank %d", rank);
        wire_receive(streams[rank], &notes[rank], sizeof *note, peer);
    }
    for (int rank = 1; rank < job->size; rank++) {
        snprintf(peer, sizeof peer, "rank %d", rank);
        wire_send(streams[rank], notes, job->size * sizeof *note, peer);
    }
}

static void fetch(const struct job *job, unsigned round, int rank, struct note *note)
{
    (void)job, (void)round;
    *note = notes[rank];
}

const struct launcher launcher_tcp = {join, post, fetch};
