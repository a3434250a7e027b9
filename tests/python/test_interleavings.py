"""The torch.distributed backend, with its threads and ranks forced into rare orders."""

import os
import signal
import socket
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import tutti_ccl as tutti
from flight_recorder import recorded
from ranks import context, run_ranks
from tutti_ccl.pytorch.workers import Worker

tutti.register_torch_backend()
PATIENT = timedelta(seconds=20)


@pytest.fixture
def url():
    """Of a store that rank 0 hosts. The port stays bound, so that no other test is given it."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield f"tcp://127.0.0.1:{holder.getsockname()[1]}"


@pytest.fixture
def slow_threads(monkeypatch):
    """Each job of the backend's threads starts late."""
    run = Worker.run
    monkeypatch.setattr(Worker, "run", lambda worker, task: run(worker, lambda: (time.sleep(0.2), task())))


@pytest.mark.parametrize("barrier", [dist.barrier, dist.monitored_barrier])
def test_earlier_results_are_in_place_after_a_barrier(job, slow_threads, barrier):
    issued = context.Event()

    def body(rank):
        if rank == 1:
            issued.wait()
        dist.all_gather(shares := [torch.zeros(1), torch.zeros(1)], torch.ones(1), async_op=True)
        issued.set()
        barrier()
        assert shares == [1, 1]

    job(2, body)


def test_the_flight_recorder_shows_a_call_s_end_at_once(job, slow_threads, monkeypatch):
    monkeypatch.setenv("TORCH_FR_BUFFER_SIZE", "10")

    def body(rank):
        work = dist.all_reduce(torch.ones(1), async_op=True)
        while not work.is_completed():
            time.sleep(0.001)
        assert recorded("state", "retired") == [("completed", True)]

    job(2, body)


def test_a_dump_may_interrupt_a_delivery(job, monkeypatch):
    monkeypatch.setenv("TORCH_FR_BUFFER_SIZE", "10")
    issued, dumps = context.Event(), []

    def dump_and_copy(target, source, copy=torch.Tensor.copy_):
        """As a signal handler would."""
        dumps.extend(recorded("state")[0])
        return copy(target, source)

    def body(rank):
        if rank == 1:
            issued.wait()
            return dist.all_reduce(torch.ones(3))
        work = dist.all_reduce(torch.ones(3, 2)[:, 0], async_op=True)
        torch.Tensor.copy_ = dump_and_copy
        issued.set()
        work.wait()
        assert dumps == ["completed"]

    job(2, body)


def test_a_future_does_not_wait_for_a_later_call(job):
    def body(rank):
        first, shares = dist.all_reduce(torch.ones(1), async_op=True), [torch.zeros(1), torch.zeros(1)]
        if rank == 1:
            dist.recv(torch.ones(1), 0)
        second = dist.all_gather(shares, torch.ones(1), async_op=True)
        assert first.get_future().wait() == [2]
        if rank == 0:
            dist.send(torch.ones(1), 1)
        second.wait()
        assert shares == [1, 1]

    job(2, body, timeout=PATIENT)


def test_a_callback_may_wait_for_a_future_that_was_made_before_its_own(job):
    hooked = context.Event()

    def body(rank):
        if rank == 1:
            hooked.wait()
        first, second = (dist.all_reduce(torch.ones(1), async_op=True) for _ in range(2))
        future = second.get_future()
        total = first.get_future().then(lambda done: done.value()[0] + future.wait()[0])
        hooked.set()
        assert total.wait() == 4

    job(2, body)


def test_a_call_that_outlives_its_own_timeout_ends_well(job):
    timed_out = context.Event()

    def body(rank):
        column = torch.ones(3, 2)[:, 0]
        if rank == 1:
            timed_out.wait()
            return dist.all_reduce(column)
        options = dist.AllreduceOptions()
        options.timeout, options.asyncOp = timedelta(milliseconds=50), True
        work = dist.group.WORLD.allreduce([column], options)
        with pytest.raises(RuntimeError, match="timed out after 0.05 s"):
            work.get_future().wait()
        timed_out.set()
        deadline = time.monotonic() + PATIENT.seconds
        while column.tolist() != [2, 2, 2]:  # without a wait
            assert time.monotonic() < deadline
            time.sleep(0.001)
        assert work.wait()

    job(2, body)


def test_an_output_that_cannot_be_written_fails_only_its_call(job):
    issued = context.Event()

    def body(rank):
        if rank == 1:
            issued.wait()
            dist.all_reduce(torch.ones(3))
        else:
            work = dist.all_reduce(torch.ones(1).expand(3), async_op=True)
            issued.set()
            with pytest.raises(RuntimeError, match="single memory location"):
                work.wait()
        assert dist.all_reduce(torch.ones(1), async_op=True).get_future().wait() == [2]

    job(2, body)


def test_two_callbacks_may_both_abort_the_group(job):
    hooked, inside, outside = context.Event(), threading.Barrier(2), threading.Barrier(3, timeout=PATIENT.seconds)

    def body(rank):
        if rank == 1:
            hooked.wait()
            os.kill(os.getpid(), signal.SIGKILL)

        def abort(_):
            inside.wait()
            dist.group.WORLD.abort()
            outside.wait()

        dist.irecv(torch.ones(1), 1).get_future().then(abort)
        dist.all_reduce(torch.ones(1), async_op=True).get_future().then(abort)
        hooked.set()
        outside.wait()

    job(2, body, killed=1)


def test_a_monitor_that_oversleeps_looks_again(job):
    asleep, arrived = context.Event(), context.Event()

    def body(rank):
        if rank == 0:
            time.monotonic = lambda: 1000.0 * asleep.is_set()
            time.sleep = lambda _: (asleep.set(), arrived.wait())
        else:
            asleep.wait()
            barrier = tutti.Communicator.barrier  # which follows its note in the store
            tutti.Communicator.barrier = lambda comm: (arrived.set(), barrier(comm))
        dist.monitored_barrier(timeout=timedelta(seconds=1))

    job(2, body)


def test_a_wait_that_begins_while_its_channel_opens(job, monkeypatch):
    opening, run = threading.Event(), Worker.run

    def run_late(worker, task):
        if threading.current_thread().name == "tutti acceptor":
            opening.set()
            time.sleep(0.2)
        run(worker, task)

    def body(rank):
        if rank == 0:
            dist.send(torch.ones(1), 1)
        else:
            work = dist.irecv(got := torch.zeros(1), 0)
            opening.wait()
            assert work.wait() and got == 1
        dist.barrier()

    monkeypatch.setattr(Worker, "run", run_late)
    job(2, body)


@pytest.mark.parametrize(("blocking", "background"), [(dist.recv, dist.isend), (dist.send, dist.irecv)])
def test_a_channel_opens_while_its_rank_waits_in_new_group(job, url, blocking, background):
    def body(rank):
        tensor = torch.tensor(rank)
        if rank == 0:
            time.sleep(0.1)
            blocking(tensor, 1)
            dist.new_group()
        else:
            work = background(tensor, 0)
            dist.new_group()
            work.wait()
        assert tensor == (blocking is dist.recv)
        dist.barrier()

    job(2, body, url=url, timeout=PATIENT)


def test_a_group_s_first_rank_that_never_comes(tmp_path):
    def main(_):
        store = dist.FileStore(f"{tmp_path}/store", 2)
        store.set_timeout(timedelta(milliseconds=100))
        with pytest.raises(dist.DistStoreError, match="first rank has not joined it within 0.1 s"):
            dist.init_process_group("tutti", store=store, rank=1, world_size=2)

    run_ranks(1, main)


@pytest.mark.parametrize("dies", [False, True])
def test_a_receive_from_any_rank_outlives_the_store(job, url, dies):
    refused = context.Event()

    def body(rank):
        if rank:
            (dist.send if rank == 1 else dist.recv)(torch.ones(1), 3 - rank)
        dist.barrier()
        if rank == 1:
            refused.wait()
            if dies:
                os.kill(os.getpid(), signal.SIGKILL)
            dist.send(torch.ones(1), 2)
        elif rank == 2:
            work = dist.irecv(got := torch.zeros(1))
            with pytest.raises(tutti.Error, match="from rank 0"):  # which would need a new channel
                dist.recv(torch.zeros(1), 0)
            refused.set()
            if dies:
                with pytest.raises(tutti.RemoteError, match="rank 1"):
                    work.wait()
            else:
                assert work.wait() and got == 1

    job(3, body, killed=1 if dies else None, url=url, timeout=PATIENT)
