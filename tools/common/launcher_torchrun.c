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

static void send_field(const void *data, uint64_t bytes)
{
    wire_send(store, &bytes, sizeof bytes, peer);
    wire_send(store, data, bytes, peer);
}

static void request(uint8_t kind, const char *name, unsigned number, int rank)
{
    char key[128];
    int length = snprintf(key, sizeof key, "%s/%s/%u/%d", prefix, name, number, rank);
    wire_send(store, &kind, 1, peer);
    if (kind == WAIT)
        wire_send(store, &(uint64_t){1}, sizeof(uint64_t), peer); /* how many keys */
    send_field(key, length);
}

static int64_t increment(const char *name, unsigned number, int rank)
{
    int64_t value = 1;
    request(ADD, name, number, rank);
    wire_send(store, &value, sizeof value, peer);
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
    wire_send(store, &(uint8_t){VALIDATE}, 1, peer);
    wire_send(store, &(uint32_t){STORE_MAGIC}, sizeof(uint32_t), peer);
    /* The store outlives a restart, and a program of a script that runs several. */
    int length = snprintf(prefix, sizeof prefix, "/tutti/%.10s", restarts ? restarts : "0");
    snprintf(prefix + length, sizeof prefix - length, "/%d", (int)increment("programs", 0, job->rank));
    if (variable("LOCAL_RANK"))
        job->local_rank = parse_integer("LOCAL_RANK", variable("LOCAL_RANK"), 0, MAX_PROCESSES);
    return true;
}

static void post(const struct job *job, unsigned round, const struct note *note)
{
    request(SET, "note", round % 2, job->rank);
    send_field(note, sizeof *note);
    if (increment("arrived", 0, 0) % job->size == 0)
        increment("complete", round, 0);
    uint8_t answer;
    request(WAIT, "complete", round, 0);
    wire_receive(store, &answer, 1, peer);
}

static void fetch(const struct job *job, unsigned round, int rank, struct note *note)
{
    (void)job;
    uint64_t bytes;
    request(GET, "note", round % 2, rank);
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
