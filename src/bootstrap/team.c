/* A team's life, which puts the files of control.h together. */
#include "base/log.h"
#include "base/process.h"
#include "bootstrap/control.h"
#include "mem/shared.h"
#include "topo/identity.h"
#include <inttypes.h>
#include <sched.h>
#include <sys/eventfd.h>
#include <sys/mman.h>

struct whole_team {
    struct team team;
    struct team_control control;
    int recorder_fd;
    char bad_setting[ERROR_TEXT_BYTES]; /* empty if there is none */
};

/* The doorbells of a process's teams may keep this share of its descriptors. A GPU rank's proxy always needs its own.
 */
enum { DOORBELL_SHARE = 8 };
static size_t listening_teams;

static void on_failure(struct team_control *control, const struct frame *frame)
{
    rendezvous_send_all(control->rendezvous, frame);
    gossip_send_all(control->gossip, frame);
    callbacks_schedule(control);
}

static enum reply_status admit(struct listener *listener, struct connection *connection)
{
    struct team_control *control = CONTAINER_OF(listener, struct team_control, listener);
    const struct hello *hello = &connection->hello;
    if (hello->rank < 0 || hello->rank >= control->team->nranks || control->has_left ||
        hello->raw != (hello->purpose >= PURPOSE_LINK))
        return REPLY_NO_LISTENER;
    if (hello->is_trunk && !hello->raw)
        return trunk_admit(listener, connection);
    switch (hello->purpose) {
    case PURPOSE_WAIT:
        return rendezvous_admit(control->rendezvous, connection);
    case PURPOSE_GRAPH:
    case PURPOSE_REPAIR:
        return gossip_admit(control->gossip, connection);
    case PURPOSE_LINK:
        return links_admit(control, connection);
    case PURPOSE_DESCRIPTOR:
        return descriptors_admit(control->descriptors, connection);
    default:
        return REPLY_NO_LISTENER;
    }
}

/* The caller that was turned away has been told why. */
static void blocked(struct listener *listener)
{
    struct team_control *control = CONTAINER_OF(listener, struct team_control, listener);
    control_fail(control, ncclSystemError, "%s", error_text());
    control->failure_is_shared = true;
    pthread_cond_broadcast(&control->changed);
}

static void leave(struct listener *listener)
{
    struct team_control *control = CONTAINER_OF(listener, struct team_control, listener);
    rendezvous_close(control->rendezvous);
    gossip_leave(control->gossip);
    control->has_left = true;
}

ncclResult_t team_create(struct team **team)
{
    reserve_standard_descriptors();
    struct whole_team *made = calloc(1, sizeof *made);
    if (!made || !(made->control.callbacks = callbacks_create(&made->control))) {
        free(made);
        return fail(ncclSystemError, "out of host memory for a team");
    }
    ncclResult_t loaded = settings_load(&made->team.settings);
    if (loaded == ncclSystemError) {
        free(made->control.callbacks);
        free(made);
        return loaded;
    }
    if (loaded != ncclSuccess)
        snprintf(made->bad_setting, sizeof made->bad_setting, "%s", error_text());
    struct team_control *control = made->team.control = &made->control;
    made->recorder_fd = -1;
    made->team.call = "ncclCommInitRank";
    control->on_failure = on_failure;
    control->own.pid = getpid();
    gethostname(control->own.hostname, sizeof control->own.hostname - 1);
    pthread_cond_init(&control->changed, NULL);
    *team = control->team = &made->team;
    return ncclSuccess;
}

static ncclResult_t describe_self(struct team *team)
{
    struct peer_info *own = &team->control->own;
    TRY(random_bytes(&own->ticket, sizeof own->ticket));
    own->ticket |= 1;
    own->machine = identity_of_machine();
    own->process = identity_of_process();
    own->host = hash_text(identity_of_place(), team->settings.host_id[0] ? team->settings.host_id : own->hostname);
    own->rank = team->rank;
    own->renumbering = team_known_as(team, team->rank) - team->rank;
    own->device = team->device;
    own->has_rdma = network_has_rdma(&team->settings);
    uint64_t words[16 * PROCESSOR_WORDS];
    if (sched_getaffinity(0, sizeof words, (cpu_set_t *)words) != 0)
        return fail_errno("cannot read the processor affinity");
    for (size_t i = 0; i < COUNT_OF(words); i++)
        own->processors[i % PROCESSOR_WORDS] |= words[i];
    return ncclSuccess;
}

static ncclResult_t find_peers(struct team_control *control, struct id *id)
{
    struct team *team = control->team;
    struct credentials credentials = id_credentials(id, team->settings.link_timeout);
    control->listener = (struct listener){control->own.ticket, credentials, admit, blocked, leave};
    TRY(listener_open(&control->listener));
    control->is_listening = true;
    control->generation = loop_generation();
    /* One descriptor is held back for the connection to the root. */
    int spare = eventfd(0, EFD_CLOEXEC);
    ncclResult_t result = listeners_bind(&team->settings, &control->own.endpoint) ?: doorbell_open(&team->doorbell);
    team->doorbell.is_brief = ++listening_teams > descriptor_limit() / DOORBELL_SHARE && team->device == DEVICE_HOST;
    if (spare >= 0)
        close(spare);
    if (result != ncclSuccess)
        control_fail(control, result, "%s", error_text());
    return rendezvous_run(control->rendezvous, id);
}

static ncclResult_t read_id(const struct team *team, const ncclUniqueId *bytes, struct id *id)
{
    memcpy(id, bytes, sizeof *id);
    if (team->nranks == 1)
        return random_bytes(id->secret, sizeof id->secret);
    return id->magic != ID_MAGIC && team->settings.comm_id[0] ? id_from_settings(&team->settings, id)
                                                              : id_parse(bytes, id);
}

static ncclResult_t join(struct team *team, const ncclUniqueId *bytes, struct id *id, struct init_failure **reserve)
{
    static const struct gossip_events events = {allgather_hear, callbacks_schedule, allgather_send_again};
    struct whole_team *whole = (struct whole_team *)team;
    struct team_control *control = team->control;
    if (team->nranks < 1 || team->nranks > MAX_RANKS || team->rank < 0 || team->rank >= team->nranks)
        return fail(ncclInvalidArgument, "there is no rank %d of %d: a communicator has 1 to %d ranks", team->rank,
                    team->nranks, MAX_RANKS);
    if (whole->bad_setting[0])
        team_fail(team, ncclInvalidArgument, "%s", whole->bad_setting);
    TRY(read_id(team, bytes, id));
    TRY(describe_self(team));
    if (!(*reserve = init_failure_reserve()) || !(control->rendezvous = rendezvous_create(control)) ||
        !(control->agreement = agreement_create(team->rank, team->nranks)) ||
        !(control->gossip = gossip_create(control, &events)) ||
        !(control->allgather = allgather_create(team->nranks)) || !(control->links = links_create(team->nranks)) ||
        !(control->descriptors = descriptors_create()))
        return fail(ncclSystemError, "out of host memory for a team of %d", team->nranks);
    loop_lock();
    ncclResult_t result = find_peers(control, id);
    loop_unlock();
    if (team->nranks == 1)
        team_discard_id(bytes);
    TRY(result);
    TRY(team_check(team));
    TRY(network_open(team));
    void *recorders;
    TRY(shared_memory_map(team, "tutti-journal", team->nlocal * recorder_bytes(team->nranks), &recorders,
                          &whole->recorder_fd));
    LOOP_GUARD(); /* a failure is written to the recorder */
    links_make_room(MAX(whole->recorder_fd, team->doorbell.fd));
    doorbell_suspend(&team->doorbell);
    team->recorders = recorders;
    team->recorder = recorder_at(team->recorders, team->nranks, team->local_rank);
    return ncclSuccess;
}

ncclResult_t team_join(struct team *team, const ncclUniqueId *bytes)
{
    uint64_t start = now_ns();
    struct id id = {0};
    struct init_failure *reserve = NULL;
    ncclResult_t result = join(team, bytes, &id, &reserve);
    if (result != ncclSuccess) {
        team_fail(team, result, "%s", error_text());
        init_failure_report(team->control, &id, reserve);
        return team_check(team);
    }
    free(reserve);
    log_info(LOG_BOOTSTRAP, "rank %d of %d joined job %016" PRIx64 " in %.1f ms: %d ranks on this host, %d hosts, %s",
             team->rank, team->nranks, team->job, (double)(now_ns() - start) / MILLISECOND, team->nlocal, team->nhosts,
             team->nhosts > 1 ? team->network : "no network");
    return ncclSuccess;
}

/* The secret stays the parent's. A proof covers the ticket, so one made for another team is of no use. */
void team_derive_id(const struct team *parent, int leader, uint64_t salt, ncclUniqueId *bytes)
{
    const struct team_control *control = parent->control;
    struct id id = {ID_MAGIC, PROTOCOL_VERSION, ID_DERIVED, hash_mix(hash_mix(parent->job, leader), salt),
                    .endpoint = control->peer_infos[leader].endpoint};
    memcpy(id.secret, control->listener.credentials.secret, SECRET_BYTES);
    memcpy(bytes, &id, sizeof id);
}

void team_destroy(struct team *team)
{
    if (!team)
        return;
    struct whole_team *whole = (struct whole_team *)team;
    struct team_control *control = team->control;
    loop_lock();
    bool served = control_is_served(control);
    if (served) {
        callbacks_stop(control->callbacks);
        leave(&control->listener);
        links_close(control->links);
        descriptors_close(control->descriptors);
        listener_close(&control->listener);
        listening_teams--;
        loop_settle();
    }
    loop_unlock();
    if (served)
        network_close(team);
    if (team->recorders)
        munmap(team->recorders, team->nlocal * recorder_bytes(team->nranks));
    if (whole->recorder_fd >= 0)
        close(whole->recorder_fd);
    doorbell_close(&team->doorbell);
    gossip_free(control->gossip);
    allgather_free(control->allgather);
    free(control->agreement);
    free(control->callbacks);
    free(control->links);
    free(control->descriptors);
    free(control->rendezvous);
    free(control->peer_infos);
    free(team->parent_ranks);
    free(team->members);
    free(team->local_ranks);
    explicit_bzero(control, sizeof *control);
    free(whole);
}
