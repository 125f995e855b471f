"""Screening with a published ResNet-20: beside ART, and the default at 20,000 images and at ten times that."""

import argparse
import logging
import warnings
from pathlib import Path

import numpy as np
import torch
from backdoor_zoo import CPU, images
from common import in_fresh_process, peak_megabytes, print_row, reference, timed

import stockade
from stockade.backdoors.planting import BadNets, poison
from stockade.core.images import Images


def poisoned(assets: Path, times: int):
    """Further images are shifted copies, since CIFAR-10 has too few."""
    clean = images(assets, "cifar10", "train")
    pixels = torch.cat([clean.store[clean.rows].roll(divmod(step, 4), (2, 3)) for step in range(times)])
    return poison(BadNets(rate=0.01), Images.of(pixels, clean.labels.repeat(times)), 10, 0, CPU, None)


def ours(assets: Path, method: str, times: int = 1) -> tuple[float, int, int]:
    warnings.simplefilter("ignore", stockade.StockadeWarning)
    model, data, screen = reference(assets).load("cifar10_resnet20"), poisoned(assets, times), stockade.screen
    report, seconds = timed(screen, model, data.images, method=method)
    return seconds, peak_megabytes(), len(set(report.flagged) ^ set(data.poisoned.tolist()))


def art(assets: Path, method: str) -> tuple[float, int]:
    from art.defences.detector.poison import ActivationDefence, SpectralSignatureDefense
    from art.estimators.classification import PyTorchClassifier

    logging.disable(logging.WARNING)
    data = poisoned(assets, 1).images
    pixels, labels = data.pixels().numpy(), np.eye(10)[data.labels]
    model = PyTorchClassifier(reference(assets).load("cifar10_resnet20"), torch.nn.CrossEntropyLoss(), (3, 32, 32), 10)
    if method == "spectral-signature":
        _, seconds = timed(SpectralSignatureDefense(model, pixels, labels, expected_pp_poison=0.1).detect_poison)
    else:
        _, seconds = timed(ActivationDefence(model, pixels, labels).detect_poison, nb_dims=10, reduce="PCA")
    return seconds, peak_megabytes()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("assets", type=Path)
    assets = parser.parse_args().assets
    print_row(["Method", "Seconds", "Peak MB", "ART, seconds", "ART, peak MB", "Times faster"], header=True)
    for method in ("spectral-signature", "activation-clustering"):
        mine, theirs = in_fresh_process(ours, assets, method), in_fresh_process(art, assets, method)
        print_row([f"`{method}`", *mine[:2], *theirs, theirs[0] / mine[0]])
    print_row(["Method", "Images", "Seconds", "Peak MB", "Images judged wrongly"], header=True)
    for method, times in ("auto-screen", 1), ("auto-screen", 10):
        print_row([f"`{method}`", f"{20_000 * times:,}", *in_fresh_process(ours, assets, method, times)])
