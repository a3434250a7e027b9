/* Strikes a job with up to three faults at random moments, also while it starts, splits, shrinks, grows and recovers.
 * The survivors recover after every error. A run fails if an error names no rank that was at fault, if a success has
 * wrong data, or unless exactly the survivors end in one communicator. */
#include "faults/namespace.h"
#include "harness/random.h"
#include "harness/runner.h"
#include <getopt.h>
#include <signal.h>

enum { MOST_FAULTS = 3, STEPS = 8, QUEUED = 1200, WORDS = 2 * QUEUED };
enum step_kind { STEP_PLAIN, STEP_QUEUE, STEP_GROUP, STEP_SPLIT, STEP_SHRINK, STEP_GROW, STEP_RECOVER };
enum mode { MIXED, AT_ONCE, PARTITION, AT_INIT };

/* The job's context, which its processes share. */
struct campaign {
    uint64_t seed;
    enum mode mode;
    int nfaults;
    struct strike {
        enum { BY_KILL, BY_EXIT, BY_ABORT } how;
        int victim, step;
        bool in_recovery;
        double delay;
        _Atomic bool armed, struck;
    } strikes[MOST_FAULTS];
    _Atomic int informed;
    _Atomic double struck_at, recovered_at;
};

/* One rank's side of it. */
struct survivor {
    struct rank *rank;
    struct campaign *campaign;
    struct buffer buffer;
    int self, size, step, members[HARNESS_MAX_RANKS]; /* the job's ranks, by their numbers in rank->comm */
    ncclComm_t children[2];
};

static struct strike *strike_of(struct campaign *campaign, int rank)
{
    for (int i = 0; i < campaign->nfaults; i++)
        if (campaign->strikes[i].victim == rank)
            return &campaign->strikes[i];
    return NULL;
}

static void *kill_after_delay(void *argument)
{
    const struct rank *rank = argument;
    struct campaign *campaign = rank->job->context;
    sleep_seconds(strike_of(campaign, rank->rank)->delay);
    strike_of(campaign, rank->rank)->struck = true;
    job_signal(rank->job, rank->rank, SIGKILL);
    return NULL;
}

/* A moment at which this rank's fault may be due. */
static void tempt_fate(struct survivor *survivor, enum step_kind kind)
{
    struct rank *rank = survivor->rank;
    struct strike *strike = strike_of(survivor->campaign, rank->rank);
    if (!strike || (strike->in_recovery ? kind != STEP_RECOVER : survivor->step < strike->step) ||
        atomic_exchange(&strike->armed, true) || survivor->campaign->mode != MIXED)
        return;
    pthread_t thread;
    if (strike->how == BY_KILL) {
        CHECK(pthread_create(&thread, NULL, kill_after_delay, rank) == 0 && pthread_detach(thread) == 0);
        return;
    }
    strike->struck = true;
    if (strike->how == BY_EXIT)
        exit(0);
    OK(ncclCommAbort(rank->comm));
    _exit(0);
}

static void supervise(const struct job *job)
{
    struct campaign *campaign = job->context;
    struct strike *end = campaign->strikes + campaign->nfaults;
    if (campaign->mode == MIXED || campaign->mode == AT_INIT)
        return;
    while (!campaign->strikes->armed)
        sleep_seconds(0.001);
    for (struct strike *strike = campaign->strikes; strike < end; strike++) {
        strike->struck = true;
        if (campaign->mode == AT_ONCE)
            job_signal(job, strike->victim, SIGSTOP);
    }
    campaign->struck_at = seconds_now();
    if (campaign->mode == PARTITION)
        namespace_cut();
    for (struct strike *strike = campaign->strikes; strike < end && campaign->mode == AT_ONCE; strike++)
        job_signal(job, strike->victim, SIGKILL);
}

/* Errors give a pid, except for a rank that a child never met. */
static void require_true_blame(const struct survivor *survivor, ncclResult_t result)
{
    const struct rank *rank = survivor->rank;
    const char *text = ncclGetLastError(NULL);
    bool blames_victim = false;
    if (getenv("SHOW_ERRORS"))
        fprintf(stderr, "rank %d: %s\n", rank->rank, text);
    for (int i = 0; i < survivor->size; i++) {
        const struct strike *strike = strike_of(survivor->campaign, survivor->members[i]);
        char pid[32], dead[64], unmet[32];
        snprintf(pid, sizeof pid, "pid %d)", job_pid(rank->job, survivor->members[i]));
        snprintf(dead, sizeof dead, "%s has died", pid);
        snprintf(unmet, sizeof unmet, "rank %d has", i);
        if (strike && strike->struck)
            blames_victim |= strstr(text, pid) || strstr(text, unmet);
        else
            REQUIRE(rank, !strstr(text, dead), "WRONG BLAME: %s", text);
    }
    REQUIRE(rank, result == ncclRemoteError && blames_victim, "WRONG BLAME: %s: %s", ncclGetErrorString(result), text);
}

static uint32_t input_of(const struct survivor *survivor, int member, int word)
{
    return (uint32_t)hash_mix(hash_mix(survivor->step + 1, survivor->members[member]), word + 1);
}

static uint32_t *upload_inputs(struct survivor *survivor)
{
    for (int word = 0; word < WORDS; word++)
        ((uint32_t *)survivor->buffer.host)[word] = input_of(survivor, survivor->self, word);
    buffer_upload(survivor->rank, &survivor->buffer, WORDS * sizeof(uint32_t));
    return (uint32_t *)survivor->buffer.device;
}

static ncclResult_t download(struct survivor *survivor, ncclComm_t comm, ncclResult_t issued)
{
    struct rank member = *survivor->rank;
    member.comm = comm;
    buffer_download(&member, &survivor->buffer, WORDS * sizeof(uint32_t));
    ncclResult_t waited = rank_wait(&member);
    return issued ?: waited;
}

/* Sums over members first, first + stride and so on below `end`, which make up `comm`, in that many calls. */
static ncclResult_t sum(struct survivor *survivor, ncclComm_t comm, int first, int stride, int end, int calls)
{
    uint32_t *words = upload_inputs(survivor);
    ncclResult_t result = ncclSuccess;
    for (size_t i = 0, each = WORDS / calls; i < WORDS && !result; i += each)
        result = ncclAllReduce(words + i, words + i, each, ncclUint32, ncclSum, comm, survivor->rank->stream);
    tempt_fate(survivor, STEP_QUEUE);
    TRY(download(survivor, comm, result));
    for (int word = 0; word < WORDS; word++) {
        uint32_t wanted = 0;
        for (int member = first; member < end; member += stride)
            wanted += input_of(survivor, member, word);
        REQUIRE(survivor->rank, ((uint32_t *)survivor->buffer.host)[word] == wanted, "WRONG RESULT in word %d", word);
    }
    return ncclSuccess;
}

static ncclResult_t pass_round(struct survivor *survivor)
{
    const struct rank *rank = survivor->rank;
    uint32_t *words = upload_inputs(survivor);
    int to = (survivor->self + 1) % survivor->size, from = (survivor->self + survivor->size - 1) % survivor->size;
    tempt_fate(survivor, STEP_GROUP);
    ncclResult_t result = ncclGroupStart();
    for (int i = 0; i < QUEUED && !result; i++)
        result = ncclSend(words + i, 1, ncclUint32, to, rank->comm, rank->stream)
                     ?: ncclRecv(words + QUEUED + i, 1, ncclUint32, from, rank->comm, rank->stream);
    TRY(download(survivor, rank->comm, ncclGroupEnd()));
    for (int i = 0; i < QUEUED; i++)
        REQUIRE(rank, ((uint32_t *)survivor->buffer.host)[QUEUED + i] == input_of(survivor, from, i), "WRONG RESULT");
    return ncclSuccess;
}

static ncclResult_t split(struct survivor *survivor)
{
    tempt_fate(survivor, STEP_SPLIT);
    TRY(ncclCommSplit(survivor->rank->comm, survivor->self % 2, 0, &survivor->children[0], NULL));
    return sum(survivor, survivor->children[0], survivor->self % 2, 2, survivor->size, 1);
}

/* A newcomer and the communicator that it joins cannot tell that the other has gone, but here the job's can. */
static ncclResult_t await_growth(const struct survivor *survivor, ncclComm_t polled, ncclResult_t state)
{
    const struct rank *rank = survivor->rank;
    for (ncclResult_t world; state == ncclInProgress; sleep_seconds(0.001)) {
        OK(ncclCommGetAsyncError(rank->comm, &world));
        TRY(world);
        OK(ncclCommGetAsyncError(polled, &state));
    }
    return state;
}

/* The last member is shrunk out, and joins again as a newcomer. */
static ncclResult_t shrink_and_grow(struct survivor *survivor, enum step_kind kind)
{
    const struct rank *rank = survivor->rank;
    ncclComm_t *shrunk = &survivor->children[0], *grown = &survivor->children[1];
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    int last = survivor->size - 1;
    ncclUniqueId *id = (ncclUniqueId *)survivor->buffer.host;
    if (kind == STEP_SHRINK)
        tempt_fate(survivor, kind);
    if (survivor->self != last) {
        TRY(ncclCommShrink(rank->comm, &last, 1, shrunk, &config, NCCL_SHRINK_DEFAULT));
        OK(ncclCommGetUniqueId(*shrunk, id));
    }
    buffer_upload(rank, &survivor->buffer, sizeof *id);
    TRY(download(survivor, rank->comm,
                 ncclBcast(survivor->buffer.device, sizeof *id, ncclChar, 0, rank->comm, rank->stream)));
    /* If the newcomer, or the only member, left in good order after this, nothing would tell the other side. */
    TRY(tuttiBarrier(rank->comm, rank->stream) ?: rank_wait(rank));
    const struct strike *strike = strike_of(survivor->campaign, rank->rank);
    if (strike && (strike->how == BY_KILL || (survivor->self != last && last > 1)))
        tempt_fate(survivor, STEP_GROW);
    ncclResult_t begun = ncclCommGrow(*shrunk, last + 1, *shrunk ? NULL : id, *shrunk ? -1 : last, grown, &config);
    TRY(await_growth(survivor, *shrunk ?: *grown, begun));
    return sum(survivor, *grown, 0, 1, survivor->size, 1);
}

/* The largest of the ranks' numbers. */
static ncclResult_t agree_on_most(struct survivor *survivor, int *number)
{
    const struct rank *rank = survivor->rank;
    char *word = survivor->buffer.device;
    memcpy(survivor->buffer.host, number, sizeof *number);
    buffer_upload(rank, &survivor->buffer, sizeof *number);
    TRY(download(survivor, rank->comm, ncclAllReduce(word, word, 1, ncclInt, ncclMax, rank->comm, rank->stream)));
    memcpy(number, survivor->buffer.host, sizeof *number);
    return ncclSuccess;
}

static ncclResult_t take_step(struct survivor *survivor)
{
    struct campaign *campaign = survivor->campaign;
    rank_doing(survivor->rank, "finding its step");
    TRY(agree_on_most(survivor, &survivor->step));
    if (survivor->size == survivor->rank->nranks - campaign->nfaults && campaign->struck_at > campaign->recovered_at)
        campaign->recovered_at = seconds_now();
    uint64_t random = hash_mix(campaign->seed, survivor->step + 1);
    enum step_kind kind =
        campaign->mode == MIXED && survivor->size > 1 ? random_below(&random, STEP_RECOVER) : STEP_PLAIN;
    rank_doing(survivor->rank, "in step %d, of kind %d", survivor->step, kind);
    if (kind == STEP_GROUP)
        TRY(pass_round(survivor));
    else if (kind == STEP_SPLIT)
        TRY(split(survivor));
    else if (kind == STEP_SHRINK || kind == STEP_GROW)
        TRY(shrink_and_grow(survivor, kind));
    /* No rank gets through this before all are done with the step's children. */
    return sum(survivor, survivor->rank->comm, 0, 1, survivor->size, kind == STEP_QUEUE ? QUEUED : 1);
}

/* Others may wait for this rank in any of its communicators. Revoking tells them why it will not come. */
static void close_children(struct survivor *survivor, bool failed)
{
    for (int i = 0; i < 2; i++) {
        if (failed && survivor->children[i] && i == 0)
            ncclCommRevoke(survivor->children[i], NCCL_REVOKE_DEFAULT);
        MUST(survivor->rank, ncclCommAbort(survivor->children[i]));
        survivor->children[i] = NULL;
    }
}

/* False if this rank is left out. */
static bool recover(struct survivor *survivor)
{
    struct rank *rank = survivor->rank;
    int old_ranks[HARNESS_MAX_RANKS];
    ncclComm_t comm;
    rank_doing(rank, "recovering in step %d", survivor->step);
    bool is_cut_off = survivor->campaign->mode == PARTITION && strike_of(survivor->campaign, rank->rank);
    tempt_fate(survivor, STEP_RECOVER);
    ncclResult_t result = tuttiCommRecover(rank->comm, &comm, old_ranks, NULL);
    if (is_cut_off) {
        CHECK(result == ncclRemoteError && strstr(ncclGetLastError(NULL), "left out"));
        return false;
    }
    OK(result);
    OK(ncclCommAbort(rank->comm));
    rank->comm = comm;
    if (rank->gpu.kind == DEVICE_HOST) {
        OK(tuttiHostStreamDestroy(rank->stream));
        OK(tuttiHostStreamCreate((tuttiStream_t *)&rank->stream));
    }
    OK(ncclCommCount(comm, &survivor->size));
    OK(ncclCommUserRank(comm, &survivor->self));
    for (int i = 0; i < survivor->size; i++)
        survivor->members[i] = survivor->members[old_ranks[i]];
    CHECK(survivor->members[survivor->self] == rank->rank);
    return true;
}

BODY(outlive_faults)
{
    struct campaign *campaign = rank->job->context;
    struct survivor survivor = {rank, campaign, buffer_alloc(rank, BUFFER_PLAIN, WORDS * sizeof(uint32_t)), rank->rank,
                                rank->nranks};
    for (int i = 0; i < rank->nranks; i++)
        survivor.members[i] = i;
    job_barrier(rank, nlocal);
    for (bool goes_on = true; goes_on;) {
        ncclResult_t result = take_step(&survivor);
        if (result && !(campaign->mode == PARTITION && strike_of(campaign, rank->rank)))
            require_true_blame(&survivor, result);
        close_children(&survivor, result);
        if (result)
            goes_on = recover(&survivor);
        else
            goes_on = ++survivor.step < STEPS || survivor.size > rank->nranks - campaign->nfaults;
    }
    for (int i = 0; i < survivor.size && !strike_of(campaign, rank->rank); i++)
        CHECK(!strike_of(campaign, survivor.members[i]) && survivor.size == rank->nranks - campaign->nfaults);
    buffer_free(rank, &survivor.buffer);
}

/* The text starts as "rank 1 (", or as "ranks 1, 3-5 have". */
static bool starts_with_rank(const char *text, int rank)
{
    char *next = strncmp(text, "rank", 4) == 0 ? strchr(text, ' ') : NULL;
    for (; next; next = *next == ',' ? next + 1 : NULL) {
        long first = strtol(next, &next, 10), last = *next == '-' ? strtol(next + 1, &next, 10) : first;
        if (first <= rank && rank <= last)
            return true;
    }
    return false;
}

/* Only the timeout can tell a rank that died before it was known. Rank 0 may be named as the id's maker. */
BODY(join_among_deaths)
{
    struct campaign *campaign = rank->job->context;
    ncclUniqueId id = job_id(rank->job);
    pthread_t killer;
    job_barrier(rank, nlocal);
    bool is_victim = strike_of(campaign, rank->rank);
    CHECK(!is_victim || pthread_create(&killer, NULL, kill_after_delay, rank) == 0);
    ncclResult_t result = ncclCommInitRank(&rank->comm, rank->nranks, id, rank->rank);
    while (!result)
        result = tuttiBarrier(rank->comm, rank->stream) ?: rank_wait(rank);
    CHECK(!is_victim || pthread_join(killer, NULL) == 0);

    const char *text = ncclGetLastError(NULL);
    if (getenv("SHOW_ERRORS"))
        fprintf(stderr, "rank %d: %s\n", rank->rank, text);
    bool blames_victim = strike_of(campaign, 0) && strstr(text, "nobody is waiting for this unique id");
    for (int i = 0; i < rank->nranks; i++) {
        char dead[64];
        snprintf(dead, sizeof dead, "pid %d) has died", job_pid(rank->job, i));
        blames_victim |= strike_of(campaign, i) && (starts_with_rank(text, i) || strstr(text, dead));
        REQUIRE(rank, strike_of(campaign, i) || !strstr(text, dead), "WRONG BLAME: %s", text);
    }
    REQUIRE(rank, (result == ncclRemoteError || result == ncclTimeout) && blames_victim, "WRONG BLAME: %s: %s",
            ncclGetErrorString(result), text);
    /* A rank that exits takes the cause with it, and others may have yet to ask. */
    for (campaign->informed++; campaign->informed < rank->nranks - campaign->nfaults;)
        sleep_seconds(0.001);
}

static int run_campaign(struct job *job)
{
    struct campaign *campaign = job->context = memcpy(shared_alloc(sizeof *campaign), job->context, sizeof *campaign);
    if (campaign->mode == PARTITION && !namespace_enter())
        return skipped("a network namespace cannot be made");
    int status = job_run(job);
    if (status == 0 && campaign->struck_at)
        fprintf(stderr, "The first new result came %.0f ms after the fault.\n",
                (campaign->recovered_at - campaign->struck_at) * 1e3);
    return status;
}

static void add_campaign(uint64_t seed, enum mode mode, int most_ranks)
{
    static const char *const hosts[] = {NULL, NULL, "1", "0,1,2"};
    uint64_t random = hash_mix(seed, 0x5eed);
    struct campaign campaign = {seed, mode};
    struct job job = {.host_streams = true, .body = outlive_faults, .supervise = supervise, .context = &campaign};
    job.nranks = mode == MIXED ? 2 + (int)random_below(&random, most_ranks - 1) : most_ranks;
    job.hosts = hosts[random_below(&random, COUNT_OF(hosts))];
    if (mode == MIXED && seed % 8 == 0) {
        campaign.mode = AT_INIT;
        job.body = join_among_deaths;
        job.unjoined = true;
        job.settings = "TUTTI_TIMEOUT=4";
    }
    campaign.nfaults = mode == AT_ONCE ? MOST_FAULTS : 1 + (int)random_below(&random, MOST_FAULTS);
    campaign.nfaults = MIN(campaign.nfaults, mode == PARTITION ? (job.nranks - 1) / 2 : job.nranks - 1);
    for (int i = 0; i < campaign.nfaults; i++)
        campaign.strikes[i].victim = -1;
    for (int i = 0, victim; i < campaign.nfaults; i++) {
        while (strike_of(&campaign, victim = (int)random_below(&random, job.nranks)))
            ;
        struct strike *strike = &campaign.strikes[i];
        strike->victim = victim;
        strike->how = random_one_in(&random, 3) ? BY_EXIT + random_below(&random, 2) : BY_KILL;
        strike->step = (int)random_below(&random, STEPS - 2);
        strike->in_recovery = i > 0 && random_one_in(&random, 2);
        strike->delay = (double)random_below(&random, 1000 << random_below(&random, 5)) * 1e-6;
    }
    /* The victims share a host, and the others another. Only TCP is cut. */
    char name[32], sides[2 * HARNESS_MAX_RANKS + 1] = "";
    for (int rank = 0; rank < job.nranks && mode == PARTITION; rank++)
        APPEND(sides, sizeof sides, "%s%d", rank ? "," : "", strike_of(&campaign, rank) != NULL);
    job.hosts = mode == PARTITION ? sides : job.hosts;
    job.settings = mode == PARTITION ? "TUTTI_LINK_TIMEOUT=3" : job.settings;
    snprintf(name, sizeof name, "seed %llu", (unsigned long long)seed);
    runner_add(&(struct test_case){name, job, ON_ANY, run_campaign});
}

int main(int argc, char **argv)
{
    long runs = 20, most_ranks = 6, first_seed = 1;
    enum mode mode = MIXED;
    for (int option; (option = getopt(argc, argv, RUNNER_OPTIONS "r:n:x:ap")) != -1;) {
        if (runner_option(option, optarg))
            continue;
        REQUIRE(
            NULL, option != '?',
            "usage: recovery_test [-d DEVICES] [-r RUNS] [-j AT_ONCE] [-n MOST_RANKS] [-D DEADLINE] [-x FIRST_SEED]\n"
            "  -a  kill three ranks at once, in a job of MOST_RANKS, and time the recovery\n"
            "  -p  cut a minority of them off instead\n"
            "SHOW_ERRORS=1 prints the library's texts.");
        long number = optarg ? strtol(optarg, NULL, 10) : 0;
        runs = option == 'r' ? number : runs;
        most_ranks = option == 'n' ? MAX(3, MIN(number, HARNESS_MAX_RANKS)) : most_ranks;
        first_seed = option == 'x' ? number : first_seed;
        mode = option == 'a' ? AT_ONCE : option == 'p' ? PARTITION : mode;
    }
    for (long run = 0; run < runs; run++)
        add_campaign(first_seed + run, mode, (int)most_ranks);
    return runner_finish();
}
