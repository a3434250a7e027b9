/* Makes this process run out of something. */
#pragma once

#include <stdbool.h>

/* It may open only this many more descriptors. */
void starve_of_descriptors(int spare);
/* After `spare` more allocations by the library, the next `failures` fail. */
void starve_of_memory(int spare, int failures);
void starve_no_more(void);

/* A sanitizer has an allocator of its own. */
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
#define CAN_STARVE_OF_MEMORY false
#else
#define CAN_STARVE_OF_MEMORY true
#endif
