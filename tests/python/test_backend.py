"""The torch.distributed backend, call by call."""

import functools
import os
import signal
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.distributed.checkpoint as checkpoint
import tutti_ccl as tutti
from flight_recorder import recorded
from ranks import context, run_ranks
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict
from torch.distributed.tensor.debug import CommDebugMode

tutti.register_torch_backend()
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")
Op = dist.ReduceOp
LARGE = 1 << 21  # elements: more than the library buffers
equal = functools.partial(torch.testing.assert_close, rtol=0, atol=0)


def values(seed, *shape, dtype=torch.float32):
    return torch.randint(4, shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def strided(tensor):
    return torch.stack([tensor, tensor], -1)[..., 0]


@pytest.fixture(params=[(torch.clone, False), (torch.clone, True), (strided, False), (strided, True)])
def form(request):
    """How tensors are laid out, and a way to make a call and wait for it."""
    layout, is_async = request.param

    def call(function, *arguments, **keywords):
        work = function(*arguments, **keywords, async_op=is_async)
        assert work.wait() if is_async else work is None

    return layout, call


def test_reductions(job, form):
    layout, call = form
    arithmetic = {Op.SUM: torch.add, Op.PRODUCT: torch.mul, Op.MAX: torch.maximum, Op.MIN: torch.minimum}
    bitwise = {Op.BAND: torch.bitwise_and, Op.BOR: torch.bitwise_or, Op.BXOR: torch.bitwise_xor}
    cases = {dtype: arithmetic for dtype in (torch.half, torch.bfloat16, torch.float, torch.double)}
    cases |= {dtype: arithmetic | bitwise for dtype in (torch.bool, torch.uint8, torch.short, torch.int, torch.long)}
    cases[torch.cfloat] = {Op.SUM: torch.add}

    def body(rank):
        for dtype, reducers in cases.items():
            inputs = [values(seed, 6, 2, dtype=dtype) for seed in range(3)]
            for op, reducer in reducers.items():
                expected = functools.reduce(reducer, inputs)
                call(dist.all_reduce, tensor := layout(inputs[rank]), op)
                equal(tensor, expected)
                call(dist.reduce, tensor := layout(inputs[rank]), 1, op)
                equal(tensor, expected if rank == 1 else inputs[rank])
                call(dist.reduce_scatter_tensor, share := layout(inputs[0][:2]), layout(inputs[rank]), op)
                equal(share, expected.chunk(3)[rank])
                for rows in [2, 2, 2], [1, 0, 5]:
                    share = layout(inputs[0][: rows[rank]])
                    call(dist.reduce_scatter, share, list(layout(inputs[rank]).split(rows)), op)
                    equal(share, expected.split(rows)[rank])
        call(dist.all_reduce_coalesced, several := [layout(torch.full([n], 3.0 * rank)) for n in (2, 5)], Op.AVG)
        equal(several, [torch.full([n], 3.0) for n in (2, 5)])

    job(3, body)


def test_copies(job, form):
    layout, call = form

    def check(rank, dtype):
        inputs = [values(seed, 6, 2, dtype=dtype) for seed in range(3)]
        own = layout(inputs[rank])

        def blank(rows):
            return layout(torch.zeros(rows, 2, dtype=dtype))

        call(dist.broadcast, tensor := layout(own), 2)
        equal(tensor, inputs[2])
        call(dist.all_gather, shares := [blank(6) for _ in range(3)], own)
        equal(shares, inputs)
        call(dist.all_gather, shares := [blank(n) for n in range(3)], own[:rank])
        equal(shares, [inputs[n][:n] for n in range(3)])
        call(dist.all_gather_into_tensor, whole := blank(18), own)
        equal(whole, torch.cat(inputs))
        call(dist.all_gather_coalesced, lists := [[blank(6), blank(1)] for _ in range(3)], [own, own[:1]])
        equal(lists, [[other, other[:1]] for other in inputs])
        call(dist.gather, own, shares := [blank(6) for _ in range(3)] if rank == 1 else None, 1)
        equal(shares, inputs if rank == 1 else None)
        if hasattr(dist, "gather_single"):
            call(dist.gather_single, own, whole := blank(18) if rank == 1 else None, 1)
            equal(whole, torch.cat(inputs) if rank == 1 else None)
        call(dist.scatter, share := blank(2), list(own.chunk(3)) if rank == 2 else None, 2)
        equal(share, inputs[2].chunk(3)[rank])
        call(dist.all_to_all_single, tensor := layout(own), tensor)
        equal(tensor, torch.cat([other.chunk(3)[rank] for other in inputs]))
        rows = [1, 0, 5]
        expected = [other.split(rows)[rank] for other in inputs]
        call(dist.all_to_all_single, whole := blank(3 * rows[rank]), own, None, rows)
        equal(whole, torch.cat(expected))
        call(dist.all_to_all, shares := [blank(rows[rank]) for _ in range(3)], list(own.split(rows)))
        equal(shares, expected)
        call(dist.barrier)

    def body(rank):
        for dtype in torch.float, torch.bool, torch.short, torch.cdouble:
            check(rank, dtype)

    job(3, body)


def test_unusual_tensors(job):
    def body(rank):
        dist.all_reduce(scalar := torch.tensor(rank + 1))
        assert scalar == 3
        dist.all_reduce(torch.empty(0))
        dist.all_reduce(parameter := torch.nn.Parameter(torch.ones(2, 3).T))
        equal(parameter.data, torch.full([3, 2], 2.0))
        dist.all_gather_into_tensor(whole := torch.empty(2), torch.tensor([1j]).conj().imag)
        equal(whole, torch.tensor([-1.0, -1.0]))
        dist.all_reduce(sparse := torch.tensor([[1.0, 2], [0, 0], [rank, 0]]).to_sparse(1))
        equal(sparse.to_dense(), torch.tensor([[2.0, 4], [0, 0], [1, 0]]))
        dist.all_gather_object(objects := [None, None], {"rank": rank})
        assert objects == [{"rank": 0}, {"rank": 1}]
        equal(functional.all_reduce(torch.ones(2), "sum", dist.group.WORLD).wait(), torch.full([2], 2.0))
        equal(functional.all_gather_tensor(torch.tensor([rank]), 0, dist.group.WORLD).wait(), torch.tensor([0, 1]))
        equal(functional.reduce_scatter_tensor(torch.ones(2), "sum", 0, dist.group.WORLD).wait(), torch.tensor([2.0]))

    job(2, body)


def test_dlpack_takes_types_that_numpy_lacks():
    def main(_):
        with tutti.init() as comm:
            for dtype in torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2:
                source = values(0, 9, dtype=dtype)
                comm.all_reduce(source[1:], target := torch.empty(8, dtype=dtype), op="max")
                equal(target.float(), source[1:].float())

    run_ranks(1, main)


def test_transfers(job):
    def body(rank):
        peer = 1 - rank
        # Both send first, and a collective passes them.
        incoming = strided(torch.zeros(LARGE))
        works = [dist.isend(values(rank, LARGE), peer)]
        dist.barrier()
        works.append(dist.irecv(incoming, peer))
        assert all(work.wait() for work in works)
        equal(incoming, values(peer, LARGE))
        # Both receive first.
        batch = [dist.P2POp(dist.irecv, incoming, peer), dist.P2POp(dist.isend, values(2 + rank, LARGE), peer)]
        assert all(work.wait() for work in dist.batch_isend_irecv(batch))
        equal(incoming, values(2 + peer, LARGE))
        # Tags overtake each other, and messages of one tag keep their order.
        messages = [(5, values(0, LARGE)), (5, values(1, 3)), (0, torch.empty(0)), (9, torch.tensor(True))]
        works = [dist.isend(tensor, peer, tag=tag) for tag, tensor in messages]
        for tag, tensor in (messages[index] for index in (3, 0, 2, 1)):
            assert dist.recv(got := torch.zeros_like(tensor), peer, tag=tag) == peer
            equal(got, tensor)
        assert all(work.wait() for work in works)

    job(2, body)


def test_messages_of_every_size_near_a_frame_s(job):
    def body(rank):
        for size in [0, 1, *range(2024, 2056), 4096, 70000] * 2:
            message = torch.arange(size).to(torch.uint8)
            if rank == 0:
                dist.send(message, 1)
            # The longer buffer keeps its end.
            dist.recv(got := torch.full([size + 1], 7, dtype=torch.uint8), 1 - rank)
            equal(got, torch.cat([message, message.new_tensor([7])]))
            if rank == 1:
                dist.send(got[:-1], 0)

    job(2, body)


def test_short_receives_go_on_while_nobody_waits(job):
    def body(rank):
        # More than a channel holds, behind a long message that has no receive yet.
        if rank == 0:
            long = dist.isend(values(0, LARGE), 1, tag=1)
            for number in range(100):
                dist.send(torch.tensor(number), 1)
            dist.barrier()
            long.wait()
        else:
            numbers = torch.zeros(100, dtype=torch.int64)
            works = [dist.irecv(got, 0) for got in numbers]
            dist.barrier()
            assert all(work.wait() for work in reversed(works))
            equal(numbers, torch.arange(100))
            dist.recv(got := torch.zeros(LARGE), 0, tag=1)
            equal(got, values(0, LARGE))

    def twice(rank):
        body(rank)  # makes the channel
        body(rank)

    job(2, twice)


def test_short_sends_run_ahead_of_their_receives_in_order(job):
    def body(rank):
        for _ in range(2):
            if rank == 0:
                works = [dist.isend(torch.tensor(number), 1) for number in range(100)]
            dist.barrier()
            for number in range(100):
                if rank == 0:
                    works[number].get_future().wait()
                else:
                    dist.recv(got := torch.tensor(-1), 0)
                    assert got == number

    job(2, body)


def test_a_sender_may_leave_before_its_message_is_read(job):
    left = context.Event()

    def body(rank):
        pair = dist.new_group()
        if rank == 0:
            dist.send(torch.ones(1), 1, pair)
            dist.send(torch.ones(2), 1, pair)
            dist.destroy_process_group(pair)
            left.set()
        else:
            dist.recv(torch.zeros(1), 0, pair)
            left.wait()
            dist.recv(got := torch.zeros(2), 0, pair)
            equal(got, torch.ones(2))

    job(2, body)


def test_refusals_leave_the_group_usable(job):
    def body(rank):
        with pytest.raises(tutti.ArgumentError, match="no operator PREMUL_SUM"):
            dist.all_reduce(torch.ones(1), dist._make_nccl_premul_sum(2.0))
        with pytest.raises(tutti.ArgumentError, match="1 tensors for 2 ranks"):
            dist.all_gather([torch.ones(1)], torch.ones(1))
        with pytest.raises(tutti.ArgumentError, match="needs 4"):
            dist.all_gather_into_tensor(torch.ones(3), torch.ones(2))
        with pytest.raises(tutti.ArgumentError, match="dense"):
            dist.broadcast(torch.ones(2).to_sparse(), 0)
        with pytest.raises(RuntimeError, match="split"):
            dist.split_group(split_ranks=[[0, 1]])
        work = dist.isend(torch.ones(3), 1 - rank)
        with pytest.raises(tutti.UsageError, match="12 bytes came .* is for 8"):
            dist.recv(torch.ones(2), 1 - rank)
        work.wait()
        dist.barrier()

    job(2, body)


def test_work_overlaps_even_a_caller_that_holds_the_gil(job):
    issued, finished = context.Event(), context.RawValue("b", 0)

    def body(rank):
        tensor = torch.ones(LARGE)
        if rank == 0:
            work = dist.all_reduce(tensor, async_op=True)
            assert not work.is_completed()
            with pytest.raises(tutti.Timeout):
                work.wait(timedelta(milliseconds=10))
            issued.set()
            while not finished.value:
                pass
            work.wait()
        else:
            issued.wait()
            dist.all_reduce(tensor)
            finished.value = 1
        equal(tensor, torch.full([LARGE], 2.0))

    job(2, body)


def test_a_callback_may_wait_for_more_work(job):
    def again(future):
        return dist.all_reduce(future.value()[0], async_op=True).get_future().wait()[0]

    def body(rank):
        for _ in range(20):
            future = dist.all_reduce(strided(torch.ones(3)), async_op=True).get_future()
            equal(future.then(again).wait(), torch.full([3], 4.0))

    job(2, body)


@pytest.mark.parametrize("backend", ["tutti", "cpu:tutti,cuda:nccl"])
def test_subgroups(job, backend):
    def body(rank):
        groups = [(ranks, dist.new_group(ranks)) for ranks in ([0, 2], [1, 2], [1])]
        for ranks, group in groups:
            if rank in ranks:
                dist.all_reduce(tensor := torch.tensor(10 + rank), group=group)
                assert tensor == sum(10 + member for member in ranks)
                dist.broadcast(tensor := torch.tensor(rank), ranks[-1], group)
                assert tensor == ranks[-1]

    job(3, body, backend)


@pytest.mark.parametrize("backend", ["gloo", "cpu:gloo"])
def test_gloo_still_works_beside_it(job, backend):
    def body(rank):
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
        model(torch.tensor([2.0 * rank])).backward()
        with CommDebugMode():  # from here on the operators' kernels are Tutti's, and must pass Gloo's calls on
            dist.all_reduce(torch.ones(1), group=dist.new_group(backend="tutti"))
        dist.all_reduce(tensor := torch.ones(1))
        assert tensor == 2
        dist.all_reduce(gradient := model.module.weight.grad, group=dist.new_group(backend="tutti"))
        assert gradient == 2

    job(2, body, backend)


def test_a_store_serves_one_group_after_another(tmp_path):
    def main(rank):
        store = dist.FileStore(f"{tmp_path}/store", 2)
        for _ in range(3):
            dist.init_process_group("tutti", store=store, rank=rank, world_size=2)
            (dist.recv if rank else dist.send)(tensor := torch.tensor(7 - rank), 1 - rank)
            assert tensor == 7
            dist.destroy_process_group()

    run_ranks(2, main)


def test_a_timeout_names_the_late_rank(job):
    ready, failed = context.Barrier(2), context.Event()

    def body(rank):
        ready.wait()
        group = dist.new_group(timeout=timedelta(seconds=3))
        if rank == 0:
            transfer = dist.irecv(torch.ones(1), 1, group)
            with pytest.raises(tutti.Timeout, match="rank 1"):
                dist.all_reduce(torch.ones(1), group=group)
            with pytest.raises(
                tutti.Timeout, match="(?i)recv in process group .*from global rank 1 with tag 0: timed out"
            ):
                transfer.wait()
            failed.set()
        failed.wait()

    job(2, body)


def test_a_death_reaches_futures_and_receives(job):
    ready = context.Barrier(2)

    def body(rank):
        if rank == 1:
            ready.wait()
            os.kill(os.getpid(), signal.SIGKILL)
        transfer, work = dist.irecv(torch.ones(1), 1), dist.all_reduce(torch.ones(1), async_op=True)
        ready.wait()
        with pytest.raises(RuntimeError, match="rank 1"):
            work.get_future().wait()
        assert isinstance(work.exception(), tutti.RemoteError)
        with pytest.raises(tutti.RemoteError):
            transfer.wait()

    job(2, body, killed=1)


def test_destroying_a_group_ends_its_receives(job):
    def body(rank):
        group = dist.new_group()
        sent = dist.isend(torch.ones(1), 1 - rank, group)
        dist.recv(torch.ones(1), 1 - rank, group)
        sent.wait()
        dist.barrier()
        if rank == 0:
            work = dist.irecv(torch.ones(1), 1, group)
            time.sleep(0.05)
            dist.destroy_process_group(group)
            with pytest.raises(tutti.UsageError, match="destroyed before the transfer ended"):
                work.wait()
        dist.barrier()
        if rank == 1:
            dist.destroy_process_group(group)

    job(2, body)


def test_receives_from_any_rank_longer_buffers_and_standing_receives(job):
    def body(rank):
        group = dist.new_group(timeout=timedelta(seconds=2))
        if rank:
            dist.send(torch.full([rank], rank), 0, tag=4)
            time.sleep(2.2 * (rank == 1))
            if rank == 1:
                dist.send(torch.ones(1), 0, group)
        else:
            standing = dist.irecv(late := torch.zeros(1), 1, group)
            got = {dist.recv(tensor := strided(torch.full([3], -1)), tag=4): tensor.tolist() for _ in range(2)}
            assert got == {1: [1, -1, -1], 2: [2, 2, -1]}
        dist.barrier()
        assert rank or (standing.wait() and late == 1)

    job(3, body)


def test_partly_overlapping_all_to_all(job):
    def body(rank):
        whole = values(rank, LARGE + 2)
        dist.all_to_all_single(whole[2:], whole[:-2])
        equal(whole[2:], torch.cat([values(peer, LARGE + 2)[:-2].chunk(2)[rank] for peer in range(2)]))

    job(2, body)


def test_a_future_is_complete_after_a_wait(job):
    def body(rank):
        for index in range(300):
            work = dist.all_reduce(torch.ones(1), async_op=True)
            if index % 2:
                work.get_future()
            work.wait()
            assert work.get_future().value()[0] == 2

    job(2, body)


def test_a_barrier_s_own_timeout(job):
    failed = context.Event()

    def body(rank):
        if rank == 0:
            options = dist.BarrierOptions()
            options.timeout, options.asyncOp = timedelta(milliseconds=50), False
            with pytest.raises(tutti.Timeout, match="barrier in process group .* timed out after 0.05 s"):
                dist.group.WORLD.barrier(options)
            failed.set()
        else:
            failed.wait()
            dist.barrier()

    job(2, body)


def test_errors_give_global_ranks_and_the_group_s_description(job):
    failed = context.Barrier(3)

    def body(rank):
        dist.monitored_barrier()
        groups = [dist.new_group([1, 2], timedelta(seconds=2), group_desc=name) for name in ("dp", "pp")]
        if rank == 1:
            with pytest.raises(tutti.Timeout, match="Rank 2 failed to pass"):
                dist.monitored_barrier(groups[1], timedelta(milliseconds=50))
            with pytest.raises(tutti.Timeout, match=r'(?s)gather in process group "dp": Timed out.*global rank 2 \('):
                dist.gather(torch.ones(1), [torch.ones(1), torch.ones(1)], 1, groups[0])
        failed.wait()

    job(3, body)


def test_overloads_modes_and_tensors_without_data(job):
    def body(rank):
        world = dist.group.WORLD
        world.allreduce(tensor := torch.tensor([rank + 1]), Op.MAX).wait()
        assert tensor == 2
        world.gather(shares := [torch.zeros(1), torch.zeros(1)] * (1 - rank), torch.ones(1) + rank, 0).wait()
        assert shares == [1, 2] * (1 - rank)
        with CommDebugMode() as mode:
            dist.all_reduce(tensor)
            dist.all_gather_into_tensor(whole := torch.zeros(2), torch.ones(1) + rank)
            dist.all_to_all_single(swapped := torch.zeros(2), whole)
        assert (mode.get_total_counts(), tensor, swapped.tolist()) == (3, 4, [1 + rank] * 2)
        if rank == 0:  # alone, since nothing may be sent
            dist.all_reduce(torch.ones(1, device="meta"))
            with FakeTensorMode():
                dist.all_reduce(torch.ones(1))
        dist.barrier()

    job(2, body)


def test_ddp_joins_uneven_inputs(job):
    def body(rank):
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1), find_unused_parameters=True)
        with model.join():
            for _ in range(1 + rank):
                model.zero_grad()
                model(torch.ones(1)).backward()
        assert model.module.weight.grad == [1, 0.5][rank]

    job(2, body)


def test_checkpoints(job, tmp_path):
    def body(rank):
        model = torch.nn.Linear(1, 1, bias=False)
        options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
        set_model_state_dict(model, {} if rank else {"weight": torch.tensor([[7.0]])}, options=options)
        checkpoint.async_save(model.state_dict(), checkpoint_id=tmp_path / "saved").result()
        checkpoint.load(loaded := {"weight": torch.zeros(1, 1)}, checkpoint_id=tmp_path / "saved")
        assert model.weight == loaded["weight"] == 7

    job(2, body)


def test_the_profiler_and_the_flight_recorder_see_calls(job, monkeypatch):
    monkeypatch.setenv("TORCH_FR_BUFFER_SIZE", "10")

    def body(rank):
        with torch.profiler.profile(record_shapes=True) as profile:
            dist.all_reduce(torch.ones(2, 3))
        (event,) = [event for event in profile.events() if event.name == "tutti:all_reduce"]
        assert event.input_shapes == [[2, 3]]
        work = dist.irecv(torch.ones(5), 1 - rank)
        seen = recorded("profiling_name", "input_sizes", "state")
        assert seen == [("tutti:all_reduce", [[2, 3]], "completed"), ("tutti:recv", [[5]], "scheduled")]
        dist.barrier()
        dist.send(torch.ones(5), 1 - rank)
        work.wait()

    job(2, body)


def test_a_dump_tells_late_calls_from_failed_ones(job, monkeypatch):
    monkeypatch.setenv("TORCH_FR_BUFFER_SIZE", "10")
    dumped = context.Event()

    def body(rank):
        if rank == 1:
            dumped.wait()
            return dist.barrier()
        with pytest.raises(tutti.ArgumentError):
            dist.all_gather([torch.ones(1)], torch.ones(1))
        options = dist.BarrierOptions()
        options.timeout, options.asyncOp = timedelta(milliseconds=50), False
        with pytest.raises(tutti.Timeout):
            dist.group.WORLD.barrier(options)
        seen = recorded("state", "retired")
        dumped.set()
        assert seen == [("started", True), ("scheduled", False)]
        while recorded("state", onlyActive=True):  # the barrier has gone on
            time.sleep(0.001)
        assert recorded("state") == [("started",), ("completed",)]

    job(2, body)


def test_a_restart_does_not_read_the_last_attempt_s_id(tmp_path):
    def attempt(rank, timeout):
        store = dist.FileStore(f"{tmp_path}/store", -1)
        dist.init_process_group("tutti", store=store, rank=rank, world_size=2, timeout=timedelta(seconds=timeout))

    def first(_):
        with pytest.raises(tutti.Timeout, match="rank.* 1"):
            attempt(0, 0.2)
        os.kill(os.getpid(), signal.SIGKILL)  # a FileStore would remove its file

    def second(rank):
        time.sleep(0.2 * (rank == 0))
        attempt(rank, 60)
        dist.destroy_process_group()

    run_ranks(1, first, killed=0)
    run_ranks(2, second)
