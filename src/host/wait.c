#include "host/wait.h"
#include <sched.h>

enum { SPINS = 200, MOST_EVENTS = 1024 };
#define YIELD_FOR MILLISECOND
#define BRIEF_SLEEP MILLISECOND
#define LONG_SLEEP (250 * MILLISECOND)

static inline void relax(void)
{
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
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
        if (nevents < MOST_EVENTS)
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

void wait_idle(struct waiter *waiter)
{
    unsigned spins = waiter->ranks[0]->team->oversubscribed ? 0 : SPINS;
    if (waiter->stalls < spins) {
        waiter->stalls++;
        relax();
    } else if (waiter->stalls == spins) {
        waiter->stalls++;
        waiter->since = 0;
        sched_yield();
    } else if (waiter->ready_to_sleep) {
        if (sleep_once(waiter))
            finish_sleeping(waiter);
    } else {
        uint64_t now = now_ns();
        waiter->since = waiter->since ?: now;
        /* The caller looks once more before it sleeps. */
        if (now - waiter->since < YIELD_FOR)
            sched_yield();
        else
            prepare_to_sleep(waiter);
    }
}
