/* A rank that runs out of something before it has joined the graph must still reach the ranks that wait for it. */
#include "bootstrap/control.h"
#include "bootstrap/oob/failure_report.h"
#include <stdio.h>
#include <string.h>
#include <unistd.h>

/* How long a failed rank keeps its listener open. */
#define OWN_GRACE SECOND
#define HEARSAY_GRACE (200 * MILLISECOND)

static void blame_self(int rank, const char *cause, char text[ERROR_TEXT_BYTES])
{
    struct peer_info own = {.rank = rank, .pid = getpid()};
    gethostname(own.hostname, sizeof own.hostname - 1);
    peer_info_describe(&own, text);
    snprintf(text + strlen(text), ERROR_TEXT_BYTES - strlen(text), " failed: %s", cause);
}

bool team_report_init_failure(const ncclUniqueId *bytes, int rank, const char *cause)
{
    struct id id;
    if (id_parse(bytes, &id) != ncclSuccess)
        return false;
    struct {
        int32_t code;
        char text[ERROR_TEXT_BYTES];
    } failure = {ncclRemoteError};
    blame_self(rank, cause, failure.text);

    loop_lock();
    bool held_here = root_fail(&id, failure.text);
    /* A call to this process's own listener would find no descriptor, and fail its other communicators. */
    bool own_listener = listeners_name() && id.endpoint.name == listeners_name();
    struct credentials credentials = {.key = tls_current_key()};
    loop_unlock();
    if (held_here || own_listener || (rank == 0 && id.kind != ID_LISTENING))
        return held_here;
    memcpy(credentials.secret, id.secret, SECRET_BYTES);
    struct hello again = {.ticket = id.ticket, .purpose = PURPOSE_RENDEZVOUS, rank, true};
    return last_word_send(&id.endpoint, again, &credentials, FRAME_FAILURE, &failure,
                          sizeof failure.code + strlen(failure.text) + 1);
}

/* Only a caller is sure to have the table, and so to be able to spread the failure. */
static bool has_told_a_caller(const struct team_control *control)
{
    const struct connection *connection;
    LIST_FOREACH(connection, &control->graph, sibling)
    if (connection->state == STATE_OPEN && !connection->calling)
        return true;
    return control->turned_away;
}

static void await_caller(struct team_control *control, uint64_t patience)
{
    uint64_t deadline = now_ns() + patience;
    loop_lock();
    while (!has_told_a_caller(control) && !control->abandoned && loop_wait(&control->changed, deadline))
        ;
    loop_unlock();
}

/* If the root is over, ranks that have the table will call, and would take a closed listener for a death. */
void excuse_failed_join(struct team_control *control)
{
    const struct team *team = control->team;
    loop_lock();
    bool has_table = control->peer_infos, checked_in = control->checked_in;
    bool should_call = !has_table && !control->calling_is_futile;
    bool table_may_be_out = control->redirected || !LIST_EMPTY(&control->graph);
    loop_unlock();
    ncclUniqueId id;
    memcpy(&id, &control->id, sizeof id);
    if (team->failure == ncclSystemError && team->nranks > 1) {
        bool told_root = should_call && team_report_init_failure(&id, team->rank, team_failure_text(team));
        if (checked_in && !told_root)
            await_caller(control, OWN_GRACE);
    } else if (team->failure == ncclRemoteError && !has_table && table_may_be_out) {
        await_caller(control, HEARSAY_GRACE);
    }
}

static const struct child_failure *excuse_find(const struct team_control *control, uint64_t salt)
{
    const struct kept *kept;
    TAILQ_FOREACH(kept, &control->history, entry)
    if (kept->news.kind == NEWS_CHILD_FAILED && ((const struct child_failure *)kept->body)->salt == salt)
        return (const struct child_failure *)kept->body;
    return NULL;
}

bool excuse_is_known(const struct team_control *control, const struct child_failure *excuse)
{
    return excuse_find(control, excuse->salt);
}

void team_report_child_failure(struct team *parent, uint64_t salt, const struct team *child)
{
    struct child_failure excuse = {salt};
    loop_lock();
    if (child && child->failure)
        memcpy(excuse.text, child->control->remote_text, sizeof excuse.text);
    else
        blame_self(parent->rank, error_text(), excuse.text);
    gossip_spread(parent->control, NEWS_CHILD_FAILED, EVERYONE, &excuse, sizeof excuse);
    loop_unlock();
}

void team_check_child_failure(const struct team *parent, uint64_t salt, struct team *child)
{
    loop_lock();
    const struct child_failure *excuse = excuse_find(parent->control, salt);
    if (excuse)
        control_fail(child->control, ncclRemoteError, "%.*s", ERROR_TEXT_BYTES - 1, excuse->text);
    loop_unlock();
}
