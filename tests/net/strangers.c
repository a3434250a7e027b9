/* Whoever does not belong to a job stays out of it, and does it no harm. */
#include "bootstrap/id.h"
#include "bootstrap/wire.h"
#include "net/lab.h"
#include <arpa/inet.h>
#include <linux/if_ether.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { PORT = 5000, NOBODY = 65534 };
static const char comm_id[] = "127.0.0.1:5000";

static union socket_address loopback(int port)
{
    return (union socket_address){.v4 = {AF_INET, htons(port), {htonl(INADDR_LOOPBACK)}}};
}

static int call(int port, const void *bytes, size_t size)
{
    union socket_address address = loopback(port);
    int fd = socket(AF_INET, SOCK_STREAM, 0);
    REQUIRE(NULL, fd >= 0 && connect(fd, &address.any, sizeof address.v4) == 0, "cannot connect: %m");
    send(fd, bytes, size, MSG_NOSIGNAL);
    return fd;
}

static struct hello_reply read_reply(int fd)
{
    struct hello_reply reply;
    REQUIRE(NULL, recv(fd, &reply, sizeof reply, MSG_WAITALL) == sizeof reply, "no answer");
    return reply;
}

static void pretend_host(int rank)
{
    setenv("NCCL_HOSTID", (char[]){'a' + rank, 0}, 1);
}

static void join_after_strangers(int rank, int nranks)
{
    pretend_host(rank);
    lab_await(&board->stage, rank == 2);
    ncclComm_t comm = lab_join(rank, nranks);
    board->arrived++;
    lab_await(&board->stage, 2);
    MUST(NULL, lab_sum(comm, 1000));
    MUST(NULL, ncclCommDestroy(comm));
}

/* Silent callers stay on the line, in greater numbers than the library keeps. */
static void pester(int port, uint64_t ticket)
{
    static char junk[100000];
    for (size_t i = 0; i < sizeof junk; i++)
        junk[i] = (char)hash_mix(1, i);
    struct hello hello = {HELLO_MAGIC, PROTOCOL_VERSION, .ticket = ticket};
    for (int i = 0; i < 150; i++)
        call(port, &hello, i % 3 * sizeof hello / 2);
    close(call(port, junk, sizeof junk));
    close(call(port, "GET / HTTP/1.0\r\n\r\n", 18));
    int reset = call(port, &hello, 5);
    setsockopt(reset, SOL_SOCKET, SO_LINGER, &(struct linger){1, 0}, sizeof(struct linger));
    close(reset);
}

static void junk(void)
{
    lab_start(3, join_after_strangers);
    ncclUniqueId bytes = lab_id(-1);
    struct id id;
    MUST(NULL, id_parse(&bytes, &id));
    int port = id.endpoint.addresses[0].port;
    pester(port, id.ticket);

    /* The ticket is no secret. It earns a challenge, and a wrong proof earns nothing. */
    struct hello hello = {HELLO_MAGIC, PROTOCOL_VERSION, .ticket = id.ticket, .rank = 2};
    int fd = call(port, &hello, sizeof hello);
    struct hello_reply reply = read_reply(fd);
    REQUIRE(NULL, reply.status == REPLY_CHALLENGE, "status %d", reply.status);
    send(fd, reply.bytes, DIGEST_BYTES, 0);
    reply = read_reply(fd);
    REQUIRE(NULL, reply.status == REPLY_OTHER_SECRET && !memcmp(reply.bytes, (char[DIGEST_BYTES]){0}, DIGEST_BYTES),
            "status %d", reply.status);
    hello.version = 77;
    reply = read_reply(call(port, &hello, offsetof(struct hello, encrypted)));
    REQUIRE(NULL, reply.status == REPLY_OTHER_VERSION && reply.version == PROTOCOL_VERSION, "version 77 passed");

    board->stage = 1;
    lab_await(&board->arrived, 3);
    pester(port, id.ticket);
    board->stage = 2;
    lab_finish(3);
}

static ncclResult_t join_at_comm_id(ncclComm_t *comm, int rank, int nranks)
{
    ncclUniqueId id;
    setenv("NCCL_COMM_ID", comm_id, 1);
    MUST(NULL, ncclGetUniqueId(&id));
    return ncclCommInitRank(comm, nranks, id, rank);
}

static void meet_impostor(int rank, int nranks)
{
    static const char *const complaints[] = {"protocol version 77, and this library version 6", "the job's secret"};
    for (int i = 0; i < 2; i++)
        REFUSED(join_at_comm_id(&(ncclComm_t){0}, rank + 1, nranks + 1), ncclInvalidUsage, complaints[i]);
}

static void impostor(void)
{
    lab_start(1, meet_impostor);
    union socket_address address = loopback(PORT);
    int listener = socket(AF_INET, SOCK_STREAM, 0);
    REQUIRE(NULL, listener >= 0 && !bind(listener, &address.any, sizeof address.v4) && !listen(listener, 4),
            "cannot listen: %m");
    for (int i = 0; i < 2; i++) {
        struct hello_reply welcome = {REPLY_MAGIC, i ? PROTOCOL_VERSION : 77, REPLY_WELCOME};
        int fd = accept(listener, NULL, NULL);
        REQUIRE(NULL, fd >= 0 && send(fd, &welcome, sizeof welcome, 0) > 0, "cannot answer: %m");
    }
    lab_finish(1);
}

static void set_psk(const char *psk)
{
    ncclEncryptionConfig_t config = NCCL_ENCRYPTION_CONFIG_INITIALIZER;
    config.mode = psk ? NCCL_ENCRYPTION_MODE_PSK : NCCL_ENCRYPTION_MODE_NONE;
    config.psk = psk;
    MUST(NULL, ncclSetEncryption(&config));
}

static void try_wrong_keys_first(int rank, int nranks)
{
    static const char psk[] = "the key that all true ranks are given";
    static ncclComm_t comm; /* where a leak checker finds it */
    pretend_host(rank);
    if (rank == 1) {
        REFUSED(join_at_comm_id(&comm, rank, nranks), ncclInvalidUsage, "it requires encryption");
        set_psk("another key, which is long enough to be taken");
        REFUSED(join_at_comm_id(&comm, rank, nranks), ncclInvalidUsage, "one TUTTI_KEY");
        setenv("TUTTI_KEY", "sesame", 1);
        REFUSED(join_at_comm_id(&comm, rank, nranks), ncclInvalidUsage, "TLS handshake failed");
    }
    setenv("TUTTI_KEY", "sesame", 1);
    set_psk(psk);
    MUST(NULL, join_at_comm_id(&comm, rank, nranks));
    /* It exits with the communicator alive. */
    MUST(NULL, lab_sum(comm, 100000));
}

static void wrong_keys(void)
{
    lab_run(2, try_wrong_keys_first);
}

static const char marker[] = "plain to see on the wire";
static const char *psk_in_use;

static void send_marker(int rank, int nranks)
{
    char text[sizeof marker];
    pretend_host(rank);
    set_psk(psk_in_use);
    ncclComm_t comm = lab_join(rank, nranks);
    MUST(NULL, ncclBroadcast(marker, text, sizeof text, ncclChar, 0, comm, NULL));
    REQUIRE(NULL, strcmp(text, marker) == 0, "wrong text");
    MUST(NULL, ncclCommDestroy(comm));
}

/* It captures the packets of the scenario's own namespace. */
static void encryption(void)
{
    for (int encrypted = 0; encrypted < 2; encrypted++) {
        psk_in_use = encrypted ? "a key for the two ranks of this test" : NULL;
        int tap = socket(AF_PACKET, SOCK_RAW | SOCK_NONBLOCK, htons(ETH_P_IP)), packets = 0;
        REQUIRE(NULL, tap >= 0, "cannot capture packets: %m");
        setsockopt(tap, SOL_SOCKET, SO_RCVBUF, &(int){MIB}, sizeof(int));
        lab_run(2, send_marker);
        bool seen = false, secret_seen = false;
        char packet[4096];
        for (ssize_t size; (size = recv(tap, packet, sizeof packet, 0)) > 0; packets++) {
            seen |= memmem(packet, size, marker, sizeof marker) != NULL;
            secret_seen |= memmem(packet, size, board->id.internal + offsetof(struct id, secret), 8) != NULL;
        }
        REQUIRE(NULL, packets && seen == !encrypted && !secret_seen, "%d packets; data seen: %d; secret seen: %d",
                packets, seen, secret_seen);
    }
}

static void knock_as_nobody(int rank, int nranks)
{
    if (rank < 2) {
        lab_await(&board->stage, rank);
        lab_join_and_sum(rank, nranks - 1);
        return;
    }
    struct id id;
    ncclUniqueId bytes = lab_id(rank);
    MUST(NULL, id_parse(&bytes, &id));
    union socket_address address;
    socklen_t length = name_to_socket(id.endpoint.name, &address);
    REQUIRE(NULL, seteuid(NOBODY) == 0, "cannot change user: %m");
    int fd = socket(AF_UNIX, SOCK_STREAM, 0);
    REQUIRE(NULL, fd >= 0 && connect(fd, &address.any, length) == 0 && seteuid(0) == 0, "cannot connect: %m");
    send(fd, &(struct hello){HELLO_MAGIC, PROTOCOL_VERSION, .ticket = id.ticket}, sizeof(struct hello), MSG_NOSIGNAL);
    REQUIRE(NULL, read_reply(fd).status == REPLY_OTHER_USER, "another user was let in");
    board->stage = 1;
}

static void other_user(void)
{
    if (seteuid(NOBODY) != 0 || seteuid(0) != 0)
        exit(EXIT_SKIPPED);
    lab_run(3, knock_as_nobody);
}

const struct scenario stranger_scenarios[] = {
    {"strangers_junk", junk},
    {"strangers_impostor", impostor},
    {"strangers_wrong_keys", wrong_keys},
    {"strangers_encryption", encryption},
    {"other_user", other_user},
    {0},
};
