/* The flags and variables of nccl-tests and rccl-tests. */
#pragma once

#include "base/element.h"
#include <stdint.h>

enum { ALL = -1 };
/* The suite's name for a PreMulSum, and two sums that only Tutti has, which "all" leaves out. */
enum { OP_MULSUM = OP_AVG + 1, OP_COMPRESSED, OP_RMS_NORM, SUITE_OPS };
enum { TIME_OF_RANK_0, TIME_MEAN, TIME_MIN, TIME_MAX };
enum { BLOCK_NEVER, BLOCK_AND_MEET, BLOCK, BLOCK_AND_MEET_UNTIMED };
enum { REGISTER_NONE, REGISTER_LOCAL, REGISTER_WINDOW };
enum { FORMAT_CSV, FORMAT_JSON };
enum { MEMORY_TYPE_COARSE, MEMORY_TYPE_FINE, MEMORY_TYPE_HOST, MEMORY_TYPE_MANAGED };

extern const char *const type_names[], *const op_names[];

extern struct options {
    long threads, ranks_per_thread, parallel_init;
    size_t min_bytes, max_bytes, step_bytes;
    long step_factor;
    long op, type, root; /* or ALL */
    long iterations, warmups, aggregated, cycles, checks, timeout;
    long blocking, null_stream, graph_launches, registration, unalign, cta_policy, device_kernel, device_blocks;
    long average, cpu_time, timestamps, memory_report, per_iteration, skipped_iterations, algorithms;
    long memory_type, only_out_of_place /* 0, 1 or ALL */, delay, cache_flush, rotate, records_format;
    const char *library, *output_file, *records_file, *cu_mask_text;

    uint32_t cu_mask[4];
    long first_gpu;       /* NCCL_TESTS_DEVICE, or -1 */
    double min_bandwidth; /* NCCL_TESTS_MIN_BW, or -1 */
} options;

void options_parse(int argc, char **argv);
/* Equal on processes that will make the same calls. */
uint64_t options_hash(void);
/* The group that NCCL_TESTS_SPLIT puts a process in. */
int options_group_of(int process);
