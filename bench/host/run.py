"""Measures Tutti on host memory beside Open MPI, MPICH and UCC, and prints the tables of docs/performance.md."""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

KIB, MIB = 1 << 10, 1 << 20
SIZES = (8, KIB, 32 * KIB, MIB, 16 * MIB)
OPERATIONS = ("allreduce", "allgather", "reducescatter", "broadcast", "alltoall", "sendrecv")
PACKAGES = {"openmpi": ["openmpi=5", "ucc"], "mpich": ["mpich=5"]}
PEERS = ("Open MPI", "UCC", "MPICH")
# Keeps the peers' temporary buffers from being unmapped and faulted in again at each call.
COMMON_SETTINGS = ["MALLOC_MMAP_MAX_=0", "MALLOC_TRIM_THRESHOLD_=4000000000", "NCCL_SOCKET_IFNAME=lo"]
FLAG_DIRECTORIES = (("I", "include"), ("L", "lib"), ("Wl,-rpath,", "lib"))
# Tutti asks for reno on loopback, since pacing slows it there. The peers get the same.
NETWORK = 'ip link set lo up && echo reno >/proc/sys/net/ipv4/tcp_congestion_control && exec env "$@"'
LOOPBACK_ONLY = ["unshare", "--net", "--map-root-user", "sh", "-c", NETWORK, "-"]


@dataclass(frozen=True)
class Point:
    """Microseconds a call, and the median ratio of theirs to ours."""

    ours: float
    theirs: float
    ratio: float


@dataclass(frozen=True)
class Bench:
    build: Path
    peers: Path
    cores: int

    def prepare(self) -> None:
        for name, packages in PACKAGES.items():
            prefix = self.peers / name
            if not (prefix / "bin/mpirun").exists():
                if not shutil.which("micromamba"):
                    sys.exit(f"Install micromamba, or put conda-forge's {' and '.join(packages)} in {prefix}")
                subprocess.run(
                    ["micromamba", "create", "-yq", "-p", prefix, "-c", "conda-forge", *packages], check=True
                )
            flags = [f"-{flag}{root}/{part}" for root in (self.build, prefix) for flag, part in FLAG_DIRECTORIES]
            source, program = Path(__file__).with_name("versus_mpi.c"), self.build / f"versus_{name}"
            subprocess.run(
                ["cc", "-O2", "-DTUTTI_NO_GPU_HEADERS", source, *flags, "-ltutti", "-lmpi", "-o", program], check=True
            )

    def peers_for(self, ranks: int) -> Sequence[str]:
        """MPICH never yields the processor, so with more ranks than cores it takes milliseconds a call."""
        return [peer for peer in PEERS if peer != "MPICH" or ranks <= self.cores]

    def command(self, peer: str, ranks: int, tcp: bool) -> list[str]:
        """Each peer with the settings that make it fastest."""
        crowded = ranks > self.cores
        settings = [*COMMON_SETTINGS, f"UCX_TLS={'tcp' if tcp else 'sm'},self"]
        if tcp:
            settings += ["PRETEND_HOSTS=1", "UCX_TCP_TX_SEG_SIZE=256k", "UCX_TCP_RX_SEG_SIZE=256k"]
        if peer == "MPICH":
            name, options = "mpich", "" if crowded else "-bind-to core"
            settings += ["MPIR_CVAR_CH4_NETMOD=ucx", "MPIR_CVAR_NOLOCAL=1" if tcp else "MPIR_CVAR_CH4_CMA_ENABLE=1"]
        else:
            name, options = "openmpi", "--allow-run-as-root "
            options += (
                "--map-by :OVERSUBSCRIBE --bind-to none --mca mpi_yield_when_idle 1 " if crowded else "--bind-to core "
            )
            if peer == "UCC":
                options += "--mca pml ucx --mca pml_ucx_tls any --mca pml_ucx_devices any "
                options += "--mca coll_ucc_enable 1 --mca coll_ucc_priority 100"
            else:
                options += f"--mca pml ob1 --mca btl self,{'tcp --mca btl_tcp_if_include lo' if tcp else 'sm'}"
        launcher = [f"{self.peers / name}/bin/mpirun", "-n", str(ranks), *options.split()]
        return [*LOOPBACK_ONLY, *settings, *launcher, str(self.build / f"versus_{name}")]

    def measure(
        self, cases: Sequence[str], ranks: int, tcp: bool = False, peers: Sequence[str] = PEERS
    ) -> dict[str, Point]:
        """For each case, the comparison with the peer that does best at it."""
        best: dict[str, Point] = {}
        for peer in peers:
            command = [*self.command(peer, ranks, tcp), *cases]
            output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, timeout=600).stdout
            for words in map(str.split, output.splitlines()):
                if words and words[0] in cases:
                    point = Point(*map(float, words[1:]))
                    best[words[0]] = min(best.get(words[0], point), point, key=lambda each: each.ratio)
        return best


def size_name(size: int) -> str:
    return f"{size // MIB} MiB" if size >= MIB else f"{size // KIB} KiB" if size >= KIB else f"{size} B"


def print_table(title: str, sizes: Sequence[int], rows: dict[str, list[Point]]) -> None:
    print(f"\n### {title}\n\n| | {' | '.join(map(size_name, sizes))} | Mean |\n{'|---' * (len(sizes) + 2)}|")
    for name, points in rows.items():
        cells = " | ".join(f"{point.ours:g} ({point.ratio:.2f}×)" for point in points)
        print(f"| {name} | {cells} | {statistics.geometric_mean(point.ratio for point in points):.2f}× |")
    ratios = [point.ratio for points in rows.values() for point in points]
    print(f"\nAll points: mean {statistics.geometric_mean(ratios):.2f}×, lowest {min(ratios):.2f}×.", flush=True)


def rows_of(
    bench: Bench,
    patterns: dict[str, str],
    sizes: Sequence[int],
    ranks: int = 2,
    tcp: bool = False,
    peers: Sequence[str] = PEERS,
) -> dict[str, list[Point]]:
    points = bench.measure([pattern.format(size) for pattern in patterns.values() for size in sizes], ranks, tcp, peers)
    return {name: [points[pattern.format(size)] for size in sizes] for name, pattern in patterns.items()}


@contextmanager
def busy_neighbours() -> Iterator[None]:
    """A process that never sleeps, on each core."""
    spinners = [subprocess.Popen(["sh", "-c", "while :; do :; done"]) for _ in os.sched_getaffinity(0)]
    os.environ["BUSY_NEIGHBOURS"] = "1"
    try:
        for spinner, core in zip(spinners, os.sched_getaffinity(0), strict=True):
            os.sched_setaffinity(spinner.pid, {core})
        yield
    finally:
        del os.environ["BUSY_NEIGHBOURS"]
        for spinner in spinners:
            spinner.kill()
            spinner.wait()


def print_busy_tables(bench: Bench) -> None:
    sizes = SIZES[:4]
    rows: dict[str, list[Point]] = {}
    pipes: dict[str, list[Point]] = {}
    with busy_neighbours():
        for ranks in 2, 4:
            rows |= rows_of(bench, {f"{ranks} ranks": "allreduce:{}"}, sizes, ranks, peers=bench.peers_for(ranks))
            pipes |= rows_of(bench, {f"{ranks} ranks": "allreduce:{}:pipes"}, sizes[:2], ranks, peers=PEERS[:1])
    print_table("All-reduce with a busy process on each core", sizes, rows)
    print_table("The same, beside pipes", sizes[:2], pipes)


def print_ucx_table(bench: Bench) -> None:
    sizes = (MIB, 4 * MIB, 16 * MIB, 64 * MIB)
    # Tutti takes only those of UCX's transports that report errors. UCX then uses CMA, as it does for UCC, only if CMA
    # claims that it can revoke memory.
    settings = {"NCCL_NET": "UCX", "PRETEND_HOSTS": "1", "UCX_MM_ERROR_HANDLING": "y", "UCX_CMA_MEMORY_INVALIDATE": "y"}
    os.environ.update(settings)
    rows: dict[str, list[Point]] = {}
    for name, tcp in ("TCP", True), ("Shared memory", False):
        rows |= rows_of(bench, {name: "allreduce:{}"}, sizes, tcp=tcp, peers=["UCC"])
    for name in settings:
        del os.environ[name]
    print_table("All-reduce over UCX, beside UCC", sizes, rows)


def print_tables(bench: Bench, tables: Sequence[str]) -> None:
    six = {operation: operation + ":{}" for operation in OPERATIONS}
    if "shared" in tables:
        print_table("Two ranks, shared memory", SIZES, rows_of(bench, six, SIZES))
    if "rewritten" in tables:
        rewritten = {operation: pattern + ":rewritten" for operation, pattern in six.items()}
        print_table("Two ranks, input rewritten before each call", SIZES, rows_of(bench, rewritten, SIZES))
    if "sweep" in tables:
        sizes = [8 << shift for shift in range(0, 23, 2)]
        print_table("Two ranks, the sizes between", sizes, rows_of(bench, {"allreduce": six["allreduce"]}, sizes))
    if "crowded" in tables:
        rows: dict[str, list[Point]] = {}
        for ranks in range(3, 9):
            rows |= rows_of(bench, {f"{ranks} ranks": six["allreduce"]}, SIZES, ranks, peers=bench.peers_for(ranks))
        print_table(f"All-reduce on {bench.cores} cores", SIZES, rows)
    if "busy" in tables:
        print_busy_tables(bench)
    if "tcp" in tables:
        print_table("Two ranks, loopback TCP", SIZES, rows_of(bench, six, SIZES, tcp=True))
    if "safety" in tables:
        for setting in "TUTTI_HEAL=0", "TUTTI_CHECKSUM=1":
            patterns = {operation: f"{pattern}:{setting}" for operation, pattern in six.items()}
            print_table(f"Loopback TCP beside {setting}", SIZES, rows_of(bench, patterns, SIZES, 2, True, PEERS[:1]))
    if "ucx" in tables:
        print_ucx_table(bench)
    if "types" in tables:
        variants = {variant: "allreduce:{}:" + variant for variant in ("float16", "bfloat16", "odd", "offset")}
        print_table(
            "All-reduce beside aligned float32", SIZES[2:], rows_of(bench, variants, SIZES[2:], peers=PEERS[:1])
        )
    if "memory" in tables:
        cases = [*(pattern.format(4 * MIB) for pattern in six.values()), "memory"]
        print(f"\nResident staging at 8 ranks: {bench.measure(cases, 8, peers=PEERS[:1])['memory'].ours} MiB a rank.")


def main() -> None:
    tables = ["shared", "rewritten", "sweep", "crowded", "busy", "tcp", "ucx", "safety", "types", "memory"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, default=Path("build"))
    parser.add_argument("--peers", type=Path, help="where the peers are installed (default: BUILD/peers)")
    parser.add_argument("--tables", nargs="+", choices=tables, default=tables)
    arguments = parser.parse_args()
    build = arguments.build.resolve()
    bench = Bench(build, (arguments.peers or build / "peers").resolve(), len(os.sched_getaffinity(0)))
    bench.prepare()
    print("Each cell is Tutti's microseconds a call, and its speed relative to the best peer at that point.")
    print_tables(bench, arguments.tables)


if __name__ == "__main__":
    main()
