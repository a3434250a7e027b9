/* Runs random valid programs against the model, and strikes them with a fault at a random moment. A run fails if a
 * rank hangs, crashes, gets wrong data with no error, or gets an error that nothing called for. */
#include "faults/namespace.h"
#include "faults/program.h"
#include "faults/starve.h"
#include "harness/random.h"
#include "harness/runner.h"
#include <getopt.h>
#include <limits.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum fault { NONE, KILL, KILL_AT_INIT, PAUSE, STOP, ABORT, MISMATCH, BLIP, PARTITION, DESCRIPTORS, MEMORY, FAULTS };

static const char *const fault_names[FAULTS] = {"none",     "kill", "kill-at-init", "pause",       "stop",  "abort",
                                                "mismatch", "blip", "partition",    "descriptors", "memory"};

/* The job's context, which its processes share. */
struct run {
    uint64_t seed;
    enum fault fault;
    int victim, steps, fault_step;
    int spare;    /* descriptors or allocations that are left at the fault */
    double delay; /* from the start of that step to the fault */
    _Atomic int victim_step, ended, errors;
    _Atomic bool struck;
};

static bool is_harmless(enum fault fault)
{
    return fault == NONE || fault == PAUSE || fault == BLIP;
}

static void await_moment(struct run *run)
{
    while (run->victim_step < run->fault_step)
        sleep_seconds(0.0001);
    sleep_seconds(run->delay);
    run->struck = true;
}

static void supervise(const struct job *job)
{
    struct run *run = job->context;
    if (run->fault == NONE || run->fault == ABORT || run->fault == MISMATCH || run->fault >= DESCRIPTORS)
        return;
    await_moment(run);
    if (run->fault == BLIP || run->fault == PARTITION)
        namespace_cut();
    else
        job_signal(job, run->victim, run->fault == PAUSE || run->fault == STOP ? SIGSTOP : SIGKILL);

    if (is_harmless(run->fault))
        sleep_seconds((double)(run->seed % 8) * 0.08);
    if (run->fault == PAUSE)
        job_signal(job, run->victim, SIGCONT);
    if (run->fault == BLIP)
        namespace_mend();
    for (double deadline = seconds_now() + job->seconds / 2; run->fault == STOP; sleep_seconds(0.005)) {
        if (run->ended >= job->nranks - 1)
            job_signal(job, run->victim, SIGKILL);
        if (run->ended >= job->nranks - 1 || seconds_now() > deadline)
            break;
    }
}

static void *abort_at_moment(void *argument)
{
    struct player *player = argument;
    await_moment(player->rank->job->context);
    MUST(player->rank, ncclCommAbort(atomic_exchange(&player->comms[0], NULL)));
    return NULL;
}

/* A rank whose call differed may have needed nothing from the others, but its next call does. */
static ncclResult_t meet_everyone(struct player *player)
{
    ncclResult_t result = tuttiBarrier(player->deviated_on, player->rank->stream) ?: rank_wait(player->rank);
    if (result == ncclSuccess)
        MUST(player->rank, ncclCommGetAsyncError(player->deviated_on, &result));
    REQUIRE(player->rank, result != ncclSuccess, "a mismatch went unnoticed");
    return result;
}

/* The victim has reached a step; 0 is joining. */
static void reach(struct run *run, int step)
{
    run->victim_step = step;
    if (step != run->fault_step || run->fault < MISMATCH || run->fault == BLIP || run->fault == PARTITION)
        return;
    run->struck = true;
    if (run->fault == DESCRIPTORS)
        starve_of_descriptors(run->spare % 16);
    if (run->fault == MEMORY)
        starve_of_memory(run->spare, run->seed % 2 ? 1 : INT_MAX);
}

static void expect_cause(const struct rank *rank, const struct run *run, ncclResult_t result)
{
    const char *text = ncclGetLastError(NULL);
    if (getenv("SHOW_ERRORS"))
        fprintf(stderr, "rank %d: %s\n", rank->rank, text);
    REQUIRE(rank, run->struck && !is_harmless(run->fault), "an error with no cause: %s", text);
    REQUIRE(rank, result != ncclInternalError && (result != ncclInvalidUsage || run->fault == MISMATCH),
            "\"%s\" blames what is not at fault: %s", ncclGetErrorString(result), text);
    /* Another rank's abort, which the shortage led to on another communicator, may reach the victim first. */
    if (rank->rank == run->victim && run->fault >= DESCRIPTORS && !strstr(text, "has aborted") &&
        !strstr(text, "a rank left") && !strstr(text, "has left"))
        REQUIRE(rank, run->fault == MEMORY ? strstr(text, "memory") : strstr(text, "open files"),
                "\"%s\" does not say what ran out: %s", ncclGetErrorString(result), text);
}

static ncclResult_t play_steps(struct player *player, struct run *run, bool victim)
{
    for (int step = 1; step <= run->steps; step++) {
        if (victim)
            reach(run, step);
        player->deviates = victim && run->fault == MISMATCH && step >= run->fault_step;
        TRY(player_step(player, step == run->steps));
        if (player->deviated_on)
            return meet_everyone(player);
    }
    return ncclSuccess;
}

static void play(struct rank *rank, int nranks)
{
    struct run *run = rank->job->context;
    bool victim = rank->rank == run->victim;
    struct player player;
    player_open(&player, rank, run->seed);
    player.dawdles = run->fault == NONE;
    player.cautious = !is_harmless(run->fault);
    job_barrier(rank, nranks);

    rank_doing(rank, "joining");
    ncclUniqueId id = job_id(rank->job);
    if (victim)
        reach(run, 0);
    ncclComm_t world = NULL;
    ncclResult_t result = ncclCommInitRank(&world, rank->nranks, id, rank->rank);
    player.comms[0] = world;
    if (run->fault_step > 0) {
        MUST(rank, result);
        job_barrier(rank, nranks);
    }

    pthread_t aborter;
    bool aborts = victim && run->fault == ABORT;
    REQUIRE(rank, !aborts || pthread_create(&aborter, NULL, abort_at_moment, &player) == 0, "cannot start a thread");
    result = result ?: play_steps(&player, run, victim);
    if (result != ncclSuccess)
        expect_cause(rank, run, result);
    if (aborts)
        pthread_join(aborter, NULL);
    run->errors += result != ncclSuccess;
    player_close(&player, result != ncclSuccess || (run->struck && !is_harmless(run->fault) && rank->rank % 2));
    starve_no_more();
    run->ended += !victim;
    if (rank->job->layout == AS_THREADS)
        job_barrier(rank, nranks);
    buffer_free(rank, &player.buffer);
}

struct options {
    unsigned faults;
    long runs, most_ranks;
    uint64_t first_seed;
};

/* By fault, in memory that the runs share. */
static struct score {
    _Atomic int runs, noticed;
} *scores;

static void plan_run(const struct options *options, struct run *run, struct job *job)
{
    static const char *const hosts[] = {NULL, NULL, NULL, "1", "0,1", "2"};
    uint64_t random = run->seed ^ UINT64_C(0x5eed);
    do
        run->fault = random_below(&random, FAULTS);
    while (!(options->faults >> run->fault & 1));
    bool network = run->fault == BLIP || run->fault == PARTITION;
    bool whole_process = (run->fault >= KILL && run->fault <= STOP) || run->fault >= DESCRIPTORS;
    job->nranks = 2 + (int)random_below(&random, options->most_ranks - 1);
    job->hosts = network ? hosts[3 + random_below(&random, 2)] : hosts[random_below(&random, COUNT_OF(hosts))];
    job->layout = !whole_process && random_one_in(&random, 3) ? AS_THREADS : AS_PROCESSES;
    job->host_streams = random_one_in(&random, 3);
    run->steps = 40;
    run->victim = (int)random_below(&random, job->nranks);
    run->victim_step = -1;
    run->fault_step = run->fault == KILL_AT_INIT ? 0 : 1 + (int)random_below(&random, run->steps - 10);
    run->delay = (double)random_below(&random, 3000) * 1e-6;
    run->spare = (int)random_below(&random, 64);
    if (run->fault >= DESCRIPTORS)
        run->fault_step = (int)random_below(&random, 3);
    /* nft takes a while to start. */
    run->steps += network ? 100 : 0;
}

static int one_run(struct job *job)
{
    struct run *run = job->context = memcpy(shared_alloc(sizeof *run), job->context, sizeof *run);
    if ((run->fault == BLIP || run->fault == PARTITION) && !namespace_enter())
        return skipped("a network namespace cannot be made");
    if (run->fault == MEMORY && !CAN_STARVE_OF_MEMORY)
        return skipped("a sanitizer has replaced malloc");
    /* Only a timeout can tell a rank that is stopped, or failed before it was known, from one that is slow. */
    if (run->fault == STOP || run->fault_step == 0)
        setenv("TUTTI_TIMEOUT", "3", 1);
    if (run->fault == PARTITION)
        setenv("TUTTI_LINK_TIMEOUT", "3", 1);

    int status = job_run(job);
    scores[run->fault].runs += status != EXIT_SKIPPED;
    scores[run->fault].noticed += run->errors > 0;
    return status;
}

static void add_run(const struct options *options, uint64_t seed)
{
    char name[128];
    struct run run = {.seed = seed};
    struct job job = {.unjoined = true, .seconds = 90, .body = play, .supervise = supervise, .context = &run};
    plan_run(options, &run, &job);
    snprintf(name, sizeof name, "seed %llu, %s of rank %d in step %d", (unsigned long long)seed, fault_names[run.fault],
             run.victim, run.fault_step);
    runner_add(&(struct test_case){name, job, ON_ANY, one_run});
}

static unsigned parse_faults(char *list)
{
    unsigned faults = 0;
    while (list) {
        const char *word = strsep(&list, ",");
        int fault = 0;
        while (fault < FAULTS && strcmp(word, fault_names[fault]) != 0)
            fault++;
        REQUIRE(NULL, fault < FAULTS, "there is no fault \"%s\"", word);
        faults |= 1u << fault;
    }
    return faults;
}

static struct options parse_options(int argc, char **argv)
{
    struct options options = {(1u << FAULTS) - 1 - (1u << NONE), 20, PROGRAM_RANKS, 1};
    for (int option; (option = getopt(argc, argv, RUNNER_OPTIONS "f:r:n:x:")) != -1;) {
        if (runner_option(option, optarg))
            continue;
        REQUIRE(NULL, option != '?',
                "usage: chaos_test [-d DEVICES] [-f FAULTS] [-r RUNS] [-j AT_ONCE] [-n MOST_RANKS] [-D DEADLINE]\n"
                "                  [-x FIRST_SEED]\n"
                "Faults: none, kill, kill-at-init, pause, stop, abort, mismatch, blip, partition, descriptors,\n"
                "memory. The default is all but none.\n"
                "A seed repeats a run if -d, -f and -n are the same. SHOW_ERRORS=1 prints the library's texts.");
        long number = optarg ? strtol(optarg, NULL, 10) : 0;
        options.faults = option == 'f' ? parse_faults(optarg) : options.faults;
        options.runs = option == 'r' ? number : options.runs;
        options.most_ranks = option == 'n' ? MAX(2, MIN(number, PROGRAM_RANKS)) : options.most_ranks;
        options.first_seed = option == 'x' ? (uint64_t)number : options.first_seed;
    }
    return options;
}

int main(int argc, char **argv)
{
    struct options options = parse_options(argc, argv);
    scores = shared_alloc(FAULTS * sizeof *scores);
    for (long run = 0; run < options.runs; run++)
        add_run(&options, options.first_seed + run);
    int status = runner_finish();
    for (enum fault fault = 0; fault < FAULTS; fault++)
        if (scores[fault].runs > 0)
            printf("%-12s %4d runs, %4d with errors\n", fault_names[fault], scores[fault].runs, scores[fault].noticed);
    return status;
}
