"""Trains 12 folds on one group, each followed by predictions that are complete and in order.

allhands run -n 2 -- python fastai_folds.py
"""

import gc
import os
from pathlib import Path

import torch
from fastai.basics import CrossEntropyLossFlat, DataLoaders, Learner
from fastai.torch_core import rank_distrib

import allhands
import allhands.fastai

FOLDS = 12


def run_fold(fold: int, features: torch.Tensor, labels: torch.Tensor) -> str:
    held_out = torch.arange(len(labels)) % FOLDS == fold
    train, valid = (list(zip(features[m], labels[m], strict=True)) for m in (~held_out, held_out))
    loaders = DataLoaders.from_dsets(train, valid, bs=64, val_bs=4, num_workers=2)
    model = torch.nn.Sequential(torch.nn.Linear(1024, 1024), torch.nn.Linear(1024, 3))
    learn = Learner(loaders, model, loss_func=CrossEntropyLossFlat())
    with learn.distrib_ctx(sync_bn=False), learn.no_logging():
        learn.fit(1)

    predictions, targets = allhands.fastai.get_preds(learn)
    by_hand = model.cpu()(features[held_out]).softmax(1)
    in_order = targets.equal(labels[held_out]) and predictions.allclose(by_hand, atol=1e-4)
    return f"{len(predictions)} of {len(valid)} rows, in order: {in_order}"


def main() -> None:
    allhands.init()
    features = torch.randn(250, 1024, generator=torch.Generator().manual_seed(0))
    for fold in range(FOLDS):
        report = run_fold(fold, features, features[:, :3].argmax(1))
        # A Learner and its callbacks refer to each other, so only the collector frees the model.
        gc.collect()
        pages = int(Path("/proc/self/statm").read_text().split()[1])
        memory = pages * os.sysconf("SC_PAGE_SIZE") >> 20
        print(f"rank {rank_distrib()}, fold {fold}: {report}, {memory} MiB", flush=True)


if __name__ == "__main__":
    main()
