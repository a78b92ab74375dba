"""Every call of torch.distributed gives the right values, or is clearly refused."""

import functools
import gc
import threading
import time
import weakref
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from ranks import on_ranks
from torch.distributed import ReduceOp

import allhands
from allhands._backend import backend_of

SIZE = 3
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
INTEGERS = [torch.int8, torch.uint8, torch.int32, torch.int64]
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


def values(rank, length=6, dtype=torch.float32):
    return ((torch.arange(length) * (rank + 2) + rank) % 5).to(dtype)


def strided(tensor):
    """The same values, in every other element of a larger tensor."""
    return torch.stack([tensor, torch.full_like(tensor, 99)], dim=-1)[..., 0]


def each_way():
    """Each layout of a tensor, with a function that makes a call blocking or not."""
    for layout in (torch.clone, strided):
        yield layout, lambda call, *args: call(*args)
        yield layout, lambda call, *args: call(*args, async_op=True).wait()
        yield layout, lambda call, *args: call(*args, async_op=True).get_future().wait()


@on_ranks(SIZE)
def test_all_reduce_is_exact_for_every_type_and_op(rank):
    for dtype in FLOATS + INTEGERS:
        for length in (0, 1, 100_003):
            everyone = torch.stack([values(r, length, torch.float64) for r in range(SIZE)])
            for op, expected in [
                (ReduceOp.SUM, everyone.sum(0)),
                (ReduceOp.PRODUCT, everyone.prod(0)),
                (ReduceOp.MIN, everyone.amin(0)),
                (ReduceOp.MAX, everyone.amax(0)),
                (ReduceOp.AVG, everyone.mean(0)),
            ]:
                tensor = values(rank, length, dtype)
                dist.all_reduce(tensor, op)
                torch.testing.assert_close(tensor, expected.to(dtype))
    flags = torch.tensor([True, rank == 1, False])
    dist.all_reduce(flags)
    assert flags.tolist() == [True, True, False]


@on_ranks(SIZE)
def test_rooted_calls_are_right_for_any_layout(rank):
    everyone = [values(r) for r in range(SIZE)]
    for layout, call in each_way():
        tensor = layout(values(rank))
        call(dist.broadcast, tensor, 2)
        assert torch.equal(tensor, everyone[2])

        tensor = layout(values(rank))
        call(dist.reduce, tensor, 1)
        assert rank != 1 or torch.equal(tensor, sum(everyone))

        parts = [layout(torch.zeros(6)) for _ in range(SIZE)] if rank == 1 else None
        call(dist.gather, layout(values(rank)), parts, 1)
        assert rank != 1 or torch.equal(torch.stack(parts), torch.stack(everyone))

        tensor = layout(torch.zeros(6))
        call(dist.scatter, tensor, [layout(t) for t in everyone] if rank == 2 else None, 2)
        assert torch.equal(tensor, everyone[rank])


@on_ranks(SIZE)
def test_symmetric_calls_are_right_for_any_layout(rank):
    everyone = torch.stack([values(r) for r in range(SIZE)])
    mine = everyone[:, 2 * rank : 2 * rank + 2]
    for layout, call in each_way():
        tensor = layout(values(rank))
        call(dist.all_reduce, tensor)
        assert torch.equal(tensor, everyone.sum(0))

        parts = [layout(torch.zeros(6)) for _ in range(SIZE)]
        call(dist.all_gather, parts, layout(values(rank)))
        assert torch.equal(torch.stack(parts), everyone)

        whole = layout(torch.zeros(SIZE * 6))
        call(dist.all_gather_into_tensor, whole, layout(values(rank)))
        assert torch.equal(whole, everyone.flatten())

        part = layout(torch.zeros(2))
        call(dist.reduce_scatter_tensor, part, layout(values(rank)))
        assert torch.equal(part, mine.sum(0))

        part = layout(torch.zeros(2))
        call(dist.reduce_scatter, part, list(layout(values(rank)).split(2)))
        assert torch.equal(part, mine.sum(0))

        tensor = layout(torch.zeros(6))
        call(dist.all_to_all_single, tensor, layout(values(rank)))
        assert torch.equal(tensor, mine.flatten())
        call(dist.barrier)


@on_ranks(SIZE)
def test_uneven_calls_are_right_also_for_types_that_travel_as_bytes(rank):
    for dtype in (torch.float32, torch.int16):
        parts = [torch.zeros(r, 2, dtype=dtype) for r in range(SIZE)]
        dist.all_gather(parts, torch.full((rank, 2), rank, dtype=dtype))
        assert [part.tolist() for part in parts] == [[[r, r]] * r for r in range(SIZE)]

        sent = [torch.full((to, 2), 10 * rank + to, dtype=dtype) for to in range(SIZE)]
        expected = [torch.full((rank, 2), 10 * r + rank, dtype=dtype) for r in range(SIZE)]
        received = torch.zeros(SIZE * rank, 2, dtype=dtype)
        dist.all_to_all_single(received, torch.cat(sent), [rank] * SIZE, list(range(SIZE)))
        assert torch.equal(received, torch.cat(expected))

        parts = [torch.zeros_like(part) for part in expected]
        dist.all_to_all(parts, sent)
        assert torch.equal(torch.cat(parts), torch.cat(expected))


@on_ranks()
def test_an_input_may_lie_inside_its_output(rank):
    whole = torch.zeros(2, 50_000)
    whole[rank] = rank + 1
    dist.all_gather_into_tensor(whole.view(-1), whole[rank])
    assert whole.mean(1).tolist() == [1, 2]
    dist.reduce_scatter_tensor(whole[rank], whole.view(-1))
    assert (whole[rank] == 2 * (rank + 1)).all()


@on_ranks()
def test_unusual_tensors_keep_their_meaning(rank):
    # The ranks hold the same values in different orders of memory.
    matrix = torch.arange(6.0).view(2, 3)
    tensor = matrix.t().contiguous().t() if rank else matrix.clone()
    dist.all_reduce(tensor)
    assert torch.equal(tensor, 2 * matrix)

    negated = torch.tensor([1 + 2j]).conj().imag if rank else torch.tensor([5.0])
    parts = [torch.zeros(1), torch.zeros(1)]
    dist.all_gather(parts, negated)
    assert torch.cat(parts).tolist() == [5, -2]

    tensor = torch.tensor([1 + 2j])
    dist.all_reduce(tensor)
    assert tensor.item() == 2 + 4j

    tensor = torch.zeros(4) if rank else torch.tensor(7.0).expand(4)
    dist.broadcast(tensor, 0)
    assert tensor.tolist() == [7] * 4

    with torch.inference_mode():
        frozen = strided(torch.ones(4))
    dist.all_reduce(frozen, async_op=True).get_future().wait()
    leaf = torch.nn.Parameter(torch.ones(2, 3).t())
    dist.group.WORLD.allreduce([leaf]).wait()
    assert (frozen == 2).all() and (leaf == 2).all()


@on_ranks()
def test_what_cannot_be_done_is_refused_and_the_group_lives_on(rank):
    ones = torch.ones(4)
    for message, call in [
        ("dense tensors", lambda: dist.all_reduce(ones.to_sparse())),
        ("cannot reduce it", lambda: dist.all_reduce(ones.to(torch.int16))),
        ("no ReduceOp.BXOR", lambda: dist.all_reduce(ones.long(), ReduceOp.BXOR)),
        ("bool", lambda: dist.all_reduce(ones.bool(), ReduceOp.AVG)),
        ("list has 1 tensors", lambda: dist.all_gather([ones.clone()], ones)),
        ("all_gather", lambda: dist.all_gather_into_tensor(torch.ones(7), ones)),
        ("float32.*float64", lambda: dist.all_gather_into_tensor(torch.ones(8).double(), ones)),
        ("int16.*uint8", lambda: dist.all_gather_into_tensor(torch.ones(16).byte(), ones.short())),
        ("cannot split 3 rows", lambda: dist.all_to_all_single(torch.ones(3, 2), torch.ones(3, 2))),
        ("cannot split 4 rows", lambda: dist.all_to_all_single(ones, ones, [1, 1], [1, 1])),
        ("give recv a src", lambda: dist.recv(ones)),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    if rank == 0:
        with pytest.raises(ValueError, match="dense tensors"):
            backend_of(None).send([ones.to_sparse()], 1)
    freed = torch.ones(4)
    freed.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="no memory"):
        dist.all_reduce(freed)
    dist.all_reduce(ones)
    assert ones.tolist() == [2] * 4


@on_ranks(SIZE)
def test_objects_travel(rank):
    names = [{"rank": "x" * r} for r in range(SIZE)]
    gathered = [None] * SIZE
    dist.all_gather_object(gathered, names[rank])
    assert gathered == names

    box = [names[rank]]
    dist.broadcast_object_list(box, 1)
    assert box == [names[1]]

    gathered = [None] * SIZE if rank == 0 else None
    dist.gather_object(names[rank], gathered, 0)
    assert rank != 0 or gathered == names

    dist.scatter_object_list(box, names if rank == 2 else None, 2)
    assert box == [names[rank]]

    if rank == 0:
        dist.send_object_list(box, 2)
    elif rank == 2:
        dist.recv_object_list(box, 0)
        assert box == [names[0]]


@on_ranks(SIZE)
def test_a_ring_of_sends_does_not_deadlock(rank):
    right, left = (rank + 1) % SIZE, (rank - 1) % SIZE
    sent, expected = values(rank, 1_000_000), values(left, 1_000_000)
    received = strided(torch.zeros(1_000_000))
    batch = [dist.P2POp(dist.isend, sent, right), dist.P2POp(dist.irecv, received, left)]
    for work in dist.batch_isend_irecv(batch):
        work.wait()
    assert torch.equal(received, expected)

    received = torch.zeros(1_000_000)
    sending = dist.isend(sent, right, tag=5)
    assert dist.recv(received, left, tag=5) == left
    sending.wait()
    assert torch.equal(received, expected)


@on_ranks()
def test_tags_out_of_order_are_an_error_and_not_a_swap(rank):
    with pytest.raises(allhands.Error, match="tag 2 met rank 0's send with tag 1"):
        if rank == 0:
            dist.send(torch.ones(1), 1, tag=1)
            dist.barrier()
        else:
            dist.recv(torch.ones(1), 0, tag=2)


@on_ranks(SIZE)
def test_subgroups_work_beside_the_world(rank):
    pair = dist.new_group([0, 2])
    tensor = torch.tensor([rank + 1])
    if rank != 1:
        dist.all_reduce(tensor, group=pair)
        dist.broadcast(tensor, 2, group=pair)
        dist.destroy_process_group(pair)
    dist.all_reduce(tensor)
    assert tensor.item() == 4 + 2 + 4


@on_ranks()
def test_an_asynchronous_call_returns_at_once_and_keeps_its_tensor(rank):
    other = dist.new_group()
    if rank == 0:
        tensor = torch.ones(1_000_000)
        alive = weakref.ref(tensor)
        dist.all_reduce(tensor, async_op=True)
        work = dist.barrier(async_op=True)
        del tensor
        gc.collect()
        assert alive() is not None and not work.is_completed()
        with pytest.raises(allhands.Error, match="still running"):
            work.wait(timedelta(milliseconds=5))
        dist.barrier(other)
        work.wait()
        assert work.is_completed()
        dist.barrier(other)
        assert alive() is None
    else:
        dist.barrier(other)
        tensor = torch.ones(1_000_000)
        dist.all_reduce(tensor)
        dist.barrier()
        dist.barrier(other)
        assert (tensor == 2).all()


@on_ranks()
def test_functional_and_coalesced_collectives_work(rank):
    world, wait = dist.group.WORLD, functional.wait_tensor
    both = values(0) + values(1)
    assert torch.equal(wait(functional.all_reduce(values(rank), "sum", world)), both)
    gathered = wait(functional.all_gather_tensor(values(rank), 0, world))
    assert torch.equal(gathered, torch.cat([values(0), values(1)]))
    part = wait(functional.reduce_scatter_tensor(values(rank), "sum", 0, world))
    assert torch.equal(part, both.chunk(2)[rank])

    tensors = [values(rank), values(rank, 3)]
    with dist._coalescing_manager():
        list(map(functools.partial(dist.all_reduce, op=ReduceOp.SUM), tensors))
    assert torch.equal(torch.cat(tensors), torch.cat([both, both[:3]]))


@pytest.mark.current_torch
@on_ranks()
def test_a_coalesced_call_is_done_only_once_it_has_run(rank):
    other, tensor = dist.new_group(), torch.ones(4)
    if rank == 1:
        dist.barrier(other)
    with dist._coalescing_manager(dist.group.WORLD, tensor.device, async_ops=True) as batch:
        dist.all_reduce(tensor)
    if rank == 0:
        # Rank 1 has not made the call, so it cannot be done.
        release = threading.Timer(0.1, dist.barrier, [other])
        release.start()
    batch.wait()
    assert tensor.tolist() == [2] * 4
    if rank == 0:
        release.join()


@on_ranks()
def test_asynchronous_calls_that_go_through_copies_keep_their_order(rank):
    tensor = strided(torch.ones(4))
    for work in [dist.all_reduce(tensor, async_op=True) for _ in range(2)]:
        work.wait()
    assert tensor.tolist() == [4] * 4

    tensor, part = torch.ones(4), torch.zeros(2)
    # Rank 0 gets to its second call before the first can have run.
    time.sleep(0.1 * rank)
    dist.all_reduce(tensor, async_op=True)
    dist.reduce_scatter(part, list(tensor.chunk(2)))
    assert part.tolist() == [4] * 2

    parts = [torch.zeros(1), torch.zeros(1)]
    dist.all_gather(parts, torch.tensor([rank + 1.0]), async_op=True)
    dist.barrier()
    assert torch.cat(parts).tolist() == [1, 2]


@on_ranks()
def test_the_future_of_a_receive_holds_up_no_later_call(rank):
    backend_of(None).overlaps_backward = True
    model, tensor = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2)), values(rank)
    received = dist.irecv(tensor, 1).get_future() if rank == 0 else None
    dist.all_reduce(torch.ones(1), async_op=True).get_future().wait()
    model(torch.ones(2)).sum().backward()
    dist.barrier()
    if rank == 0:
        assert torch.equal(received.wait()[0], values(1))
    else:
        dist.send(tensor, 0)


@on_ranks()
def test_the_short_forms_of_a_groups_methods_work(rank):
    world, tensor = dist.group.WORLD, torch.tensor([rank + 1])
    parts = [torch.tensor([0]), torch.tensor([0])]
    world.allgather(parts, tensor).wait()
    world.broadcast(tensor, 1).wait()
    world.allreduce(tensor, ReduceOp.PRODUCT).wait()
    world.barrier().wait()
    assert [*parts, tensor] == [1, 2, 4]


@pytest.mark.current_torch
@on_ranks(backend="cpu:allhands,cuda:gloo", device_id=torch.device("cpu", 0))
def test_mixed_backends_a_bound_device_and_monitored_barrier_work(rank):
    other = dist.new_group()
    dist.monitored_barrier()
    if rank == 0:
        with pytest.raises(allhands.Error, match="waiting for rank 1"):
            dist.monitored_barrier(timeout=timedelta(milliseconds=100))
    dist.barrier(other)
