/* The one background thread of a process that looks after all its sockets. It runs while anything holds it.
 * Unless a comment says otherwise, everything built on it is called with the event loop's lock held. */
#pragma once

#include "base/timing.h"
#include <sys/queue.h>

#define CONTAINER_OF(pointer, type, field) ((type *)((char *)(pointer) - offsetof(type, field)))
#define NEVER UINT64_MAX

/* A descriptor that a forked child must not keep. `ready` may be called in vain, even just after watcher_close, so only
 * a timer may free a watcher. */
struct watcher {
    int fd;
    unsigned events;
    void (*ready)(struct watcher *watcher);
    LIST_ENTRY(watcher) entry;
};

struct timer {
    void (*run)(struct timer *timer);
    uint64_t due;
    bool queued;
    TAILQ_ENTRY(timer) entry;
};

/* What the loop reports to the keeper of the process's listening sockets. */
struct loop_hooks {
    void (*stopping)(void); /* nothing holds the thread any more */
    void (*forked)(void);   /* in the child */
    void (*exiting)(void);
};

void loop_lock(void);
void loop_unlock(void);
static inline void loop_unlock_at_scope_end(__attribute__((unused)) const bool *held)
{
    loop_unlock();
}
/* Holds the lock to the end of the block. */
#define LOOP_GUARD() __attribute__((cleanup(loop_unlock_at_scope_end))) bool loop_held = (loop_lock(), true)
/* False once the deadline has passed. */
bool loop_wait(pthread_cond_t *condition, uint64_t deadline);

ncclResult_t loop_hold(const struct loop_hooks *hooks);
void loop_release(void);
/* A hold for bytes that are still on their way out. A process that exits waits GRACE_TIME for these. */
void loop_linger(int change);
/* If nothing else holds the thread, gives it SETTLE_TIME to end, so that the caller leaves nothing behind. */
void loop_settle(void);
/* A process that exits with its communicators alive leaves them in good order. It takes the lock itself. */
void loop_exit(void);
bool loop_is_caller(void);
/* Differs in a forked child, where nothing that the parent opened may be touched. */
unsigned loop_generation(void);

void watcher_open(struct watcher *watcher, int fd);
/* `events` are epoll's; with none, the thread ignores the watcher. False, with errno, if the kernel has no room. */
bool watcher_want(struct watcher *watcher, unsigned events);
void watcher_close(struct watcher *watcher);

/* Runs a timer once at `due`, in place of any earlier request. Timers due at 0 run in order. */
void timer_schedule(struct timer *timer, uint64_t due);
void timer_cancel(struct timer *timer);
