/* Linked around ncclAllReduce, to show that the matrix notices each kind of wrong byte. */
#include "matrix/forms.h"
#include <stdlib.h>
#include <string.h>

__typeof__(ncclAllReduce) __real_ncclAllReduce, __wrap_ncclAllReduce;

ncclResult_t __wrap_ncclAllReduce(const void *send, void *recv, size_t count, ncclDataType_t type, ncclRedOp_t op,
                                  ncclComm_t comm, tuttiStream_t stream)
{
    const char *where = getenv("SABOTAGE") ?: "";
    size_t bytes = count * type_at(type, false)->bytes;
    bool strikes = count > 2 * PERIOD && send != recv;
    if (strikes && strcmp(where, "operator") == 0 && op == ncclAvg)
        op = ncclSum;
    ncclResult_t result = __real_ncclAllReduce(send, recv, count, type, op, comm, stream);
    if (strikes && strcmp(where, "guard") == 0)
        ((char *)recv)[bytes] ^= 1;
    if (strikes && strcmp(where, "input") == 0)
        ((char *)send)[bytes - 1] ^= 1;
    return result;
}
