#include "diag/profiler.h"
#include "base/log.h"
#include "diag/profiler_abi.h"
#include <dlfcn.h>
#include <stdarg.h>

enum { NCCL_LEVEL_WARN = 2 };

/* One for the process, since a plug-in may keep its address and write it later. */
static int wanted_events;

static bool is_wanted(int types)
{
    return __atomic_load_n(&wanted_events, __ATOMIC_RELAXED) & types;
}

__attribute__((format(printf, 5, 6))) static void
log_for_plugin(int level, __attribute__((unused)) unsigned long topics, __attribute__((unused)) const char *file,
               __attribute__((unused)) int line, const char *format, ...)
{
    char text[ERROR_TEXT_BYTES];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    if (level == NCCL_LEVEL_WARN)
        log_warn("%s", text);
    else
        log_info(LOG_INIT, "%s", text);
}

/* It is never closed, since plug-ins start threads. */
static void *open_library(const char *name)
{
    char file[sizeof(setting_TEXT) + 32];
    snprintf(file, sizeof file, "libnccl-profiler-%s.so", name);
    void *library = dlopen(strcasecmp(name, "STATIC_PLUGIN") == 0 ? NULL : name, RTLD_NOW);
    return library || strchr(name, '/') || strstr(name, ".so") ? library : dlopen(file, RTLD_NOW);
}

/* NULL, or else why the plug-in cannot be used. */
static const char *start_plugin(struct profiler *profiler, const struct team *team)
{
    void *library = open_library(team->settings.profiler_plugin);
    if (!library)
        return dlerror();
    const struct profiler_plugin *v5 = dlsym(library, "ncclProfiler_v5"),
                                 *plugin = v5 ?: dlsym(library, "ncclProfiler_v4");
    if (!plugin)
        return "it has neither ncclProfiler_v5 nor ncclProfiler_v4";
    void *context = NULL;
    if (v5 ? plugin->init_v5(&context, team->job, &wanted_events, team->name, team->nhosts, team->nranks, team->rank,
                             log_for_plugin)
           : plugin->init_v4(&context, &wanted_events, team->name, team->job, team->nhosts, team->nranks, team->rank,
                             log_for_plugin))
        return "its init failed";
    *profiler = (struct profiler){plugin, context, v5 ? 5 : 4, team->rank};
    return NULL;
}

void profiler_open(struct profiler *profiler, const struct team *team)
{
    static atomic_flag has_complained = ATOMIC_FLAG_INIT;
    const char *name = team->settings.profiler_plugin;
    const char *why = *name && strcasecmp(name, "none") != 0 ? start_plugin(profiler, team) : NULL;
    if (why && !atomic_flag_test_and_set(&has_complained))
        log_notice("running without NCCL_PROFILER_PLUGIN=%s: %s", name, why);
}

void profiler_close(struct profiler *profiler)
{
    /* A plug-in that is switched off may succeed at init with no context, and cannot take that back. */
    if (profiler->context)
        profiler->plugin->finalize(profiler->context);
}

/* Plug-ins expect an event's ancestors too, so it is started if any type `below` it is wanted. */
static void *start_event(const struct profiler *profiler, struct profiler_event event, int below)
{
    void *handle = NULL;
    event.rank = profiler->rank;
    if (is_wanted((int)event.type | below) && (event.type < PROFILE_GROUP_API || profiler->version >= 5))
        profiler->plugin->start(profiler->context, &handle, &event);
    return handle;
}

void profiler_stop(const struct profiler *profiler, void *event)
{
    if (event)
        profiler->plugin->stop(event);
}

/* NCCL never says ncclUint8, so plug-ins do not know its size. */
static const char *nccl_type_name(enum element type)
{
    static const char *const names[ELEMENTS] = {"ncclInt8",       "ncclInt8",      "ncclInt32",      "ncclUint32",
                                                "ncclInt64",      "ncclUint64",    "ncclFloat16",    "ncclFloat32",
                                                "ncclFloat64",    "ncclBfloat16",  "ncclFloat8e4m3", "ncclFloat8e5m2",
                                                "ncclFloat8e4m3", "ncclFloat8e5m2"};
    return names[type];
}

void *profiler_start(struct profiler *profiler, const struct call *call, bool timed, bool captured)
{
    if (call->kind >= CALL_BARRIER && !kind_is_transfer(call->kind))
        return NULL;
    if (!profiler->in_group) {
        int calls = PROFILE_COLLECTIVE | PROFILE_TRANSFER | PROFILE_KERNEL;
        profiler->group_api =
            start_event(profiler, (struct profiler_event){PROFILE_GROUP_API, .group_api = {captured, 1}},
                        calls | PROFILE_GROUP | PROFILE_COLLECTIVE_API | PROFILE_TRANSFER_API);
        profiler->group = start_event(profiler, (struct profiler_event){PROFILE_GROUP}, calls);
        profiler->in_group = true;
    }
    const char *function = kind_name(call->kind), *type = nccl_type_name(call->type);
    struct profiler_event api = {.parent = profiler->group_api}, event = {0};
    if (kind_is_transfer(call->kind)) {
        api.type = PROFILE_TRANSFER_API;
        api.transfer_api = (typeof(api.transfer_api)){function, call->count, type, call->stream, captured};
        event.type = PROFILE_TRANSFER;
        event.transfer = (typeof(event.transfer)){
            function,       call->kind == CALL_SEND ? call->send : call->recv, type, call->count, call->peer, timed,
            profiler->group};
    } else {
        api.type = PROFILE_COLLECTIVE_API;
        api.collective_api =
            (typeof(api.collective_api)){function, call->count, type, call->peer, call->stream, captured};
        event.type = PROFILE_COLLECTIVE;
        event.collective = (typeof(event.collective)){profiler->sequences[call->kind]++,
                                                      function,
                                                      call->send,
                                                      call->recv,
                                                      call->count,
                                                      call->peer,
                                                      type,
                                                      timed,
                                                      0,
                                                      "auto",
                                                      "auto",
                                                      profiler->group};
    }
    void *api_event = start_event(profiler, api, (int)event.type | PROFILE_KERNEL);
    profiler_stop(profiler, api_event);
    event.parent = profiler->version >= 5 ? api_event : profiler->group;
    return start_event(profiler, event, PROFILE_KERNEL);
}

void profiler_end_group(struct profiler *profiler)
{
    if (!profiler->in_group)
        return;
    profiler_stop(profiler, profiler->group);
    profiler_stop(profiler, profiler->group_api);
    profiler->in_group = false;
}

void profiler_kernel(const struct profiler *profiler, void *event, uint64_t start_ns, uint64_t end_ns)
{
    void *kernel = start_event(profiler, (struct profiler_event){PROFILE_KERNEL, event, .kernel = {0, start_ns}}, 0);
    if (kernel)
        profiler->plugin->record(kernel, PROFILE_STATE_KERNEL_STOP, &end_ns);
    profiler_stop(profiler, kernel);
}
