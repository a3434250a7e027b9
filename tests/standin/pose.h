/* The machine that the stand-ins pose as, from STANDIN_POSE. A GPU's number is its host's times POSE_GPUS, plus its
 * place there. A host's number is what NCCL_HOSTID ends with. */
#pragma once

#include <stdbool.h>

enum { POSE_GPUS = 16, HOSTS_IN_CLIQUE = 18 };

struct pose {
    const char *name;
    int gpus;            /* of a host */
    int linked, reached; /* so many GPUs in a row have links to each other, and so many have peer access */
    bool switched;       /* links end at a switch */
    bool confined;       /* a process may open only the GPU that LOCAL_RANK names */
    bool fabric;         /* the hosts of a clique are linked too */
    bool broken;         /* GPUs 1 and 2 have no peer access to each other */
};

/* NULL without the variable. Then all GPUs are linked, and the management libraries do not start. */
const struct pose *pose_taken(void);

/* The number of the first GPU that this process's driver lists, and how many it lists. */
int pose_first_gpu(void);
int pose_visible_gpus(void);

int pose_bus(int gpu);
/* The GPU of this host on that bus, or -1 if there is none or the process may not open it. */
int pose_gpu_on_bus(unsigned bus);
bool pose_may_open(int gpu);
bool pose_links(int gpu, int peer);
bool pose_reaches(int gpu, int peer);

long variable(const char *name, long otherwise);
bool fails(const char *fault);
