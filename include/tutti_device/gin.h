/* The functions for networking from kernels (GIN) that nccl_device_wrapper.h declares. Include that header, not this.
 */
#ifndef TUTTI_DEVICE_GIN_H_
#define TUTTI_DEVICE_GIN_H_

TUTTI_GETTER(ncclGinBarrierHandle, RailGinBarrier, railGinBarrier)
TUTTI_GETTER(ncclGinBarrierHandle, WorldGinBarrier, worldGinBarrier)
TUTTI_GETTER(ncclLsaBarrierHandle, HybridLsaBarrier, hybridLsaBarrier)
TUTTI_GETTER(ncclGinBarrierHandle, HybridRailGinBarrier, hybridRailGinBarrier)

TUTTI_DEVICE_HELPER ncclGin_C tuttiGinOpen(const ncclDevComm *comm, int contextIndex)
{
    ncclGin_C net = {comm, (const tuttiGinContext *)comm->ginHandles[0] + contextIndex,
                     comm->ginSignalShadows + (size_t)contextIndex * comm->ginSignalCount};
    return net;
}

TUTTI_DEVICE_CALL void ncclGin_C_init(ncclGin_C *net, unsigned backendMask, tuttiDevCommRef comm, int contextIndex)
{
    (void)backendMask;
    *net = tuttiGinOpen(TUTTI_COMM, contextIndex);
}

/* False if the communicator has failed first. */
TUTTI_DEVICE_HELPER bool tuttiGinAwaitProxy(const tuttiGinContext *context, const uint32_t *abortFlag, int peer,
                                            uint32_t consumed)
{
    for (uint32_t polls = 1; (int32_t)(tuttiLoad(context->consumed + peer) - consumed) < 0; polls++)
        if (!tuttiMayWait(abortFlag, polls))
            return false;
    return true;
}

/* Gives the number of descriptors that the proxy will have consumed once it is done with this one. */
TUTTI_DEVICE_HELPER uint32_t tuttiGinPost(const tuttiGinContext *context, const uint32_t *abortFlag, int peer,
                                          const tuttiGinDescriptor *given)
{
    uint32_t number = tuttiIncrement(context->produced + peer);
    uint64_t *words = context->queues[(size_t)peer * context->depth + (number & (context->depth - 1))].words;
    if (tuttiGinAwaitProxy(context, abortFlag, peer, number + 1 - context->depth)) {
        /* The group's writes to the source, before the proxy reads it. */
        tuttiRelease();
        for (int i = 0; i < TUTTI_GIN_WORDS; i++)
            tuttiStore64(words + i, given->words[i] | 1);
    }
    return number + 1;
}

TUTTI_DEVICE_HELPER void tuttiGinPostTo(const ncclGin_C *net, ncclTeam team, int peer, const tuttiGinDescriptor *given)
{
    tuttiGinPost(net->context, net->comm->abortFlag, net->comm->rank + (peer - team.rank) * team.stride, given);
}

TUTTI_DEVICE_HELPER void tuttiGinPostOnce(const ncclGin_C *net, const ncclCoopAny *coop, ncclTeam team, int peer,
                                          const tuttiGinDescriptor *given)
{
    ncclCoopSync(coop);
    if (coop->rank == 0)
        tuttiGinPostTo(net, team, peer, given);
    ncclCoopSync(coop);
}

/* Either window may be NULL. */
TUTTI_DEVICE_HELPER tuttiGinDescriptor tuttiGinDescribe(unsigned kind, ncclWindow_t to, size_t toOffset,
                                                        ncclWindow_t from, size_t fromOffset, size_t bytes)
{
    tuttiGinDescriptor made = {{0}};
    made.kind = kind;
    made.bytes = bytes;
    made.toWindow = to ? to->ginWins[0] : 0;
    made.toOffset = toOffset;
    made.fromWindow = from ? from->ginWins[0] : 0;
    made.fromOffset = fromOffset;
    return made;
}

TUTTI_DEVICE_HELPER void tuttiGinAddSignal(tuttiGinDescriptor *made, bool isSignal, ncclGinSignal_t signal,
                                           ncclGinSignalOp_t operation, uint64_t amount)
{
    made->kind |= !isSignal ? 0 : operation == ncclGinSignalAdd ? TUTTI_GIN_SIGNAL_ADD : TUTTI_GIN_SIGNAL_INC;
    made->signal = signal;
    made->amountLow = amount;
    made->amountHigh = amount >> 16;
}

TUTTI_DEVICE_CALL void ncclGinPut(ncclGin_C *net, ncclTeam team, int peer, ncclWindow_t to, size_t toOffset,
                                  ncclWindow_t from, size_t fromOffset, size_t bytes, bool isSignal,
                                  ncclGinSignal_t signal, ncclGinSignalOp_t operation, uint64_t amount, bool isCounter,
                                  ncclGinCounter_t counter, ncclCoopAny coop, bool isDescriptor, void *descriptor,
                                  int givenRelease, int requiredRelease)
{
    (void)isDescriptor, (void)descriptor, (void)givenRelease, (void)requiredRelease;
    tuttiGinDescriptor made =
        tuttiGinDescribe(TUTTI_GIN_PUT | (isCounter ? TUTTI_GIN_COUNTER : 0), to, toOffset, from, fromOffset, bytes);
    made.counter = counter;
    tuttiGinAddSignal(&made, isSignal, signal, operation, amount);
    tuttiGinPostOnce(net, &coop, team, peer, &made);
}

TUTTI_DEVICE_CALL void ncclGinPutValue(ncclGin_C *net, ncclTeam team, int peer, ncclWindow_t to, size_t toOffset,
                                       uint64_t value, size_t bytes, bool isSignal, ncclGinSignal_t signal,
                                       ncclGinSignalOp_t operation, uint64_t amount, ncclCoopAny coop,
                                       bool isDescriptor, void *descriptor, int givenRelease, int requiredRelease)
{
    (void)isDescriptor, (void)descriptor, (void)givenRelease, (void)requiredRelease;
    tuttiGinDescriptor made = tuttiGinDescribe(TUTTI_GIN_PUT | TUTTI_GIN_INLINE, to, toOffset, NULL, 0, bytes);
    made.fromOffset = value << 16 >> 16 << TUTTI_GIN_INLINE_SHIFT;
    made.fromWindow = value >> 48 << TUTTI_GIN_INLINE_SHIFT;
    tuttiGinAddSignal(&made, isSignal, signal, operation, amount);
    tuttiGinPostOnce(net, &coop, team, peer, &made);
}

TUTTI_DEVICE_CALL void ncclGinSignal(ncclGin_C *net, ncclTeam team, int peer, bool isSignal, ncclGinSignal_t signal,
                                     ncclGinSignalOp_t operation, uint64_t amount, ncclCoopAny coop, bool isDescriptor,
                                     void *descriptor, int givenRelease, int requiredRelease)
{
    ncclGinPut(net, team, peer, NULL, 0, NULL, 0, 0, isSignal, signal, operation, amount, false, 0, coop, isDescriptor,
               descriptor, givenRelease, requiredRelease);
}

TUTTI_DEVICE_CALL void ncclGinGet(ncclGin_C *net, ncclTeam team, int peer, ncclWindow_t from, size_t fromOffset,
                                  ncclWindow_t to, size_t toOffset, size_t bytes, ncclCoopAny coop, bool isDescriptor,
                                  void *descriptor, uint32_t flags)
{
    (void)isDescriptor, (void)descriptor, (void)flags;
    tuttiGinDescriptor made = tuttiGinDescribe(TUTTI_GIN_GET, to, toOffset, from, fromOffset, bytes);
    tuttiGinPostOnce(net, &coop, team, peer, &made);
}

TUTTI_DEVICE_CALL void ncclGinFlush(ncclGin_C *net, ncclCoopAny coop, int order)
{
    ncclCoopSync(&coop);
    for (int peer = coop.rank; peer < net->context->nRanks; peer += coop.size) {
        tuttiGinAwaitProxy(net->context, net->comm->abortFlag, peer, tuttiLoad(net->context->produced + peer));
        tuttiAcquireFor(order);
    }
    ncclCoopSync(&coop);
}

TUTTI_DEVICE_HELPER uint64_t tuttiGinRead(const uint64_t *word, uint64_t reset, int bits, int order)
{
    uint64_t value = tuttiLoad64(word) - reset;
    tuttiAcquireFor(order);
    return value << (64 - bits) >> (64 - bits);
}

/* Values are compared in their low bits, which may have wrapped. */
TUTTI_DEVICE_HELPER void tuttiGinAwait(const ncclGin_C *net, const uint64_t *word, uint64_t least, int bits, int order)
{
    for (uint32_t polls = 1; (int64_t)((tuttiLoad64(word) - least) << (64 - bits)) < 0; polls++)
        if (!tuttiMayWait(net->comm->abortFlag, polls))
            break;
    tuttiAcquireFor(order);
}

TUTTI_DEVICE_CALL uint64_t ncclGinReadCounter(ncclGin_C *net, ncclGinCounter_t counter, int bits, int order)
{
    return tuttiGinRead(net->context->counters + counter, 0, bits, order);
}

TUTTI_DEVICE_CALL void ncclGinWaitCounter(ncclGin_C *net, ncclCoopAny coop, ncclGinCounter_t counter, uint64_t least,
                                          int bits, int order)
{
    ncclCoopSync(&coop);
    if (coop.rank == 0)
        tuttiGinAwait(net, net->context->counters + counter, least, bits, order);
    ncclCoopSync(&coop);
}

TUTTI_DEVICE_CALL void ncclGinResetCounter(ncclGin_C *net, ncclGinCounter_t counter)
{
    tuttiStore64(net->context->counters + counter, 0);
}

TUTTI_DEVICE_CALL uint64_t ncclGinReadSignal(ncclGin_C *net, ncclGinSignal_t signal, int bits, int order)
{
    return tuttiGinRead(net->context->signals + signal, net->context->signalResets[signal], bits, order);
}

TUTTI_DEVICE_HELPER void tuttiGinAwaitSignal(const ncclGin_C *net, ncclGinSignal_t signal, uint64_t least, int bits,
                                             int order)
{
    tuttiGinAwait(net, net->context->signals + signal, net->context->signalResets[signal] + least, bits, order);
}

TUTTI_DEVICE_CALL void ncclGinWaitSignal(ncclGin_C *net, ncclCoopAny coop, ncclGinSignal_t signal, uint64_t least,
                                         int bits, int order)
{
    ncclCoopSync(&coop);
    if (coop.rank == 0)
        tuttiGinAwaitSignal(net, signal, least, bits, order);
    ncclCoopSync(&coop);
}

TUTTI_DEVICE_CALL void ncclGinResetSignal(ncclGin_C *net, ncclGinSignal_t signal)
{
    net->context->signalResets[signal] = tuttiLoad64(net->context->signals + signal);
    net->shadows[signal] = 0;
}

TUTTI_DEVICE_CALL uint64_t *ncclGinGetSignalShadowPtr(ncclGin_C *net, ncclGinSignal_t signal)
{
    return net->shadows + signal;
}

TUTTI_DEVICE_CALL size_t ncclGinBarrierSession_C_size(void)
{
    return sizeof(ncclGinBarrierSession_C);
}

/* As in NCCL, a barrier has a signal for each sender, whose shadow counts the times that it has been passed. */
TUTTI_DEVICE_CALL void ncclGinBarrierSessionInit(ncclGinBarrierSession_C *session, ncclCoopAny coop, ncclGin_C net,
                                                 ncclTeam team, ncclGinBarrierHandle handle, uint32_t index)
{
    ncclGinBarrierSession_C made = {coop, net, team, handle.signal0 + index * team.nRanks};
    *session = made;
}

/* A signal follows the earlier puts to its peer, so that the signals alone give the fence for puts. */
TUTTI_DEVICE_CALL void ncclGinBarrierSessionSync(ncclGinBarrierSession_C *session, ncclCoopAny coop, int order,
                                                 unsigned fence)
{
    (void)coop;
    ncclGin_C *net = &session->net;
    ncclTeam team = session->team;
    int peers = team.nRanks - !(fence & ncclGinFencePut);
    tuttiGinDescriptor arrival = tuttiGinDescribe(TUTTI_GIN_PUT, NULL, 0, NULL, 0, 0);
    tuttiGinAddSignal(&arrival, true, session->firstSignal + team.rank, ncclGinSignalInc, 1);
    ncclCoopSync(&session->coop);
    for (int i = session->coop.rank; i < peers; i += session->coop.size)
        tuttiGinPostTo(net, team, (team.rank + 1 + i) % team.nRanks, &arrival);
    for (int i = session->coop.rank; i < peers; i += session->coop.size) {
        ncclGinSignal_t signal = session->firstSignal + (team.rank + 1 + i) % team.nRanks;
        tuttiGinAwaitSignal(net, signal, ++net->shadows[signal], 32, order);
    }
    if (fence & ncclGinFenceGet)
        ncclGinFlush(net, session->coop, order);
    ncclCoopSync(&session->coop);
}

TUTTI_DEVICE_CALL size_t ncclBarrierSession_C_size(void)
{
    return sizeof(ncclBarrierSession_C);
}

TUTTI_DEVICE_CALL void ncclBarrierSessionInit(ncclBarrierSession_C *session, ncclCoopAny coop, ncclTeam innerTeam,
                                              ncclTeam outerTeam, ncclGin_C net, ncclLsaBarrierHandle innerHandle,
                                              ncclGinBarrierHandle outerHandle, uint32_t index, bool multimem,
                                              ncclMultimemHandle multimemHandle)
{
    ncclLsaBarrierSessionInit(&session->inner, coop, TUTTI_COMM_AT(net.comm), innerTeam, innerHandle, index, multimem,
                              multimemHandle);
    ncclGinBarrierSessionInit(&session->outer, coop, net, outerTeam, outerHandle, index);
}

/* Signals do not pass between every two ranks here. The reply to an empty get shows that the puts before it are in. */
TUTTI_DEVICE_CALL void ncclBarrierSessionSync(ncclBarrierSession_C *session, ncclCoopAny coop, int order,
                                              unsigned fence)
{
    ncclGin_C *net = &session->outer.net;
    coop = session->outer.coop;
    tuttiGinDescriptor empty = tuttiGinDescribe(TUTTI_GIN_GET, NULL, 0, NULL, 0, 0);
    ncclCoopSync(&coop);
    for (int peer = coop.rank; fence & ncclGinFencePut && peer < net->context->nRanks; peer += coop.size)
        tuttiGinPost(net->context, net->comm->abortFlag, peer, &empty);
    if (fence != ncclGinFenceNone)
        ncclGinFlush(net, coop, order);
    ncclLsaBarrierSessionSync(&session->inner, coop, order);
    ncclGinBarrierSessionSync(&session->outer, coop, order, ncclGinFenceNone);
}

#endif
