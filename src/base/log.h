/* Messages for NCCL_DEBUG, NCCL_DEBUG_SUBSYS and NCCL_DEBUG_FILE. */
#pragma once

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
};

/* The topics that log_info prints. */
extern _Atomic unsigned log_topics;

/* Printed with no setting, on standard error: what a user must hear although no call fails, such as a late rank. */
__attribute__((cold, format(printf, 1, 2))) void log_notice(const char *format, ...);
/* Printed from NCCL_DEBUG=WARN. */
__attribute__((cold, format(printf, 1, 2))) void log_warn(const char *format, ...);
__attribute__((cold, format(printf, 1, 2))) void log_write_info(const char *format, ...);

#define log_info(topic, ...) (log_topics & (topic) ? log_write_info(__VA_ARGS__) : (void)0)
