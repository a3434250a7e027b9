#include "transport/net/plugin.h"
#include "base/log.h"
#include "base/util.h"
#include <dlfcn.h>
#include <stdarg.h>

enum { OLDEST_VERSION = 8, NEWEST_VERSION = 12, NCCL_LOG_WARN = 2, NO_TRAFFIC_CLASS = -1 };

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct plugin *plugins;

__attribute__((format(printf, 5, 6))) static void log_for_plugin(int level, unsigned long topics, const char *file,
                                                                 int line, const char *format, ...)
{
    (void)topics, (void)file, (void)line;
    if (level != NCCL_LOG_WARN && !(log_topics & LOG_NET))
        return;
    char text[ERROR_TEXT_BYTES];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    (level == NCCL_LOG_WARN ? log_warn : log_write_info)("%s", text);
}

static ncclResult_t ignore_event(void **event, int kind, void *parent, int64_t plugin, void *details)
{
    (void)event, (void)kind, (void)parent, (void)plugin, (void)details;
    return ncclSuccess;
}

/* The start of what every version says of a device, and room for the rest. */
struct device_description {
    const char *name, *path;
    uint64_t guid;
    int memory_kinds, rest[64];
};

static struct device_description describe(const struct plugin *plugin, int device)
{
    struct device_description description = {0};
    return plugin->table->describe_device(device, &description) == ncclSuccess ? description
                                                                               : (struct device_description){0};
}

/* A device that leaves part of its work to NCCL's kernels is of no use. */
static bool serves_host_memory(const struct plugin *plugin, int device)
{
    struct device_description description = describe(plugin, device);
    int offload_at = plugin->version >= 9 ? 7 : 6;
    return (description.memory_kinds & PLUGIN_HOST_MEMORY) && !description.rest[offload_at];
}

/* The table is not copied, since some plug-ins rewrite it as they start. */
static int start_up(struct plugin *plugin, uint64_t job)
{
    static int traffic_class = NO_TRAFFIC_CLASS;
    const struct plugin_table *table = plugin->table;
    ncclResult_t result = plugin->version >= 11
                              ? table->init.v11(&plugin->context, job, &traffic_class, log_for_plugin, ignore_event)
                          : plugin->version == 10 ? table->init.v10(log_for_plugin, ignore_event)
                                                  : table->init.v8(log_for_plugin);
    int count = 0, usable = 0;
    if (result != ncclSuccess || table->count_devices(&count) != ncclSuccess)
        return 0;
    while (usable < MIN(count, MOST_ADAPTERS) && serves_host_memory(plugin, usable))
        usable++;
    return usable;
}

static const struct plugin *load(const char *word, const char *prefix, uint64_t job, char why[PLUGIN_WHY_BYTES])
{
    char file[2 * sizeof(setting_TEXT)], symbol[32];
    snprintf(file, sizeof file, "%s-%s.so", prefix, word);
    void *library = dlopen(word, RTLD_NOW);
    if (!library)
        snprintf(why, PLUGIN_WHY_BYTES, "%s", dlerror());
    if (!library && !strchr(word, '/') && !strstr(word, ".so") && !(library = dlopen(file, RTLD_NOW)))
        snprintf(why, PLUGIN_WHY_BYTES, "%s", dlerror());
    struct plugin found = {.version = NEWEST_VERSION + 1, .next = plugins};
    while (library && !found.table && --found.version >= OLDEST_VERSION) {
        snprintf(symbol, sizeof symbol, "ncclNetPlugin_v%d", found.version);
        found.table = dlsym(library, symbol);
    }
    if (library)
        snprintf(why, PLUGIN_WHY_BYTES, found.table ? "%s has declined" : "%s is no net plug-in of versions 8 to 12",
                 word);
    struct plugin *plugin = plugins;
    while (plugin && plugin->table != found.table)
        plugin = plugin->next;
    if (!plugin && found.table && (plugin = malloc(sizeof *plugin))) {
        *(plugins = plugin) = found;
        plugin->ndevices = start_up(plugin, job);
        log_info(LOG_NET, "the net plug-in %s is of version %d, and has %d devices", word, plugin->version,
                 plugin->ndevices);
    }
    return plugin && plugin->ndevices ? plugin : NULL;
}

const struct plugin *plugin_find(const struct settings *settings, bool is_rccl, const char *name, uint64_t job,
                                 char why[PLUGIN_WHY_BYTES])
{
    const char *prefix = is_rccl ? "librccl-net" : "libnccl-net";
    setting_TEXT list;
    memcpy(list, settings->net_plugin, sizeof list);
    if (!list[0])
        snprintf(list, sizeof list, "%s.so", prefix);
    snprintf(why, PLUGIN_WHY_BYTES, "NCCL_NET_PLUGIN is \"%s\"", list);
    if (strcasecmp(list, "none") == 0)
        return NULL;
    LOCK_GUARD(&lock);
    for (char *rest, *word = strtok_r(list, ",", &rest); word; word = strtok_r(NULL, ",", &rest)) {
        const struct plugin *plugin = load(word, prefix, job, why);
        if (plugin && (!name || strcasecmp(name, plugin->table->name) == 0))
            return plugin;
        if (plugin)
            snprintf(why, PLUGIN_WHY_BYTES, "%s is called \"%s\", not \"%s\"", word, plugin->table->name, name);
    }
    return NULL;
}

int plugin_choose_device(const struct plugin *plugin, struct adapter_user user, struct adapter_facts *facts)
{
    enum distance distances[MOST_ADAPTERS] = {0};
    for (int device = 0; device < plugin->ndevices; device++)
        distances[device] = adapter_distance(describe(plugin, device).path, user.gpu);
    int device = 0;
    adapters_share(distances, plugin->ndevices, user, 1, &device);
    struct device_description description = describe(plugin, device);
    log_info(LOG_NET, "local rank %d takes device %d (%s) of the net plug-in", user.local_rank, device,
             description.name ?: "unnamed");
    *facts = (struct adapter_facts){distances[device], description.memory_kinds & PLUGIN_GPU_MEMORY,
                                    description.memory_kinds & PLUGIN_DMA_BUF && plugin->table->register_dma_buf,
                                    plugin->table->flush};
    return device;
}

ncclResult_t plugin_listen(const struct plugin *plugin, int device, void *handle, void **listener)
{
    return plugin->version >= 11 ? plugin->table->listen.v11(plugin->context, device, handle, listener)
                                 : plugin->table->listen.v8(device, handle, listener);
}

ncclResult_t plugin_connect(const struct plugin *plugin, int device, void *handle, void **connection)
{
    void *offload = NULL;
    if (plugin->version >= 11)
        return plugin->table->connect.v11(plugin->context, device, handle, connection, &offload);
    if (plugin->version == 10)
        return plugin->table->connect.v10(device, &(int){NO_TRAFFIC_CLASS}, handle, connection, &offload);
    return plugin->table->connect.v8(device, handle, connection, &offload);
}

ncclResult_t plugin_post(const struct plugin *plugin, bool sending, void *connection, void *start, size_t bytes,
                         void *key, void **request)
{
    const struct plugin_table *table = plugin->table;
    int tag = 0, few_bytes = (int)bytes;
    void *event = NULL;
    *request = NULL;
    if (plugin->version >= 10)
        return sending ? table->send.v10(connection, start, bytes, tag, key, event, request)
                       : table->recv.v10(connection, 1, &start, &bytes, &tag, &key, &event, request);
    if (plugin->version == 9)
        return sending ? table->send.v9(connection, start, bytes, tag, key, request)
                       : table->recv.v9(connection, 1, &start, &bytes, &tag, &key, request);
    return sending ? table->send.v8(connection, start, few_bytes, tag, key, request)
                   : table->recv.v8(connection, 1, &start, &few_bytes, &tag, &key, request);
}
