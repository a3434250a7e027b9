/* Shows what the ranks on this machine are doing. It reads their recorders, so it needs nothing from the ranks. */
#include "commands.h"
#include "common/tool.h"
#include "diag/wording.h"
#include <ctype.h>
#include <fcntl.h>
#include <glob.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum { RANKS_LISTED = 8 };

struct seen_rank {
    struct recorder_label label;
    struct snapshot *snapshot;
    char process_state; /* as in /proc/PID/stat; 0 if there is no such process */
};

struct census {
    struct seen_rank *ranks;
    size_t nranks;
    ino_t *files;
    size_t nfiles;
};

static void *extend(void *array, size_t count, size_t size)
{
    array = reallocarray(array, count + 1, size);
    if (!array)
        die("out of memory");
    return array;
}

static char process_state(int pid)
{
    char path[32], line[512] = "";
    snprintf(path, sizeof path, "/proc/%d/stat", pid);
    FILE *file = fopen(path, "r");
    if (!file)
        return 0;
    const char *name_end = fgets(line, sizeof line, file) ? strrchr(line, ')') : NULL;
    fclose(file);
    return name_end && name_end[1] && name_end[2] != 'Z' ? name_end[2] : 0;
}

static void add_rank(struct census *census, struct recorder *copy)
{
    struct seen_rank rank = {.label = copy->label, .process_state = process_state(copy->label.pid)};
    if (tolower(rank.process_state) == 't')
        copy->heartbeat = 0;
    struct snapshot *snapshot = snapshot_take(copy, copy->label.nranks, 1, copy->label.nranks, STALL_TIME);
    rank.snapshot = snapshot ? snapshot_copy(snapshot, snapshot_bytes(snapshot), copy->label.nranks) : NULL;
    free(snapshot);
    if (!rank.snapshot)
        return;
    census->ranks = extend(census->ranks, census->nranks, sizeof rank);
    census->ranks[census->nranks++] = rank;
}

/* It copies rather than maps, so that a file that changes size can do no harm. */
static void read_recorders(struct census *census, int fd, off_t size, const char *path)
{
    struct recorder first;
    if (pread(fd, &first, sizeof first, 0) != sizeof first || first.version == 0)
        return;
    if (first.version != RECORDER_VERSION) {
        printf("%s is a journal of version %u, and this program reads version %d.\n", path, first.version,
               RECORDER_VERSION);
        return;
    }
    int nranks = first.label.nranks;
    if (nranks < 1 || recorder_bytes(nranks) > (size_t)size)
        return;
    ssize_t bytes = (ssize_t)recorder_bytes(nranks);
    struct recorder *copy = aligned_alloc(CACHE_LINE, bytes);
    for (int local = 0; copy && local < first.label.nlocal && pread(fd, copy, bytes, local * bytes) == bytes; local++)
        if (copy->version == RECORDER_VERSION && copy->label.nranks == nranks)
            add_rank(census, copy);
    free(copy);
}

/* Each of a host's ranks holds the same file. */
static bool is_new(struct census *census, ino_t file)
{
    for (size_t i = 0; i < census->nfiles; i++)
        if (census->files[i] == file)
            return false;
    census->files = extend(census->files, census->nfiles, sizeof file);
    census->files[census->nfiles++] = file;
    return true;
}

static void take_census(struct census *census, const char *pid)
{
    char pattern[64];
    snprintf(pattern, sizeof pattern, "/proc/%s/fd/*", pid);
    glob_t found = {0};
    glob(pattern, GLOB_NOSORT, NULL, &found);
    for (size_t i = 0; i < found.gl_pathc; i++) {
        char target[64] = "";
        if (readlink(found.gl_pathv[i], target, sizeof target - 1) < 0 ||
            strcmp(target, "/memfd:tutti-journal (deleted)") != 0)
            continue;
        int fd = open(found.gl_pathv[i], O_RDONLY | O_NONBLOCK | O_CLOEXEC);
        struct stat file;
        if (fd >= 0 && fstat(fd, &file) == 0 && file.st_uid == geteuid() && is_new(census, file.st_ino))
            read_recorders(census, fd, file.st_size, found.gl_pathv[i]);
        if (fd >= 0)
            close(fd);
    }
    globfree(&found);
}

static int compare_ranks(const void *first, const void *second)
{
    const struct recorder_label *a = first, *b = second;
    return a->job != b->job ? (a->job > b->job) - (a->job < b->job) : (a->rank > b->rank) - (a->rank < b->rank);
}

static bool waits_for(const struct seen_rank *rank, const struct seen_rank *other)
{
    for (uint64_t index = rank->snapshot->completed + 1; index <= rank->snapshot->group_end; index++) {
        const struct recorder_entry *call = snapshot_entry(rank->snapshot, index);
        bool partner = kind_is_transfer(call->kind) ? call->peer == other->label.rank : entry_can_wait(call);
        if (partner && rank != other && !snapshot_has_reached(other->snapshot, rank->label.rank, call))
            return true;
    }
    return false;
}

static void print_state(const struct seen_rank *rank)
{
    const struct snapshot *snapshot = rank->snapshot;
    if (snapshot->state == RANK_LEFT)
        puts("left");
    else if (snapshot->state == RANK_FAILED)
        puts("failed");
    else if (snapshot->stopped)
        puts(rank->process_state ? "stopped" : "dead");
    else if (snapshot->completed == snapshot->issued && !snapshot->waiting)
        puts("idle");
    else if (snapshot->stalled_ns > 0)
        printf("%s for %.1f s\n", snapshot->waiting ? "waiting" : "busy", (double)snapshot->stalled_ns / SECOND);
    else
        puts("running");
}

static void print_rank(const struct seen_rank *rank, const struct seen_rank *team, size_t count)
{
    static const char *const devices[] = {"?", "host", "cuda", "hip"};
    const struct snapshot *snapshot = rank->snapshot;
    printf("  rank %d (pid %d, %s): ", rank->label.rank, rank->label.pid,
           devices[(unsigned)rank->label.device < COUNT_OF(devices) ? rank->label.device : 0]);
    print_state(rank);

    char text[ERROR_TEXT_BYTES] = "";
    const struct recorder_entry *last = snapshot_entry(snapshot, snapshot->completed);
    const struct recorder_entry *current = snapshot_entry(snapshot, snapshot->completed + 1);
    if (last)
        say_call(text, "    last:      ", last);
    if (current)
        say_call(text, last ? "\n    current:   " : "    current:   ", current);
    if (*text)
        puts(text);
    if (snapshot->issued > snapshot->completed + 1)
        printf("    pending:   %" PRIu64 " calls\n", snapshot->issued - snapshot->completed);
    int awaited = 0;
    for (size_t i = 0; i < count; i++)
        if (waits_for(rank, &team[i]) && awaited++ < RANKS_LISTED)
            printf("%s rank %d", awaited == 1 ? "    waits for:" : ",", team[i].label.rank);
    if (awaited > RANKS_LISTED)
        printf(" and %d more", awaited - RANKS_LISTED);
    if (awaited > 0)
        putchar('\n');
}

static void print_team(const struct seen_rank *team, size_t count)
{
    printf("communicator ");
    if (team->label.name[0]) {
        putchar('"');
        for (size_t i = 0; i < sizeof team->label.name && team->label.name[i]; i++)
            putchar(iscntrl((unsigned char)team->label.name[i]) ? '?' : team->label.name[i]);
        printf("\" ");
    }
    printf("%016" PRIx64 ": %zu of %d ranks here\n", team->label.job, count, team->label.nranks);
    for (size_t i = 0; i < count; i++)
        print_rank(&team[i], team, count);
}

int status_command(int argc, char **argv)
{
    if (argc > 1 && (strcmp(argv[1], "--help") == 0 || strcmp(argv[1], "-h") == 0)) {
        puts("Usage: tutti status [PID]...\n\n"
             "Shows your communicators on this machine, or those of the given processes: each rank's last and current\n"
             "call, and the ranks that it waits for. It works while ranks are stopped.");
        return 0;
    }
    struct census census = {0};
    if (argc == 1)
        take_census(&census, "[0-9]*");
    for (int i = 1; i < argc; i++) {
        char pid[16];
        snprintf(pid, sizeof pid, "%ld", parse_integer("a process id", argv[i], 1, INT32_MAX));
        take_census(&census, pid);
    }

    if (census.nranks == 0)
        puts("No communicators.");
    else
        qsort(census.ranks, census.nranks, sizeof *census.ranks, compare_ranks);
    for (size_t first = 0, end = 0; first < census.nranks; first = end) {
        while (end < census.nranks && census.ranks[end].label.job == census.ranks[first].label.job)
            end++;
        print_team(&census.ranks[first], end - first);
    }
    for (size_t i = 0; i < census.nranks; i++)
        free(census.ranks[i].snapshot);
    free(census.ranks);
    free(census.files);
    return 0;
}
