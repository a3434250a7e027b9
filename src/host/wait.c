#include "host/wait.h"
#include <sched.h>

enum { SPINS = 200, RETRY_SPIN_EVERY = 256, TIME_EVERY = 16, WARY_YIELDS = 64, MOST_EVENTS = 1024 };
#define YIELD_FOR MILLISECOND
#define SLOW_YIELD (500 * MICROSECOND) /* less than any scheduler's time slice */
#define PEERS_TURN (50 * MICROSECOND)  /* what a peer may take even while this rank has nothing to do */
#define LONGEST_ABSTENTION SECOND
#define LONGEST_SPIN (64 * MICROSECOND) /* more than a sleeping peer takes to wake */
#define BRIEF_SLEEP MILLISECOND
#define LONG_SLEEP (250 * MILLISECOND)

/* A yield to a busy process gives away a whole time slice, whereas the scheduler favours a thread that wakes. So after
 * a slow yield a thread abstains for a while: it spins, for as long as that has been paying, and then sleeps. */
static _Thread_local struct {
    uint64_t until, length;
    uint64_t spin;
    uint64_t used_ns; /* the thread's processor time at its last slow yield */
    unsigned waits;
    unsigned wary; /* so many more yields are all timed */
    bool spun_in_vain, gave_up_spinning;
} abstention;

static inline void relax(void)
{
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb"); /* most cores do nothing for `yield` */
#endif
}

/* A link that finds no room is looked at again when the sleep runs out. */
void wait_for_link(struct waiter *waiter, struct link *link, bool sending)
{
    if (waiter->nlinks == waiter->capacity) {
        struct blocked_link *links = reallocarray(waiter->links, 2 * waiter->capacity + 8, sizeof *links);
        if (!links)
            return;
        waiter->links = links;
        waiter->capacity = 2 * waiter->capacity + 8;
    }
    waiter->links[waiter->nlinks++] = (struct blocked_link){link, sending};
}

static void prepare_to_sleep(struct waiter *waiter)
{
    for (size_t i = 0; i < waiter->nranks; i++) {
        struct host_rank *rank = waiter->ranks[i];
        doorbell_resume(&rank->team->doorbell);
        if (rank->sleepers)
            sleepers_enter(rank->sleepers, rank->team->local_rank, &rank->team->doorbell);
        rank->sleeper = waiter;
        rank->awaited = WAITING_FOR_NOBODY;
    }
    waiter->ready_to_sleep = waiter->has_slept = true;
    waiter->sleeps = 0;
}

static void finish_sleeping(struct waiter *waiter)
{
    for (size_t i = 0; i < waiter->nranks; i++) {
        struct host_rank *rank = waiter->ranks[i];
        if (rank->sleepers)
            sleepers_leave(rank->sleepers, rank->team->local_rank);
        doorbell_suspend(&rank->team->doorbell);
        rank->sleeper = NULL;
    }
    free(waiter->links);
    waiter->links = NULL;
    waiter->nlinks = waiter->capacity = 0;
    waiter->ready_to_sleep = false;
}

void wait_end(struct waiter *waiter)
{
    if (waiter->ready_to_sleep)
        finish_sleeping(waiter);
    for (size_t i = 0; i < waiter->nranks; i++)
        recorder_wait(waiter->ranks[i]->team->recorder, WAITING_FOR_NOBODY);
    waiter->has_slept = false;
}

/* Returns whether something woke the thread. */
static bool sleep_once(struct waiter *waiter)
{
    /* Brief at first, for the wake-up that sleepers_wake may have missed. */
    uint64_t limit = waiter->sleeps++ ? LONG_SLEEP : BRIEF_SLEEP;
    struct pollfd events[MOST_EVENTS];
    size_t nevents = 0;
    for (size_t i = 0; i < waiter->nranks; i++) {
        struct host_rank *rank = waiter->ranks[i];
        if (!waiter->longest_sleep)
            recorder_wait(rank->team->recorder, rank->awaited);
        if (rank->team->doorbell.fd < 0)
            limit = BRIEF_SLEEP;
        else if (nevents < MOST_EVENTS)
            events[nevents++] = (struct pollfd){.fd = rank->team->doorbell.fd, .events = POLLIN};
    }
    for (size_t i = 0; i < waiter->nlinks && nevents < MOST_EVENTS; i++) {
        struct blocked_link blocked = waiter->links[i];
        if (!blocked.link->methods->arm(blocked.link, blocked.sending, &events[nevents]))
            return true;
        nevents += events[nevents].fd >= 0;
    }
    waiter->nlinks = 0;
    if (nevents == MOST_EVENTS)
        limit = BRIEF_SLEEP;
    if (waiter->longest_sleep)
        limit = MIN(limit, waiter->longest_sleep);
    if (ppoll(events, nevents, &(struct timespec){.tv_nsec = (long)limit}, NULL) == 0)
        return false;
    for (size_t i = 0; i < waiter->nranks; i++)
        doorbell_silence(&waiter->ranks[i]->team->doorbell);
    return true;
}

/* Bit by bit, so that a wait shows while it lasts, and its end costs nothing. A thread with a `longest_sleep` may be
 * waiting for its own GPU. */
static void count_wait(const struct waiter *waiter, uint64_t now)
{
    for (size_t i = 0; i < waiter->nranks && !waiter->longest_sleep; i++) {
        struct host_rank *rank = waiter->ranks[i];
        counter_add(&rank->team->recorder->counters.waited_ns, now - MAX(rank->waited_until, waiter->since));
        rank->waited_until = now;
    }
}

/* Where ranks outnumber processors, a slow yield may have gone to a peer. But ranks have about equal work, so this one
 * would then have run for a fair part of that time since its last slow yield. */
static bool lost_to_neighbour(const struct team *team, uint64_t lost)
{
    if (!team->oversubscribed)
        return true;
    struct timespec used;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &used);
    uint64_t before = abstention.used_ns;
    abstention.used_ns = used.tv_sec * SECOND + used.tv_nsec;
    return (abstention.used_ns - before + PEERS_TURN) * 2 * team->nlocal < lost;
}

static void yield(const struct waiter *waiter, uint64_t now)
{
    abstention.gave_up_spinning = false;
    sched_yield();
    uint64_t after = now_ns(), lost = after - now;
    count_wait(waiter, after);
    abstention.wary = lost < SLOW_YIELD ? abstention.wary - (abstention.wary > 0) : WARY_YIELDS;
    if (lost < SLOW_YIELD || !lost_to_neighbour(waiter->ranks[0]->team, lost))
        return;
    /* Finding that the neighbour is still there costs another slice, so it is tried less and less often. */
    bool again = now < abstention.until + LONGEST_ABSTENTION / 4;
    abstention.length = MIN(again ? 4 * abstention.length : 4 * MIN(lost, 4 * MILLISECOND), LONGEST_ABSTENTION);
    abstention.until = after + abstention.length;
    abstention.spin = LONGEST_SPIN;
}

static void spin_or_sleep(struct waiter *waiter, uint64_t now)
{
    if (waiter->since == now) {
        /* It shrinks faster than it grows: a spin also seems to pay when a peer on the same core preempts it. */
        if (++abstention.waits % RETRY_SPIN_EVERY == 0)
            abstention.spin = LONGEST_SPIN;
        else
            abstention.spin = abstention.spun_in_vain ? abstention.spin / 4 : MIN(2 * abstention.spin, LONGEST_SPIN);
        abstention.spun_in_vain = false;
        abstention.gave_up_spinning = abstention.spin < MICROSECOND;
    }
    if (now - waiter->since < abstention.spin && !waiter->ranks[0]->team->oversubscribed) {
        count_wait(waiter, now);
        relax();
    } else {
        abstention.spun_in_vain = true;
        prepare_to_sleep(waiter);
    }
}

void wait_idle(struct waiter *waiter)
{
    unsigned spins = waiter->ranks[0]->team->oversubscribed ? 0 : SPINS;
    if (!waiter->stalls && abstention.gave_up_spinning)
        waiter->stalls = spins;
    if (waiter->stalls < spins) {
        waiter->stalls++;
        relax();
        return;
    }
    if (waiter->ready_to_sleep) {
        if (sleep_once(waiter))
            finish_sleeping(waiter);
        count_wait(waiter, now_ns());
        return;
    }
    /* With no spin before it, the first yield usually ends the wait, and reading the clock would be a good part of it.
     * So only some are timed. */
    if (!waiter->stalls++ && !waiter->ranks[0]->short_of_quota && !abstention.wary && ++abstention.waits % TIME_EVERY) {
        waiter->since = 0;
        sched_yield();
        return;
    }
    uint64_t now = now_ns();
    if (waiter->stalls == spins + 1 || !waiter->since)
        waiter->since = now;
    waiter->stalls = spins + 1;
    /* After prepare_to_sleep, the caller looks once more before it sleeps. */
    if (now < abstention.until || waiter->ranks[0]->short_of_quota)
        spin_or_sleep(waiter, now);
    else if (now - waiter->since < YIELD_FOR)
        yield(waiter, now);
    else
        prepare_to_sleep(waiter);
}
