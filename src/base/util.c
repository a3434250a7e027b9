#include "base/util.h"
#include <signal.h>

/* The process's default may be too small for a GPU driver, or for this library. */
#define LEAST_STACK_BYTES MIB

void read_first_line(const char *directory, const char *name, char *text, int bytes)
{
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", directory, name);
    FILE *file = fopen(path, "re");
    if (!file)
        return;
    (void)!fgets(text, bytes, file);
    fclose(file);
}

ncclResult_t thread_start(pthread_t *thread, const char *name, void *(*run)(void *), void *argument)
{
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    pthread_attr_t attributes;
    size_t stack_bytes;
    pthread_attr_init(&attributes);
    pthread_attr_getstacksize(&attributes, &stack_bytes);
    if (stack_bytes < LEAST_STACK_BYTES)
        pthread_attr_setstacksize(&attributes, LEAST_STACK_BYTES);
    int error = pthread_create(thread, &attributes, run, argument);
    pthread_attr_destroy(&attributes);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (error) {
        errno = error;
        return fail_errno("cannot start the thread %s", name);
    }
    pthread_setname_np(*thread, name);
    return ncclSuccess;
}

static struct timespec deadline_on(clockid_t clock, uint64_t timeout_ns)
{
    struct timespec now;
    clock_gettime(clock, &now);
    uint64_t nanoseconds = now.tv_nsec + timeout_ns;
    return (struct timespec){now.tv_sec + (time_t)(nanoseconds / SECOND), (long)(nanoseconds % SECOND)};
}

bool condition_wait_for(pthread_cond_t *condition, pthread_mutex_t *lock, uint64_t timeout_ns)
{
    struct timespec deadline = deadline_on(CLOCK_MONOTONIC, timeout_ns);
    return pthread_cond_clockwait(condition, lock, CLOCK_MONOTONIC, &deadline) == 0;
}

void thread_join_within(pthread_t thread, uint64_t timeout_ns)
{
    struct timespec deadline = deadline_on(CLOCK_REALTIME, timeout_ns);
    if (pthread_timedjoin_np(thread, NULL, &deadline) != 0)
        pthread_detach(thread);
}
