/* Modules and launches. A kernel's name is checked in the real image, and its host build is what runs. */
#include "standin.h"
#include <dlfcn.h>
#include <stdio.h>

struct module {
    struct module *next;
    const void *image;
    int device;
    struct function *functions;
};

struct function {
    struct function *next;
    const struct standin_kernel *code;
    int device;
};

static struct module *modules;

/* Small blocks make tests quick. */
static unsigned max_threads(void)
{
    return variable("STANDIN_THREADS", 64);
}

/* Loading code waits for the whole GPU, as it may on a real one. */
int module_load(struct module **module, const void *image)
{
    REQUIRE(vendor_image_is_valid(image), INVALID_IMAGE);
    device_synchronize();
    *module = allocate_zeroed(sizeof **module);
    **module = (struct module){modules, image, current_device};
    modules = *module;
    return OK;
}

int module_function(struct function **function, struct module *module, const char *name)
{
    if (!vendor_image_has(module->image, name))
        return NOT_FOUND;
    char symbol[256];
    snprintf(symbol, sizeof symbol, "standin_kernel_%s", name);
    Dl_info self;
    dladdr(&modules, &self);
    const struct standin_kernel *built_for_the_host = dlsym(dlopen(self.dli_fname, RTLD_LAZY | RTLD_NOLOAD), symbol);
    REQUIRE(built_for_the_host, NOT_FOUND);
    for (*function = module->functions; *function; *function = (*function)->next)
        if ((*function)->code == built_for_the_host)
            return OK;
    *function = allocate_zeroed(sizeof **function);
    **function = (struct function){module->functions, built_for_the_host, module->device};
    module->functions = *function;
    return OK;
}

int function_attribute(int *value, int attribute, struct function *function)
{
    enum { MAX_THREADS_PER_BLOCK = 0 };
    REQUIRE(function && attribute == MAX_THREADS_PER_BLOCK, INVALID_VALUE);
    return ANSWER(value, max_threads());
}

int function_occupancy(int *blocks, struct function *function, int threads)
{
    REQUIRE(function && threads > 0, INVALID_VALUE);
    return ANSWER(blocks, (unsigned)threads <= max_threads() ? BLOCKS_PER_PROCESSOR : 0);
}

int function_launch(struct function *function, const unsigned grid[3], const unsigned block[3], void *stream,
                    void **arguments)
{
    struct stream *found;
    PASS(stream_find(stream, &found));
    REQUIRE(function && function->device == current_device && found->device == current_device, INVALID_HANDLE);
    REQUIRE(grid[1] * grid[2] * block[1] * block[2] == 1, NOT_SUPPORTED);
    REQUIRE(grid[0] > 0 && block[0] > 0 && block[0] <= max_threads(), INVALID_VALUE);
    REQUIRE((uint64_t)grid[0] * block[0] <= UINT32_MAX, INVALID_VALUE);
    REQUIRE(arguments && function->code->argument_bytes <= 4096, INVALID_VALUE);
    if (fails("launch"))
        return OUT_OF_MEMORY;
    struct work work = {.kind = WORK_KERNEL,
                        .kernel = {function->code, grid[0], block[0]},
                        .argument_bytes = function->code->argument_bytes};
    return stream_submit(stream, &work, arguments[0]);
}
