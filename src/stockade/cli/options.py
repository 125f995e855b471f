"""Groups of options that several commands share, and the reading of typed values."""

import re
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from cyclopts import Group, Parameter

from stockade.core.errors import require
lazy from stockade.core.threats import Threat, threat_named

Outputs = Literal["logits", "softmax", "log-softmax", "sigmoid", "one-hot"]


@Parameter(name="*", group=Group("Model", sort_key=1))
@dataclass(kw_only=True)
class ModelOptions:
    weights: str | None = None
    "Safetensors, a PyTorch checkpoint or a model folder."
    mean: Annotated[str | None, Parameter(allow_leading_hyphen=True)] = None
    "Subtracted from pixels in [0, 1], as in 0.49,0.48,0.45."
    std: str | None = None
    "Divides them afterwards."
    logits: str | None = None
    "The key or position of the logits, where the model returns several tensors."
    guard: tuple[str, ...] = ()
    "A guard of your own that the model folder was made with: file.py:Class. Repeatable."


@Parameter(name="*", group=Group("Data", sort_key=2))
@dataclass(kw_only=True)
class DataOptions:
    classes: Path | None = None
    "A file of class names, one a line, in the model's order."
    size: str | None = None
    "Resize on reading: 224, or HEIGHTxWIDTH."
    limit: int | None = None
    "Take a seeded sample of this many images."
    first: int | None = None
    "Take the first so many images."


@Parameter(name="*", group=Group("Search", sort_key=3))
@dataclass(kw_only=True)
class SearchOptions:
    outputs: Outputs | None = None
    "What the model returns, in place of the guess."
    minutes: float | None = None
    "Stop after this long, and report the search as unfinished."
    batch_size: int | None = None
    "Images in one pass. It changes speed and memory only."
    tune: Annotated[bool, Parameter(negative="--no-tune")] = True
    "Search on a faster copy of the model."
    png: bool = False
    "Also save the adversarial examples that survive 8-bit rounding as PNG files."


@Parameter(name="*", group=Group("Recipe (by default the method's own)", sort_key=0))
@dataclass(kw_only=True)
class RecipeOptions:
    epochs: int | None = None
    "Passes over the data."
    minutes: float | None = None
    "Fit the number of steps, and any network that is left to us, to this time."
    batch_size: int | None = None
    "Images in one step, over all processes."
    rate: float | None = None
    "The peak learning rate."
    weight_decay: float | None = None
    "As in 5e-4."
    optimiser: Literal["sgd", "adam", "muon", "lamb"] | None = None
    "Give a --rate that suits it too."
    schedule: Literal["steps", "triangle", "cosine"] | None = None
    "The rate drops tenfold twice, rises and falls linearly, or falls as a cosine."
    augment: Annotated[bool | None, Parameter(negative="--no-augment")] = None
    "Random shifts and mirroring. By default on for colour images."


@Parameter(name="*", group=Group("Clients", sort_key=0))
@dataclass(kw_only=True)
class FederationOptions:
    clients: int = 20
    "How many there are."
    dirichlet: float | None = None
    "Divide each class unevenly, with this alpha, as in 0.5. By default the split is even."
    fraction: float = 1
    "The share that is drawn for each round."
    rounds: int = 30
    "How many are run."
    attackers: float = 0.2
    "The share that carries out --attack."
    target: str = "0"
    "The class that their trigger leads to, by name or index."
    epochs: int | None = None
    "A client's passes over its images in a round: 1."
    batch_size: int | None = None
    "Images in one of its steps: 64."
    rate: float | None = None
    "Its learning rate: 0.1, or a tenth of that for a trained model."


@Parameter(name="*", group=Group("Run", sort_key=4))
@dataclass(kw_only=True)
class RunOptions:
    out: Path | None = None
    "The folder for report.json, report.html and other results."
    force: bool = False
    "Replace an earlier result there."
    seed: int = 0
    "Drives sampling, random starts and training."
    device: str | None = None
    "cpu, cuda or cuda:N. By default a GPU, if there is one."


def keywords(*groups: Any) -> dict[str, Any]:
    """The options that were given, as the public functions take them."""
    options = {name: value for group in groups if group is not None for name, value in asdict(group).items()}
    if (size := options.get("size")) is not None:
        require(re.fullmatch(r"[0-9]+([x,][0-9]+)?", size.lower()), f"Write --size as 224 or 120x160, not {size!r}.")
        sides = [int(side) for side in re.split("[x,]", size.lower())]
        options["size"] = sides[0], sides[-1]
    return options


def threats(norm: str, eps: str | None) -> list[Threat]:
    if eps is None:
        return [threat_named(norm)]
    require(
        not re.fullmatch(r"\s*0,[0-9]+\s*|.*,0[0-9]+\s*", eps),
        f"--eps {eps} looks like a decimal comma. Write a point, as in 0.5; commas separate several budgets.",
    )
    return [threat_named(norm, part) for part in eps.split(",")]


def one_threat(norm: str, eps: str | None) -> Threat:
    given = threats(norm, eps)
    require(len(given) == 1, "Only audit takes several values of --eps. Give one.")
    return given[0]
