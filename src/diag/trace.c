/* The file is a JSON array with an event a line. Each flush ends it with a bracket that the next one overwrites, so it
 * is whole JSON even if the job is killed. */
#include "diag/trace.h"
#include "base/log.h"
#include "base/process.h"
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <stdarg.h>

enum { TRACE_VERSION = 1, EVENT_BYTES = 1024, BUFFER_BYTES = 64 * 1024 };

/* Kept for the life of the process, so that a later communicator adds to it. */
struct trace_file {
    struct trace_file *next;
    char path[PATH_MAX];
    int fd, ntracks;
    bool broken, is_full;
    size_t limit;
    off_t written;
    size_t used;
    char buffer[BUFFER_BYTES];
};

struct trace {
    struct trace_file *file;
    int pid, track;
    bool timed;         /* only the host engine says at once when a call ends */
    uint64_t last_open; /* the last call that has begun in the trace */
    uint64_t last_done;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct trace_file *files;

static void flush(struct trace_file *file)
{
    static const char end[] = "\n]\n";
    if (file->used == 0)
        return;
    size_t bytes = file->used + strlen(end);
    memcpy(file->buffer + file->used, end, sizeof end);
    sigset_t before = write_signals_hold();
    if (!file->broken && pwrite(file->fd, file->buffer, bytes, file->written) != (ssize_t)bytes) {
        /* The last flush's bracket goes back, into room that the file has already. */
        const char *bracket = file->written ? end : "[]\n";
        (void)!pwrite(file->fd, bracket, strlen(bracket), file->written);
        (void)!ftruncate(file->fd, file->written + (off_t)strlen(bracket));
        log_notice("the trace stops here: cannot write %s (is the disk full, or `ulimit -f` low?)", file->path);
        file->broken = true;
    }
    write_signals_drop(&before);
    file->written += (off_t)file->used;
    file->used = 0;
}

__attribute__((format(printf, 2, 3))) static void put(struct trace_file *file, const char *format, ...)
{
    if (file->is_full)
        return;
    /* Only between events, each of which starts a line. */
    if (file->used + 2 * EVENT_BYTES > BUFFER_BYTES && strncmp(format, ",\n", 2) == 0)
        flush(file);
    va_list arguments;
    va_start(arguments, format);
    int length = vsnprintf(file->buffer + file->used, EVENT_BYTES, format, arguments);
    va_end(arguments);
    file->used += (size_t)MIN(length, EVENT_BYTES - 1);
}

/* Before each event, so that the file ends with a whole one. */
static void check_limit(struct trace_file *file)
{
    if (file->is_full || !file->limit || (size_t)file->written + file->used + EVENT_BYTES <= file->limit)
        return;
    put(file, ",\n{\"ph\":\"M\",\"name\":\"tutti_trace_cut\",\"pid\":%d}", getpid());
    file->is_full = true;
    log_notice("the trace stops here: %s has reached TUTTI_TRACE_LIMIT", file->path);
}

/* Bytes outside printable ASCII are escaped too, since a name need not be valid UTF-8. */
static void put_escaped(struct trace_file *file, const char *text)
{
    for (const unsigned char *at = (const unsigned char *)text; *at; at++) {
        if (*at < ' ' || *at > '~' || *at == '"' || *at == '\\')
            put(file, "\\u%04x", *at);
        else
            put(file, "%c", *at);
    }
}

/* The lock keeps a second process from writing over the first one's events: that one gets PATH.PID instead. */
static ncclResult_t create(const char *path, int *fd)
{
    char own[PATH_MAX + 16];
    *fd = open(path, O_WRONLY | O_CREAT | O_CLOEXEC, 0666);
    if (*fd >= 0 && fcntl(*fd, F_SETLK, &(struct flock){.l_type = F_WRLCK}) != 0) {
        close(*fd);
        snprintf(own, sizeof own, "%s.%d", path, getpid());
        path = own;
        *fd = open(path, O_WRONLY | O_CREAT | O_CLOEXEC, 0666);
    }
    if (*fd >= 0 && ftruncate(*fd, 0) == 0)
        return ncclSuccess;
    ncclResult_t result = fail_errno("cannot create the trace %s (TUTTI_TRACE_FILE)", path);
    if (*fd >= 0)
        close(*fd);
    return result;
}

static ncclResult_t find_file(const char *path, struct trace_file **found)
{
    for (*found = files; *found; *found = (*found)->next)
        if (strcmp((*found)->path, path) == 0)
            return ncclSuccess;
    struct trace_file *file = calloc(1, sizeof *file);
    ncclResult_t result = file ? create(path, &file->fd) : fail_errno("cannot allocate a trace buffer");
    if (result != ncclSuccess) {
        free(file);
        return result;
    }
    file->next = files;
    snprintf(file->path, sizeof file->path, "%s", path);
    put(file, "[\n{\"ph\":\"M\",\"name\":\"tutti_trace\",\"pid\":%d,\"args\":{\"version\":%d}}", getpid(),
        TRACE_VERSION);
    *found = files = file;
    return ncclSuccess;
}

ncclResult_t trace_open(struct team *team)
{
    if (!team->settings.trace_file[0])
        return ncclSuccess;
    char path[PATH_MAX];
    if (!path_expand(team->settings.trace_file, path, sizeof path))
        return fail(ncclInvalidArgument, "TUTTI_TRACE_FILE gives a path that is too long");
    struct trace *trace = TRY_ALLOC(calloc(1, sizeof *trace), "a trace");

    LOCK_GUARD(&lock);
    ncclResult_t result = find_file(path, &trace->file);
    if (result == ncclSuccess) {
        trace->file->limit = team->settings.trace_limit;
        check_limit(trace->file);
        trace->pid = getpid();
        trace->track = ++trace->file->ntracks;
        trace->timed = team->device == DEVICE_HOST;
        put(trace->file, ",\n{\"ph\":\"M\",\"name\":\"thread_name\",\"pid\":%d,\"tid\":%d,\"args\":{\"name\":\"",
            trace->pid, trace->track);
        put_escaped(trace->file, team->name);
        put(trace->file, "%srank %d of %d\",\"job\":\"%016" PRIx64 "\"}}", team->name[0] ? " " : "", team->rank,
            team->nranks, team->job);
        team->recorder->trace = trace;
    } else {
        free(trace);
    }
    return result;
}

void trace_flush(struct trace *trace)
{
    LOCK_GUARD(&lock);
    flush(trace->file);
}

void trace_forget(void)
{
    lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    files = NULL;
}

void trace_close(struct team *team)
{
    struct trace *trace = team->recorder->trace;
    if (!trace)
        return;
    trace_flush(trace);
    team->recorder->trace = NULL;
    free(trace);
}

/* Times are microseconds of the wall clock, so that the traces of several hosts line up. */
static void put_event_start(const struct trace *trace, char phase, uint64_t ns)
{
    check_limit(trace->file);
    put(trace->file, ",\n{\"ph\":\"%c\",\"pid\":%d,\"tid\":%d,\"ts\":%" PRIu64 ".%03" PRIu64, phase, trace->pid,
        trace->track, ns / MICROSECOND, ns % MICROSECOND);
}

static void put_event_end(const struct trace *trace, const struct call *call, uint64_t sequence)
{
    put(trace->file, ",\"name\":\"%s\",\"args\":{\"number\":%" PRIu64 ",\"count\":%zu,\"type\":\"%s\"",
        kind_name(call->kind), sequence, call->count, element_name(call->type));
    if (kind_reduces(call->kind))
        put(trace->file, ",\"op\":\"%s\"", call->premultiplier.present ? "premulsum" : op_name(call->op));
    if (kind_has_root(call->kind) || kind_is_transfer(call->kind))
        put(trace->file, ",\"%s\":%d", kind_has_root(call->kind) ? "root" : "peer", call->peer);
    put(trace->file, "}}");
}

/* Calls that are pending together nest, and a call that never ends shows as unfinished. */
void trace_issued(struct trace *trace, const struct call *call, uint64_t sequence)
{
    LOCK_GUARD(&lock);
    put_event_start(trace, trace->timed ? 'B' : 'i', wall_ns());
    put_event_end(trace, call, sequence);
    trace->last_open = call->index;
}

void trace_ran(struct trace *trace, const struct call *call, uint64_t sequence, uint64_t start_ns, uint64_t end_ns)
{
    if (trace->timed)
        return;
    LOCK_GUARD(&lock);
    put_event_start(trace, 'X', start_ns);
    put(trace->file, ",\"dur\":%" PRIu64 ".%03" PRIu64, (end_ns - start_ns) / MICROSECOND,
        (end_ns - start_ns) % MICROSECOND);
    put_event_end(trace, call, sequence);
}

bool trace_is_full(const struct trace *trace)
{
    LOCK_GUARD(&lock);
    return trace->file->is_full || trace->file->broken;
}

void trace_completed(struct trace *trace, uint64_t index)
{
    if (!trace->timed)
        return;
    LOCK_GUARD(&lock);
    for (; trace->last_done < MIN(index, trace->last_open); trace->last_done++) {
        put_event_start(trace, 'E', wall_ns());
        put(trace->file, "}");
    }
}
