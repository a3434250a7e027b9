/* An all-reduce with what follows it in a transformer's layer. */
#include "api/checks.h"
#include "base/rms_norm.h"
#include <tutti.h>

struct norm_step {
    struct group_step step;
    struct rms_norm norm;
    void *stream;
};

static ncclResult_t run_step(const struct group_step *step)
{
    const struct norm_step *own = (const struct norm_step *)step;
    return step->comm->engine->rms_norm(&step->comm->engine_rank, &own->norm, own->stream);
}

static ncclResult_t add_calls(struct ncclComm *comm, const void *send, struct rms_norm norm, void *stream,
                              const char *function)
{
    struct call call = {CALL_ALL_REDUCE, norm.type, OP_SUM, .send = send, .recv = norm.data, .stream = stream};
    TRY(group_enlist(comm, function));
    REJECT_FOR(function, !element_is_common_float(norm.type), "the type must be float32, float16 or bfloat16, not %s",
               element_name(norm.type));
    REJECT_FOR(function, !(norm.epsilon >= 0), "epsilon is %g, but must be 0 or more", norm.epsilon);
    REJECT_FOR(function, __builtin_mul_overflow(norm.rows, norm.width, &call.count),
               "%zu rows of %zu are more than memory can hold", norm.rows, norm.width);
    TRY(check_call(comm, &call, function));
    if (!call.count)
        return group_add(comm, &call);
    TRY(check_buffer(&call, norm.residual, "residual", function));
    TRY(check_buffer(&call, norm.weight, "weight", function));
    size_t bytes = call_bytes(&call), row = bytes / norm.rows;
    REJECT_FOR(function,
               ranges_overlap(norm.residual, bytes, norm.data, bytes) ||
                   ranges_overlap(norm.weight, row, norm.data, bytes) ||
                   ranges_overlap(norm.weight, row, norm.residual, bytes),
               "the output, the residual and the weight must not overlap");
    struct norm_step step = {{comm, run_step, .last = true}, norm, stream};
    TRY(group_add_step(&step.step, sizeof step));
    call.norm = &((const struct norm_step *)group_newest_step())->norm;
    return group_add(comm, &call);
}

ncclResult_t tuttiAllReduceAddRMSNorm(const void *send, void *recv, void *residual, const void *weight, size_t rows,
                                      size_t width, float epsilon, ncclDataType_t type, ncclComm_t comm,
                                      tuttiStream_t stream)
{
    struct rms_norm norm = {recv, residual, weight, rows, width, epsilon, (enum element)type};
    group_start();
    return group_end(add_calls(comm, send, norm, stream, __func__));
}
