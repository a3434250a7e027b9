#include "bootstrap/oob/failure_report.h"
#include "base/log.h"
#include "topo/identity.h"
#include <linux/close_range.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { PATIENCE_SECONDS = 2 };

struct errand {
    int kept;
    void (*run)(void *argument);
    void *argument;
};

static void *run_errand(void *argument)
{
    const struct errand *errand = argument;
    int last = MAX(errand->kept, STDERR_FILENO);
    log_is_muted = true;
    /* The first call gives this thread a copy of the table, so the second closes nothing of the process's. */
    if (syscall(SYS_close_range, last + 1, ~0U, CLOSE_RANGE_UNSHARE) == 0)
        syscall(SYS_close_range, STDERR_FILENO + 1, last - 1, 0);
    errand->run(errand->argument);
    return NULL;
}

void with_spare_descriptors(int kept, void (*run)(void *argument), void *argument)
{
    struct errand errand = {kept, run, argument};
    pthread_t thread;
    if (thread_start(&thread, "tutti-errand", run_errand, &errand) == ncclSuccess)
        pthread_join(thread, NULL);
    else
        run(argument);
}

/* The connection lies on the stack, and its socket blocks. */
struct word {
    struct connection connection;
    struct frame_header header;
    const void *bytes;
    bool answered;
};

static bool put(const struct connection *connection, const void *bytes, size_t size)
{
    return size == 0 || (connection->tls ? tls_write(connection->tls, bytes, size)
                                         : send(connection->watcher.fd, bytes, size, MSG_NOSIGNAL)) == (ssize_t)size;
}

static bool hears(struct connection *connection, enum reply_status status)
{
    struct hello_reply *answer = &connection->greeting.answer;
    return recv(connection->watcher.fd, answer, sizeof *answer, MSG_WAITALL) == sizeof *answer &&
           answer->magic == REPLY_MAGIC && answer->status == status;
}

static bool shake_hands(struct connection *connection)
{
    const struct hello_reply *answer = &connection->greeting.answer;
    if (random_bytes(connection->hello.nonce, sizeof connection->hello.nonce) != ncclSuccess ||
        !put(connection, &connection->hello, sizeof connection->hello))
        return false;
    if (!connection->over_tcp)
        return connection_is_own_user(connection) && hears(connection, REPLY_WELCOME);
    if (!hears(connection, REPLY_CHALLENGE))
        return false;
    uint8_t proof[DIGEST_BYTES];
    memcpy(connection->challenge, answer->bytes, DIGEST_BYTES);
    loop_lock();
    ncclResult_t proved = connection_prove(connection, true, proof);
    loop_unlock();
    if (proved != ncclSuccess || !put(connection, proof, sizeof proof) || !hears(connection, REPLY_WELCOME))
        return false;
    loop_lock();
    bool sound = connection_proof_holds(connection, answer->bytes) &&
                 (!connection->hello.encrypted || tls_open(connection->watcher.fd, false, &connection->credentials.key,
                                                           &connection->tls) == ncclSuccess);
    loop_unlock();
    return sound && (!connection->tls || tls_handshake(connection->tls) == 0);
}

static bool say_at(struct word *word, const union socket_address *address, socklen_t length)
{
    struct connection *connection = &word->connection;
    int fd = connection->watcher.fd = socket(address->any.sa_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (fd < 0)
        return false;
    struct timeval patience = {PATIENCE_SECONDS};
    setsockopt(fd, SOL_SOCKET, SO_SNDTIMEO, &patience, sizeof patience);
    setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof patience);
    size_t size = word->header.size;
    char spare[FRAME_ALIGNMENT] = {0};
    bool answered = connect(fd, &address->any, length) == 0 && shake_hands(connection) &&
                    put(connection, &word->header, sizeof word->header) && put(connection, word->bytes, size) &&
                    put(connection, spare, round_up(size, FRAME_ALIGNMENT) - size) &&
                    (connection->tls ? tls_read(connection->tls, spare, 1) : recv(fd, spare, 1, 0)) == 1;
    tls_close(connection->tls);
    connection->tls = NULL;
    close(fd);
    return answered;
}

static void say_word(void *argument)
{
    struct word *word = argument;
    struct connection *connection = &word->connection;
    const struct endpoint *target = &connection->dial.target;
    /* Finding the place takes a descriptor too. */
    connection->over_tcp = target->place != identity_of_place();
    connection->hello.encrypted = connection->over_tcp && connection->credentials.key.present;
    union socket_address address;
    if (!connection->over_tcp)
        word->answered = say_at(word, &address, name_to_socket(target->name, &address));
    for (int i = 0; connection->over_tcp && i < ENDPOINT_ADDRESSES && target->addresses[i].port && !word->answered; i++)
        word->answered = say_at(word, &address, address_to_socket(&target->addresses[i], &address));
}

bool last_word_send(const struct endpoint *target, struct hello hello, const struct credentials *credentials,
                    uint32_t type, const void *bytes, size_t size)
{
    hello.magic = HELLO_MAGIC;
    hello.version = PROTOCOL_VERSION;
    struct word word = {
        {.hello = hello, .calling = true, .credentials = *credentials, .dial.target = *target}, {type, size}, bytes};
    with_spare_descriptors(-1, say_word, &word);
    return word.answered;
}
