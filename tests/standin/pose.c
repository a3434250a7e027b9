#include "pose.h"
#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const struct pose poses[] = {
    {"switch", 8, 8, 8, .switched = true},
    {"mesh", 8, 8, 8},
    {"bridged", 8, 2, 2},
    {"sockets", 8, 1, 8},
    {"no_peer_access", 8, 1, 1},
    {"cgroup", 8, 8, 8, .switched = true, .confined = true},
    {"broken_pair", 8, 8, 8, .switched = true, .broken = true},
    {"nvl72", 4, 4, 4, .switched = true, .fabric = true},
};

long variable(const char *name, long otherwise)
{
    const char *text = getenv(name);
    return text ? strtol(text, NULL, 0) : otherwise;
}

bool fails(const char *fault)
{
    const char *faults = getenv("STANDIN_FAIL");
    return faults && strstr(faults, fault);
}

const struct pose *pose_taken(void)
{
    const char *name = getenv("STANDIN_POSE");
    if (!name)
        return NULL;
    for (size_t i = 0; i < sizeof poses / sizeof *poses; i++)
        if (strcmp(name, poses[i].name) == 0)
            return &poses[i];
    fprintf(stderr, "stand-in: there is no pose \"%s\"\n", name);
    abort();
}

static int first_of_host(void)
{
    const char *name = getenv("NCCL_HOSTID") ?: "", *digits = name + strlen(name);
    while (digits > name && isdigit((unsigned char)digits[-1]))
        digits--;
    return (int)strtol(digits, NULL, 10) * POSE_GPUS;
}

int pose_first_gpu(void)
{
    const struct pose *pose = pose_taken();
    long first = pose && pose->confined ? variable("LOCAL_RANK", 0) % pose->gpus : variable("STANDIN_FIRST_DEVICE", 0);
    return (int)first + (pose ? first_of_host() : 0);
}

int pose_visible_gpus(void)
{
    const struct pose *pose = pose_taken();
    return (int)variable("STANDIN_DEVICES", pose && !pose->confined ? pose->gpus : 1);
}

/* As in pci.xml. */
int pose_bus(int gpu)
{
    return 0x18 + 0x10 * (gpu % POSE_GPUS);
}

bool pose_may_open(int gpu)
{
    const struct pose *pose = pose_taken();
    return !pose || !pose->confined || gpu == pose_first_gpu();
}

int pose_gpu_on_bus(unsigned bus)
{
    for (int gpu = first_of_host(); gpu < first_of_host() + pose_taken()->gpus; gpu++)
        if (pose_bus(gpu) == (int)bus && pose_may_open(gpu))
            return gpu;
    return -1;
}

static bool in_one_run(const struct pose *pose, int gpu, int peer, int run)
{
    int length = pose->fabric ? HOSTS_IN_CLIQUE * POSE_GPUS : run;
    return gpu / length == peer / length;
}

bool pose_links(int gpu, int peer)
{
    const struct pose *pose = pose_taken();
    return pose ? in_one_run(pose, gpu, peer, pose->linked) : !fails("peer_access");
}

bool pose_reaches(int gpu, int peer)
{
    const struct pose *pose = pose_taken();
    if (gpu == peer || !pose)
        return gpu == peer || !fails("peer_access");
    bool broken = pose->broken && gpu % POSE_GPUS * (peer % POSE_GPUS) == 1 * 2;
    return in_one_run(pose, gpu, peer, pose->reached) && !broken && !fails("peer_access");
}
