/* A rank's share of the cache, on pretended machines. */
#include "base/util.h"
#include "topo/cache.h"
#include <fcntl.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>
#undef fail
#include <cmocka.h>

static size_t share_on(const char *size, const char *sharers, long processors, int nranks)
{
    const char *names[] = {"size", "shared_cpu_map"}, *lines[] = {size, sharers};
    char directory[] = "/tmp/tutti-cache-XXXXXX", paths[2][64];
    assert_non_null(mkdtemp(directory));
    for (int i = 0; i < 2; i++) {
        snprintf(paths[i], sizeof paths[i], "%s/%s", directory, names[i]);
        int file = creat(paths[i], 0600);
        assert_true(dprintf(file, "%s\n", lines[i]) > 0);
        close(file);
    }
    size_t share = cache_share(directory, processors, nranks);
    assert_int_equal(unlink(paths[0]) | unlink(paths[1]) | rmdir(directory), 0);
    return share;
}

static void ranks_divide_the_cache_that_they_share(void **state)
{
    (void)state;
    assert_int_equal(share_on("32768K", "3", 2, 2), 16 * MIB);
    assert_int_equal(share_on("32768K", "3", 2, 8), 4 * MIB);
}

static void chiplets_have_a_cache_each(void **state)
{
    (void)state;
    const char *sixteen = "00000000,000000ff,00000000,000000ff";
    assert_int_equal(share_on("32768K", sixteen, 128, 8), 32 * MIB);
    assert_int_equal(share_on("32768K", sixteen, 128, 9), 16 * MIB);
}

static void a_cache_that_is_not_described_has_a_usual_size(void **state)
{
    (void)state;
    assert_int_equal(cache_share("/nonexistent", 64, 4), 8 * MIB);
}

int main(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(ranks_divide_the_cache_that_they_share),
                                       cmocka_unit_test(chiplets_have_a_cache_each),
                                       cmocka_unit_test(a_cache_that_is_not_described_has_a_usual_size)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
