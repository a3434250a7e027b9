"""`tutti doctor` finds what this test does to a network of four namespaces."""

import unittest

from programs import TUTTI, isolate, require, run_ranks, shell

NETWORK = """
ip link add switch type bridge; ip link set switch up
for i in 0 1 2 3; do
    ip netns add h$i
    ip link add port$i type veth peer name eth0 netns h$i
    ip link set port$i master switch up
    ip -n h$i address add 10.9.0.1$i/24 dev eth0
    ip -n h$i link set eth0 up; ip -n h$i link set lo up
done
"""

# What enters one of the taps NAME-a and NAME-b leaves the other 15 ms later.
DELAY_LINE = """
for end in a b; do ip tuntap add mode tap name {0}-$end; ip link set {0}-$end up; done
vde_switch --daemon --hub --tap {0}-a --sock /run/{0} </dev/null >/dev/null 2>&1
until [ -S /run/{0}/ctl ]; do sleep 0.05; done
setsid -f sh -c 'sleep infinity | wirefilter -v /run/{0}:tap://{0}-b -d 15' </dev/null >/dev/null 2>&1
until ip link show {0}-b | grep -q LOWER_UP; do sleep 0.05; done
"""


def problems(**variables: object) -> list[str]:
    script = 'NCCL_HOSTID=h$RANK exec ip netns exec h$RANK "$0" doctor'
    result = run_ranks(4, "sh", "-c", script, TUTTI, NCCL_SOCKET_IFNAME="eth0", **variables)
    print(result.stdout, result.stderr)
    assert result.returncode == 1
    return [line for line in result.stdout.splitlines() if line.startswith("Problem: ")]


class Links(unittest.TestCase):
    def setUp(self) -> None:
        shell(NETWORK)
        self.addCleanup(shell, "for i in 0 1 2 3; do ip link del port$i; done; ip link del switch; ip -all netns del")

    def test_slow_link(self) -> None:
        shell(DELAY_LINE.format("link"))
        for tap, host, peer in (("link-a", 1, 3), ("link-b", 3, 1)):
            shell(f"ip link set {tap} netns h{host}; ip -n h{host} link set {tap} up")
            shell(f"ip -n h{host} route add 10.9.0.1{peer} dev {tap} src 10.9.0.1{host}")
        # A busy machine may add findings, and so make this one a rank's.
        self.assertRegex(problems()[0], r"rank 1 \(h1\) and rank 3 \(h3\) is slow|rank [13] \(h[13]\) is slow on all")

    def test_slow_rank(self) -> None:
        shell(DELAY_LINE.format("rank"))
        shell("ip link add spur type bridge; ip link set spur up; ip link set port2 master spur")
        shell("ip link set rank-a master spur; ip link set rank-b master switch")
        self.assertIn("rank 2 (h2) is slow on all its 3 links", "\n".join(problems()))

    def test_broken_link(self) -> None:
        shell("ip -n h0 route add blackhole 10.9.0.12")
        found = [line for line in problems(TUTTI_TIMEOUT=5, TUTTI_LINK_TIMEOUT=4) if "broken" in line]
        self.assertEqual(len(found), 1)
        self.assertRegex(found[0], r"rank 0 \(h0\) and rank 2 \(h2\) is broken|rank [02] \(h[02]\) is broken on 1 ")


if __name__ == "__main__":
    require("ip", "vde_switch", "wirefilter")
    isolate()
    unittest.main()
