"""The commands about adversarial examples."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

import stockade
from stockade.cli.app import app, conclude
from stockade.cli.options import (
    DataOptions,
    ModelOptions,
    Outputs,
    RecipeOptions,
    RunOptions,
    SearchOptions,
    keywords,
    one_threat,
    threats,
)
from stockade.core.errors import require
lazy from stockade.commands.auditing import default_norm


@app.command(sort_key=1)
def audit(
    *,
    model: str,
    data: Path,
    eps: str,
    norm: str = "linf",
    method: str | None = None,
    min_robust: float | None = None,
    transfer_from: tuple[str, ...] = (),
    addons: Annotated[tuple[str, ...], Parameter(name="--with")] = (),
    naming: ModelOptions | None = None,
    reading: DataOptions | None = None,
    search: SearchOptions | None = None,
    run: RunOptions | None = None,
) -> int:
    """How many images survive the strongest attack within this budget?

    Args:
        model: A model folder, file.py:factory, torchvision/NAME, timm/NAME, or a Hugging Face name or folder.
        data: A folder of class folders, a CSV of paths and labels, Parquet or .npz.
        eps: The budget, for pixels in [0, 1], as in 8/255. Several, with commas, give a curve.
        norm: linf, l2 or l1.
        method: adaptive (the default), or autoattack for a figure comparable with RobustBench.
        min_robust: Exit with status 1 unless at least this share of the images survives.
        transfer_from: Another model for the same classes, whose gradients are tried too. Repeatable.
        addons: cam, to show where the model looks.
    """
    options = keywords(naming, reading, search, run)
    options.update(min_robust=min_robust, transfer_from=transfer_from, addons=addons)
    return conclude(stockade.audit(model, data, threats(norm, eps), method=method, **options), run)


@app.command(sort_key=2)
def attack(
    *,
    model: str,
    data: Path,
    method: str = "apgd",
    eps: str | None = None,
    norm: str | None = None,
    target: str | None = None,
    addons: Annotated[tuple[str, ...], Parameter(name="--with")] = (),
    naming: ModelOptions | None = None,
    reading: DataOptions | None = None,
    search: SearchOptions | None = None,
    run: RunOptions | None = None,
) -> int:
    """What does this one named attack do?

    Args:
        model: As for audit.
        data: As for audit.
        method: An id from `stockade methods`, with any options: pgd:steps=40,loss=margin. Or file.py:Class.
        eps: The budget, as in 8/255. Minimum-norm attacks need none.
        norm: linf, l2, l1 or l0. By default linf, or the attack's own.
        target: The class to aim for, by name or index.
        addons: bpda or eot; or cam, to show where the model looks. Repeatable.
    """
    threat = one_threat(norm or default_norm(method), eps)
    options = keywords(naming, reading, search, run)
    return conclude(stockade.attack(model, data, threat, method=method, addons=addons, target=target, **options), run)


@app.command(sort_key=3)
def certify(
    *,
    model: str,
    data: Path,
    eps: str | None = None,
    norm: str | None = None,
    method: str | None = None,
    poisons: int | None = None,
    min_robust: float | None = None,
    naming: ModelOptions | None = None,
    reading: DataOptions | None = None,
    run: RunOptions | None = None,
) -> int:
    """How many images are proved to stay right, whatever the attack?

    Args:
        model: As for audit. Train it with --method ibp or --with gaussian-noise, or little will be proved.
        data: As for audit.
        eps: The budget, as in 0.3. A model from dpa or patch-guard needs none.
        norm: linf or l2. By default that of the method, or else linf.
        method: ibp for linf, or randomized-smoothing for l2. Without --eps, the model's own dpa or patch-guard.
        poisons: For dpa: how many training images may be added or removed. By default 1.
        min_robust: Exit with status 1 unless at least this share of the images is proved.
    """
    options = keywords(naming, reading, run)
    norm = norm or ("l2" if (method or "").strip().lower().startswith("randomized-smoothing") else "linf")
    threat = None if eps is None else one_threat(norm, eps)
    report = stockade.certify(model, data, threat, method=method, poisons=poisons, min_robust=min_robust, **options)
    return conclude(report, run)


@app.command(sort_key=4)
def train(
    *,
    data: Path,
    model: str | None = None,
    method: str | None = None,
    addons: Annotated[tuple[str, ...], Parameter(name="--with")] = (),
    eps: str | None = None,
    norm: str = "linf",
    test_data: Path | None = None,
    extra_data: Path | None = None,
    teacher: tuple[str, ...] = (),
    teacher_weights: str | None = None,
    teacher_mean: Annotated[str | None, Parameter(allow_leading_hyphen=True)] = None,
    teacher_std: str | None = None,
    resume: bool = False,
    recipe: RecipeOptions | None = None,
    naming: ModelOptions | None = None,
    reading: DataOptions | None = None,
    run: RunOptions | None = None,
) -> int:
    """Train a model, robustly if there is a budget, and audit it on held-out images.

    Args:
        data: As for audit.
        model: A built-in architecture, or any model to fine-tune. By default one is chosen.
        method: An objective from `stockade methods`, as in trades:beta=6 or dp-sgd:epsilon=3, or file.py:Class.
        addons: An add-on, model edit or mark, such as awp, cutmix, smooth-at or auto-mark. Repeatable.
        eps: The budget to harden against, as in 8/255.
        norm: linf or l2.
        test_data: Images for the closing audit. By default a tenth of the data, up to 1,000 images.
        extra_data: Further images, labelled or not, for self-training.
        teacher: A frozen model to distil, named as --model is. Repeatable for ensemble-at.
        teacher_weights: As --weights, for the teacher.
        teacher_mean: As --mean, for the teacher.
        teacher_std: As --std, for the teacher.
        resume: Go on from the checkpoint in --out. Give the same options as before.
    """
    require(run is not None and run.out is not None, "Give --out, the folder to save the model in.")
    threat = None if eps is None else one_threat(norm, eps)
    options = keywords(recipe, naming, reading, run)
    options.update(test_data=test_data, extra_data=extra_data, teacher=teacher, resume=resume)
    options.update(teacher_weights=teacher_weights, teacher_mean=teacher_mean, teacher_std=teacher_std)
    return conclude(stockade.train(model, data, threat, method=method, addons=addons, **options), run)


@app.command(sort_key=4.5)
def guard(
    *,
    model: str,
    data: Path,
    method: tuple[str, ...] = (),
    eps: str | None = None,
    norm: str = "linf",
    test_data: Path | None = None,
    extra_data: Path | None = None,
    false_alarms: float = 0.05,
    audited: int | None = None,
    minutes: float | None = None,
    outputs: Outputs | None = None,
    naming: ModelOptions | None = None,
    reading: DataOptions | None = None,
    run: RunOptions | None = None,
) -> int:
    """Put detectors, purifiers or defences against theft in front of a model.

    Args:
        model: As for audit.
        data: Clean, labelled images for the guards to learn from.
        method: A guard from `stockade methods`, as in jpeg:quality=75, or file.py:Class. Repeatable, input side first.
        eps: The budget to fit and audit at. By default 8/255, or 0.3 for small grey images.
        norm: linf or l2.
        test_data: Images that the model was not trained on, for thresholds and audit. By default part of --data.
        extra_data: For adaptive-misinformation and bodame: images of other things, like those that a thief may send.
        false_alarms: The share of clean images that each detector may reject.
        audited: Images in the closing audit: by default 200, 32 behind a slow guard, and 0 against theft.
        minutes: A limit on that audit.
        outputs: What the model returns, in place of the guess.
    """
    require(run is not None and run.out is not None, "Give --out, the folder to save the model in.")
    options = keywords(naming, reading, run)
    options.update(test_data=test_data, false_alarms=false_alarms, audited=audited, minutes=minutes, outputs=outputs)
    threat = None if eps is None else one_threat(norm, eps)
    return conclude(stockade.guard(model, data, threat, method=method, extra_data=extra_data, **options), run)
