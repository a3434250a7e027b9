#include "bootstrap/oob/event_loop.h"
#include <limits.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>

TAILQ_HEAD(timers, timer);

static struct event_loop {
    pthread_t thread;
    const struct loop_hooks *hooks;
    bool running, joinable, sleeping;
    int holds, lingering;
    int epoll_fd, wake_fd;
    LIST_HEAD(, watcher) watchers;
    struct timers ready, timed;
} event_loop;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;
static unsigned generation;
static _Thread_local bool on_loop_thread;

/* Closing the child's copies lets peers see the parent die. */
static void forget_parent(void)
{
    /* What the parent allocated stays reachable, so that leak checkers do not blame the child. */
    static volatile struct event_loop inherited __attribute__((unused));
    if (event_loop.running) {
        struct watcher *watcher;
        LIST_FOREACH(watcher, &event_loop.watchers, entry)
        {
            close(watcher->fd);
            watcher->fd = -1;
        }
        close(event_loop.epoll_fd);
        close(event_loop.wake_fd);
        inherited = event_loop;
        event_loop.hooks->forked();
    }
    event_loop = (struct event_loop){0};
    changed = (pthread_cond_t)PTHREAD_COND_INITIALIZER;
    generation++;
    loop_unlock();
}

__attribute__((constructor)) static void watch_forks(void)
{
    pthread_atfork(loop_lock, loop_unlock, forget_parent);
}

void loop_lock(void)
{
    pthread_mutex_lock(&lock);
}

void loop_unlock(void)
{
    pthread_mutex_unlock(&lock);
}

bool loop_wait(pthread_cond_t *condition, uint64_t deadline)
{
    if (deadline == NEVER)
        return pthread_cond_wait(condition, &lock) == 0;
    struct timespec until = {.tv_sec = deadline / SECOND, .tv_nsec = deadline % SECOND};
    return pthread_cond_clockwait(condition, &lock, CLOCK_MONOTONIC, &until) == 0;
}

bool loop_is_caller(void)
{
    return on_loop_thread;
}

unsigned loop_generation(void)
{
    return generation;
}

static void wake(void)
{
    if (event_loop.sleeping)
        eventfd_write(event_loop.wake_fd, 1);
    event_loop.sleeping = false;
}

void timer_cancel(struct timer *timer)
{
    if (timer->queued)
        TAILQ_REMOVE(timer->due ? &event_loop.timed : &event_loop.ready, timer, entry);
    timer->queued = false;
}

/* The list is in order of time. Nearly every timer is either brief or a heartbeat, so its place is near an end. */
static void insert_timed(struct timer *timer)
{
    struct timer *first = TAILQ_FIRST(&event_loop.timed), *other = TAILQ_LAST(&event_loop.timed, timers);
    if (first && timer->due < first->due + (other->due - first->due) / 2) {
        for (other = first; other->due <= timer->due;)
            other = TAILQ_NEXT(other, entry);
        TAILQ_INSERT_BEFORE(other, timer, entry);
        return;
    }
    while (other && other->due > timer->due)
        other = TAILQ_PREV(other, timers, entry);
    if (other)
        TAILQ_INSERT_AFTER(&event_loop.timed, other, timer, entry);
    else
        TAILQ_INSERT_HEAD(&event_loop.timed, timer, entry);
}

void timer_schedule(struct timer *timer, uint64_t due)
{
    if (timer->queued && timer->due == due)
        return;
    timer_cancel(timer);
    timer->due = due;
    timer->queued = true;
    if (due)
        insert_timed(timer);
    else
        TAILQ_INSERT_TAIL(&event_loop.ready, timer, entry);
    wake();
}

void watcher_open(struct watcher *watcher, int fd)
{
    watcher->fd = fd;
    watcher->events = 0;
    LIST_INSERT_HEAD(&event_loop.watchers, watcher, entry);
}

bool watcher_want(struct watcher *watcher, unsigned events)
{
    if (events == watcher->events)
        return true;
    struct epoll_event event = {.events = events, .data.ptr = watcher};
    int operation = !events ? EPOLL_CTL_DEL : watcher->events ? EPOLL_CTL_MOD : EPOLL_CTL_ADD;
    if (epoll_ctl(event_loop.epoll_fd, operation, watcher->fd, &event) != 0)
        return false;
    watcher->events = events;
    return true;
}

void watcher_close(struct watcher *watcher)
{
    if (watcher->fd < 0)
        return;
    watcher_want(watcher, 0);
    LIST_REMOVE(watcher, entry);
    close(watcher->fd);
    watcher->fd = -1;
}

static void run_ready_timers(void)
{
    for (struct timer *timer; (timer = TAILQ_FIRST(&event_loop.ready));) {
        timer_cancel(timer);
        timer->run(timer);
    }
}

/* Makes the timers that are due ready, and returns the milliseconds until there is one to run, or -1. */
static int review_timers(void)
{
    uint64_t now = now_ns();
    struct timer *soonest;
    while ((soonest = TAILQ_FIRST(&event_loop.timed)) && soonest->due <= now)
        timer_schedule(soonest, 0);
    if (!TAILQ_EMPTY(&event_loop.ready))
        return 0;
    return !soonest ? -1 : (int)MIN(divide_up(soonest->due - now, MILLISECOND), INT_MAX);
}

static void *run_loop(void *unused)
{
    on_loop_thread = true;
    loop_lock();
    event_loop.running = true;
    pthread_cond_broadcast(&changed);
    while (event_loop.holds + event_loop.lingering > 0 || !TAILQ_EMPTY(&event_loop.ready)) {
        struct epoll_event events[64];
        int timeout = review_timers();
        event_loop.sleeping = true;
        loop_unlock();
        int count = epoll_wait(event_loop.epoll_fd, events, COUNT_OF(events), timeout);
        loop_lock();
        event_loop.sleeping = false;
        for (int i = 0; i < count; i++) {
            struct watcher *watcher = events[i].data.ptr;
            if (!watcher)
                eventfd_read(event_loop.wake_fd, &(eventfd_t){0});
            else if (watcher->events)
                watcher->ready(watcher);
        }
        run_ready_timers();
    }
    event_loop.hooks->stopping();
    run_ready_timers();
    close(event_loop.epoll_fd);
    close(event_loop.wake_fd);
    event_loop.running = false;
    pthread_cond_broadcast(&changed);
    loop_unlock();
    return unused;
}

static void join_ended_thread(void)
{
    if (event_loop.joinable && !event_loop.running && event_loop.holds == 0) {
        pthread_join(event_loop.thread, NULL);
        event_loop.joinable = false;
    }
}

static ncclResult_t start(void)
{
    TAILQ_INIT(&event_loop.ready);
    TAILQ_INIT(&event_loop.timed);
    int epoll_fd = event_loop.epoll_fd = epoll_create1(EPOLL_CLOEXEC);
    if (epoll_fd < 0)
        return fail_errno("cannot open an epoll descriptor");
    int wake_fd = event_loop.wake_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    ncclResult_t result = wake_fd < 0 || epoll_ctl(epoll_fd, EPOLL_CTL_ADD, wake_fd, &(struct epoll_event){EPOLLIN})
                              ? fail_errno("cannot open an event descriptor")
                              : thread_start(&event_loop.thread, "tutti-events", run_loop, NULL);
    event_loop.joinable = result == ncclSuccess;
    if (!event_loop.joinable)
        close(epoll_fd);
    if (!event_loop.joinable && wake_fd >= 0)
        close(wake_fd);
    return result;
}

ncclResult_t loop_hold(const struct loop_hooks *hooks)
{
    event_loop.hooks = hooks;
    join_ended_thread();
    if (!event_loop.joinable)
        TRY(start());
    event_loop.holds++;
    /* A fork must not catch the thread half started, with the C library's locks taken. */
    while (!event_loop.running)
        loop_wait(&changed, NEVER);
    return ncclSuccess;
}

void loop_release(void)
{
    if (--event_loop.holds == 0)
        wake();
}

void loop_linger(int change)
{
    event_loop.lingering += change;
    if (event_loop.lingering == 0) {
        pthread_cond_broadcast(&changed);
        wake();
    }
}

void loop_settle(void)
{
    uint64_t deadline = now_ns() + SETTLE_TIME;
    /* With nothing lingering, the thread waits for no peer. */
    while (event_loop.running && event_loop.holds == 0 && (!event_loop.lingering || now_ns() < deadline))
        loop_wait(&changed, now_ns() + SETTLE_TIME);
    join_ended_thread();
}

__attribute__((destructor)) void loop_exit(void)
{
    /* A signal handler may call exit() on a thread that holds the lock. */
    struct timespec until;
    clock_gettime(CLOCK_REALTIME, &until);
    until.tv_sec += STALL_TIME / SECOND;
    if (pthread_mutex_timedlock(&lock, &until) != 0)
        return;
    if (event_loop.running)
        event_loop.hooks->exiting();
    uint64_t deadline = now_ns() + GRACE_TIME;
    while (event_loop.lingering && loop_wait(&changed, deadline))
        ;
    if (!event_loop.lingering)
        loop_settle();
    loop_unlock();
}
