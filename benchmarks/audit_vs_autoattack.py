"""The default audit beside pyautoattack: survivors and seconds, on the same model and images."""

import argparse
import json
from pathlib import Path

import own_models
import torch
from common import autoattack, correct, in_fresh_process, print_row, reference, timed

import stockade
from stockade.core.threats import Threat, threat_named


def compare(assets: Path, name: str, data: str, count: int, threat: Threat, seeds: int, device: str) -> list[object]:
    nets = reference(assets)
    model = (own_models.load if name.split()[0] in own_models.RECIPES else nets.load)(name).to(device)
    pixels, labels = (tensor.to(device) for tensor in nets.images(data, count))
    audit = stockade.audit  # imports it
    report, seconds = timed(audit, model, (pixels, labels), threat, device=device)  # the process's first model passes

    # Recheck the audit's examples here, by the same rule as the peer's.
    rows, ours = report.adversarial_indices.to(device), pixels.clone()
    ours[rows] = report.adversarial_images.to(device)
    assert threat.contains(pixels, ours).all()
    assert int(correct(model, ours, labels).sum()) == report.robust_correct
    row = [name, threat, count, report.clean_correct, report.robust_correct]
    if not seeds:
        return [*row, "", seconds, "", ""]
    runs = [timed(autoattack, model, pixels, labels, threat, seed) for seed in range(seeds)]
    survivors = ", ".join(str(int(correct(model, examples, labels).sum())) for examples, _ in runs)
    fastest = min(peer_seconds for _, peer_seconds in runs)
    return [*row, survivors, seconds, fastest, fastest / seconds]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("assets", type=Path)
    parser.add_argument("--own", action="store_true", help="the models of own_models.py, not the published ones")
    parser.add_argument("--seeds", type=int, default=1, help="runs of AutoAttack; 0 runs only the audit")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()

    if options.own:
        cases = [(*case, options.seeds) for case in own_models.CASES]
    else:
        index, records = (
            json.loads((options.assets / "reference" / f"{name}.json").read_text()) for name in ("index", "autoattack")
        )
        cases = [
            (name, index[name]["data"], record["images"], threat_named(record["norm"], record["eps"]), options.seeds)
            for name, record in records.items()
        ]
        cases.append(("mnist_certified", "mnist_test", 10_000, stockade.Linf(0.1), 0))  # the exact answer is 9,562
    columns = "Model, Threat, Images, Correct, Survivors: audit, AutoAttack, Seconds: audit, AutoAttack, Times faster"
    print_row(columns.split(", "), header=True)
    for case in cases:
        print_row(in_fresh_process(compare, options.assets, *case, options.device))


if __name__ == "__main__":
    main()
