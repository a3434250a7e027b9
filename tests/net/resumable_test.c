/* When a resumable link gives a long offer back, over a carrier that confirms only what the test tells it to. */
#include "transport/net/resumable.h"
#include "transport/pieces.h"
#include <setjmp.h>
#include <stdarg.h>
#include <unistd.h>

/* cmocka has a fail() too. */
#undef fail
#include <cmocka.h>

enum { LONG_BYTES = 512 * KIB };
static size_t unconfirmed_bytes;

static ncclResult_t take_all(struct link *link, const struct iovec *pieces, int npieces, size_t *moved)
{
    (void)link;
    unconfirmed_bytes += *moved = pieces_bytes(pieces, npieces);
    return ncclSuccess;
}

static ncclResult_t give_nothing(struct link *link, const struct iovec *pieces, int npieces, size_t *moved)
{
    (void)link, (void)pieces, (void)npieces;
    *moved = 0;
    return ncclSuccess;
}

static size_t count_unconfirmed(struct link *link)
{
    (void)link;
    return unconfirmed_bytes;
}

static void ignore_link(struct link *link)
{
    (void)link;
}

static void ignore_owner(void *owner)
{
    (void)owner;
}

static int open_link(void **state)
{
    static const struct link_methods methods = {"Test", take_all, give_nothing, .close = ignore_link,
                                                .unconfirmed = count_unconfirmed};
    static struct link carrier = {&methods};
    unconfirmed_bytes = 0;
    *state = resumable_link_open(ignore_owner, NULL);
    assert_int_equal(resumable_adopt(*state, &carrier), ncclSuccess);
    resumable_skip_greeting(*state);
    return 0;
}

static int close_link(void **state)
{
    struct link *link = *state;
    link->methods->close(link);
    return 0;
}

static size_t offer(struct link *link)
{
    static char bytes[LONG_BYTES];
    size_t moved;
    assert_int_equal(link_move(link, true, &(struct iovec){bytes, sizeof bytes}, 1, &moved), ncclSuccess);
    return moved;
}

static void time_spent_elsewhere_causes_no_copy(void **state)
{
    assert_int_equal(offer(*state), 0);
    usleep(10 * 1000);
    assert_int_equal(offer(*state), 0);
    unconfirmed_bytes = 0;
    assert_int_equal(offer(*state), LONG_BYTES);
}

static void a_sender_gets_ahead_of_a_silent_peer(void **state)
{
    for (int message = 1; message <= 3; message++) {
        size_t moved = 0;
        for (int look = 0; look < 1000 && !moved; look++)
            moved = offer(*state);
        assert_int_equal(moved, LONG_BYTES);
        assert_int_equal(unconfirmed_bytes, message * LONG_BYTES);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup_teardown(time_spent_elsewhere_causes_no_copy, open_link, close_link),
        cmocka_unit_test_setup_teardown(a_sender_gets_ahead_of_a_silent_peer, open_link, close_link)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
