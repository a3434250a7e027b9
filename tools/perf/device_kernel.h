/* -D: an all-reduce by the suite's own kernel, which uses only the library's windows and device communicator. */
#pragma once

#include "measure.h"

/* After the buffers have been registered. */
void device_kernel_open(const struct worker *owner);
void device_kernel_close(const struct rank *rank);
void device_kernel_enqueue(const struct test *test, const struct rank *rank, const struct operands *operands);
