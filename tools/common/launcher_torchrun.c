/* Joins a job of torchrun, through the TCPStore that its agent keeps at MASTER_PORT (PyTorch 2.2 or later).
 * A request is one byte and its fields. A field is a 64-bit length and that many bytes. */
#include "common/launcher.h"
#include <stdio.h>
#include <string.h>
#include <unistd.h>

enum request { VALIDATE = 0, SET = 1, GET = 3, ADD = 4, WAIT = 6 };
enum { STORE_MAGIC = 0x3c85f7ce };

static const char peer[] = "torchrun's store";
static int store;
static char prefix[64];

static char *put_field(char *end, const void *data, uint64_t bytes)
{
    return mempcpy(mempcpy(end, &bytes, sizeof bytes), data, bytes);
}

/* In one write, as PyTorch's own client does: its server drops connections whose requests come in small pieces. */
static void request(enum request kind, const char *name, unsigned number, int rank, const struct note *note)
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
    wire_send(store, message, end - message, peer);
}

static int64_t increment(const char *name, unsigned number, int rank)
{
    int64_t value;
    request(ADD, name, number, rank, NULL);
    wire_receive(store, &value, sizeof value, peer);
    return value;
}

static bool join(struct job *job)
{
    const char *use_store = variable("TORCHELASTIC_USE_AGENT_STORE"),
               *restarts = variable("TORCHELASTIC_RESTART_COUNT");
    const char *host = variable("MASTER_ADDR"), *port = variable("MASTER_PORT");
    if (!use_store || strcmp(use_store, "True") != 0 || !host || !port ||
        !job_from_variables(job, "torchrun", "RANK", "WORLD_SIZE"))
        return false;
    store = wire_connect(host, port, peer);
    char greeting[1 + sizeof(uint32_t)] = {VALIDATE};
    memcpy(greeting + 1, &(uint32_t){STORE_MAGIC}, sizeof(uint32_t));
    wire_send(store, greeting, sizeof greeting, peer);
    /* The store outlives a restart, and a program of a script that runs several. */
    int length = snprintf(prefix, sizeof prefix, "/tutti/%.10s", restarts ? restarts : "0");
    snprintf(prefix + length, sizeof prefix - length, "/%d", (int)increment("programs", 0, job->rank));
    if (variable("LOCAL_RANK"))
        job->local_rank = parse_integer("LOCAL_RANK", variable("LOCAL_RANK"), 0, MAX_PROCESSES);
    return true;
}

static void post(const struct job *job, unsigned round, const struct note *note)
{
    request(SET, "note", round % 2, job->rank, note);
    if (increment("arrived", 0, 0) % job->size == 0)
        increment("complete", round, 0);
    uint8_t answer;
    request(WAIT, "complete", round, 0, NULL);
    wire_receive(store, &answer, 1, peer);
}

static void fetch(const struct job *job, unsigned round, int rank, struct note *note)
{
    (void)job;
    uint64_t bytes;
    request(GET, "note", round % 2, rank, NULL);
    wire_receive(store, &bytes, sizeof bytes, peer);
    if (bytes != sizeof *note)
        die("%s speaks another protocol than that of PyTorch 2.2 and later", peer);
    wire_receive(store, note, sizeof *note, peer);
}

static void leave(const struct job *job)
{
    (void)job;
    close(store);
}

const struct launcher launcher_torchrun = {join, post, fetch, leave};
