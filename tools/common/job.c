#include "common/job.h"
#include "common/tool.h"
#include <unistd.h>

static int count_earlier_neighbours(void)
{
    char host[NOTE_BYTES] = "";
    gethostname(host, sizeof host - 1);
    char(*hosts)[NOTE_BYTES] = allocate(launch.size, sizeof host);
    job_gather(host, sizeof host, hosts);
    int count = 0;
    for (int rank = 0; rank < launch.rank; rank++)
        count += strcmp(hosts[rank], host) == 0;
    free(hosts);
    return count;
}

const struct launch_state *job_join(void)
{
    must(launch_join(false));
    if (!launch.launcher) {
        launch.launcher = &launcher_tcp;
        launch.local_rank = -1;
        must(launcher_tcp.join());
    }
    if (launch.local_rank < 0)
        launch.local_rank = count_earlier_neighbours();
    return &launch;
}

void job_leave(void)
{
    job_barrier();
    must(launch_leave());
}

void job_gather(const void *mine, size_t bytes, void *all)
{
    must(launch_exchange(mine, bytes, 0, all ? launch.size : 0, all));
}

void job_broadcast(void *data, size_t bytes, int root)
{
    must(launch_exchange(data, bytes, root, launch.rank != root, data));
}

void job_barrier(void)
{
    must(launch_exchange("", 1, 0, 0, NULL));
}
