/* `tutti run`: starts the ranks of a job on this machine, and sees that all of them end. */
#include "bind.h"
#include "commands.h"
#include "common/device.h"
#include "launch/roster.h"
#include "topo/identity.h"
#include <errno.h>
#include <fcntl.h>
#include <getopt.h>
#include <glob.h>
#include <libgen.h>
#include <netinet/in.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

enum { MAX_LOCAL_RANKS = 4096 };

/* After a failure the other ranks get time to report it, then SIGTERM, then time to save their work, then SIGKILL. */
static const uint64_t report_time = 2 * SECOND, cleanup_time = 10 * SECOND;

static const char usage[] =
    "Usage: tutti run -n N [FLAGS] COMMAND [ARGUMENTS]\n\n"
    "Starts N copies of COMMAND on this machine, with Tutti preloaded in place of NCCL or RCCL.\n"
    "Each gets RANK, WORLD_SIZE, LOCAL_RANK, LOCAL_WORLD_SIZE, MASTER_ADDR and MASTER_PORT.\n"
    "LOCAL_RANK is the rank modulo the number of GPUs, so it is 0 on several ranks if they share one.\n"
    "When a rank fails the others are stopped, and its exit status is the job's.\n\n"
    "  -n, --ranks N      how many ranks to start\n"
    "  --bind             give each rank its own share of the cores, near its GPU or in one NUMA node\n"
    "  --replace-gloo     run PyTorch's Gloo groups on Tutti; it needs the Python package\n";

struct ranks {
    int count, running;
    pid_t *pids; /* 0 once a rank has ended */
    struct roster *roster;
    int status;
    int next_signal; /* sent to the remaining ranks at `deadline`, unless 0 */
    uint64_t deadline;
};

static void set_number(const char *name, int value)
{
    char text[16];
    snprintf(text, sizeof text, "%d", value);
    setenv(name, text, 1);
}

static void prepend(const char *name, const char *entry)
{
    const char *old = variable(name);
    char *list = text_of("%s%s%s", entry, old ? ":" : "", old ? old : "");
    setenv(name, list, 1);
    free(list);
}

static void preload(const char *name)
{
    char *path = find_library(name);
    if (strchr(path, ':'))
        die("the loader cannot preload %s. Move Tutti to a path that has no colon", path);
    /* LD_PRELOAD splits at spaces, and LD_LIBRARY_PATH does not. A library built with a sanitizer loads only into
     * programs built with it, so it is left for them to find. */
    bool by_name = strchr(path, ' ');
    if (!SANITIZED)
        prepend("LD_PRELOAD", by_name ? name : path);
    if (SANITIZED || by_name)
        prepend("LD_LIBRARY_PATH", dirname(path));
    free(path);
}

static int free_port(void)
{
    struct sockaddr_in address = {.sin_family = AF_INET};
    socklen_t length = sizeof address;
    int probe = socket(AF_INET, SOCK_STREAM, 0);
    if (probe < 0 || bind(probe, (void *)&address, length) || getsockname(probe, (void *)&address, &length))
        die("cannot find a free port for MASTER_PORT: %m");
    close(probe);
    return ntohs(address.sin_port);
}

static struct roster *create_roster(int count)
{
    size_t bytes = sizeof(struct roster) + count * sizeof(struct roster_row);
    int file = memfd_create("tutti-run", 0);
    if (file < 0 || ftruncate(file, bytes))
        die("cannot create shared memory: %m");
    struct roster *roster = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (roster == MAP_FAILED)
        die("cannot map shared memory: %m");
    roster->version = ROSTER_VERSION;
    char where[32];
    snprintf(where, sizeof where, "%d:%d", getpid(), file);
    setenv(ROSTER_VARIABLE, where, 1);
    return roster;
}

/* Ranks stay in the launcher's process group, so that Ctrl-Z works, and a debugger on rank 0. */
static pid_t start_rank(int rank, char **command, const sigset_t *mask, const cpu_set_t *processors)
{
    pid_t launcher = getpid(), pid = fork();
    if (pid < 0)
        die("cannot start rank %d: %m", rank);
    if (pid > 0)
        return pid;
    if (prctl(PR_SET_PDEATHSIG, SIGKILL) || getppid() != launcher)
        _exit(EXIT_FAILURE);
    sigprocmask(SIG_SETMASK, mask, NULL);
    if (processors && sched_setaffinity(0, sizeof *processors, processors))
        die("cannot bind rank %d: %m", rank);
    if (rank > 0 && !freopen("/dev/null", "r", stdin))
        die("cannot open /dev/null: %m");
    execvp(command[0], command);
    int status = errno == ENOENT ? 127 : 126;
    fprintf(stderr, "tutti: cannot run \"%s\" as rank %d: %m\n", command[0], rank);
    _exit(status);
}

static void signal_ranks(const struct ranks *ranks, int number)
{
    for (int rank = 0; rank < ranks->count; rank++)
        if (ranks->pids[rank])
            kill(ranks->pids[rank], number);
}

static void schedule(struct ranks *ranks, int number, uint64_t delay)
{
    ranks->next_signal = number;
    ranks->deadline = now_ns() + delay;
}

static void rank_ended(struct ranks *ranks, int rank, int status)
{
    pid_t pid = ranks->pids[rank];
    ranks->pids[rank] = 0;
    ranks->running--;
    ranks->roster->rows[rank].exited = 1;
    if (status == 0 || ranks->status)
        return;
    if (WIFSIGNALED(status)) {
        ranks->status = 128 + WTERMSIG(status);
        fprintf(stderr, "tutti: rank %d (pid %d) failed first: signal %d (%s)\n", rank, pid, WTERMSIG(status),
                strsignal(WTERMSIG(status)));
    } else {
        ranks->status = WEXITSTATUS(status);
        fprintf(stderr, "tutti: rank %d (pid %d) failed first: exit status %d\n", rank, pid, ranks->status);
    }
    schedule(ranks, SIGTERM, report_time);
}

static bool reap(struct ranks *ranks, pid_t which)
{
    int status;
    pid_t pid = waitpid(which, &status, WNOHANG);
    for (int rank = 0; pid > 0 && rank < ranks->count; rank++)
        if (ranks->pids[rank] == pid)
            rank_ended(ranks, rank, status);
    return pid > 0;
}

static void supervise(struct ranks *ranks, const sigset_t *signals)
{
    while (ranks->running) {
        uint64_t now = now_ns(), left = ranks->deadline > now ? ranks->deadline - now : 0;
        struct timespec timeout = {left / SECOND, left % SECOND};
        siginfo_t info;
        int number = sigtimedwait(signals, &info, ranks->next_signal ? &timeout : NULL);
        if (number == SIGCHLD) {
            /* Pending signals merge, and keep the details of the earliest. */
            reap(ranks, info.si_pid);
            while (reap(ranks, -1))
                continue;
        } else if (number > 0) {
            /* What the terminal sends has reached the whole process group already. */
            if (info.si_code != SI_KERNEL || number == SIGHUP)
                signal_ranks(ranks, number);
        } else if (errno == EAGAIN) {
            signal_ranks(ranks, ranks->next_signal);
            signal_ranks(ranks, SIGCONT);
            schedule(ranks, ranks->next_signal == SIGTERM ? SIGKILL : 0, cleanup_time);
        }
    }
}

static pid_t parent_in(const char *stat_path)
{
    char line[512] = "";
    FILE *file = fopen(stat_path, "r");
    if (!file)
        return 0;
    const char *name_end = fgets(line, sizeof line, file) ? strrchr(line, ')') : NULL;
    fclose(file);
    return name_end ? atoi(name_end + strlen(") S ")) : 0;
}

/* What the ranks started and left running has become the launcher's children, a generation at a time. */
static void end_orphans(void)
{
    for (bool found = true; found && waitpid(-1, NULL, WNOHANG) >= 0;) {
        glob_t processes = {0};
        glob("/proc/[0-9]*/stat", GLOB_NOSORT, NULL, &processes);
        found = false;
        for (size_t i = 0; i < processes.gl_pathc; i++) {
            pid_t pid = atoi(processes.gl_pathv[i] + strlen("/proc/"));
            if (parent_in(processes.gl_pathv[i]) == getpid() && kill(pid, SIGKILL) == 0)
                found |= waitpid(pid, NULL, 0) == pid;
        }
        globfree(&processes);
    }
}

static int run_ranks(int count, bool binds, char **command)
{
    static const int handled[] = {SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};
    sigset_t signals, original_mask;
    sigemptyset(&signals);
    for (size_t i = 0; i < COUNT_OF(handled); i++)
        sigaddset(&signals, handled[i]);
    sigprocmask(SIG_BLOCK, &signals, &original_mask);

    int gpus;
    enum device_kind kind = device_kind_here(&gpus);
    preload(kind == DEVICE_HIP ? "librccl.so.1" : "libnccl.so.2");
    /* With several queues, a stream that waits for a collective's event keeps the GPU from the other ranks. */
    if (kind == DEVICE_CUDA && count > gpus)
        setenv("CUDA_DEVICE_MAX_CONNECTIONS", "1", 0);
    set_number("WORLD_SIZE", count);
    set_number("LOCAL_WORLD_SIZE", count);
    setenv("MASTER_ADDR", "127.0.0.1", 1);
    if (!variable("MASTER_PORT"))
        set_number("MASTER_PORT", free_port());
    /* Without a key, any user of this host could join at that port. */
    uint64_t key[2];
    if (!variable("TUTTI_KEY") && !variable("NCCL_COMM_ID")) {
        must(random_bytes(key, sizeof key));
        char *text = text_of("%016llx%016llx", (unsigned long long)key[0], (unsigned long long)key[1]);
        setenv("TUTTI_KEY", text, 1);
        free(text);
    }
    /* Under torchrun this would send the ranks to its store. */
    unsetenv("TORCHELASTIC_USE_AGENT_STORE");

    struct ranks ranks = {count, count, allocate(count, sizeof(pid_t)), create_roster(count)};
    cpu_set_t *shares = binds ? bind_plan(count, kind, gpus) : NULL;
    prctl(PR_SET_CHILD_SUBREAPER, 1);
    signal(SIGCHLD, SIG_DFL);
    for (int rank = 0; rank < count; rank++) {
        set_number("RANK", rank);
        set_number("LOCAL_RANK", gpus ? rank % gpus : rank);
        ranks.pids[rank] = start_rank(rank, command, &original_mask, shares ? &shares[rank] : NULL);
    }
    supervise(&ranks, &signals);
    end_orphans();
    free(shares);
    free(ranks.pids);
    return ranks.status;
}

int run_command(int argc, char **argv)
{
    static const struct option options[] = {{"ranks", required_argument, NULL, 'n'},
                                            {"bind", no_argument, NULL, 'b'},
                                            {"replace-gloo", no_argument, NULL, 'g'},
                                            {"help", no_argument, NULL, 'h'},
                                            {0}};
    int count = 0;
    bool binds = false;
    for (int flag; (flag = getopt_long(argc, argv, "+n:h", options, NULL)) != -1;) {
        if (flag == 'n') {
            count = parse_integer("-n", optarg, 1, MAX_LOCAL_RANKS);
        } else if (flag == 'b') {
            binds = true;
        } else if (flag == 'g') {
            setenv("TUTTI_REPLACE_GLOO", "1", 1);
        } else {
            fputs(usage, flag == 'h' ? stdout : stderr);
            return flag == 'h' ? 0 : EXIT_USAGE;
        }
    }
    if (!count || optind == argc)
        die_usage("give the number of ranks and a command, as in `tutti run -n 2 python train.py`");
    return run_ranks(count, binds, argv + optind);
}
