#include "base/process.h"
#include "base/util.h"
#include <fcntl.h>
#include <sys/resource.h>

void reserve_standard_descriptors(void)
{
    for (int standard = STDIN_FILENO; standard <= STDERR_FILENO; standard++) {
        int fd = fcntl(standard, F_GETFD) < 0 ? open("/", O_PATH | O_CLOEXEC) : -1;
        if (fd > STDERR_FILENO)
            close(fd);
    }
}

size_t descriptor_limit(void)
{
    struct rlimit limit = {RLIM_INFINITY};
    getrlimit(RLIMIT_NOFILE, &limit);
    return limit.rlim_cur;
}

static const int write_signals[] = {SIGPIPE, SIGXFSZ};

sigset_t write_signals_hold(void)
{
    sigset_t held, before;
    sigemptyset(&held);
    for (size_t i = 0; i < COUNT_OF(write_signals); i++)
        sigaddset(&held, write_signals[i]);
    pthread_sigmask(SIG_BLOCK, &held, &before);
    return before;
}

void write_signals_drop(const sigset_t *before)
{
    int error = errno;
    sigset_t raised;
    sigemptyset(&raised);
    for (size_t i = 0; i < COUNT_OF(write_signals); i++)
        if (!sigismember(before, write_signals[i]))
            sigaddset(&raised, write_signals[i]);
    while (sigtimedwait(&raised, NULL, &(struct timespec){0}) > 0)
        ;
    pthread_sigmask(SIG_SETMASK, before, NULL);
    errno = error;
}
