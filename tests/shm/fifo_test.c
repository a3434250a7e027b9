/* Both ends of a FIFO in one thread, in seeded orders, and the nontemporal that fills its slots. */
#include "harness/random.h"
#include "reduce/reduce.h"
#include "transport/shm/fifo.h"
#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>
#undef fail
#include <cmocka.h>

enum { LONGEST = 400000, SHIFTS = 4099 };

static char pattern[LONGEST + SHIFTS];

/* One direction, as one end sees it. Both ends draw the same messages. */
struct flow {
    uint64_t seed, messages;
    struct message_header header;
    size_t moved;
};

struct end {
    struct fifo fifo;
    struct cma_peer peer;
    struct flow out, in;
    struct message_header arrived;
    char payload[LONGEST];
};

static void draw_message(struct flow *flow)
{
    static const size_t limits[] = {40, 40, 40, 200, FIFO_WHOLE_BYTES, FIFO_WHOLE_BYTES, 70000, LONGEST};
    size_t limit = limits[random_below(&flow->seed, COUNT_OF(limits))];
    flow->header.signature = random_below(&flow->seed, SHIFTS);
    flow->header.bytes = random_below(&flow->seed, limit + 1);
    flow->moved = 0;
    flow->messages++;
}

static bool move_some(struct end *end, bool sending, bool whole)
{
    struct flow *flow = sending ? &end->out : &end->in;
    struct link *link = &end->fifo.link;
    struct message_header *header = sending ? &flow->header : &end->arrived;
    char *payload = sending ? pattern + flow->header.signature : end->payload;
    if (whole && !flow->moved && flow->header.bytes <= FIFO_WHOLE_BYTES)
        return sending ? fifo_send_whole(&end->fifo, *header, payload)
                       : fifo_arrival(&end->fifo) && fifo_recv_whole(&end->fifo, *header = flow->header, payload);
    size_t of_header = MIN(flow->moved, sizeof *header), of_payload = flow->moved - of_header, moved;
    struct iovec pieces[] = {{(char *)header + of_header, sizeof *header - of_header},
                             {payload + of_payload, flow->header.bytes - of_payload}};
    int first = !pieces->iov_len;
    assert_int_equal((sending ? link->methods->send : link->methods->recv)(link, pieces + first, 2 - first, &moved),
                     ncclSuccess);
    return (flow->moved += moved) == sizeof *header + flow->header.bytes;
}

static void act(struct end *end, bool sending, bool whole)
{
    if (!move_some(end, sending, whole))
        return;
    if (!sending) {
        assert_int_equal(end->arrived.bytes, end->in.header.bytes);
        assert_int_equal(end->arrived.signature, end->in.header.signature);
        assert_true(memcmp(end->payload, pattern + end->arrived.signature, end->arrived.bytes) == 0);
    }
    draw_message(sending ? &end->out : &end->in);
}

static uncached_copy *best_copier(void)
{
    const struct reduce_kernels *kernels;
    assert_int_equal(reduce_kernels_for(SIMD_AUTO, &kernels), ncclSuccess);
    return kernels->copy_uncached;
}

static void *open_ends(struct end ends[2], uint64_t seed)
{
    static struct sleepers nobody;
    static const uint64_t seal = 0x5ea1;
    void *memory = aligned_alloc(2 * CACHE_LINE, fifos_bytes(2, false));
    assert_non_null(memory);
    memset(memory, 0, fifos_bytes(2, false));
    for (int rank = 0; rank < 2; rank++) {
        ends[rank].out = (struct flow){2 * seed + rank};
        ends[rank].in = (struct flow){2 * seed + !rank};
        draw_message(&ends[rank].out);
        draw_message(&ends[rank].in);
        fifo_open(&ends[rank].fifo, memory, 2, false, rank, !rank, &nobody, NULL, best_copier());
        ends[rank].peer = cma_of_self(&seal);
        ends[rank].fifo.cma_peer = &ends[rank].peer;
    }
    return memory;
}

/* Runs of one action fill a ring, or keep all of its slots. */
static void messages_arrive_whole_in_any_order_of_steps(void **state)
{
    (void)state;
    static struct end ends[2];
    for (uint64_t seed = 0; seed < 20; seed++) {
        void *memory = open_ends(ends, seed);
        uint64_t order = ~seed;
        for (int run = 0; run < 1000; run++) {
            uint64_t action = random_bits(&order), repeats = random_one_in(&order, 8) ? 80 : 1;
            for (repeats = 1 + random_below(&order, repeats); repeats; repeats--)
                act(&ends[action & 1], action & 2, random_one_in(&order, 2));
        }
        assert_true(ends[0].in.messages > 100 && ends[1].in.messages > 100);
        free(memory);
    }
}

/* Offers are made, withdrawn and, in the end, refused at any point of a message. */
static void rendezvous_and_staged_steps_mix(void **state)
{
    (void)state;
    static struct end ends[2];
    int fetches = 0, withdrawals = 0, refusals = 0;
    for (uint64_t seed = 0; seed < 10; seed++) {
        void *memory = open_ends(ends, seed);
        uint64_t order = ~seed;
        for (int step = 0; step < 20000; step++) {
            uint64_t action = random_bits(&order);
            struct end *end = &ends[action & 1];
            const struct shm_rendezvous *theirs = ends[!(action & 1)].fifo.rendezvous;
            end->fifo.allows_cma = !random_one_in(&order, 4);
            end->fifo.delivers_uncached = action & 4;
            end->peer.seal += step > 15000;
            if (random_one_in(&order, 20))
                withdrawals += !end->fifo.link.methods->arm(&end->fifo.link, true, &(struct pollfd){0});
            act(end, action & 2, false);
            fetches += theirs && rendezvous_state(theirs) == theirs->bytes;
        }
        assert_true(ends[0].in.messages > 100 && ends[1].in.messages > 100);
        refusals += ends[0].fifo.refused + ends[1].fifo.refused;
        free(memory);
    }
    assert_true(fetches > 20 && withdrawals > 20 && refusals > 5);
}

static void an_offer_gives_what_is_asked_until_it_is_withdrawn(void **state)
{
    (void)state;
    static struct end ends[2];
    void *memory = open_ends(ends, 0);
    struct link *sender = &ends[0].fifo.link, *receiver = &ends[1].fifo.link;
    char taken[200] = {0}, wanted[200] = {0};
    size_t moved;
    ends[0].fifo.allows_cma = true;
    sender->methods->send(sender, &(struct iovec){pattern, LONGEST}, 1, &moved);
    assert_int_equal(moved, 0);
    receiver->methods->recv(receiver, &(struct iovec){taken, 100}, 1, &moved);
    assert_int_equal(moved, 100);
    fifo_withdraw(&ends[0].fifo);
    receiver->methods->recv(receiver, &(struct iovec){taken + 100, 100}, 1, &moved);
    assert_int_equal(moved, 0);
    assert_memory_equal(taken, memcpy(wanted, pattern, 100), sizeof taken);
    sender->methods->send(sender, &(struct iovec){pattern, LONGEST}, 1, &moved);
    assert_int_equal(moved, 100);
    free(memory);
}

static void a_reply_goes_in_the_slot_that_was_read(void **state)
{
    (void)state;
    static struct end ends[2];
    void *memory = open_ends(ends, 0);
    struct message_header header = {1, FIFO_WHOLE_BYTES};
    uint8_t first = ends[0].fifo.slot_for[0];
    for (int turn = 0; turn < 10 * RING_SLOTS; turn++) {
        struct fifo *from = &ends[turn % 2].fifo, *to = &ends[!(turn % 2)].fifo;
        assert_int_equal(from->slot_for[from->out.turns % RING_SLOTS], first);
        assert_true(fifo_send_whole(from, header, pattern));
        assert_false(fifo_recv_whole(to, (struct message_header){2, FIFO_WHOLE_BYTES}, ends->payload));
        assert_true(fifo_recv_whole(to, header, ends->payload));
    }
    free(memory);
}

static void the_copier_changes_its_way_after_two_trials(void **state)
{
    (void)state;
    static const struct {
        uint64_t cached_ns;
        bool uncached;
    } trials[] = {{4000, false}, {300, false}, {4000, false}, {4000, true}, {300, true}, {4000, true},
                  {500, true},   {500, false}, {500, false},  {800, false}, {800, true}};
    struct nontemporal nontemporal = {0};
    for (size_t i = 0; i < COUNT_OF(trials); i++) {
        nontemporal_judge(&nontemporal, trials[i].cached_ns, 250);
        assert_int_equal(nontemporal.uncached, trials[i].uncached);
    }
}

static void the_copier_copies_exactly_in_every_state(void **state)
{
    (void)state;
    static char copy[LONGEST], wanted[LONGEST];
    uint64_t seed = 1;
    for (int i = 0; i < 2000; i++) {
        struct nontemporal nontemporal = {best_copier(), .until_trial = i & 1, .uncached = i & 2};
        size_t bytes = random_below(&seed, 40000), at = random_below(&seed, 200), span = at + bytes + 200;
        const char *from = pattern + random_below(&seed, SHIFTS);
        nontemporal_copy(&nontemporal, copy + at, from, bytes);
        memcpy(wanted + at, from, bytes);
        assert_true(memcmp(copy, wanted, span) == 0);
    }
}

int main(void)
{
    uint64_t seed = 7;
    for (size_t i = 0; i < sizeof pattern; i++)
        pattern[i] = (char)random_bits(&seed);
    const struct CMUnitTest tests[] = {cmocka_unit_test(messages_arrive_whole_in_any_order_of_steps),
                                       cmocka_unit_test(rendezvous_and_staged_steps_mix),
                                       cmocka_unit_test(an_offer_gives_what_is_asked_until_it_is_withdrawn),
                                       cmocka_unit_test(a_reply_goes_in_the_slot_that_was_read),
                                       cmocka_unit_test(the_copier_changes_its_way_after_two_trials),
                                       cmocka_unit_test(the_copier_copies_exactly_in_every_state)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
