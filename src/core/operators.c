#include "core/operators.h"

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

ncclResult_t operator_create(const struct ncclComm *comm, enum element type, struct premultiplier factor,
                             ncclRedOp_t *op)
{
    LOCK_GUARD(&lock);
    return add(&(struct custom_operator){comm, type, factor}, op);
}

bool operator_destroy(const struct ncclComm *comm, ncclRedOp_t op)
{
    LOCK_GUARD(&lock);
    struct custom_operator *found = find(comm, op);
    if (found)
        found->comm = NULL;
    return found;
}

ncclResult_t operator_apply(const struct ncclComm *comm, struct call *call, const char *function)
{
    LOCK_GUARD(&lock);
    const struct custom_operator *found = find(comm, call->op);
    if (!found)
        return fail(ncclInvalidArgument, "%s: %d is not an operator of this communicator", function, (int)call->op);
    if (found->type != call->type)
        return fail(ncclInvalidArgument, "%s: the operator was made for %s, not %s", function,
                    element_name(found->type), element_name(call->type));
    call->op = OP_SUM;
    call->premultiplier = found->premultiplier;
    return ncclSuccess;
}

void operators_forget(const struct ncclComm *comm)
{
    LOCK_GUARD(&lock);
    for (size_t slot = 0; slot < noperators; slot++)
        if (operators[slot].comm == comm)
            operators[slot].comm = NULL;
}
