"""Cut the files of theft.toml and theft-defences.toml out of CIFAR-10 and MNIST, into FOLDER/theft."""

import argparse
from pathlib import Path

import numpy as np

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path, help="holds the .npz files that benchmarks/README.md describes")
folder = parser.parse_args().folder
(folder / "theft").mkdir(exist_ok=True)

order = np.random.default_rng(0).permutation(10_000)
with np.load(folder / "cifar10_test.npz") as file:
    images, labels = file["images"][order], file["labels"][order]
np.savez(folder / "theft" / "near.npz", images=images[:4000])
np.savez(folder / "theft" / "evaluation.npz", images=images[4000:], labels=labels[4000:])
# The defender's own images must be new to the model, or its thresholds come out too tight.
np.savez(folder / "theft" / "defender.npz", images=images[4000:7000], labels=labels[4000:7000])
np.savez(folder / "theft" / "unseen.npz", images=images[7000:], labels=labels[7000:])
with np.load(folder / "mnist_test.npz") as file:
    digits = file["images"][:2000].reshape(-1, 28, 28, 1)
np.savez(folder / "theft" / "far.npz", images=np.pad(digits, ((0, 0), (2, 2), (2, 2), (0, 0))).repeat(3, 3))
