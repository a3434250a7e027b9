#pragma once

#include "base/element.h"
#include <stdint.h>

/* Writes, or checks, the reduction of what some ranks' inputs hold from element `first` on. */
struct values {
    void *buffer;
    size_t count, first;
    enum element type;
    int first_rank, nranks;
    uint32_t *wrong;   /* NULL to write */
    enum reduce_op op; /* a sum or a maximum */
};
