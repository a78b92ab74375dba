"""Measures allhands and Gloo side by side, in the same processes, and prints JSON.

    allhands run -n 2 -- python python/benches/against_gloo.py > results.json

Each rank rewrites its input, all meet at a barrier, and one call is timed. A figure is the median
over calls of the slowest rank's time. The contenders take turns for several rounds.
"""

import argparse
import itertools
import json
import math
import os
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.nn.parallel import DistributedDataParallel

import allhands
from allhands._backend import backend_of
from allhands._tensors import Staging

# Powers of 8, with a size that is not round beside each large one.
SIZES = sorted([8**power for power in range(1, 10)] + [1_004, 100_004, 1_000_004, 25_000_004])
LOSS_SCALE = 1024.0


class Contender(NamedTuple):
    prepare: Callable[[], object]
    call: Callable[[], object]
    is_right: Callable[[], bool]


class Bench:
    def __init__(self, rounds: int, seconds: float) -> None:
        self.rounds, self.seconds = rounds, seconds
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        gloo = dist.new_group(backend="gloo")
        self.groups: dict[str, Any] = {"allhands": dist.group.WORLD, "gloo": gloo}

    def compare(self, label: str, contenders: dict[str, Contender]) -> dict[str, float]:
        """Each contender's median, in microseconds."""
        times: dict[str, list[float]] = {name: [] for name in contenders}
        for _ in range(self.rounds):
            for name, contender in contenders.items():
                once = self._time(contender, 2)[-1]
                times[name] += self._time(contender, max(3, min(300, int(self.seconds / once))))
                if not contender.is_right():
                    raise SystemExit(f"{label}: {name} gave a wrong result")
        medians = {name: round(statistics.median(t) * 1e6, 2) for name, t in times.items()}
        if self.rank == 0:
            print(f"{label:>24} {medians}", file=sys.stderr)
        return {f"{name}_us": median for name, median in medians.items()}

    def _time(self, contender: Contender, calls: int) -> list[float]:
        seconds = []
        for _ in range(calls):
            contender.prepare()
            dist.barrier()
            start = time.perf_counter()
            contender.call()
            seconds.append(time.perf_counter() - start)
        slowest = torch.tensor(seconds, dtype=torch.float64)
        dist.all_reduce(slowest, dist.ReduceOp.MAX)
        return slowest.tolist()


def all_reduce(bench: Bench) -> dict[str, Any]:
    def contender(tensor: Tensor, group: Any) -> Contender:
        return Contender(
            lambda: tensor.fill_(bench.rank + 1),
            lambda: dist.all_reduce(tensor, group=group),
            lambda: bool((tensor == bench.size * (bench.size + 1) / 2).all()),
        )

    rows = []
    for size in SIZES:
        tensor = torch.empty(size // 4)
        contenders = {name: contender(tensor, group) for name, group in bench.groups.items()}
        row = bench.compare(f"all_reduce {size} B", contenders)
        rows.append({"bytes": size, **row, "speedup": row["gloo_us"] / row["allhands_us"]})
    speedups = [row["speedup"] for row in rows]
    return {
        "sizes": rows,
        "mean_speedup": statistics.geometric_mean(speedups),
        "least_speedup": min(speedups),
    }


def ddp_step(bench: Bench) -> dict[str, Any]:
    """Forward, backward and SGD of 24 layers of 1024 x 1024, at one sample for each rank."""

    def contender(group: Any, hook: Any = None) -> Contender:
        torch.manual_seed(0)
        layers = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(24)))
        model = DistributedDataParallel(layers, process_group=group, gradient_as_bucket_view=True)
        if hook is not None:
            model.register_comm_hook(group, hook)
        optimizer = torch.optim.SGD(model.parameters(), 1e-4)
        sample = torch.full((1, 1024), bench.rank + 1.0)

        def step() -> None:
            optimizer.zero_grad()
            model(sample).square().mean().backward()
            optimizer.step()

        def ranks_agree() -> bool:
            sums: list[Any] = [None] * bench.size
            dist.all_gather_object(sums, sum(p.double().sum().item() for p in layers.parameters()))
            return math.isfinite(sums[0]) and len(set(sums)) == 1

        return Contender(lambda: None, step, ranks_agree)

    ours, gloo = bench.groups["allhands"], bench.groups["gloo"]
    row = bench.compare(
        "DDP step",
        {
            "allhands": contender(ours),
            "gloo": contender(gloo),
            "allhands_fp16": contender(ours, allhands.fp16_compress_hook),
            "gloo_fp16": contender(gloo, default_hooks.fp16_compress_hook),
        },
    )
    return {
        **row,
        "speedup": row["gloo_us"] / row["allhands_us"],
        "fp16_speedup": row["gloo_fp16_us"] / row["allhands_fp16_us"],
    }


def resnet50() -> list[int]:
    lengths, channels = [64 * 3 * 49, 64, 64], 64
    for width, blocks in [(64, 3), (128, 4), (256, 6), (512, 3)]:
        for block in range(blocks):
            convolutions = [(channels, width), (9 * width, width), (width, 4 * width)]
            if block == 0:
                convolutions.append((channels, 4 * width))
            for inputs, outputs in convolutions:
                lengths += [inputs * outputs, outputs, outputs]
            channels = 4 * width
    return [*lengths, 2048 * 1000, 1000]


def gpt2() -> list[int]:
    width = 768
    block = [width] * 4
    for inputs, outputs in [(1, 3), (1, 1), (1, 4), (4, 1)]:
        block += [inputs * outputs * width * width, outputs * width]
    return [50_257 * width, 1024 * width, *block * 12, width, width]


def tiny() -> list[int]:
    return list(itertools.islice(itertools.cycle([1, 7, 64, 256, 33]), 2000))


def grad_sync(bench: Bench) -> dict[str, Any]:
    models = {"resnet50": resnet50(), "gpt2": gpt2(), "tiny": tiny()}
    return {name: _grad_sync(bench, name, lengths) for name, lengths in models.items()}


def _grad_sync(bench: Bench, name: str, lengths: list[int]) -> dict[str, Any]:
    """Scaled fp16 and back with a finite check, on gradients that are separate tensors."""
    gradients = [torch.empty(length) for length in lengths]
    copies = [torch.zeros(length) for length in lengths]
    wire = torch.zeros(sum(lengths), dtype=torch.float16)
    parts = list(wire.split(lengths))
    overflow, unscale = torch.zeros(1), torch.tensor([1 / LOSS_SCALE])

    native = backend_of(None).native
    stage = Staging(native)
    average = [native.grad_sync(lengths).average([stage.target(g) for g in gradients])]

    def foreach() -> None:
        torch._foreach_mul_(gradients, LOSS_SCALE / bench.size)
        torch._foreach_copy_(parts, gradients)
        dist.all_reduce(wire, group=bench.groups["gloo"])
        torch._foreach_copy_(gradients, parts)
        torch._amp_foreach_non_finite_check_and_unscale_(gradients, overflow, unscale)

    def prepare() -> None:
        torch._foreach_zero_(gradients)
        torch._foreach_add_(gradients, bench.rank + 1)

    def are(tensors: list[Tensor], value: float) -> Callable[[], bool]:
        return lambda: all(bool((t - value).abs().max() < value / 256) for t in tensors)

    are_averaged = are(gradients, (bench.size + 1) / 2)
    row = bench.compare(
        f"GradSync {name}",
        {
            "allhands": Contender(prepare, lambda: native.run(average, None), are_averaged),
            "foreach_gloo": Contender(prepare, foreach, are_averaged),
            "copy": Contender(
                prepare,
                lambda: torch._foreach_copy_(copies, gradients),
                are(copies, bench.rank + 1),
            ),
        },
    )
    return {
        "tensors": len(lengths),
        "elements": sum(lengths),
        **row,
        "speedup": row["foreach_gloo_us"] / row["allhands_us"],
        "times_a_copy": row["allhands_us"] / row["copy_us"],
    }


def main() -> None:
    parts = {part.__name__: part for part in (all_reduce, ddp_step, grad_sync)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", choices=parts, action="append", help="run this part alone")
    parser.add_argument("--rounds", type=int, default=5, help="turns for each contender")
    parser.add_argument("--seconds", type=float, default=0.2, help="timed work in each turn")
    arguments = parser.parse_args()

    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    torch.set_num_threads(1)
    allhands.init()
    bench = Bench(arguments.rounds, arguments.seconds)
    results = {name: parts[name](bench) for name in arguments.only or parts}
    if bench.rank == 0:
        print(json.dumps({"torch": torch.__version__, "ranks": bench.size, **results}, indent=1))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
