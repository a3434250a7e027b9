/* The parts of `tutti doctor`. Only the first process of a job prints. */
#pragma once

#include "common/device.h"
#include "common/job.h"

struct whereabouts {
    char host[256]; /* NCCL_HOSTID, or the host's name */
    char gpu[32];   /* its bus id; empty on the host */
};

/* One line of the description of this machine. */
__attribute__((format(printf, 2, 3))) void doctor_fact(const char *topic, const char *format, ...);
__attribute__((format(printf, 2, 3))) void doctor_problem(const char *remedy, const char *format, ...);

/* Returns whether a communicator can be made. */
bool doctor_examine_machine(const struct settings *settings);

/* What one end of a link saw. */
struct link_result {
    int peer; /* -1 if the rank sat the round out */
    float microseconds, gigabytes_per_second;
    char error[244]; /* empty if the link works */
};

/* Runs one end, 0 or 1, of a test through a communicator of two ranks. */
void doctor_test_link(const struct device *device, const ncclUniqueId *id, int end, struct link_result *result);
/* Collective. `members` is needed on the first process only. */
void doctor_test_job(const struct launch_state *job, const struct device *device, const struct whereabouts *members);
