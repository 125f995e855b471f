"""Every mark against every removal, the cost of each, and the false accusations.

The owner has the training images. The thief has the first 5,000 test images, and accuracy is on the other 5,000.
A row is VICTIM=METHOD. A victim is a reference model, or a built-in architecture that is trained here: on CIFAR-10,
or as mnist/NAME on MNIST.
"""

import argparse
import json
import multiprocessing
import time
import warnings
from concurrent.futures import ProcessPoolExecutor, as_completed
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from common import print_row, reference

import stockade
from stockade.commands.inputs import frozen_copy
from stockade.commands.owners import accused
from stockade.core.borrowing import choose_device
from stockade.core.keys import Key
from stockade.extraction.dawn import marks
from stockade.extraction.oracle import Oracle
from stockade.files.data import read_images
from stockade.files.evidence import EVIDENCE_FILE, EvidenceLog

MARKS = ["auto-mark", "uchida", "trigger-set", "deepsigns", "dawn:rate=0.02", "frontier-stitching", "ewe", "ipguard"]
MARKS += ["deep-judge", "conferrable:epochs=2,steps=100,rate=0.005"]
REMOVALS = {
    "prune 50%": "removal-prune",
    "8 bits": "removal-quantise:bits=8",
    "fine-tune": "removal-fine-tune",
    "prune sweep": "removal-prune:sweep=true",
    "bits sweep": "removal-quantise:sweep=true",
    "distil": "removal-distil",
    "overwrite": "overwrite",
}
PUBLISHED = {
    "cifar10": ["cifar10_resnet20", "cifar10_resnet32", "cifar10_vgg", "cifar10_robust_cnn"],
    "mnist": ["mnist_lenet5", "mnist_robust_fgsm", "mnist_certified"],
}


def task_of(name: str) -> str:
    return "mnist" if name.startswith("mnist") else "cifar10"


def twins(options: argparse.Namespace, victim: str) -> list[str]:
    """Independent models with the victim's architecture, data and recipe."""
    return [f"{victim}.{seed + 1}" for seed in range(options.twins) if options.null and "_" not in victim]


def images(options: argparse.Namespace, task: str) -> list[Any]:
    """The owner's, the thief's, and those to measure on."""
    files = ("mnist_train", "mnist_test") if task == "mnist" else ("cifar10_train_20k", "cifar10_test")
    train, test = (read_images(options.assets / "data" / f"{name}.npz") for name in files)
    return [part[: options.limit] for part in (train, test[:5000], test[5000:])]


def model(options: argparse.Namespace, name: str) -> Any:
    if "_" in name:
        return reference(options.assets).load(name)
    if not (options.work / name / "report.json").exists():
        (own, _, test), (architecture, _, seed) = images(options, task_of(name)), name.split("/")[-1].partition(".")
        recipe: dict[str, Any] = {"epochs": options.epochs, "schedule": "triangle", "seed": int(seed or 0)}
        stockade.train(architecture, own, test_data=test, out=options.work / name, force=True, **recipe)
    return stockade.load(options.work / name / "model")


def served(report: Any, queries: Any, state: Path) -> Path:
    """The evidence that a server would have kept of the thief's queries."""
    said, pixels = Oracle.of(report.model, torch.device("cpu")).about(queries).argmax(1), queries.store[queries.rows]
    marked = marks(report.key.key, pixels, said, report.key.classes, report.key.method.rate)[0]
    state.mkdir(parents=True, exist_ok=True)
    with (state / EVIDENCE_FILE).open("w+b") as file:
        log = EvidenceLog(file, state / EVIDENCE_FILE, report.marked_sha256)
        log.add("thief", pixels[marked], said[marked], len(pixels))
        log.save()
    return state


def row(options: argparse.Namespace, text: str) -> None:
    victim, _, method = text.partition("=")
    task, started = task_of(victim), time.perf_counter()

    def tell(column: str, **figures: Any) -> None:
        line = {"row": text, "column": column, "at": round(time.perf_counter() - started)} | figures
        with (options.work / "cells.jsonl").open("a") as file:
            file.write(json.dumps(line) + "\n")
        print(json.dumps({name: value for name, value in line.items() if name != "attempts"}), flush=True)

    own, thiefs, test = images(options, task)
    report = stockade.mark(model(options, victim), own, method=method, test_data=test)
    tell("marked", before=report.accuracy_before, accuracy=report.accuracy_after, value=report.value, p=report.p_value)
    given: dict[str, Any] = {"key": report.key}
    if method.startswith("dawn"):
        given["state"] = served(report, thiefs, options.work / f"state-{report.commitment[:8]}")

    names = [name for name in (*twins(options, victim), *PUBLISHED[task]) if name != victim]
    others = [model(options, name) for name in names] if options.null else []
    found = [stockade.verify(other, **given) for other in others]
    if tested := [one for one in found if one.value is not None]:
        values, p_values = [one.value for one in tested], [one.p_value for one in tested if one.p_value is not None]
        tell("independent", models=len(tested), low=min(values), high=max(values), least_p=min(p_values, default=None))
        given["references"] = [] if p_values else others
    if report.p_value is not None and options.null:
        device = choose_device(None)
        suspect = accused(frozen_copy(report.model, device), device)
        wrong = [report.key.method.verify(suspect, replace(report.key, key=Key.fresh())) for _ in range(options.keys)]
        p_values = [one.p_value for one in wrong]
        shares = {f"p<={level}": sum(p <= level for p in p_values) for level in (0.05, 0.01, 1e-6)}
        tell("wrong keys", keys=len(wrong), least_p=min(p_values), **shares)

    for column, removal in list(REMOVALS.items())[: options.removals]:
        if (method.startswith("dawn") and column != "distil") or (
            column == "overwrite" and report.marked_sha256 == report.key.unmarked_sha256
        ):
            continue
        after = stockade.verify(report.model, thiefs, test_data=test, after=removal, **given)
        figures = {name: getattr(after, name) for name in ("verdict", "value", "accuracy", "removed", "attempts")}
        tell(column, p=after.p_value, before=after.accuracy_before, **figures)


def table(cells: Path) -> None:
    """Each cell: the statistic, p, and the change in accuracy in points."""
    rows: dict[str, dict[str, str]] = {}
    for cell in map(json.loads, cells.read_text().splitlines()):
        if "accuracy" in cell:
            figures = [
                f"{cell[name]:{form}}" for name, form in (("value", ".2f"), ("p", ".0e")) if cell[name] is not None
            ]
            change = f"{100 * (cell['accuracy'] - cell['before']):+.1f}"
            rows.setdefault(cell["row"], {})[cell["column"]] = ", ".join([*figures, change])
    print_row(["Row", "marked", *REMOVALS], header=True)
    for name, found in rows.items():
        print_row([name, *(found.get(column, "") for column in ("marked", *REMOVALS))])


def alone() -> None:
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", stockade.StockadeWarning)


def prepare(options: argparse.Namespace, name: str) -> None:
    model(options, name)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("assets", type=Path)
    parser.add_argument("work", type=Path, help="a folder that keeps the trained models, and cells.jsonl")
    parser.add_argument("rows", nargs="*", default=[f"mnist/small-cnn={method}" for method in MARKS])
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--epochs", type=int, default=15)
    parser.add_argument("--keys", type=int, default=1000)
    parser.add_argument("--removals", type=int, help="only the first so many")
    parser.add_argument("--no-null", dest="null", action="store_false", help="no independent models or wrong keys")
    parser.add_argument("--twins", type=int, default=9)
    parser.add_argument("--limit", type=int, help="images in each set, for a trial")
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)

    victims = [text.partition("=")[0] for text in options.rows]
    names = dict.fromkeys(name for victim in victims for name in (victim, *twins(options, victim)))
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn"), alone) as pool:
        for work, items in ((prepare, names), (row, options.rows)):
            jobs = {pool.submit(work, options, item): item for item in items}
            for job in as_completed(jobs):
                if job.exception():
                    print(f"{jobs[job]} failed: {job.exception()!r}", flush=True)
    table(options.work / "cells.jsonl")


if __name__ == "__main__":
    main()
