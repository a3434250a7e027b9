#include "support.h"
#include "common/library.h"
#include "options.h"
#include <stdio.h>
#include <stdlib.h>

static bool lacks_type[ncclNumTypes], lacks_op[SUITE_OPS], speaking;

bool support_has_type(int type)
{
    return !lacks_type[type];
}

bool support_has_op(int op)
{
    return op == NO_REDUCTION || !lacks_op[op];
}

static void require(long *option, bool available, const char *flag, const char *needs)
{
    if (*option && !available && speaking)
        printf("# %s is off: it needs %s\n", flag, needs);
    if (!available)
        *option = 0;
}

/* Asked for by name, it is an error. As part of "all", it is left out. */
static bool leave_out(bool available, long asked, int value, const char *name, const char *needs)
{
    if (!available && asked == value)
        die("%s needs %s, and this is %s", name, needs, library.name);
    if (!available && asked == ALL && speaking)
        printf("# %s is left out: it needs %s\n", name, needs);
    return !available;
}

static bool has_fp8(const struct device *device)
{
    if (library.tuttiGetVersion || !device_is_gpu(device))
        return true;
    if (device->gpu.kind == DEVICE_HIP)
        return library.version >= NCCL_VERSION(2, 20, 0);
    struct gpu_properties properties;
    must(runtime_properties(&device->gpu, &properties));
    return library.version >= NCCL_VERSION(2, 24, 0) && atoi(properties.architecture + sizeof "sm_" - 1) >= 90;
}

void support_trim_options(const struct rank *rank, bool speaks)
{
    const struct device *device = &rank->device;
    bool recent = library.version >= NCCL_VERSION(2, 10, 0), gpu = device_is_gpu(device);
    speaking = speaks;
    if (!gpu && !library.tuttiGetVersion && speaks)
        printf("# There is no GPU in use, so %s is given host memory\n", library.name);

    lacks_type[ncclBfloat16] = leave_out(recent, options.type, ncclBfloat16, "bfloat16", "NCCL 2.10");
    for (int type = ncclFloat8e4m3; type <= ncclFloat8e5m2; type++)
        lacks_type[type] = leave_out(has_fp8(device), options.type, type, type_names[type], "NCCL 2.24 on sm_90");
    if (kind_reduces(collective->like)) {
        lacks_op[OP_AVG] = leave_out(recent, options.op, OP_AVG, "avg", "NCCL 2.10");
        lacks_op[OP_MULSUM] =
            leave_out(library.ncclRedOpCreatePreMulSum, options.op, OP_MULSUM, "mulsum", "ncclRedOpCreatePreMulSum");
    }
    if (kind_reduces(collective->like) && options.op > OP_MULSUM) {
        leave_out(library.tuttiAllReduceAddRMSNorm, options.op, (int)options.op, op_names[options.op],
                  "a Tutti that has it");
        if (options.device_kernel || (options.op == OP_RMS_NORM && collective->like != CALL_ALL_REDUCE))
            die_usage("-o norm is for all_reduce_perf, and neither it nor -o sum8 goes with -D");
        for (int type = 0; type < ncclNumTypes; type++)
            lacks_type[type] = !element_is_common_float((enum element)type);
        if (options.type != ALL && lacks_type[options.type])
            die_usage("-o %s takes -d float, half or bfloat16", op_names[options.op]);
    }

    if (options.registration == REGISTER_WINDOW)
        require(&options.registration, library.ncclCommWindowRegister, "-R 2", "ncclCommWindowRegister");
    else
        require(&options.registration, library.ncclCommRegister, "-R 1", "ncclCommRegister");
    require(&options.cta_policy, library.ncclCommInitRankConfig, "-x", "ncclCommInitRankConfig");
    require(&options.algorithms, library.rcclGetAlgoInfo, "-A", "rcclGetAlgoInfo");
    require(&options.memory_type, gpu, "-Y", "a GPU");
    require(&options.cache_flush, device->gpu.kind == DEVICE_HIP, "-F", "an AMD GPU");
    require(&(long){options.cu_mask_text != NULL}, device->gpu.kind == DEVICE_HIP, "-U", "an AMD GPU");
    /* Ranks that left it out would make fewer calls than those of the same job that have a GPU. */
    if (options.graph_launches && !gpu)
        die_usage("-G needs a GPU");
    if (options.device_kernel && !gpu)
        die_usage("-D needs a GPU");
    if (options.device_kernel && (collective->like != CALL_ALL_REDUCE || options.null_stream))
        die_usage("-D is for all_reduce_perf, and needs a stream for each rank");
    require(&options.device_kernel, library.version >= NCCL_VERSION(2, 31, 0), "-D", "NCCL 2.31");
    if (options.device_kernel)
        lacks_op[OP_MULSUM] = leave_out(false, options.op, OP_MULSUM, "mulsum", "the library's own kernels, not -D");
}
