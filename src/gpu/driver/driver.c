/* Opens a vendor's library, finds GPUs and loads kernels. */
#include "gpu/driver/driver.h"
#include "base/log.h"
#include "topo/pci.h"

void driver_failed(const struct gpu_device *gpu, const char *name, int status)
{
    const struct driver *driver = driver_of(gpu);
    if (!name) {
        error_set("%s has no such feature", driver->vendor);
        return;
    }
    error_set("%s failed on GPU %d: %s (%s error %d)%s", name, gpu->ordinal, driver->explain(status), driver->vendor,
              status, status == STATUS_NOT_FOUND ? ". The driver may be too old" : "");
}

static void *open_library(const struct driver *driver, int flags)
{
    void *library = NULL;
    for (const char *const *name = driver->libraries; *name && !library; name++)
        library = dlopen(*name, RTLD_LAZY | RTLD_LOCAL | flags);
    return library;
}

static struct vendor {
    struct driver *driver;
    bool tried;
    int devices;
    char why_none[256];
} vendors[] = {[DEVICE_CUDA] = {&cuda_driver}, [DEVICE_HIP] = {&hip_driver}};

static void start(struct vendor *vendor)
{
    struct driver *driver = vendor->driver;
    /* The application's streams belong to the copy that it has loaded. */
    void *library = open_library(driver, RTLD_NOLOAD);
    if (!library && !(library = open_library(driver, 0))) {
        snprintf(vendor->why_none, sizeof vendor->why_none, "%s", dlerror());
        return;
    }
    driver_resolve(library, &driver->entries, sizeof driver->entries);
    driver->prepare(library);
    int status = INVOKE(driver->entries.init, 0);
    if (!status)
        status = INVOKE(driver->entries.count_devices, &vendor->devices);
    if (status)
        vendor->devices = 0;
    snprintf(vendor->why_none, sizeof vendor->why_none, "its runtime finds no GPU (%s)", driver->explain(status));
}

int runtime_count_devices(enum device_kind kind)
{
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    if (kind != DEVICE_CUDA && kind != DEVICE_HIP)
        return 0;
    struct vendor *vendor = &vendors[kind];
    LOCK_GUARD(&lock);
    if (!vendor->tried) {
        vendor->tried = true;
        start(vendor);
        if (!vendor->devices)
            log_info(LOG_INIT, "%s is not used: %s", vendor->driver->vendor, vendor->why_none);
    }
    return vendor->devices;
}

/* A program that has loaded HIP means to use it. Otherwise HIP, which is slow to load, is tried last, and only if
 * AMD's kernel driver is there. */
static enum device_kind choose_vendor(void)
{
    if (open_library(&hip_driver, RTLD_NOLOAD) && runtime_count_devices(DEVICE_HIP))
        return DEVICE_HIP;
    if (runtime_count_devices(DEVICE_CUDA))
        return DEVICE_CUDA;
    return access("/dev/kfd", F_OK) == 0 && runtime_count_devices(DEVICE_HIP) ? DEVICE_HIP : DEVICE_HOST;
}

ncclResult_t gpu_find_device(enum device_kind wanted, int ordinal, struct gpu_device *device)
{
    struct gpu_device gpu = {.kind = wanted == DEVICE_AUTO ? choose_vendor() : wanted};
    if (gpu.kind == DEVICE_HOST) {
        *device = gpu;
        return ncclSuccess;
    }
    const struct vendor *vendor = &vendors[gpu.kind];
    int count = runtime_count_devices(gpu.kind);
    if (!count)
        return fail(ncclUnhandledCudaError, "%s was asked for, but %s", vendor->driver->vendor, vendor->why_none);
    if (ordinal < CURRENT_DEVICE || ordinal >= count)
        return fail(ncclInvalidArgument, "there is no GPU %d: %s sees %d", ordinal, vendor->driver->vendor, count);

    if (ordinal == CURRENT_DEVICE)
        TRY(CALL(&gpu, get_context, &gpu.context));
    else
        gpu.ordinal = ordinal;
    if (gpu.context)
        TRY(CALL(&gpu, context_ordinal, &gpu.ordinal));
    else
        TRY(CALL(&gpu, device_context, &gpu.context, gpu.ordinal));

    struct gpu_properties properties;
    TRY(CALL(&gpu, describe, &properties, gpu.ordinal));
    gpu.fnuz = strncmp(properties.architecture, "gfx94", 5) == 0;
    char bus_id[sizeof properties.bus_id] = "";
    TRY(CALL(&gpu, device_bus_id, bus_id, sizeof bus_id - 1, gpu.ordinal));
    gpu.address = pci_address_of(bus_id);
    *device = gpu;
    return ncclSuccess;
}

struct module {
    struct module *next;
    const void *image;
    void *context;
    uint64_t context_id;     /* tells a context from an earlier one at the same address */
    pthread_mutex_t loading; /* of its own, so that different modules compile side by side */
    void *handle;            /* NULL until it is loaded */
};

static struct module *record_module(const struct gpu_device *gpu, const void *image)
{
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    static struct module *modules;
    uint64_t id = 0;
    STATUS_OF(gpu, context_id, gpu->context, &id);
    LOCK_GUARD(&lock);
    struct module *module = modules;
    while (module && (module->image != image || module->context != gpu->context || module->context_id != id))
        module = module->next;
    if (!module && (module = malloc(sizeof *module))) {
        *module = (struct module){modules, image, gpu->context, id, PTHREAD_MUTEX_INITIALIZER, NULL};
        modules = module;
    }
    return module;
}

static ncclResult_t find_module(const struct gpu_device *gpu, const void *image, void **handle)
{
    struct module *module = record_module(gpu, image);
    if (!module)
        return fail_errno("cannot record a GPU module");
    LOCK_GUARD(&module->loading);
    *handle = module->handle;
    if (!*handle)
        TRY(CALL(gpu, load_module, handle, image));
    module->handle = *handle;
    return ncclSuccess;
}

ncclResult_t runtime_kernel_from(const struct gpu_device *gpu, const void *image, const char *name,
                                 struct gpu_kernel *kernel)
{
    enum { MAX_THREADS_PER_BLOCK = 0 };
    void *module = NULL;
    TRY(find_module(gpu, image, &module));
    if (STATUS_OF(gpu, find_function, &kernel->function, module, name))
        return fail(ncclUnhandledCudaError, "cannot load the kernel %s on GPU %d", name, gpu->ordinal);
    return CALL(gpu, function_attribute, &kernel->max_threads, MAX_THREADS_PER_BLOCK, kernel->function);
}

static bool can_run(const struct gpu_properties *gpu, const char *built_for)
{
    const char *own = gpu->architecture;
    size_t family = strcspn(built_for, "_-"); /* of "sm_80" or "gfx11-generic" */
    if (built_for[family] == '_')
        return own[family] == '_' && atoi(built_for + family + 1) <= atoi(own + family + 1);
    if (built_for[family] == '-')
        return strncmp(own, built_for, family) == 0 && gpu->generic_targets;
    return strcmp(own, built_for) == 0;
}

static ncclResult_t find_image(const struct gpu_device *gpu, const struct kernel_image *images, const char *module,
                               const void **image)
{
    struct gpu_properties properties = {0};
    TRY(CALL(gpu, describe, &properties, gpu->ordinal));
    const char *architecture = properties.architecture;
    for (; images->module; images++) {
        *image = images->image;
        if (strcmp(images->module, module) == 0 && can_run(&properties, images->architecture))
            return ncclSuccess;
    }
    if (gpu->kind == DEVICE_CUDA)
        return fail(ncclInvalidUsage, "this build has no module %s for %s. Tutti needs sm_70 or newer", module,
                    architecture);
    return fail(ncclInvalidUsage, "this build has no kernels for %s. Build it with -DTUTTI_AMD_ARCHITECTURES=%s",
                architecture, architecture);
}

ncclResult_t runtime_kernel_in(const struct gpu_device *gpu, const struct kernel_image *images, const char *module,
                               const char *name, struct gpu_kernel *kernel)
{
    const void *image = NULL;
    TRY(find_image(gpu, images, module, &image));
    return runtime_kernel_from(gpu, image, name, kernel);
}

ncclResult_t runtime_kernel(const struct gpu_device *gpu, const char *module, const char *name,
                            struct gpu_kernel *kernel)
{
    return runtime_kernel_in(gpu, kernel_images, module, name, kernel);
}
