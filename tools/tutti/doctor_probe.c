/* Measures one link. It gets a communicator of its own, so that its failure touches no other. */
#include "common/library.h"
#include "doctor.h"
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { SMALL_BYTES = 8, SMALL_TRIPS = 12, LARGE_BYTES = DEVICE_VIEW_BYTES, LARGE_TRIPS = 3 };

struct probe {
    const struct device *device;
    ncclComm_t comm;
    int end;
    char *buffer;
};

/* End 0 sends the buffer, and end 1 returns its first bytes. The best time is the one least disturbed. */
static ncclResult_t best_trip(const struct probe *probe, size_t bytes, int trips, uint64_t *best)
{
    void *stream = probe->device->stream;
    *best = UINT64_MAX;
    for (int trip = 0; trip < trips; trip++) {
        uint64_t start = now_ns();
        if (probe->end == 0) {
            TRY(library.ncclSend(probe->buffer, bytes, ncclUint8, 1, probe->comm, stream));
            TRY(library.ncclRecv(probe->buffer, SMALL_BYTES, ncclUint8, 1, probe->comm, stream));
        } else {
            TRY(library.ncclRecv(probe->buffer, bytes, ncclUint8, 0, probe->comm, stream));
            TRY(library.ncclSend(probe->buffer, SMALL_BYTES, ncclUint8, 0, probe->comm, stream));
        }
        TRY(device_wait(probe->device, probe->comm));
        uint64_t taken = now_ns() - start;
        *best = MIN(*best, taken);
    }
    return ncclSuccess;
}

static ncclResult_t measure(struct probe *probe, const ncclUniqueId *id, struct link_result *result)
{
    uint64_t small, large;
    TRY(library.ncclCommInitRank(&probe->comm, 2, *id, probe->end));
    TRY(best_trip(probe, SMALL_BYTES, SMALL_TRIPS, &small));
    TRY(best_trip(probe, LARGE_BYTES, LARGE_TRIPS, &large));
    result->microseconds = (float)small / 2e3F;
    result->gigabytes_per_second = (float)LARGE_BYTES / (float)large;
    return ncclSuccess;
}

void doctor_test_link(const struct device *device, const ncclUniqueId *id, int end, struct link_result *result)
{
    uint64_t *message = allocate(1, LARGE_BYTES);
    device_use(device);
    struct probe probe = {device, NULL, end, device_alloc(device, MEMORY_DEVICE, LARGE_BYTES)};
    if (end == 1)
        device_copy(device, probe.buffer, message, LARGE_BYTES);
    for (size_t i = 0; i < LARGE_BYTES / sizeof *message; i++)
        message[i] = hash_mix(1, i);
    if (end == 0)
        device_copy(device, probe.buffer, message, LARGE_BYTES);

    *result = (struct link_result){0};
    ncclResult_t outcome = measure(&probe, id, result);
    if (outcome != ncclSuccess)
        snprintf(result->error, sizeof result->error, "%s", library_error(outcome));
    else if (memcmp(device_view(device, probe.buffer, LARGE_BYTES), message, LARGE_BYTES) != 0)
        snprintf(result->error, sizeof result->error, "the data arrived changed");
    if (probe.comm)
        (outcome == ncclSuccess ? library.ncclCommDestroy : library.ncclCommAbort)(probe.comm);
    device_free(device, MEMORY_DEVICE, probe.buffer);
    free(message);
}
