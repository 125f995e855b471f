"""Every command with its default method, on inputs of several shapes: its seconds, and the share spent in the model.

A low share means that stockade, and not the model, is what the user waits for. The seconds include saving the report.
"""

import argparse
import cProfile
import functools
import pstats
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import torch
import torch.nn.functional as F
from common import print_row, reference, timed

import stockade
from stockade import L2, Linf
from stockade.core.classifier import Classifier
from stockade.core.model import Model
from stockade.files.data import read_images
from stockade.files.folder import save_model
from stockade.reports.examples import write_set

# name: data set, side, classes, images
CASES = {
    "28 px, 2 classes": ("mnist_test", 28, 2, 500),
    "32 px, 10 classes": ("cifar10_test", 32, 10, 500),
    "10 times the images": ("cifar10_test", 32, 10, 5000),
    "1,000 classes": ("cifar10_test", 32, 1000, 500),
    "224 px": ("cifar10_test", 224, 10, 100),
}
THREAT = Linf(2 / 255)


def commands(model, data, others, out):
    few = {"first": len(data[1]) // 25}
    return {
        "audit": lambda **o: stockade.audit(model, data, THREAT, **o),
        "attack": lambda **o: stockade.attack(model, data, THREAT, method="pgd", **o),
        "certify": lambda **o: stockade.certify(
            model, data, L2(0.1), method="randomized-smoothing:samples=200", **few, **o
        ),
        "train": lambda **o: stockade.train(model, data, THREAT, epochs=2, **o),
        "guard": lambda **o: stockade.guard(model, data, audited=0, **o),
        "scan": lambda **o: stockade.scan(model, data, minutes=0.5, **o),
        "repair": lambda **o: stockade.repair(model, data, minutes=0.5, **o),
        "screen": lambda **o: stockade.screen(model, data, **o),
        "plant": lambda **o: stockade.plant(model, data, epochs=2, **o),
        "leak": lambda **o: stockade.leak(model, data, test_data=others, **o),
        "federate": lambda **o: stockade.federate(model, data, clients=5, rounds=2, **o),
        "steal": lambda **o: stockade.steal(model, data, method="auto-steal:epochs=2", **o),
        "mark": lambda **o: stockade.mark(model, data, method="auto-mark:steps=20", **o),
        "verify": lambda **o: stockade.verify(model, key=out / "mark", **o),
    }


class Passes:
    """The time inside any model's forward pass, and in autograd."""

    def __init__(self, clock):
        self.seconds, self.inside = 0.0, False
        for owner, name in (Model, "forward"), (torch.autograd, "grad"), (torch.autograd, "backward"):
            setattr(owner, name, self.counted(getattr(owner, name), clock))

    def counted(self, work, clock):
        @functools.wraps(work)
        def wrapper(*arguments, **options):
            if self.inside:
                return work(*arguments, **options)
            self.inside, start = True, clock()
            try:
                return work(*arguments, **options)
            finally:
                self.inside, self.seconds = False, self.seconds + clock() - start

        return wrapper


def inputs(nets, name, side, classes, count):
    """A briefly trained model, and two sets that it has not seen. 1,000 classes are ten, each cut by brightness."""
    learned = 500 if side > 32 else 3000
    pixels, labels = nets.images(name, min(learned + 2 * count, 10_000))
    if classes == 1000:
        labels = 100 * labels + pixels.mean((1, 2, 3)).argsort().argsort() * 100 // len(labels)
        labels[0] = 999
    pixels, labels = (F.interpolate(pixels, side, mode="bilinear") * 255).round() / 255, labels % classes
    first, second, third = (
        (pixels[part], labels[part])
        for part in (slice(learned), slice(learned, learned + count), slice(learned + count, None))
    )
    options = {"epochs": 3 if side > 32 else 6, "batch_size": 32, "schedule": "triangle", "rate": 0.05}
    model = stockade.train("small-cnn", first, **options).model
    if side > 32 or classes == 1000:  # so short a run leaves it near chance, which most commands refuse
        second, third = ((part, Classifier(model, 32)(part).argmax(1)) for part, _ in (second, third))
    return model, second, third


def command_line(model, data, folder):
    """The seconds of --help, and of an audit of 20 images in a new process beside the same call in this one."""
    save_model(model, folder / "model")
    write_set(folder / "data.npz", read_images(data))
    audit = f"audit --model {folder}/model --data {folder}/data.npz --first 20 --eps 2/255 --out {folder}/cli --force"
    for line in ("--help", audit):
        run = functools.partial(subprocess.run, [sys.executable, "-m", "stockade", *line.split()], capture_output=True)
        print(f"stockade {line.split()[0]}: {min(timed(run, check=True)[1] for _ in range(3)):.2f} s")
    print(f"stockade.audit: {timed(stockade.audit, model, data, THREAT, first=20, out=folder / 'python')[1]:.2f} s")


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("assets", type=Path)
parser.add_argument("--cases", type=int, nargs="+", default=range(len(CASES)))
parser.add_argument("--commands", nargs="+")
parser.add_argument("--profile", action="store_true", help="also print where each command's time goes")
parser.add_argument("--cpu-time", action="store_true", help="count processor time, for a machine that is not idle")
options = parser.parse_args()
warnings.simplefilter("ignore", stockade.StockadeWarning)
clock, table = time.process_time if options.cpu_time else time.perf_counter, {}
passes, cases = Passes(clock), [list(CASES)[number] for number in options.cases]

for case in cases:
    model, data, others = inputs(reference(options.assets), *CASES[case])
    with tempfile.TemporaryDirectory() as folder:
        if case == cases[0] and not options.commands:
            command_line(model, data, Path(folder))
        for name, run in commands(model, data, others, Path(folder)).items():
            if name not in (options.commands or [name]):
                continue
            passes.seconds, start, profile = 0.0, clock(), cProfile.Profile(clock)
            try:
                (functools.partial(profile.runcall, run) if options.profile else run)(out=Path(folder, name))
                cell = f"{clock() - start:.1f} s, {passes.seconds / (clock() - start):.0%}"
            except stockade.InputError as error:
                cell = "refused"
                print(error, file=sys.stderr)
            print(case, name, cell, file=sys.stderr, flush=True)
            table.setdefault(name, []).append(cell)
            if options.profile:
                pstats.Stats(profile).sort_stats("cumulative").print_stats("stockade/", 22)

print_row(["Command", *cases], header=True)
for name, cells in table.items():
    print_row([name, *cells])
