#include "bootstrap/oob/event_loop.h"
#include "bootstrap/oob/listener.h"
#include <limits.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#define SETTLE_TIME (50 * MILLISECOND)
#define EXIT_TIME (500 * MILLISECOND)

TAILQ_HEAD(tasks, task);

static struct service {
    pthread_t thread;
    bool running, joinable, sleeping;
    int holds, lingering;
    int epoll_fd, wake_fd;
    LIST_HEAD(, source) sources;
    struct tasks ready, timed;
} service;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;
static unsigned generation;
static _Thread_local bool on_service_thread;

static struct timespec timespec_of(uint64_t time)
{
    return (struct timespec){.tv_sec = time / SECOND, .tv_nsec = time % SECOND};
}

/* Closing the child's copies lets peers see the parent die. */
static void forget_parent(void)
{
    /* What the parent allocated stays reachable, so that leak checkers do not blame the child. */
    static volatile struct service inherited __attribute__((unused));
    if (service.running) {
        struct source *source;
        LIST_FOREACH(source, &service.sources, entry)
        {
            close(source->fd);
            source->fd = -1;
        }
        close(service.epoll_fd);
        close(service.wake_fd);
        inherited = service;
        doors_forget();
    }
    service = (struct service){0};
    changed = (pthread_cond_t)PTHREAD_COND_INITIALIZER;
    generation++;
    service_unlock();
}

__attribute__((constructor)) static void watch_forks(void)
{
    pthread_atfork(service_lock, service_unlock, forget_parent);
}

void service_lock(void)
{
    pthread_mutex_lock(&lock);
}

void service_unlock(void)
{
    pthread_mutex_unlock(&lock);
}

bool service_wait(pthread_cond_t *condition, uint64_t deadline)
{
    if (deadline == NEVER)
        return pthread_cond_wait(condition, &lock) == 0;
    struct timespec until = timespec_of(deadline);
    return pthread_cond_clockwait(condition, &lock, CLOCK_MONOTONIC, &until) == 0;
}

bool service_is_caller(void)
{
    return on_service_thread;
}

unsigned service_generation(void)
{
    return generation;
}

static void wake(void)
{
    if (service.sleeping)
        eventfd_write(service.wake_fd, 1);
    service.sleeping = false;
}

void task_cancel(struct task *task)
{
    if (task->queued)
        TAILQ_REMOVE(task->due ? &service.timed : &service.ready, task, entry);
    task->queued = false;
}

void task_schedule(struct task *task, uint64_t due)
{
    if (task->queued && task->due == due)
        return;
    task_cancel(task);
    task->due = due;
    task->queued = true;
    TAILQ_INSERT_TAIL(due ? &service.timed : &service.ready, task, entry);
    wake();
}

void source_open(struct source *source, int fd)
{
    source->fd = fd;
    source->events = 0;
    LIST_INSERT_HEAD(&service.sources, source, entry);
}

bool source_want(struct source *source, unsigned events)
{
    if (events == source->events)
        return true;
    struct epoll_event event = {.events = events, .data.ptr = source};
    int operation = !events ? EPOLL_CTL_DEL : source->events ? EPOLL_CTL_MOD : EPOLL_CTL_ADD;
    if (epoll_ctl(service.epoll_fd, operation, source->fd, &event) != 0)
        return false;
    source->events = events;
    return true;
}

void source_close(struct source *source)
{
    if (source->fd < 0)
        return;
    source_want(source, 0);
    LIST_REMOVE(source, entry);
    close(source->fd);
    source->fd = -1;
}

static void run_ready_tasks(void)
{
    for (struct task *task; (task = TAILQ_FIRST(&service.ready));) {
        task_cancel(task);
        task->run(task);
    }
}

/* Makes the tasks that are due ready, and returns the milliseconds until there is one to run, or -1. */
static int review_timers(void)
{
    uint64_t now = now_ns(), soonest = NEVER;
    for (struct task *task = TAILQ_FIRST(&service.timed), *next; task; task = next) {
        next = TAILQ_NEXT(task, entry);
        if (task->due <= now)
            task_schedule(task, 0);
        else
            soonest = MIN(soonest, task->due);
    }
    if (!TAILQ_EMPTY(&service.ready))
        return 0;
    return soonest == NEVER ? -1 : (int)MIN(divide_up(soonest - now, MILLISECOND), INT_MAX);
}

static void *serve(void *unused)
{
    on_service_thread = true;
    service_lock();
    service.running = true;
    pthread_cond_broadcast(&changed);
    while (service.holds + service.lingering > 0 || !TAILQ_EMPTY(&service.ready)) {
        struct epoll_event events[64];
        int timeout = review_timers();
        service.sleeping = true;
        service_unlock();
        int count = epoll_wait(service.epoll_fd, events, COUNT_OF(events), timeout);
        service_lock();
        service.sleeping = false;
        for (int i = 0; i < count; i++) {
            struct source *source = events[i].data.ptr;
            if (!source)
                eventfd_read(service.wake_fd, &(eventfd_t){0});
            else if (source->events)
                source->ready(source);
        }
        run_ready_tasks();
    }
    doors_stop();
    run_ready_tasks();
    close(service.epoll_fd);
    close(service.wake_fd);
    service.running = false;
    pthread_cond_broadcast(&changed);
    service_unlock();
    return unused;
}

static void join_ended_thread(void)
{
    if (service.joinable && !service.running && service.holds == 0) {
        pthread_join(service.thread, NULL);
        service.joinable = false;
    }
}

static ncclResult_t start(void)
{
    TAILQ_INIT(&service.ready);
    TAILQ_INIT(&service.timed);
    service.epoll_fd = epoll_create1(EPOLL_CLOEXEC);
    if (service.epoll_fd < 0)
        return fail_errno("cannot open an epoll descriptor");
    service.wake_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    struct epoll_event event = {.events = EPOLLIN};
    ncclResult_t result;
    if (service.wake_fd < 0 || epoll_ctl(service.epoll_fd, EPOLL_CTL_ADD, service.wake_fd, &event) != 0)
        result = fail_errno("cannot open an event descriptor");
    else
        result = thread_start(&service.thread, "tutti-service", serve, NULL);
    service.joinable = result == ncclSuccess;
    if (result != ncclSuccess) {
        close(service.epoll_fd);
        if (service.wake_fd >= 0)
            close(service.wake_fd);
    }
    return result;
}

ncclResult_t service_hold(void)
{
    join_ended_thread();
    if (!service.joinable)
        TRY(start());
    service.holds++;
    /* A fork must not catch the thread half started, with the C library's locks taken. */
    while (!service.running)
        service_wait(&changed, NEVER);
    return ncclSuccess;
}

void service_release(void)
{
    if (--service.holds == 0)
        wake();
}

void service_linger(int change)
{
    service.lingering += change;
    if (service.lingering == 0) {
        pthread_cond_broadcast(&changed);
        wake();
    }
}

void service_settle(void)
{
    uint64_t deadline = now_ns() + SETTLE_TIME;
    /* With nothing lingering, the thread waits for no peer. */
    while (service.running && service.holds == 0 && (!service.lingering || now_ns() < deadline))
        service_wait(&changed, now_ns() + SETTLE_TIME);
    join_ended_thread();
}

__attribute__((destructor)) void service_exit(void)
{
    /* A signal handler may call exit() on a thread that holds the lock. */
    struct timespec until;
    clock_gettime(CLOCK_REALTIME, &until);
    until.tv_sec += 2;
    if (pthread_mutex_timedlock(&lock, &until) != 0)
        return;
    if (service.running)
        doors_exit();
    uint64_t deadline = now_ns() + EXIT_TIME;
    while (service.lingering && service_wait(&changed, deadline))
        ;
    if (!service.lingering)
        service_settle();
    service_unlock();
}
