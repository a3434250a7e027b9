/* Streams and kernels wait for these copies. A driver call that waits for the whole GPU, such as cudaFree, holds up the
 * other calls of its context, so the copies have a context of their own. Closing that, or unpinning a buffer, would
 * itself wait for the GPU, so both last as long as the process. */
#include "gpu/copier.h"
#include "base/log.h"
#include "gpu/driver/visit.h"

struct spare_buffer {
    struct spare_buffer *next;
};

struct gpu_copier {
    struct rma_copier methods;
    struct gpu_copier *next;
    enum device_kind kind;
    int ordinal;
    pthread_mutex_t lock; /* guards the rest, of which only the spares change once there is a stream */
    struct gpu_device gpu;
    void *stream;
    struct spare_buffer *spares;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct gpu_copier *copiers;

static ncclResult_t open_copier(struct gpu_copier *copier)
{
    if (copier->stream)
        return ncclSuccess;
    if (runtime_context_create(&copier->gpu) != ncclSuccess)
        log_notice(
            "puts between hosts share the application's GPU context, since no other can be had (%s). Do not free "
            "GPU memory or load a kernel while a stream waits for one",
            error_text());
    GPU_VISIT(&copier->gpu);
    return visit.result ?: runtime_stream_create(visit.gpu, &copier->stream);
}

static ncclResult_t take_buffer(struct rma_copier *methods, char **buffer)
{
    struct gpu_copier *copier = (struct gpu_copier *)methods;
    LOCK_GUARD(&copier->lock);
    TRY(open_copier(copier));
    if ((*buffer = (char *)copier->spares)) {
        copier->spares = copier->spares->next;
        return ncclSuccess;
    }
    GPU_VISIT(&copier->gpu);
    return visit.result ?: runtime_alloc(visit.gpu, MEMORY_PINNED, RMA_BATCH_BYTES, (void **)buffer);
}

static void return_buffer(struct rma_copier *methods, char *buffer)
{
    struct gpu_copier *copier = (struct gpu_copier *)methods;
    struct spare_buffer *spare = (struct spare_buffer *)buffer;
    LOCK_GUARD(&copier->lock);
    spare->next = copier->spares;
    copier->spares = spare;
}

static ncclResult_t start_copy(struct rma_copier *methods, void *to, const void *from, size_t bytes)
{
    const struct gpu_copier *copier = (struct gpu_copier *)methods;
    GPU_VISIT(&copier->gpu);
    return visit.result ?: runtime_copy(visit.gpu, to, from, bytes, copier->stream);
}

static ncclResult_t await_stream(struct rma_copier *methods)
{
    const struct gpu_copier *copier = (struct gpu_copier *)methods;
    GPU_VISIT(&copier->gpu);
    return visit.result ?: runtime_stream_synchronize(visit.gpu, copier->stream);
}

ncclResult_t gpu_copier(const struct gpu_device *gpu, struct rma_copier **found)
{
    LOCK_GUARD(&lock);
    struct gpu_copier *copier = copiers;
    while (copier && (copier->kind != gpu->kind || copier->ordinal != gpu->ordinal))
        copier = copier->next;
    if (!copier) {
        copier = TRY_ALLOC(malloc(sizeof *copier), "a GPU's copier");
        *copier = (struct gpu_copier){{take_buffer, return_buffer, start_copy, await_stream},
                                      copiers,
                                      gpu->kind,
                                      gpu->ordinal,
                                      PTHREAD_MUTEX_INITIALIZER,
                                      *gpu};
        copiers = copier;
    }
    *found = &copier->methods;
    return ncclSuccess;
}
