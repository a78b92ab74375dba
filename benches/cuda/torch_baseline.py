"""Time what DDP, fp16_compress_hook and GradScaler do to gradients around the all-reduce.

It reads the models from standard input, as `cargo bench --bench cuda -- --models` prints them.
Compare its times with that benchmark's `waited` ones: both end with the finite flag on the host.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable

import torch

BUCKET_ELEMENTS = 25 * 2**20 // 4
RANKS = 8


def buckets(lengths: list[int]) -> list[list[int]]:
    """Cut the tensors into buckets as DDP does: from the last, and closed once they are full."""
    cut: list[list[int]] = [[]]
    for length in reversed(lengths):
        if sum(cut[-1]) >= BUCKET_ELEMENTS:
            cut.append([])
        cut[-1].append(length)
    return cut


def ddp_step(lengths: list[int], device: str, route: str) -> Callable[[], float]:
    """Return one step. The route is how gradients get into their buckets and back."""
    flats = [torch.zeros(sum(bucket), device=device) for bucket in buckets(lengths)]
    views = [
        list(torch.split(flat, cut)) for flat, cut in zip(flats, buckets(lengths), strict=True)
    ]
    grads = views if route == "views" else [[view.clone() for view in own] for own in views]
    every_grad = [grad for own in grads for grad in own]
    unscale = torch.ones(1, device=device)

    def copy(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
        if route == "batched":
            torch._foreach_copy_(targets, sources)
        elif route == "default":
            for target, source in zip(targets, sources, strict=True):
                target.copy_(source)

    def step() -> float:
        for flat, own_views, own_grads in zip(flats, views, grads, strict=True):
            copy(own_views, own_grads)
            flat.copy_(flat.to(torch.float16).div_(RANKS))
            copy(own_grads, own_views)
        overflow = torch.zeros(1, device=device)
        torch._amp_foreach_non_finite_check_and_unscale_(every_grad, overflow, unscale)
        return overflow.item()

    return step


def main() -> None:
    """Print the median time of each route for each model."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--steps", type=int, default=30)
    arguments = parser.parse_args()
    print(f"torch {torch.__version__} on {arguments.device}; microseconds for a step")
    print("default copies each tensor, from Python here and from C++ in DDP, which is cheaper;")
    print("batched copies a bucket's at once; views is gradient_as_bucket_view at its best")
    for line in sys.stdin:
        name, *lengths = line.split()
        for route in ("default", "batched", "views"):
            step = ddp_step([int(length) for length in lengths], arguments.device, route)
            step()
            times = []
            for _ in range(arguments.steps):
                start = time.perf_counter()
                step()
                times.append(time.perf_counter() - start)
            print(f"{name:10}{route:10}{statistics.median(times) * 1e6:12.1f}")


if __name__ == "__main__":
    main()
