/* Runs the library's agreement on survivors under every schedule of a few ranks and faults.
 *
 * The network keeps only each sender's order. A rank that dies, or is cut off, may lose any of its last votes, and each
 * rank hears of each loss at a time of its own. A rank that has returned may leave at once. */
#include "bootstrap/agreement.h"
#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>

#include <cmocka.h>

enum { MOST_RANKS = 4, MOST_VOTES = 12, SEEN_SLOTS = 1 << 23 };
enum outcome { RUNNING, DONE, LEFT_OUT, DEAD };

struct limits {
    int nranks, deaths, cuts, accusations, failed_builds;
    bool prompt; /* a rank acts on each event before the next comes, which leaves fewer schedules */
};

struct node {
    _Alignas(struct agreement) char state[sizeof(struct agreement) + MOST_RANKS * sizeof(struct voter)];
    struct vote sent[MOST_VOTES];
    struct vote candidate; /* the communicator that it is building, or holds */
    uint8_t nsent, heard[MOST_RANKS], outcome, members, building, accused, side;
};

struct world {
    struct node nodes[MOST_RANKS];
    struct limits left;
};

static struct limits limits;
static uint64_t *seen;
static size_t nstates, nendings;

static struct agreement *agreement_of(struct world *world, int rank)
{
    return (struct agreement *)world->nodes[rank].state;
}

static bool same_view(struct vote a, struct vote b)
{
    return a.gone == b.gone && a.attempt == b.attempt;
}

static bool is_new(const struct world *world)
{
    uint64_t hash = 0, word;
    for (size_t at = 0; at < sizeof *world; at += sizeof word) {
        memcpy(&word, (const char *)world + at, sizeof word);
        hash = hash_mix(hash + 1, word);
    }
    size_t slot = hash % SEEN_SLOTS;
    while (seen[slot] && seen[slot] != hash)
        slot = (slot + 1) % SEEN_SLOTS;
    if (seen[slot])
        return false;
    seen[slot] = hash;
    assert_true(++nstates < SEEN_SLOTS - SEEN_SLOTS / 8);
    return true;
}

static void send_vote(struct world *world, int rank)
{
    struct node *node = &world->nodes[rank];
    assert_true(node->nsent < MOST_VOTES);
    node->sent[node->nsent++] = agreement_of(world, rank)->voters[rank].vote;
}

/* What a rank that has stopped knew no longer matters, and forgetting it merges states. */
static void stop(struct node *node, enum outcome outcome)
{
    node->outcome = outcome;
    node->building = false;
    memset(node->state, 0, sizeof node->state);
    memset(node->heard, 0, sizeof node->heard);
    if (outcome != DONE) {
        node->candidate = (struct vote){0};
        node->members = 0;
    }
}

static void give_up(struct world *world, int rank)
{
    if (agreement_withdraw(agreement_of(world, rank)))
        send_vote(world, rank);
    stop(&world->nodes[rank], LEFT_OUT);
}

/* What the application's thread does in one turn with the lock. False if that is nothing. */
static bool act(struct world *world, int rank)
{
    struct node *node = &world->nodes[rank];
    struct agreement *agreement = agreement_of(world, rank);
    bool acted = false;
    if (node->outcome != RUNNING || (node->building && !agreement_has_moved(agreement)))
        return false;
    if (node->building)
        node->candidate = (struct vote){0};
    node->building = false;
    enum agreement_step step;
    for (; (step = agreement_next(agreement)) == AGREEMENT_VOTE; acted = true)
        send_vote(world, rank);
    if (step == AGREEMENT_BUILD) {
        node->candidate = agreement->voters[rank].vote;
        node->building = true;
        node->members = 0;
        for (int peer = 0; peer < limits.nranks; peer++)
            node->members |= (agreement->voters[peer].standing == STANDING_PRESENT) << peer;
    } else if (step == AGREEMENT_DONE) {
        assert_true(node->candidate.stage && same_view(node->candidate, node->sent[node->nsent - 1]));
        stop(node, DONE);
    } else if (step != AGREEMENT_WAIT) {
        give_up(world, rank);
    }
    return acted || step != AGREEMENT_WAIT;
}

/* A communicator goes on if more of its living members use it than do not, for then it could be recovered. */
static bool goes_on(const struct world *world, const struct node *node)
{
    int balance = 0;
    for (int rank = 0; rank < limits.nranks && node->outcome == DONE; rank++) {
        const struct node *member = &world->nodes[rank];
        if (node->members >> rank & 1 && member->outcome != DEAD)
            balance += member->outcome == DONE && same_view(member->candidate, node->candidate) ? 1 : -1;
    }
    return balance > 0;
}

static void judge_ending(const struct world *world)
{
    int deaths = limits.deaths - world->left.deaths, beyond = 0;
    int suspicions = limits.cuts - world->left.cuts + limits.accusations - world->left.accusations;
    const struct node *end = world->nodes + limits.nranks;
    for (const struct node *node = world->nodes; node < end; node++)
        beyond += node->side || node->accused;
    for (const struct node *node = world->nodes; node < end; node++) {
        assert_int_not_equal(node->outcome, RUNNING);
        int own_side = node->side || node->accused ? beyond : limits.nranks - beyond;
        if (!suspicions || (suspicions == 1 && !deaths && 2 * own_side > limits.nranks))
            assert_int_not_equal(node->outcome, LEFT_OUT);
        for (const struct node *other = world->nodes; other < node; other++)
            if (suspicions ? goes_on(world, node) && goes_on(world, other)
                           : node->outcome == DONE && other->outcome == DONE)
                assert_true(same_view(node->candidate, other->candidate) && node->members == other->members);
    }
    nendings++;
}

static void explore(const struct world *world);

static void follow(struct world *next, int rank)
{
    if (limits.prompt)
        act(next, rank);
    explore(next);
}

/* Each of these explores what can happen next, and returns whether any of it is bound to. */

static bool explore_news(const struct world *world, int rank, int from)
{
    const struct node *node = &world->nodes[rank], *sender = &world->nodes[from];
    if (((const struct agreement *)node->state)->voters[from].standing != STANDING_PRESENT)
        return false;
    bool has_vote = from != rank && node->heard[from] < sender->nsent, is_cut = sender->side != node->side;
    struct world next;
    if (has_vote) {
        next = *world;
        agreement_hear(agreement_of(&next, rank), from, sender->sent[next.nodes[rank].heard[from]++]);
        follow(&next, rank);
    }
    bool is_suspect = is_cut || sender->accused;
    if (is_suspect || sender->outcome == DEAD || (sender->outcome != RUNNING && !has_vote)) {
        next = *world;
        agreement_lose(agreement_of(&next, rank), from, is_suspect ? STANDING_SUSPECTED : STANDING_ENDED);
        if (from != rank)
            agreement_of(&next, rank)->voters[from].vote = (struct vote){0};
        next.nodes[rank].heard[from] = 0;
        follow(&next, rank);
    }
    return has_vote || is_suspect || sender->outcome == DEAD;
}

/* Building may succeed at any time, but is sure to only once all members are at it. */
static bool explore_building(const struct world *world, int rank)
{
    const struct node *node = &world->nodes[rank];
    if (!node->building)
        return false;
    bool all_came = true, is_doomed = false;
    for (int peer = 0; peer < limits.nranks; peer++) {
        const struct node *member = &world->nodes[peer];
        if (!(node->members >> peer & 1))
            continue;
        all_came &= member->candidate.stage && same_view(member->candidate, node->candidate);
        is_doomed |= member->outcome == DEAD || member->side != node->side;
    }
    struct world next = *world;
    next.nodes[rank].building = false;
    if (all_came || is_doomed) {
        agreement_built(agreement_of(&next, rank));
        follow(&next, rank);
    }
    if (world->left.failed_builds) {
        next = *world;
        next.left.failed_builds--;
        next.nodes[rank].building = false;
        next.nodes[rank].candidate = (struct vote){0};
        assert_true(agreement_retry(agreement_of(&next, rank)));
        follow(&next, rank);
    }
    return all_came;
}

static void explore_faults(const struct world *world)
{
    for (int rank = 0; rank < limits.nranks; rank++) {
        struct world next = *world;
        if (next.left.deaths-- && world->nodes[rank].outcome != DEAD) {
            stop(&next.nodes[rank], DEAD);
            explore(&next);
        }
        next = *world;
        next.nodes[rank].accused = true;
        if (next.left.accusations--)
            explore(&next);
    }
    /* The protocol treats all ranks alike, so only the sizes of the sides matter. */
    for (int size = 1; size <= limits.nranks / 2 && world->left.cuts; size++) {
        struct world next = *world;
        next.left.cuts--;
        for (int rank = 0; rank < size; rank++)
            next.nodes[rank].side = 1;
        explore(&next);
    }
}

static void explore(const struct world *world)
{
    if (!is_new(world))
        return;
    bool moves = false;
    for (int rank = 0; rank < limits.nranks; rank++) {
        if (world->nodes[rank].outcome != RUNNING)
            continue;
        struct world next = *world;
        if (act(&next, rank)) {
            explore(&next);
            moves = true;
        }
        moves |= explore_building(world, rank);
        for (int from = 0; from < limits.nranks; from++)
            moves |= explore_news(world, rank, from);
    }
    if (!moves)
        judge_ending(world);
    explore_faults(world);
}

static void every_schedule(void **state)
{
    static struct world world;
    memset(&world, 0, sizeof world);
    world.left = limits = *(struct limits *)*state;
    for (int rank = 0; rank < limits.nranks; rank++) {
        struct agreement *made = agreement_create(rank, limits.nranks);
        assert_non_null(made);
        memcpy(world.nodes[rank].state, made, sizeof *made);
        free(made);
        if (limits.prompt)
            act(&world, rank);
    }
    seen = calloc(SEEN_SLOTS, sizeof *seen);
    assert_non_null(seen);
    nstates = nendings = 0;
    explore(&world);
    free(seen);
    print_message("%zu states, %zu endings\n", nstates, nendings);
    assert_true(nendings > 1);
}

#define SCHEDULES(...)                                             \
    {                                                              \
        #__VA_ARGS__, every_schedule, NULL, NULL, &(struct limits) \
        {                                                          \
            __VA_ARGS__                                            \
        }                                                          \
    }

int main(void)
{
    const struct CMUnitTest tests[] = {
        SCHEDULES(.nranks = 2, .deaths = 1, .cuts = 1, .accusations = 1, .failed_builds = 1),
        SCHEDULES(.nranks = 3, .deaths = 2),
        SCHEDULES(.nranks = 3, .cuts = 1),
        SCHEDULES(.nranks = 3, .accusations = 1, .prompt = true),
        SCHEDULES(.nranks = 3, .deaths = 1, .failed_builds = 1, .prompt = true),
        SCHEDULES(.nranks = 3, .deaths = 1, .cuts = 1, .prompt = true),
        SCHEDULES(.nranks = 3, .deaths = 1, .accusations = 1, .prompt = true),
        SCHEDULES(.nranks = 4, .deaths = 1, .prompt = true),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
