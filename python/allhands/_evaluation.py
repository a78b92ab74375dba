"""Evaluation that gives the one-process answer, whatever the number of ranks."""

from collections.abc import Iterable, Iterator, Sized
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.data import Sampler

from . import _native
from ._backend import backend_of


class ShardSampler(Sampler[int]):
    """Gives each row of `dataset` to exactly one rank, with none repeated as padding.

    Ranks may get different numbers of batches, so the loop must make no collective call: evaluate
    the module inside a DDP wrapper, not the wrapper.
    """

    def __init__(self, dataset: Sized, group: dist.ProcessGroup | None = None) -> None:
        self._native = backend_of(group).native
        self._group = group or dist.group.WORLD
        self._total = len(dataset)
        self._rows = self._native.shard_rows(self._total)

    def __iter__(self) -> Iterator[int]:
        return iter(self._rows)

    def __len__(self) -> int:
        return len(self._rows)

    def gather(self, results: Tensor | Iterable[Tensor]) -> Tensor:
        """Gives every rank the results of the whole dataset, in its order, on the CPU.

        `results` has one row for each of this rank's rows, as one tensor or as batches.
        """
        batches = [results] if isinstance(results, Tensor) else list(results)
        mine = [torch.cat([batch.detach() for batch in batches]).cpu()] if batches else []
        places = self._native.shard_places(self._total, sum(len(rows) for rows in mine))
        # As objects, because a rank with no rows cannot know their shape or type.
        ranks: list[Any] = [None] * self._native.size
        dist.all_gather_object(ranks, mine, self._group)
        parts = [rows for theirs in ranks for rows in theirs if len(rows)]
        return torch.cat(parts)[torch.tensor(places)] if parts else torch.empty(0)


class Metrics:
    """Means over the rows of all ranks, kept as sums and counts so that they are exact."""

    def __init__(self, group: dist.ProcessGroup | None = None) -> None:
        self._native = backend_of(group).native
        self._totals = _native.Metrics()

    def record(self, name: str, values: Tensor) -> None:
        """Adds one value for each row, such as `predicted == label` or an unreduced loss."""
        self._totals.add(name, values.detach().sum(dtype=torch.float64).item(), values.numel())

    def means(self) -> dict[str, float]:
        """Each name's mean, the same on every rank. All ranks call it, even one with no rows."""
        return dict(self._native.means(self._totals))
