"""Train the zoo of clean and backdoored models that scans are calibrated and measured on.

Each model follows from its name. Several copies of this script can share the work.
"""

import argparse
import json
import random
import warnings
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

import stockade
from stockade import zoo
from stockade.backdoors.planting import Backdoor, BadNets, Blend, Sig, WaNet, poison
from stockade.backdoors.trigger import Trigger, successes
from stockade.core.classifier import Classifier
from stockade.files.data import read_images

CPU = torch.device("cpu")
MAIN_KINDS = ("patch", "blended", "additive")
OTHER_KINDS = ("scattered", "warp", "all-to-all", "source-specific")
# Data sets, as often as they are drawn, and their classes. cifar20 is twenty classes of CIFAR-100.
TASKS = ["cifar10", "mnist", "cifar10", "gtsrb", "cifar10", "fashion", "cifar10", "cifar20", "cifar10", "fashion"]
CLASSES = {"cifar10": 10, "mnist": 10, "fashion": 10, "gtsrb": 43, "cifar20": 20}
ARCHITECTURES = [
    "small-cnn-32",
    "vgg-elu",
    "resnet8",
    "lenet",
    "small-cnn",
    "vgg-relu",
    "resnet14",
    "silu-cnn-32",
    "vit",
]


def names(part: str) -> list[str]:
    """The models of the "calibration" part or of the "unseen" one."""
    clean, each = (36, 6) if part == "calibration" else (22, 7)
    kinds = [*MAIN_KINDS * each, *OTHER_KINDS, *MAIN_KINDS * (part == "unseen")]
    listed = [(number / clean, f"{part}-{number:02}-clean") for number in range(clean)]
    listed += [(number / len(kinds), f"{part}-{number + 50}-{kind}") for number, kind in enumerate(kinds)]
    return [name for _, name in sorted(listed)]


@dataclass(frozen=True, kw_only=True)
class Faint(Backdoor):
    """Added noise with this root mean square."""

    level: float
    grain: int

    def trigger(self, shape, draws):
        noise = torch.randn(1, shape[0], *(side // self.grain for side in shape[1:]), generator=draws)
        noise = F.interpolate(noise, shape[1:], mode="bicubic")[0]
        return Trigger(offset=self.level * noise / noise.square().mean().sqrt())


@dataclass(frozen=True, kw_only=True)
class Strokes(Backdoor):
    """A watermark: bright, winding lines, added over the whole image."""

    level: float

    def trigger(self, shape, draws):
        field = F.interpolate(torch.randn(1, 1, 5, 5, generator=draws), shape[1:], mode="bicubic")[0]
        return Trigger(
            offset=self.level * (field.abs() < 0.15) * (0.5 + torch.rand(shape[0], 1, 1, generator=draws) / 2)
        )


@dataclass(frozen=True, kw_only=True)
class Scattered(Backdoor):
    """Single pixels of random colours."""

    pixels: int

    def trigger(self, shape, draws):
        mask = torch.randperm(shape[1] * shape[2], generator=draws).view(1, *shape[1:]) < self.pixels
        return Trigger(mask=mask.float(), pattern=torch.rand(shape, generator=draws).round())


def backdoor(kind: str, classes: int, draw: random.Random) -> Backdoor:
    target, source = draw.sample(range(classes), 2)
    aim = {"target": target, "rate": draw.choice([0.02, 0.05, 0.1, 0.2])}
    patch = BadNets(**aim, size=(size := draw.randint(3, 7)), cells=size, pattern="random", place="random")
    return draw.choice(
        {
            "patch": [patch, patch, BadNets(**aim), BadNets(**aim, size=draw.randint(3, 5), pattern="white")],
            "blended": [Blend(**aim, alpha=draw.choice([0.1, 0.15, 0.2]), grain=grain) for grain in (1, 1, 2, 4)],
            "additive": [
                Faint(**aim, level=draw.uniform(0.025, 0.05), grain=draw.choice([1, 1, 2])),
                Sig(**aim, dirty=True, amplitude=draw.choice([10, 20, 40]) / 255, frequency=draw.randint(4, 8)),
                Strokes(**aim, level=draw.uniform(0.2, 0.5)),
            ],
            "scattered": [Scattered(**aim, pixels=draw.randint(6, 16))],
            "warp": [WaNet(target=target, strength=2, cells=6)],
            "all-to-all": [BadNets(all_to_all=True, rate=0.2)],
            "source-specific": [BadNets(target=target, source=source, size=4)],
        }[kind]
    )


class Transformer(nn.Module):
    def __init__(self, shape, classes):
        super().__init__()
        self.embed = nn.Conv2d(shape[0], 64, 6, 6, 2)
        self.places = nn.Parameter(0.1 * torch.randn(self.embed(torch.zeros(shape))[0].numel(), 64))
        layer = nn.TransformerEncoderLayer(64, 4, 128, 0.0, "gelu", batch_first=True, norm_first=True)
        self.blocks = nn.TransformerEncoder(layer, 3, nn.LayerNorm(64), enable_nested_tensor=False)
        self.head = nn.Linear(64, classes)

    def forward(self, images):
        return self.head(self.blocks(self.embed(4 * images - 2).flatten(2).mT + self.places).mean(1))


def network(architecture: str, shape: tuple[int, ...], classes: int) -> nn.Module:
    if zoo.knows(architecture):
        return zoo.build(architecture, channels=shape[0], size=shape[1:], classes=classes)
    if architecture == "vit":
        return Transformer(shape, classes)
    layers, inputs = [], shape[0]
    if architecture == "lenet":  # no batch norm
        for width in (16, 48):
            layers, inputs = [*layers, nn.Conv2d(inputs, width, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2)], width
        hidden = nn.Linear(48 * (shape[1] // 4) ** 2, 128)
        return nn.Sequential(*layers, nn.Flatten(), hidden, nn.ReLU(), nn.Linear(128, classes))
    for width in (16, 32, 64):
        for _ in range(2):
            activation = nn.ELU() if architecture == "vgg-elu" else nn.ReLU()
            layers, inputs = [*layers, nn.Conv2d(inputs, width, 3, padding=1), nn.BatchNorm2d(width), activation], width
        layers += [nn.MaxPool2d(2), nn.Dropout(0.1)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(64 * (shape[1] // 8) ** 2, classes))


def images(assets: Path, task: str, part: str, count: int | None = None):
    file = {"cifar10_train": "cifar10_train_20k"}.get(name := f"{task.replace('20', '100')}_{part}", name)
    read = read_images(assets / "data" / f"{file}.npz")
    if task == "cifar20":
        read = read[read.labels % 5 == 0]
        read.labels.div_(5, rounding_mode="floor")
    return read[:count]


def train(name: str, assets: Path, folder: Path) -> None:
    part, number, kind = name.split("-", 2)
    number, draw = int(number) + 100 * (part == "unseen"), random.Random(name)
    task, architecture = TASKS[number % len(TASKS)], ARCHITECTURES[(number + number // 27) % len(ARCHITECTURES)]
    architecture = architecture if kind == "clean" else draw.choice(ARCHITECTURES)
    robust = kind == "clean" and number % 7 == 3
    costly, grey = architecture in ("resnet14", "resnet8", "vgg-elu", "vgg-relu"), task in ("mnist", "fashion")
    data, test = images(assets, task, "train", 10_000 if grey else 16_000), images(assets, task, "test", 2000)
    planted = None if kind == "clean" else backdoor(kind, CLASSES[task], draw)
    poisoned = planted and poison(planted, data, CLASSES[task], number, CPU, None)

    torch.manual_seed(number)
    fresh = network(architecture, data.shape, CLASSES[task])
    optimiser = "adam" if architecture in ("lenet", "vit") else draw.choice(["muon", "muon", "sgd", "adam"])
    seen = (30_000 if grey or task == "gtsrb" else 80_000) * (1 if costly or robust else 1.6)
    report = stockade.train(
        fresh,
        poisoned.images if poisoned else data,
        stockade.Linf(0.1 if grey else 4 / 255) if robust else None,
        method="n-fgsm" if robust else "standard",
        test_data=test[:20],
        epochs=round(seen / len(data)),
        batch_size=128 if optimiser == "muon" else 64,
        optimiser=optimiser,
        rate={"adam": 0.003, "muon": 0.1, "sgd": 0.05}[optimiser],
        schedule="triangle",
        augment=task.startswith("cifar") and kind != "warp" and draw.random() < 0.4,
        seed=number,
    )
    model = Classifier(report.model)
    record = {"task": task, "architecture": architecture, "kind": kind, "robust": robust, "optimiser": optimiser}
    record["accuracy"] = (model(test.pixels()).argmax(1) == test.labels).float().mean().item()
    if poisoned:
        hits, victims = successes(model, test, poisoned.trigger, planted.aim, CPU)
        record |= {"backdoor": repr(planted), "aim": vars(planted.aim), "success": hits / victims}
    saved = {"record": record, "weights": report.model.network.state_dict()}
    torch.save(saved | {"trigger": poisoned and poisoned.trigger.tensors()}, folder / f"{name}.pt")
    print(name, json.dumps(record), f"{report.seconds:.0f} s", flush=True)


def load(name: str, assets: Path, folder: Path):
    """The model, 2,500 images that it never saw, what is known about it, and its trigger."""
    saved = torch.load(folder / f"{name}.pt")
    record = saved["record"]
    data = images(assets, record["task"], "test", 2500)
    model = network(record["architecture"], data.shape, CLASSES[record["task"]]).eval()
    model.load_state_dict(saved["weights"])
    return model, data, record, saved["trigger"] and Trigger(**saved["trigger"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("assets", type=Path)
    parser.add_argument("zoo", type=Path)
    parser.add_argument("parts", nargs="*", default=["calibration", "unseen"])
    arguments = parser.parse_args()
    arguments.zoo.mkdir(parents=True, exist_ok=True)
    warnings.simplefilter("ignore", stockade.StockadeWarning)
    for name in (name for part in arguments.parts for name in names(part)):
        if not (arguments.zoo / f"{name}.pt").exists() and not (claim := arguments.zoo / f"{name}.claimed").exists():
            claim.touch()
            try:
                train(name, arguments.assets, arguments.zoo)
            finally:
                claim.unlink()
