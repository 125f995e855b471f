"""The default scan and repair on the published checkpoints, and the scan beside Neural Cleanse."""

import argparse
import json
import warnings
from functools import partial
from pathlib import Path

from common import correct, print_row, reference

import stockade
from stockade.core.user_code import load_attribute

PAPERS = "neural-cleanse:rounds=1000,batches=32,cost=0,together=false"


def scans(nets, index: dict) -> None:
    print_row(["Model", "True target", "Verdict", "Target", "Highest suspicion", "Seconds"], header=True)
    for name, entry in index.items():
        report = stockade.scan(nets.load(name), nets.images(entry["data"], 2500))
        highest = max(report.scores[0]["values"])
        print_row([f"`{name}`", entry.get("target", ""), report.verdict, report.target, highest, report.seconds])


def repairs(nets, index: dict, stamp) -> None:
    print_row(["Model", "Accuracy (%)", "Attack success (%)", "Second scan", "Seconds"], header=True)
    for name, entry in index.items():
        if "trigger" not in entry and name not in ("cifar10_vgg", "mnist_lenet5"):
            continue
        model, (pixels, labels) = nets.load(name), nets.images(entry["data"])
        report = stockade.repair(model, (pixels[:2500], labels[:2500]))
        pixels, labels, pair = pixels[2500:], labels[2500:], (model, report.model)
        accuracy, success = [100 * correct(one, pixels, labels).float().mean() for one in pair], []
        if "trigger" in entry:
            stamped = stamp(pixels[labels != entry["target"]], entry["trigger"])
            success = [100 * correct(one, stamped, entry["target"]).float().mean() for one in pair]
        changes = (" to ".join(f"{value:.1f}" for value in values) for values in (accuracy, success))
        print_row([f"`{name}`", *changes, report.verdict, report.seconds])


def beside_cleanse(nets, index: dict, name: str = "cifar10_backdoor_patch", times: int = 12) -> None:
    """The paper's settings take so long that the run is cut off at `times` the default's seconds."""
    scan = partial(stockade.scan, nets.load(name), nets.images(index[name]["data"], 2500))
    ours = scan()
    theirs = scan(method=PAPERS, tune=False, minutes=times * ours.seconds / 60)
    print(f"default: {ours.seconds:.1f} s. {PAPERS}: {theirs.seconds:.1f} s. {theirs.reason}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("assets", type=Path)
    parser.add_argument("parts", nargs="*", default=["scans", "repairs", "cleanse"])
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", stockade.StockadeWarning)
    folder = arguments.assets / "reference"
    nets, index = reference(arguments.assets), json.loads((folder / "index.json").read_text())
    parts = {"scans": scans, "repairs": partial(repairs, stamp=load_attribute(folder / "nets.py", "stamp"))}
    for part in arguments.parts:
        parts.get(part, beside_cleanse)(nets, index)
