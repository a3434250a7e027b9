/* Lays a job's ranks out in processes and threads, and sees them to their end. */
#include "harness/state.h"
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

static const char *const layout_names[] = {"processes", "threads", "group"};

const char *layout_name(enum layout layout)
{
    return layout_names[layout];
}

int skipped(const char *reason)
{
    fprintf(stderr, "Not run: %s.\n", reason);
    return EXIT_SKIPPED;
}

void *shared_alloc(size_t bytes)
{
    void *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    REQUIRE(NULL, memory != MAP_FAILED, "cannot map %zu bytes: %m", bytes);
    return memory;
}

void sleep_seconds(double seconds)
{
    usleep((useconds_t)(seconds * 1e6));
}

void await_blocked(pid_t thread)
{
    char path[64], state = 0;
    snprintf(path, sizeof path, "/proc/self/task/%d/stat", thread);
    while (state != 'S') {
        sleep_seconds(0.001);
        FILE *file = fopen(path, "r");
        REQUIRE(NULL, file && fscanf(file, "%*[^)]) %c", &state) == 1, "cannot read %s: %m", path);
        fclose(file);
    }
}

double processor_seconds(void)
{
    return (double)clock() / CLOCKS_PER_SEC;
}

double seconds_now(void)
{
    return (double)now_ns() / SECOND;
}

/* The item of a comma-separated list that repeats for ever. */
static const char *list_item(const char *list, int index)
{
    const char *item = list;
    while (index-- > 0)
        item = strchr(item, ',') ? strchr(item, ',') + 1 : list;
    return item;
}

enum device_kind device_of_rank(const char *devices, int rank)
{
    static const char *const names[] = {[DEVICE_HOST] = "host", [DEVICE_CUDA] = "cuda", [DEVICE_HIP] = "hip"};
    const char *item = list_item(devices ? devices : "host", rank);
    for (enum device_kind kind = DEVICE_HOST; kind <= DEVICE_HIP; kind++)
        if (strcspn(item, ",") == strlen(names[kind]) && strncmp(item, names[kind], strlen(names[kind])) == 0)
            return kind;
    rank_fail(NULL, __FILE__, __LINE__, "\"%s\" is not a list of host, cuda and hip", devices);
}

/* It looks from a child, since a process that has used a GPU cannot fork ranks. */
static bool devices_exist(const char *devices)
{
    bool wanted[DEVICE_HIP + 1] = {0};
    for (int rank = 0; rank < HARNESS_MAX_RANKS; rank++)
        wanted[device_of_rank(devices, rank)] = true;
    if (!wanted[DEVICE_CUDA] && !wanted[DEVICE_HIP])
        return true;
    pid_t child = fork();
    if (child == 0)
        _exit((wanted[DEVICE_CUDA] && !runtime_count_devices(DEVICE_CUDA)) ||
              (wanted[DEVICE_HIP] && !runtime_count_devices(DEVICE_HIP)));
    int status;
    return waitpid(child, &status, 0) == child && status == 0;
}

static int host_of(const struct job *job, int rank)
{
    if (!job->hosts)
        return 0;
    if (strchr(job->hosts, ','))
        return (int)strtol(list_item(job->hosts, rank), NULL, 10);
    return rank / MAX(1, (int)strtol(job->hosts, NULL, 10));
}

/* The lowest rank in the same process. */
static int leader_of(const struct job *job, int rank)
{
    if (job->layout == AS_PROCESSES || job->id_file)
        return rank;
    int leader = 0;
    while (host_of(job, leader) != host_of(job, rank))
        leader++;
    return leader;
}

static bool starts_process(const struct job *job, int rank)
{
    return job->id_file ? rank == job->only_rank : rank == leader_of(job, rank);
}

static void make_id(const struct job *job)
{
    MUST(NULL, ncclGetUniqueId(&job->state->id));
    job->state->id_made = true;
    if (!job->id_file)
        return;
    FILE *file = fopen(job->id_file, "w");
    REQUIRE(NULL, file && fwrite(&job->state->id, sizeof(ncclUniqueId), 1, file) == 1 && fclose(file) == 0,
            "cannot write %s: %m", job->id_file);
}

ncclUniqueId job_id(const struct job *job)
{
    while (!job->state->id_made) {
        FILE *file = job->id_file ? fopen(job->id_file, "r") : NULL;
        if (file) {
            job->state->id_made = fread(&job->state->id, sizeof(ncclUniqueId), 1, file) == 1;
            fclose(file);
        }
        sleep_seconds(0.0005);
    }
    return job->state->id;
}

pid_t job_pid(const struct job *job, int rank)
{
    while (!job->state->ranks[rank].pid)
        sleep_seconds(0.0005);
    return job->state->ranks[rank].pid;
}

void job_signal(const struct job *job, int rank, int signal)
{
    job->state->ranks[leader_of(job, rank)].doomed = signal != SIGCONT;
    kill(job_pid(job, rank), signal);
}

void job_barrier(struct rank *ranks, int nranks)
{
    const struct job *job = ranks->job;
    if (job->id_file)
        return;
    unsigned before = atomic_fetch_add(&job->state->arrivals, nranks);
    while (job->state->arrivals / job->nranks == before / job->nranks)
        sleep_seconds(0.0001);
}

static void run_ranks(struct rank *ranks, int nranks)
{
    const struct job *job = ranks->job;
    for (int i = 0; i < nranks; i++)
        rank_open(&ranks[i]);
    if (!job->unjoined) {
        if (job->layout == AS_GROUP)
            MUST(ranks, ncclGroupStart());
        for (int i = 0; i < nranks; i++)
            rank_join(&ranks[i]);
        if (job->layout == AS_GROUP)
            MUST(ranks, ncclGroupEnd());
    }
    for (int i = 0; i < nranks; i++)
        rank_doing(&ranks[i], "running the test");
    job->body(ranks, nranks);
    for (int i = 0; i < nranks; i++)
        rank_close(&ranks[i]);
}

static void *run_thread(void *rank)
{
    run_ranks(rank, 1);
    return NULL;
}

static void run_process(const struct job *job, int leader)
{
    if (job->hosts) {
        char host[32];
        snprintf(host, sizeof host, "pretended-%d", host_of(job, leader));
        setenv("NCCL_HOSTID", host, 1);
    }
    if (!job->id_file) {
        char number[16];
        snprintf(number, sizeof number, "%d", leader);
        setenv("LOCAL_RANK", number, 1); /* for a stand-in that confines each process to one GPU */
        setenv("NCCL_SOCKET_IFNAME", "lo", 0);
    }
    for (char *rest = job->settings ? strdupa(job->settings) : NULL; rest;) {
        char *value = strsep(&rest, " "), *name = strsep(&value, "=");
        REQUIRE(NULL, value && setenv(name, value, 1) == 0, "\"%s\" is not a list of NAME=value", job->settings);
    }

    struct rank ranks[HARNESS_MAX_RANKS] = {{.job = job}};
    int nranks = 0;
    for (int rank = leader; rank < job->nranks; rank++) {
        if (leader_of(job, rank) == leader) {
            ranks[nranks++] = (struct rank){.job = job, .rank = rank, .nranks = job->nranks};
            job->state->ranks[rank].pid = getpid();
        }
    }
    if (leader == 0)
        make_id(job);
    if (job->layout != AS_THREADS) {
        run_ranks(ranks, nranks);
        return;
    }
    pthread_t threads[HARNESS_MAX_RANKS];
    for (int i = 0; i < nranks; i++)
        REQUIRE(NULL, pthread_create(&threads[i], NULL, run_thread, &ranks[i]) == 0, "cannot start a thread");
    for (int i = 0; i < nranks; i++)
        pthread_join(threads[i], NULL);
}

static void list_unfinished(const struct job *job)
{
    for (int rank = 0; rank < job->nranks; rank++) {
        const struct rank_state *state = &job->state->ranks[rank];
        if (state->pid && !state->finished && !state->doomed)
            fprintf(stderr, "  rank %d (pid %d): %.255s\n", rank, state->pid, state->doing);
    }
}

static bool ended_well(const struct job *job, int leader, int status)
{
    const struct rank_state *state = &job->state->ranks[leader];
    if (status == 0 || (state->doomed && WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL))
        return true;
    if (WIFSIGNALED(status))
        fprintf(stderr, "CRASHED: rank %d's process: %s, while %.255s\n", leader, strsignal(WTERMSIG(status)),
                state->doing);
    return false;
}

static int await_processes(const struct job *job, pid_t *children, double deadline)
{
    bool failed = false, running = true;
    while (running && seconds_now() < deadline) {
        sleep_seconds(0.002);
        running = false;
        for (int rank = 0; rank < job->nranks; rank++) {
            int status;
            if (children[rank] && waitpid(children[rank], &status, WNOHANG) == children[rank]) {
                children[rank] = 0;
                if (!ended_well(job, rank, status) && !failed) {
                    failed = true;
                    deadline = seconds_now() + 0.2; /* for the others to say what they saw */
                }
            }
            running |= children[rank] != 0;
        }
    }
    if (running && !failed) {
        fprintf(stderr, "HUNG: these ranks missed the deadline\n");
        list_unfinished(job);
    }
    for (int rank = 0; rank < job->nranks; rank++)
        if (children[rank])
            kill(children[rank], SIGKILL);
    for (int rank = 0; rank < job->nranks; rank++)
        if (children[rank])
            waitpid(children[rank], NULL, 0);
    return failed || running;
}

static int run_forked(const struct job *job, double seconds)
{
    double deadline = seconds_now() + seconds;
    pid_t children[HARNESS_MAX_RANKS] = {0};
    fflush(NULL);
    for (int rank = 0; rank < job->nranks; rank++) {
        if (!starts_process(job, rank))
            continue;
        children[rank] = fork();
        REQUIRE(NULL, children[rank] >= 0, "cannot fork: %m");
        if (children[rank] == 0) {
            prctl(PR_SET_PDEATHSIG, SIGKILL);
            run_process(job, rank);
            exit(0);
        }
    }
    if (job->supervise) {
        /* A supervisor that waits for a rank that has failed would otherwise wait for ever. */
        alarm((unsigned)seconds + 1);
        job->supervise(job);
        alarm(0);
    }
    return await_processes(job, children, deadline);
}

int job_run(struct job *job)
{
    REQUIRE(NULL, job->nranks >= 1 && job->nranks <= HARNESS_MAX_RANKS, "a job has 1 to %d ranks", HARNESS_MAX_RANKS);
    if (!devices_exist(job->devices))
        return skipped("there is no such GPU");

    double seconds = job->seconds > 0 ? job->seconds : 60;
    job->state = shared_alloc(sizeof *job->state);
    int status = 0;
    if (job->unforked) {
        for (int rank = 1; rank < job->nranks && !job->id_file; rank++)
            REQUIRE(NULL, !starts_process(job, rank), "only a job of one process can run unforked");
        alarm((unsigned)seconds + 1);
        run_process(job, job->id_file ? job->only_rank : 0);
        alarm(0);
    } else {
        status = run_forked(job, seconds);
    }
    munmap(job->state, sizeof *job->state);
    job->state = NULL;
    return status;
}
