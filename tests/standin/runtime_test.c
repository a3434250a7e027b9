/* runtime.h, on whichever GPU TUTTI_DEVICE names: a stand-in or a real one. So it checks the stand-ins too. */
#include "runtime_test.h"
#include "base/util.h"
#include "gpu/driver/runtime.h"
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

/* No test library, since this also runs from a copied build on a machine that has none. */
static void check(bool holds, int line, const char *text)
{
    if (holds)
        return;
    fprintf(stderr, "FAILED at line %d: %s\nThe last error was: %s\n", line, text, error_text());
    exit(1);
}

#define CHECK(condition) check(condition, __LINE__, #condition)
#define OK(call) check((call) == ncclSuccess, __LINE__, #call)

extern const struct kernel_image runtime_test_images[];

static struct gpu_device device;
static const struct gpu_device *const gpu = &device;
static struct gpu_properties properties;
static struct gpu_kernel sum, rally;
static void *stream, *other_stream;

static void *allocate(enum memory_kind kind, size_t bytes)
{
    void *memory = NULL;
    OK(runtime_alloc(gpu, kind, bytes, &memory));
    OK(runtime_fill(gpu, memory, 0, bytes, stream));
    OK(runtime_stream_synchronize(gpu, stream));
    return memory;
}

static uint64_t fetch(const void *word, size_t bytes)
{
    uint64_t value = 0;
    OK(runtime_copy(gpu, &value, word, bytes, stream));
    OK(runtime_stream_synchronize(gpu, stream));
    return value;
}

static void a_kernel_reads_every_kind_of_memory(void)
{
    enum { BLOCKS = 100, THREADS = 64, WORDS = BLOCKS * THREADS };
    static uint32_t words[WORDS];
    for (int i = 0; i < WORDS; i++)
        words[i] = i;
    for (enum memory_kind kind = MEMORY_DEVICE; kind < MEMORY_PAGEABLE; kind++) {
        char *memory = allocate(kind, sizeof words);
        struct sum_arguments arguments = {(uint32_t *)memory, allocate(MEMORY_DEVICE, 8)};
        OK(runtime_copy(gpu, memory, words, sizeof words, stream));
        OK(runtime_launch(gpu, &sum, BLOCKS, THREADS, &arguments, stream));
        CHECK(fetch(arguments.total, 8) == WORDS * (WORDS - 1) / 2 + 1);

        struct pointer_info info;
        OK(runtime_pointer_info(gpu, memory + 100, &info));
        if (kind != MEMORY_FLAGS && kind != MEMORY_FINE_GRAINED)
            CHECK(info.kind == kind);
        CHECK(info.device_address == memory + 100);
        CHECK(info.base == memory);
        CHECK(info.bytes == sizeof words);
        runtime_free(gpu, kind, memory);
        runtime_free(gpu, MEMORY_DEVICE, arguments.total);
    }
    struct pointer_info info;
    OK(runtime_pointer_info(gpu, words, &info));
    CHECK(info.kind == MEMORY_PAGEABLE);
}

static void kernels_on_two_streams_run_together(void)
{
    uint32_t *ball = allocate(MEMORY_FLAGS, 4);
    OK(runtime_launch(gpu, &rally, 1, 1, &(struct rally_arguments){ball, 1, 100}, stream));
    OK(runtime_launch(gpu, &rally, 1, 1, &(struct rally_arguments){ball, 0, 100}, other_stream));
    CHECK(fetch(ball, 4) == 100);
    runtime_free(gpu, MEMORY_FLAGS, ball);
}

static void a_stream_waits_for_a_word_of_the_host(void)
{
    _Atomic uint64_t *words = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    void *address = NULL, *event = NULL;
    OK(runtime_register_host(gpu, words, 4096, &address));
    OK(runtime_event_create(gpu, false, &event));
    uint64_t *seen = address;
    words[2] = UINT64_MAX;
    struct stream_value values[300] = {
        {VALUE_WAIT_AT_LEAST, 1ULL << 32, seen, .wide = true},
        {VALUE_WRITE, 5ULL << 40, seen + 1, .wide = true},
        {VALUE_WAIT_EQUAL, UINT32_MAX, seen + 2},
        {VALUE_WAIT_ANY_BIT, 6ULL << 40 | 1, seen + 1, .wide = true},
    };
    for (size_t i = 4; i < COUNT_OF(values); i++)
        values[i] = (struct stream_value){VALUE_WRITE, i, seen + 2};
    words[0] = 9;
    OK(runtime_stream_values(gpu, stream, values, COUNT_OF(values)));
    OK(runtime_event_record(gpu, event, stream, false));
    OK(runtime_event_wait(gpu, event, other_stream, false));
    OK(runtime_fill(gpu, seen + 3, 1, 1, other_stream));
    usleep(10000);
    CHECK(runtime_event_query(gpu, event) == ncclInProgress);
    CHECK(runtime_stream_query(gpu, other_stream) == ncclInProgress);
    words[0] = 3ULL << 32;
    OK(runtime_stream_synchronize(gpu, other_stream));
    OK(runtime_event_query(gpu, event));
    CHECK(words[1] == 5ULL << 40);
    CHECK(words[2] == (UINT64_MAX << 32 | 299));
    runtime_event_destroy(gpu, event);
    runtime_unregister_host(gpu, words);
    munmap(words, 4096);
}

static void count(void *counter)
{
    ++*(_Atomic int *)counter;
}

static void a_graph_replays_and_then_releases(void)
{
    static _Atomic int calls, releases;
    struct sum_arguments arguments = {allocate(MEMORY_DEVICE, 4), allocate(MEMORY_DEVICE, 8)};
    void *inner = NULL, *outer = NULL, *graph = NULL;
    struct capture capture;
    OK(runtime_event_create(gpu, false, &inner));
    OK(runtime_event_create(gpu, false, &outer));
    OK(runtime_fill(gpu, (void *)arguments.words, 5, 1, stream));
    OK(runtime_event_record(gpu, outer, stream, false));

    OK(runtime_capture_begin(gpu, stream, CAPTURE_GLOBAL));
    OK(runtime_capture_info(gpu, stream, &capture));
    OK(runtime_graph_attach(gpu, capture.graph, count, &releases));
    CHECK(runtime_swap_capture_mode(gpu, CAPTURE_RELAXED) == CAPTURE_GLOBAL);
    void *memory = NULL;
    OK(runtime_alloc(gpu, MEMORY_DEVICE, 8, &memory));
    runtime_swap_capture_mode(gpu, CAPTURE_GLOBAL);
    OK(runtime_event_wait(gpu, outer, stream, true));
    OK(runtime_event_record(gpu, inner, stream, false));
    OK(runtime_event_wait(gpu, inner, other_stream, false));
    OK(runtime_launch(gpu, &sum, 1, 1, &arguments, other_stream));
    OK(runtime_stream_call(gpu, other_stream, count, &calls));
    OK(runtime_event_record(gpu, inner, other_stream, false));
    OK(runtime_event_wait(gpu, inner, stream, false));
    OK(runtime_event_record(gpu, outer, stream, true));
    OK(runtime_capture_end(gpu, stream, &graph));

    OK(runtime_capture_info(gpu, stream, &capture));
    CHECK(!capture.graph);
    for (int i = 0; i < 3; i++)
        OK(runtime_graph_launch(gpu, graph, stream));
    OK(runtime_event_synchronize(gpu, outer));
    CHECK(calls == 3);
    CHECK(fetch(arguments.total, 8) == 15);
    CHECK(releases == 0);
    runtime_graph_destroy(gpu, graph);
    for (uint64_t end = now_ns() + 20 * SECOND; !releases && now_ns() < end;)
        usleep(1000);
    CHECK(releases == 1);
}

static void allocating_ends_a_capture(void)
{
    void *memory = NULL, *graph = NULL;
    struct capture capture;
    OK(runtime_capture_begin(gpu, stream, CAPTURE_GLOBAL));
    CHECK(runtime_alloc(gpu, MEMORY_DEVICE, 8, &memory) == ncclUnhandledCudaError);
    CHECK(runtime_capture_info(gpu, stream, &capture) == ncclInvalidUsage);
    CHECK(runtime_capture_end(gpu, stream, &graph) == ncclUnhandledCudaError);
}

static void virtual_memory_is_shared_by_descriptor(void)
{
    size_t unit = 0, bytes = 0;
    void *range = NULL, *base = NULL;
    physical_handle created = 0, retained = 0, imported = 0;
    int descriptor = -1;
    OK(runtime_virtual_granularity(gpu, &unit));
    OK(runtime_virtual_reserve(gpu, 8 * GIB, 4 * GIB, &range));
    char *first = range, *second = first + 4 * GIB;
    OK((properties.virtual_flags ? runtime_virtual_create_flags : runtime_virtual_create)(gpu, unit, &created));
    OK(runtime_virtual_map(gpu, first, unit, created));
    retained = created;
    if (properties.virtual_retain) {
        runtime_virtual_release(gpu, created);
        OK(runtime_virtual_retain(gpu, first + 64, &retained, &base, &bytes));
        CHECK(base == first);
        CHECK(bytes == unit);
    }
    OK(runtime_virtual_export(gpu, retained, &descriptor));
    OK(runtime_virtual_import(gpu, descriptor, &imported));
    close(descriptor);
    OK(runtime_virtual_map(gpu, second, unit, imported));
    OK(runtime_fill(gpu, second + unit - 2, 3, 2, stream));
    CHECK(fetch(first + unit - 2, 2) == 0x303);
    runtime_virtual_release(gpu, retained);
    runtime_virtual_release(gpu, imported);
    runtime_virtual_unmap(gpu, first, unit);
    runtime_virtual_unmap(gpu, second, unit);
    runtime_virtual_unreserve(gpu, range, 8 * GIB);
}

static int write_as_child(int descriptor)
{
    struct ipc_handle handle;
    void *memory = NULL;
    if (pread(descriptor, &handle, sizeof handle, 0) != sizeof handle)
        return 1;
    TRY(runtime_ipc_open(gpu, &handle, &memory));
    TRY(runtime_fill(gpu, memory, 9, 1, stream));
    TRY(runtime_stream_synchronize(gpu, stream));
    runtime_ipc_close(gpu, memory);
    return 0;
}

static void another_process_opens_a_handle(void)
{
    void *memory = allocate(MEMORY_FLAGS, 2 * MIB);
    struct ipc_handle handle;
    OK(runtime_ipc_export(gpu, memory, &handle));
    int descriptor = memfd_create("handle", 0), status = -1;
    CHECK(write(descriptor, &handle, sizeof handle) == sizeof handle);
    char number[16];
    snprintf(number, sizeof number, "%d", descriptor);
    pid_t child = 0;
    CHECK(posix_spawn(&child, "/proc/self/exe", NULL, NULL, (char *[]){"child", number, NULL}, environ) == 0);
    waitpid(child, &status, 0);
    CHECK(status == 0);
    CHECK(fetch(memory, 2) == 9);
    runtime_free(gpu, MEMORY_FLAGS, memory);
}

static void devices_are_told_apart(void)
{
    int devices = runtime_count_devices(gpu->kind);
    struct gpu_device last, current;
    void *previous = NULL;
    OK(gpu_find_device(gpu->kind, devices - 1, &last));
    struct gpu_properties others;
    OK(runtime_properties(&last, &others));
    CHECK((memcmp(others.uuid, properties.uuid, sizeof others.uuid) == 0) == (devices == 1));
    OK(runtime_enter(&last, &previous));
    OK(gpu_find_device(gpu->kind, CURRENT_DEVICE, &current));
    CHECK(current.ordinal == devices - 1);
    runtime_leave(&last, previous);
    OK(gpu_find_device(gpu->kind, CURRENT_DEVICE, &current));
    CHECK(current.ordinal == 0);
    for (int twice = 0; twice < 2 && runtime_can_access_peer(gpu, last.ordinal); twice++)
        OK(runtime_enable_peer(gpu, &last));
    CHECK(gpu_find_device(gpu->kind, devices, &last) == ncclInvalidArgument);
}

static void failures_name_their_cause(void)
{
    void *memory = NULL;
    struct gpu_kernel kernel;
    CHECK(runtime_alloc(gpu, MEMORY_DEVICE, 1ULL << 45, &memory) == ncclUnhandledCudaError);
    CHECK(strstr(error_text(), "35184372088832 bytes"));
    CHECK(strstr(error_text(), "out of memory"));
    CHECK(runtime_kernel_in(gpu, runtime_test_images, "runtime_test_kernels", "absent", &kernel) != 0);
    CHECK(strstr(error_text(), "absent"));
}

static ncclResult_t start(void)
{
    struct settings settings;
    void *previous = NULL;
    TRY(settings_load(&settings));
    TRY(gpu_find_device(settings.device, CURRENT_DEVICE, &device));
    if (gpu->kind == DEVICE_HOST)
        exit(77);
    TRY(runtime_enter(gpu, &previous));
    TRY(runtime_properties(gpu, &properties));
    TRY(runtime_kernel_in(gpu, runtime_test_images, "runtime_test_kernels", "test_sum", &sum));
    TRY(runtime_kernel_in(gpu, runtime_test_images, "runtime_test_kernels", "test_rally", &rally));
    TRY(runtime_stream_create(gpu, &stream));
    return runtime_stream_create(gpu, &other_stream);
}

int main(int argc, char **argv)
{
    if (start() != ncclSuccess) {
        fprintf(stderr, "%s\n", error_text());
        return 1;
    }
    if (argc > 1)
        return write_as_child(atoi(argv[1]));
    printf("%s, %s, at %s\n", properties.name, properties.architecture, properties.bus_id);
    a_kernel_reads_every_kind_of_memory();
    kernels_on_two_streams_run_together();
    a_stream_waits_for_a_word_of_the_host();
    a_graph_replays_and_then_releases();
    if (properties.virtual_memory)
        virtual_memory_is_shared_by_descriptor();
    else
        printf("This GPU has no virtual memory to test.\n");
    another_process_opens_a_handle();
    devices_are_told_apart();
    failures_name_their_cause();
    allocating_ends_a_capture();
    return 0;
}
