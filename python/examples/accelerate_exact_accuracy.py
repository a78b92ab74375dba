"""Prints one exact accuracy for each epoch, on a validation set that does not divide evenly.

allhands run -n 2 -- python accelerate_exact_accuracy.py
"""

import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader, TensorDataset

import allhands


def main() -> None:
    allhands.init()
    accelerator = Accelerator()

    torch.manual_seed(0)
    features = torch.randn(353, 8)
    labels = features[:, :3].argmax(1)
    train = DataLoader(TensorDataset(features[:256], labels[:256]), batch_size=16)
    rows = TensorDataset(features[256:], labels[256:])
    # Not prepared, because Accelerate would pad it.
    validation = DataLoader(rows, batch_size=16, sampler=allhands.ShardSampler(rows))

    network = torch.nn.Linear(8, 3)
    optimizer = torch.optim.SGD(network.parameters(), lr=0.1)
    model, optimizer, train = accelerator.prepare(network, optimizer, train)

    def are_right(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        with torch.no_grad():
            right: torch.Tensor = network(x.to(accelerator.device)).argmax(1).cpu() == y
        return right

    for epoch in range(3):
        for x, y in train:
            optimizer.zero_grad()
            accelerator.backward(torch.nn.functional.cross_entropy(model(x), y))
            optimizer.step()

        metrics = allhands.Metrics()
        for x, y in validation:
            metrics.record("accuracy", are_right(x, y))
        accuracy = metrics.means()["accuracy"]
        by_hand = are_right(*rows.tensors).double().mean()
        accelerator.print(f"epoch {epoch}: accuracy {accuracy:.6f}, by hand {by_hand:.6f}")


if __name__ == "__main__":
    main()
