/* Joins a job of `tutti run`, through its shared memory. */
#include "launch/roster.h"
#include <fcntl.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

static struct roster *roster;

static struct roster *map_roster(int file, int size)
{
    size_t bytes = sizeof(struct roster) + size * sizeof(struct roster_row);
    struct stat about;
    uint32_t version;
    if (fstat(file, &about) || (size_t)about.st_size != bytes ||
        pread(file, &version, sizeof version, 0) != sizeof version || version != ROSTER_VERSION)
        return NULL;
    void *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    return memory == MAP_FAILED ? NULL : memory;
}

static ncclResult_t join(void)
{
    const char *where = variable(ROSTER_VARIABLE);
    int pid, inherited;
    if (where && sscanf(where, "%d:%d", &pid, &inherited) == 2)
        TRY(launch_from_variables("tutti run", "RANK", "WORLD_SIZE"));
    else
        return ncclSuccess;
    if (launch.name && !(roster = map_roster(inherited, launch.size))) {
        /* A wrapper, such as Python's subprocess, has closed the descriptor. */
        char path[64];
        snprintf(path, sizeof path, "/proc/%d/fd/%d", pid, inherited);
        int file = open(path, O_RDWR | O_CLOEXEC);
        if (file >= 0) {
            roster = map_roster(file, launch.size);
            close(file);
        }
    }
    /* A rank that starts a job of its own gives it another size, and an address. */
    if (roster)
        launch.local_rank = launch.rank;
    else
        launch = (struct launch_state){.size = 1, .local_rank = -1, .deadline = launch.deadline};
    return ncclSuccess;
}

static ncclResult_t post(unsigned round, const struct launch_note *note)
{
    (void)round;
    struct roster_row *mine = &roster->rows[launch.rank];
    uint32_t number = mine->posted + 1;
    memcpy(mine->notes[number % 2], note, sizeof *note);
    mine->posted = number; /* orders the note before the count that announces it */
    for (int rank = 0; rank < launch.size; rank++) {
        const struct roster_row *row = &roster->rows[rank];
        for (unsigned nap = 20;; nap = MIN(nap + nap / 4, 2000)) {
            bool exited = row->exited; /* read first: a rank may post and then exit */
            if ((int32_t)(row->posted - number) >= 0)
                break;
            if (exited)
                return fail(ncclRemoteError, "rank %d has exited, and rank %d was waiting for it", rank, launch.rank);
            if (launch.deadline && now_ns() > launch.deadline)
                return fail(ncclTimeout, "timed out waiting for rank %d to join", rank);
            usleep(nap);
        }
    }
    return ncclSuccess;
}

static ncclResult_t fetch(unsigned round, int rank, struct launch_note *note)
{
    (void)round;
    memcpy(note, roster->rows[rank].notes[roster->rows[launch.rank].posted % 2], sizeof *note);
    return ncclSuccess;
}

const struct launcher launcher_run = {join, post, fetch};
