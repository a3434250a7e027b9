/* tutti_device/primitives.h for the stand-ins. Like AMD's GPUs, they have no named barriers. */
#pragma once

#include "kernels/intrinsics.h"

#define tuttiThread thread_index
#define tuttiLane lane_index
#define tuttiWarpSize wave_lanes
#define tuttiBlockSize block_threads
#define tuttiCountBits __builtin_popcountll
#define tuttiPause spin_pause
#define tuttiLoad(address) load_relaxed(address, system)
#define tuttiStore(address, value) store_relaxed(address, value, system)
#define tuttiLoad64 tuttiLoad
#define tuttiStore64 tuttiStore
#define tuttiIncrement(address) fetch_add(address, 1, system)
#define tuttiAcquire() acquire_fence(system)
#define tuttiRelease() release_fence(system)
#define tuttiWarpSync(lanes) (standin_signals++, wave_sync(lanes))
#define tuttiBlockSync block_sync
#define TUTTI_SHARED SHARED
