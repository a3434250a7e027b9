/* Joins a job of `tutti run`, through its shared memory. */
#include "common/launcher.h"
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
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

static bool join(struct job *job)
{
    const char *where = variable(ROSTER_VARIABLE);
    int pid, inherited;
    if (!where || sscanf(where, "%d:%d", &pid, &inherited) != 2 ||
        !job_from_variables(job, "tutti run", "RANK", "WORLD_SIZE"))
        return false;
    job->local_rank = job->rank;
    if ((roster = map_roster(inherited, job->size)))
        return true;
    /* A wrapper, such as Python's subprocess, has closed the descriptor. */
    char *path = text_of("/proc/%d/fd/%d", pid, inherited);
    int file = open(path, O_RDWR | O_CLOEXEC);
    if (file < 0 || !(roster = map_roster(file, job->size)))
        die("cannot join `tutti run` (pid %d): it has ended, is of another version, or WORLD_SIZE was changed", pid);
    close(file);
    free(path);
    return true;
}

static void post(const struct job *job, unsigned round, const struct note *note)
{
    (void)round;
    struct roster_row *mine = &roster->rows[job->rank];
    uint32_t number = mine->posted + 1;
    memcpy(mine->notes[number % 2], note, sizeof *note);
    mine->posted = number; /* orders the note before the count that announces it */
    for (int rank = 0; rank < job->size; rank++) {
        const struct roster_row *row = &roster->rows[rank];
        for (unsigned nap = 20;; nap = MIN(nap + nap / 4, 2000)) {
            bool exited = row->exited; /* read first: a rank may post and then exit */
            if ((int32_t)(row->posted - number) >= 0)
                break;
            if (exited)
                die("rank %d has exited, and rank %d was waiting for it", rank, job->rank);
            usleep(nap);
        }
    }
}

static void fetch(const struct job *job, unsigned round, int rank, struct note *note)
{
    (void)round;
    memcpy(note, roster->rows[rank].notes[roster->rows[job->rank].posted % 2], sizeof *note);
}

const struct launcher launcher_run = {join, post, fetch};
