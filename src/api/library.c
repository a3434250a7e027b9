/* Calls that concern the library or a thread, and no communicator. */
#include "api/checks.h"
#include "base/log.h"
#include "bootstrap/oob/tls.h"
#include "core/init.h"
#include <tutti.h>

_Static_assert((int)tuttiDeviceHost == DEVICE_HOST && (int)tuttiDeviceCuda == DEVICE_CUDA &&
                   (int)tuttiDeviceHip == DEVICE_HIP,
               "the public kinds are cast to the private ones");

ncclResult_t ncclGetVersion(int *version)
{
    REQUIRE(version);
    *version = NCCL_VERSION_CODE;
    return ncclSuccess;
}

const char *tuttiGetVersion(void)
{
    return TUTTI_VERSION;
}

const char *ncclGetErrorString(ncclResult_t result)
{
    static const char *const texts[ncclNumResults] = {
        [ncclSuccess] = "no error",
        [ncclUnhandledCudaError] = "unhandled cuda error (ncclGetLastError or NCCL_DEBUG=WARN gives the cause)",
        [ncclSystemError] = "unhandled system error (ncclGetLastError or NCCL_DEBUG=WARN gives the cause)",
        [ncclInternalError] = "internal error (a fault in Tutti: please report what ncclGetLastError says)",
        [ncclInvalidArgument] = "invalid argument (ncclGetLastError or NCCL_DEBUG=WARN gives the cause)",
        [ncclInvalidUsage] = "invalid usage (ncclGetLastError or NCCL_DEBUG=WARN gives the cause)",
        [ncclRemoteError] = "remote process exited or there was a network error",
        [ncclInProgress] = "NCCL operation in progress",
        [ncclTimeout] = "timeout",
    };
    return (unsigned)result < ncclNumResults ? texts[result] : "unknown result code";
}

void ncclResetDebugInit(void)
{
    log_restart();
}

/* NCCL exports this too, though no header has it. */
ALIAS(ncclResetDebugInitInternal, ncclResetDebugInit);

ncclResult_t ncclSetEncryption(const ncclEncryptionConfig_t *config)
{
    ncclEncryptionConfig_t read = NCCL_ENCRYPTION_CONFIG_INITIALIZER;
    REQUIRE(config);
    TRY(versioned_read(config, &read, "NCCL_ENCRYPTION_CONFIG_INITIALIZER"));
    if (read.mode == NCCL_ENCRYPTION_MODE_NONE)
        return tls_set_key(NULL);
    REJECT(read.mode != NCCL_ENCRYPTION_MODE_PSK, "%d is not a mode", read.mode);
    REQUIRE(read.psk);
    return tls_set_key(read.psk);
}

ncclResult_t tuttiSetDeviceKind(tuttiDeviceKind_t kind)
{
    REJECT((unsigned)kind > tuttiDeviceHip, "%d is not a kind of device", (int)kind);
    chosen_device_kind = (enum device_kind)kind;
    return ncclSuccess;
}

ncclResult_t tuttiGetDeviceKind(tuttiDeviceKind_t *kind)
{
    REQUIRE(kind);
    *kind = (tuttiDeviceKind_t)chosen_device_kind;
    return ncclSuccess;
}
