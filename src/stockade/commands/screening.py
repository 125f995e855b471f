"""`screen`."""

import math
import time
from dataclasses import replace
from pathlib import Path
from typing import Any, Unpack

import torch

from stockade.backdoors.screening.pool import FEWEST, EachInput, Pool, Screener, Screening
from stockade.backdoors.suspect import answers
from stockade.commands.holding_out import shuffled
from stockade.commands.inputs import (
    ModelName,
    Naming,
    check_options,
    check_seed,
    describe,
    frozen_copy,
    input_settings,
    open_images,
    open_model,
)
from stockade.commands.quick import EPOCHS, train_quickly
from stockade.commands.suspects import as_suspect, open_suspect
from stockade.commands.trainee import describing, is_untrained
from stockade.core import catalogue
from stockade.core.borrowing import choose_device, isolated, reseed
from stockade.core.classifier import Classifier
from stockade.core.errors import require
from stockade.core.images import Images
from stockade.core.model import Model
from stockade.core.outputs import OutputKind
from stockade.core.progress import Deadline
from stockade.reports.screening import ScreenReport

_SEEN = 200_000  # images that a quick model learns from, over all its epochs


def screen(
    model: ModelName | None,
    data: object,
    *,
    method: str | Screener | object | None = None,
    trusted: object = None,
    false_alarms: float = 0.01,
    outputs: OutputKind | None = None,
    seed: int = 0,
    device: str | torch.device | None = None,
    out: str | Path | None = None,
    force: bool = False,
    **naming: Unpack[Naming],
) -> ScreenReport:
    """Which of these images are poisoned? Those that are not are `report.kept`. No file of the data is changed.

    Args:
        model: One that was trained on `data`. None, or a built-in architecture, trains a quick one.
        method: A screener, or a detector of triggers, by id or as an object. The default is "auto-screen".
        trusted: Clean images of the same kind. They set a named method's threshold, and clear natural groups.
        false_alarms: The share of clean images that a named method may flag.
    """
    started, screener = time.perf_counter(), _resolve(method or "auto-screen")
    require(
        0 < false_alarms <= 0.5,
        f"false-alarms is a share above 0 and up to 0.5, not {false_alarms}. For 1%, write 0.01.",
    )
    check_options(naming, Naming)
    check_apart(out, data, trusted)
    ScreenReport.check_destination(out, force)
    seed, device = check_seed(seed), choose_device(device)

    def trained(images: Images, name: ModelName = "small-cnn", naming: Naming | None = None) -> Model:
        epochs = min(max(round(_SEEN / len(images)), 2), EPOCHS)
        return train_quickly(images, seed, device, name, naming, max(epochs, min(math.ceil(20_000 / len(images)), 40)))

    with isolated(seed, device):
        untrained = model is None or is_untrained(model, naming)
        given = None if model is None or untrained else open_model(model, naming)
        images = open_images(data, naming, seed, given.card if given else None, given and frozen_copy(given, device))
        if root := root_of(data):  # a CSV may list images anywhere
            check_apart(out, *{(root / file).parent for file in images.files or ()} - {root})
        require(len(images) >= FEWEST, f"screen needs at least {FEWEST} images, and got {len(images)}.")
        require(given or images.labels is not None, "The data has no labels to train a model on. Give --model.")
        network = given or trained(images, model or "small-cnn", naming)
        opened = open_suspect(network, images, {}, seed, device, outputs)
        require(untrained or not opened.doubts, " ".join(opened.doubts))

        def labelled(some: Images) -> Images:
            said = some.labels if some.labels is not None else answers(opened.subject.tuned, some, device)
            return replace(some, labels=said, class_names=opened.images.class_names)

        clean = None
        if trusted is not None:
            card = describing(opened.model.with_card(opened.model.card), opened.images).card
            clean = labelled(shuffled(open_images(trusted, {"limit": 10_000}, seed, card, opened.classes), seed))
            require(clean.shape == images.shape, "The trusted images must have the shape of the others.")
        pool = Pool(
            images=labelled(images),
            trusted=clean,
            suspect=as_suspect(opened, Deadline()),
            retrain=lambda rest: Classifier(trained(rest)),
            false_alarms=false_alarms,
        )
        by_class = not isinstance(screener, EachInput)
        require(pool.members or not by_class, f"No class has {FEWEST} images. Give more, or use --method strip.")
        reseed(seed, device)
        found = screener.screen(pool)
        _check(found, len(images), screener)

    settings = input_settings(model or "small-cnn", network, data, images, naming)
    settings |= {"method": catalogue.spell(getattr(screener, "detector", screener)), "trusted": describe(trusted)}
    settings |= {"trusted_sha256": clean and clean.digest(), "false_alarms": false_alarms}
    settings |= {"trained_here": untrained, "seed": seed, "device": str(device)}
    notes = [note for note in opened.notes if "copies of others" not in note] + pool.notes
    notes += ["No model was given, so a quick one was trained on these images."] * untrained
    report = ScreenReport.of(found, images, pool.images, root_of(data), settings=settings, notes=notes)
    if by_class and (skipped := len(images) - sum(map(len, pool.members.values()))):
        report.warnings.append(f"{skipped:,} images were not examined, since their class has fewer than {FEWEST}.")
    report.warnings += ["The quick model learned next to nothing. Give one of your own."] * bool(opened.doubts)
    return report.conclude(started, out, force)


def _resolve(method: object) -> Screener:
    made: Any = catalogue.resolve(method, "screener or detector", object)
    if isinstance(made, Screener):
        return made
    name = catalogue.id_of(made)
    require(hasattr(made, "score"), f"{method!r} is no screener. Give an id, or an object that has screen or score.")
    require(
        name not in catalogue.CATALOGUE or getattr(made, "finds", None) == "triggers",
        f"{name} looks for adversarial noise, not poison. Use strip, scale-up or cognitive-distillation.",
    )
    return EachInput(made)


def _check(found: object, count: int, screener: Screener) -> None:
    require(
        isinstance(found, Screening)
        and found.scores.shape == found.flagged.shape == (count,)
        and found.flagged.dtype == torch.bool
        and found.scores.isfinite().all(),
        f"{catalogue.id_of(screener)}.screen must return a Screening, with a finite score and a bool for each image.",
    )


def check_apart(out: str | Path | None, *sources: object) -> None:
    """A result must neither replace the user's files nor join them."""
    for source in sources if out is not None else ():
        if isinstance(source, str | Path):
            folder, path = Path(out or "").expanduser().resolve(), Path(source).expanduser().resolve()
            require(
                not folder.is_relative_to(path) and path not in (folder / name for name in ScreenReport.outputs),
                f"Saving in {out} would change {source}. Choose an --out outside the data.",
            )


def root_of(data: object) -> Path | None:
    """The folder that the images' file names start at, if they are files of their own."""
    if not isinstance(data, str | Path):
        return None
    path = Path(data).expanduser().absolute()
    if path.is_dir():
        return None if any(file.suffix.lower() == ".parquet" for file in path.rglob("*")) else path
    return None if path.suffix.lower() in (".npz", ".parquet") else path.parent
