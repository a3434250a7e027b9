/* The LL (low latency) protocol, for small collectives. Each thread pushes a pack of its input to every rank that needs
 * it, and makes that pack of the output from what it finds in its own inboxes. The call's signature travels beside the
 * data, so there is no fence, and the one barrier goes on at the same time.
 *
 * A receiver clears what it has read. The sender uses that inbox again two barriers later, and the barrier between is
 * in a later kernel of the receiver's. */
#pragma once

#include "kernels/barrier.h"
#include "kernels/launch.h"
#include "kernels/moves.h"

enum { PACK_BYTES = 8, SENDERS_AT_ONCE = 4 };

/* `length` is less than a pack only at the end of a call. */
struct pack_place {
    size_t at;
    unsigned length;
};

OUTLINED uint64_t load_bytes(const char *address, unsigned length)
{
    uint64_t pack = 0;
    NO_UNROLL
    for (unsigned i = 0; i < length; i++)
        pack |= load_element(address, i, 1) << 8 * i;
    return pack;
}

OUTLINED void store_bytes(char *address, unsigned length, uint64_t pack)
{
    NO_UNROLL
    for (unsigned i = 0; i < length; i++)
        store_element(address, i, 1, pack >> 8 * i);
}

DEVICE uint64_t load_pack(const char *buffer, struct pack_place place)
{
    if (((uintptr_t)buffer | place.length) % PACK_BYTES)
        return load_bytes(buffer + place.at, place.length);
    return load_element(buffer, place.at, PACK_BYTES);
}

DEVICE void store_pack(char *buffer, struct pack_place place, uint64_t pack)
{
    if (((uintptr_t)buffer | place.length) % PACK_BYTES)
        store_bytes(buffer + place.at, place.length, pack);
    else
        store_element(buffer, place.at, PACK_BYTES, pack);
}

/* Each half of a line arrives whole, with half of a pack and half of the signature. It is never all zeros. */
DEVICE vector16 line_of(const struct work *work, uint64_t pack)
{
    return (vector16){pack, work->signature << 1 | 1, pack >> 32, work->signature >> 30 | 1};
}

DEVICE bool is_of_this_call(const struct work *work, vector16 line)
{
    vector16 wanted = line_of(work, 0);
    return line[1] == wanted[1] && line[3] == wanted[3];
}

/* Where rank 0's line goes. The other senders' follow, an inbox apart. */
DEVICE char *first_slot(const struct block *block, int receiver, struct pack_place place)
{
    unsigned at = place.at - block->span.at, set = block->number * block->work.inbox_sets + at / LL_BYTES;
    return &arena_of(block, receiver)->inboxes[block->epoch % 2][set * block->work.nranks][at % LL_BYTES * 2];
}

OUTLINED uint64_t premultiplied(const struct work *work, uint64_t pack)
{
    struct reduction how = {.type = work->type, .op = OP_SUM};
    uint64_t factor = factor_of(work);
    return acc_finish(how, &factor, acc_start(how, pack));
}

OUTLINED uint64_t biased(enum element type, uint64_t pack, uint64_t bias)
{
    struct reduction how = {.type = type, .op = OP_SUM};
    return acc_finish(how, NULL, acc_next(how, acc_start(how, pack), bias));
}

DEVICE void push(const struct block *block, struct pack_place place)
{
    const struct work *work = &block->work;
    bool to_root = kind_is_to_root(work->kind);
    int first = to_root ? work->root : 0, end = to_root ? first + 1 : work->nranks;
    uint64_t pack = 0;
    NO_UNROLL
    for (int peer = first; peer < end; peer++) {
        if (peer == first || kind_sends_blocks(work->kind)) {
            pack = load_pack(work->send + (peer - first) * work->stride, place);
            pack = work->premultiplier.present ? premultiplied(work, pack) : pack;
            await_loads();
        }
        store16_volatile(first_slot(block, peer, place) + work->rank * INBOX_BYTES, line_of(work, pack));
    }
}

OUTLINED bool all_have_posted(const struct block *block)
{
    uint64_t epoch = block->epoch + 1;
    const struct flag *boxes = state_of(block, block->work.rank)->barrier_flags[epoch % 2];
    struct flag flag;
    NO_UNROLL
    for (int peer = 0; peer < block->work.nranks; peer++)
        if (peer != block->work.rank && !read_flag(&boxes[peer], epoch, &flag))
            return false;
    return true;
}

/* The threads that read the flags see to a late or wrong peer. So this wait counts only once every flag has come:
 * a peer can still fail after it has posted. */
DEVICE bool keep_polling(const struct block *block, uint64_t *polls)
{
    if (*(const volatile bool *)&block->halted || (*polls % 64 == 63 && has_failed(block)))
        return false;
    if (*polls + 1 == polls_per_look(block) && !all_have_posted(block))
        *polls = 0;
    return keep_waiting(block, polls, SOME_PEER, block->epoch);
}

/* Takes the packs of up to SENDERS_AT_ONCE senders, whose loads overlap. */
DEVICE bool take_packs(const struct block *block, char *slot, int count, uint64_t *packs)
{
    uint64_t polls = 0;
    bool arrived;
    do {
        vector16 lines[SENDERS_AT_ONCE];
        UNROLL
        for (int i = 0; i < SENDERS_AT_ONCE; i++)
            lines[i] = i < count ? load16_volatile(slot + i * INBOX_BYTES) : line_of(&block->work, 0);
        arrived = true;
        UNROLL
        for (int i = 0; i < SENDERS_AT_ONCE; i++) {
            arrived &= is_of_this_call(&block->work, lines[i]);
            packs[i] = (uint64_t)(lanes){lines[i][0], lines[i][2]};
        }
    } while (!arrived && keep_polling(block, &polls));
    end_waiting(block, &polls);
    return arrived;
}

DEVICE acc_bits acc_add(struct reduction how, acc_bits acc, uint64_t pack, bool first)
{
    if (!AS_COMMON_SUM(how))
        return first ? acc_start(how, pack) : acc_next(how, acc, pack);
    struct accumulator sum = first ? common_nothing() : acc_from_bits(acc);
    return acc_to_bits(FOR_COMMON_SHAPE(how.type, common_add(shape, sum, pack)));
}

DEVICE uint64_t acc_total(struct reduction how, acc_bits acc)
{
    if (AS_COMMON_SUM(how) && how.op == OP_SUM)
        return (uint64_t)FOR_COMMON_SHAPE(how.type, acc_narrow(shape, 0, acc_from_bits(acc)));
    return acc_finish(how, NULL, acc);
}

DEVICE bool unpack(const struct block *block, struct pack_place place)
{
    const struct work *work = &block->work;
    struct reduction how = {work->type, work->op, work->nranks, 0};
    bool from_root = kind_is_from_root(work->kind), reduces = kind_reduces(work->kind);
    int count = from_root ? 1 : work->nranks;
    char *slot = first_slot(block, work->rank, place) + (from_root ? work->root * INBOX_BYTES : 0);
    uint64_t packs[SENDERS_AT_ONCE] = {0};
    acc_bits acc = {0};
    NO_UNROLL
    for (int i = 0; i < count; i++, slot += INBOX_BYTES) {
        if (i % SENDERS_AT_ONCE == 0 && !take_packs(block, slot, count - i, packs))
            return false;
        store16_volatile(slot, (vector16){0});
        if (reduces)
            acc = acc_add(how, acc, packs[0], i == 0);
        else
            store_pack(work->recv + i * work->stride, place, packs[0]);
        /* Indexing them by a variable would take them out of the registers. */
        UNROLL
        for (int next = 1; next < SENDERS_AT_ONCE; next++)
            packs[next - 1] = packs[next];
    }
    if (reduces) {
        uint64_t result = acc_total(how, acc);
        store_pack(work->recv, place, work->bias ? biased(how.type, result, load_pack(work->bias, place)) : result);
    }
    return true;
}

DEVICE struct pack_place place_of(const struct block *block, int pack)
{
    size_t at = block->span.at + (size_t)pack * PACK_BYTES;
    return (struct pack_place){at, smaller(block->end - at, PACK_BYTES)};
}

/* A thread has read all of its packs before it writes any, so the call may be in place. */
DEVICE enum outcome run_ll_protocol(struct block *block)
{
    const struct work *work = &block->work;
    int npacks = (int)((block->end - block->span.at + PACK_BYTES - 1) / PACK_BYTES);
    uint64_t epoch = next_epoch(block);
    post_flags(block, epoch, false);
    FOR_EACH(pack, work->send ? npacks : 0)
        push(block, place_of(block, pack));
    bool well = read_flags(block, epoch);
    if (!well)
        *(volatile bool *)&block->halted = true;
    /* Where lanes go in step, those that halt must do so before the others begin to wait. */
    wave_sync(all_lanes());
    FOR_EACH(pack, work->recv ? npacks : 0)
        well = well && unpack(block, place_of(block, pack));
    return block_any(!well) ? OUTCOME_FAILED : OUTCOME_DONE;
}
