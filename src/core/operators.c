#include "core/operators.h"
#include <stdlib.h>
#include <string.h>

enum { MAX_OPERATORS = 1 << 16 };

struct custom_operator {
    const struct ncclComm *comm; /* NULL if the slot is free */
    enum element type;
    struct premultiplier premultiplier;
};

/* One table for the process, so that an operator given to the wrong communicator is noticed. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct custom_operator *operators;
static size_t noperators;

static struct custom_operator *find(const struct ncclComm *comm, unsigned op)
{
    size_t slot = (size_t)op - ncclNumOps;
    return slot < noperators && operators[slot].comm == comm ? &operators[slot] : NULL;
}

static ncclResult_t add(const struct custom_operator *made, ncclRedOp_t *op)
{
    size_t slot = 0;
    while (slot < noperators && operators[slot].comm)
        slot++;
    if (slot == MAX_OPERATORS)
        return fail(ncclInvalidUsage, "A process holds at most %d operators. Call ncclRedOpDestroy", MAX_OPERATORS);
    if (slot == noperators) {
        struct custom_operator *more = reallocarray(operators, slot + 1, sizeof *more);
        if (!more)
            return fail(ncclSystemError, "Out of host memory for an operator");
        operators = more;
        noperators++;
    }
    operators[slot] = *made;
    *op = ncclNumOps + slot;
    return ncclSuccess;
}

ncclResult_t ncclRedOpCreatePreMulSum(ncclRedOp_t *op, void *scalar, ncclDataType_t type,
                                      ncclScalarResidence_t residence, ncclComm_t comm)
{
    HOLD(comm);
    REQUIRE(op);
    REQUIRE(scalar);
    if ((unsigned)type >= ncclNumTypes)
        return fail(ncclInvalidArgument, "%s: %d is not a data type", __func__, (int)type);
    struct custom_operator made = {comm, (enum element)type, {.present = true}};
    if (residence == ncclScalarHostImmediate)
        memcpy(&made.premultiplier.bits, scalar, element_bytes(made.type));
    else if (residence == ncclScalarDevice)
        made.premultiplier.address = scalar;
    else
        return fail(ncclInvalidArgument, "%s: %d is not a scalar residence", __func__, (int)residence);
    pthread_mutex_lock(&lock);
    ncclResult_t result = add(&made, op);
    pthread_mutex_unlock(&lock);
    return result;
}

ncclResult_t ncclRedOpDestroy(ncclRedOp_t op, ncclComm_t comm)
{
    HOLD(comm);
    pthread_mutex_lock(&lock);
    struct custom_operator *found = find(comm, op);
    if (found)
        found->comm = NULL;
    pthread_mutex_unlock(&lock);
    if (!found)
        return fail(ncclInvalidArgument, "%s: %d is not an operator made for this communicator", __func__, (int)op);
    return ncclSuccess;
}

ncclResult_t operator_apply(const struct ncclComm *comm, struct call *call, const char *function)
{
    pthread_mutex_lock(&lock);
    const struct custom_operator *found = find(comm, call->op);
    struct custom_operator copy = found ? *found : (struct custom_operator){0};
    pthread_mutex_unlock(&lock);
    if (!found)
        return fail(ncclInvalidArgument, "%s: %d is not an operator of this communicator", function, (int)call->op);
    if (copy.type != call->type)
        return fail(ncclInvalidArgument, "%s: the operator was made for %s, not %s", function, element_name(copy.type),
                    element_name(call->type));
    call->op = OP_SUM;
    call->premultiplier = copy.premultiplier;
    return ncclSuccess;
}

void operators_forget(const struct ncclComm *comm)
{
    pthread_mutex_lock(&lock);
    for (size_t slot = 0; slot < noperators; slot++)
        if (operators[slot].comm == comm)
            operators[slot].comm = NULL;
    pthread_mutex_unlock(&lock);
}
