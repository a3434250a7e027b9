/* The one background thread of a process that looks after all its sockets. It runs while anything holds it.
 * Unless a comment says otherwise, everything built on it is called with the service lock held. */
#pragma once

#include "base/util.h"
#include <sys/queue.h>

#define CONTAINER_OF(pointer, type, field) ((type *)((char *)(pointer) - offsetof(type, field)))
#define NEVER UINT64_MAX

/* A descriptor that a forked child must not keep. `ready` may be called in vain, even just after source_close, so only
 * a task may free a source. */
struct source {
    int fd;
    unsigned events;
    void (*ready)(struct source *source);
    LIST_ENTRY(source) entry;
};

struct task {
    void (*run)(struct task *task);
    uint64_t due;
    bool queued;
    TAILQ_ENTRY(task) entry;
};

void service_lock(void);
void service_unlock(void);
/* False once the deadline has passed. */
bool service_wait(pthread_cond_t *condition, uint64_t deadline);

ncclResult_t service_hold(void);
void service_release(void);
/* A hold for bytes that are still on their way out. A process that exits waits a moment for these. */
void service_linger(int change);
/* If nothing else holds the thread, gives it a moment to end, so that the caller leaves nothing behind. */
void service_settle(void);
/* A process that exits with its communicators alive leaves them in good order. It takes the lock itself. */
void service_exit(void);
bool service_is_caller(void);
/* Differs in a forked child, where nothing that the parent opened may be touched. */
unsigned service_generation(void);

void source_open(struct source *source, int fd);
/* `events` are epoll's; with none, the thread ignores the source. False, with errno, if the kernel has no room. */
bool source_want(struct source *source, unsigned events);
void source_close(struct source *source);

/* Runs a task once at `due`, in place of any earlier request. Tasks due at 0 run in order. */
void task_schedule(struct task *task, uint64_t due);
void task_cancel(struct task *task);
