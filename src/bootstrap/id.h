/* What a unique id holds. */
#pragma once

#include "bootstrap/oob/address.h"
#include "bootstrap/oob/handshake.h"

enum id_kind {
    ID_LISTENING, /* the process that made it holds the root */
    ID_DERIVED,   /* rank 0 will, in a process that listens already */
    ID_FIXED,     /* rank 0 will, at NCCL_COMM_ID */
    ID_KINDS
};

enum { ID_MAGIC = 0x69747554 };

struct id {
    uint32_t magic;
    uint16_t version;
    uint16_t kind;
    uint64_t ticket;
    uint8_t secret[SECRET_BYTES];
    struct endpoint endpoint;
};

_Static_assert(sizeof(struct id) == sizeof(ncclUniqueId), "an id fills NCCL's 128 bytes");

ncclResult_t id_parse(const ncclUniqueId *bytes, struct id *id);
/* The id that NCCL_COMM_ID and TUTTI_KEY stand for. It takes the event loop's lock itself. */
ncclResult_t id_from_settings(const struct settings *settings, struct id *id);
/* With the encryption key of the moment. It needs the lock. */
struct credentials id_credentials(const struct id *id, uint64_t silence);
