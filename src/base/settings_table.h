/* Every setting: SETTING(type, field, name, default, who must agree, words or NULL, description).
 * An including file defines SETTING. A CHOICE holds the index of its word. */

/* clang-format off */
SETTING(CHOICE, device, "TUTTI_DEVICE", "auto", OWN, "auto|host|cuda|hip", "Where a communicator's buffers live. `auto` takes the current GPU if there is one.")
SETTING(FLAG, reproducible, "TUTTI_REPRODUCIBLE", "0", AGREED, NULL, "Make a reduction's bits depend only on the inputs and their rank order.")
SETTING(TEXT, algorithm, "TUTTI_ALGO", "", AGREED, NULL, "Force an algorithm, for all collectives or as `allreduce:ring;broadcast:knomial`. Wins over `NCCL_ALGO`.")
SETTING(TEXT, allgather_radix, "TUTTI_ALLGATHER_RADIX", "auto", AGREED, NULL, "All-gather's radices: `auto`, one radix, a sequence such as `8x6`, or size ranges such as `0-4K:8x6,4K-inf:auto`.")
SETTING(SECONDS, timeout, "TUTTI_TIMEOUT", "0", OWN, NULL, "Fail when a rank is this late. 0 waits for ever.")
SETTING(SECONDS, warn_after, "TUTTI_WARN_AFTER", "30", OWN, NULL, "Warn once when a rank is this late. 0 never warns.")
SETTING(SECONDS, link_timeout, "TUTTI_LINK_TIMEOUT", "30", OWN, NULL, "Give up on a host that has been silent, or unreachable, for this long.")
SETTING(TEXT, port_range, "TUTTI_PORT_RANGE", "", OWN, NULL, "Listen only on these TCP ports, as `FIRST-LAST`.")
SETTING(SECRET, key, "TUTTI_KEY", "", OWN, NULL, "The secret that admits a rank to a job that meets at `NCCL_COMM_ID`.")
SETTING(TEXT, trace_file, "TUTTI_TRACE_FILE", "", OWN, NULL, "Write a trace that Perfetto opens. `%h` is the host and `%p` the process id.")
SETTING(CHOICE, simd, "TUTTI_SIMD", "auto", OWN, "auto|portable|avx2|avx512|neon", "The vector instructions of host reductions.")
SETTING(CHOICE, gpu_path, "TUTTI_GPU_PATH", "auto", AGREED, "auto|spin|turns|relay", "How GPU ranks on one machine meet: kernels that spin on flags, stream waits, or host memory.")
SETTING(BYTES, gpu_staging, "TUTTI_GPU_STAGING", "256M", AGREED, NULL, "The most GPU memory that a rank's staging grows to.")
SETTING(TEXT, nccl_algo, "NCCL_ALGO", "", AGREED, NULL, "The algorithms allowed, in NCCL's names and syntax.")
SETTING(TEXT, comm_id, "NCCL_COMM_ID", "", OWN, NULL, "Where rank 0 listens, as `host:port` or `[ipv6]:port`. Every rank may then make its own id.")
SETTING(TEXT, host_id, "NCCL_HOSTID", "", OWN, NULL, "Ranks whose values differ count as being on different hosts.")
SETTING(TEXT, socket_ifname, "NCCL_SOCKET_IFNAME", "", OWN, NULL, "Interface name prefixes, separated by commas. A leading `^` excludes, and `=` matches exactly.")
SETTING(CHOICE, socket_family, "NCCL_SOCKET_FAMILY", "auto", OWN, "auto|AF_INET|AF_INET6", "The IP version to use.")
SETTING(CHOICE, net, "NCCL_NET", "auto", AGREED, "auto|Socket|UCX|IB", "The transport between hosts. `auto` takes UCX if every rank has an RDMA device.")
SETTING(FLAG, ib_disable, "NCCL_IB_DISABLE", "0", OWN, NULL, "Do not choose UCX for an RDMA device.")
SETTING(FLAG, shm_disable, "NCCL_SHM_DISABLE", "0", AGREED, NULL, "Move no data through shared host memory.")
SETTING(FLAG, p2p_disable, "NCCL_P2P_DISABLE", "0", AGREED, NULL, "Do not map one rank's GPU memory into another.")
SETTING(INTEGER, max_ctas, "NCCL_MAX_CTAS", "0", OWN, NULL, "The most thread blocks of a kernel. 0 leaves it to the library.")
SETTING(INTEGER, comm_blocking, "NCCL_COMM_BLOCKING", "-1", OWN, NULL, "0 or 1 overrides the `blocking` field of every communicator's config.")
/* clang-format on */
