#include "net/lab.h"

int main(int argc, char **argv)
{
    const struct scenario *const lists[] = {
        stranger_scenarios, host_scenarios,  healing_scenarios, plugin_scenarios,   ucx_scenarios,
        ucx_tcp_scenarios,  limit_scenarios, sharing_scenarios, shortage_scenarios, NULL};
    unsetenv("NCCL_SOCKET_IFNAME");
    return lab_main(argc > 1 ? argv[1] : "*", lists, true);
}
