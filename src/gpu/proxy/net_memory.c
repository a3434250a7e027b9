#include "base/log.h"
#include "bootstrap/network.h"
#include "gpu/rank.h"
#include "topo/pair.h"
#include <stdatomic.h>

/* The drivers pack smaller allocations together, and only whole pages can be exported. */
static const size_t GPU_PAGE = 2 * MIB;

struct net_slots {
    struct net_slots *next;
    struct link_memory memory;
};

/* What a rank makes of its own GPU and adapter. */
enum outlook { STAYS_PINNED, COMPLAINS, TRIES_GPUDIRECT };

static void complain(const struct team *team, const char *cause)
{
    static atomic_flag told = ATOMIC_FLAG_INIT;
    char who[RANK_TEXT_BYTES];
    if (!atomic_flag_test_and_set(&told))
        log_notice("%s passes GPU data through host memory on its way to the network, which is slower: %s. "
                   "NCCL_NET_GDR_LEVEL=LOC accepts that path",
                   team_describe(team, team->rank, who), cause);
}

static ncclResult_t add(struct gpu_rank *rank, char *start, size_t bytes, enum device_kind device, int dma_buf,
                        struct link_memory **memory)
{
    struct net_memory *net = &rank->fifos.net;
    struct net_slots *slots = TRY_ALLOC(malloc(sizeof *slots), "a record of a FIFO's slots");
    *slots = (struct net_slots){net->slots, {start, bytes, device, dma_buf}};
    *memory = &(net->slots = slots)->memory;
    return ncclSuccess;
}

/* What cannot be registered is kept until the end all the same, since freeing it would wait for the whole GPU. */
static ncclResult_t add_on_gpu(struct gpu_rank *rank, size_t bytes, struct link_memory **memory)
{
    const struct adapter_facts *adapters = network_adapters(rank->team);
    bytes = round_up(bytes, GPU_PAGE);
    if (rank->fifos.net.gpu_bytes + bytes > rank->team->settings.gpu_staging)
        return fail(ncclSystemError,
                    "its FIFOs to other hosts do not all fit in TUTTI_GPU_STAGING, which you can raise");
    GPU_VISIT(&rank->gpu);
    TRY(visit.result);
    TRY(add(rank, NULL, bytes, rank->gpu.kind, -1, memory));
    struct link_memory *made = *memory;
    TRY(runtime_alloc(&rank->gpu, MEMORY_FLAGS, bytes, (void **)&made->start));
    rank->fifos.net.gpu_bytes += bytes;
    made->dma_buf = adapters->takes_dma_buf ? runtime_dma_buf(&rank->gpu, made->start, bytes) : -1;
    if (made->dma_buf < 0 && !adapters->takes_gpu_memory)
        return fail(ncclSystemError, "the adapter needs a DMA-BUF, and the GPU's driver gives none. Use a driver that "
                                     "does, or load its peer memory module");
    return network_register(rank->team, made);
}

struct link_memory *net_memory_on_gpu(struct gpu_rank *rank, bool sends, size_t bytes)
{
    struct net_memory *net = &rank->fifos.net;
    struct link_memory *memory = NULL;
    if (!net->on_gpu[sends])
        return NULL;
    if (add_on_gpu(rank, bytes, &memory) == ncclSuccess)
        return memory;
    complain(rank->team, error_text());
    net->on_gpu[false] = net->on_gpu[true] = false;
    return NULL;
}

/* What cannot be registered ahead, UCX registers piece by piece. */
ncclResult_t net_memory_pinned(struct gpu_rank *rank, char *start, size_t bytes, struct link_memory **memory)
{
    TRY(add(rank, start, bytes, DEVICE_HOST, -1, memory));
    (void)network_register(rank->team, *memory);
    return ncclSuccess;
}

/* A GPU with an HDP would need that flushed around each transfer. */
static enum outlook examine(const struct gpu_rank *rank, const struct adapter_facts *adapters, const char **cause)
{
    const struct settings *settings = &rank->team->settings;
    bool is_able = adapters->takes_gpu_memory || adapters->takes_dma_buf;
    if (gpudirect_is_disabled(settings) || settings->checksum || rank->properties.incoherent)
        return STAYS_PINNED;
    if (!gpudirect_reaches(settings, adapters->distance)) {
        *cause =
            "the distance between its GPU and its adapter is unknown. Install hwloc 2, or set NCCL_NET_GDR_LEVEL=SYS";
        return is_able && adapters->distance == DISTANCE_UNKNOWN ? COMPLAINS : STAYS_PINNED;
    }
    *cause = network_heals_over_tcp(rank->team)
                 ? "a UCX link that may go on over TCP cannot use GPU memory. TUTTI_HEAL=0 allows GPUDirect RDMA"
                 : "the network takes no GPU memory. That needs DMA-BUF or the GPU's peer memory module, and a plug-in "
                   "or UCX 1.19 built for this GPU";
    return is_able ? TRIES_GPUDIRECT : COMPLAINS;
}

static ncclResult_t copy(void *context, void *to, const void *from, size_t bytes)
{
    const struct gpu_rank *rank = context;
    return runtime_copy(&rank->gpu, to, from, bytes, rank->stream)
               ?: runtime_stream_synchronize(&rank->gpu, rank->stream);
}

/* Only real data shows that an adapter reaches a GPU: PCIe ACS or the IOMMU may be in the way. */
static ncclResult_t try_gpudirect(struct gpu_rank *rank, struct trial_memory *trial)
{
    for (int sends = 0; sends < 2; sends++) {
        struct pinned_range range = {.bytes = TRIAL_MEMORY_BYTES};
        if (rank->fifos.net.on_gpu[sends])
            continue;
        TRY(pinned_add(&rank->pinned, &rank->gpu, &range));
        TRY(net_memory_pinned(rank, range.host, range.bytes, &trial->memory[sends]));
    }
    return network_try_gpudirect(rank->team, trial, &rank->fifos.net.uses_gpudirect);
}

static ncclResult_t agree(struct gpu_rank *rank, const struct adapter_facts *adapters, uint8_t *outlooks)
{
    struct team *team = rank->team;
    struct net_memory *net = &rank->fifos.net;
    struct trial_memory trial = {.copy = copy, .context = rank};
    const char *cause = "";
    uint8_t own = examine(rank, adapters, &cause);
    for (int sends = 0; sends < 2 && own == TRIES_GPUDIRECT; sends++) {
        if (add_on_gpu(rank, TRIAL_MEMORY_BYTES, &trial.memory[sends]) != ncclSuccess) {
            own = COMPLAINS;
            cause = error_text();
        }
    }
    TRY(bootstrap_allgather(team, &own, outlooks, sizeof own));
    if (memchr(outlooks, COMPLAINS, team->nranks) == &outlooks[team->rank])
        complain(team, cause);
    net->on_gpu[true] = own == TRIES_GPUDIRECT;
    net->on_gpu[false] = own == TRIES_GPUDIRECT && (adapters->flushes || rank->properties.orders_rdma_writes);
    if (memchr(outlooks, TRIES_GPUDIRECT, team->nranks))
        TRY(try_gpudirect(rank, &trial));
    if (!net->uses_gpudirect)
        net->on_gpu[false] = net->on_gpu[true] = false;
    log_info(LOG_NET, "rank %d sends from %s memory and receives into %s memory; its adapter's distance is %s",
             team->rank, net->on_gpu[true] ? "GPU" : "pinned", net->on_gpu[false] ? "GPU" : "pinned",
             distance_name(rank->gpu.kind, adapters->distance));
    return ncclSuccess;
}

ncclResult_t net_memory_open(struct gpu_rank *rank)
{
    const struct adapter_facts *adapters = network_adapters(rank->team);
    if (!adapters)
        return ncclSuccess;
    uint8_t *outlooks = TRY_ALLOC(malloc(rank->team->nranks), "a table");
    ncclResult_t result = agree(rank, adapters, outlooks);
    free(outlooks);
    return result;
}

void net_memory_stop(struct gpu_rank *rank)
{
    for (struct net_slots *slots = rank->fifos.net.slots; slots; slots = slots->next)
        network_deregister(rank->team, &slots->memory);
}

bool net_memory_is_lent(const struct net_memory *net)
{
    const struct net_slots *slots = net->slots;
    while (slots && !slots->memory.loans)
        slots = slots->next;
    return slots;
}

void net_memory_close(struct gpu_rank *rank)
{
    for (struct net_slots *slots; (slots = rank->fifos.net.slots); free(slots)) {
        const struct link_memory *memory = &slots->memory;
        rank->fifos.net.slots = slots->next;
        if (memory->dma_buf >= 0)
            close(memory->dma_buf);
        if (memory->device != DEVICE_HOST)
            runtime_free(&rank->gpu, MEMORY_FLAGS, memory->start);
        else if (memory->is_abandoned)
            pinned_keep_addresses(&rank->pinned, memory->start);
    }
}
