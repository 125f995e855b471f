"""The guards that examples/guards.toml fitted: their latency, and detectors on unseen clean and attacked images."""

import argparse
import warnings
from functools import partial
from pathlib import Path

import torch
from common import best, correct, print_row, reference
from sklearn.metrics import roc_auc_score

import stockade
from stockade.files.sampling import Sample

ATTACKS = {"deepfool": 200, "carlini-wagner:steps=200,rounds=6,first_constant=0.03": 50}  # and how many images


def auc(clean: torch.Tensor, attacked: torch.Tensor) -> float:
    return roc_auc_score([0] * len(clean) + [1] * len(attacked), torch.cat([clean, attacked]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("assets", type=Path)
    parser.add_argument("folders", type=Path, nargs="+", help="model folders that guard cifar10_resnet20")
    parser.add_argument("--images", type=int, default=2000)
    options = parser.parse_args()
    warnings.simplefilter("ignore", stockade.StockadeWarning)
    nets, unseen = reference(options.assets), torch.ones(10_000, dtype=torch.bool)
    unseen[Sample(3000, None, 0).of(10_000)] = False  # those that `guard` takes with seed 0
    pixels, labels = (part[unseen][: options.images] for part in nets.images("cifar10_test", 10_000))
    bare = nets.load("cifar10_resnet20")
    attacked = [
        stockade.attack(bare, (pixels, labels), method=name, first=n).adversarial_images for name, n in ATTACKS.items()
    ]
    right = correct(bare, pixels, labels)  # AUCs are against these clean images, and in brackets against all
    names = (f"AUC, {name.partition(':')[0]} ({len(found)})" for name, found in zip(ATTACKS, attacked, strict=True))
    print_row(["Guard", "Added ms", f"False alarms on {len(pixels):,}", *names], header=True)
    for folder in options.folders:
        model = stockade.load(f"{options.assets}/reference/nets.py:resnet20", weights=folder)
        with torch.no_grad():
            plain, guarded = (best(partial(work, pixels[:64])) for work in (model.unguarded(), model.answer))
        cells = [model.guards[0].record["id"], max(guarded - plain, 0) / 64 * 1000]
        if model.guards[0].has("score"):
            clean, *sets = (model.pipeline.answer(images)[1][:, 0] for images in (pixels, *attacked))
            cells.append(f"{(clean > 0).double().mean():.1%}")
            cells += [f"{auc(clean[right], scores):.2f} ({auc(clean, scores):.2f})" for scores in sets]
        print_row(cells)


if __name__ == "__main__":
    main()
