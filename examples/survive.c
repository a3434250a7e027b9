/* A job loses a rank halfway, and still gets the right answer.
 *
 * Four ranks add up 1..TERMS, a slice in each step. Rank 2 is killed. The survivors shrink the communicator, grow it
 * again with a spare process, and go on from the last step that any of them finished. */
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <tutti.h>
#include <unistd.h>

enum { RANKS = 4, VICTIM = 2, STEPS = 20, SLICE = 1000, TERMS = STEPS * SLICE };

/* In a real job, ids travel through the launcher or a key-value store. */
static int id_pipe[2], spare_pipe[2];

struct progress {
    int64_t step, total;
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

/* A failed call may leave its output half written, so progress changes only after a success. */
static ncclResult_t take_step(ncclComm_t comm, struct progress *progress)
{
    int rank, nranks;
    check(ncclCommUserRank(comm, &rank));
    check(ncclCommCount(comm, &nranks));
    int64_t sum = 0;
    for (int64_t term = 1 + rank; term <= SLICE; term += nranks)
        sum += progress->step * SLICE + term;
    ncclResult_t result = ncclAllReduce(&sum, &sum, 1, ncclInt64, ncclSum, comm, NULL);
    if (result == ncclSuccess)
        *progress = (struct progress){progress->step + 1, progress->total + sum};
    return result;
}

/* Some survivors may have finished a step that others did not. Both numbers only rise, so the maximum is the latest. */
static void catch_up(ncclComm_t comm, struct progress *progress)
{
    check(ncclAllReduce(progress, progress, 2, ncclInt64, ncclMax, comm, NULL));
}

/* All survivors must exclude the same ranks. A real job asks its launcher which ones died. */
static ncclComm_t replace_victim(ncclComm_t broken, int rank)
{
    ncclComm_t survivors, whole;
    check(ncclCommShrink(broken, (int[]){VICTIM}, 1, &survivors, NULL, NCCL_SHRINK_ABORT));
    check(ncclCommAbort(broken));
    if (rank == 0) {
        ncclUniqueId id;
        check(ncclCommGetUniqueId(survivors, &id));
        send_id(spare_pipe[1], &id);
    }
    check(ncclCommGrow(survivors, RANKS, NULL, -1, &whole, NULL));
    check(ncclCommDestroy(survivors));
    return whole;
}

static ncclComm_t join(int process, struct progress *progress)
{
    ncclComm_t comm;
    ncclUniqueId id;
    if (process == RANKS) {
        id = receive_id(spare_pipe[0]);
        check(ncclCommGrow(NULL, RANKS, &id, RANKS - 1, &comm, NULL));
        catch_up(comm, progress);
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
    struct progress progress = {0, 0};
    ncclComm_t comm = join(process, &progress);
    while (progress.step < STEPS) {
        if (process == VICTIM && progress.step == STEPS / 2)
            raise(SIGKILL);
        if (take_step(comm, &progress) == ncclSuccess)
            continue;
        if (process == 0)
            printf("step %d: %s\n", (int)progress.step, ncclGetLastError(comm));
        comm = replace_victim(comm, process);
        catch_up(comm, &progress);
    }
    check(ncclCommDestroy(comm));
    if (process == 0)
        printf("1 + ... + %d = %lld\n", TERMS, (long long)progress.total);
    return progress.total == (int64_t)TERMS * (TERMS + 1) / 2 ? 0 : 1;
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
    printf("%d of %d ranks have the right answer\n", right, RANKS);
    return right == RANKS ? 0 : 1;
}
