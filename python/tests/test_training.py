"""DDP and FSDP2 reach the weights that they should."""

import contextlib

import ddp_check
import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks, run_ranks
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP

import allhands
from allhands._backend import backend_of


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        layers = [nn.Linear(8, 32), nn.BatchNorm1d(32), nn.Tanh()]
        self.body = nn.Sequential(*layers, *(nn.Linear(32, 32) for _ in range(3)))
        self.heads = nn.ModuleList([nn.Linear(32, 1), nn.Linear(32, 1)])

    def forward(self, x, heads):
        return sum(self.heads[head](self.body(x)) for head in heads)


def batch(rank, step):
    return torch.randn(16, 8, generator=torch.Generator().manual_seed(100 * step + rank))


def train(rank, hook=None, steps=5, heads=(0, 1), accumulate=False, join=False, **options):
    # Small buckets, so that several calls are in flight.
    model = DDP(Net(), bucket_cap_mb=0.004, **options)
    if hook is not None:
        model.register_comm_hook(*hook)
    optimizer = torch.optim.SGD(model.parameters(), 0.02)
    with model.join() if join else contextlib.nullcontext():
        for step in range(steps):
            optimizer.zero_grad()
            if accumulate:
                with model.no_sync():
                    model(batch(rank, step + 50), heads).square().mean().backward()
            (model(batch(rank, step), heads) - 1).square().mean().backward()
            optimizer.step()
    return nn.utils.parameters_to_vector(model.parameters()).tolist()


def every_variant(rank):
    return {
        "plain": train(rank),
        "views": train(rank, gradient_as_bucket_view=True),
        "static graph": train(rank, static_graph=True),
        "unused parameters": train(rank, heads=[rank % 2], find_unused_parameters=True),
        "no_sync": train(rank, accumulate=True),
        "join": train(rank, steps=3 + rank, join=True),
        "hook": train(rank, (None, default_hooks.allreduce_hook)),
    }


def overlapped(body):
    """Has the calls of a backward pass run beside it, as they do between hosts."""

    def run(rank):
        backend_of(None).overlaps_backward = True
        return body(rank)

    return run


def test_ddp_reaches_the_weights_that_it_reaches_on_gloo():
    ours, gloo = run_ranks(every_variant, 3), run_ranks(every_variant, 3, backend="gloo")
    assert ours[0] == ours[1] == ours[2] == run_ranks(overlapped(every_variant), 3)[0]
    torch.testing.assert_close(ours[0], gloo[0], rtol=0, atol=1e-5)
    start = nn.utils.parameters_to_vector(Net().parameters()).detach()
    assert (torch.tensor(ours[0]["plain"]) - start).abs().max() > 1e-2


@on_ranks()
@overlapped
def test_compressing_hooks_come_close_to_plain_ddp(rank):
    fused = (None, allhands.fp16_compress_hook)
    for hook, options in [
        ((None, default_hooks.fp16_compress_hook), {}),
        (fused, {}),
        (fused, {"gradient_as_bucket_view": True}),
        (fused, {"steps": 3 + rank, "join": True}),
        (fused, {"heads": [rank], "find_unused_parameters": True}),
    ]:
        weights, plain = train(rank, hook, **options), train(rank, **options)
        assert weights != plain
        torch.testing.assert_close(weights, plain, rtol=0, atol=3e-4)


def test_a_hook_that_makes_calls_from_callbacks_keeps_its_order():
    def body(rank):
        state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2, min_compression_rate=1)
        return train(rank, (state, powerSGD_hook.powerSGD_hook), steps=30)

    first, second = run_ranks(body), run_ranks(overlapped(body))
    assert first[0] == first[1] == second[0]


class Given(nn.Module):
    """A model whose gradients are its inputs."""

    def __init__(self, count, dtype=torch.float32):
        super().__init__()
        self.weights = nn.ParameterList(torch.zeros(300, dtype=dtype) for _ in range(count))

    def forward(self, gradients):
        return sum((w * g).sum() for w, g in zip(self.weights, gradients, strict=True))


def averaged(gradients):
    model = DDP(Given(len(gradients), gradients[0].dtype))
    model.register_comm_hook(None, allhands.fp16_compress_hook)
    model(gradients).backward()
    return [weight.grad for weight in model.parameters()]


@on_ranks()
def test_the_hook_averages_tiny_and_huge_gradients_in_one_bucket(rank):
    scales = [1e-12, 1.0, 1e12]
    for dtype in (torch.float32, torch.float64):
        base = torch.linspace(1, 2, 300, dtype=dtype)
        results = averaged([base * scale * (rank + 1) for scale in scales])
        for result, scale in zip(results, scales, strict=True):
            torch.testing.assert_close(result, 1.5 * base * scale, rtol=2e-3, atol=0)


@on_ranks()
def test_the_hook_shows_one_ranks_infinity_to_all(rank):
    gradients = [torch.ones(300), torch.ones(300)]
    if rank == 1:
        gradients[0][7] = float("inf")
    assert all(result.isnan().all() for result in averaged(gradients))


@on_ranks()
def test_sparse_gradients_are_refused_in_backward(rank):
    model = DDP(nn.Embedding(10, 4, sparse=True))
    with pytest.raises((ValueError, RuntimeError), match="sparse=False"):
        model(torch.tensor([rank])).sum().backward()


@on_ranks()
def test_fsdp2_matches_one_process_on_the_whole_batch(rank):
    def trained(shard, data):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(8, 7), nn.Tanh(), nn.Linear(7, 3))
        if shard:
            mesh = init_device_mesh("cpu", (dist.get_world_size(),))
            for module in (model[0], model[2], model):
                fully_shard(module, mesh=mesh)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step in range(3):
            optimizer.zero_grad()
            model(data(step)).square().mean().backward()
            optimizer.step()
        return [p.full_tensor() if shard else p for p in model.parameters()]

    torch.testing.assert_close(
        trained(True, lambda step: batch(rank, step)),
        trained(False, lambda step: torch.cat([batch(0, step), batch(1, step)])),
    )


def test_the_script_for_real_gpus_passes_on_cpus():
    run_ranks(lambda rank: ddp_check.main("cpu"))
