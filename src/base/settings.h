/* The environment and the configuration files, read afresh for each communicator. */
#pragma once

#include "base/error.h"
#include <stdbool.h>
#include <stdint.h>

enum device_kind { DEVICE_AUTO, DEVICE_HOST, DEVICE_CUDA, DEVICE_HIP };
enum simd_level { SIMD_AUTO, SIMD_PORTABLE, SIMD_AVX2, SIMD_AVX512, SIMD_NEON };
enum kernel_copy { KERNEL_COPY_AUTO, KERNEL_COPY_NEVER, KERNEL_COPY_ALWAYS };
enum gpu_path { GPU_PATH_AUTO, GPU_PATH_SPIN, GPU_PATH_TIME_SLICED, GPU_PATH_PROXY };
enum socket_family { FAMILY_AUTO, FAMILY_IPV4, FAMILY_IPV6 };
enum net_kind { NET_AUTO, NET_SOCKET, NET_UCX, NET_IB, NET_PLUGIN };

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

/* A bad TUTTI_ value is an error that quotes it, and leaves that setting at its default. A bad NCCL_ value gets a
 * notice instead, since sites set them for jobs that NCCL then runs. */
ncclResult_t settings_load(struct settings *settings);

enum net_kind settings_net_kind(const struct settings *settings);

/* The settings that all ranks must agree on, as NAME=value lines in the table's order. */
enum { SETTINGS_AGREED_BYTES = 2048 };
void settings_agreed(const struct settings *settings, char text[SETTINGS_AGREED_BYTES]);

/* The table, for whatever lists settings or takes them by name. */
enum setting_type { TYPE_FLAG, TYPE_CHOICE, TYPE_INTEGER, TYPE_BYTES, TYPE_SECONDS, TYPE_TEXT, TYPE_SECRET };
enum {
#define SETTING(type, field, ...) SETTING_##field,
#include "base/settings_table.h"
#undef SETTING
    SETTINGS
};

struct setting {
    const char *name, *fallback, *words, *description;
    enum setting_type type;
    bool agreed;
    size_t offset; /* of its field in struct settings */
};
extern const struct setting settings_table[SETTINGS];

static inline bool setting_is_nccl_s(const struct setting *setting)
{
    return setting->name[0] == 'N';
}

/* NULL if there is none. */
const struct setting *setting_named(const char *name, size_t length);
/* False if the text is no value of the setting. */
bool setting_parse(const struct setting *setting, const char *text, struct settings *settings);
/* A secret comes out as "(set)", which setting_parse refuses. */
const char *setting_format(const struct setting *setting, const struct settings *settings, setting_TEXT text);

/* What the user wrote, before it is understood. Start from zeroes. */
struct setting_texts {
    struct setting_text {
        const char *origin; /* NULL if nobody set it */
        bool too_long, in_this_file;
        setting_TEXT value;
    } at[SETTINGS];
    char complaints[1024]; /* a line for each misspelt name, unreadable file or ignored value */
};
#define settings_complain(texts, ...) APPEND((texts)->complaints, sizeof(texts)->complaints, __VA_ARGS__)

/* Takes NAME=value lines, which need no final zero, over what is there. It neither logs nor does I/O. */
void settings_scan(struct setting_texts *texts, const char *lines, size_t size, const char *origin);
/* Scans the configuration files and then the environment. It does not log. */
void settings_gather(struct setting_texts *texts);
ncclResult_t settings_parse(struct setting_texts *texts, struct settings *settings);
