/* A link that adds a CRC-32C to what it sends, and hands on nothing that fails the check. */
#pragma once

#include "transport/link.h"

uint32_t crc32c(uint32_t crc, const void *bytes, size_t size);

/* Takes over `inner`, even if it fails. `altered` is called once, on the thread that finds a wrong checksum. */
ncclResult_t checksum_link_open(struct link *inner, void (*altered)(void *owner), void *owner, struct link **link);
