/* The settings parser, and where it looks. */
#include "base/settings.h"
#include "base/util.h"
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include <cmocka.h>

static struct setting_texts texts;
static struct settings settings;

static ncclResult_t parse(const char *lines)
{
    texts = (struct setting_texts){0};
    settings_scan(&texts, lines, strlen(lines), "the test");
    return settings_parse(&texts, &settings);
}

static void values(void **state)
{
    (void)state;
    assert_int_equal(parse("\xef\xbb\xbfTUTTI_TIMEOUT = 0.25 \r\n#TUTTI_DEVICE=hip\n\nNCCL_MAX_CTAS=0x10\n"
                           "NCCL_NET=socket\nTUTTI_GPU_STAGING=3g\nNCCL_SOCKET_IFNAME=^=eth0,ib\n"
                           "NCCL_SHM_DISABLE=True\nTUTTI_WARN_AFTER=1\nTUTTI_WARN_AFTER=\nTUTTI_LINK_TIMEOUT=1e-12"),
                     ncclSuccess);
    assert_int_equal(settings.timeout, 250 * MILLISECOND);
    assert_int_equal(settings.device, DEVICE_AUTO);
    assert_int_equal(settings.max_ctas, 16);
    assert_string_equal(settings.net, "Socket");
    assert_int_equal(settings.gpu_staging, 3 * GIB);
    assert_string_equal(settings.socket_ifname, "^=eth0,ib");
    assert_true(settings.shm_disable);
    assert_int_equal(settings.warn_after, 30 * SECOND);
    assert_int_equal(settings.link_timeout, 1);
    assert_string_equal(texts.complaints, "");
}

static void bad_values_are_quoted(void **state)
{
    (void)state;
    static const char *const bad[][2] = {
        {"TUTTI_TIMEOUT", "-1"},          {"TUTTI_TIMEOUT", "nan"},     {"TUTTI_TIMEOUT", "1,5"},
        {"TUTTI_TIMEOUT", "5 # seconds"}, {"TUTTI_DEVICE", "cud"},      {"TUTTI_DEVICE", "auto|host"},
        {"TUTTI_REPRODUCIBLE", "yes"},    {"TUTTI_REPRODUCIBLE", "2"},  {"TUTTI_GPU_STAGING", "99999999999999999999"},
        {"TUTTI_GPU_STAGING", "-4"},      {"TUTTI_GPU_STAGING", "1MX"}, {"TUTTI_GPU_STAGING", "99999999T"}};
    char line[400];
    for (size_t i = 0; i < COUNT_OF(bad); i++) {
        snprintf(line, sizeof line, "%s=%s", bad[i][0], bad[i][1]);
        assert_int_equal(parse(line), ncclInvalidArgument);
        snprintf(line, sizeof line, "%s is \"%s\" in the test", bad[i][0], bad[i][1]);
        assert_non_null(strstr(error_text(), line));
    }
    snprintf(line, sizeof line, "TUTTI_KEY=%0255d", 7);
    assert_int_equal(parse(line), ncclSuccess);
    snprintf(line, sizeof line, "TUTTI_KEY=%0256d", 7);
    assert_int_equal(parse(line), ncclInvalidArgument);
    assert_string_equal(error_text(), "TUTTI_KEY, set in the test, is longer than 255 characters");
}

static void nccl_s_values_are_never_fatal(void **state)
{
    (void)state;
    static const char *const odd[][3] = {
        {"NCCL_SOCKET_FAMILY", "IPv4", "auto"}, {"NCCL_P2P_DISABLE", "NVL", "0"},
        {"NCCL_P2P_DISABLE", "1 # why", "1"},   {"NCCL_SHM_DISABLE", "2", "0"},
        {"NCCL_IB_DISABLE", "2", "1"},          {"NCCL_COMM_BLOCKING", "2", "-1"},
        {"NCCL_MAX_CTAS", "8.0", "8"},          {"NCCL_MAX_CTAS", "99999999999999999999", "0"}};
    char line[400];
    for (size_t i = 0; i < COUNT_OF(odd); i++) {
        snprintf(line, sizeof line, "%s=%s", odd[i][0], odd[i][1]);
        assert_int_equal(parse(line), ncclSuccess);
        assert_string_equal(setting_format(setting_named(odd[i][0], strlen(odd[i][0])), &settings, line), odd[i][2]);
        snprintf(line, sizeof line, "%s is \"%s\" in the test", odd[i][0], odd[i][1]);
        assert_non_null(strstr(texts.complaints, line));
    }
    for (const struct setting *setting = settings_table; setting < settings_table + SETTINGS; setting++) {
        if (!setting_is_nccl_s(setting))
            continue;
        snprintf(line, sizeof line, "%s=AWS Libfabric", setting->name);
        assert_int_equal(parse(line), ncclSuccess);
        snprintf(line, sizeof line, "%s=%0300d", setting->name, 7);
        assert_int_equal(parse(line), ncclSuccess);
        assert_non_null(strstr(texts.complaints, "is longer than 255"));
    }
}

static void a_file_s_first_line_wins_for_nccl_s_names(void **state)
{
    (void)state;
    assert_int_equal(parse("NCCL_SOCKET_IFNAME=eth0\nNCCL_SOCKET_IFNAME=eth0"), ncclSuccess);
    assert_string_equal(texts.complaints, "");
    assert_int_equal(parse("NCCL_SOCKET_IFNAME=eth0\nNCCL_SOCKET_IFNAME=ib0"), ncclSuccess);
    assert_string_equal(settings.socket_ifname, "eth0");
    assert_non_null(strstr(texts.complaints, "NCCL_SOCKET_IFNAME is set twice in the test"));
    const char nearer[] = "NCCL_SOCKET_IFNAME=lo";
    settings_scan(&texts, nearer, strlen(nearer), "a nearer file");
    assert_string_equal(texts.at[SETTING_socket_ifname].value, "lo");
}

static void misspelt_names(void **state)
{
    (void)state;
    static const char *const guesses[][2] = {{"TUTTI_REPRODUCABLE=1", "mean TUTTI_REPRODUCIBLE?"},
                                             {"TUTTI_device=host", "mean TUTTI_DEVICE?"},
                                             {"TUTTI_DEBUG=INFO", "mean NCCL_DEBUG?"},
                                             {"TUTTI_XY=1", "`tutti env` lists them"},
                                             {"TUTTI_=1", "`tutti env` lists them"}};
    for (size_t i = 0; i < COUNT_OF(guesses); i++) {
        assert_int_equal(parse(guesses[i][0]), ncclSuccess);
        assert_non_null(strstr(texts.complaints, guesses[i][1]));
    }
}

static void a_carriage_return_ends_a_line(void **state)
{
    (void)state;
    assert_int_equal(parse("# comment\rTUTTI_TIMEOUT=2\rTUTTI_ALGO=ring\r"), ncclSuccess);
    assert_int_equal(settings.timeout, 2 * SECOND);
    assert_string_equal(settings.algorithm, "ring");
}

static void printed_values_read_back(void **state)
{
    (void)state;
    assert_int_equal(parse("TUTTI_TIMEOUT=10.5\nTUTTI_SIMD=neon\nTUTTI_ALGO=ring"), ncclSuccess);
    for (const struct setting *setting = settings_table; setting < settings_table + SETTINGS; setting++) {
        setting_TEXT text;
        struct settings again;
        memcpy(&again, &settings, sizeof again);
        assert_true(setting_parse(setting, setting_format(setting, &settings, text), &again));
        assert_memory_equal(&again, &settings, sizeof again);
    }
}

static void agreed_settings_fit_and_ignore_spelling(void **state)
{
    (void)state;
    char one[SETTINGS_AGREED_BYTES], other[SETTINGS_AGREED_BYTES];
    parse("TUTTI_GPU_STAGING=1M\nTUTTI_TIMEOUT=1");
    settings_agreed(&settings, one);
    parse("TUTTI_GPU_STAGING=1024k");
    settings_agreed(&settings, other);
    assert_string_equal(one, other);
    assert_non_null(strstr(one, "TUTTI_GPU_STAGING=1048576\n"));
    for (int i = 0; i < SETTINGS; i++)
        if (settings_table[i].type == TYPE_TEXT)
            memset((char *)&settings + settings_table[i].offset, 'x', sizeof(setting_TEXT) - 1);
    settings_agreed(&settings, one);
    assert_true(strlen(one) < sizeof one - 1);
}

static void write_file(const char *path, const char *lines)
{
    FILE *file = fopen(path, "w");
    assert_true(file && fputs(lines, file) >= 0 && fclose(file) == 0);
}

static void the_nearest_source_wins(void **state)
{
    (void)state;
    char home[] = "/tmp/tutti-home-XXXXXX";
    assert_true(mkdtemp(home) && chdir(home) == 0);
    setenv("HOME", home, 1);
    write_file(".rccl.conf", "TUTTI_TIMEOUT=1\nTUTTI_WARN_AFTER=1\n");
    write_file(".nccl.conf", "TUTTI_WARN_AFTER=2\nTUTTI_LINK_TIMEOUT=overridden\n");
    write_file("chosen", "TUTTI_WARN_AFTER=4\n");
    setenv("TUTTI_LINK_TIMEOUT", "3", 1);
    assert_int_equal(settings_load(&settings), ncclSuccess);
    assert_true(settings.timeout == SECOND && settings.warn_after == 2 * SECOND && settings.link_timeout == 3 * SECOND);
    setenv("NCCL_CONF_FILE", "chosen", 1);
    assert_int_equal(settings_load(&settings), ncclSuccess);
    assert_true(settings.timeout == 0 && settings.warn_after == 4 * SECOND);

    static const char *const unreadable[][2] = {
        {"absent", "No such file"}, {".", "directory"}, {"/dev/zero", "larger"}};
    for (size_t i = 0; i < COUNT_OF(unreadable); i++) {
        texts = (struct setting_texts){0};
        setenv("NCCL_CONF_FILE", unreadable[i][0], 1);
        settings_gather(&texts);
        assert_non_null(strstr(texts.complaints, unreadable[i][1]));
    }
    assert_false(unlink(".rccl.conf") || unlink(".nccl.conf") || unlink("chosen") || rmdir(home));
}

int main(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(values),
                                       cmocka_unit_test(bad_values_are_quoted),
                                       cmocka_unit_test(nccl_s_values_are_never_fatal),
                                       cmocka_unit_test(a_file_s_first_line_wins_for_nccl_s_names),
                                       cmocka_unit_test(misspelt_names),
                                       cmocka_unit_test(a_carriage_return_ends_a_line),
                                       cmocka_unit_test(printed_values_read_back),
                                       cmocka_unit_test(agreed_settings_fit_and_ignore_spelling),
                                       cmocka_unit_test(the_nearest_source_wins)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
