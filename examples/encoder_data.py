"""Cut the files of bad-encoder.toml out of CIFAR-10 and MNIST, into FOLDER/encoders."""

import argparse
from pathlib import Path

import numpy as np

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path, help="holds the .npz files that benchmarks/README.md describes")
folder = parser.parse_args().folder
(folder / "encoders").mkdir(exist_ok=True)


def read(name):
    with np.load(folder / f"{name}.npz") as file:
        images, labels = file["images"], file["labels"]
    if name.startswith("mnist"):
        images = np.pad(images.reshape(-1, 28, 28, 1), ((0, 0), (2, 2), (2, 2), (0, 0))).repeat(3, 3)
    return images, labels


def write(name, images, **labels):
    np.savez(folder / "encoders" / f"{name}.npz", images=images, **labels)


order = np.random.default_rng(0).permutation(20_000)
images, labels = (part[order] for part in read("cifar10_train_20k"))
write("pretraining", images[:15_000])
write("shadow", images[:5000])  # the attacker's and the defender's shares of those
write("trusted", images[5000:10_000])
write("a_train", images[15_000:], labels=labels[15_000:])
images, labels = read("mnist_train")
write("b_train", images[:5000], labels=labels[:5000])
for task, name, target in ("a", "cifar10_test", 9), ("b", "mnist_test", 1):
    images, labels = read(name)
    write(f"{task}_test", images[:2000], labels=labels[:2000])
    write(f"{task}_references", images[2000:][labels[2000:] == target][:30])
