/* What the tests of the device API share on the host. */
#pragma once

#include "device_test.h"
#include "harness/runner.h"
#include <string.h>

#define REFUSED(code, words, call) \
    REQUIRE(rank, (call) == (code) && strstr(ncclGetLastError(NULL), words), "%s: %s", #call, ncclGetLastError(NULL))

void run(const struct rank *rank, const char *name, int blocks, int threads, const void *arguments, bool wait);
void *pinned(const struct rank *rank, size_t bytes);
int warp_size(const struct rank *rank);
bool same_team(ncclTeam a, ncclTeam b);
uint32_t read_word(const struct rank *rank, const void *address);

/* `image` is where `run` finds its kernels, or NULL for those that are built in. */
void add_cases(const struct test_case *cases, size_t count, const char *image);
void add_gin_cases(const char *image);
