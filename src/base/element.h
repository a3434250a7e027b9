/* Element types and operators. Device code includes this too, so it needs no C library. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

/* The first twelve have NCCL's values. FNUZ is what fp8 means on some AMD GPUs. */
enum element {
    ELEMENT_INT8,
    ELEMENT_UINT8,
    ELEMENT_INT32,
    ELEMENT_UINT32,
    ELEMENT_INT64,
    ELEMENT_UINT64,
    ELEMENT_FLOAT16,
    ELEMENT_FLOAT32,
    ELEMENT_FLOAT64,
    ELEMENT_BFLOAT16,
    ELEMENT_E4M3,
    ELEMENT_E5M2,
    ELEMENT_E4M3_FNUZ,
    ELEMENT_E5M2_FNUZ,
    ELEMENTS
};

/* The first five have NCCL's values. The bitwise ones take integers only. */
enum reduce_op { OP_SUM, OP_PROD, OP_MAX, OP_MIN, OP_AVG, OP_AND, OP_OR, OP_XOR, OPS };

static inline size_t element_bytes(enum element type)
{
    /* A hexadecimal digit for each type, the first type last. */
    return 0x11112842884411ULL >> (4 * type) & 15;
}

static inline bool element_is_integer(enum element type)
{
    return type <= ELEMENT_UINT64;
}

static inline bool element_is_common_float(enum element type)
{
    return type == ELEMENT_FLOAT32 || type == ELEMENT_FLOAT16 || type == ELEMENT_BFLOAT16;
}
