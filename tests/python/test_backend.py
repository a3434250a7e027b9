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
import tutti_ccl as tutti
from ranks import context, run_ranks

tutti.register_torch_backend()
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")
Op = dist.ReduceOp
LARGE = 1 << 21  # elements: more than the library buffers
equal = functools.partial(torch.testing.assert_close, rtol=0, atol=0)


@pytest.fixture
def job(tmp_path):
    def run(size, body, backend="tutti", killed=None, **options):
        def main(rank):
            dist.init_process_group(backend, f"file://{tmp_path}/store", rank=rank, world_size=size, **options)
            body(rank)
            dist.destroy_process_group()

        run_ranks(size, main, killed)

    return run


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
        with pytest.raises(tutti.UsageError, match="any source"):
            dist.recv(torch.ones(1))
        with pytest.raises(tutti.ArgumentError, match="is on meta"):
            dist.all_reduce(torch.ones(1, device="meta"))
        with pytest.raises(tutti.ArgumentError, match="no operator PREMUL_SUM"):
            dist.all_reduce(torch.ones(1), dist._make_nccl_premul_sum(2.0))
        with pytest.raises(tutti.ArgumentError, match="1 tensors for 2 ranks"):
            dist.all_gather([torch.ones(1)], torch.ones(1))
        with pytest.raises(tutti.ArgumentError, match="needs 4"):
            dist.all_gather_into_tensor(torch.ones(3), torch.ones(2))
        with pytest.raises(tutti.ArgumentError, match="dense"):
            dist.broadcast(torch.ones(2).to_sparse(), 0)
        with pytest.raises(ValueError, match="(?i)gloo"):
            dist.monitored_barrier()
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
            with pytest.raises(tutti.Timeout, match="rank 1 to rank 0"):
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
