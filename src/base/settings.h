/* The environment and the configuration files, read afresh for each communicator. */
#pragma once

#include "base/error.h"
#include <stdbool.h>
#include <stdint.h>

enum device_kind { DEVICE_AUTO, DEVICE_HOST, DEVICE_CUDA, DEVICE_HIP };
enum simd_level { SIMD_AUTO, SIMD_PORTABLE, SIMD_AVX2, SIMD_AVX512, SIMD_NEON };
enum gpu_path { GPU_PATH_AUTO, GPU_PATH_SPIN, GPU_PATH_TURNS, GPU_PATH_RELAY };
enum socket_family { FAMILY_AUTO, FAMILY_IPV4, FAMILY_IPV6 };
enum net_kind { NET_AUTO, NET_SOCKET, NET_UCX, NET_IB };

typedef bool setting_FLAG;
typedef int setting_CHOICE;
typedef long setting_INTEGER;
typedef size_t setting_BYTES;
typedef uint64_t setting_SECONDS; /* held in nanoseconds */
typedef char setting_TEXT[256];
typedef char setting_SECRET[256]; /* never printed */

struct settings {
#define SETTING(type, field, ...) setting_##type field;
#include "base/settings_table.h"
#undef SETTING
};

/* A bad value is an error that quotes it. */
ncclResult_t settings_load(struct settings *settings);

/* The settings that all ranks must agree on, as NAME=value lines in the table's order. */
enum { SETTINGS_AGREED_BYTES = 1024 };
void settings_agreed(const struct settings *settings, char text[SETTINGS_AGREED_BYTES]);
