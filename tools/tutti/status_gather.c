/* Reads the recorders of this machine's ranks through /proc, which needs nothing from the ranks. For the ranks of other
 * hosts, it has one of them take a census. */
#include "common/tool.h"
#include "status.h"
#include <ctype.h>
#include <fcntl.h>
#include <glob.h>
#include <sys/stat.h>

#define LOOK_EVERY (20 * MILLISECOND)
#define COUNTER_AT(field) ((off_t)offsetof(struct recorder, counters.field))

/* A file of recorders, which each of a host's ranks holds. */
struct recorder_file {
    struct recorder_file *next;
    ino_t inode;
    int fd;
    /* A rank of it that is running, if there is one. */
    struct seen_comm *comm;
    off_t offset;
    int pid;
    uint64_t census; /* that it has been asked for, or 0 */
};

/* As in /proc/PID/stat; 0 if there is no such process. */
static int process_state(int pid)
{
    char directory[32], line[512] = "";
    snprintf(directory, sizeof directory, "/proc/%d", pid);
    read_first_line(directory, "stat", line, sizeof line);
    const char *name_end = strrchr(line, ')');
    return name_end && name_end[1] && name_end[2] != 'Z' ? tolower(name_end[2]) : 0;
}

static void add_local_rank(struct status *status, struct recorder_file *file, struct recorder *copy, off_t offset)
{
    int state = process_state(copy->label.pid);
    if (state == 't')
        copy->heartbeat = 0;
    struct rank_report *report = report_take(copy);
    struct seen_rank *rank = report ? status_add(status, report, report->size) : NULL;
    free(report);
    if (!rank)
        return;
    rank->is_dead = !state && rank->snapshot->stopped;
    if (state && !rank->snapshot->stopped && rank->snapshot->state != RANK_LEFT)
        *file = (struct recorder_file){file->next, file->inode, file->fd, rank->comm, offset, copy->label.pid};
}

/* It copies rather than maps, so that a file that changes size can do no harm. */
static void read_recorders(struct status *status, struct recorder_file *file, off_t size, const char *path)
{
    struct recorder first;
    ssize_t length = pread(file->fd, &first, sizeof first, 0);
    if (length < (ssize_t)sizeof first.version || first.version == 0)
        return;
    if (first.version != RECORDER_VERSION) {
        fprintf(stderr, "%s is a flight recorder of version %u, and this program reads version %d.\n", path,
                first.version, RECORDER_VERSION);
        return;
    }
    if (length != sizeof first || first.label.nranks < 1 || recorder_bytes(first.label.nranks) > (size_t)size)
        return;
    ssize_t bytes = (ssize_t)recorder_bytes(first.label.nranks);
    struct recorder *copy = aligned_alloc(CACHE_LINE, bytes);
    for (off_t at = 0; copy && pread(file->fd, copy, bytes, at) == bytes; at += bytes)
        if (copy->version == RECORDER_VERSION && copy->label.nranks == first.label.nranks)
            add_local_rank(status, file, copy, at);
    free(copy);
}

/* -1 unless the descriptor at `path` is this user's file in memory of that name. */
static int open_memfd(const char *path, const char *name, int mode, struct stat *about)
{
    char target[64] = "", expected[64];
    snprintf(expected, sizeof expected, "/memfd:%s (deleted)", name);
    if (readlink(path, target, sizeof target - 1) < 0 || strcmp(target, expected) != 0)
        return -1;
    int fd = open(path, mode | O_NONBLOCK | O_CLOEXEC);
    if (fd < 0 || (fstat(fd, about) == 0 && about->st_uid == geteuid()))
        return fd;
    close(fd);
    return -1;
}

static void read_processes(struct status *status, const char *pid, struct recorder_file **files)
{
    char pattern[64];
    snprintf(pattern, sizeof pattern, "/proc/%s/fd/*", pid);
    glob_t found = {0};
    glob(pattern, GLOB_NOSORT, NULL, &found);
    for (size_t i = 0; i < found.gl_pathc; i++) {
        struct stat about;
        int fd = open_memfd(found.gl_pathv[i], "tutti-journal", O_RDWR, &about);
        if (fd < 0)
            continue;
        struct recorder_file *file = *files;
        while (file && file->inode != about.st_ino)
            file = file->next;
        if (file) {
            close(fd);
            continue;
        }
        file = allocate(1, sizeof *file);
        *file = (struct recorder_file){*files, about.st_ino, fd};
        read_recorders(status, *files = file, about.st_size, found.gl_pathv[i]);
    }
    globfree(&found);
}

static void ask_for_census(struct recorder_file *file)
{
    uint64_t census;
    off_t at = file->offset + COUNTER_AT(census_wanted);
    if (pread(file->fd, &census, sizeof census, at) != sizeof census)
        return;
    census++;
    if (pwrite(file->fd, &census, sizeof census, at) == sizeof census)
        file->census = census;
}

/* It reads the answers from the start each time, since another `tutti status` may have begun a new census.
 * False until the rank has begun. */
static bool read_census(struct status *status, const struct recorder_file *file)
{
    uint64_t begun = 0;
    int number;
    if (pread(file->fd, &begun, sizeof begun, file->offset + COUNTER_AT(census_begun)) < 0 || begun < file->census ||
        pread(file->fd, &number, sizeof number, file->offset + COUNTER_AT(census_fd)) != sizeof number)
        return false;
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/fd/%d", file->pid, number);
    struct stat about;
    int fd = open_memfd(path, CENSUS_FILE, O_RDONLY, &about);
    if (fd < 0)
        return true;
    struct rank_report *report = allocate(1, TEAM_NOTE_BYTES);
    for (off_t at = 0; pread(fd, report, sizeof *report, at) == sizeof *report; at += (off_t)report->size) {
        ssize_t size = (ssize_t)MIN(report->size, TEAM_NOTE_BYTES);
        if (size < (ssize_t)sizeof *report || pread(fd, report, size, at) != size)
            break;
        status_add(status, report, size);
    }
    free(report);
    close(fd);
    return true;
}

static bool lacks_answers(const struct seen_comm *comm)
{
    FOR_RANKS(rank, comm) {
        if (rank->report.attendance < CENSUS_GONE)
            return true;
    }
    return false;
}

void status_gather(struct status *status, char *const *pids, size_t npids)
{
    struct recorder_file *files = NULL;
    for (size_t i = 0; i < npids; i++)
        read_processes(status, pids[i], &files);
    for (struct recorder_file *file = files; file; file = file->next)
        if (file->comm && lacks_answers(file->comm))
            ask_for_census(file);

    /* A rank gets STALL_TIME to begin, and then its peers REPLY_TIME to answer. */
    uint64_t start = now_ns(), deadline = start + REPLY_TIME;
    for (bool waiting = true; waiting && now_ns() < deadline;) {
        waiting = false;
        for (const struct recorder_file *file = files; file; file = file->next) {
            if (file->census && !read_census(status, file) && now_ns() < start + STALL_TIME)
                deadline = now_ns() + REPLY_TIME;
            waiting |= file->census && lacks_answers(file->comm);
        }
        if (waiting)
            usleep(LOOK_EVERY / MICROSECOND);
    }
    for (struct recorder_file *file; (file = files); free(file)) {
        files = file->next;
        close(file->fd);
    }
}
