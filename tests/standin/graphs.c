/* Stream capture and graphs. A graph is a list of work in lanes, one for each stream that took part. A launch queues
 * the list again, on streams of the graph's own. */
#include "standin.h"
#include <stdlib.h>
#include <sys/param.h>

enum { MODE_GLOBAL, MODE_THREAD_LOCAL, MODE_RELAXED };

struct user_object {
    struct user_object *next;
    void (*release)(void *);
    void *argument;
};

struct graph {
    struct graph *next_capturing;
    uint64_t id;
    int mode, references, lanes;
    pthread_t thread;
    bool broken;
    struct stream *captured[MAX_LANES], *replays[MAX_LANES];
    struct event *order, *done;
    struct work *first, **end, *last[MAX_LANES];
    struct user_object *objects;
};

static struct graph *capturing;
static _Thread_local int thread_mode;

int capture_break(struct graph *graph, int status, const char *rule)
{
    graph->broken = true;
    return broken_rule(status, "graph capture", rule);
}

int capture_check_unsafe_call(void)
{
    for (struct graph *graph = capturing; graph && thread_mode != MODE_RELAXED; graph = graph->next_capturing) {
        bool own = pthread_equal(graph->thread, pthread_self());
        if (own ? graph->mode != MODE_RELAXED : graph->mode == MODE_GLOBAL && thread_mode == MODE_GLOBAL)
            return capture_break(graph, CAPTURE_UNSUPPORTED,
                                 "only a relaxed thread allocates, frees, queries or waits");
    }
    return OK;
}

int capture_swap_mode(int *mode)
{
    REQUIRE(*mode >= MODE_GLOBAL && *mode <= MODE_RELAXED, INVALID_VALUE);
    int old = thread_mode;
    thread_mode = *mode;
    return ANSWER(mode, old);
}

static int join(struct graph *graph, struct stream *stream)
{
    REQUIRE(graph->lanes < MAX_LANES, NOT_SUPPORTED);
    stream->capture = graph;
    stream->lane = graph->lanes++;
    stream->history = (struct history){0};
    stream->followers = 0;
    graph->captured[stream->lane] = stream;
    graph->replays[stream->lane] = stream_new(stream->device, false);
    return OK;
}

int capture_begin(void *stream, int mode)
{
    static uint64_t last_id;
    struct stream *found;
    REQUIRE((uintptr_t)stream > 2, CAPTURE_UNSUPPORTED);
    PASS(stream_find(stream, &found));
    REQUIRE(!found->capture, ILLEGAL_STATE);
    struct graph *graph = allocate_zeroed(sizeof *graph);
    *graph =
        (struct graph){capturing, ++last_id, mode, .references = 1, .thread = pthread_self(), .end = &graph->first};
    graph->order = event_new(found->device, false);
    graph->done = event_new(found->device, false);
    capturing = graph;
    return join(graph, found);
}

static struct work *append(struct graph *graph, struct work *work, int lane)
{
    work->lane = lane;
    work->next = NULL;
    *graph->end = work;
    graph->end = &work->next;
    return work;
}

static struct work *keep(struct stream *stream, const struct work *work, const void *arguments)
{
    return append(stream->capture, work_copy(work, arguments), stream->lane);
}

int capture_add(struct stream *stream, const struct work *work, const void *arguments)
{
    if (stream->capture->broken)
        return CAPTURE_INVALIDATED;
    stream->capture->last[stream->lane] = keep(stream, work, arguments);
    stream->history.seen[stream->lane]++;
    return OK;
}

/* An event that is not external only joins lanes. The graph gets an event of its own for each recording. */
int capture_order(struct stream *stream, enum work_kind kind, struct event *event)
{
    if (kind == WORK_RECORD) {
        event->capture_id = stream->capture->id;
        event->history = stream->history;
        event->recorder = stream;
        event->in_graph = event_new(stream->device, false);
    } else if (!event->capture_id) {
        REQUIRE(stream->capture, ILLEGAL_STATE);
        return !event->marker
                   ? OK
                   : capture_break(stream->capture, CAPTURE_ISOLATION, "a wait for uncaptured work is external");
    } else {
        struct graph *its_capture_is_open = capturing;
        while (its_capture_is_open && its_capture_is_open->id != event->capture_id)
            its_capture_is_open = its_capture_is_open->next_capturing;
        REQUIRE(its_capture_is_open, CAPTURED_EVENT);
        if (!stream->capture)
            PASS(join(its_capture_is_open, stream));
        if (stream->capture != its_capture_is_open)
            return capture_break(stream->capture, CAPTURE_MERGE, "two captures do not meet");
        for (int lane = 0; lane < MAX_LANES; lane++)
            stream->history.seen[lane] = MAX(stream->history.seen[lane], event->history.seen[lane]);
    }
    keep(stream, &(struct work){.kind = kind, .order.event = event->in_graph}, NULL);
    return OK;
}

bool capture_adopt(struct stream *stream, const struct event *event)
{
    const struct graph *graph = stream->capture;
    if (!graph || stream->lane == 0 || event->capture_id != graph->id)
        return false;
    uint64_t parent = UINT64_C(1) << event->recorder->lane, family = stream->followers | UINT64_C(1) << stream->lane;
    for (int lane = 0; lane < graph->lanes; lane++)
        if (lane == event->recorder->lane || graph->captured[lane]->followers & parent)
            graph->captured[lane]->followers |= family;
    return family & parent;
}

int capture_end(void *stream, struct graph **graph)
{
    struct stream *origin;
    PASS(stream_find(stream, &origin));
    struct graph *ended = origin->capture;
    REQUIRE(ended, ILLEGAL_STATE);
    REQUIRE(origin->lane == 0, CAPTURE_UNMATCHED);
    struct graph **link = &capturing;
    while (*link != ended)
        link = &(*link)->next_capturing;
    *link = ended->next_capturing;
    int status = ended->broken ? CAPTURE_INVALIDATED : OK;
    for (int lane = 0; lane < ended->lanes; lane++) {
        if (origin->history.seen[lane] != ended->captured[lane]->history.seen[lane])
            status = capture_break(ended, CAPTURE_UNJOINED, "every stream is joined to the first before the end");
        ended->captured[lane]->capture = NULL;
    }
    *graph = status ? NULL : ended;
    if (status)
        graph_release(ended);
    return status;
}

int capture_info(void *stream, int *status, uint64_t *id, struct graph **graph)
{
    struct stream *found;
    PASS(stream_find(stream, &found));
    if (found->capture && id)
        *id = found->capture->id;
    if (found->capture && graph)
        *graph = found->capture;
    return ANSWER(status, found->capture ? 1 + found->capture->broken : 0);
}

int capture_last_node(void *stream, struct work ***last, size_t *count)
{
    struct stream *found;
    PASS(stream_find(stream, &found));
    REQUIRE(found->capture, NOT_SUPPORTED);
    *last = &found->capture->last[found->lane];
    return ANSWER(count, **last != NULL);
}

int graph_add_record(struct work **node, struct graph *graph, struct work **after, size_t count, struct event *event)
{
    REQUIRE(count == 1 && event_is_live(event), INVALID_VALUE);
    struct work *record = work_copy(&(struct work){.kind = WORK_RECORD, .order.event = event}, NULL);
    return ANSWER(node, append(graph, record, (*after)->lane));
}

int graph_add_edge(struct graph *graph, struct work **from, struct work **to, size_t count)
{
    struct work **link = &graph->first;
    while (*link && *link != *to)
        link = &(*link)->next;
    REQUIRE(count == 1 && *link && (*link)->next, INVALID_VALUE);
    *link = (*link)->next;
    append(graph, *to, (*from)->lane);
    return OK;
}

int object_create(struct user_object **object, void *argument, void (*release)(void *), unsigned references,
                  unsigned flags)
{
    enum { NO_DESTRUCTOR_SYNC = 1 };
    REQUIRE(release && references == 1 && flags == NO_DESTRUCTOR_SYNC, INVALID_VALUE);
    *object = allocate_zeroed(sizeof **object);
    return ANSWER(*object, ((struct user_object){NULL, release, argument}));
}

int graph_retain(struct graph *graph, struct user_object *object, unsigned references, unsigned flags)
{
    enum { MOVE = 1 };
    REQUIRE(graph && references == 1 && flags == MOVE, INVALID_VALUE);
    object->next = graph->objects;
    return ANSWER(&graph->objects, object);
}

int graph_instantiate(struct graph **executable, struct graph *graph)
{
    REQUIRE(graph, INVALID_VALUE);
    graph->references++;
    return ANSWER(executable, graph);
}

/* A launch follows the stream's earlier work, and the graph's previous launch. */
int graph_launch(struct graph *executable, void *stream)
{
    struct stream *found;
    PASS(stream_find(stream, &found));
    REQUIRE(executable && !found->capture, NOT_SUPPORTED);
    for (const struct work *work = executable->first; work; work = work->next)
        REQUIRE((work->kind != WORK_RECORD && work->kind != WORK_AWAIT) || event_is_live(work->order.event),
                INVALID_HANDLE);
    queue_order(found, WORK_AWAIT, executable->done);
    queue_order(found, WORK_RECORD, executable->order);
    for (int lane = 0; lane < executable->lanes; lane++)
        queue_order(executable->replays[lane], WORK_AWAIT, executable->order);
    for (const struct work *work = executable->first; work; work = work->next)
        stream_queue(executable->replays[work->lane], work, work->arguments);
    for (int lane = 0; lane < executable->lanes; lane++) {
        queue_order(executable->replays[lane], WORK_RECORD, executable->order);
        queue_order(found, WORK_AWAIT, executable->order);
    }
    queue_order(found, WORK_RECORD, executable->done);
    return OK;
}

/* Its objects are released later, on the worker, after the last launch has ended. */
int graph_release(struct graph *graph)
{
    REQUIRE(graph, INVALID_VALUE);
    if (--graph->references)
        return OK;
    queue_order(graph->replays[0], WORK_AWAIT, graph->done);
    for (struct user_object *object; (object = graph->objects); free(object)) {
        graph->objects = object->next;
        stream_call(graph->replays[0], object->release, object->argument);
    }
    for (struct work *work; (work = graph->first); free(work))
        graph->first = work->next;
    free(graph);
    return OK;
}
