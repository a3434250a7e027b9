#include "host/wait.h"
#include <sched.h>
#include <stdlib.h>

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

/* A stall that finds no room is looked at again when the sleep runs out. */
void wait_note_stall(struct host_rank *rank, struct stall stall)
{
    if (rank->nstalls == rank->stall_capacity) {
        size_t capacity = 2 * rank->stall_capacity + 8;
        struct stall *stalls = reallocarray(rank->stalls, capacity, sizeof *stalls);
        if (!stalls)
            return;
        rank->stalls = stalls;
        rank->stall_capacity = capacity;
    }
    rank->stalls[rank->nstalls++] = stall;
}

static void lie_down(struct waiter *waiter)
{
    for (size_t i = 0; i < waiter->nranks; i++) {
        struct host_rank *rank = waiter->ranks[i];
        if (rank->sleepers)
            sleepers_enter(rank->sleepers, rank->team->local_rank, &rank->team->doorbell);
        rank->lying_down = true;
        rank->nstalls = 0;
        rank->awaited = WAITING_FOR_NOBODY;
    }
    waiter->lying_down = waiter->has_slept = true;
    waiter->sleeps = 0;
}

static void get_up(struct waiter *waiter)
{
    for (size_t i = 0; i < waiter->nranks; i++) {
        struct host_rank *rank = waiter->ranks[i];
        if (rank->sleepers)
            sleepers_leave(rank->sleepers, rank->team->local_rank);
        rank->lying_down = false;
    }
    waiter->lying_down = false;
}

void wait_end(struct waiter *waiter)
{
    if (waiter->lying_down)
        get_up(waiter);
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
        for (size_t j = 0; j < rank->nstalls && nevents < MOST_EVENTS; j++) {
            struct stall stall = rank->stalls[j];
            if (!stall.link->methods->arm(stall.link, stall.sending, &events[nevents]))
                return true;
            nevents += events[nevents].fd >= 0;
        }
        rank->nstalls = 0;
    }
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
    } else if (waiter->lying_down) {
        if (sleep_once(waiter))
            get_up(waiter);
    } else {
        uint64_t now = now_ns();
        waiter->since = waiter->since ?: now;
        /* The caller looks once more between lying down and sleeping. */
        if (now - waiter->since < YIELD_FOR)
            sched_yield();
        else
            lie_down(waiter);
    }
}
