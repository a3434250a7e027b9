/* Quotas, caches, binding and doorbells, on machines larger than this one. */
#include "base/util.h"
#include "topo/cache.h"
#include "topo/quota.h"
#include "transport/shm/doorbell.h"
#include "tutti/bind.h"
#include <ftw.h>
#include <math.h>
#include <poll.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#undef fail
#include <cmocka.h>

static char root[] = "/tmp/tutti-machine-XXXXXX";

static void put(const char *name, const char *text)
{
    char path[256];
    snprintf(path, sizeof path, "%s/%s", root, name);
    for (char *slash = path + strlen(root); (slash = strchr(slash + 1, '/')); *slash = '/') {
        *slash = 0;
        mkdir(path, 0700);
    }
    FILE *file = fopen(path, "w");
    assert_true(file && fputs(text, file) >= 0 && fclose(file) == 0);
}

static void the_tightest_group_is_the_quota(void **state)
{
    (void)state;
    assert_true(isinf(quota_of_processors(root)));
    put("proc/self/cgroup", "0::/pod/job\n");
    put("sys/fs/cgroup/pod/job/cpu.max", "max 100000\n");
    assert_true(isinf(quota_of_processors(root)));
    put("sys/fs/cgroup/pod/cpu.max", "250000 100000\n");
    assert_true(quota_of_processors(root) == 2.5);

    put("proc/self/cgroup", "5:cpuset:/pod\n4:cpu,cpuacct:/docker/1234\n");
    put("sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n");
    put("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "-1\n");
    assert_true(isinf(quota_of_processors(root)));
    put("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "50000\n");
    assert_true(quota_of_processors(root) == 0.5);
}

static void put_cache(int processor, const char *sharers)
{
    char name[96];
    snprintf(name, sizeof name, "devices/system/cpu/cpu%d/cache/index3/shared_cpu_list", processor);
    put(name, sharers);
}

static void ranks_divide_the_caches(void **state)
{
    (void)state;
    assert_int_equal(cache_share(root, 64, 4), 8 * MIB); /* not described */
    put("devices/system/cpu/cpu0/cache/index3/size", "16384K\n");
    put_cache(0, "0-1\n");
    assert_int_equal(cache_share(root, 2, 2), 8 * MIB);
    assert_int_equal(cache_share(root, 2, 8), 2 * MIB);
    put_cache(0, "0-7,64-71\n");
    assert_int_equal(cache_share(root, 128, 8), 16 * MIB);
    assert_int_equal(cache_share(root, 128, 9), 8 * MIB);
}

static cpu_set_t set_of(unsigned bits)
{
    cpu_set_t set = {0};
    for (int number = 0; number < 8; number++)
        if (bits >> number & 1)
            CPU_SET(number, &set);
    return set;
}

/* Node 0 has two caches, as chiplets do. Nodes 1 and 3 share one, as the clusters of a socket do. */
static void a_domain_shares_a_cache_and_a_node(void **state)
{
    (void)state;
    put("devices/system/node/online", "0-1,3\n");
    put("devices/system/node/node0/cpulist", "0-3\n");
    put("devices/system/node/node1/cpulist", "4-5\n");
    put("devices/system/node/node3/cpulist", "6-7\n");
    for (int number = 0; number < 8; number++)
        put_cache(number, number < 2 ? "0-1\n" : number < 4 ? "2-3\n" : "4-7\n");
    for (int number = 0; number < 8; number++)
        assert_int_equal(cache_domain(root, set_of(1 << number)), number / 2 * 2);
    assert_int_equal(cache_domain(root, set_of(0x0c)), 2);
    assert_int_equal(cache_domain(root, set_of(0x0e)), 0);
    assert_int_equal(cache_domain(root, set_of(0x60)), NO_DOMAIN);
    assert_int_equal(cache_domain("/nonexistent", set_of(1)), NO_DOMAIN);
}

static unsigned share_of(unsigned allowed, int index, int count)
{
    cpu_set_t pool = set_of(allowed);
    cpu_set_t share = bind_share(root, &pool, index, count);
    unsigned bits = 0;
    for (int number = 0; number < 8; number++)
        bits |= (unsigned)CPU_ISSET(number, &share) << number;
    return bits;
}

/* Two nodes with alternate cores, and processors n and n + 4 on one core. */
static void ranks_get_whole_cores_of_one_node(void **state)
{
    (void)state;
    put("devices/system/node/online", "0-1\n");
    put("devices/system/node/node0/cpulist", "0,2,4,6\n");
    put("devices/system/node/node1/cpulist", "1,3,5,7\n");
    for (int number = 0; number < 8; number++) {
        char name[96], siblings[32];
        snprintf(name, sizeof name, "devices/system/cpu/cpu%d/topology/thread_siblings_list", number);
        snprintf(siblings, sizeof siblings, "%d,%d\n", number % 4, number % 4 + 4);
        put(name, siblings);
    }
    assert_int_equal(share_of(0xff, 0, 2), 0x55);
    assert_int_equal(share_of(0xff, 1, 2), 0xaa);
    assert_int_equal(share_of(0xff, 1, 4), 0x44);
    assert_int_equal(share_of(0xff, 1, 8), 0x10);
    assert_int_equal(share_of(0xff, 15, 16), 0x80);
    assert_int_equal(share_of(0x0f, 1, 2), 0x0a);
}

static void one_rank_wakes_hundreds(void **state)
{
    (void)state;
    static struct doorbell bells[400];
    const size_t count = sizeof bells / sizeof *bells;
    for (size_t i = 0; i < count; i++) {
        assert_int_equal(doorbell_open(&bells[i]), ncclSuccess);
        doorbell_ring(&bells[0], bells[i].name);
    }
    for (size_t i = 0; i < count; i++) {
        assert_int_equal(poll(&(struct pollfd){bells[i].fd, POLLIN}, 1, 0), 1);
        doorbell_close(&bells[i]);
    }
}

static int remove_entry(const char *path, const struct stat *about, int kind, struct FTW *place)
{
    (void)about, (void)kind, (void)place;
    return remove(path);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_tightest_group_is_the_quota), cmocka_unit_test(ranks_divide_the_caches),
        cmocka_unit_test(a_domain_shares_a_cache_and_a_node), cmocka_unit_test(ranks_get_whole_cores_of_one_node),
        cmocka_unit_test(one_rank_wakes_hundreds)};
    if (!mkdtemp(root))
        return 1;
    int failed = cmocka_run_group_tests(tests, NULL, NULL);
    return nftw(root, remove_entry, 8, FTW_DEPTH) || failed;
}
