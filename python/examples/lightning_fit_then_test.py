"""Fits on two devices, then tests on rank 0 alone, in one script.

python lightning_fit_then_test.py
"""

import lightning
import torch
from lightning.pytorch.strategies import DDPStrategy
from torch import Tensor
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics.classification import MulticlassAccuracy

import allhands


class Classifier(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layer = torch.nn.Linear(8, 3)
        self.accuracy = MulticlassAccuracy(3, average="micro")

    def training_step(self, batch: list[Tensor]) -> Tensor:
        loss = torch.nn.functional.cross_entropy(self.layer(batch[0]), batch[1])
        self.log("loss", loss, on_step=False, on_epoch=True, sync_dist=True)
        return loss

    def test_step(self, batch: list[Tensor]) -> None:
        self.accuracy(self.layer(batch[0]), batch[1])
        self.log("accuracy", self.accuracy)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.1)


def main() -> None:
    lightning.seed_everything(0)
    features = torch.randn(357, 8)
    labels = features[:, :3].argmax(1)
    train = DataLoader(TensorDataset(features[:256], labels[:256]), batch_size=16)
    test = DataLoader(TensorDataset(features[256:], labels[256:]), batch_size=16)

    model = Classifier()
    strategy = DDPStrategy(process_group_backend="allhands")
    trainer = lightning.Trainer(devices=2, strategy=strategy, max_epochs=2, logger=False)
    trainer.fit(model, train)

    if trainer.is_global_zero:
        with allhands.solo():
            (result,) = lightning.Trainer(devices=1, logger=False).test(model, test)
        by_hand = (model.layer(features[256:]).argmax(1) == labels[256:]).double().mean()
        print(f"accuracy {result['accuracy']:.6f}, by hand {by_hand:.6f}")


if __name__ == "__main__":
    main()
