/* NVIDIA's driver API, from CUDA 11.7. The numbers and structures are those of cuda.h. */
#include "base/log.h"
#include "gpu/driver/driver.h"

struct memory_operation {
    int operation;
    void *address;
    uint64_t value;
    unsigned flags;
    uint64_t reserved[2];
};

static struct {
    ENTRY(error_string, int status, const char **text);
    ENTRY(attribute, int *value, int attribute, int ordinal);
    ENTRY(pair_attribute, int *value, int attribute, int ordinal, int peer);
    ENTRY(load_module, void **module, const void *image, unsigned count, int *options, void **values);
    ENTRY(link_create, unsigned count, int *options, void **values, void **link);
    ENTRY(link_add, void *link, int type, const void *data, size_t bytes, const char *name, unsigned count,
          int *options, void **values);
    ENTRY(link_complete, void *link, void **code, size_t *bytes);
    ENTRY(link_destroy, void *link);
    ENTRY(pointer_attributes, unsigned count, int *attributes, void **values, const void *pointer);
    ENTRY(batch, void *stream, unsigned count, struct memory_operation *operations, unsigned flags);
    ENTRY(add_record_node, void **node, void *graph, void **after, size_t count, void *event);
    ENTRY(add_edges, void *graph, void **from, void **to, size_t count);
    ENTRY(remove_edges, void *graph, void **from, void **to, size_t count);
} cuda = {
    .error_string = {"cuGetErrorString"},
    .attribute = {"cuDeviceGetAttribute"},
    .pair_attribute = {"cuDeviceGetP2PAttribute"},
    .load_module = {"cuModuleLoadDataEx"},
    .link_create = {"cuLinkCreate_v2"},
    .link_add = {"cuLinkAddData_v2"},
    .link_complete = {"cuLinkComplete"},
    .link_destroy = {"cuLinkDestroy"},
    .pointer_attributes = {"cuPointerGetAttributes"},
    .batch = {"cuStreamBatchMemOp_v2"},
    .add_record_node = {"cuGraphAddEventRecordNode"},
    .add_edges = {"cuGraphAddDependencies"},
    .remove_edges = {"cuGraphRemoveDependencies"},
};

static void prepare(void *library)
{
    driver_resolve(library, &cuda, sizeof cuda);
}

static const char *explain(int status)
{
    const char *text = NULL;
    return INVOKE(cuda.error_string, status, &text) == 0 ? text : "unknown error";
}

static int describe(struct gpu_properties *properties, int ordinal)
{
    enum { WARP_SIZE = 10, PROCESSORS = 16, MAJOR = 75, MINOR = 76, VIRTUAL_MEMORY = 102, DESCRIPTORS = 103 };
    enum { HOST_ATOMICS = 86, RDMA_ORDERING = 118, ORDERED_FOR_OWNER = 100, MPS_ENABLED = 133 };
    int major = 0, minor = 0, virtual_memory = 0, descriptors = 0;
    TRY_STATUS(INVOKE(cuda.attribute, &properties->wave_lanes, WARP_SIZE, ordinal));
    TRY_STATUS(INVOKE(cuda.attribute, &properties->processors, PROCESSORS, ordinal));
    TRY_STATUS(INVOKE(cuda.attribute, &major, MAJOR, ordinal));
    TRY_STATUS(INVOKE(cuda.attribute, &minor, MINOR, ordinal));
    TRY_STATUS(INVOKE(cuda.attribute, &virtual_memory, VIRTUAL_MEMORY, ordinal));
    TRY_STATUS(INVOKE(cuda.attribute, &descriptors, DESCRIPTORS, ordinal));
    snprintf(properties->architecture, sizeof properties->architecture, "sm_%d%d", major, minor);
    properties->virtual_memory = properties->virtual_flags = properties->virtual_retain = virtual_memory && descriptors;
    /* Drivers before CUDA 12.3 do not know this attribute. */
    int mps = 0;
    properties->concurrent_processes = INVOKE(cuda.attribute, &mps, MPS_ENABLED, ordinal) == 0 && mps;
    /* Where NVLink joins the GPU to the host, as its atomics show, a flag from there may overtake data on PCIe. */
    int ordering = 0, host_atomics = 0;
    properties->orders_rdma_writes = INVOKE(cuda.attribute, &ordering, RDMA_ORDERING, ordinal) == 0 &&
                                     INVOKE(cuda.attribute, &host_atomics, HOST_ATOMICS, ordinal) == 0 &&
                                     ordering >= ORDERED_FOR_OWNER && !host_atomics;
    properties->stream_values = properties->captures_stream_values = cuda.batch.call != NULL;
    return 0;
}

/* PCIe does not carry all of CUDA's atomic operations, and NVLink does. */
static int are_linked(int *linked, int ordinal, int peer)
{
    enum { NATIVE_ATOMICS = 3 };
    return INVOKE(cuda.pair_attribute, linked, NATIVE_ATOMICS, ordinal, peer);
}

static int has_fabric_handles(int *has, int ordinal)
{
    enum { FABRIC_HANDLES = 128 };
    return INVOKE(cuda.attribute, has, FABRIC_HANDLES, ordinal);
}

/* Only through the linker can several threads compile at once. */
static int link_and_load(void **module, const char *ptx, unsigned count, int *options, void **values)
{
    enum { INPUT_PTX = 1 };
    void *link = NULL, *code = NULL;
    size_t bytes;
    TRY_STATUS(INVOKE(cuda.link_create, count, options, values, &link));
    int status = INVOKE(cuda.link_add, link, INPUT_PTX, ptx, strlen(ptx) + 1, "tutti", 0, NULL, NULL);
    if (!status)
        status = INVOKE(cuda.link_complete, link, &code, &bytes);
    if (!status)
        status = INVOKE(cuda.load_module, module, code, 0, NULL, NULL);
    (void)INVOKE(cuda.link_destroy, link);
    return status;
}

/* C has no way to give a kernel launch bounds. With fewer than 80 registers a thread, the data loops spill. */
static int load_module(void **module, const void *image)
{
    enum { MAX_REGISTERS = 0, ERROR_LOG = 5, ERROR_LOG_BYTES = 6 };
    char log[1024] = "";
    int options[] = {MAX_REGISTERS, ERROR_LOG, ERROR_LOG_BYTES};
    void *values[] = {(void *)80, log, (void *)(sizeof log - 1)};
    int status = link_and_load(module, image, COUNT_OF(options), options, values);
    if (status)
        log_notice("the driver cannot compile kernels for this GPU, which must be sm_70 or newer. %s", log);
    return status;
}

static int pointer_info(struct pointer_info *info, const void *pointer)
{
    enum { TYPE = 2, DEVICE_ADDRESS = 3, ID = 7, MANAGED = 8, ORDINAL = 9, IPC_CAPABLE = 10, BASE = 11, BYTES = 12 };
    enum { TYPE_UNKNOWN, TYPE_HOST };
    unsigned type = TYPE_UNKNOWN, managed = 0, ipc_capable = 0;
    int attributes[] = {TYPE, DEVICE_ADDRESS, ID, MANAGED, ORDINAL, IPC_CAPABLE, BASE, BYTES};
    void *values[] = {&type,          &info->device_address, &info->id,   &managed,
                      &info->ordinal, &ipc_capable,          &info->base, &info->bytes};
    TRY_STATUS(INVOKE(cuda.pointer_attributes, COUNT_OF(attributes), attributes, values, pointer));
    if (type == TYPE_UNKNOWN)
        *info = (struct pointer_info){.kind = MEMORY_PAGEABLE};
    else
        info->kind = managed ? MEMORY_MANAGED : type == TYPE_HOST ? MEMORY_PINNED : MEMORY_DEVICE;
    info->exportable = info->kind == MEMORY_DEVICE && ipc_capable;
    return 0;
}

static int stream_values(void *stream, const struct stream_value *values, size_t count)
{
    enum { WAIT_32 = 1, WRITE_32 = 2, WAIT_64 = 4, WRITE_64 = 5, LARGEST_BATCH = 255 };
    struct memory_operation batch[LARGEST_BATCH];
    for (size_t done = 0; done < count; done += LARGEST_BATCH) {
        unsigned size = MIN(count - done, LARGEST_BATCH);
        for (unsigned i = 0; i < size; i++) {
            const struct stream_value *value = &values[done + i];
            bool writes = value->action == VALUE_WRITE;
            batch[i] = (struct memory_operation){
                .operation = value->wide ? (writes ? WRITE_64 : WAIT_64) : (writes ? WRITE_32 : WAIT_32),
                .address = value->device_address,
                .value = value->wide ? value->value : (uint32_t)value->value,
                .flags = writes ? 0 : value->action,
            };
        }
        TRY_STATUS(INVOKE(cuda.batch, stream, size, batch, 0));
    }
    return 0;
}

static int event_trail(void *event, void *stream, struct trail *trail)
{
    int capturing = 0;
    void *graph = NULL, **last = NULL, *before = trail->after;
    size_t count = 0;
    TRY_STATUS(INVOKE(cuda_driver.entries.capture_info, stream, &capturing, NULL, &graph, &last, &count));
    TRY_STATUS(capturing && count == 1 ? 0 : STATUS_NOT_SUPPORTED);
    trail->after = *last;
    if (!trail->record)
        return INVOKE(cuda.add_record_node, &trail->record, graph, &trail->after, 1, event);
    /* A graph that allocates memory refuses this, and the spare edge then only costs time. */
    INVOKE(cuda.remove_edges, graph, &before, &trail->record, 1);
    return INVOKE(cuda.add_edges, graph, &trail->after, &trail->record, 1);
}

struct driver cuda_driver = {
    .vendor = "CUDA",
    .libraries = {"libcuda.so.1"},
    .prepare = prepare,
    .explain = explain,
    .entries =
        {
#define DRIVER_ENTRY(field, cuda_name, hip_name, ...) .field.name = cuda_name,
#include "gpu/driver/entries.h"
            .describe.call = describe,
            .are_linked.call = are_linked,
            .has_fabric_handles.call = has_fabric_handles,
            .load_module.call = load_module,
            .pointer_info.call = pointer_info,
            .stream_values.call = stream_values,
            .event_trail.call = event_trail,
        },
};
