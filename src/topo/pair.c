#include "topo/pair.h"
#include "base/util.h"
#include "topo/management.h"
#include <ctype.h>
#include <stdlib.h>
#include <string.h>

enum { LEVEL_UNSET = -2 };

void pair_complete(enum device_kind vendor, pci_address own, pci_address other, struct gpu_pair *pair)
{
    /* HIP names the kind of link, and CUDA only hints at it. */
    if (vendor == DEVICE_CUDA && pair->linked != ANSWER_YES)
        nvml_examine_pair(own, other, pair);
    else if (pair->linked == ANSWER_UNKNOWN)
        amd_smi_examine_pair(own, other, pair);
    bool by_pcie = pair->linked == ANSWER_NO && pair->peer_access != ANSWER_NO;
    pair->distance = pair->linked == ANSWER_YES ? DISTANCE_LINK : by_pcie ? pci_distance(own, other) : DISTANCE_UNKNOWN;
}

/* As NCCL does, this ignores any other text. The names that are not in its manual fall between those that are. */
static int level_named(const char *text)
{
    static const struct {
        const char *name;
        int level;
    } names[] = {{"LOC", P2P_NEVER},     {"NVL", DISTANCE_LINK}, {"XGMI", DISTANCE_LINK}, {"NVB", DISTANCE_LINK},
                 {"C2C", DISTANCE_LINK}, {"PIX", DISTANCE_PIX},  {"PXB", DISTANCE_PXB},   {"P2C", DISTANCE_PXB},
                 {"PXN", DISTANCE_PXB},  {"PHB", DISTANCE_PHB},  {"SYS", DISTANCE_SYS}};
    static const int numbers[] = {P2P_NEVER, DISTANCE_PIX, DISTANCE_PXB, DISTANCE_PHB, DISTANCE_SYS};
    for (size_t i = 0; i < COUNT_OF(names); i++)
        if (strcmp(text, names[i].name) == 0)
            return names[i].level;
    unsigned long number = strtoul(text, NULL, 0);
    return isdigit((unsigned char)*text) ? numbers[MIN(number, COUNT_OF(numbers) - 1)] : LEVEL_UNSET;
}

static int level_asked_for(const struct settings *settings)
{
    return settings->p2p_disable ? P2P_NEVER : level_named(settings->p2p_level);
}

bool p2p_is_disabled(const struct settings *settings)
{
    return level_asked_for(settings) == P2P_NEVER;
}

static bool processor_is_amd(void)
{
#ifdef __x86_64__
    return __builtin_cpu_is("amd");
#else
    return false;
#endif
}

/* Most host bridges pass traffic between GPUs slowly, or lose it. NCCL trusts AMD's with two GPUs, and RCCL with any.
 */
int p2p_level(const struct settings *settings, enum device_kind vendor, int gpus)
{
    int asked = level_asked_for(settings);
    if (asked != LEVEL_UNSET)
        return asked;
    return processor_is_amd() && (vendor == DEVICE_HIP || gpus <= 2) ? DISTANCE_SYS : DISTANCE_PXB;
}

/* A distance that nobody knows is worth a trial, unless the user has set a limit that it may exceed. */
bool pair_may_map(const struct settings *settings, int level, const struct gpu_pair *pair)
{
    if (pair->peer_access == ANSWER_NO || (pair->needs_flush && !pair->hdp && level_asked_for(settings) == LEVEL_UNSET))
        return false;
    if (pair->distance == DISTANCE_UNKNOWN)
        return level == DISTANCE_SYS || level_asked_for(settings) == LEVEL_UNSET;
    return (int)pair->distance <= level;
}

bool gpudirect_reaches(const struct settings *settings, enum distance distance)
{
    int level = level_named(settings->net_gdr_level);
    return (int)MIN(distance, DISTANCE_SYS) <= (level == LEVEL_UNSET ? DISTANCE_PXB : level);
}

bool gpudirect_is_disabled(const struct settings *settings)
{
    return !gpudirect_reaches(settings, DISTANCE_PIX);
}

const char *distance_name(enum device_kind vendor, enum distance distance)
{
    static const char *const names[] = {"LOC", "NVL", "PIX", "PXB", "PHB", "SYS", [DISTANCE_UNKNOWN] = "?"};
    return vendor == DEVICE_HIP && distance == DISTANCE_LINK ? "XGMI" : names[distance];
}
