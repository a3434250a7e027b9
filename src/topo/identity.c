#include "topo/identity.h"
#include "base/util.h"
#include <fcntl.h>
#include <stdatomic.h>
#include <sys/random.h>
#include <sys/stat.h>

uint64_t hash_text(uint64_t hash, const char *text)
{
    do
        hash = hash_mix(hash, (unsigned char)*text);
    while (*text++);
    return hash;
}

ncclResult_t random_bytes(void *bytes, size_t size)
{
    return getrandom(bytes, size, 0) == (ssize_t)size ? ncclSuccess : fail_errno("cannot draw random bytes");
}

uint64_t identity_of_machine(void)
{
    /* Kept, so that the answer does not change when descriptors run out. */
    static _Atomic uint64_t known;
    if (known)
        return known;
    char text[256] = "";
    int fd = open("/proc/sys/kernel/random/boot_id", O_RDONLY | O_CLOEXEC);
    if (fd >= 0 && read(fd, text, sizeof text - 1) > 0)
        known = hash_text(1, text);
    else
        gethostname(text, sizeof text - 1);
    if (fd >= 0)
        close(fd);
    return hash_text(1, text);
}

static uint64_t within_namespace(const char *path)
{
    struct stat status;
    return hash_mix(identity_of_machine(), stat(path, &status) == 0 ? status.st_ino : 0);
}

uint64_t identity_of_process(void)
{
    return hash_mix(within_namespace("/proc/self/ns/pid"), getpid());
}

uint64_t identity_of_place(void)
{
    return hash_mix(within_namespace("/proc/self/ns/net"), geteuid());
}
