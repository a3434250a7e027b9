#include "net/lab.h"
#include <fcntl.h>
#include <fnmatch.h>
#include <sched.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

enum { MOST_HOSTS = 8, DEADLINE_SECONDS = 120 };

struct board *board;
static int namespaces[1 + MOST_HOSTS], notices = -1;

void lab_shell(const char *format, ...)
{
    char command[1024] = "set -e; PATH=$PATH:/usr/sbin:/sbin; ";
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(command + strlen(command), sizeof command - strlen(command), format, arguments);
    va_end(arguments);
    REQUIRE(NULL, system(command) == 0, "failed: %s", command);
}

void lab_enter(int host)
{
    REQUIRE(NULL, setns(namespaces[1 + host], CLONE_NEWNET) == 0, "cannot enter host %d: %m", host);
}

void lab_add_hosts(int count)
{
    lab_shell("ip link add bridge0 up type bridge");
    for (int host = 0; host < count; host++) {
        REQUIRE(NULL, unshare(CLONE_NEWNET) == 0, "cannot make a host: %m");
        namespaces[1 + host] = open("/proc/self/ns/net", O_RDONLY | O_CLOEXEC);
        lab_shell("ip link set lo up; n=net%d a=%d; ip link add $n up type veth peer name port$a netns /proc/%d/fd/%d;"
                  "ip address add 10.1.0.$a/24 dev $n; ip address add fd00::$a/64 dev $n nodad",
                  host, host + 1, getpid(), namespaces[0]);
        lab_enter(-1);
        lab_shell("ip link set port%d up master bridge0", host + 1);
    }
    /* The kernel takes up to a second to notice that a link is up, unless it is asked. */
    for (int host = count - 1; host >= -1; host--) {
        lab_enter(host);
        lab_shell(
            "for link in $(ip -o link | cut -d' ' -f2 | tr @ : | cut -d: -f1); do ip link show $link; done >/dev/null");
    }
}

static pid_t fork_mortal(void)
{
    fflush(NULL);
    pid_t child = fork();
    REQUIRE(NULL, child >= 0, "cannot fork: %m");
    if (child == 0)
        prctl(PR_SET_PDEATHSIG, SIGKILL);
    return child;
}

void lab_start(int nranks, void (*body)(int rank, int nranks))
{
    memset(board, 0, sizeof *board);
    for (int rank = 0; rank < nranks; rank++) {
        pid_t child = fork_mortal();
        if (child == 0) {
            if (notices >= 0)
                dup2(notices, STDERR_FILENO);
            body(rank, nranks);
            exit(0);
        }
        board->pids[rank] = child;
    }
}

void lab_finish(int nranks)
{
    int running = 0, status;
    for (int rank = 0; rank < nranks; rank++)
        running += board->pids[rank] != 0;
    while (running--) {
        REQUIRE(NULL, wait(&status) > 0, "cannot wait for a rank: %m");
        if (status && notices >= 0)
            lab_shell("tail /proc/%d/fd/%d >&2", getpid(), notices);
        REQUIRE(NULL, status == 0, "a rank ended with status %#x", status);
    }
}

void lab_keep_notices(void)
{
    notices = memfd_create("notices", 0);
    fcntl(notices, F_SETFL, O_APPEND);
}

void lab_expect_notice(const char *pattern, int count)
{
    lab_shell("f=/proc/%d/fd/%d; [ $(grep -c '%s' $f) %s %d ] || { tail $f >&2; false; }", getpid(), notices, pattern,
              count == SOME ? "-gt" : "-eq", MAX(count, 0));
}

void lab_run(int nranks, void (*body)(int rank, int nranks))
{
    lab_start(nranks, body);
    lab_finish(nranks);
}

void lab_kill(int rank)
{
    kill(board->pids[rank], SIGKILL);
    waitpid(board->pids[rank], NULL, 0);
    board->pids[rank] = 0;
}

void lab_await(const _Atomic int *counter, int value)
{
    for (double nap = 0.0005; *counter < value; nap = MIN(2 * nap, 0.02))
        sleep_seconds(nap);
}

void lab_barrier(int nranks)
{
    lab_await(&board->arrived, (board->arrived++ / nranks + 1) * nranks);
}

void lab_encrypt(void)
{
    ncclEncryptionConfig_t config = NCCL_ENCRYPTION_CONFIG_INITIALIZER;
    config.mode = NCCL_ENCRYPTION_MODE_PSK;
    config.psk = "a key that is just long enough to use";
    MUST(NULL, ncclSetEncryption(&config));
}

ncclUniqueId lab_id(int rank)
{
    if (rank == 0 && !board->has_id) {
        MUST(NULL, ncclGetUniqueId(&board->id));
        board->has_id = true;
    }
    lab_await(&board->has_id, true);
    return board->id;
}

ncclComm_t lab_join(int rank, int nranks)
{
    ncclComm_t comm;
    MUST(NULL, ncclCommInitRank(&comm, nranks, lab_id(rank), rank));
    return comm;
}

ncclResult_t lab_sum(ncclComm_t comm, size_t count)
{
    int rank, nranks, *numbers = malloc(count * sizeof *numbers);
    MUST(NULL, ncclCommUserRank(comm, &rank));
    MUST(NULL, ncclCommCount(comm, &nranks));
    for (size_t i = 0; i < count; i++)
        numbers[i] = rank + i % 1000;
    ncclResult_t result = ncclAllReduce(numbers, numbers, count, ncclInt, ncclSum, comm, NULL);
    for (size_t i = 0; i < count && result == ncclSuccess; i++)
        REQUIRE(NULL, numbers[i] == nranks * (nranks - 1) / 2 + nranks * (int)(i % 1000), "element %zu is wrong", i);
    free(numbers);
    return result;
}

ncclComm_t lab_join_as_own_host(int rank, int nranks)
{
    char host[16];
    sprintf(host, "%d", rank);
    setenv("NCCL_HOSTID", host, 1);
    ncclComm_t comm = lab_join(rank, nranks);
    MUST(NULL, lab_sum(comm, 1000));
    board->arrived++;
    return comm;
}

void lab_join_and_sum(int rank, int nranks)
{
    ncclComm_t comm = lab_join(rank, nranks);
    MUST(NULL, lab_sum(comm, 100000));
    MUST(NULL, ncclCommDestroy(comm));
}

void lab_expect(const char *file, int line, ncclResult_t result, ncclResult_t code, const char *text)
{
    const char *said = ncclGetLastError(NULL);
    if (result != code || !strstr(said, text))
        rank_fail(NULL, file, line, "expected %d with \"%s\", but got %d with \"%s\"", code, text, result, said);
}

static bool write_text(const char *path, const char *format, int number)
{
    int fd = open(path, O_WRONLY);
    return fd >= 0 && dprintf(fd, format, number) > 0 && close(fd) == 0;
}

static bool isolate(void)
{
    int user = geteuid(), group = getegid();
    return unshare(CLONE_NEWNET) == 0 ||
           (unshare(CLONE_NEWUSER | CLONE_NEWNET) == 0 && write_text("/proc/self/setgroups", "deny", 0) &&
            write_text("/proc/self/uid_map", "0 %d 1", user) && write_text("/proc/self/gid_map", "0 %d 1", group));
}

static int run_scenario(const struct scenario *scenario, bool isolates)
{
    double start = seconds_now();
    pid_t child = fork_mortal();
    if (child == 0) {
        if (isolates && !isolate())
            exit(EXIT_SKIPPED);
        alarm(DEADLINE_SECONDS);
        namespaces[0] = open("/proc/self/ns/net", O_RDONLY | O_CLOEXEC);
        board = shared_alloc(sizeof *board);
        lab_shell("ip link set lo up");
        scenario->run();
        exit(0);
    }
    int status;
    waitpid(child, &status, 0);
    status = WIFEXITED(status) ? WEXITSTATUS(status) : 1;
    printf("%s: %s in %.1f s\n",
           status == EXIT_SKIPPED ? "SKIPPED for want of privileges"
           : status               ? "FAILED"
                                  : "ok",
           scenario->name, seconds_now() - start);
    return status;
}

int lab_main(const char *pattern, const struct scenario *const *lists, bool isolates)
{
    int ran = 0, skipped = 0, failed = 0;
    setenv("TUTTI_DEVICE", "host", 1);
    for (; *lists; lists++)
        for (const struct scenario *scenario = *lists; scenario->name; scenario++) {
            if (fnmatch(pattern, scenario->name, 0) != 0)
                continue;
            int status = run_scenario(scenario, isolates);
            ran++;
            skipped += status == EXIT_SKIPPED;
            failed += status && status != EXIT_SKIPPED;
        }
    return failed || !ran ? 1 : skipped ? EXIT_SKIPPED : 0;
}
