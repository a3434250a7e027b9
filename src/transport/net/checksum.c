#include "transport/net/checksum.h"
#include "base/util.h"
#include "transport/pieces.h"
#include <sys/auxv.h>

/* Short enough to stay in the cache between the checksum and the copy. */
enum { RECORD_BYTES = 128 * KIB };

struct record_header {
    /* The length has a check of its own, or a wrong one could make the receiver wait for ever. */
    _Alignas(CACHE_LINE) uint32_t bytes;
    uint32_t bytes_crc, crc;
};

struct checksum_link {
    struct link link;
    struct link_methods methods;
    struct link *inner;
    void (*altered)(void *owner);
    void *owner;

    struct record_header out;
    size_t sent; /* of the record, header included; 0 with no bytes in `out` between records */

    size_t received, handed_on;
    bool is_altered;
    struct {
        struct record_header header;
        char payload[RECORD_BYTES];
    } in;
};

static uint32_t add_byte(uint32_t crc, uint8_t byte)
{
    crc ^= byte;
    for (int bit = 0; bit < 8; bit++)
        crc = crc >> 1 ^ (crc & 1) * UINT32_C(0x82f63b78);
    return crc;
}

/* Returns how many bytes the processor's own instruction has taken. */
static size_t add_words(uint32_t *crc, const uint8_t *bytes, size_t size)
{
    size_t done = 0;
    uint64_t sum = *crc, word;
#if defined(__x86_64__)
    for (size = __builtin_cpu_supports("sse4.2") ? size : 0; size - done >= sizeof word; done += sizeof word) {
        memcpy(&word, bytes + done, sizeof word);
        __asm__("crc32q %1, %0" : "+r"(sum) : "r"(word));
    }
#elif defined(__aarch64__)
    for (size = getauxval(AT_HWCAP) & HWCAP_CRC32 ? size : 0; size - done >= sizeof word; done += sizeof word) {
        memcpy(&word, bytes + done, sizeof word);
        __asm__(".arch_extension crc\ncrc32cx %w0, %w0, %x1" : "+r"(sum) : "r"(word));
    }
#endif
    *crc = (uint32_t)sum;
    return done;
}

uint32_t crc32c(uint32_t crc, const void *bytes, size_t size)
{
    crc = ~crc;
    for (size_t i = add_words(&crc, bytes, size); i < size; i++)
        crc = add_byte(crc, ((const uint8_t *)bytes)[i]);
    return ~crc;
}

/* Part of a record is of no use to the peer, so only whole ones count as moved. */
static ncclResult_t checksum_send(struct link *base, const struct iovec *pieces, int npieces, size_t *moved)
{
    struct checksum_link *link = (struct checksum_link *)base;
    struct record_header *header = &link->out;
    size_t header_sent = MIN(link->sent, sizeof *header), skip = link->sent - header_sent;
    struct iovec slice[1 + MOST_PIECES] = {{(char *)header + header_sent, sizeof *header - header_sent}};
    int count = pieces_slice(slice + 1, MOST_PIECES, pieces, npieces, skip, (header->bytes ?: RECORD_BYTES) - skip);
    *moved = 0;
    if (!count)
        return ncclSuccess;
    if (!header->bytes) {
        header->bytes = pieces_bytes(slice + 1, count);
        header->bytes_crc = crc32c(0, &header->bytes, sizeof header->bytes);
        for (int i = 1; i <= count; i++)
            header->crc = crc32c(header->crc, slice[i].iov_base, slice[i].iov_len);
    }
    size_t sent;
    TRY(link_move(link->inner, true, slice, 1 + count, &sent));
    link->sent += sent;
    if (link->sent == sizeof *header + header->bytes) {
        *moved = header->bytes;
        link->sent = header->bytes = header->crc = 0;
    }
    return ncclSuccess;
}

static bool holds_record(const struct checksum_link *link)
{
    return link->received > sizeof link->in.header && link->received == sizeof link->in.header + link->in.header.bytes;
}

static ncclResult_t receive_record(struct checksum_link *link)
{
    const struct record_header *header = &link->in.header;
    for (size_t moved = 1; moved && !holds_record(link) && !link->is_altered;) {
        size_t end = sizeof *header + (link->received < sizeof *header ? 0 : header->bytes);
        struct iovec rest = {(char *)&link->in + link->received, end - link->received};
        TRY(link_move(link->inner, false, &rest, 1, &moved));
        link->received += moved;
        if (link->received == sizeof *header)
            link->is_altered = header->bytes_crc != crc32c(0, &header->bytes, sizeof header->bytes) || !header->bytes ||
                               header->bytes > RECORD_BYTES;
        else if (holds_record(link))
            link->is_altered = header->crc != crc32c(0, link->in.payload, header->bytes);
        if (link->is_altered)
            link->altered(link->owner);
    }
    return link->is_altered ? fail(ncclRemoteError, "a message was altered on its way") : ncclSuccess;
}

static ncclResult_t checksum_recv(struct link *base, const struct iovec *pieces, int npieces, size_t *moved)
{
    struct checksum_link *link = (struct checksum_link *)base;
    *moved = 0;
    TRY(receive_record(link));
    if (!holds_record(link))
        return ncclSuccess;
    size_t bytes = link->in.header.bytes;
    *moved = pieces_copy(link->in.payload + link->handed_on, bytes - link->handed_on, pieces, npieces, 0, false);
    link->handed_on += *moved;
    if (link->handed_on == bytes)
        link->received = link->handed_on = 0;
    return ncclSuccess;
}

static bool checksum_arm(struct link *base, bool sending, struct pollfd *event)
{
    struct checksum_link *link = (struct checksum_link *)base;
    return (sending || !(holds_record(link) || link->is_altered)) &&
           link->inner->methods->arm(link->inner, sending, event);
}

static void checksum_withdraw(struct link *base, bool sending)
{
    link_withdraw(((struct checksum_link *)base)->inner, sending);
}

static void checksum_close(struct link *base)
{
    struct checksum_link *link = (struct checksum_link *)base;
    link->inner->methods->close(link->inner);
    free(link);
}

ncclResult_t checksum_link_open(struct link *inner, void (*altered)(void *owner), void *owner, struct link **link)
{
    struct checksum_link *made = aligned_alloc(CACHE_LINE, sizeof *made);
    if (!made) {
        inner->methods->close(inner);
        return fail(ncclSystemError, "out of host memory for a link");
    }
    memset(made, 0, offsetof(struct checksum_link, in.payload));
    made->methods = (struct link_methods){inner->methods->name, checksum_send,  checksum_recv,
                                          checksum_arm,         checksum_close, inner->methods->header_padding,
                                          checksum_withdraw};
    made->link.methods = &made->methods;
    made->inner = inner;
    made->altered = altered;
    made->owner = owner;
    *link = &made->link;
    return ncclSuccess;
}
