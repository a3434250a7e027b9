/* Which machine, host and process this is, as hashes that ranks can compare. None of these needs the event loop's lock.
 */
#pragma once

#include "base/error.h"
#include <stddef.h>
#include <stdint.h>

uint64_t identity_of_machine(void);
uint64_t identity_of_process(void);
/* The machine, network namespace and user: processes with one place can use each other's Unix sockets. */
uint64_t identity_of_place(void);

uint64_t hash_text(uint64_t hash, const char *text);
ncclResult_t random_bytes(void *bytes, size_t size);
