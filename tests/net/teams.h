/* Teams whose ranks are all in the test's process. Only the test's own thread asserts. */
#pragma once

#include "bootstrap/team.h"
#include <setjmp.h>
#include <stdarg.h>

/* cmocka has a fail() too. */
#undef fail
#include <cmocka.h>

enum { MOST_TEAMS = 256 };

struct teams {
    int count;
    struct team *at[MOST_TEAMS];
    ncclResult_t results[MOST_TEAMS];
    ncclUniqueId id;
};

/* Makes an id and `count` teams that have not joined. With `hosts`, rank r pretends to be on host r % hosts. */
void teams_create(struct teams *teams, int count, int hosts);
/* Runs `step` for each team that is not NULL, each on a thread, and keeps the results. */
void teams_run(struct teams *teams, ncclResult_t (*step)(struct teams *teams, struct team *team));
ncclResult_t teams_join_step(struct teams *teams, struct team *team);
void teams_expect(const struct teams *teams, ncclResult_t result, const char *text);
/* Creates and joins. */
void teams_start(struct teams *teams, int count, int hosts);
void teams_drop(struct teams *teams, int rank);
void teams_destroy(struct teams *teams);

#define assert_soon(condition)                                                 \
    do {                                                                       \
        for (uint64_t end = now_ns() + 20 * SECOND; !(condition); usleep(500)) \
            if (now_ns() > end)                                                \
                fail_msg("never true: %s", #condition);                        \
    } while (0)
#define assert_mentions(text, part)                                 \
    do {                                                            \
        if (!strstr(text, part))                                    \
            fail_msg("\"%s\" does not mention \"%s\"", text, part); \
    } while (0)
