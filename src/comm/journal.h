/* What a rank has been asked to do and how far it has got. It lies in memory that the host's ranks share, so it can
 * be read while its rank is stopped. One thread writes it at a time. */
#pragma once

#include "base/call.h"
#include "base/util.h"
#include <stdatomic.h>

enum { JOURNAL_ENTRIES = 1024 };

struct journal_entry {
    uint64_t sequence; /* among the collectives, or among the sends to, or receives from, one peer; from 1 */
    uint64_t stamp;
    uint64_t count;
    int32_t peer;
    uint8_t kind, type, op;
};

struct journal {
    _Atomic uint64_t issued;    /* calls recorded; call i is at entries[i % JOURNAL_ENTRIES] */
    _Atomic uint64_t completed; /* every call up to this index has ended */
    _Atomic int waiting_for;    /* a rank that a sleeping host rank needs next, or -1 */
    struct journal_entry entries[JOURNAL_ENTRIES];
};

struct team;

/* Numbers and stamps a call. A collective's stamp covers all earlier collectives too, so a difference that nobody was
 * placed to see shows at the next call. A send's or receive's stamp is its size in bytes. */
void journal_record(struct team *team, struct call *call);

static inline void journal_complete(struct journal *journal, uint64_t index)
{
    atomic_store_explicit(&journal->completed, index, memory_order_relaxed);
}
