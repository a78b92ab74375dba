"""Trains with `distrib_ctx` on every rank, after one of them has fetched the data.

allhands run --config accelerate.yaml -- python fastai_distrib_ctx.py
"""

from pathlib import Path

import torch
from fastai.basics import CrossEntropyLossFlat, DataLoaders, Learner
from fastai.torch_core import rank_distrib

import allhands
import allhands.fastai


def download(path: Path) -> Path:
    """Stands for `untar_data`: it does nothing if the file is there."""
    if not path.exists():
        print(f"rank {rank_distrib()} downloads")
        torch.save(torch.randn(300, 8, generator=torch.Generator().manual_seed(0)), path)
    return path


def main() -> None:
    allhands.init()
    features = torch.load(allhands.main_first(download, Path("features.pt")))
    rows = list(zip(features, features[:, :3].argmax(1), strict=True))
    loaders = DataLoaders.from_dsets(rows[:256], rows[256:], bs=16, num_workers=0)

    learn = Learner(loaders, torch.nn.Linear(8, 3), loss_func=CrossEntropyLossFlat())
    with learn.distrib_ctx(sync_bn=False):
        learn.fit(3, 0.1)
        steps = learn.train_iter

    predictions, labels = allhands.fastai.get_preds(learn)
    accuracy = (predictions.argmax(1) == labels).double().mean()
    weights = learn.model.weight.double().sum()
    print(f"rank {rank_distrib()}: {steps} steps, accuracy {accuracy:.2f}, weights {weights:.9f}")


if __name__ == "__main__":
    main()
