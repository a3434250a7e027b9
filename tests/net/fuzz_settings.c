/* A configuration file, through every parser that a setting's text can reach. */
#include "bootstrap/oob/address.h"
#include "net/fuzz.h"
#include "plan/overrides.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct setting_texts texts = {0};
    struct settings settings;
    settings_scan(&texts, (const char *)data, size, "the fuzzer");
    ENSURE(strlen(texts.complaints) < sizeof texts.complaints);
    if (settings_parse(&texts, &settings) != ncclSuccess)
        return 0;
    char agreed[SETTINGS_AGREED_BYTES];
    settings_agreed(&settings, agreed);
    ENSURE(strlen(agreed) < sizeof agreed - 1);
    setting_TEXT text;
    for (int i = 0; i < SETTINGS; i++)
        ENSURE(strlen(setting_format(&settings_table[i], &settings, text)) < sizeof text);
    int first, last;
    uint16_t port;
    if (port_range_parse(settings.port_range, &first, &last) == ncclSuccess)
        ENSURE(first >= 0 && first <= last && last <= UINT16_MAX);
    if (address_split(settings.comm_id, text, &port) == ncclSuccess)
        ENSURE(port && strstr(settings.comm_id, text));
    ENSURE(interface_match(settings.socket_ifname, "eth0") >= -1);
    struct overrides overrides;
    overrides_parse(&settings, &overrides);
    return 0;
}
