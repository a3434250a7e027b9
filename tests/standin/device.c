/* The devices, and what every call checks first. */
#include "standin.h"
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

pthread_mutex_t big_lock = PTHREAD_MUTEX_INITIALIZER;
_Thread_local bool on_worker;
uint32_t hdp_registers[MAX_DEVICES];
static _Atomic bool initialized;
static int devices, first_device;

void report_rule(const char *function, const char *rule)
{
    fprintf(stderr, "stand-in %s: %s requires: %s\n", vendor_name, function, rule);
}

const char *status_text(int status)
{
    return status == OUT_OF_MEMORY ? "out of memory" : status == NO_DEVICE ? "no device" : "refused by the stand-in";
}

void *allocate_zeroed(size_t bytes)
{
    void *memory = calloc(1, bytes);
    if (!memory)
        abort();
    return memory;
}

int call_begin(enum need need)
{
    pthread_mutex_lock(&big_lock);
    REQUIRE(initialized, NOT_INITIALIZED);
    bool called_from_callback = on_worker;
    REQUIRE(!called_from_callback, NOT_PERMITTED);
    REQUIRE(need == THE_DRIVER || current_device >= 0, INVALID_CONTEXT);
    return need == AN_UNSAFE_CALL ? capture_check_unsafe_call() : OK;
}

static bool forked;

/* As with a real driver, the child of a process that has used the GPU cannot. */
static void after_fork(void)
{
    big_lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    initialized = false;
    forked = true;
}

static void start(void)
{
    devices = pose_visible_gpus();
    first_device = pose_first_gpu();
    if (pose_taken())
        setenv("HWLOC_XMLFILE", POSED_PCI_TREE, 0);
    if (devices < 1 || devices > MAX_DEVICES)
        return;
    pthread_atfork(NULL, NULL, after_fork);
    initialized = true;
}

int device_init(unsigned flags)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    REQUIRE(flags == 0, INVALID_VALUE);
    REQUIRE(!forked, NOT_INITIALIZED);
    pthread_once(&once, start);
    return initialized ? OK : NO_DEVICE;
}

int device_count(void)
{
    return devices;
}

int device_check(int device)
{
    REQUIRE(device >= 0 && device < devices, INVALID_DEVICE);
    return OK;
}

int device_gpu(int device)
{
    return first_device + device;
}

int device_name(char *name, int bytes, int device)
{
    snprintf(name, bytes, "Stand-in %s GPU", vendor_name);
    return device_check(device);
}

int device_bus_id(char *id, int bytes, int device)
{
    snprintf(id, bytes, "0000:%02x:00.0", pose_bus(device_gpu(device)));
    return device_check(device);
}

int device_uuid(char uuid[16], int device)
{
    memset(uuid, vendor_name[0], 16);
    uuid[14] = device_gpu(device) >> 8;
    uuid[15] = device_gpu(device);
    return device_check(device);
}

int device_can_access(int *can, int device, int peer)
{
    PASS(device_check(device));
    PASS(device_check(peer));
    return ANSWER(can, device != peer && pose_reaches(device_gpu(device), device_gpu(peer)));
}

int device_is_linked(int *linked, int device, int peer)
{
    PASS(device_check(device));
    PASS(device_check(peer));
    REQUIRE(device != peer, INVALID_DEVICE);
    return ANSWER(linked, pose_links(device_gpu(device), device_gpu(peer)));
}

int device_enable_peer(int peer, unsigned flags)
{
    static bool enabled[MAX_DEVICES][MAX_DEVICES];
    PASS(device_check(peer));
    REQUIRE(flags == 0 && peer != current_device, INVALID_VALUE);
    if (!pose_reaches(device_gpu(current_device), device_gpu(peer)))
        return PEER_UNSUPPORTED;
    if (enabled[current_device][peer])
        return PEER_ALREADY_ENABLED;
    return ANSWER(&enabled[current_device][peer], true);
}
