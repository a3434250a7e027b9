/* The test's kernels, with the device API's functions from the headers. */
#define TUTTI_DEVICE_INLINE
#include "device_test_kernels.c" /* NOLINT(bugprone-suspicious-include) */
