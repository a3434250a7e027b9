#include "base/call.h"

const char *kind_name(enum call_kind kind)
{
    static const char *const names[CALL_KINDS] = {
        "AllReduce", "AllGather", "ReduceScatter", "Broadcast",  "Reduce",         "AlltoAll", "Gather",
        "Scatter",   "Barrier",   "AlltoAllv",     "AllGatherv", "ReduceScatterv", "Send",     "Recv"};
    return kind < CALL_KINDS ? names[kind] : "unknown";
}

const char *element_name(enum element type)
{
    static const char *const names[ELEMENTS] = {
        "int8",    "uint8",   "int32",    "uint32",     "int64",      "uint64",         "float16",
        "float32", "float64", "bfloat16", "float8e4m3", "float8e5m2", "float8e4m3fnuz", "float8e5m2fnuz"};
    return type < ELEMENTS ? names[type] : "unknown";
}

const char *op_name(enum reduce_op op)
{
    static const char *const names[OPS] = {"sum", "prod", "max", "min", "avg", "and", "or", "xor"};
    return op < OPS ? names[op] : "unknown";
}
