#include "rma/batch.h"
#include <stdatomic.h>

enum { ALIGNMENT = 16, MOST_PAYLOAD = RMA_BATCH_BYTES - RMA_BATCH_HEADER - sizeof(struct rma_message) };
_Static_assert(sizeof(struct rma_message) % ALIGNMENT == 0, "payloads are aligned");

ncclResult_t batch_take_buffer(const struct rma_local *local, struct rma_batch *batch)
{
    if (!batch->bytes && local->copier)
        return local->copier->take_buffer(local->copier, &batch->bytes);
    if (!batch->bytes)
        batch->bytes = TRY_ALLOC(calloc(1, RMA_BATCH_BYTES), "a batch of puts");
    return ncclSuccess;
}

void batch_return_buffer(const struct rma_local *local, struct rma_batch *batch)
{
    if (batch->bytes && local->copier)
        local->copier->return_buffer(local->copier, batch->bytes);
    else
        free(batch->bytes);
}

static ncclResult_t copy(const struct rma_local *local, void *to, const void *from, size_t bytes)
{
    if (bytes && local->copier)
        return local->copier->copy(local->copier, to, from, bytes);
    if (bytes)
        memcpy(to, from, bytes);
    return ncclSuccess;
}

static ncclResult_t await_copies(const struct rma_local *local)
{
    return local->copier ? local->copier->wait(local->copier) : ncclSuccess;
}

static const struct rma_region *find_region(const struct rma_local *local, uint64_t key)
{
    const struct rma_region *region = local->regions;
    while (region && region->key != key)
        region = region->next;
    return region;
}

/* `issuer` is the rank that posted the operation. */
static ncclResult_t locate(const struct rma_local *local, int issuer, struct rma_place place, size_t bytes,
                           char **address)
{
    const struct rma_region *region = find_region(local, place.key);
    bool fits = region && place.offset <= region->bytes && bytes <= region->bytes - place.offset;
    *address = fits ? region->base + place.offset : NULL;
    if (fits || !bytes)
        return ncclSuccess;
    char who[RANK_TEXT_BYTES], self[RANK_TEXT_BYTES];
    team_describe(local->team, issuer, who);
    team_describe(local->team, local->team->rank, self);
    if (!region)
        return fail(ncclInvalidUsage, "a put or get by %s uses a window that %s has deregistered, or never had", who,
                    self);
    return fail(ncclInvalidUsage, "a put or get by %s reaches byte %lu of a window, but %s has only %zu bytes there",
                who, place.offset + bytes, self, region->bytes);
}

/* False unless all of it has been written. Acquire: the poster's writes to the source, before its descriptor. */
static bool read_descriptor(const struct rma_queues *queues, size_t queue, uint32_t number, tuttiGinDescriptor *read)
{
    const uint64_t *words = descriptor_at(queues, queue, number);
    for (int i = 0; i < descriptor_words(queues->version); i++)
        if (!((read->words[i] = __atomic_load_n(&words[i], __ATOMIC_ACQUIRE)) & 1))
            return false;
    descriptor_upgrade(read, queues->version);
    return true;
}

static bool read_next(const struct rma_queues *queues, size_t queue, tuttiGinDescriptor *next)
{
    uint32_t taken = queues->cursors[queue].taken;
    return taken - queues->consumed[queue] < queues->depth && read_descriptor(queues, queue, taken, next);
}

static size_t message_bytes(const struct rma_message *message)
{
    return sizeof *message + (message->kind == MESSAGE_GET ? 0 : round_up(message->bytes, ALIGNMENT));
}

/* The payload that one more message can have, or 0 if the batch is full. */
static size_t room_in(const struct rma_batch *batch)
{
    size_t used = MAX(batch->size, RMA_BATCH_HEADER) + sizeof(struct rma_message);
    return used < RMA_BATCH_BYTES ? RMA_BATCH_BYTES - used : 0;
}

/* Gives the place for the payload. */
static char *append(struct rma_batch *batch, struct rma_message message)
{
    char *at = batch->bytes + MAX(batch->size, RMA_BATCH_HEADER);
    memcpy(at, &message, sizeof message);
    batch->size = at - batch->bytes + message_bytes(&message);
    memcpy(batch->bytes, &batch->size, sizeof batch->size);
    return at + sizeof message;
}

static ncclResult_t describe_signal(const struct rma_queues *queues, unsigned context, const tuttiGinDescriptor *given,
                                    struct rma_message *message)
{
    message->amount = given->kind & TUTTI_GIN_SIGNAL_INC ? 1 : (uint64_t)given->amountHigh << 16 | given->amountLow;
    if (given->kind & TUTTI_GIN_WINDOW_SIGNAL) {
        message->signal = (struct rma_place){given->fromWindow, given->fromOffset};
    } else if (given->kind & (TUTTI_GIN_SIGNAL_INC | TUTTI_GIN_SIGNAL_ADD)) {
        if (given->signal >= queues->nsignals)
            return fail(ncclInvalidUsage, "a kernel uses signal %u, but ncclDevCommCreate was asked for only %u",
                        (unsigned)given->signal, queues->nsignals);
        size_t number = (size_t)context * queues->nsignals + given->signal;
        message->signal = (struct rma_place){queues->signal_key, queues->signal_offset + number * sizeof(uint64_t)};
    }
    return ncclSuccess;
}

/* Adds as much of a put as fits. The signal goes with the last part. */
static ncclResult_t add_put(const struct rma_local *local, struct rma_batch *batch, const struct rma_queues *queues,
                            size_t queue, const tuttiGinDescriptor *given)
{
    struct rma_cursor *cursor = &queues->cursors[queue];
    if (given->kind & TUTTI_GIN_COUNTER && given->counter >= queues->ncounters)
        return fail(ncclInvalidUsage, "a kernel uses counter %u, but ncclDevCommCreate was asked for only %u",
                    (unsigned)given->counter, queues->ncounters);
    if (given->kind & TUTTI_GIN_INLINE && given->bytes > sizeof(uint64_t))
        return fail(ncclInvalidUsage, "a kernel puts a value of %zu bytes, but the most is 8", (size_t)given->bytes);
    size_t done = cursor->progress, left = (size_t)given->bytes - done, bytes = MIN(left, room_in(batch));
    struct rma_message message = {MESSAGE_PUT, bytes, {given->toWindow, (uint64_t)given->toOffset + done}};
    if (bytes == left)
        TRY(describe_signal(queues, queue / local->nranks, given, &message));
    *cursor = bytes == left ? (struct rma_cursor){cursor->taken + 1}
                            : (struct rma_cursor){cursor->taken, .progress = done + bytes};
    char *payload = append(batch, message);
    struct rma_place source = {given->fromWindow, (uint64_t)given->fromOffset + done};
    if (given->kind & TUTTI_GIN_INLINE) {
        uint64_t low = source.offset >> TUTTI_GIN_INLINE_SHIFT, high = source.key >> TUTTI_GIN_INLINE_SHIFT;
        memcpy(payload, &(uint64_t){high << 48 | low << 16 >> 16}, sizeof(uint64_t));
        return ncclSuccess;
    }
    char *from = (char *)source.offset;
    if (source.key)
        TRY(locate(local, local->team->rank, source, bytes, &from));
    return copy(local, payload, from, bytes);
}

/* Asks for the next part of a get, unless the last has come. */
static void add_get(struct rma_peer *peer, struct rma_cursor *cursor, const tuttiGinDescriptor *given)
{
    size_t done = cursor->progress, bytes = MIN((size_t)given->bytes - done, MOST_PAYLOAD);
    if (cursor->has_asked && !bytes) {
        *cursor = (struct rma_cursor){cursor->taken + 1};
        return;
    }
    append(&peer->out, (struct rma_message){MESSAGE_GET,
                                            bytes,
                                            {given->toWindow, (uint64_t)given->toOffset + done},
                                            .from = {given->fromWindow, (uint64_t)given->fromOffset + done}});
    cursor->has_asked = peer->awaits_reply = true;
    cursor->progress += bytes;
}

static ncclResult_t add_queue(const struct rma_local *local, struct rma_peer *peer, const struct rma_queues *queues,
                              size_t queue)
{
    tuttiGinDescriptor next;
    while (room_in(&peer->out) && read_next(queues, queue, &next)) {
        TRY(batch_take_buffer(local, &peer->out));
        if (next.kind & TUTTI_GIN_FLUSH) /* a get that is complete needs none */
            queues->cursors[queue].taken++;
        else if (!(next.kind & TUTTI_GIN_GET))
            TRY(add_put(local, &peer->out, queues, queue, &next));
        else if (!peer->awaits_reply)
            add_get(peer, &queues->cursors[queue], &next);
        else
            break;
    }
    return ncclSuccess;
}

static ncclResult_t add_reply(const struct rma_local *local, struct rma_peer *peer)
{
    struct rma_message get = peer->get;
    char *from;
    peer->get.kind = MESSAGE_NONE;
    TRY(batch_take_buffer(local, &peer->out));
    TRY(locate(local, peer->rank, get.from, get.bytes, &from));
    return copy(local, append(&peer->out, (struct rma_message){MESSAGE_REPLY, get.bytes, get.to}), from, get.bytes);
}

#define FOR_EACH_QUEUE(local, peer, queues, queue)                                                 \
    for (const struct rma_queues *(queues) = (local)->queues; (queues); (queues) = (queues)->next) \
        for (size_t queue = (peer); (queue) < (size_t)(queues)->contexts * (local)->nranks; (queue) += (local)->nranks)

static ncclResult_t add_all(const struct rma_local *local, struct rma_peer *peer)
{
    if (peer->get.kind == MESSAGE_GET)
        TRY(add_reply(local, peer));
    FOR_EACH_QUEUE(local, peer->rank, queues, queue)
        TRY(add_queue(local, peer, queues, queue));
    return ncclSuccess;
}

ncclResult_t batch_fill(const struct rma_local *local, struct rma_peer *peer)
{
    ncclResult_t result = add_all(local, peer), waited = peer->out.size ? await_copies(local) : ncclSuccess;
    return result ?: waited;
}

/* Sequentially consistent: the reads of the source, and the clearing of the place, before the poster goes on. */
static void complete_next(const struct rma_local *local, const struct rma_queues *queues, size_t queue)
{
    tuttiGinDescriptor done = {0};
    read_descriptor(queues, queue, queues->consumed[queue], &done);
    memset(descriptor_at(queues, queue, queues->consumed[queue]), 0,
           descriptor_words(queues->version) * sizeof(uint64_t));
    if (done.kind & TUTTI_GIN_COUNTER && done.counter < queues->ncounters)
        queues->counters[queue / local->nranks * queues->ncounters + done.counter]++;
    queues->consumed[queue]++;
}

bool batch_complete(const struct rma_local *local, int peer)
{
    bool any = false;
    FOR_EACH_QUEUE(local, peer, queues, queue)
        for (; queues->consumed[queue] != queues->cursors[queue].taken; any = true)
            complete_next(local, queues, queue);
    return any;
}

bool batch_discard(const struct rma_local *local, int peer)
{
    tuttiGinDescriptor next;
    FOR_EACH_QUEUE(local, peer, queues, queue)
        while (read_next(queues, queue, &next))
            queues->cursors[queue].taken++;
    return batch_complete(local, peer);
}

bool queues_are_empty(const struct rma_local *local, const struct rma_queues *queues)
{
    tuttiGinDescriptor next;
    for (size_t queue = 0; queue < (size_t)queues->contexts * local->nranks; queue++)
        if (queues->consumed[queue] != queues->cursors[queue].taken || read_next(queues, queue, &next))
            return false;
    return true;
}

static ncclResult_t apply_data(const struct rma_local *local, struct rma_peer *peer, const struct rma_message *message)
{
    if (message->kind == MESSAGE_GET) {
        peer->get = *message;
        return ncclSuccess;
    }
    bool is_reply = message->kind == MESSAGE_REPLY;
    char *to;
    peer->awaits_reply &= !is_reply;
    TRY(locate(local, is_reply ? local->team->rank : peer->rank, message->to, message->bytes, &to));
    return copy(local, to, message + 1, message->bytes);
}

static ncclResult_t apply_signal(const struct rma_local *local, int sender, struct rma_message *message)
{
    struct rma_place place = message->signal;
    bool is_indexed = (place.key - 1) % RMA_KEY_KINDS == RMA_SIGNALS;
    /* Nobody can be waiting for a signal of a device communicator that has been destroyed. */
    if (message->kind != MESSAGE_PUT || !place.key || (is_indexed && !find_region(local, place.key)))
        return ncclSuccess;
    char *word;
    TRY(locate(local, sender, place, sizeof(uint64_t), &word));
    if (is_indexed) {
        /* Sequentially consistent: the batch's data, before its signals. */
        atomic_fetch_add((_Atomic uint64_t *)word, message->amount);
        return ncclSuccess;
    }
    /* Only this thread adds to such a word. The message has served, and is in memory that the copier reaches. */
    uint64_t *sum = &message->signal.offset;
    TRY(copy(local, sum, word, sizeof *sum) ?: await_copies(local));
    *sum += message->amount;
    return copy(local, word, sum, sizeof *sum) ?: await_copies(local);
}

#define FOR_EACH_MESSAGE(batch, message)                                                             \
    for (struct rma_message * (message) = (struct rma_message *)((batch)->bytes + RMA_BATCH_HEADER); \
         (char *)(message) < (batch)->bytes + (batch)->size;                                         \
         (message) = (struct rma_message *)((char *)(message) + message_bytes(message)))

static ncclResult_t apply_all_data(const struct rma_local *local, struct rma_peer *peer, const struct rma_batch *batch)
{
    FOR_EACH_MESSAGE(batch, message) {
        size_t left = batch->bytes + batch->size - (char *)message;
        if (left < sizeof *message || message->bytes > MOST_PAYLOAD || left < message_bytes(message))
            return fail(ncclRemoteError, "a batch of puts from rank %d is damaged", peer->rank);
        TRY(apply_data(local, peer, message));
    }
    return ncclSuccess;
}

ncclResult_t batch_apply(const struct rma_local *local, struct rma_peer *peer, const struct rma_batch *batch)
{
    ncclResult_t result = apply_all_data(local, peer, batch), waited = await_copies(local);
    TRY(result ?: waited);
    FOR_EACH_MESSAGE(batch, message)
        TRY(apply_signal(local, peer->rank, message));
    return ncclSuccess;
}
