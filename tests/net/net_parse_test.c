/* The network's settings, its frames and its digest. */
#include "bootstrap/id.h"
#include "bootstrap/wire.h"
#include "net/teams.h"
#include <dlfcn.h>
#include <string.h>

static void interface_filters_follow_nccl(void **state)
{
    (void)state;
    static const struct {
        const char *filter, *name;
        int position;
    } cases[] = {{"eth", "eth12", 0},      {"ib,eth", "eth0", 1},      {"=eth1", "eth12", -1},
                 {"=ib0,eth1", "eth1", 1}, {"^docker", "docker0", -1}, {"^docker,lo", "eth0", 0},
                 {"^=eth1", "eth12", 0},   {"^=eth1", "eth1", -1},     {",,", "eth0", -1},
                 {"eth00", "eth0", -1}};
    for (size_t i = 0; i < COUNT_OF(cases); i++)
        assert_int_equal(interface_match(cases[i].filter, cases[i].name), cases[i].position);
}

static void addresses_come_back_as_written(void **state)
{
    (void)state;
    static const char *const good[] = {"127.0.0.1:1", "[::1]:65535", "[fd00::12]:80"};
    static const char *const bad[] = {"", "host", ":80", "host:", "host:0", "host:65536", "host:8o", "::1:80", "[]:80"};
    struct address found[ENDPOINT_ADDRESSES];
    char text[ADDRESS_TEXT_BYTES];
    for (size_t i = 0; i < COUNT_OF(good); i++) {
        assert_int_equal(address_resolve(good[i], FAMILY_AUTO, 0, found), ncclSuccess);
        assert_string_equal(address_text(found, text), good[i]);
    }
    for (size_t i = 0; i < COUNT_OF(bad); i++) {
        assert_int_equal(address_resolve(bad[i], FAMILY_AUTO, 0, found), ncclInvalidArgument);
        assert_mentions(error_text(), "is not of the form");
    }
}

static void port_ranges_are_checked(void **state)
{
    (void)state;
    static const char *const bad[] = {"0-5", "9-8", "1-65536", "-", "5-", "a-b", "1-2-3", "99999999999999999999"};
    int first, last;
    assert_int_equal(port_range_parse("5000-5015", &first, &last), ncclSuccess);
    assert_true(first == 5000 && last == 5015);
    assert_int_equal(port_range_parse("7", &first, &last), ncclSuccess);
    assert_true(first == 7 && last == 7);
    for (size_t i = 0; i < COUNT_OF(bad); i++) {
        assert_int_equal(port_range_parse(bad[i], &first, &last), ncclInvalidArgument);
        assert_mentions(error_text(), bad[i]);
    }
}

static void frames_out_of_bounds_are_refused(void **state)
{
    (void)state;
    struct frame frame;
    struct news_head left = {1, 3, EVERYONE, NEWS_LEFT};
    assert_true(frame_parse(FRAME_NEWS, &left, sizeof left, 4, &frame));
    assert_false(frame_parse(FRAME_NEWS, &left, sizeof left, 3, &frame));
    assert_false(frame_parse(FRAME_NEWS, &left, sizeof left - 1, 4, &frame));
    assert_false(frame_parse(FRAME_TYPES, &left, sizeof left, 4, &frame));
    assert_true(frame_parse(FRAME_FAILURE, "\6\0\0\0text", 9, 4, &frame));
    assert_false(frame_parse(FRAME_FAILURE, "\6\0\0\0text", 8, 4, &frame));
    assert_false(frame_parse(FRAME_FAILURE, "\0\0\0\0text", 9, 4, &frame));
}

static void an_id_of_another_version_gives_both(void **state)
{
    (void)state;
    ncclUniqueId bytes;
    memcpy(&bytes, &(struct id){ID_MAGIC, 77}, sizeof bytes);
    assert_int_equal(id_parse(&bytes, &(struct id){0}), ncclInvalidUsage);
    assert_mentions(error_text(), "version 77, and this library of version 6");
}

/* The values are from Python's hmac module. */
static void the_digest_is_hmac_sha256(void **state)
{
    (void)state;
    uint8_t key[100], digest[DIGEST_BYTES];
    memset(key, 'k', sizeof key);
    assert_int_equal(digest_keyed(key, 64, "tutti", 5, digest), ncclSuccess);
    assert_memory_equal(digest, "\x7b\xe0\xcd\x0a\xdf\x04\x2e\xcb", 8);
    assert_int_equal(digest_keyed(key, 65, "tutti", 5, digest), ncclSuccess);
    assert_memory_equal(digest, "\x67\x43\x62\x5b\x0c\x94\x49\xfb", 8);
    assert_int_equal(digest_keyed("", 0, "", 0, digest), ncclSuccess);
    assert_memory_equal(digest, "\xb6\x13\x67\x9a\x08\x14\xd9\xec", 8);
}

/* Ranks still connect while their process exits. This ends OpenSSL for good, so it runs last. */
static void the_digest_outlives_openssls_exit_handler(void **state)
{
    void (*cleanup)(void) = dlsym(dlopen("libcrypto.so.3", RTLD_NOW), "OPENSSL_cleanup");
    the_digest_is_hmac_sha256(state);
    cleanup();
    the_digest_is_hmac_sha256(state);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(interface_filters_follow_nccl),
        cmocka_unit_test(addresses_come_back_as_written),
        cmocka_unit_test(port_ranges_are_checked),
        cmocka_unit_test(frames_out_of_bounds_are_refused),
        cmocka_unit_test(an_id_of_another_version_gives_both),
        cmocka_unit_test(the_digest_is_hmac_sha256),
        cmocka_unit_test(the_digest_outlives_openssls_exit_handler),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
