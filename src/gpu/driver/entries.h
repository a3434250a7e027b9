/* Each entry point: its field, its names in CUDA and HIP, and its parameters. The includer defines DRIVER_ENTRY. */
DRIVER_ENTRY(init, "cuInit", "hipInit", unsigned flags)
DRIVER_ENTRY(count_devices, "cuDeviceGetCount", "hipGetDeviceCount", int *count)
DRIVER_ENTRY(device_name, "cuDeviceGetName", "hipDeviceGetName", char *name, int bytes, int ordinal)
DRIVER_ENTRY(device_bus_id, "cuDeviceGetPCIBusId", "hipDeviceGetPCIBusId", char *id, int bytes, int ordinal)
DRIVER_ENTRY(device_uuid, "cuDeviceGetUuid_v2", "hipDeviceGetUuid", uint8_t *uuid, int ordinal)
DRIVER_ENTRY(device_memory, "cuDeviceTotalMem_v2", "hipDeviceTotalMem", size_t *bytes, int ordinal)
DRIVER_ENTRY(describe, "cuDeviceGetAttribute", "hipGetDeviceProperties", struct gpu_properties *the_rest, int ordinal)
DRIVER_ENTRY(can_access_peer, "cuDeviceCanAccessPeer", "hipDeviceCanAccessPeer", int *can, int ordinal, int peer)
DRIVER_ENTRY(are_linked, "cuDeviceGetP2PAttribute", "hipExtGetLinkTypeAndHopCount", int *linked, int ordinal, int peer)
DRIVER_ENTRY(has_fabric_handles, "cuDeviceGetAttribute", NULL, int *has, int ordinal)
DRIVER_ENTRY(device_context, "cuDevicePrimaryCtxRetain", "hipGetDevice", void **context, int ordinal)
DRIVER_ENTRY(get_context, "cuCtxGetCurrent", "hipGetDevice", void **context)
DRIVER_ENTRY(set_context, "cuCtxSetCurrent", "hipSetDevice", void *context)
DRIVER_ENTRY(create_context, "cuCtxCreate_v2", NULL, void **context, unsigned flags, int ordinal)
DRIVER_ENTRY(pop_context, "cuCtxPopCurrent_v2", NULL, void **context)
DRIVER_ENTRY(context_ordinal, "cuCtxGetDevice", "hipGetDevice", int *ordinal)
DRIVER_ENTRY(context_id, "cuCtxGetId", NULL, void *context, uint64_t *id)
DRIVER_ENTRY(enable_peer, "cuCtxEnablePeerAccess", "hipDeviceEnablePeerAccess", void *context, unsigned flags)

DRIVER_ENTRY(load_module, "cuModuleLoadDataEx", "hipModuleLoadData", void **module, const void *image)
DRIVER_ENTRY(find_function, "cuModuleGetFunction", "hipModuleGetFunction", void **function, void *module,
             const char *name)
DRIVER_ENTRY(function_attribute, "cuFuncGetAttribute", "hipFuncGetAttribute", int *value, int attribute, void *function)
DRIVER_ENTRY(occupancy, "cuOccupancyMaxActiveBlocksPerMultiprocessor",
             "hipModuleOccupancyMaxActiveBlocksPerMultiprocessor", int *blocks, void *function, int threads,
             size_t shared_bytes)
DRIVER_ENTRY(launch, "cuLaunchKernel", "hipModuleLaunchKernel", void *function, unsigned blocks, unsigned blocks_y,
             unsigned blocks_z, unsigned threads, unsigned threads_y, unsigned threads_z, unsigned shared_bytes,
             void *stream, void **arguments, void **extra)

DRIVER_ENTRY(alloc_device, "cuMemAlloc_v2", "hipMalloc", void **memory, size_t bytes)
DRIVER_ENTRY(alloc_flags, "cuMemAlloc_v2", "hipExtMallocWithFlags", void **memory, size_t bytes)
DRIVER_ENTRY(alloc_fine_grained, "cuMemAlloc_v2", "hipExtMallocWithFlags", void **memory, size_t bytes)
DRIVER_ENTRY(alloc_managed, "cuMemAllocManaged", "hipMallocManaged", void **memory, size_t bytes, unsigned flags)
DRIVER_ENTRY(alloc_pinned, "cuMemHostAlloc", "hipHostMalloc", void **memory, size_t bytes, unsigned flags)
DRIVER_ENTRY(free_device, "cuMemFree_v2", "hipFree", void *memory)
DRIVER_ENTRY(free_pinned, "cuMemFreeHost", "hipHostFree", void *memory)
DRIVER_ENTRY(memory_left, "cuMemGetInfo_v2", "hipMemGetInfo", size_t *left, size_t *total)
DRIVER_ENTRY(register_host, "cuMemHostRegister_v2", "hipHostRegister", void *memory, size_t bytes, unsigned flags)
DRIVER_ENTRY(unregister_host, "cuMemHostUnregister", "hipHostUnregister", void *memory)
DRIVER_ENTRY(host_device_address, "cuMemHostGetDevicePointer_v2", "hipHostGetDevicePointer", void **address,
             void *memory, unsigned flags)
DRIVER_ENTRY(pointer_info, "cuPointerGetAttributes", "hipPointerGetAttributes", struct pointer_info *info,
             const void *pointer)
DRIVER_ENTRY(address_range, "cuMemGetAddressRange_v2", "hipMemGetAddressRange", void **base, size_t *bytes,
             const void *pointer)
DRIVER_ENTRY(ipc_export, "cuIpcGetMemHandle", "hipIpcGetMemHandle", struct ipc_handle *handle, void *base)
DRIVER_ENTRY(ipc_open, "cuIpcOpenMemHandle_v2", "hipIpcOpenMemHandle", void **base, struct ipc_handle handle,
             unsigned flags)
DRIVER_ENTRY(ipc_close, "cuIpcCloseMemHandle", "hipIpcCloseMemHandle", void *base)
DRIVER_ENTRY(export_range, "cuMemGetHandleForAddressRange", "hipMemGetHandleForAddressRange", int *descriptor,
             void *memory, size_t bytes, int type, uint64_t flags)
DRIVER_ENTRY(copy, "cuMemcpyAsync", "hipMemcpyAsync", void *to, const void *from, size_t bytes, void *stream)
DRIVER_ENTRY(fill, "cuMemsetD8Async", "hipMemsetD8Async", void *to, unsigned char value, size_t bytes, void *stream)

DRIVER_ENTRY(virtual_granularity, "cuMemGetAllocationGranularity", "hipMemGetAllocationGranularity", size_t *bytes,
             const struct virtual_properties *properties, int option)
DRIVER_ENTRY(virtual_reserve, "cuMemAddressReserve", "hipMemAddressReserve", void **address, size_t bytes,
             size_t alignment, void *wanted, uint64_t flags)
DRIVER_ENTRY(virtual_unreserve, "cuMemAddressFree", "hipMemAddressFree", void *address, size_t bytes)
DRIVER_ENTRY(virtual_create, "cuMemCreate", "hipMemCreate", physical_handle *handle, size_t bytes,
             const struct virtual_properties *properties, uint64_t flags)
DRIVER_ENTRY(virtual_create_flags, "cuMemCreate", "hipMemCreate", physical_handle *handle, size_t bytes,
             const struct virtual_properties *properties, uint64_t flags)
DRIVER_ENTRY(virtual_retain, "cuMemRetainAllocationHandle", NULL, physical_handle *handle, void *address)
DRIVER_ENTRY(virtual_release, "cuMemRelease", "hipMemRelease", physical_handle handle)
DRIVER_ENTRY(virtual_export, "cuMemExportToShareableHandle", "hipMemExportToShareableHandle", int *descriptor,
             physical_handle handle, int type, uint64_t flags)
DRIVER_ENTRY(virtual_import, "cuMemImportFromShareableHandle", "hipMemImportFromShareableHandle",
             physical_handle *handle, void *descriptor, int type)
DRIVER_ENTRY(virtual_map, "cuMemMap", "hipMemMap", void *address, size_t bytes, size_t offset, physical_handle handle,
             uint64_t flags)
DRIVER_ENTRY(virtual_allow, "cuMemSetAccess", "hipMemSetAccess", void *address, size_t bytes,
             const struct virtual_access *access, size_t count)
DRIVER_ENTRY(virtual_unmap, "cuMemUnmap", "hipMemUnmap", void *address, size_t bytes)

DRIVER_ENTRY(stream_create, "cuStreamCreate", "hipStreamCreateWithFlags", void **stream, unsigned flags)
DRIVER_ENTRY(stream_create_masked, NULL, "hipExtStreamCreateWithCUMask", void **stream, uint32_t words,
             const uint32_t *mask)
DRIVER_ENTRY(stream_destroy, "cuStreamDestroy_v2", "hipStreamDestroy", void *stream)
DRIVER_ENTRY(stream_synchronize, "cuStreamSynchronize", "hipStreamSynchronize", void *stream)
DRIVER_ENTRY(stream_query, "cuStreamQuery", "hipStreamQuery", void *stream)
DRIVER_ENTRY(stream_values, "cuStreamBatchMemOp", "hipStreamWaitValue", void *stream, const struct stream_value *values,
             size_t count)
DRIVER_ENTRY(stream_call, "cuLaunchHostFunc", "hipLaunchHostFunc", void *stream, void (*function)(void *),
             void *argument)
DRIVER_ENTRY(event_create, "cuEventCreate", "hipEventCreateWithFlags", void **event, unsigned flags)
DRIVER_ENTRY(event_destroy, "cuEventDestroy_v2", "hipEventDestroy", void *event)
DRIVER_ENTRY(event_record, "cuEventRecordWithFlags", "hipEventRecord", void *event, void *stream, unsigned external)
DRIVER_ENTRY(event_wait, "cuStreamWaitEvent", "hipStreamWaitEvent", void *stream, void *event, unsigned external)
DRIVER_ENTRY(event_query, "cuEventQuery", "hipEventQuery", void *event)
DRIVER_ENTRY(event_synchronize, "cuEventSynchronize", "hipEventSynchronize", void *event)
DRIVER_ENTRY(event_elapsed, "cuEventElapsedTime", "hipEventElapsedTime", float *milliseconds, void *start, void *end)

DRIVER_ENTRY(capture_info, "cuStreamGetCaptureInfo_v2", "hipStreamGetCaptureInfo_v2", void *stream, int *status,
             uint64_t *id, void **graph, void ***last_nodes, size_t *count)
DRIVER_ENTRY(event_trail, "cuGraphAddEventRecordNode", "hipGraphAddEventRecordNode", void *event, void *stream,
             struct trail *trail)
DRIVER_ENTRY(swap_capture_mode, "cuThreadExchangeStreamCaptureMode", "hipThreadExchangeStreamCaptureMode",
             enum capture_mode *mode)
DRIVER_ENTRY(capture_begin, "cuStreamBeginCapture_v2", "hipStreamBeginCapture", void *stream, enum capture_mode mode)
DRIVER_ENTRY(capture_end, "cuStreamEndCapture", "hipStreamEndCapture", void *stream, void **graph)
DRIVER_ENTRY(object_create, "cuUserObjectCreate", "hipUserObjectCreate", void **object, void *argument,
             void (*release)(void *), unsigned references, unsigned flags)
DRIVER_ENTRY(graph_retain, "cuGraphRetainUserObject", "hipGraphRetainUserObject", void *graph, void *object,
             unsigned references, unsigned flags)
DRIVER_ENTRY(graph_instantiate, "cuGraphInstantiateWithFlags", "hipGraphInstantiateWithFlags", void **executable,
             void *graph, uint64_t flags)
DRIVER_ENTRY(graph_destroy, "cuGraphDestroy", "hipGraphDestroy", void *graph)
DRIVER_ENTRY(graph_launch, "cuGraphLaunch", "hipGraphLaunch", void *executable, void *stream)
DRIVER_ENTRY(executable_destroy, "cuGraphExecDestroy", "hipGraphExecDestroy", void *executable)
#undef DRIVER_ENTRY
