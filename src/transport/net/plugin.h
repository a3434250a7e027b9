/* NCCL's and RCCL's net plug-ins, versions 8 to 12. A process starts each once, and its communicators share it. */
#pragma once

#include "base/gpu_context.h"
#include "base/settings.h"
#include "transport/link.h"
#include "transport/net/adapters.h"
#include "transport/shm/doorbell.h"

enum { PLUGIN_HANDLE_BYTES = 128 };
enum { PLUGIN_HOST_MEMORY = 1, PLUGIN_GPU_MEMORY = 2, PLUGIN_DMA_BUF = 4 };

/* The start of what a plug-in exports as ncclNetPlugin_vN. A member of a union serves from the version in its name. */
struct plugin_table {
    const char *name;
    union {
        ncclResult_t (*v8)(void *logger);
        ncclResult_t (*v10)(void *logger, void *profiler);
        ncclResult_t (*v11)(void **context, uint64_t job, int *traffic_class, void *logger, void *profiler);
    } init;
    ncclResult_t (*count_devices)(int *count);
    ncclResult_t (*describe_device)(int device, void *properties);
    union {
        ncclResult_t (*v8)(int device, void *handle, void **listener);
        ncclResult_t (*v11)(void *context, int device, void *handle, void **listener);
    } listen;
    union {
        ncclResult_t (*v8)(int device, void *handle, void **connection, void **offload);
        ncclResult_t (*v10)(int device, int *traffic_class, void *handle, void **connection, void **offload);
        ncclResult_t (*v11)(void *context, int device, void *handle, void **connection, void **offload);
    } connect;
    ncclResult_t (*accept)(void *listener, void **connection, void **offload);
    ncclResult_t (*register_memory)(void *connection, void *start, size_t bytes, int kind, void **key);
    ncclResult_t (*register_dma_buf)(void *connection, void *start, size_t bytes, int kind, uint64_t offset, int fd,
                                     void **key);
    ncclResult_t (*deregister_memory)(void *connection, void *key);
    union {
        ncclResult_t (*v8)(void *connection, void *start, int bytes, int tag, void *key, void **request);
        ncclResult_t (*v9)(void *connection, void *start, size_t bytes, int tag, void *key, void **request);
        ncclResult_t (*v10)(void *connection, void *start, size_t bytes, int tag, void *key, void *event,
                            void **request);
    } send;
    union {
        ncclResult_t (*v8)(void *connection, int count, void **starts, int *bytes, int *tags, void **keys,
                           void **request);
        ncclResult_t (*v9)(void *connection, int count, void **starts, size_t *bytes, int *tags, void **keys,
                           void **request);
        ncclResult_t (*v10)(void *connection, int count, void **starts, size_t *bytes, int *tags, void **keys,
                            void **events, void **request);
    } recv;
    ncclResult_t (*flush)(void *connection, int count, void **starts, int *bytes, void **keys, void **request);
    ncclResult_t (*test)(void *request, int *done, int *bytes);
    ncclResult_t (*close_send)(void *connection), (*close_recv)(void *connection), (*close_listener)(void *listener);
};

struct plugin {
    const struct plugin_table *table;
    int version, ndevices; /* no devices if it has declined */
    void *context;
    struct plugin *next;
};

/* The first plug-in of NCCL_NET_PLUGIN that starts and, if `name` is given, has that name. It sets no error: `why` says
 * why it returns NULL. */
enum { PLUGIN_WHY_BYTES = 1024 };
const struct plugin *plugin_find(const struct settings *settings, bool is_rccl, const char *name, uint64_t job,
                                 char why[PLUGIN_WHY_BYTES]);
/* Returns the nearest device, or the user's own among several that are equally near. */
int plugin_choose_device(const struct plugin *plugin, struct adapter_user user, struct adapter_facts *facts);

/* What differs between versions. Those that give a connection or a request may succeed with NULL, to be called again.
 */
ncclResult_t plugin_listen(const struct plugin *plugin, int device, void *handle, void **listener);
ncclResult_t plugin_connect(const struct plugin *plugin, int device, void *handle, void **connection);
ncclResult_t plugin_post(const struct plugin *plugin, bool sending, void *connection, void *start, size_t bytes,
                         void *key, void **request);

/* Takes over `side`, even if it fails: a link to the same peer, which carries the handles and shows when the peer has
 * gone. `doorbell` rings when the link has moved in the background. */
ncclResult_t plugin_link_open(const struct plugin *plugin, int device, struct gpu_context gpu, struct link *side,
                              const struct doorbell *doorbell, struct link **link);
