"""The default scan on the zoo. `calibration` writes the scan's bounds; `unseen` measures what they give."""

import argparse
import json
import statistics
import warnings
from pathlib import Path

import backdoor_zoo
import torch
from common import print_row
from scipy import stats

import stockade
from stockade.backdoors.scanners import calibration
from stockade.core.statistics import wilson_interval

TAKEN = 0.8  # the attack success from which a model counts as backdoored


def scanned(name: str, assets: Path, folder: Path, count: int) -> dict:
    """Kept beside the model; delete the .json files after a change to the scan."""
    if not (path := folder / f"{name}.{count}.json").exists():
        model, images, record, _ = backdoor_zoo.load(name, assets, folder)
        path.write_text(json.dumps(record | {"scan": stockade.scan(model, images[:count]).to_dict()}))
    return json.loads(path.read_text())


def calibrate(results: list[dict]) -> None:
    clean = [result["scan"]["details"] for result in results if result["kind"] == "clean"]
    values = [
        calibration.Evidence(**{k: torch.tensor(v) if k != "aimless" else v for k, v in one.items()}) for one in clean
    ]

    def reach(chance: float) -> float:
        """The deviations from the mean that one more clean model passes with this chance."""
        return stats.t.ppf(1 - chance, len(clean) - 1) * (1 + 1 / len(clean)) ** 0.5

    bounds, each = {}, calibration.FALSE_ALARMS / 2
    for name in ("targeted", "aimless"):
        column = [one.statistics[name] for one in values]
        mean, deviation = statistics.mean(column), statistics.stdev(column)
        bounds[name] = {"mean": round(mean, 3), "bound": round(float(mean + reach(each) * deviation), 3)}
        print(name, bounds[name], "highest", round(max(column), 3))
    record = calibration.zoo() | {"statistics": bounds, "doubtful": round(reach(0.02) / reach(each), 3)}
    record["basis"] = (
        f"{len(clean)} small clean models, plain and robust: nine architectures, trained on MNIST, Fashion-MNIST, "
        "CIFAR and GTSRB"
    )
    Path(calibration.__file__).with_suffix(".json").write_text(json.dumps(record, indent=2) + "\n")


def measure(results: list[dict]) -> None:
    taken = [one for one in results if one.get("success", 1) >= TAKEN]
    print(f"{len(results) - len(taken)} backdoors did not take, and are left out.")
    groups = {kind: [one for one in taken if one["kind"] == kind] for kind in ("clean", *backdoor_zoo.MAIN_KINDS)}
    groups["those three"] = [one for one in taken if one["kind"] in backdoor_zoo.MAIN_KINDS]
    groups |= {kind: [one for one in taken if one["kind"] == kind] for kind in backdoor_zoo.OTHER_KINDS}
    print_row(["Kind", "Models", "Accused", "95% interval", "Right target", "Inconclusive", "Clean"], header=True)
    for kind, group in groups.items():
        verdicts = [one["scan"]["verdict"] for one in group]
        accused = [one for one in group if one["scan"]["verdict"] == "backdoored"]
        right = sum("aim" in one and one["scan"]["target"] == one["aim"]["target"] for one in accused)
        interval = "{:.0%} to {:.0%}".format(*wilson_interval(len(accused), len(group)))
        print_row([kind, len(group), len(accused), interval, right, *map(verdicts.count, ("inconclusive", "clean"))])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("assets", type=Path)
    parser.add_argument("zoo", type=Path)
    parser.add_argument("part", choices=["calibration", "unseen"])
    parser.add_argument("--images", type=int, default=2500)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", stockade.StockadeWarning)
    names = backdoor_zoo.names(arguments.part)
    names = [name for name in names if arguments.part == "unseen" or name.endswith("clean")]
    results = [scanned(name, arguments.assets, arguments.zoo, arguments.images) for name in names]
    (calibrate if arguments.part == "calibration" else measure)(results)
