/* The settings, through NCCL's parameter calls. A handle is a row of the table, and each call reads afresh. */
#include "api/checks.h"
#include "base/log.h"

static ncclResult_t load(ncclParamHandle_t handle, struct settings *settings, const struct setting **setting)
{
    uintptr_t offset = (uintptr_t)handle - (uintptr_t)settings_table;
    if (offset >= sizeof settings_table || offset % sizeof *settings_table)
        return fail(ncclInvalidArgument, "%p is not a handle from ncclParamBind", (void *)handle);
    *setting = (const struct setting *)handle;
    return settings_load(settings);
}

static ncclResult_t read_text(ncclParamHandle_t handle, setting_TEXT text)
{
    struct settings settings;
    const struct setting *setting;
    TRY(load(handle, &settings, &setting));
    setting_format(setting, &settings, text);
    return ncclSuccess;
}

static bool is_number(const struct setting *setting)
{
    return setting->type == TYPE_FLAG || setting->type == TYPE_INTEGER || setting->type == TYPE_BYTES;
}

static ncclResult_t read_number(ncclParamHandle_t handle, int64_t least, uint64_t most, uint64_t *bits)
{
    struct settings settings;
    const struct setting *setting;
    TRY(load(handle, &settings, &setting));
    if (!is_number(setting))
        return fail(ncclInvalidArgument, "%s is not an integer. Use ncclParamGetStr", setting->name);
    const void *field = (const char *)&settings + setting->offset;
    *bits = setting->type == TYPE_FLAG ? *(const bool *)field : *(const uint64_t *)field;
    bool negative = setting->type == TYPE_INTEGER && (int64_t)*bits < 0;
    if (negative ? (int64_t)*bits < least : *bits > most)
        return fail(ncclInvalidArgument, "The value of %s does not fit the type asked for", setting->name);
    return ncclSuccess;
}

#define NUMBER_GETTER(suffix, integer, least, most)                                     \
    ncclResult_t ncclParamGet##suffix(ncclParamHandle_t handle, typeof(integer) *value) \
    {                                                                                   \
        uint64_t bits;                                                                  \
        REQUIRE(value);                                                                 \
        TRY(read_number(handle, least, most, &bits));                                   \
        *value = (integer)bits;                                                         \
        return ncclSuccess;                                                             \
    }

NUMBER_GETTER(I8, int8_t, INT8_MIN, INT8_MAX)
NUMBER_GETTER(I16, int16_t, INT16_MIN, INT16_MAX)
NUMBER_GETTER(I32, int32_t, INT32_MIN, INT32_MAX)
NUMBER_GETTER(I64, int64_t, INT64_MIN, INT64_MAX)
NUMBER_GETTER(U8, uint8_t, 0, UINT8_MAX)
NUMBER_GETTER(U16, uint16_t, 0, UINT16_MAX)
NUMBER_GETTER(U32, uint32_t, 0, UINT32_MAX)
NUMBER_GETTER(U64, uint64_t, 0, UINT64_MAX)

ncclResult_t ncclParamBind(ncclParamHandle_t *handle, const char *name)
{
    REQUIRE(handle);
    REQUIRE(name);
    const struct setting *setting = setting_named(name, strlen(name));
    if (!setting)
        return fail(ncclInvalidArgument, "\"%s\" is not a setting. `tutti env` lists them", name);
    *handle = (ncclParamHandle_t)setting;
    return ncclSuccess;
}

ncclResult_t ncclParamGetStr(ncclParamHandle_t handle, const char **value)
{
    static _Thread_local setting_TEXT text;
    REQUIRE(value);
    TRY(read_text(handle, text));
    *value = text;
    return ncclSuccess;
}

/* A number comes as 64 bits, and anything else as a string with its final zero. */
ncclResult_t ncclParamGet(ncclParamHandle_t handle, void *value, int capacity, int *bytes)
{
    setting_TEXT text;
    uint64_t bits;
    REQUIRE(value);
    REQUIRE(bytes);
    TRY(read_text(handle, text));
    bool number = is_number((const struct setting *)handle);
    if (number)
        TRY(read_number(handle, INT64_MIN, UINT64_MAX, &bits));
    int size = (int)(number ? sizeof bits : strlen(text) + 1);
    REJECT(size > capacity, "the value takes %d bytes, but there is room for %d", size, capacity);
    memcpy(value, number ? (void *)&bits : text, size);
    *bytes = size;
    return ncclSuccess;
}

ncclResult_t ncclParamGetParameter(const char *name, const char **value, int *length)
{
    static _Thread_local setting_TEXT text;
    ncclParamHandle_t handle;
    REQUIRE(value);
    REQUIRE(length);
    *value = NULL;
    *length = 0;
    TRY(ncclParamBind(&handle, name));
    TRY(read_text(handle, text));
    *value = text;
    *length = (int)strlen(text);
    return ncclSuccess;
}

ncclResult_t ncclParamGetAllParameterKeys(const char ***names, int *count)
{
    static const char *all[] = {
#define SETTING(type, field, name, ...) name,
#include "base/settings_table.h"
#undef SETTING
    };
    REQUIRE(names);
    REQUIRE(count);
    *names = all;
    *count = SETTINGS;
    return ncclSuccess;
}

void ncclParamDumpAll(void)
{
    struct settings settings;
    setting_TEXT text;
    if (settings_load(&settings) != ncclSuccess) {
        log_print("%s", error_text());
        return;
    }
    for (int i = 0; i < SETTINGS; i++)
        log_print("%s=%s", settings_table[i].name, setting_format(&settings_table[i], &settings, text));
}
