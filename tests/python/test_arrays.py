"""The API over NumPy arrays and DLPack tensors."""

import functools
import gc
import os
import signal
import subprocess
import sys
import threading
import weakref

import numpy as np
import pytest
import tutti_ccl as tutti
from ranks import PATIENCE, ROOT, TUTTI, context, run_ranks

REDUCERS = {"sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}
BITWISE = {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}
equal = functools.partial(np.testing.assert_array_equal, strict=True)


def job(size, body, killed=None, **options):
    inbox = context.SimpleQueue()

    def main(rank):
        if rank == 0:
            id = tutti.unique_id()
            for _ in range(size):
                inbox.put(id)
        with tutti.Communicator(inbox.get(), rank, size, **options) as comm:
            body(comm)

    run_ranks(size, main, killed)


def values(rank, count, dtype):
    numbers = np.random.default_rng(rank).integers(0, 4, count)
    return (numbers + 1j * rank if np.dtype(dtype).kind == "c" else numbers).astype(dtype)


class Foreign:
    """An array that offers nothing but DLPack."""

    def __init__(self, array):
        self.__dlpack__ = array.__dlpack__


def test_the_fused_call():
    def body(comm):
        data, residual, weight = values(comm.rank, (3, 50), "f4"), values(7, (3, 50), "f4"), values(8, 50, "f4")
        total = residual + sum(values(rank, (3, 50), "f4") for rank in range(comm.size))
        with pytest.raises(tutti.ArgumentError, match="the input has 150 elements, but the call needs 147"):
            comm.all_reduce_add_rms_norm(data, residual=residual, weight=weight[1:])
        comm.all_reduce_add_rms_norm(data, residual=residual, weight=weight, epsilon=0.5, wait=False).wait()
        equal(residual, total)
        np.testing.assert_allclose(data, total / np.sqrt((total**2).mean(1, keepdims=True) + 0.5) * weight, rtol=1e-6)

    job(2, body)


@pytest.mark.parametrize("interruptible", [True, False])
def test_reductions(interruptible):
    def body(comm):
        cases = [(dtype, REDUCERS) for dtype in ["f2", "f4", "f8"]]
        cases += [(dtype, REDUCERS | BITWISE) for dtype in ["i1", "u1", "i4", "u4", "i8", "u8", "?"]]
        cases += [("c8", {"sum": np.add}), ("c16", {"sum": np.add}), ("i2", BITWISE)]
        for dtype, reducers in cases:
            for op, reducer in reducers.items():
                expected = functools.reduce(reducer, [values(rank, 33, dtype) for rank in range(3)])
                own, whole, share = values(comm.rank, 33, dtype), np.empty(33, dtype), np.empty(11, dtype)
                comm.all_reduce(Foreign(own), Foreign(whole), op=op)
                equal(whole, expected)
                comm.reduce_scatter(own, share, op=op)
                equal(share, expected.reshape(3, 11)[comm.rank])
                comm.reduce(own, root=1, op=op)
                equal(own, expected if comm.rank == 1 else values(comm.rank, 33, dtype))
        mean = np.full(2, 3.0 * comm.rank)
        comm.all_reduce(mean, op="avg")
        equal(mean, np.full(2, 3.0))

    job(3, body, interruptible=interruptible)


@pytest.mark.parametrize("dtype", ["f4", "i2", "c16", "U3", ">f8"])
def test_copies(dtype):
    def body(comm):
        rank, inputs = comm.rank, [values(rank, 6, dtype) for rank in range(3)]
        own, whole, share = inputs[rank], np.zeros(18, dtype), np.zeros(2, dtype)
        joined = functools.partial(np.concatenate, dtype=dtype)
        comm.gather(own, whole if rank == 2 else None, root=2)
        equal(whole, joined(inputs) if rank == 2 else np.zeros(18, dtype))
        comm.all_gather(own, whole)
        equal(whole, joined(inputs))
        comm.scatter(own if rank == 1 else None, share, root=1)
        equal(share, inputs[1][2 * rank :][:2])
        comm.all_to_all(own, whole[:6])
        equal(whole[:6], joined([other[2 * rank :][:2] for other in inputs]))
        comm.all_gather(own[:rank], whole[:3], counts=[0, 1, 2])
        equal(whole[:3], joined([inputs[1][:1], inputs[2][:2]]))
        comm.all_to_all(own[:3], whole[: 3 * rank], send_counts=[0, 1, 2], recv_counts=[rank] * 3)
        equal(whole[: 3 * rank], joined([other[rank // 2 :][:rank] for other in inputs]))
        comm.broadcast(own, root=0)
        equal(own, values(0, 6, dtype))

    job(3, body)


def test_uneven_reduce_scatter():
    def body(comm):
        share = np.empty([4, 1][comm.rank])
        comm.reduce_scatter(np.arange(5.0), share, counts=[4, 1])
        equal(share, 2 * np.split(np.arange(5.0), [4])[comm.rank])

    job(2, body)


def test_a_group_swaps_large_messages():
    def body(comm):
        incoming = np.empty(1 << 21, np.int64)
        with comm.group(wait=False) as work:
            assert comm.send(np.full(1 << 21, comm.rank), 1 - comm.rank) is work
            with comm.group():
                comm.recv(incoming, 1 - comm.rank)
            with pytest.raises(tutti.UsageError, match="still open"):
                work.wait()
        work.wait()
        equal(incoming, np.full(1 << 21, 1 - comm.rank))

    job(2, body)


def test_bad_arguments_are_refused_and_harm_nothing():
    def body(comm):
        good, frozen = np.ones(4), np.frombuffer(bytes(32))
        misaligned = np.frombuffer(bytearray(33), offset=1)
        for text, call in {
            "NumPy array or a DLPack": lambda: comm.all_reduce([1.0]),
            "not contiguous": lambda: comm.all_reduce(good[::2]),
            "row-major": lambda: comm.all_reduce(Foreign(good.reshape(2, 2).T)),
            "read-only": lambda: comm.all_reduce(good, frozen),
            "point into this process": lambda: comm.broadcast(good.astype(object), root=0),
            "float64, but the output is float32": lambda: comm.all_reduce(good, good.astype("f4")),
            "'xor' is not an operator for float64": lambda: comm.all_reduce(good, op="xor"),
            "for >f8, which has: none": lambda: comm.all_reduce(good.astype(">f8")),
            "has 4 elements, but the call needs 8": lambda: comm.all_gather(good, np.ones(4)),
            "the root is 4294967296": lambda: comm.broadcast(good, root=2**32),
            "a count is -1": lambda: comm.all_gather(good, np.ones(3), counts=[4, -1]),
            "1 counts for 2 ranks": lambda: comm.all_gather(good, np.ones(4), counts=[4]),
            "shared evenly": lambda: comm.all_to_all(good[:3], np.ones(3)),
            "in place": lambda: comm.all_to_all(good, good),
            "overlap": lambda: comm.all_reduce(good[:3], good[1:]),
            "aligned": lambda: comm.all_reduce(misaligned),
            "the id has 2 bytes": lambda: tutti.Communicator(b"id", 0, 1),
        }.items():
            with pytest.raises(tutti.ArgumentError, match=text):
                call()
            with pytest.raises(tutti.ArgumentError, match=text), comm.group():
                comm.all_reduce(good)
                call()
        comm.all_reduce(frozen + good, good)
        equal(good, np.full(4, 2.0))
        comm.close()
        with pytest.raises(tutti.UsageError, match="closed"):
            comm.barrier()

    job(2, body)


def test_a_call_keeps_its_arrays_only_while_it_runs():
    go = context.Event()

    def body(comm):
        array = np.ones(1 << 20)
        if comm.rank == 1:
            go.wait()
            comm.all_reduce(array)
            equal(array, np.full(1 << 20, 2.0))
            return
        work, reference = comm.all_reduce(Foreign(array), wait=False), weakref.ref(array)
        del array
        gc.collect()
        with pytest.raises(tutti.Timeout, match="still running"):
            work.wait(0.01)
        assert reference() is not None and not work.done()
        go.set()
        work.wait()
        assert reference() is None and work.done()

    job(2, body)


def test_ctrl_c_ends_a_wait_and_the_call_goes_on():
    interrupted = context.Event()

    def body(comm):
        array = np.ones(1)
        if comm.rank == 0:
            signal.signal(signal.SIGINT, signal.default_int_handler)
            # The timer runs only if the wait releases the GIL.
            with pytest.raises(KeyboardInterrupt):
                work = comm.all_reduce(array, wait=False)
                threading.Timer(0.1, os.kill, [os.getpid(), signal.SIGINT]).start()
                work.wait()
            interrupted.set()
            work.wait()
        else:
            interrupted.wait()
            comm.all_reduce(array)
        assert array[0] == 2

    job(2, body)


def test_dlpack_s_read_only_arrays_are_never_written():
    class Exporter:
        def __init__(self, array):
            self.__dlpack__ = array.__dlpack__

    frozen, result = np.ones(3), np.zeros(3)
    frozen.flags.writeable = False

    def body(comm):
        comm.all_reduce(Exporter(frozen), Exporter(result))
        assert result.tolist() == [1, 1, 1]
        with pytest.raises(tutti.ArgumentError, match="read-only"):
            comm.all_reduce(Exporter(frozen))

    job(1, body)


def test_init_ends_on_ctrl_c_or_a_timeout():
    def main(_):
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.1, os.kill, [os.getpid(), signal.SIGINT]).start()
            tutti.Communicator(tutti.unique_id(), 0, 2)
        with pytest.raises(tutti.Timeout, match=r"rank.* 1"):
            tutti.Communicator(tutti.unique_id(), 0, 2, timeout=0.2)
        assert "TUTTI_TIMEOUT" not in os.environ

    run_ranks(1, main)


def test_a_mismatch_carries_the_diagnosis():
    def body(comm):
        with pytest.raises(tutti.UsageError, match=r'(?s)disagree.*"dp".*count=5'):
            comm.all_reduce(np.ones(4 + comm.rank))

    job(2, body, name="dp")


def test_survivors_recover():
    def survive(comm):
        assert comm.failed_ranks() == []
        ready.wait()
        if comm.rank == 0:
            os.kill(os.getpid(), signal.SIGKILL)
        with pytest.raises(tutti.RemoteError, match="rank 0"):
            comm.barrier()
        assert comm.failed_ranks() == [0]
        rest, old_ranks = comm.recover()
        with rest:
            ranks = np.empty(2, int)
            rest.all_gather(np.array([comm.rank]), ranks)
            assert (rest.rank, ranks.tolist(), old_ranks) == (comm.rank - 1, [1, 2], [1, 2])

    ready = context.Barrier(3)
    job(3, survive, killed=0)


def test_counters():
    def count(comm):
        before = comm.counters()
        comm.all_reduce(np.zeros(5))
        after = comm.counters()
        assert (after["calls"] - before["calls"], after["bytes"] - before["bytes"], after["errors"]) == (1, 40, 0)
        assert comm.counters(1 - comm.rank)["sent_bytes"] == 0
        with pytest.raises(tutti.ArgumentError, match="peer"):
            comm.counters(2)

    job(2, count)


def test_survivors_shrink():
    def survive(comm):
        ready.wait()
        if comm.rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        with pytest.raises(tutti.RemoteError, match="rank 1"):
            comm.barrier()
        with comm.shrink([1]) as rest:
            ranks = np.empty(2, int)
            rest.all_gather(np.array([comm.rank]), ranks)
            assert (rest.rank, ranks.tolist()) == (comm.rank // 2, [0, 2])

    ready = context.Barrier(3)
    job(3, survive, killed=1)


def test_abort_ends_another_thread_s_wait():
    ready = context.Barrier(2)

    def body(comm):
        ready.wait()
        if comm.rank == 0:
            threading.Timer(0.5, comm.abort).start()
        with pytest.raises(tutti.RemoteError, match="rank 0 .* has aborted" if comm.rank else "This rank has aborted"):
            comm.recv(np.ones(1), 1) if comm.rank == 0 else wait_for_failure(comm)

    def wait_for_failure(comm):
        while not threading.Event().wait(0.01):
            comm.check()

    job(2, body, interruptible=False)


def test_split():
    def body(comm):
        child = comm.split(None if comm.rank == 1 else 7, key=-comm.rank)
        assert (child is None) == (comm.rank == 1)
        if child:
            ranks = np.empty(2, int)
            child.all_gather(np.array([comm.rank]), ranks)
            assert ranks.tolist() == [2, 0]
            child.close()

    job(3, body)


def run(*command, **variables):
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, timeout=PATIENCE)


@pytest.mark.parametrize("size", [1, 3])
def test_the_example(size):
    launcher = [TUTTI, "run", "-n", str(size)] if size > 1 else []
    done = run(*launcher, sys.executable, ROOT / "examples/all_reduce.py")
    assert (done.returncode, done.stdout) == (0, f"{size} ranks: pi is about 3.141593\n"), done.stderr


def test_an_exception_with_a_call_in_flight_ends_the_process():
    script = """
import contextlib, numpy, time, tutti_ccl
with contextlib.suppress(tutti_ccl.RemoteError):  # rank 0 may be gone before rank 1's init returns
    comm = tutti_ccl.init()
    if comm.rank == 0:
        comm.recv(numpy.ones(1), 1, wait=False)
        raise SystemExit(3)
time.sleep(1000)
"""
    assert run(TUTTI, "run", "-n", "2", sys.executable, "-c", script).returncode == 3


@pytest.mark.parametrize(
    ("variables", "text"),
    [
        ({"OMPI_COMM_WORLD_SIZE": "2"}, "OMPI_COMM_WORLD_SIZE=2 says"),
        ({"RANK": "one", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"}, "must be a whole number"),
    ],
)
def test_init_names_what_it_lacks(variables, text, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(tutti.UsageError, match=text):
        tutti.init()
