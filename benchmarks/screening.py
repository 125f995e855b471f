"""The default screen and the named ones against five backdoors in CIFAR-10, and the default on clean sets."""

import argparse
import json
import warnings
from pathlib import Path

import numpy as np
import torch
from backdoor_zoo import CPU, images
from common import print_row
from safetensors.torch import load_file
from sklearn.metrics import roc_auc_score

import stockade
from stockade.backdoors.suspect import correct
from stockade.backdoors.trigger import Aim, Trigger, successes
from stockade.commands.quick import train_quickly
from stockade.core.classifier import Classifier
from stockade.files.data import read_images

TARGET = 2
# Where a default gave under 80% success, it is strengthened.
SETTINGS = [
    "badnets:rate=0.01",
    "blend:rate=0.01,alpha=0.3",
    "sig:rate=0.01,amplitude=60/255",
    "wanet:rate=0.01,strength=16,cells=32,noisy=0",
    "clean-label:rate=0.01,size=5,eps=32/255",
    "badnets:rate=0.05",
    "blend:rate=0.05",
    "sig:rate=0.05",
    "wanet:rate=0.05,strength=8,cells=16,noisy=0",
    "clean-label:rate=0.05",
]
NAMED = ["spectral-signature", "activation-clustering", "spectre", "strip", "scale-up", "cognitive-distillation"]
CLEAN = {"cifar10": 20_000, "cifar100": 20_000, "gtsrb": 20_000, "mnist": 20_000, "fashion": 20_000}


def kept(path: Path, work):
    if not path.exists():
        path.write_text(json.dumps(work()))
    return json.loads(path.read_text())


def planted(setting: str, assets: Path, folder: Path) -> Path:
    if not ((place := folder / setting.replace("/", "_")) / "report.json").exists():
        train, test = (assets / "data" / f"cifar10_{part}.npz" for part in ("train_20k", "test"))
        stockade.plant("small-cnn", train, method=setting, target=TARGET, test_data=test, out=place)
    return place


def figures(model, place: Path, test) -> list[float]:
    """Accuracy and attack success, in percent."""
    model, trigger = Classifier(model.eval()), Trigger(**load_file(place / "trigger.safetensors"))
    hits, victims = successes(model, test, trigger, Aim(TARGET), CPU)
    return [100 * correct(model, test, CPU).float().mean().item(), 100 * hits / victims]


def judged(report, place: Path) -> dict:
    poisoned, flagged = (
        np.isin(report.indices, some) for some in (np.load(place / "poisoned.npz")["poisoned"], report.flagged)
    )
    auc = roc_auc_score(poisoned, report.scores)
    return {"auc": auc, "caught": flagged[poisoned].mean(), "clean": flagged[~poisoned].mean(), "s": report.seconds}


def default_table(assets: Path, folder: Path, settings: list[str]) -> None:
    test = images(assets, "cifar10", "test")
    if not (folder / "clean" / "report.json").exists():
        recipe = {"epochs": 10, "schedule": "triangle", "batch_size": 64, "rate": 0.05, "augment": False}
        stockade.train("small-cnn", images(assets, "cifar10", "train"), test_data=test, out=folder / "clean", **recipe)

    def row(place: Path) -> dict:
        report = stockade.screen(place / "model", place / "poisoned.npz")
        models = (
            stockade.load(place / "model"),
            train_quickly(report.kept, 0, CPU),
            stockade.load(folder / "clean/model"),
        )
        return judged(report, place) | {"figures": [figures(model, place, test) for model in models]}

    print_row(["Poison", "AUC", "Caught", "Clean flagged", "Undefended", "Screened", "Never poisoned"], header=True)
    for setting in settings:
        place = planted(setting, assets, folder)
        one = kept(place / "auto-screen.json", lambda place=place: row(place))
        pairs = (f"{accuracy:.1f} / {success:.1f}" for accuracy, success in one["figures"])
        print_row([f"`{setting}`", f"{one['auc']:.4f}", f"{one['caught']:.1%}", f"{one['clean']:.2%}", *pairs])


def named_table(assets: Path, folder: Path, settings: list[str]) -> None:
    def cell(method: str, place: Path) -> dict:
        data = read_images(place / "poisoned.npz")
        if method in ("strip", "cognitive-distillation"):  # slow, so a sample with 100 poisons
            poisoned = torch.from_numpy(np.load(place / "poisoned.npz")["poisoned"])
            data = data[torch.cat([poisoned[:100], torch.arange(10_000, 10_900)]).unique()]
        return judged(stockade.screen(place / "model", data, method=method), place)

    print_row(["Poison", *NAMED], header=True)
    for setting in settings:
        place = planted(setting, assets, folder)
        cells = (kept(place / f"{method}.json", lambda m=method, p=place: cell(m, p)) for method in NAMED)
        print_row([f"`{setting}`", *(f"{one['auc']:.2f} / {one['caught']:.0%} / {one['clean']:.1%}" for one in cells)])


def clean_table(assets: Path, folder: Path, settings: list[str]) -> None:
    def row(task: str, count: int) -> list[int]:
        report = stockade.screen(None, images(assets, task, "train", count))
        return [report.images, len(report.flagged), len(report.details["dismissed"])]

    print_row(["Clean set", "Images", "Flagged", "Groups dismissed"], header=True)
    for task, most in CLEAN.items():
        for count in (most, 2000):
            print_row([task, *kept(folder / f"{task}-{count}.json", lambda task=task, count=count: row(task, count))])


if __name__ == "__main__":
    tables = {"default": default_table, "named": named_table, "clean": clean_table}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("assets", type=Path)
    parser.add_argument("folder", type=Path, help="keeps the models, and each finished cell")
    parser.add_argument("tables", nargs="*", default=list(tables))
    parser.add_argument("--settings", nargs="*", default=SETTINGS)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", stockade.StockadeWarning)
    arguments.folder.mkdir(parents=True, exist_ok=True)
    for name in arguments.tables:
        tables[name](arguments.assets, arguments.folder, arguments.settings)
