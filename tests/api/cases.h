/* Each case is a job of host ranks that use the public API. */
#pragma once

#include "harness/runner.h"
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Each ends with an empty case. */
extern const struct test_case arguments[], calls[], children[], configs[], groups[], lifetime[], logging[], resources[];
extern const struct test_case swaps[], gpu_swaps[], lanes[], gpu_lanes[], inference[], gpu_inference[], cuda[],
    gfx942[];

/* The call gives that code, and the last error contains that text. */
#define REFUSED(call, code, text) expect_refusal(rank, __FILE__, __LINE__, #call, call, code, text)
void expect_refusal(const struct rank *rank, const char *file, int line, const char *call, ncclResult_t result,
                    ncclResult_t code, const char *text);

/* Shows that a communicator works: the sum of `mine` over its ranks. */
int sum_over(const struct rank *rank, ncclComm_t comm, int mine);
/* Polls until the communicator is no longer in progress, and gives its state. */
ncclResult_t settle(const struct rank *rank, ncclComm_t comm);
void expect_seat(const struct rank *rank, ncclComm_t comm, int own, int nranks);
/* Makes an id on `maker`, and gives it to every rank of the job's communicator. */
ncclUniqueId share_id(const struct rank *rank, int maker);
