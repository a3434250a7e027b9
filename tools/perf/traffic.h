/* How much each rank sends to each in alltoallv_perf: more to farther ranks, or what a file says. */
#pragma once

#include <stddef.h>

/* Reads the NCCL_TESTS_ALLTOALLV_ variables. */
void traffic_load(int nranks);
/* `total` is what a rank sends in all. The result is a multiple of 16. */
size_t traffic_bytes(int from, int to, int nranks, size_t total);
/* The most that any rank sends or receives. */
size_t traffic_busiest(int nranks, size_t total);
/* Prints each rank's share, if NCCL_TESTS_ALLTOALLV_PRINT_SUMMARY asks for it. */
void traffic_print_summary(int nranks, size_t total, double seconds);
