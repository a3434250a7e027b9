/* Streams and events. One worker thread takes turns at the first piece of work of every stream. */
#include "standin.h"
#include "tally.h"
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <sys/prctl.h>

enum { STREAM_MAGIC = 0x5354524d, EVENT_MAGIC = 0x45564e54, NON_BLOCKING = 1, UNTIMED = 2 };

/* One recording of an event. */
struct marker {
    unsigned references;
    uint64_t time; /* 0 until the stream gets there */
    struct clock *known;
};

static struct stream *streams, *busy_streams;
static struct event *events;
static pthread_cond_t work_queued = PTHREAD_COND_INITIALIZER, work_done = PTHREAD_COND_INITIALIZER;

static struct marker *marker_hold(struct marker *marker)
{
    if (marker)
        marker->references++;
    return marker;
}

static void marker_drop(struct marker *marker)
{
    if (marker && --marker->references == 0) {
        free(marker->known);
        free(marker);
    }
}

static bool word_has_arrived(const struct work *work)
{
    bool wide = work->word.bytes == 8;
    uint64_t seen = wide ? __atomic_load_n((uint64_t *)work->word.address, __ATOMIC_ACQUIRE)
                         : __atomic_load_n((uint32_t *)work->word.address, __ATOMIC_ACQUIRE);
    uint64_t ahead = seen - work->word.value;
    if (work->word.comparison == ANY_BIT)
        return seen & work->word.value;
    if (work->word.comparison == AT_LEAST_CYCLIC)
        return wide ? (int64_t)ahead >= 0 : (int32_t)ahead >= 0;
    return work->word.comparison == EQUAL ? ahead == 0 : seen >= work->word.value;
}

static bool advance_unlocked(struct work *work, int device)
{
    switch (work->kind) {
    case WORK_KERNEL:
        return kernel_advance(work, device);
    case WORK_WAIT:
        return word_has_arrived(work);
    case WORK_COPY:
        /* A GPU writes an aligned word whole, so the host may poll one that is being copied. */
        if (work->copy.bytes == 8 && ((uintptr_t)work->copy.to | (uintptr_t)work->copy.from) % 8 == 0)
            __atomic_store_n((uint64_t *)work->copy.to,
                             __atomic_load_n((const uint64_t *)work->copy.from, __ATOMIC_ACQUIRE), __ATOMIC_RELEASE);
        else
            memmove(work->copy.to, work->copy.from, work->copy.bytes);
        return true;
    case WORK_FILL:
        memset(work->word.address, work->word.value, work->word.bytes);
        return true;
    case WORK_WRITE:
        if (work->word.bytes == 8)
            __atomic_store_n((uint64_t *)work->word.address, work->word.value, __ATOMIC_RELEASE);
        else
            __atomic_store_n((uint32_t *)work->word.address, work->word.value, __ATOMIC_RELEASE);
        return true;
    default:
        work->call.function(work->call.argument);
        return true;
    }
}

static bool advance(struct work *work, struct stream *stream)
{
    if (work->kind == WORK_RECORD) {
        work->order.marker->time = standin_clock();
        work->order.marker->known = ordering_record(stream);
    }
    if (work->kind == WORK_RECORD || work->kind == WORK_AWAIT) {
        if (work->order.marker && !work->order.marker->time)
            return false;
        if (work->order.marker)
            ordering_await(stream, work->order.marker->known);
        marker_drop(work->order.marker);
        return true;
    }
    bool unlocks = !ordering_is_checked || work->kind == WORK_CALL;
    memory_hide(false);
    ordering_enter(stream, work);
    if (unlocks)
        pthread_mutex_unlock(&big_lock);
    bool ended = advance_unlocked(work, stream->device);
    if (unlocks)
        pthread_mutex_lock(&big_lock);
    if (ended)
        ordering_end(stream, work);
    return ended;
}

/* Gives whether any work ended. */
static bool advance_all(void)
{
    bool any = false;
    for (struct stream **link = &busy_streams, *stream; (stream = *link);) {
        for (struct work *work; (work = stream->first) && advance(work, stream); any = true) {
            stream->first = work->next;
            free(work);
        }
        if (stream->first)
            link = &stream->next_busy;
        else
            *link = stream->next_busy;
    }
    return any;
}

/* Nothing announces another process's write, so the worker polls: the longer the wait has been, the more slowly. */
static void *worker(void *unused)
{
    on_worker = true;
    prctl(PR_SET_TIMERSLACK, 1000);
    pthread_mutex_lock(&big_lock);
    for (uint64_t last_progress = 0;;) {
        uint64_t signals = standin_signals;
        bool ended = advance_all();
        if (ended)
            pthread_cond_broadcast(&work_done);
        uint64_t now = standin_clock();
        if (ended || signals != standin_signals) {
            last_progress = now;
        } else if (!busy_streams) {
            memory_hide(ordering_is_checked);
            pthread_cond_wait(&work_queued, &big_lock);
            last_progress = standin_clock();
        } else {
            uint64_t wake = now + MIN(20000 + (now - last_progress) / 4, 2000000);
            pthread_cond_clockwait(&work_queued, &big_lock, CLOCK_MONOTONIC,
                                   &(struct timespec){wake / 1000000000, wake % 1000000000});
        }
    }
    return unused;
}

static void start_worker(void)
{
    sigset_t all, before;
    sigfillset(&all);
    sigdelset(&all, SIGSEGV);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    pthread_t thread;
    if (pthread_create(&thread, NULL, worker, NULL))
        abort();
    pthread_setname_np(thread, "stand-in GPU");
    pthread_detach(thread);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

struct stream *stream_new(int device, bool blocking)
{
    if (!streams)
        start_worker();
    struct stream *stream = allocate_zeroed(sizeof *stream);
    *stream = (struct stream){.magic = STREAM_MAGIC, .next = streams, .device = device, .blocking = blocking};
    return streams = stream;
}

struct event *event_new(int device, bool timed)
{
    struct event *event = allocate_zeroed(sizeof *event);
    *event = (struct event){.magic = EVENT_MAGIC, .next = events, .device = device, .timed = timed};
    return events = event;
}

static struct stream *default_streams[MAX_DEVICES];

/* The handles 0, 1 and 2 all mean the current device's default stream. */
int stream_find(void *handle, struct stream **stream)
{
    if ((uintptr_t)handle <= 2) {
        REQUIRE(current_device >= 0, INVALID_CONTEXT);
        if (!default_streams[current_device])
            default_streams[current_device] = stream_new(current_device, true);
        handle = default_streams[current_device];
    }
    *stream = handle;
    REQUIRE((*stream)->magic == STREAM_MAGIC, INVALID_HANDLE);
    return OK;
}

bool event_is_live(const struct event *event)
{
    return event && event->magic == EVENT_MAGIC;
}

struct work *work_copy(const struct work *work, const void *arguments)
{
    struct work *copy = allocate_zeroed(sizeof *copy + work->argument_bytes);
    *copy = *work;
    copy->next = NULL;
    if (arguments)
        memcpy(copy->arguments, arguments, work->argument_bytes);
    return copy;
}

static void append(struct stream *stream, struct work *work)
{
    if (stream->first) {
        stream->last->next = work;
    } else {
        struct stream **link = &busy_streams;
        while (*link)
            link = &(*link)->next_busy;
        *link = stream;
        stream->next_busy = NULL;
        stream->first = work;
        pthread_cond_signal(&work_queued);
    }
    stream->last = work;
}

static void append_marker(struct stream *stream, enum work_kind kind, struct marker *marker)
{
    append(stream, work_copy(&(struct work){.kind = kind, .order.marker = marker_hold(marker)}, NULL));
}

/* The caller gets a reference. */
static struct marker *mark(struct stream *stream)
{
    struct marker *marker = marker_hold(allocate_zeroed(sizeof *marker));
    append_marker(stream, WORK_RECORD, marker);
    return marker;
}

/* The default stream and the blocking streams wait for each other. */
static void order_with_default(struct stream *stream)
{
    struct stream *special = default_streams[stream->device];
    for (struct stream *other = busy_streams; other && stream->blocking; other = other->next_busy) {
        if (other->blocking && other->device == stream->device && (other == special) != (stream == special)) {
            struct marker *marker = mark(other);
            append_marker(stream, WORK_AWAIT, marker);
            marker_drop(marker);
        }
    }
}

__attribute__((visibility("default"))) struct tally standin_tally;

void stream_queue(struct stream *stream, const struct work *work, const void *arguments)
{
    standin_tally.operations++;
    standin_tally.kernels += work->kind == WORK_KERNEL;
    standin_tally.host_calls += work->kind == WORK_CALL;
    order_with_default(stream);
    if (work->kind == WORK_RECORD) {
        marker_drop(work->order.event->marker);
        work->order.event->marker = mark(stream);
        work->order.event->capture_id = 0;
    } else if (work->kind == WORK_AWAIT) {
        append_marker(stream, WORK_AWAIT, work->order.event->marker);
    } else {
        append(stream, work_copy(work, arguments));
    }
}

void queue_order(struct stream *stream, enum work_kind kind, struct event *event)
{
    stream_queue(stream, &(struct work){.kind = kind, .order.event = event}, NULL);
}

int stream_submit(void *stream, const struct work *work, const void *arguments)
{
    struct stream *found;
    PASS(stream_find(stream, &found));
    if (found->capture)
        return capture_add(found, work, arguments);
    stream_queue(found, work, arguments);
    return OK;
}

/* Takes over a reference. */
static void marker_wait(struct marker *marker)
{
    while (!marker->time)
        pthread_cond_wait(&work_done, &big_lock);
    ordering_await(NULL, marker->known);
    marker_drop(marker);
}

static void observe_idle(struct stream *stream)
{
    struct clock *known = ordering_record(stream);
    ordering_await(NULL, known);
    free(known);
}

int device_synchronize(void)
{
    struct work *marks = NULL;
    standin_tally.waits_for_gpu++;
    for (struct stream *stream = streams; stream && ordering_is_checked; stream = stream->next)
        if (stream->device == current_device && !stream->first)
            observe_idle(stream);
    for (struct stream *stream = busy_streams; stream; stream = stream->next_busy) {
        if (stream->device == current_device) {
            struct work *noted = work_copy(&(struct work){.order.marker = mark(stream)}, NULL);
            noted->next = marks;
            marks = noted;
        }
    }
    for (struct work *noted; (noted = marks); free(noted)) {
        marks = noted->next;
        marker_wait(noted->order.marker);
    }
    return OK;
}

int stream_create(void **stream, unsigned flags)
{
    REQUIRE(flags <= NON_BLOCKING, INVALID_VALUE);
    return ANSWER(stream, stream_new(current_device, flags != NON_BLOCKING));
}

int stream_destroy(void *stream)
{
    struct stream *found;
    REQUIRE((uintptr_t)stream > 2, INVALID_HANDLE);
    PASS(stream_find(stream, &found));
    return ANSWER(&found->magic, 0);
}

int stream_finish(void *stream, bool wait)
{
    struct stream *found;
    PASS(stream_find(stream, &found));
    if (found->capture)
        return capture_break(found->capture, CAPTURE_UNSUPPORTED, "a capturing stream is not queried or synchronised");
    if (wait)
        order_with_default(found);
    if (found->first && !wait)
        return NOT_READY;
    if (found->first)
        marker_wait(mark(found));
    else
        observe_idle(found);
    return OK;
}

/* A range may run across the mappings of one reservation, but not out of an allocation. */
static bool in_bounds(const char *start, size_t bytes)
{
    const struct region *first = region_at(start), *last = region_at(start + bytes - 1);
    if (first && first->kind == REGION_MAPPED)
        return last && reservation_at(start) == reservation_at(last->base);
    return first == last && !reservation_at(start);
}

int stream_copy(void *to, const void *from, size_t bytes, void *stream)
{
    REQUIRE(to && from && bytes && in_bounds(to, bytes) && in_bounds(from, bytes), INVALID_VALUE);
    struct stream *found;
    PASS(stream_find(stream, &found));
    PASS(stream_submit(stream, &(struct work){.kind = WORK_COPY, .copy = {to, from, bytes}}, NULL));
    bool pageable = !region_at(to) || !region_at(from);
    return pageable && !found->capture ? stream_finish(stream, true) : OK;
}

int stream_fill(void *to, unsigned char value, size_t bytes, void *stream)
{
    REQUIRE(region_at(to) && bytes && in_bounds(to, bytes), INVALID_VALUE);
    return stream_submit(stream, &(struct work){.kind = WORK_FILL, .word = {to, value, bytes}}, NULL);
}

int stream_word(void *stream, enum work_kind kind, void *address, size_t bytes, uint64_t value,
                enum comparison comparison)
{
    const struct region *region = region_at(address);
    REQUIRE(region && region->kind != REGION_MANAGED && (uintptr_t)address % bytes == 0, INVALID_VALUE);
    return stream_submit(stream, &(struct work){.kind = kind, .word = {address, value, bytes, comparison}}, NULL);
}

int stream_call(void *stream, void (*function)(void *), void *argument)
{
    return stream_submit(stream, &(struct work){.kind = WORK_CALL, .call = {function, argument}}, NULL);
}

int event_create(struct event **event, unsigned flags)
{
    return ANSWER(event, event_new(current_device, !(flags & UNTIMED)));
}

int event_destroy(struct event *event)
{
    REQUIRE(event_is_live(event), INVALID_HANDLE);
    return ANSWER(&event->magic, 0);
}

int event_order(void *stream, enum work_kind kind, struct event *event, bool external)
{
    struct stream *found;
    PASS(stream_find(stream, &found));
    REQUIRE(event_is_live(event), INVALID_HANDLE);
    REQUIRE(kind == WORK_AWAIT || event->device == found->device, INVALID_HANDLE);
    REQUIRE(!external || found->capture, ILLEGAL_STATE);
    if (!external && (found->capture || (kind == WORK_AWAIT && event->capture_id)))
        return capture_order(found, kind, event);
    return stream_submit(stream, &(struct work){.kind = kind, .order.event = event}, NULL);
}

int event_finish(struct event *event, bool wait)
{
    REQUIRE(event_is_live(event), INVALID_HANDLE);
    REQUIRE(!event->capture_id, CAPTURED_EVENT);
    if (event->marker && !wait && !event->marker->time)
        return NOT_READY;
    if (event->marker && wait)
        marker_wait(marker_hold(event->marker));
    else if (event->marker)
        ordering_await(NULL, event->marker->known);
    return OK;
}

int event_elapsed(float *milliseconds, struct event *start, struct event *end)
{
    PASS(event_finish(start, false));
    PASS(event_finish(end, false));
    REQUIRE(start->timed && end->timed && start->marker && end->marker, INVALID_HANDLE);
    return ANSWER(milliseconds, (int64_t)(end->marker->time - start->marker->time) / 1e6);
}
