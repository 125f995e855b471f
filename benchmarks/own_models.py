"""Models that played no part in designing the audit. Running this file trains them, in a few minutes."""

import argparse
from pathlib import Path

from torch import Tensor, nn

import stockade
from stockade import L1, L2, Linf

FOLDER = Path("runs/benchmark-models")

# name: architecture, training data, threat, epochs. The position is the seed.
RECIPES = {
    "cifar-cnn": ("small-cnn", "cifar10_train_20k", Linf(8 / 255), 10),
    "cifar-narrow-l2": ("small-cnn-12", "cifar10_train_20k", L2(0.5), 10),
    "cifar-wrn": ("wrn-10-1", "cifar10_train_20k", Linf(4 / 255), 4),
    "mnist-cnn": ("small-cnn", "mnist_train", Linf(0.2), 2),
    "mnist-narrow-l2": ("small-cnn-8", "mnist_train", L2(1.5), 2),
}

# model, test data, images, threat
CASES = [
    ("cifar-cnn", "cifar10_test", 300, Linf(8 / 255)),
    ("cifar-narrow-l2", "cifar10_test", 300, L2(0.5)),
    ("cifar-wrn", "cifar10_test", 200, Linf(4 / 255)),
    ("cifar-narrow-l2", "cifar10_test", 200, L1(8)),
    ("cifar-cnn masked", "cifar10_test", 150, Linf(8 / 255)),
    ("mnist-cnn", "mnist_test", 200, Linf(0.2)),
    ("mnist-narrow-l2", "mnist_test", 300, L2(1.5)),
]


class Masked(nn.Module):
    """Rounds pixels to 5 bits, which zeroes every gradient."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, pixels: Tensor) -> Tensor:
        return self.model((pixels * 31).round() / 31)


def load(name: str) -> nn.Module:
    model = stockade.load(FOLDER / name.removesuffix(" masked") / "model")
    return Masked(model).eval() if name.endswith(" masked") else model


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("assets", type=Path)
    assets = parser.parse_args().assets
    for seed, (name, (architecture, data, threat, epochs)) in enumerate(RECIPES.items()):
        if not (FOLDER / name / "report.json").exists():
            data = assets / "data" / f"{data}.npz"
            print(name, stockade.train(architecture, data, threat, epochs=epochs, seed=seed, out=FOLDER / name))
