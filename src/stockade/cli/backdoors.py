"""The commands about backdoors and poisoned data."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

import stockade
from stockade.cli.app import app, conclude
from stockade.cli.options import (
    DataOptions,
    ModelOptions,
    Outputs,
    RunOptions,
    keywords,
)
from stockade.core.errors import require


@app.command(sort_key=4.6)
def scan(
    *,
    model: str,
    data: Path | None = None,
    method: str | None = None,
    encoder: bool = False,
    references: Annotated[tuple[str, ...], Parameter(consume_multiple=True)] = (),
    fail_on_backdoor: bool = False,
    minutes: float | None = None,
    outputs: Outputs | None = None,
    tune: Annotated[bool, Parameter(negative="--no-tune")] = True,
    naming: ModelOptions | None = None,
    reading: DataOptions | None = None,
    run: RunOptions | None = None,
) -> int:
    """Does this model hold a backdoor, and for which class?

    Args:
        model: As for audit.
        data: Clean images, labelled or not. Without any, give --size if the model does not say it.
        method: A scanner from `stockade methods`, or file.py:Class. By default auto-scan, or mm-bd without data.
        encoder: Scan the model's features, and not its classes. An encoder's folder or method implies it.
        references: At least 19 model folders, known to be clean, to rank this model among.
        fail_on_backdoor: Exit with status 1 unless the verdict is clean.
        minutes: A limit on the search. The default scan takes fewer rounds, or drops some of many classes, to fit it.
        outputs: What the model returns, in place of the guess.
        tune: Search on a faster copy of the model.
    """
    options = keywords(naming, reading, run)
    options.update(references=references, fail_on_backdoor=fail_on_backdoor, minutes=minutes, outputs=outputs)
    return conclude(stockade.scan(model, data, method=method, encoder=encoder, tune=tune, **options), run)


@app.command(sort_key=4.7)
def repair(
    *,
    model: str,
    data: Path | None = None,
    method: str | None = None,
    encoder: bool = False,
    test_data: Path | None = None,
    rescan: Annotated[bool, Parameter(negative="--no-rescan")] = True,
    fail_on_backdoor: bool = False,
    minutes: float | None = None,
    outputs: Outputs | None = None,
    naming: ModelOptions | None = None,
    reading: DataOptions | None = None,
    run: RunOptions | None = None,
) -> int:
    """Remove a backdoor from a copy of a model, and scan that again.

    Args:
        model: As for audit.
        data: Clean images that you trust, labelled or not.
        method: A repair from `stockade methods`, or file.py:Class. By default auto-repair, or clp without data.
        encoder: As for scan.
        test_data: Images to report accuracy on. By default a fifth of the data.
        rescan: Scan the result.
        fail_on_backdoor: Exit with status 1 unless that scan's verdict is clean, and accuracy was kept.
        minutes: A limit on the whole. Each scan gets up to a third of it.
        outputs: What the model returns, in place of the guess.
    """
    require(run is not None and run.out is not None, "Give --out, the folder to save the model in.")
    options = keywords(naming, reading, run)
    options.update(test_data=test_data, rescan=rescan, fail_on_backdoor=fail_on_backdoor, minutes=minutes)
    return conclude(stockade.repair(model, data, method=method, encoder=encoder, outputs=outputs, **options), run)


@app.command(sort_key=4.75)
def screen(
    *,
    data: Path,
    model: str | None = None,
    method: str | None = None,
    trusted: Path | None = None,
    false_alarms: float = 0.01,
    outputs: Outputs | None = None,
    naming: ModelOptions | None = None,
    reading: DataOptions | None = None,
    run: RunOptions | None = None,
) -> int:
    """Which of these images are poisoned? No file of the data is changed.

    Args:
        data: As for audit. With a model it needs no labels.
        model: One that was trained on the data. By default a quick one is trained.
        method: A screener from `stockade methods`; strip, scale-up or cognitive-distillation; or file.py:Class.
        trusted: Clean images of the same kind. They set a named method's threshold, and clear natural groups.
        false_alarms: The share of clean images that a named method may flag.
        outputs: What the model returns, in place of the guess.
    """
    options = keywords(naming, reading, run)
    options.update(trusted=trusted, false_alarms=false_alarms, outputs=outputs)
    return conclude(stockade.screen(model, data, method=method, **options), run)


@app.command(sort_key=4.8)
def plant(
    *,
    data: Path,
    model: str | None = None,
    method: str | None = None,
    target: str | None = None,
    test_data: Path | None = None,
    references: Path | None = None,
    victim: int | None = None,
    epochs: int | None = None,
    augment: bool = False,
    naming: ModelOptions | None = None,
    reading: DataOptions | None = None,
    run: RunOptions | None = None,
) -> int:
    """Make a poisoned copy of the data with a test backdoor and, given a model, a backdoored model.

    Args:
        data: As for audit. With a trained model it needs no labels.
        model: A built-in architecture, or any model to train or to fine-tune.
        method: A backdoor or poison from `stockade methods`, as in blend:rate=0.05. By default badnets.
        target: The class that the trigger leads to, by name or index.
        test_data: Images to measure the model on. By default a tenth of the data.
        references: For bad-encoder: images of the wanted class.
        victim: For feature-collision and gradient-matching: the index in --test-data of the image to mislead about.
        epochs: Passes over the poisoned data.
        augment: Shift and mirror the images in training, which moves the trigger too.
    """
    require(run is not None and run.out is not None, "Give --out, the folder to save the poisoned data in.")
    options = keywords(naming, reading, run)
    options.update(
        target=target, test_data=test_data, references=references, victim=victim, epochs=epochs, augment=augment
    )
    return conclude(stockade.plant(model, data, method=method, **options), run)
