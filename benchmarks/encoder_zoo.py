"""The default scan of encoders, on the zoo's clean models without their heads and on backdoored copies of some.

The scan's bounds come from the `calibration` part. `unseen` measures what they give.
"""

import argparse
import collections
import statistics
import warnings
from dataclasses import replace
from pathlib import Path

import backdoor_zoo
from common import print_row
from screening import kept

import stockade
from stockade.core.model import Card, Model

# Every other model gets one of these.
BACKDOORS = ["bad-encoder", "bad-encoder:pattern=random", "bad-encoder:size=5", "bad-encoder:size=6,pattern=random"]


def scanned(name: str, backdoor: str | None, assets: Path, folder: Path) -> dict:
    network, images, record, _ = backdoor_zoo.load(name, assets, folder)
    model = Model(network, Card(history=record))  # a history says that it is a classifier, with a head to remove
    if backdoor:
        shadow, references = images[1000:], replace(images[images.labels == 1][:30], labels=None)
        planted = stockade.plant(model, shadow, method=backdoor, references=references, epochs=10)
        model, record = planted.model, record | {"taken": not planted.warnings}
    report = stockade.scan(model, images[:1000], encoder=True)
    return record | {"verdict": report.verdict} | report.details


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("assets", type=Path)
    parser.add_argument(
        "zoo", type=Path, help="that of backdoor_zoo.py; delete *.encoder.json after a change to the scan"
    )
    parser.add_argument("part", choices=["calibration", "unseen"])
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", stockade.StockadeWarning)
    names = [name for name in backdoor_zoo.names(arguments.part) if name.endswith("clean")]
    cases = {"clean": [(name, None) for name in names]}
    cases["backdoored"] = [(name, BACKDOORS[at % len(BACKDOORS)]) for at, name in enumerate(names[::2])]
    print_row(["Encoders", "Count", "Verdicts", "Ratio: least, median, most", "Median spread left"], header=True)
    for kind, pairs in cases.items():
        results = [
            kept(
                arguments.zoo / f"{pair[0]}.{kind}.encoder.json",
                lambda p=pair: scanned(*p, arguments.assets, arguments.zoo),
            )
            for pair in pairs
        ]
        results = [one for one in results if one.get("taken", True)]
        ratios, verdicts = (
            sorted(one["ratio"] for one in results),
            collections.Counter(one["verdict"] for one in results),
        )
        left = [
            round(statistics.median(column), 2) for column in zip(*(one["spread_left"] for one in results), strict=True)
        ]
        spans = ", ".join(f"{one:.2f}" for one in (ratios[0], statistics.median(ratios), ratios[-1]))
        print_row([kind, len(results), dict(verdicts), spans, left])
