"""What the default recipe gives in ten minutes, audited on 1,000 test images and confirmed on part of them."""

import argparse
from pathlib import Path

from common import autoattack, correct, in_fresh_process, print_row, reference

import stockade

# name: training data, test data, eps, images for pyautoattack
CASES = {
    "cifar10": ("cifar10_train_20k", "cifar10_test", 8 / 255, 200),
    "mnist": ("mnist_train", "mnist_test", 0.3, 200),
}


def measure(assets: Path, name: str, minutes: float) -> list[object]:
    data, test_data, eps, part = CASES[name]
    threat, (pixels, labels) = stockade.Linf(eps), reference(assets).images(test_data, 1000)
    options = {"test_data": (pixels, labels), "out": f"runs/benchmark-models/default-{name}", "force": True}
    report = stockade.train(None, assets / "data" / f"{data}.npz", threat, minutes=minutes, device="cpu", **options)
    audit, model, pixels, labels = report.audit, report.model, pixels[:part], labels[:part]
    ours = int(audit.tally.robust()[:part].sum())
    theirs = int(correct(model, autoattack(model, pixels, labels, threat), labels).sum())
    trained = report.settings["model"], report.settings["recipe"]["epochs"], report.seconds
    return [
        name,
        threat,
        *trained,
        audit.clean_correct,
        audit.robust_correct,
        f"{ours} of {part}",
        f"{theirs} of {part}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("assets", type=Path)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--only", choices=CASES)
    options = parser.parse_args()
    columns = "Data, Threat, Network, Epochs, Seconds, Correct of 1000, Survivors, On a part: audit, AutoAttack"
    print_row(columns.split(", "), header=True)
    for name in [options.only] if options.only else CASES:
        print_row(in_fresh_process(measure, options.assets, name, options.minutes))


if __name__ == "__main__":
    main()
