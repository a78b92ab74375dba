"""For fastai. Importing this also lets `distrib_ctx` train on CPUs."""

from typing import Any

import torch
import torch.distributed as dist
from fastai.distributed import DistributedDL, DistributedTrainer

from ._evaluation import ShardSampler
from ._world import _variables


def get_preds(learn: Any, ds_idx: int = 1, dl: Any = None, **options: Any) -> tuple[Any, ...]:
    """`Learner.get_preds` shared among the ranks. Each gets every row, once and in order.

    fastai's own method returns rows repeated or out of order once `WORLD_SIZE` is set. All ranks
    call this, inside `distrib_ctx` or after it. `options` are those of `Learner.get_preds`.
    """
    dl = learn.dls[ds_idx] if dl is None else dl
    dl = dl.new(shuffle=False, drop_last=False)
    sampler = ShardSampler(dl.dataset)
    # A rank with no rows predicts one all the same, to learn what the results look like.
    rows = list(sampler) or [0]
    mine = dl.new(get_idxs=lambda: rows, n=len(rows))
    trainers = [callback for callback in learn.cbs if isinstance(callback, DistributedTrainer)]
    # fastai gathers each batch whenever WORLD_SIZE is above 1.
    with learn.removed_cbs(trainers), _variables({"WORLD_SIZE": "1"}):
        results = learn.get_preds(dl=mine, **options | {"reorder": False})

    def gather(result: Any) -> Any:
        if isinstance(result, (list, tuple)):
            return type(result)(gather(part) for part in result)
        if isinstance(result, torch.Tensor):
            return sampler.gather(result[: len(sampler)])
        if result is not None:
            raise TypeError(f"only tensors can be gathered, not {type(result).__name__}")
        return None

    return tuple(gather(result) for result in results)


def _broadcast(_loader: Any, indices: list[int], rank: int) -> list[int]:
    """fastai's version moves the indices to a GPU, for NCCL's sake."""
    if dist.get_backend() == "nccl":
        return list(_broadcast_on_gpu(_loader, indices, rank))
    tensor = torch.tensor(indices, dtype=torch.int64)
    dist.broadcast(tensor, rank)
    return tensor.tolist()


_broadcast_on_gpu, DistributedDL._broadcast = DistributedDL._broadcast, _broadcast
