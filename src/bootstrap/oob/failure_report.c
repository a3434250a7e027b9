#include "bootstrap/oob/failure_report.h"
#include "base/log.h"
#include "topo/identity.h"
#include <linux/close_range.h>
#include <poll.h>
#include <sys/syscall.h>

struct spare_call {
    int kept;
    void (*run)(void *argument);
    void *argument;
};

static void *run_in_own_table(void *argument)
{
    const struct spare_call *call = argument;
    int last = MAX(call->kept, STDERR_FILENO);
    log_is_muted = true;
    /* The first call gives this thread a copy of the table, so the second closes nothing of the process's. */
    if (syscall(SYS_close_range, last + 1, ~0U, CLOSE_RANGE_UNSHARE) == 0)
        syscall(SYS_close_range, STDERR_FILENO + 1, last - 1, 0);
    call->run(call->argument);
    return NULL;
}

void with_spare_descriptors(int kept, void (*run)(void *argument), void *argument)
{
    struct spare_call call = {kept, run, argument};
    pthread_t thread;
    if (thread_start(&thread, "tutti-report", run_in_own_table, &call) == ncclSuccess)
        pthread_join(thread, NULL);
    else
        run(argument);
}

struct failure_report {
    const struct endpoint *target;
    struct handshake handshake;
    const struct frame_header *frame;
    bool answered;
};

static bool report_over(int fd, struct handshake handshake, const struct frame_header *frame)
{
    struct tls *tls = NULL;
    int error;
    do {
        loop_lock();
        error = handshake_as_caller(&handshake, fd, NULL);
        if (!error && handshake.hello.encrypted && tls_open(fd, false, &handshake.credentials.key, &tls) != ncclSuccess)
            error = EPROTO;
        loop_unlock();
    } while (error == EAGAIN && poll(&(struct pollfd){fd, POLLIN}, 1, STALL_TIME / MILLISECOND) > 0);
    ssize_t size = sizeof *frame + round_up(frame->size, FRAME_ALIGNMENT);
    char reply;
    bool answered =
        tls ? tls_handshake(tls) == 0 && tls_write(tls, frame, size) == size && tls_read(tls, &reply, 1) == 1
            : !error && send(fd, frame, size, MSG_NOSIGNAL) == size && recv(fd, &reply, 1, 0) == 1;
    tls_close(tls);
    return answered;
}

static void send_report(void *argument)
{
    struct failure_report *report = argument;
    const struct endpoint *target = report->target;
    /* Finding the place takes a descriptor too. */
    bool over_tcp = report->handshake.over_tcp = target->place != identity_of_place();
    for (int i = 0; !report->answered && (over_tcp ? i < ENDPOINT_ADDRESSES && target->addresses[i].port : i < 1);
         i++) {
        union socket_address address;
        socklen_t length =
            over_tcp ? address_to_socket(&target->addresses[i], &address) : name_to_socket(target->name, &address);
        int fd = socket(address.any.sa_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
        if (fd < 0)
            continue;
        struct timeval limit = {STALL_TIME / SECOND};
        setsockopt(fd, SOL_SOCKET, SO_SNDTIMEO, &limit, sizeof limit);
        setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &limit, sizeof limit);
        report->answered = connect(fd, &address.any, length) == 0 && report_over(fd, report->handshake, report->frame);
        close(fd);
    }
}

bool failure_report_send(const struct endpoint *target, struct hello hello, const struct credentials *credentials,
                         const struct frame_header *frame)
{
    struct failure_report report = {target, {hello, *credentials}, frame};
    with_spare_descriptors(-1, send_report, &report);
    return report.answered;
}
