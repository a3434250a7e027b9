"""Runs `tutti status` on one of 4 hosts, which are network namespaces with 2 ranks each.

With no argument it waits for each right answer, however busy the machine is. `across_hosts.py TRIALS` is for an idle
machine: it counts the trials whose first finding is right and comes within 5 s, and the even ones with no finding.
"""

import json
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from programs import BUILD, TUTTI, isolate, run, shell, start

HOSTS, RANKS = 4, 8
STEP_MS, LATE_MS = 30, 20
Ranks = list[subprocess.Popen[str]]
Status = dict[str, Any]


def make_hosts() -> None:
    shell("ip link add bridge0 up type bridge")
    for host in range(HOSTS):
        shell(
            f"ip netns add h{host}; ip link add port{host} up master bridge0 type veth peer name net netns h{host};"
            f"ip -n h{host} address add 10.1.0.{host + 1}/24 dev net; ip -n h{host} link set net up;"
            f"ip -n h{host} link set lo up"
        )


@contextmanager
def job(size: int = 256 << 10, late: int | None = None) -> Iterator[Ranks]:
    settings = {"NCCL_SOCKET_IFNAME": "net", "NCCL_COMM_ID": "10.1.0.1:29400", "TUTTI_KEY": "a key for this test"}
    ranks = []
    try:
        for rank in range(RANKS):
            step = STEP_MS + LATE_MS * (rank == late)
            command = "ip", "netns", "exec", f"h{rank // 2}", BUILD / "tests/steps", rank, RANKS, size, step
            ranks.append(start(*command, **settings))
        for process in ranks:
            assert process.stdout
            assert (line := process.stdout.readline()) == "joined\n", line
        yield ranks
    finally:
        for process in ranks:
            process.kill()
            process.communicate()


@contextmanager
def throttled(source: int, target: int) -> Iterator[None]:
    tc = f"tc -n h{source}"
    shell(
        f"{tc} qdisc add dev net root handle 1: htb;"
        f"{tc} class add dev net parent 1: classid 1:1 htb rate 20mbit quantum 1514;"
        f"{tc} filter add dev net parent 1: u32 match ip dst 10.1.0.{target + 1} flowid 1:1"
    )
    try:
        yield
    finally:
        shell(f"{tc} qdisc del dev net root")


def watch(ranks: Ranks, seconds: float, wanted: Callable[[Status], object]) -> Status | None:
    """Looks through rank 0's process alone, so all news of other hosts comes by the control graph."""
    deadline = time.monotonic() + seconds
    while True:
        status: Status = json.loads(run(TUTTI, "status", "--json", ranks[0].pid).stdout)
        if time.monotonic() > deadline:
            print("last seen:", status["jobs"], findings(status))
            return None
        if wanted(status):
            return status
        time.sleep(0.1)


def findings(status: Status) -> tuple[list[int], set[frozenset[int]]]:
    """A link is a pair of hosts: throttling one direction also delays the other's acknowledgements, and so slows it."""
    (comm,) = status["communicators"]
    return comm["stragglers"], {frozenset((link["from"] // 2, link["to"] // 2)) for link in comm["slow_links"]}


def await_verdict(ranks: Ranks, state: str, text: str) -> Status:
    status = watch(ranks, 40, lambda now: now["jobs"][0]["state"] == state and text in now["jobs"][0]["verdict"])
    assert status, f"the job was never {state}: {text}"
    return status


def test() -> None:
    with job(late=5) as ranks:
        status = await_verdict(ranks, "slow", f"rank 5 (localhost, pid {ranks[5].pid}) is a straggler")
        assert 5 in findings(status)[0]
        assert run(TUTTI, "status", "--check", "--stalled-after", 100, ranks[0].pid).returncode == 0
        ranks[6].send_signal(signal.SIGSTOP)
        await_verdict(ranks, "stalled", f"for rank 6 (localhost, pid {ranks[6].pid}), which is stopped")
        ranks[7].send_signal(signal.SIGSTOP)
        await_verdict(ranks, "stalled", f"for rank 6 (localhost, pid {ranks[6].pid}), which does not answer")
        assert run(TUTTI, "status", "--check", ranks[0].pid).returncode == 1
        ranks[7].kill()
        await_verdict(ranks, "failed", f"rank 7 (localhost, pid {ranks[7].pid})")
        assert run(TUTTI, "status", "--check", ranks[0].pid).returncode == 1
    with throttled(2, 3), job(size=2 << 20) as ranks:
        assert watch(ranks, 40, lambda now: findings(now) == ([], {frozenset((2, 3))})), "the slow link was not named"
        await_verdict(ranks, "slow", "the link from rank")


def first_finding(ranks: Ranks) -> object:
    status = watch(ranks, 5, lambda now: any(findings(now)))
    return status and findings(status)


def campaign(trials: int) -> bool:
    right = {"late rank": 0, "slow link": 0, "even job": 0}
    for trial in range(trials):
        late, source = (3 * trial + 5) % RANKS, trial % HOSTS
        link = source, (source + 1) % HOSTS
        with job(late=late) as ranks:
            right["late rank"] += first_finding(ranks) == ([late], set())
        with throttled(*link), job(size=2 << 20) as ranks:
            right["slow link"] += first_finding(ranks) == ([], {frozenset(link)})
        with job() as ranks:
            right["even job"] += first_finding(ranks) is None
        print(f"right, of {trial + 1} trials: {right}", flush=True)
    return set(right.values()) == {trials}


if __name__ == "__main__":
    isolate()
    make_hosts()
    if len(sys.argv) > 1:
        sys.exit(not campaign(int(sys.argv[1])))
    test()
