/* The arguments of the kernel of -D. */
#pragma once

#include "reduce/reduction.h"
#include <tutti_device.h>

enum { LSA_MOST_RANKS = 72 };

struct lsa_all_reduce {
    ncclDevComm comm;
    ncclWindow_t send, recv;
    size_t send_offset, recv_offset, count;
    struct reduction how;
};
