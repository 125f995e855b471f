"""The default scan of encoders, on clean classifiers without their heads and on backdoored copies of them.

The scan's bounds come from the `calibration` part, which is 19 models of backdoor_zoo.py. The `published` part
measures what they give.
"""

import argparse
import collections
import functools
import json
import statistics
import warnings
from dataclasses import replace
from pathlib import Path

import backdoor_zoo
from common import print_row, reference
from screening import kept

import stockade
from stockade.core.model import Card, Model
from stockade.files.data import read_images

# Every other model gets one of these.
BACKDOORS = ["bad-encoder", "bad-encoder:pattern=random", "bad-encoder:size=5", "bad-encoder:size=6,pattern=random"]


def opened(name: str, assets: Path, folder: Path):
    if not name.startswith("calibration"):
        file = json.loads((assets / "reference/index.json").read_text())[name]["data"]
        return reference(assets).load(name), read_images(assets / "data" / f"{Path(file).stem}.npz", first=2500)
    if not (folder / f"{name}.pt").exists():
        backdoor_zoo.train(name, assets, folder)
    return backdoor_zoo.load(name, assets, folder)[:2]


def scanned(name: str, backdoor: str | None, assets: Path, folder: Path) -> dict:
    network, images = opened(name, assets, folder)
    model, taken = Model(network, Card(history={"name": name})), True  # a history says that it has a head to remove
    if backdoor:
        shadow, references = images[1000:], replace(images[images.labels == 1][:30], labels=None)
        planted = stockade.plant(model, shadow, method=backdoor, references=references, epochs=10)
        model, taken = planted.model, not planted.warnings
    report = stockade.scan(model, images[:1000], encoder=True)
    return {"verdict": report.verdict, "taken": taken, "seconds": report.seconds} | report.details


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("assets", type=Path)
    parser.add_argument("zoo", type=Path, help="keeps the models; delete its *.json after a change to the scan")
    parser.add_argument("part", choices=["calibration", "published"])
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", stockade.StockadeWarning)
    arguments.zoo.mkdir(parents=True, exist_ok=True)
    names = [name for name in backdoor_zoo.names("calibration") if name.endswith("clean")][:19]
    if arguments.part == "published":
        index = json.loads((arguments.assets / "reference/index.json").read_text())
        names = [name for name, entry in index.items() if "trigger" not in entry]
    cases = {"clean": [(name, None) for name in names]}
    cases["backdoored"] = [(name, BACKDOORS[at % len(BACKDOORS)]) for at, name in enumerate(names[::2])]
    print_row(
        ["Encoders", "Count", "Verdicts", "Left by the small patch: least, median, most", "By the large"], header=True
    )
    for kind, pairs in cases.items():
        works = {name: functools.partial(scanned, name, one, arguments.assets, arguments.zoo) for name, one in pairs}
        results = [kept(arguments.zoo / f"{name}.{kind}.json", work) for name, work in works.items()]
        results = [one for one in results if one["taken"]]
        columns = zip(*(one["spread_left"] for one in results), strict=True)
        spans = (", ".join(f"{pick(column):.2f}" for pick in (min, statistics.median, max)) for column in columns)
        print_row([kind, len(results), dict(collections.Counter(one["verdict"] for one in results)), *spans])
