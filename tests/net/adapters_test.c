/* The choice of RDMA adapters, on a pretended sysfs and the PCI bus of tests/standin/pci.xml. */
#include "net/teams.h"
#include "transport/net/adapters.h"

static char root[] = "/tmp/tutti-adapters-XXXXXX", directory[64];

/* Only the first socket's processors exist here. */
static int make_adapters(void **state)
{
    char command[1024];
    (void)state;
    if (!mkdtemp(root))
        return -1;
    sprintf(directory, "%s/infiniband", root);
    sprintf(command,
            "set -e; cd %s; add() { mkdir -p $2 infiniband/$1/ports/$3; ln -sfn ../../$2 infiniband/$1/device;"
            "echo $4 >infiniband/$1/ports/$3/state; echo $5 >$2/local_cpulist; }; near=9000,0-4095 far=9001-9002;"
            "add mlx5_0 0000:28:00.0 1 ACTIVE $near; add mlx5_1 0000:48:00.0 1 ACTIVE $near;"
            "add mlx5_10 0000:68:00.0 1 ACTIVE $far; add mlx5_10 0000:68:00.0 2 ACTIVE $far;"
            "add mlx5_2 0000:88:00.0 1 DOWN $far",
            root);
    return system(command);
}

static int remove_adapters(void **state)
{
    char command[64];
    (void)state;
    sprintf(command, "rm -r %s", root);
    return system(command);
}

static void expect(const char *filter, const char *gpu, int local_rank, int nlocal, const char *wanted)
{
    static struct settings settings;
    char names[MOST_RAILS * ADAPTER_NAME_BYTES];
    snprintf(settings.ib_hca, sizeof settings.ib_hca, "%s", filter);
    adapters_choose(directory, &settings, (struct adapter_user){pci_address_of(gpu), local_rank, nlocal}, names,
                    &(enum distance){0});
    assert_string_equal(names, wanted);
}

static void gpus_take_the_nearest(void **state)
{
    (void)state;
    expect("", "0000:18:00.0", 0, 1, "mlx5_0:1");
    expect("", "0000:38:00.0", 0, 1, "mlx5_1:1");
    expect("", "0000:58:00.0", 0, 1, "mlx5_10:1,mlx5_10:2");
    expect("", "0000:78:00.0", 3, 4, "mlx5_10:2");
    expect("^mlx5_0", "0000:18:00.0", 0, 1, "mlx5_1:1");
}

static void host_ranks_share_their_sockets(void **state)
{
    (void)state;
    expect("", "", 0, 1, "mlx5_0:1,mlx5_1:1");
    expect("", "", 0, 4, "mlx5_0:1");
    expect("", "", 1, 4, "mlx5_1:1");
}

static void the_filter_is_nccls(void **state)
{
    (void)state;
    expect("mlx5_1", "0000:58:00.0", 0, 1, "mlx5_10:1,mlx5_10:2");
    expect("=mlx5_1", "0000:58:00.0", 0, 1, "mlx5_1:1");
    expect("mlx4,mlx5_10:2", "", 0, 1, "mlx5_10:2");
    expect("^=mlx5_0,mlx5_1,mlx5_10:1", "", 0, 1, "mlx5_10:2");
    expect("mlx5_2", "", 0, 1, "");
    expect("^mlx5", "", 0, 1, "");
}

int main(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(gpus_take_the_nearest),
                                       cmocka_unit_test(host_ranks_share_their_sockets),
                                       cmocka_unit_test(the_filter_is_nccls)};
    return cmocka_run_group_tests(tests, make_adapters, remove_adapters);
}
