/* What `tutti doctor` can tell by looking. */
#include "bootstrap/oob/address.h"
#include "common/library.h"
#include "doctor.h"
#include "gpu/driver/peer.h"
#include <dlfcn.h>
#include <glob.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

/* The first line of FOLDER/NAME, in a buffer that the next call reuses. Empty if there is none. */
static const char *first_line(const char *folder, const char *name)
{
    static char line[128];
    line[0] = 0;
    read_first_line(folder, name, line, sizeof line);
    line[strcspn(line, "\n")] = 0;
    return line;
}

static void examine_library(enum device_kind kind)
{
    const char *name = kind == DEVICE_HIP ? "librccl.so.1" : "libnccl.so.2";
    doctor_fact("Library", "%s at %s", library.name, library.path);
    void *found = dlopen(name, RTLD_LAZY | RTLD_LOCAL);
    Dl_info where;
    if (!found || !dladdr(dlsym(found, "ncclGetVersion"), &where))
        doctor_fact("", "programs find no %s here; `tutti run` gives them Tutti", name);
    else if (dlsym(found, "tuttiGetVersion"))
        doctor_fact("", "programs that load %s get Tutti, from %s", name, where.dli_fname);
    else
        doctor_fact("", "programs that load %s get %s; `tutti run` gives them Tutti", name, where.dli_fname);
}

static void explain_missing_gpus(const struct settings *settings)
{
    static const char *const masks[] = {"CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"};
    doctor_fact("GPUs", "none in use: communicators take host memory");
    if (settings->device == DEVICE_HOST)
        return;
    if (settings->device != DEVICE_AUTO) {
        doctor_problem("install the vendor's driver, or unset TUTTI_DEVICE",
                       "TUTTI_DEVICE asks for %s, and there is no such GPU", device_kind_name(settings->device));
        return;
    }
    for (size_t i = 0; i < COUNT_OF(masks); i++) {
        if (getenv(masks[i])) {
            doctor_fact("", "%s is \"%s\"", masks[i], getenv(masks[i]));
            return;
        }
    }
    if (access("/dev/nvidiactl", F_OK) == 0)
        doctor_problem("see that nvidia-smi works, and that the loader finds libcuda.so.1",
                       "NVIDIA's kernel driver is loaded, but no GPU can be opened");
    if (access("/dev/kfd", F_OK) == 0)
        doctor_problem("join the groups render and video, and let the loader find libamdhip64.so",
                       "AMD's kernel driver is loaded, but no GPU can be opened");
}

static void examine_gpu(enum device_kind kind, int ordinal)
{
    struct gpu_device gpu;
    struct gpu_properties about;
    if (gpu_find_device(kind, ordinal, &gpu) != ncclSuccess || runtime_properties(&gpu, &about) != ncclSuccess) {
        doctor_problem("check it with the vendor's tool, or hide it", "GPU %d cannot be used: %s", ordinal,
                       error_text());
        return;
    }
    doctor_fact(ordinal ? "" : "GPUs", "%d: %s, %s, %.1f GiB, at %s", ordinal, about.name, about.architecture,
                (double)about.memory_bytes / GIB, about.bus_id);
    if (kind == DEVICE_CUDA && atoi(about.architecture + strlen("sm_")) < 70)
        doctor_problem("hide it with CUDA_VISIBLE_DEVICES, or set TUTTI_DEVICE=host",
                       "GPU %d is %s, and Tutti needs sm_70 or newer", ordinal, about.architecture);
}

static bool find_gpu(enum device_kind kind, int ordinal, struct gpu_device *gpu, pci_address *address)
{
    struct gpu_properties about;
    bool found = gpu_find_device(kind, ordinal, gpu) == ncclSuccess && runtime_properties(gpu, &about) == ncclSuccess;
    *address = found ? pci_address_of(about.bus_id) : 0;
    return found;
}

/* What a communicator with a rank on each GPU would find, before it tries its mappings. */
static void examine_pairs(const struct settings *settings, enum device_kind kind, int gpus)
{
    enum { ROW_BYTES = 1024 };
    int level = p2p_level(settings, kind, gpus);
    char heading[ROW_BYTES] = "";
    struct gpu_device *devices = allocate(gpus, sizeof *devices);
    pci_address *addresses = allocate(gpus, sizeof *addresses);
    bool usable = true;
    for (int i = 0; i < gpus; i++) {
        usable &= find_gpu(kind, i, &devices[i], &addresses[i]);
        APPEND(heading, sizeof heading, " %5d", i);
    }
    if (usable)
        doctor_fact("Pairs", "  %s", heading);
    for (int i = 0; i < gpus && usable; i++) {
        char row[ROW_BYTES] = "", missed[ROW_BYTES] = "";
        for (int j = 0; j < gpus; j++) {
            char cell[8] = "X";
            if (i != j) {
                struct gpu_pair pair = runtime_examine_pair(&devices[i], addresses[i], addresses[j]);
                snprintf(cell, sizeof cell, "%s%s",
                         pair.peer_access == ANSWER_NO ? "none" : distance_name(kind, pair.distance),
                         pair_may_map(settings, level, &pair) ? "" : "*");
                if (pair.peer_access == ANSWER_NO)
                    APPEND(missed, sizeof missed, " %d", j);
            }
            APPEND(row, sizeof row, " %5s", cell);
        }
        doctor_fact("", "%2d%s", i, row);
        if (missed[0])
            doctor_problem(
                "turn off PCIe ACS or put the IOMMU in pass-through mode; some consumer GPUs have no peer access",
                "GPU %d has no peer access to GPU%s, so data goes through host memory", i, missed);
    }
    if (usable) {
        doctor_fact("", "PIX: one PCIe switch; PXB: several; PHB: a host bridge; SYS: two sockets; ?: needs hwloc");
        doctor_fact("", "*: through host memory, with no peer access or beyond NCCL_P2P_LEVEL, which is %s here",
                    distance_name(kind, MAX(level, DISTANCE_SAME_GPU)));
    }
    free(devices);
    free(addresses);
}

static void describe_interface(const struct ifaddrs *entry, const struct interface *chosen, int count, bool first)
{
    bool v4 = entry->ifa_addr->sa_family == AF_INET, used = false;
    char address[NI_MAXHOST] = "", speed[32] = "", *folder = text_of("/sys/class/net/%s", entry->ifa_name);
    const union socket_address *own = (const void *)entry->ifa_addr;
    getnameinfo(entry->ifa_addr, v4 ? sizeof own->v4 : sizeof own->v6, address, sizeof address, NULL, 0,
                NI_NUMERICHOST);
    for (int i = 0; i < count; i++)
        used |= v4 ? memcmp(chosen[i].address.ip + 12, &own->v4.sin_addr, 4) == 0
                   : memcmp(chosen[i].address.ip, &own->v6.sin6_addr, 16) == 0;
    int megabits = atoi(first_line(folder, "speed"));
    if (megabits > 0)
        snprintf(speed, sizeof speed, ", %g Gb/s", megabits / 1e3);
    const char *mtu = first_line(folder, "mtu");
    doctor_fact(first ? "Interfaces" : "", "%s %s%s%s%s%s%s", entry->ifa_name, address, speed, *mtu ? ", MTU " : "",
                mtu, entry->ifa_flags & IFF_RUNNING ? "" : ", down", used ? " (used between hosts)" : "");
    free(folder);
}

static bool examine_interfaces(const struct settings *settings)
{
    struct interface chosen[ENDPOINT_ADDRESSES];
    struct ifaddrs *list = NULL;
    int count = 0, shown = 0;
    bool usable = interfaces_choose(settings, chosen, &count) == ncclSuccess;
    if (!usable)
        doctor_problem("name one of the interfaces above in NCCL_SOCKET_IFNAME, or unset it", "%s", error_text());
    getifaddrs(&list);
    for (const struct ifaddrs *entry = list; entry; entry = entry->ifa_next)
        if (entry->ifa_addr && (entry->ifa_addr->sa_family == AF_INET || entry->ifa_addr->sa_family == AF_INET6))
            describe_interface(entry, chosen, count, shown++ == 0);
    if (!shown)
        doctor_fact("Interfaces", "none: jobs are limited to this machine");
    freeifaddrs(list);
    return usable;
}

/* Returns whether a port is active. */
static bool examine_rdma(void)
{
    glob_t ports = {0};
    bool active = false;
    glob("/sys/class/infiniband/*/ports/*", 0, NULL, &ports);
    for (size_t i = 0; i < ports.gl_pathc; i++) {
        bool up = strstr(first_line(ports.gl_pathv[i], "state"), "ACTIVE");
        doctor_fact(i ? "" : "RDMA", "%s, %s%s", ports.gl_pathv[i] + strlen("/sys/class/infiniband/"),
                    first_line(ports.gl_pathv[i], "rate"), up ? "" : ", down");
        active |= up;
    }
    if (!ports.gl_pathc)
        doctor_fact("RDMA", "no device: hosts talk over TCP");
    else if (!active)
        doctor_problem("check the cables, and that a subnet manager runs", "no RDMA port is active");
    else if (!dlopen("libucp.so.0", RTLD_LAZY | RTLD_LOCAL))
        doctor_problem("install UCX (libucx0 on Debian)", "RDMA goes unused: %s", dlerror());
    globfree(&ports);
    return active;
}

static rlim_t examine_limit(const char *topic, const char *name, int resource, rlim_t unit, const char *unit_name)
{
    struct rlimit limit = {RLIM_INFINITY};
    getrlimit(resource, &limit);
    if (limit.rlim_cur == RLIM_INFINITY)
        doctor_fact(topic, "%s: unlimited", name);
    else
        doctor_fact(topic, "%s: %llu%s", name, (unsigned long long)(limit.rlim_cur / unit), unit_name);
    return limit.rlim_cur;
}

static void examine_limits(bool has_gpu, bool has_rdma)
{
    if (examine_limit("Limits", "open files", RLIMIT_NOFILE, 1, "") < 1024)
        doctor_problem("ulimit -n 1024", "fewer than 1024 files may be open, which large jobs need");
    if (examine_limit("", "locked memory", RLIMIT_MEMLOCK, KIB, " KiB") < GIB && has_rdma)
        doctor_problem("ulimit -l unlimited; for Docker, --ulimit memlock=-1", "RDMA needs more locked memory");
    if (examine_limit("", "address space", RLIMIT_AS, MIB, " MiB") != RLIM_INFINITY && has_gpu)
        doctor_problem("ulimit -v unlimited", "GPU drivers reserve far more address space than they use");
    if (examine_limit("", "file size", RLIMIT_FSIZE, KIB, " KiB") < GIB)
        doctor_problem("ulimit -f unlimited", "the limit on a file's size also applies to shared memory");

    cpu_set_t allowed;
    if (sched_getaffinity(0, sizeof allowed, &allowed) == 0)
        doctor_fact("", "processors: %d of %ld", CPU_COUNT(&allowed), sysconf(_SC_NPROCESSORS_ONLN));
    double quota, period;
    if (sscanf(first_line("/sys/fs/cgroup", "cpu.max"), "%lf %lf", &quota, &period) == 2)
        doctor_fact("", "processor time: %.1f processors, by the container's quota", quota / period);
}

bool doctor_examine_machine(const struct settings *settings)
{
    int gpus;
    enum device_kind kind = device_kind_here(&gpus);
    examine_library(kind);
    if (!gpus)
        explain_missing_gpus(settings);
    for (int ordinal = 0; ordinal < gpus; ordinal++)
        examine_gpu(kind, ordinal);
    if (gpus > 1)
        examine_pairs(settings, kind, gpus);
    bool usable = examine_interfaces(settings);
    examine_limits(gpus > 0, examine_rdma());
    return usable && (kind == DEVICE_HOST || gpus > 0);
}
