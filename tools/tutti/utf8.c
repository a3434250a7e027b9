#include "utf8.h"
#include <jansson.h>
#include <string.h>

static size_t character_bytes(const char *text)
{
    for (size_t bytes = 1; bytes <= strnlen(text, 4); bytes++) {
        json_t *valid = json_stringn(text, bytes);
        json_decref(valid);
        if (valid)
            return bytes;
    }
    return 0;
}

void make_utf8(char *text, size_t size)
{
    text[size - 1] = 0;
    for (size_t bytes; *text; text += bytes ?: 1)
        if (!(bytes = (unsigned char)*text < 0x80 ? 1 : character_bytes(text)))
            *text = '?';
}
