"""Every aggregator against every attack and against none, on 6,000 MNIST images, split evenly and by Dirichlet(0.5)."""

import argparse
import functools
import warnings
from pathlib import Path

from backdoor_zoo import images
from common import print_row
from screening import kept

import stockade

ATTACKS = {"none": None, "sybils": "sybil-backdoor", "replacement": "model-replacement:every=true,bound=2"}
METHODS = [entry["id"] for entry in stockade.methods("aggregator")] + ["krum:multi=true", "fedavg+baffle"]


def cell(assets: Path, task: str, model: str, method: str, attack: str | None, dirichlet: float | None) -> list:
    method, *addons = method.split("+")
    train, test = images(assets, task, "train", 6000), images(assets, task, "test", 2000)
    options = {"method": method, "addons": addons, "attack": attack, "dirichlet": dirichlet, "test_data": test}
    report = stockade.federate(model, train, **options)
    return [report.accuracy, report.highest_late_success, report.honest_rejected]


def described(accuracy: float, success: float | None, rejected: float | None) -> str:
    if success is None:
        return f"{100 * accuracy:.1f}" + (f" ({rejected:.0%})" if rejected else "")
    return f"{100 * accuracy:.1f} / {100 * success:.1f}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("assets", type=Path)
    parser.add_argument("folder", type=Path, help="keeps each finished cell")
    parser.add_argument("--model", default="mlp")
    parser.add_argument("--task", default="mnist")
    parser.add_argument("--methods", nargs="*", default=METHODS)
    given = parser.parse_args()
    warnings.simplefilter("ignore", stockade.StockadeWarning)
    given.folder.mkdir(parents=True, exist_ok=True)
    columns = [(alpha, name) for alpha in (None, 0.5) for name in ATTACKS]
    print_row(["Aggregator", *(f"{'Uneven' if alpha else 'Even'}, {name}" for alpha, name in columns)], header=True)
    for method in given.methods:
        work = functools.partial(cell, given.assets, given.task, given.model, method)
        paths = (given.folder / f"{given.task} {given.model} {method} {column}.json" for column in columns)
        works = (functools.partial(work, ATTACKS[name], alpha) for alpha, name in columns)
        print_row([f"`{method}`", *(described(*kept(*pair)) for pair in zip(paths, works, strict=True))])
