/* A training job loses a rank halfway, and ends with exactly the loss of an undisturbed run.
 *
 * Four ranks fit a linear model by gradient descent, each on a share of the samples. Rank 2 is killed. The survivors
 * recover, admit a spare process, and go on from the last step that any of them finished. */
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <tutti.h>
#include <unistd.h>

enum { RANKS = 4, VICTIM = 2, STEPS = 40, SAMPLES = 256, FEATURES = 4 };

/* In a real job, ids travel through the launcher or a key-value store. */
static int id_pipe[2], spare_pipe[2];

struct model {
    int step;
    double weights[FEATURES], loss;
};

static void check(ncclResult_t result)
{
    if (result != ncclSuccess) {
        fprintf(stderr, "%s\n", ncclGetLastError(NULL));
        exit(1);
    }
}

static void send_id(int pipe_end, const ncclUniqueId *id)
{
    if (write(pipe_end, id, sizeof *id) != sizeof *id)
        exit(1);
}

static ncclUniqueId receive_id(int pipe_end)
{
    ncclUniqueId id;
    if (read(pipe_end, &id, sizeof id) != sizeof id)
        exit(1);
    return id;
}

static double feature(int sample, int i)
{
    return (sample * (2 * i + 3) % (11 + 2 * i)) / (5.0 + i) - 1;
}

/* Sums are in fixed point, so they do not depend on which rank had which sample. The last one is the loss. */
static const double UNIT = 1e12;

static void add_gradients(const struct model *model, int rank, int nranks, int64_t sums[FEATURES + 1])
{
    for (int sample = rank; sample < SAMPLES; sample += nranks) {
        double error = 0;
        for (int i = 0; i < FEATURES; i++)
            error += (model->weights[i] - (i + 1)) * feature(sample, i);
        for (int i = 0; i < FEATURES; i++)
            sums[i] += (int64_t)(error * feature(sample, i) * UNIT);
        sums[FEATURES] += (int64_t)(error * error * UNIT);
    }
}

/* With no communicator it trains alone. A failed call may leave its output half written, so the model changes only
 * after a success. */
static ncclResult_t take_step(ncclComm_t comm, struct model *model)
{
    int rank = 0, nranks = 1;
    int64_t sums[FEATURES + 1] = {0};
    if (comm) {
        check(ncclCommUserRank(comm, &rank));
        check(ncclCommCount(comm, &nranks));
    }
    add_gradients(model, rank, nranks, sums);
    ncclResult_t result = comm ? ncclAllReduce(sums, sums, FEATURES + 1, ncclInt64, ncclSum, comm, NULL) : ncclSuccess;
    if (result != ncclSuccess)
        return result;
    for (int i = 0; i < FEATURES; i++)
        model->weights[i] -= 0.25 * (double)sums[i] / UNIT / SAMPLES;
    model->loss = (double)sums[FEATURES] / UNIT / SAMPLES;
    model->step++;
    return ncclSuccess;
}

/* Some survivors may have finished a step that others did not. All take the model that is furthest on. */
static void catch_up(ncclComm_t comm, struct model *model)
{
    struct model models[RANKS];
    check(ncclAllGather(model, models, sizeof *model, ncclChar, comm, NULL));
    for (int rank = 0; rank < RANKS; rank++)
        if (models[rank].step > model->step)
            *model = models[rank];
}

static ncclComm_t recover_and_refill(ncclComm_t broken)
{
    ncclComm_t survivors, whole;
    int rank, failed[RANKS], nfailed;
    check(tuttiCommRecover(broken, &survivors, NULL, NULL));
    check(tuttiCommGetFailedRanks(broken, failed, &nfailed));
    check(ncclCommUserRank(survivors, &rank));
    if (rank == 0) {
        ncclUniqueId id;
        printf("replacing rank %d\n", failed[0]);
        check(ncclCommGetUniqueId(survivors, &id));
        send_id(spare_pipe[1], &id);
    }
    check(ncclCommGrow(survivors, RANKS, NULL, -1, &whole, NULL));
    check(ncclCommDestroy(survivors));
    check(ncclCommAbort(broken));
    return whole;
}

static ncclComm_t join(int process, struct model *model)
{
    ncclComm_t comm;
    ncclUniqueId id;
    if (process == RANKS) {
        id = receive_id(spare_pipe[0]);
        check(ncclCommGrow(NULL, RANKS, &id, RANKS - 1, &comm, NULL));
        catch_up(comm, model);
        return comm;
    }
    if (process == 0) {
        check(ncclGetUniqueId(&id));
        for (int rank = 0; rank < RANKS; rank++)
            send_id(id_pipe[1], &id);
    }
    check(ncclCommInitRank(&comm, RANKS, receive_id(id_pipe[0]), process));
    return comm;
}

static int work(int process)
{
    check(tuttiSetDeviceKind(tuttiDeviceHost));
    struct model model = {0}, undisturbed = {0};
    ncclComm_t comm = join(process, &model);
    while (model.step < STEPS) {
        if (process == VICTIM && model.step == STEPS / 2)
            raise(SIGKILL);
        if (take_step(comm, &model) == ncclSuccess)
            continue;
        if (process == 0)
            printf("step %d: %s\n", model.step, ncclGetLastError(comm));
        comm = recover_and_refill(comm);
        catch_up(comm, &model);
    }
    check(ncclCommDestroy(comm));
    while (undisturbed.step < STEPS)
        check(take_step(NULL, &undisturbed));
    if (process == 0)
        printf("the loss is %.12g, and that of an undisturbed run %.12g\n", model.loss, undisturbed.loss);
    return model.loss == undisturbed.loss ? 0 : 1;
}

int main(void)
{
    if (pipe(id_pipe) != 0 || pipe(spare_pipe) != 0)
        return 1;
    for (int process = 0; process <= RANKS; process++) {
        if (fork() != 0)
            continue;
        if (process != 0) {
            close(id_pipe[1]);
            close(spare_pipe[1]);
        }
        return work(process);
    }
    close(id_pipe[1]);
    close(spare_pipe[1]);
    int status, right = 0;
    while (wait(&status) > 0)
        right += status == 0;
    printf("%d of %d ranks have that loss\n", right, RANKS);
    return right == RANKS ? 0 : 1;
}
