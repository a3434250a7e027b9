/* The device API as libnccl_device.bc and librccl_device.bc. */
#define TUTTI_DEVICE_CALL __attribute__((always_inline))
#include <nccl_device_wrapper.h>
#include <tutti_device/functions.h>
