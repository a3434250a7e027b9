/* A process's threads that copy to and from sockets. They take up a task only while it makes progress: one that has
 * stalled goes back to its owner, which knows how to sleep on it. */
#pragma once

#include "base/util.h"
#include <sys/queue.h>

enum { MOST_SOCKET_THREADS = 16 };
enum socket_step { SOCKET_MOVED, SOCKET_STALLED, SOCKET_FINISHED };

struct socket_task {
    enum socket_step (*step)(struct socket_task *task); /* never blocks */

    /* Zero at first. */
    _Atomic enum { TASK_WITH_OWNER, TASK_QUEUED, TASK_RUNNING } state;
    _Atomic bool recalled;
    uint64_t moved_at;
    TAILQ_ENTRY(socket_task) entry;
};

/* Starts threads until there are `count`, as far as the system allows. They end with the last release. */
void socket_threads_hold(int count);
void socket_threads_release(void);

/* Acquire: what the threads did for the task, before what its owner does next. */
static inline bool socket_task_is_back(const struct socket_task *task)
{
    return task->state == TASK_WITH_OWNER;
}

void socket_tasks_post(struct socket_task *const *tasks, int count);
/* Takes a step on this thread if the task is waiting for one. */
bool socket_task_help(struct socket_task *task);
/* Waits for at most the step under way. */
void socket_task_recall(struct socket_task *task);
