/* Structs that applications fill in, from headers of any age. */
#include "api/checks.h"

struct versioned {
    size_t size;
    unsigned magic, version;
};

ncclResult_t versioned_read(const void *theirs, void *ours, const char *initializer)
{
    struct versioned given, known;
    memcpy(&given, theirs, sizeof given);
    memcpy(&known, ours, sizeof known);
    if (given.magic != known.magic || given.size < sizeof given)
        return fail(ncclInvalidArgument, "A struct was not initialized with %s", initializer);
    memcpy(ours, theirs, MIN(given.size, known.size));
    return ncclSuccess;
}

static bool is_set(int field)
{
    return field != NCCL_CONFIG_UNDEF_INT;
}

ncclResult_t config_read(const ncclConfig_t *given, const struct config *inherited, struct config *config)
{
    *config = inherited && !given ? *inherited : (struct config){.blocking = true};
    if (!given)
        return ncclSuccess;
    ncclConfig_t read = NCCL_CONFIG_INITIALIZER;
    TRY(versioned_read(given, &read, "NCCL_CONFIG_INITIALIZER"));
    /* The size is not enough to go by: a newer field may lie in an older struct's padding. */
    if (read.version < NCCL_VERSION(2, 17, 0)) {
        read.minCTAs = read.maxCTAs = NCCL_CONFIG_UNDEF_INT;
        read.netName = NULL;
    }

    if (is_set(read.blocking) && read.blocking != 0 && read.blocking != 1)
        return fail(ncclInvalidArgument, "The config's blocking is %d, but must be 0 or 1", read.blocking);
    if (is_set(read.maxCTAs) && read.maxCTAs < MAX(read.minCTAs, 1))
        return fail(ncclInvalidArgument, "The config's maxCTAs is %d, but must be at least %d", read.maxCTAs,
                    MAX(read.minCTAs, 1));
    struct settings parsed = {0};
    if (read.netName && setting_parse(&settings_table[SETTING_net], read.netName, &parsed) &&
        settings_net_kind(&parsed) == NET_PLUGIN)
        return fail(ncclInvalidUsage, "The config's netName is \"%s\", but must be one of %s", read.netName,
                    settings_table[SETTING_net].words);
    memcpy(config->net, parsed.net, sizeof config->net);
    config->blocking = read.blocking != 0;
    config->max_blocks = MAX(read.maxCTAs, 0);
    snprintf(config->name, sizeof config->name, "%s", read.commName ?: "");
    return ncclSuccess;
}
