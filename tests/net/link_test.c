/* Every kind of network link keeps link.h's promises. With the argument "ucx" it tests that kind. */
#include "bootstrap/network.h"
#include "bootstrap/oob/tls.h"
#include "net/teams.h"
#include "transport/net/checksum.h"
#include <dirent.h>
#include <errno.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

enum { STREAM_BYTES = 6 * MIB, PIECES = 5 };

struct kind {
    const char *name;
    int hosts;
    const char *net;
    const char *psk;
    int threads[2]; /* by rank */
    bool checksum, never_heals;
};

static struct teams all;
static char streams[2][STREAM_BYTES];

struct flow {
    struct link *link;
    bool sending;
    char *bytes;
    size_t done, end, size;
    uint64_t random;
};

static ncclResult_t await_link(struct team *team, enum lane lane, struct link **link)
{
    for (;;) {
        doorbell_silence(&team->doorbell);
        TRY(team_link(team, !team->rank, lane, link));
        if (*link)
            return ncclSuccess;
        poll(&(struct pollfd){team->doorbell.fd, POLLIN}, 1, -1);
    }
}

/* Offers messages of random sizes, in pieces. Half of them start with one about as short as a header. */
static ncclResult_t advance(struct flow *flow, size_t *moved)
{
    if (flow->done == flow->end) {
        flow->random = hash_mix(flow->random, 1);
        flow->end = MIN(flow->size, flow->done + 1 + (flow->random >> 8) % ((size_t)1 << flow->random % 21));
    }
    struct iovec pieces[PIECES];
    size_t left = flow->end - flow->done;
    for (size_t i = 0, from = 0, to; i < PIECES; i++, from = to) {
        to = left * (i + 1) / PIECES;
        if (i == 0 && flow->random >> 63)
            to = MIN(to, (flow->random >> 40) % 80);
        pieces[i] = (struct iovec){flow->bytes + flow->done + from, to - from};
    }
    const struct link_methods *methods = flow->link->methods;
    TRY((flow->sending ? methods->send : methods->recv)(flow->link, pieces, PIECES, moved));
    flow->done += *moved;
    return *moved <= left ? ncclSuccess : ncclInternalError;
}

/* It sleeps whenever the links allow, so a lost wake-up shows. ncclInProgress means that it slept for `patience_ms`. */
static ncclResult_t run_flows(struct team *team, struct flow *flows, int count, int patience_ms)
{
    for (;;) {
        struct pollfd events[1 + 2 * LANES] = {{team->doorbell.fd, POLLIN}};
        int nevents = 1;
        bool may_sleep = true;
        doorbell_silence(&team->doorbell);
        for (struct flow *flow = flows; flow < flows + count; flow++) {
            size_t moved = 0;
            if (flow->done < flow->size)
                TRY(advance(flow, &moved));
            may_sleep &= !moved;
        }
        for (struct flow *flow = flows; flow < flows + count && may_sleep; flow++)
            if (flow->done < flow->size)
                may_sleep = flow->link->methods->arm(flow->link, flow->sending, &events[nevents++]);
        if (may_sleep && nevents == 1)
            return ncclSuccess;
        if (may_sleep && poll(events, nevents, patience_ms) == 0)
            return ncclInProgress;
    }
}

static ncclResult_t swap_on_all_lanes(struct teams *teams, struct team *team)
{
    (void)teams;
    struct link *links[LANES];
    struct flow flows[2 * LANES];
    for (int lane = 0; lane < LANES; lane++)
        TRY(await_link(team, (lane + team->rank) % LANES, &links[(lane + team->rank) % LANES]));
    char *received = malloc((size_t)LANES * STREAM_BYTES);
    for (size_t lane = 0; lane < LANES; lane++) {
        flows[2 * lane] =
            (struct flow){links[lane], true, streams[(team->rank + lane) % 2], .size = STREAM_BYTES, lane + 1};
        flows[2 * lane + 1] =
            (struct flow){links[lane], false, received + lane * STREAM_BYTES, .size = STREAM_BYTES, 7};
    }
    ncclResult_t result = run_flows(team, flows, COUNT_OF(flows), 20000);
    for (size_t lane = 0; lane < LANES && result == ncclSuccess; lane++)
        if (memcmp(received + lane * STREAM_BYTES, streams[(!team->rank + lane) % 2], STREAM_BYTES) != 0)
            result = ncclInternalError;
    free(received);
    return result;
}

static void start(const struct kind *kind)
{
    assert_int_equal(tls_set_key(kind->psk), ncclSuccess);
    teams_create(&all, 2, kind->hosts);
    for (int rank = 0; rank < 2; rank++) {
        all.at[rank]->settings.socket_threads = kind->threads[rank];
        snprintf(all.at[rank]->settings.net, sizeof(setting_TEXT), "%s", kind->net ?: "auto");
        snprintf(all.at[rank]->settings.net_plugin, sizeof(setting_TEXT), "%s/libnccl-net-test12.so", PLUGIN_DIRECTORY);
        all.at[rank]->settings.checksum = kind->checksum;
        all.at[rank]->settings.heal = !kind->never_heals;
    }
    teams_run(&all, teams_join_step);
    teams_expect(&all, ncclSuccess, NULL);
    /* Long messages bring up the further connections. */
    if (kind->threads[0]) {
        teams_run(&all, swap_on_all_lanes);
        teams_expect(&all, ncclSuccess, NULL);
    }
}

static void bytes_arrive_in_order(void **state)
{
    const struct kind *kind = *state;
    start(kind);
    teams_run(&all, swap_on_all_lanes);
    teams_expect(&all, ncclSuccess, NULL);
    struct link *link = NULL;
    assert_int_equal(team_link(all.at[0], 1, LANE_TRANSFER, &link), ncclSuccess);
    assert_string_equal(link ? link->methods->name : "", kind->name);
    teams_destroy(&all);
}

/* The sender fills the link and leaves. The receiver then writes to it, which would reset a socket that was closed. */
static void closing_loses_nothing(void **state)
{
    static char received[STREAM_BYTES];
    start(*state);
    struct flow out = {.sending = true, streams[0], .size = STREAM_BYTES}, in = {.bytes = received};
    assert_int_equal(await_link(all.at[0], LANE_TRANSFER, &out.link), ncclSuccess);
    while (run_flows(all.at[0], &out, 1, 50) == ncclInProgress && !out.done)
        ;
    assert_true(out.done > 0);
    teams_drop(&all, 0);
    assert_int_equal(await_link(all.at[1], LANE_TRANSFER, &in.link), ncclSuccess);
    in.link->methods->send(in.link, &(struct iovec){received, 1}, 1, &(size_t){0});
    usleep(50000);
    in.size = out.done;
    assert_int_equal(run_flows(all.at[1], &in, 1, 20000), ncclSuccess);
    assert_int_equal(memcmp(received, streams[0], out.done), 0);
    in.size = STREAM_BYTES + 1;
    in.bytes = calloc(1, in.size);
    assert_int_equal(run_flows(all.at[1], &in, 1, 20000), ncclRemoteError);
    free(in.bytes);
    assert_int_equal(team_check(all.at[1]), ncclSuccess);
    teams_destroy(&all);
}

/* A send that has stalled may be offered again in smaller pieces. */
static void pieces_may_change(void **state)
{
    static char received[STREAM_BYTES];
    start(*state);
    struct flow flows[] = {{.sending = true, streams[0], .size = STREAM_BYTES},
                           {.bytes = received, .size = STREAM_BYTES}};
    for (int rank = 0; rank < 2; rank++)
        assert_int_equal(await_link(all.at[rank], LANE_TRANSFER, &flows[rank].link), ncclSuccess);
    struct flow *out = flows;
    for (size_t moved = 1; moved && out->done < STREAM_BYTES; out->done += moved) {
        struct iovec rest = {out->bytes + out->done, STREAM_BYTES - out->done};
        assert_int_equal(out->link->methods->send(out->link, &rest, 1, &moved), ncclSuccess);
    }
    for (size_t moved = 0; flows[1].done < STREAM_BYTES; out->done += moved) {
        size_t left = STREAM_BYTES - out->done, first = MIN(left, 1);
        struct iovec rest[] = {{out->bytes + out->done, first}, {out->bytes + out->done + first, left - first}};
        assert_int_equal(advance(&flows[1], &moved), ncclSuccess);
        assert_int_equal(out->link->methods->send(out->link, rest, 2, &moved), ncclSuccess);
    }
    assert_int_equal(memcmp(received, streams[0], STREAM_BYTES), 0);
    teams_destroy(&all);
}

static ncclResult_t copy_on_host(void *context, void *to, const void *from, size_t bytes)
{
    (void)context;
    memcpy(to, from, bytes);
    return ncclSuccess;
}

static ncclResult_t try_in_place(struct teams *teams, struct team *team)
{
    static char bytes[2][2][TRIAL_MEMORY_BYTES];
    struct link_memory memories[2];
    bool passed = false;
    (void)teams;
    for (int i = 0; i < 2; i++) {
        memories[i] = (struct link_memory){bytes[team->rank][i], TRIAL_MEMORY_BYTES, DEVICE_HOST, -1};
        TRY(network_register(team, &memories[i]));
    }
    TRY(network_try_gpudirect(team, &(struct trial_memory){{memories, memories + 1}, copy_on_host}, &passed));
    for (int i = 0; i < 2; i++)
        network_deregister(team, &memories[i]);
    return passed && !memories[0].loans && !memories[1].loans ? ncclSuccess : ncclInternalError;
}

/* More pieces than a link has in flight, short and long. None may leave before the receiver has a place for it. */
static void pieces_move_in_place(void **state)
{
    enum { COUNT = 40 };
    static char received[STREAM_BYTES];
    start(*state);
    teams_run(&all, try_in_place);
    teams_expect(&all, ncclSuccess, NULL);
    memset(received, 0, sizeof received);
    struct link_memory memories[] = {{streams[0], STREAM_BYTES, DEVICE_HOST, -1},
                                     {received, STREAM_BYTES, DEVICE_HOST, -1}};
    struct link *links[2];
    struct iovec pieces[2][COUNT];
    size_t total = 0;
    for (int i = 0; i < COUNT; i++) {
        size_t bytes = i % 2 ? LONGEST_IN_PLACE - i / 2 : SHORTEST_IN_PLACE + i;
        for (int rank = 0; rank < 2; rank++)
            pieces[rank][i] = (struct iovec){memories[rank].start + total, bytes};
        total += bytes;
    }
    for (int rank = 0; rank < 2; rank++) {
        assert_int_equal(await_link(all.at[rank], LANE_TRANSFER, &links[rank]), ncclSuccess);
        assert_int_equal(network_register(all.at[rank], &memories[rank]), ncclSuccess);
    }
    int done[2] = {0};
    for (int turn = 0; done[0] + done[1] < 2 * COUNT; turn++, usleep(500)) {
        int rank = turn > 100 && turn % 2;
        size_t moved = 0;
        if (done[rank] < COUNT)
            assert_int_equal(links[rank]->methods->move_in_place(links[rank], !rank, &memories[rank],
                                                                 pieces[rank] + done[rank], COUNT - done[rank], &moved),
                             ncclSuccess);
        assert_true(turn > 100 || !moved);
        for (; moved; moved -= pieces[rank][done[rank]++].iov_len)
            assert_true(done[rank] < COUNT && moved >= pieces[rank][done[rank]].iov_len);
    }
    assert_int_equal(memcmp(received, streams[0], total), 0);
    teams_run(&all, swap_on_all_lanes);
    teams_expect(&all, ncclSuccess, NULL);
    for (int rank = 0; rank < 2; rank++) {
        link_withdraw(links[rank], !rank);
        assert_int_equal(memories[rank].loans, 0);
        network_deregister(all.at[rank], &memories[rank]);
    }
    teams_destroy(&all);
}

static int count_entries(const char *directory)
{
    struct dirent **entries;
    int count = scandir(directory, &entries, NULL, NULL);
    for (int i = 0; i < count; i++)
        free(entries[i]);
    free(entries);
    return count;
}

static void pass_messages(struct link *links[2], size_t bytes, int count)
{
    static char received[STREAM_BYTES];
    for (int i = 0; i < count; i++) {
        for (size_t sent = 0, got = 0, moved; got < bytes; got += moved) {
            struct iovec out = {streams[i % 2] + sent, bytes - sent};
            assert_int_equal(links[0]->methods->send(links[0], &out, 1, &moved), ncclSuccess);
            sent += moved;
            struct iovec in = {received + got, sent - got};
            assert_int_equal(links[1]->methods->recv(links[1], &in, 1, &moved), ncclSuccess);
        }
        assert_int_equal(memcmp(received, streams[i % 2], bytes), 0);
    }
}

/* Ends with the receiver's threads in the middle of a message that it withdraws. */
static void only_long_messages_take_connections_and_threads(void **state)
{
    enum { THREADS = 2, EACH = 3 };
    (void)state;
    assert_int_equal(tls_set_key(NULL), ncclSuccess);
    teams_create(&all, 2, 2);
    for (int rank = 0; rank < 2; rank++) {
        all.at[rank]->settings.socket_threads = THREADS;
        all.at[rank]->settings.sockets_per_thread = EACH;
    }
    teams_run(&all, teams_join_step);
    struct link *links[2];
    for (int rank = 0; rank < 2; rank++)
        assert_int_equal(await_link(all.at[rank], LANE_TRANSFER, &links[rank]), ncclSuccess);
    int descriptors = count_entries("/proc/self/fd"), threads = count_entries("/proc/self/task");
    pass_messages(links, 50000, 200);
    assert_true(count_entries("/proc/self/fd") <= descriptors && count_entries("/proc/self/task") <= threads);
    descriptors = count_entries("/proc/self/fd");
    threads = count_entries("/proc/self/task");
    while (count_entries("/proc/self/fd") < descriptors + 2 * THREADS * EACH ||
           count_entries("/proc/self/task") < threads + THREADS)
        pass_messages(links, 2 * MIB, 2);
    pass_messages(links, 2 * MIB, 4);
    assert_int_equal(count_entries("/proc/self/fd"), descriptors + 2 * THREADS * EACH);
    assert_int_equal(count_entries("/proc/self/task"), threads + THREADS);

    char *buffer = mmap(NULL, STREAM_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    size_t sent, got = 0;
    assert_int_equal(links[0]->methods->send(links[0], &(struct iovec){streams[0], STREAM_BYTES}, 1, &sent),
                     ncclSuccess);
    while (!got)
        assert_int_equal(links[1]->methods->recv(links[1], &(struct iovec){buffer, STREAM_BYTES}, 1, &got),
                         ncclSuccess);
    link_withdraw(links[1], false);
    madvise(buffer, STREAM_BYTES, MADV_DONTNEED);
    for (uint64_t since = now_ns(), moved; now_ns() - since < 20 * MILLISECOND; sent += moved)
        links[0]->methods->send(links[0], &(struct iovec){streams[0] + sent, STREAM_BYTES - sent}, 1, &moved);
    assert_true(buffer[0] == 0 && memcmp(buffer, buffer + 1, STREAM_BYTES - 1) == 0);
    munmap(buffer, STREAM_BYTES);
    teams_destroy(&all);
    assert_true(count_entries("/proc/self/task") <= threads);
}

/* The first is the standard check value. Single bytes never reach the processor's instruction. */
static void checksums_are_crc32c(void **state)
{
    (void)state;
    assert_int_equal(crc32c(0, "123456789", 9), 0xe3069283);
    uint32_t crc = 0;
    for (size_t i = 0; i < 100; i++) {
        assert_int_equal(crc32c(0, streams[0] + 3, i), crc);
        crc = crc32c(crc, streams[0] + 3 + i, 1);
    }
}

static void a_link_to_a_rank_that_left_fails(void **state)
{
    start(*state);
    teams_drop(&all, 1);
    assert_int_equal(await_link(all.at[0], LANE_COLLECTIVE, &(struct link *){0}), ncclRemoteError);
    assert_mentions(error_text(), "has left");
    teams_destroy(&all);
}

/* It must be the first to load UCX. */
static void signals_stay_the_applications(void **state)
{
    static const int signals[] = {SIGHUP, SIGSEGV, SIGBUS, SIGFPE, SIGILL};
    struct sigaction before[COUNT_OF(signals)], after;
    for (size_t i = 0; i < COUNT_OF(signals); i++)
        sigaction(signals[i], NULL, &before[i]);
    start(*state);
    assert_string_equal(all.at[0]->network, "UCX");
    for (size_t i = 0; i < COUNT_OF(signals); i++)
        assert_true(sigaction(signals[i], NULL, &after) == 0 && after.sa_handler == before[i].sa_handler);
    teams_destroy(&all);
}

static void encryption_refuses_ucx(void **state)
{
    assert_int_equal(tls_set_key(((const struct kind *)*state)->psk), ncclSuccess);
    teams_create(&all, 2, 2);
    for (int rank = 0; rank < 2; rank++)
        sprintf(all.at[rank]->settings.net, "UCX");
    teams_run(&all, teams_join_step);
    teams_expect(&all, ncclInvalidUsage, "cannot protect UCX");
    teams_destroy(&all);
}

#define TEST(test, kind) {#test " over " #kind, test, .initial_state = &(kind)}
#define TESTS(kind) TEST(bytes_arrive_in_order, kind), TEST(closing_loses_nothing, kind), TEST(pieces_may_change, kind)

/* An empty packet reads as a closed socket just once, so a second attempt would have another outcome. */
static void a_handshake_step_is_taken_once(void **state)
{
    int ends[2];
    struct tls *tls;
    assert_int_equal(tls_set_key(((const struct kind *)*state)->psk), ncclSuccess);
    struct tls_key key = tls_current_key();
    assert_int_equal(socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK, 0, ends), 0);
    assert_int_equal(tls_open(ends[0], true, &key, &tls), ncclSuccess);
    assert_int_equal(send(ends[1], "", 0, 0), 0);
    int result = tls_handshake(tls), error = errno;
    assert_int_equal(result, -1);
    assert_int_equal(error, ECONNRESET);
    tls_close(tls);
    close(ends[0]);
    close(ends[1]);
}

int main(int argc, char **argv)
{
    alarm(150);
    for (size_t i = 0; i < STREAM_BYTES; i++)
        for (int side = 0; side < 2; side++)
            streams[side][i] = (char)hash_mix(side, i << 1);
    struct kind local = {"Unix"}, tcp = {"TCP", 2, "Socket"}, ucx = {"UCX", 2, "UCX"};
    struct kind tls = {"TLS", 2, "auto", "a key that is just long enough to use"};
    struct kind striped = {"TCP", 2, "Socket", NULL, {3, 2}}, striped_tls = {"TLS", 2, "auto", tls.psk, {2, 2}};
    struct kind striped_one_way = {"TCP", 2, "Socket", NULL, {2, 0}}, checked = {"TCP", 2, "Socket", .checksum = true};
    struct kind plugin = {"Test net", 2}, checked_ucx = {"UCX", 2, "UCX", .checksum = true};
    struct kind bare_ucx = {"UCX", 2, "UCX", .never_heals = true};
    const struct CMUnitTest sockets[] = {TESTS(local),
                                         TESTS(tcp),
                                         TESTS(tls),
                                         TESTS(striped),
                                         TESTS(plugin),
                                         TEST(pieces_move_in_place, plugin),
                                         TESTS(checked),
                                         cmocka_unit_test(checksums_are_crc32c),
                                         TESTS(striped_tls),
                                         TEST(bytes_arrive_in_order, striped_one_way),
                                         cmocka_unit_test(only_long_messages_take_connections_and_threads),
                                         TEST(a_link_to_a_rank_that_left_fails, tcp),
                                         TEST(encryption_refuses_ucx, tls),
                                         TEST(a_handshake_step_is_taken_once, tls)};
    const struct CMUnitTest others[] = {TEST(signals_stay_the_applications, ucx), TESTS(ucx), TESTS(checked_ucx),
                                        TEST(pieces_move_in_place, bare_ucx)};
    return argc > 1 && strcmp(argv[1], "ucx") == 0 ? cmocka_run_group_tests(others, NULL, NULL)
                                                   : cmocka_run_group_tests(sockets, NULL, NULL);
}
