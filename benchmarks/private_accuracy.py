"""What private training reaches with its defaults, and what the leak tests find with and without it."""

import argparse
import warnings
from pathlib import Path

from backdoor_zoo import images
from common import print_row

import stockade

ENCODER = "facebook/dinov2-small"
RUNS = {
    "mnist": [
        (None, "dp-sgd"),
        (None, "output-perturbation"),
        (None, "objective-perturbation"),
        (None, "convex-dp-sgd"),
    ],
    "fashion": [(None, "dp-sgd")],
    "cifar10": [(ENCODER, "dp-sgd:head_only=true")],
}


def accuracy(assets: Path, task: str) -> None:
    print_row(["Data", "Model", "Method", "Epsilon", "Accuracy", "Seconds"], header=True)
    for model, method in RUNS[task]:
        train, test = (
            assets / "data" / f"{task}_{part}.npz" for part in ("train" + "_20k" * (task == "cifar10"), "test")
        )
        report = stockade.train(model, train, method=method, test_data=test, size=98 if model else None)
        figures = float(report.epsilon), f"{report.audit.clean_accuracy:.2%}", report.seconds
        print_row([task, f"`{report.settings['model']}`", f"`{method}`", *figures])


def leaks(assets: Path) -> None:
    """Both sets come from one file, so that they differ only by chance."""
    pool = images(assets, "fashion", "train", 15_000)
    members, others, tested = pool[:2000], pool[2000:12_000], pool[12_000:]
    recipes = {"standard": {"epochs": 40, "rate": 0.05}, "dp-sgd:epsilon=1": {"epochs": 10}}
    columns = ["Accuracy", "Test", "AUC", "Found at 0.1%", "At 1%", "Epsilon is at least", "Seconds"]
    print_row(["Training", *columns], header=True)
    for method, recipe in recipes.items():
        trained = stockade.train("mlp", members, method=method, test_data=tested, mean=0.3, std=0.35, **recipe)
        for test in ("loss-membership", "lira", "lira:offline=true", "canary-audit")[:: 1 + 2 * (method != "standard")]:
            report = stockade.leak(trained.model, members, test_data=others, method=test)
            found = (f"{one['rate']:.2%}" if one else "" for one in report.true_positive_rate.values())
            row = [f"{trained.audit.clean_accuracy:.1%}", f"`{test}`", f"{report.auc:.3f}", *found]
            print_row([f"`{method}`", *row, report.epsilon_lower_bound, report.seconds])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("assets", type=Path)
    parser.add_argument("tables", nargs="*", default=[*RUNS, "leaks"])
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", stockade.StockadeWarning)
    for name in arguments.tables:
        leaks(arguments.assets) if name == "leaks" else accuracy(arguments.assets, name)
