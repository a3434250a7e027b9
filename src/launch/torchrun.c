/* Joins a job of torchrun, through the TCPStore that its agent keeps at MASTER_PORT (PyTorch 2.2 or later).
 * A request is one byte and its fields. A field is a 64-bit length and that many bytes. */
#include "launch/launch.h"
#include <stdio.h>
#include <unistd.h>

enum store_request { VALIDATE = 0, SET = 1, GET = 3, ADD = 4, WAIT = 6 };
enum { STORE_MAGIC = 0x3c85f7ce };

static const char peer[] = "torchrun's store";
static int store;
static char prefix[64];

static char *put_field(char *end, const void *data, uint64_t bytes)
{
    return mempcpy(mempcpy(end, &bytes, sizeof bytes), data, bytes);
}

/* In one write, as PyTorch's own client does: its server drops connections whose requests come in small pieces. */
static ncclResult_t request(enum store_request kind, const char *name, unsigned number, int rank,
                            const struct launch_note *note)
{
    static const uint64_t one = 1;
    char key[128], message[2 * sizeof key + sizeof *note] = {kind}, *end = message + 1;
    if (kind == WAIT)
        end = mempcpy(end, &one, sizeof one); /* how many keys */
    end = put_field(end, key, snprintf(key, sizeof key, "%s/%s/%u/%d", prefix, name, number, rank));
    if (kind == ADD)
        end = mempcpy(end, &one, sizeof one);
    if (kind == SET)
        end = put_field(end, note, sizeof *note);
    return socket_send(store, message, end - message, peer);
}

static ncclResult_t increment(const char *name, unsigned number, int rank, int64_t *value)
{
    TRY(request(ADD, name, number, rank, NULL));
    return socket_receive(store, value, sizeof *value, peer);
}

static ncclResult_t join(void)
{
    const char *use_store = variable("TORCHELASTIC_USE_AGENT_STORE"),
               *restarts = variable("TORCHELASTIC_RESTART_COUNT");
    const char *host = variable("MASTER_ADDR"), *port = variable("MASTER_PORT");
    if (!use_store || strcmp(use_store, "True") != 0 || !host || !port)
        return ncclSuccess;
    TRY(launch_from_variables("torchrun", "RANK", "WORLD_SIZE"));
    if (!launch.name)
        return ncclSuccess;
    TRY(socket_connect(host, port, peer, &store));
    char greeting[1 + sizeof(uint32_t)] = {VALIDATE};
    memcpy(greeting + 1, &(uint32_t){STORE_MAGIC}, sizeof(uint32_t));
    TRY(socket_send(store, greeting, sizeof greeting, peer));
    /* The store outlives a restart, and a program of a script that runs several. */
    int length = snprintf(prefix, sizeof prefix, "/tutti/%.10s", restarts ? restarts : "0");
    int64_t program;
    TRY(increment("programs", 0, launch.rank, &program));
    snprintf(prefix + length, sizeof prefix - length, "/%d", (int)program);
    return variable("LOCAL_RANK") ? variable_number("LOCAL_RANK", 0, MAX_PROCESSES, &launch.local_rank) : ncclSuccess;
}

static ncclResult_t post(unsigned round, const struct launch_note *note)
{
    int64_t count;
    TRY(request(SET, "note", round % 2, launch.rank, note));
    TRY(increment("arrived", 0, 0, &count));
    if (count % launch.size == 0)
        TRY(increment("complete", round, 0, &count));
    uint8_t answer;
    TRY(request(WAIT, "complete", round, 0, NULL));
    TRY(socket_receive(store, &answer, 1, peer));
    return ncclSuccess;
}

static ncclResult_t fetch(unsigned round, int rank, struct launch_note *note)
{
    uint64_t bytes;
    TRY(request(GET, "note", round % 2, rank, NULL));
    TRY(socket_receive(store, &bytes, sizeof bytes, peer));
    if (bytes != sizeof *note)
        return fail(ncclRemoteError, "%s speaks another protocol than that of PyTorch 2.2 and later", peer);
    TRY(socket_receive(store, note, sizeof *note, peer));
    return ncclSuccess;
}

static ncclResult_t leave(void)
{
    close(store);
    return ncclSuccess;
}

const struct launcher launcher_torchrun = {join, post, fetch, leave};
