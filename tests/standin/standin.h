/* A GPU made of a thread and some mappings, behind cuda.c or hip.c. It runs the real kernel source and holds callers to
 * the drivers' rules. README.md lists its variables. */
#pragma once

#include "kernels/fibre.h"
#include "pose.h"
#include <pthread.h>

/* Both vendors use these numbers. */
enum {
    OK = 0,
    INVALID_VALUE = 1,
    OUT_OF_MEMORY = 2,
    NOT_INITIALIZED = 3,
    NO_DEVICE = 100,
    INVALID_DEVICE = 101,
    INVALID_IMAGE = 200,
    INVALID_CONTEXT = 201,
    PEER_UNSUPPORTED = 217,
    INVALID_HANDLE = 400,
    ILLEGAL_STATE = 401,
    NOT_FOUND = 500,
    NOT_READY = 600,
    PEER_ALREADY_ENABLED = 704,
    ALREADY_REGISTERED = 712,
    NOT_PERMITTED = 800,
    NOT_SUPPORTED = 801,
    CAPTURE_UNSUPPORTED = 900,
    CAPTURE_INVALIDATED = 901,
    CAPTURE_MERGE = 902,
    CAPTURE_UNMATCHED = 903,
    CAPTURE_UNJOINED = 904,
    CAPTURE_ISOLATION = 905,
    CAPTURED_EVENT = 907,
};

enum { MAX_DEVICES = 16, PROCESSORS = 4, BLOCKS_PER_PROCESSOR = 16, GRANULARITY = 2 << 20, MAX_LANES = 64 };

/* From the vendor's file. */
extern const char vendor_name[];
extern _Thread_local int current_device; /* -1 for none */
unsigned vendor_wave_lanes(void);
bool vendor_image_is_valid(const void *image);
bool vendor_image_has(const void *image, const char *kernel);
/* Whether running kernels of two GPUs can pass flags, or else fenced data, through ordinary device memory. */
bool vendor_caches_are_coherent(bool for_flags);
/* Whether one GPU of the machine reaches the other's memory through the cache on its PCIe port, AMD's HDP. */
bool vendor_passes_hdp(int gpu, int owner);

/* device.c. One lock guards everything; the functions of the other files need it held. */

extern pthread_mutex_t big_lock;
extern _Thread_local bool on_worker;
extern uint32_t hdp_registers[MAX_DEVICES]; /* a kernel's store to one flushes that device's HDP */

void report_rule(const char *function, const char *rule);
#define broken_rule(status, function, rule) (report_rule(function, rule), (int)(status))
const char *status_text(int status);
void *allocate_zeroed(size_t bytes);

#define REQUIRE(rule, status)                            \
    do {                                                 \
        if (!(rule))                                     \
            return broken_rule(status, __func__, #rule); \
    } while (0)
#define PASS(call)           \
    do {                     \
        int passed = (call); \
        if (passed)          \
            return passed;   \
    } while (0)

/* What an exported call needs. AN_UNSAFE_CALL needs a device too, and is forbidden by a graph capture. */
enum need { THE_DRIVER, A_DEVICE, AN_UNSAFE_CALL };
int call_begin(enum need need);
#define LOCKED(need, call)                    \
    ({                                        \
        int outcome = call_begin(need);       \
        outcome = outcome ? outcome : (call); \
        pthread_mutex_unlock(&big_lock);      \
        outcome;                              \
    })
#define ANSWER(place, value) (*(place) = (value), 0)

int device_init(unsigned flags);
int device_count(void);
int device_check(int device);
/* The number of the machine's GPU that has this ordinal. */
int device_gpu(int device);
int device_name(char *name, int bytes, int device);
int device_bus_id(char *id, int bytes, int device);
int device_uuid(char uuid[16], int device);
int device_can_access(int *can, int device, int peer);
int device_is_linked(int *linked, int device, int peer);
int device_enable_peer(int peer, unsigned flags);

/* memory.c */

enum region_kind {
    REGION_DEVICE,
    REGION_MANAGED,
    REGION_PINNED,
    REGION_REGISTERED,
    REGION_OPENED,
    REGION_MAPPED,
    REGION_RESERVED
};

struct region {
    struct region *next;
    enum region_kind kind;
    char *base;
    size_t bytes;
    int device;
    uint64_t id;
    struct physical *physical;
    uint64_t file, offset; /* what lies behind it, which other regions may map too */
    bool cached;           /* device memory that is neither uncached nor fine-grained */
    int gpu;               /* the machine's, whose memory it is */
    unsigned allowed;      /* a bit for each GPU that has been given access to a mapping */
};

size_t memory_total(void);
int memory_info(size_t *left, size_t *total);
/* Reserved ranges are found only by reservation_at. */
struct region *region_at(const void *address);
struct region *reservation_at(const void *address);
/* The mapping that is listed first in the reservation at `address`. */
struct region *first_mapping(const void *address);
/* Of the memory that was created last. */
void memory_make_uncached(void);
/* Makes device memory fault, or not. */
void memory_hide(bool hide);
int memory_alloc(enum region_kind kind, void **memory, size_t bytes);
int memory_free(enum region_kind kind, void *memory);
int memory_register(void *memory, size_t bytes);
int memory_device_address(void **address, void *memory);
int memory_range(void **base, size_t *bytes, const void *address);
int ipc_export(char handle[64], void *base);
int dma_buf_export(int *descriptor, void *base, size_t bytes, int type, uint64_t flags);
int ipc_open(void **base, const char handle[64]);

enum { FABRIC_HANDLE = 8 };

struct allocation_request {
    int type, handle_types, location_type, device;
};

struct access_request {
    int location_type, device, flags;
};

int virtual_reserve(void **address, size_t bytes, size_t alignment);
int virtual_unreserve(void *address, size_t bytes);
int virtual_create(struct physical **physical, size_t bytes, const struct allocation_request *request);
int virtual_retain(struct physical **physical, void *address);
int virtual_release(struct physical *physical);
int virtual_export(int *descriptor, struct physical *physical, int type);
/* The same, but the descriptor stays the driver's, and is given out again. */
int virtual_lend(int *descriptor, struct physical *physical, int type);
int virtual_import(struct physical **physical, int descriptor, int type);
int fabric_export(char handle[64], struct physical *physical);
int fabric_import(struct physical **physical, const char handle[64]);
int virtual_map(void *address, size_t bytes, size_t offset, struct physical *physical);
int virtual_allow(void *address, size_t bytes, const struct access_request *access, size_t count);
int virtual_unmap(void *address, size_t bytes);

/* kernels.c */

struct module;
struct function;
struct launch;

int module_load(struct module **module, const void *image);
int module_function(struct function **function, struct module *module, const char *name);
int function_attribute(int *value, int attribute, struct function *function);
int function_occupancy(int *blocks, struct function *function, int threads);
int function_launch(struct function *function, const unsigned grid[3], const unsigned block[3], void *stream,
                    void **arguments);

/* streams.c */

enum work_kind { WORK_KERNEL, WORK_COPY, WORK_FILL, WORK_WRITE, WORK_WAIT, WORK_CALL, WORK_RECORD, WORK_AWAIT };
enum comparison { EQUAL, AT_LEAST, AT_LEAST_CYCLIC, ANY_BIT };

struct work {
    struct work *next;
    enum work_kind kind;
    int lane; /* in a graph */
    union {
        struct {
            const struct standin_kernel *code;
            unsigned blocks, threads;
            struct launch *launch;
        } kernel;
        struct {
            char *to;
            const char *from;
            size_t bytes;
        } copy;
        struct {
            void *address;
            uint64_t value;
            size_t bytes;
            enum comparison comparison;
        } word; /* also a fill */
        struct {
            void (*function)(void *);
            void *argument;
        } call;
        struct {
            struct event *event;
            struct marker *marker;
        } order;
    };
    size_t argument_bytes;
    _Alignas(16) char arguments[];
};

/* How much of each lane of a capture is known to come before. */
struct history {
    unsigned seen[MAX_LANES];
};

/* Streams and events are never freed, so that a stale handle is recognised. */
struct stream {
    uint32_t magic;
    struct stream *next, *next_busy;
    int device;
    bool blocking;
    struct work *first, *last;
    struct graph *capture;
    int lane;
    struct history history;
    uint64_t followers; /* the lanes that HIP has made this one's children */
    struct run *run;
};

struct event {
    uint32_t magic;
    struct event *next;
    int device;
    bool timed;
    struct marker *marker; /* of the latest record */
    uint64_t capture_id;   /* if that was captured */
    struct event *in_graph;
    struct stream *recorder;
    struct history history;
};

/* Without the lock, on the worker. Runs the kernel until it ends, which gives true, or until it has to wait. */
bool kernel_advance(struct work *work, int device);

struct stream *stream_new(int device, bool blocking);
struct event *event_new(int device, bool timed);
int stream_find(void *handle, struct stream **stream);
bool event_is_live(const struct event *event);
struct work *work_copy(const struct work *work, const void *arguments);
/* These two take a copy. stream_queue is never captured. */
void stream_queue(struct stream *stream, const struct work *work, const void *arguments);
int stream_submit(void *stream, const struct work *work, const void *arguments);
void queue_order(struct stream *stream, enum work_kind kind, struct event *event);

int device_synchronize(void);
int stream_create(void **stream, unsigned flags);
int stream_destroy(void *stream);
int stream_finish(void *stream, bool wait);
int stream_copy(void *to, const void *from, size_t bytes, void *stream);
int stream_fill(void *to, unsigned char value, size_t bytes, void *stream);
int stream_word(void *stream, enum work_kind kind, void *address, size_t bytes, uint64_t value,
                enum comparison comparison);
int stream_call(void *stream, void (*function)(void *), void *argument);
int event_create(struct event **event, unsigned flags);
int event_destroy(struct event *event);
int event_order(void *stream, enum work_kind kind, struct event *event, bool external);
int event_finish(struct event *event, bool wait);
int event_elapsed(float *milliseconds, struct event *start, struct event *end);

/* ordering/checker.c, or ordering/unchecked.c */

struct clock;

extern const bool ordering_is_checked;
/* Before each turn of a stream's first piece of work, and after its last. */
void ordering_enter(struct stream *stream, const struct work *work);
void ordering_end(struct stream *stream, const struct work *work);
/* What the stream knows now, which the caller frees. */
struct clock *ordering_record(struct stream *stream);
/* A NULL stream is the host. */
void ordering_await(struct stream *stream, const struct clock *recorded);

/* graphs.c */

struct user_object;

int capture_check_unsafe_call(void);
int capture_break(struct graph *graph, int status, const char *rule);
int capture_add(struct stream *stream, const struct work *work, const void *arguments);
int capture_order(struct stream *stream, enum work_kind kind, struct event *event);
/* Whether the waiting stream is now among its own descendants, if each wait makes it a child of the event's stream. */
bool capture_adopt(struct stream *stream, const struct event *event);
int capture_swap_mode(int *mode);
int capture_begin(void *stream, int mode);
int capture_end(void *stream, struct graph **graph);
int capture_info(void *stream, int *status, uint64_t *id, struct graph **graph);
/* A node is a piece of a graph's work. One that is given an edge goes to the end of the other node's lane. */
int capture_last_node(void *stream, struct work ***last, size_t *count);
int graph_add_record(struct work **node, struct graph *graph, struct work **after, size_t count, struct event *event);
int graph_add_edge(struct graph *graph, struct work **from, struct work **to, size_t count);
int object_create(struct user_object **object, void *argument, void (*release)(void *), unsigned references,
                  unsigned flags);
int graph_retain(struct graph *graph, struct user_object *object, unsigned references, unsigned flags);
/* An executable is another reference to its graph. */
int graph_instantiate(struct graph **executable, struct graph *graph);
int graph_launch(struct graph *executable, void *stream);
int graph_release(struct graph *graph);
