/* How long the library waits before it draws a conclusion or gives up. How late a rank may be, and how long a host may
 * be silent, are the user's to say: TUTTI_TIMEOUT and TUTTI_LINK_TIMEOUT. Polling intervals stay beside their loops. */
#pragma once

#include "base/util.h"

/* A call that closes something waits this long for a thread of its own process to end, so that it leaves nothing
 * behind. It covers a delayed TCP acknowledgement. */
#define SETTLE_TIME (100 * MILLISECOND)
/* The watchdog looks this often: too seldom to cost anything, and several times in each of the times below. */
#define WATCHDOG_TICK (200 * MILLISECOND)
/* What is already on its way gets this long to arrive: the cause of a failure, a rank's last bytes, the end of work
 * that was told to stop. It covers a TCP retransmission on a busy machine. */
#define GRACE_TIME (500 * MILLISECOND)
/* A peer gets this long to reply. It may be sitting out a grace, and its silence must be known within a second. */
#define REPLY_TIME (800 * MILLISECOND)
/* What has not moved for this long is stopped or stuck, and not just slow to be scheduled or to reply. */
#define STALL_TIME (2 * SECOND)
/* Something that no call waits for is kept this long for a peer that may never come: the cause of a failed init, or a
 * connection that has yet to prove itself. It covers the spread with which a launcher starts ranks. */
#define LINGER_TIME (5 * SECOND)

/* Times a wait for the user's limits. A pause of the whole process, as after Ctrl-Z, makes no rank late, so at most a
 * second of it counts. It starts as zeros, runs from its first reading, and must be read every WATCHDOG_TICK or so. */
struct stopwatch {
    uint64_t read_at, elapsed;
};

static inline uint64_t stopwatch_read(struct stopwatch *stopwatch)
{
    uint64_t now = now_ns();
    stopwatch->elapsed += stopwatch->read_at ? MIN(now - stopwatch->read_at, SECOND) : 0;
    stopwatch->read_at = now;
    return stopwatch->elapsed;
}

/* Sleeps for a small part of the time that has passed. */
static inline void back_off(uint64_t since)
{
    uint64_t passed = now_ns() - since;
    nanosleep(&(struct timespec){.tv_nsec = (long)MIN(passed / 8 + MICROSECOND, MILLISECOND)}, NULL);
}

#define LONGEST_POLLING_SLEEP MILLISECOND

/* A kernel's messages ring no doorbell, so a proxy sleeps for a small part of the time that it has been idle. Gives 0
 * if that is too short to be worth a sleep. */
static inline uint64_t polling_sleep(uint64_t idle_ns)
{
    uint64_t sleep = MIN(idle_ns / 64, LONGEST_POLLING_SLEEP);
    return sleep < 25 * MICROSECOND ? 0 : sleep;
}
