"""What an epoch of feature distillation costs, beside an ordinary one and one of 7-step pgd-at, all through `train`."""

import argparse
import warnings
from pathlib import Path

from common import print_row, reference

import stockade

METHODS = {
    "standard": [],
    "pooled-feature-distillation": [],
    "feature-map-distillation": ["class-mask"],
    "frequency-distillation": ["class-mask"],
    "pgd-at:steps=7": [],
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("assets", type=Path)
    parser.add_argument("--images", type=int, default=2400)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    warnings.simplefilter("ignore", stockade.StockadeWarning)
    nets = reference(options.assets)
    data, test = nets.images("cifar10_train_20k", options.images), nets.images("cifar10_test", 2)
    print_row(["Network", "Method", "Images a second", "Cost in plain epochs", "In PGD-7 epochs"], header=True)
    for name in ("resnet8", "resnet20"):
        teacher = stockade.train(name, data, test_data=test, epochs=1).model
        speeds = dict.fromkeys(METHODS, 0.0)
        for _ in range(options.rounds):  # in turn, and the best of each, since the machine's speed drifts
            for method, addons in METHODS.items():
                taught = {"teacher": teacher} if "distillation" in method else {}
                threat = stockade.Linf(8 / 255) if "pgd" in method else None
                report = stockade.train(
                    teacher, data, threat, method=method, addons=addons, test_data=test, epochs=1, **taught
                )
                speeds[method] = max(speeds[method], report.images_per_second)
        for method, speed in speeds.items():
            costs = speeds["standard"] / speed, speeds["pgd-at:steps=7"] / speed
            print_row([name, " + ".join([method, *METHODS[method]]), speed, *costs])


if __name__ == "__main__":
    main()
