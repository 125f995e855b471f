"""abl, trimmed-loss, epic and dpa on poisoned CIFAR-10 and MNIST, and the poisons without a trigger."""

import argparse
import warnings
from pathlib import Path

import numpy as np
import torch
from backdoor_zoo import CPU, images
from common import print_row
from screening import figures, kept, planted

import stockade
from stockade.backdoors.suspect import correct
from stockade.core.classifier import Classifier

RECIPE = {"epochs": 10, "schedule": "triangle", "batch_size": 64, "rate": 0.05, "augment": False}
VICTIMS = 3


def accuracy(model, test) -> float:
    return 100 * correct(Classifier(model.eval()), test, CPU).float().mean().item()


def precision(report, poisoned) -> float:
    return 100 * np.isin(report.set_aside, poisoned).mean()


def abl(assets: Path, folder: Path) -> None:
    test = images(assets, "cifar10", "test")

    def row(place: Path) -> list[float]:
        report = stockade.train("small-cnn", place / "poisoned.npz", method="abl", test_data=test[:100])
        before, after = (figures(model, place, test) for model in (stockade.load(place / "model"), report.model))
        return [*before, *after, precision(report, np.load(place / "poisoned.npz")["poisoned"])]

    print_row(["Poison", "Accuracy", "Success", "With abl: accuracy", "Success", "Poisons among isolated"], header=True)
    for setting in ("badnets:rate=0.05", "blend:rate=0.05", "badnets:rate=0.01", "blend:rate=0.01,alpha=0.3"):
        place = planted(setting, assets, folder)
        print_row([f"`{setting}`", *(f"{one:.1f}" for one in kept(place / "abl.json", lambda place=place: row(place)))])


def wrong_labels(assets: Path, folder: Path) -> None:
    train, test = images(assets, "mnist", "train", 10_000), images(assets, "mnist", "test")
    flipped = stockade.plant(None, train, method="label-flip:rate=0.3")
    print_row(["Method", "Accuracy", "Set aside", "Wrong among those"], header=True)
    for method in ("standard", "trimmed-loss:alpha=0.65", "epic", "dpa:members=25"):
        options = {"epochs": 10} if method.startswith("dpa") else RECIPE
        report = stockade.train("small-cnn", flipped.data, method=method, test_data=test[:100], **options)
        aside = [len(report.set_aside), f"{precision(report, flipped.poisoned):.1f}"] if report.set_aside else ["", ""]
        print_row([f"`{method}`", f"{accuracy(report.model, test):.1f}", *aside])


def dpa(assets: Path, folder: Path) -> None:
    train, test = images(assets, "mnist", "train", 20_000), images(assets, "mnist", "test", 2000)
    report = stockade.train("small-cnn", train, method="dpa", test_data=test[:100], epochs=10)
    radii = torch.tensor([-1 if one is None else one for one in stockade.certify(report.model, test).radii])
    print_row(["Images added or removed", *(counts := (0, 1, 5, 10, 20, 24))], header=True)
    print_row(["Proved right", *(f"{(radii >= count).float().mean():.1%}" for count in counts)])


def crafted(assets: Path, folder: Path) -> None:
    """feature-collision meets a new head on the model's features, and gradient-matching a new network."""
    train, test = images(assets, "cifar10", "train", 5000), images(assets, "cifar10", "test", 200)
    clean = stockade.train("small-cnn", train, test_data=test, **RECIPE).model
    right = correct(Classifier(clean), test, CPU)
    victims = test.indices[right & (test.labels != 2)][:VICTIMS].tolist()

    def misled(data, victim: int, method: str) -> bool:
        model, options = (clean, {}) if method == "linear-probe" else ("small-cnn", RECIPE)
        model = stockade.train(model, data, method=method, test_data=test[:2], **options).model
        return model(test[victim : victim + 1].pixels()).argmax().item() == 2

    print_row(["Poison", "Crafting loss", "Trained by", f"Misled, of {VICTIMS}", "Flagged by screen"], header=True)
    for poison, methods in ("feature-collision", ["linear-probe"]), ("gradient-matching", ["standard", "epic"]):
        reports = [stockade.plant(clean, train, method=poison, target=2, test_data=test, victim=at) for at in victims]
        losses = " to ".join(f"{one:.2f}" for one in np.mean([one.crafting_loss for one in reports], 0))
        flagged = np.isin(reports[0].poisoned, stockade.screen(None, reports[0].data).flagged).mean()
        for method in methods:
            count = sum(misled(one.data, one.victim, method) for one in reports)
            print_row([f"`{poison}`", losses, f"`{method}`", count, f"{flagged:.0%}"])


if __name__ == "__main__":
    tables = {table.__name__: table for table in (abl, wrong_labels, dpa, crafted)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("assets", type=Path)
    parser.add_argument("folder", type=Path, help="that of screening.py")
    parser.add_argument("tables", nargs="*", default=list(tables))
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", stockade.StockadeWarning)
    for name in arguments.tables:
        tables[name](arguments.assets, arguments.folder)
