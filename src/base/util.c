#include "base/util.h"
#include <errno.h>
#include <signal.h>

ncclResult_t thread_start(pthread_t *thread, const char *name, void *(*run)(void *), void *argument)
{
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int error = pthread_create(thread, NULL, run, argument);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (error) {
        errno = error;
        return fail_errno("cannot start the thread %s", name);
    }
    pthread_setname_np(*thread, name);
    return ncclSuccess;
}
