/* What hwloc and the stand-in management libraries say of a pair, and what NCCL_P2P_LEVEL makes of it. */
#include "base/util.h"
#include "standin/pose.h"
#include "topo/management.h"
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include <cmocka.h>

static pci_address gpu(int number)
{
    return pci_address_at(0, pose_bus(number), 0, 0);
}

static void bus_ids_are_read(void **state)
{
    (void)state;
    assert_int_equal(pci_address_of("0001:3B:1f.7"), 0x13bff);
    assert_int_equal(pci_address_of("00000000:18:00.0"), gpu(0));
    assert_int_equal(pci_address_of("0000:18"), 0);
}

static void hwloc_gives_distances(void **state)
{
    (void)state;
    static const int pairs[][3] = {{0, 1, DISTANCE_PIX},    {1, 2, DISTANCE_PXB}, {6, 7, DISTANCE_PIX},
                                   {7, 8, DISTANCE_PHB},    {3, 4, DISTANCE_SYS}, {0, 8, DISTANCE_SYS},
                                   {0, 9, DISTANCE_UNKNOWN}};
    for (size_t i = 0; i < COUNT_OF(pairs); i++) {
        assert_int_equal(pci_distance(gpu(pairs[i][0]), gpu(pairs[i][1])), pairs[i][2]);
        assert_int_equal(pci_distance(gpu(pairs[i][1]), gpu(pairs[i][0])), pairs[i][2]);
    }
}

/* As when each process's driver lists one GPU. */
static void management_libraries_know_hidden_gpus(void **state)
{
    (void)state;
    static const struct {
        const char *pose;
        int peer;
        enum answer peer_access;
        enum distance nvidia, amd;
    } cases[] = {
        {"mesh", 7, ANSWER_YES, DISTANCE_LINK, DISTANCE_LINK},
        {"bridged", 1, ANSWER_YES, DISTANCE_LINK, DISTANCE_LINK},
        {"bridged", 2, ANSWER_NO, DISTANCE_UNKNOWN, DISTANCE_UNKNOWN},
        {"sockets", 4, ANSWER_YES, DISTANCE_SYS, DISTANCE_SYS},
        {"cgroup", 4, ANSWER_UNKNOWN, DISTANCE_LINK, DISTANCE_UNKNOWN},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        setenv("STANDIN_POSE", cases[i].pose, 1);
        for (enum device_kind vendor = DEVICE_CUDA; vendor <= DEVICE_HIP; vendor++) {
            struct gpu_pair pair = {.hidden = true};
            pair_complete(vendor, gpu(0), gpu(cases[i].peer), &pair);
            assert_int_equal(pair.peer_access, cases[i].peer_access);
            assert_int_equal(pair.distance, vendor == DEVICE_CUDA ? cases[i].nvidia : cases[i].amd);
        }
    }
}

static void a_lone_switch_is_no_clique(void **state)
{
    (void)state;
    setenv("STANDIN_POSE", "switch", 1);
    assert_int_equal(nvml_clique(gpu(0)), 0);
    setenv("STANDIN_POSE", "nvl72", 1);
    assert_int_not_equal(nvml_clique(gpu(0)), 0);
}

static void levels_are_nccls(void **state)
{
    (void)state;
    enum { USUAL = DISTANCE_PXB };
    static const struct {
        const char *text;
        int level;
        bool tries_unknown;
    } cases[] = {
        {"", USUAL, true},          {"nonsense", USUAL, true}, {"sys", USUAL, true},        {"-1", USUAL, true},
        {"LOC", P2P_NEVER},         {"NVL", DISTANCE_LINK},    {"NVB", DISTANCE_LINK},      {"PIX", DISTANCE_PIX},
        {"PXB", DISTANCE_PXB},      {"PHB", DISTANCE_PHB},     {"SYS", DISTANCE_SYS, true}, {"0", P2P_NEVER},
        {"1", DISTANCE_PIX},        {"2", DISTANCE_PXB},       {"3", DISTANCE_PHB},         {"4", DISTANCE_SYS, true},
        {"99", DISTANCE_SYS, true},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        struct settings settings;
        setenv("NCCL_P2P_LEVEL", cases[i].text, 1);
        assert_int_equal(settings_load(&settings), ncclSuccess);
        int level = p2p_level(&settings, DEVICE_CUDA, 8);
        assert_int_equal(level, cases[i].level);
        assert_int_equal(pair_may_map(&settings, level, &(struct gpu_pair){.distance = DISTANCE_UNKNOWN}),
                         cases[i].tries_unknown);
        settings.p2p_disable = true;
        assert_int_equal(p2p_level(&settings, DEVICE_CUDA, 8), P2P_NEVER);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(bus_ids_are_read),
        cmocka_unit_test(hwloc_gives_distances),
        cmocka_unit_test(management_libraries_know_hidden_gpus),
        cmocka_unit_test(a_lone_switch_is_no_clique),
        cmocka_unit_test(levels_are_nccls),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
