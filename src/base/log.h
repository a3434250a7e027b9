/* Messages for NCCL_DEBUG, NCCL_DEBUG_SUBSYS and NCCL_DEBUG_FILE. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

enum log_topic {
    LOG_INIT = 1 << 0,
    LOG_COLL = 1 << 1,
    LOG_P2P = 1 << 2,
    LOG_SHM = 1 << 3,
    LOG_NET = 1 << 4,
    LOG_GRAPH = 1 << 5,
    LOG_TUNING = 1 << 6,
    LOG_ENV = 1 << 7,
    LOG_ALLOC = 1 << 8,
    LOG_BOOTSTRAP = 1 << 9,
    LOG_REG = 1 << 10,
    LOG_DESTROY = 1 << 11,
    /* No topic: the process has had observers (core/observers.h). It is here so that a call tests one word. */
    LOG_OBSERVED = 1 << 30,
};

/* The topics that log_info prints. */
extern _Atomic unsigned log_topics;

/* Printed with no setting, on standard error: what a user must hear although no call fails, such as a late rank. */
__attribute__((cold, format(printf, 1, 2))) void log_notice(const char *format, ...);
/* Printed from NCCL_DEBUG=WARN. */
__attribute__((cold, format(printf, 1, 2))) void log_warn(const char *format, ...);
__attribute__((cold, format(printf, 1, 2))) void log_write_info(const char *format, ...);

#define log_info(topic, ...) (log_topics & (topic) ? log_write_info(__VA_ARGS__) : (void)0)

/* The GPU that each line names: the newest communicator's. */
extern _Atomic int log_device;

/* Silences log_warn on a thread that does not share the process's descriptors. */
extern _Thread_local bool log_is_muted;

/* Reads the three settings, if nothing has yet, and prints the version if they ask for it. */
void log_start(void);
/* Reads them again. */
void log_restart(void);
/* Prints a line where the log goes, whatever its level. */
__attribute__((cold, format(printf, 1, 2))) void log_print(const char *format, ...);

/* Replaces %h with the host's name, %p with the process id and %% with %. False if the path does not fit. */
bool path_expand(const char *pattern, char *path, size_t size);
