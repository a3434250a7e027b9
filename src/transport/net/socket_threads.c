#include "transport/net/socket_threads.h"
#include "base/log.h"
#include <sched.h>

/* How long a thread keeps trying a task that has stalled, and how long it looks for a new one before it sleeps. */
static const uint64_t STALLED_SPIN = 200 * MICROSECOND, IDLE_SPIN = 500 * MICROSECOND;

static struct socket_threads {
    pthread_mutex_t life; /* for the next three */
    int holds, count;
    pthread_t threads[MOST_SOCKET_THREADS];

    pthread_mutex_t lock; /* for the rest */
    pthread_cond_t posted;
    TAILQ_HEAD(, socket_task) queue;
    int sleeping;
    _Alignas(CACHE_LINE) _Atomic int queued;
    _Atomic bool stopping;
} pool;

static void enqueue(struct socket_task *task)
{
    TAILQ_INSERT_TAIL(&pool.queue, task, entry);
    task->state = TASK_QUEUED;
    pool.queued++;
}

static struct socket_task *dequeue(struct socket_task *task)
{
    if (!task || task->state != TASK_QUEUED)
        return NULL;
    TAILQ_REMOVE(&pool.queue, task, entry);
    task->state = TASK_RUNNING;
    pool.queued--;
    return task;
}

/* After SOCKET_FINISHED the task is its owner's again. */
static enum socket_step take_step(struct socket_task *task)
{
    enum socket_step step = task->recalled ? SOCKET_FINISHED : task->step(task);
    if (step == SOCKET_MOVED)
        task->moved_at = now_ns();
    if (step != SOCKET_FINISHED && now_ns() - task->moved_at < STALLED_SPIN)
        return step;
    task->state = TASK_WITH_OWNER;
    return SOCKET_FINISHED;
}

/* Returns the task that takes the place of one that has stalled, if any does. */
static struct socket_task *run(struct socket_task *task)
{
    for (enum socket_step step; (step = take_step(task)) != SOCKET_FINISHED;) {
        if (step == SOCKET_MOVED)
            continue;
        sched_yield();
        if (!pool.queued)
            continue;
        pthread_mutex_lock(&pool.lock);
        enqueue(task);
        task = dequeue(TAILQ_FIRST(&pool.queue));
        pthread_mutex_unlock(&pool.lock);
        return task;
    }
    return NULL;
}

static struct socket_task *await_task(void)
{
    struct socket_task *task = NULL;
    for (uint64_t since = now_ns(); !task && !pool.stopping;) {
        if (pool.queued && pthread_mutex_trylock(&pool.lock) == 0) {
            task = dequeue(TAILQ_FIRST(&pool.queue));
            pthread_mutex_unlock(&pool.lock);
        } else if (now_ns() - since < IDLE_SPIN) {
            sched_yield();
        } else {
            pthread_mutex_lock(&pool.lock);
            pool.sleeping++;
            if (!pool.queued && !pool.stopping)
                pthread_cond_wait(&pool.posted, &pool.lock);
            pool.sleeping--;
            pthread_mutex_unlock(&pool.lock);
            since = now_ns();
        }
    }
    return task;
}

static void *serve(void *unused)
{
    for (struct socket_task *task; (task = await_task());)
        while (task)
            task = run(task);
    return unused;
}

static void reset(void)
{
    pool = (struct socket_threads){.life = PTHREAD_MUTEX_INITIALIZER,
                                   .lock = PTHREAD_ADAPTIVE_MUTEX_INITIALIZER_NP,
                                   .posted = PTHREAD_COND_INITIALIZER,
                                   .queue = TAILQ_HEAD_INITIALIZER(pool.queue)};
}

static void set_up(void)
{
    reset();
    pthread_atfork(NULL, NULL, reset);
}

void socket_threads_hold(int count)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, set_up);
    pthread_mutex_lock(&pool.life);
    pool.holds++;
    for (; pool.count < MIN(count, MOST_SOCKET_THREADS); pool.count++)
        if (thread_start(&pool.threads[pool.count], "tutti-socket", serve, NULL) != ncclSuccess) {
            log_notice("long messages have %d socket threads, not %d: %s", pool.count, count, error_text());
            break;
        }
    pthread_mutex_unlock(&pool.life);
}

void socket_threads_release(void)
{
    pthread_mutex_lock(&pool.life);
    if (--pool.holds == 0) {
        pthread_mutex_lock(&pool.lock);
        pool.stopping = true;
        pthread_cond_broadcast(&pool.posted);
        pthread_mutex_unlock(&pool.lock);
        while (pool.count)
            pthread_join(pool.threads[--pool.count], NULL);
        pool.stopping = false;
    }
    pthread_mutex_unlock(&pool.life);
}

void socket_tasks_post(struct socket_task *const *tasks, int count)
{
    uint64_t now = now_ns();
    pthread_mutex_lock(&pool.lock);
    for (int i = 0; i < count; i++) {
        tasks[i]->moved_at = now;
        enqueue(tasks[i]);
    }
    bool wakes = pool.sleeping > 0;
    pthread_mutex_unlock(&pool.lock);
    if (wakes)
        pthread_cond_broadcast(&pool.posted);
}

bool socket_task_help(struct socket_task *task)
{
    if (task->state != TASK_QUEUED)
        return false;
    pthread_mutex_lock(&pool.lock);
    task = dequeue(task);
    pthread_mutex_unlock(&pool.lock);
    if (task && take_step(task) != SOCKET_FINISHED) {
        pthread_mutex_lock(&pool.lock);
        enqueue(task);
        pthread_mutex_unlock(&pool.lock);
    }
    return task;
}

void socket_task_recall(struct socket_task *task)
{
    task->recalled = true;
    while (!socket_task_is_back(task))
        if (!socket_task_help(task))
            sched_yield();
    task->recalled = false;
}
