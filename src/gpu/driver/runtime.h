/* The calls that CUDA and HIP have in common. The vendor is that of `gpu`, which gpu_find_device fills in.
 * Unless it says otherwise, a call needs that GPU to be current (runtime_enter). A failure is ncclUnhandledCudaError,
 * with a text that names the vendor's call. Streams, events, graphs and kernels are the vendor's own handles.
 * The calls that free return nothing, take NULL, and do no harm after the vendor's runtime has shut down. */
#pragma once

#include "gpu/gpu.h"
#include "kernels/images.h"

/* Devices. These need no current GPU. */

struct gpu_properties {
    char name[128];
    char architecture[32]; /* "sm_90", "gfx942" */
    char bus_id[32];
    uint8_t uuid[16]; /* the same in every process, whatever its ordinal there */
    int processors;
    int wave_lanes;
    size_t memory_bytes;
    uint32_t *hdp;               /* if `incoherent`, the register by which a peer flushes its writes; may be NULL */
    bool virtual_memory;         /* the runtime_virtual_* calls work, with descriptors */
    bool virtual_flags;          /* so does runtime_virtual_create_flags */
    bool virtual_retain;         /* so does runtime_virtual_retain */
    bool virtual_one_size;       /* the mappings in one reservation must be equally long */
    bool prefers_ipc;            /* what needs no fixed address is better shared by IPC handle */
    bool incoherent;             /* running kernels of two GPUs can share only MEMORY_FLAGS, whatever their fences */
    bool may_cache_flags;        /* MEMORY_FLAGS may turn out to be MEMORY_DEVICE, and no call tells */
    bool orders_rdma_writes;     /* a running kernel sees what an adapter has reported as written, with no flush */
    bool concurrent_processes;   /* their kernels run at the same time, as under MPS */
    bool generic_targets;        /* code for a family of AMD GPUs loads */
    bool stream_values;          /* runtime_stream_values works */
    bool captures_stream_values; /* it also works during graph capture */
};

/* The vendor's visible GPUs: 0, and no error text, if there is no driver. */
int runtime_count_devices(enum device_kind vendor);
ncclResult_t runtime_properties(const struct gpu_device *gpu, struct gpu_properties *properties);
bool runtime_can_access_peer(const struct gpu_device *gpu, int peer_ordinal);

/* Makes the GPU current on this thread. Cheap if it already is. */
ncclResult_t runtime_enter(const struct gpu_device *gpu, void **previous);
void runtime_leave(const struct gpu_device *gpu, void *previous);

/* Gives `gpu` a new context, which is never closed. HIP has none, so there it changes nothing. */
ncclResult_t runtime_context_create(struct gpu_device *gpu);

/* Lets this GPU reach the memory of another in this process. May be repeated. */
ncclResult_t runtime_enable_peer(const struct gpu_device *gpu, const struct gpu_device *peer);

/* Kernels. Each file in src/kernels/ is a module, and each kernel takes one struct. */

struct gpu_kernel {
    void *function;
    int max_threads; /* in a block */
};

/* Loads the module, named as its file without ".c", once for each context, and the kernel's code. This may wait for
 * the whole GPU, so it comes before any wait is queued. Modules stay loaded. */
ncclResult_t runtime_kernel(const struct gpu_device *gpu, const char *module, const char *name,
                            struct gpu_kernel *kernel);
/* The same from another table that tutti_embed_kernels made. */
ncclResult_t runtime_kernel_in(const struct gpu_device *gpu, const struct kernel_image *images, const char *module,
                               const char *name, struct gpu_kernel *kernel);
/* The same for a PTX text or an AMD code object of the caller's, which is told from others by its address. */
ncclResult_t runtime_kernel_from(const struct gpu_device *gpu, const void *image, const char *name,
                                 struct gpu_kernel *kernel);
/* How many blocks of that size one processor holds at once. */
ncclResult_t runtime_occupancy(const struct gpu_device *gpu, const struct gpu_kernel *kernel, int threads, int *blocks);
/* The arguments, at most 4 KiB, are copied before this returns. */
ncclResult_t runtime_launch(const struct gpu_device *gpu, const struct gpu_kernel *kernel, int blocks, int threads,
                            const void *arguments, void *stream);

/* Memory. None of it is cleared. Freeing and unregistering wait for the whole GPU. */

enum memory_kind {
    MEMORY_DEVICE,
    MEMORY_FLAGS,        /* device memory that running kernels poll or pass data through: uncached on AMD */
    MEMORY_FINE_GRAINED, /* AMD's coherent device memory; on NVIDIA, MEMORY_DEVICE */
    MEMORY_MANAGED,
    MEMORY_PINNED,   /* host memory, coherent, at the same address for the host and every GPU */
    MEMORY_PAGEABLE, /* only as an answer: host memory that the driver does not know */
};

struct pointer_info {
    enum memory_kind kind; /* DEVICE, MANAGED, PINNED or PAGEABLE */
    int ordinal;
    void *device_address; /* what a kernel uses for the pointer; NULL if pageable */
    void *base;           /* the allocation that holds it, or for virtual memory the reserved range */
    size_t bytes;
    uint64_t id;     /* never reused in this process, even if the address is */
    bool exportable; /* runtime_ipc_export takes `base`, and runtime_enable_peer lets peers reach it */
};

struct ipc_handle {
    char opaque[64];
};

ncclResult_t runtime_alloc(const struct gpu_device *gpu, enum memory_kind kind, size_t bytes, void **memory);
void runtime_free(const struct gpu_device *gpu, enum memory_kind kind, void *memory);
ncclResult_t runtime_memory_left(const struct gpu_device *gpu, size_t *bytes);
/* Pins host memory, shared mappings included, for every GPU. A range is registered once in a process. */
ncclResult_t runtime_register_host(const struct gpu_device *gpu, void *memory, size_t bytes, void **device_address);
void runtime_unregister_host(const struct gpu_device *gpu, void *memory);
ncclResult_t runtime_pointer_info(const struct gpu_device *gpu, const void *pointer, struct pointer_info *info);

/* A handle is for an allocation's base, and opens in other processes only. Opening enables peer access. */
ncclResult_t runtime_ipc_export(const struct gpu_device *gpu, void *base, struct ipc_handle *handle);
ncclResult_t runtime_ipc_open(const struct gpu_device *gpu, const struct ipc_handle *handle, void **base);
void runtime_ipc_close(const struct gpu_device *gpu, void *base);
/* A DMA-BUF descriptor for whole pages of device memory, which the caller closes. -1, and no error text, if the driver
 * gives none. */
int runtime_dma_buf(const struct gpu_device *gpu, void *memory, size_t bytes);

/* In stream order, between any kinds of memory. With pageable memory the call may wait for the stream. */
ncclResult_t runtime_copy(const struct gpu_device *gpu, void *to, const void *from, size_t bytes, void *stream);
ncclResult_t runtime_fill(const struct gpu_device *gpu, void *to, uint8_t value, size_t bytes, void *stream);

/* Virtual memory. Sizes and addresses are multiples of the granularity. A piece of physical memory lives until every
 * handle to it is released and every mapping is gone. */

typedef uint64_t physical_handle;

ncclResult_t runtime_virtual_granularity(const struct gpu_device *gpu, size_t *bytes);
ncclResult_t runtime_virtual_reserve(const struct gpu_device *gpu, size_t bytes, size_t alignment, void **address);
void runtime_virtual_unreserve(const struct gpu_device *gpu, void *address, size_t bytes);
ncclResult_t runtime_virtual_create(const struct gpu_device *gpu, size_t bytes, physical_handle *handle);
/* The same for memory that is used as MEMORY_FLAGS is. */
ncclResult_t runtime_virtual_create_flags(const struct gpu_device *gpu, size_t bytes, physical_handle *handle);
/* A new handle to the piece that is mapped at `address`, and the bounds of that mapping. */
ncclResult_t runtime_virtual_retain(const struct gpu_device *gpu, void *address, physical_handle *handle, void **base,
                                    size_t *bytes);
void runtime_virtual_release(const struct gpu_device *gpu, physical_handle handle);
/* The caller closes the descriptor, on both sides. */
ncclResult_t runtime_virtual_export(const struct gpu_device *gpu, physical_handle handle, int *descriptor);
ncclResult_t runtime_virtual_import(const struct gpu_device *gpu, int descriptor, physical_handle *handle);
/* Maps a whole piece, readable and writable by this GPU. */
ncclResult_t runtime_virtual_map(const struct gpu_device *gpu, void *address, size_t bytes, physical_handle handle);
ncclResult_t runtime_virtual_allow(const struct gpu_device *gpu, void *address, size_t bytes, int peer_ordinal);
void runtime_virtual_unmap(const struct gpu_device *gpu, void *address, size_t bytes);

/* Streams and events. */

struct stream_value {
    /* The waits have the numbers that both vendors give them. AT_LEAST is cyclic on NVIDIA only. */
    enum { VALUE_WAIT_AT_LEAST, VALUE_WAIT_EQUAL, VALUE_WAIT_ANY_BIT, VALUE_WRITE } action;
    uint64_t value;
    void *device_address;
    bool wide; /* the word has 64 bits, not 32 */
};

/* The stream does not synchronise with the NULL stream. */
ncclResult_t runtime_stream_create(const struct gpu_device *gpu, void **stream);
/* AMD only. Bit i of the mask lets the stream's kernels use processor i. */
ncclResult_t runtime_stream_create_masked(const struct gpu_device *gpu, const uint32_t *mask, unsigned words,
                                          void **stream);
void runtime_stream_destroy(const struct gpu_device *gpu, void *stream);
ncclResult_t runtime_stream_synchronize(const struct gpu_device *gpu, void *stream);
/* ncclInProgress while work remains, as for runtime_event_query. */
ncclResult_t runtime_stream_query(const struct gpu_device *gpu, void *stream);
/* Any number, done in order. */
ncclResult_t runtime_stream_values(const struct gpu_device *gpu, void *stream, const struct stream_value *values,
                                   size_t count);
/* `function` makes no GPU call. */
ncclResult_t runtime_stream_call(const struct gpu_device *gpu, void *stream, void (*function)(void *), void *argument);

ncclResult_t runtime_event_create(const struct gpu_device *gpu, bool timed, void **event);
void runtime_event_destroy(const struct gpu_device *gpu, void *event);
/* `external` is for a capturing stream only: each replay then records, or waits for, the real event. */
ncclResult_t runtime_event_record(const struct gpu_device *gpu, void *event, void *stream, bool external);
ncclResult_t runtime_event_wait(const struct gpu_device *gpu, void *event, void *stream, bool external);
ncclResult_t runtime_event_query(const struct gpu_device *gpu, void *event);
ncclResult_t runtime_event_synchronize(const struct gpu_device *gpu, void *event);
ncclResult_t runtime_event_elapsed(const struct gpu_device *gpu, void *start, void *end, float *milliseconds);

/* Graphs. */

struct capture {
    void *graph; /* NULL if the stream is not capturing */
    uint64_t id; /* never reused in this process */
};

/* A graph's record of an event. It starts as zeros. */
struct trail {
    void *record, *after;
};

enum capture_mode { CAPTURE_GLOBAL, CAPTURE_THREAD_LOCAL, CAPTURE_RELAXED };

ncclResult_t runtime_capture_info(const struct gpu_device *gpu, void *stream, struct capture *capture);
/* Has each replay record the real event after the launch that the stream has just captured. Calling it again moves the
 * record, and later work does not wait for it, where the vendor allows. */
ncclResult_t runtime_event_trail(const struct gpu_device *gpu, void *event, void *stream, struct trail *trail);
/* Sets this thread's mode and returns the old one. While anyone captures, only a relaxed thread may allocate, free,
 * query and synchronise. Needs no current GPU. */
enum capture_mode runtime_swap_capture_mode(const struct gpu_device *gpu, enum capture_mode mode);
/* Calls `release`, on any thread, once the graph and all made from it are gone. `release` makes no GPU call.
 * If this fails, it is never called. */
ncclResult_t runtime_graph_attach(const struct gpu_device *gpu, void *graph, void (*release)(void *), void *argument);

ncclResult_t runtime_capture_begin(const struct gpu_device *gpu, void *stream, enum capture_mode mode);
/* Gives the graph ready to launch. */
ncclResult_t runtime_capture_end(const struct gpu_device *gpu, void *stream, void **executable);
ncclResult_t runtime_graph_launch(const struct gpu_device *gpu, void *executable, void *stream);
void runtime_graph_destroy(const struct gpu_device *gpu, void *executable);
