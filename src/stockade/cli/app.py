"""The commands."""

import json as json_module
import sys
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import App, Parameter

import stockade
from stockade.cli.options import (
    DataOptions,
    FederationOptions,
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
from stockade.core.numbers import format_eps
from stockade.core.progress import is_first_process

if TYPE_CHECKING:
    from stockade.reports.report import Report

app = App(
    name="stockade",
    help=stockade.__doc__,
    version=stockade.__version__,
    help_format="plaintext",
    default_parameter=Parameter(negative=()),
    suppress_keyboard_interrupt=False,
)


def _conclude(report: "Report", run: RunOptions | None) -> int:
    if not is_first_process():
        return 0  # torchrun would kill the first one before it had spoken
    print(report.finding)
    curve = getattr(report, "curve", [])
    for point in curve if len(curve) > 1 else []:
        print(f"  eps {format_eps(point['eps']):>8}: {point['robust_accuracy']:6.1%} ({point['robust_correct']:,})")
    found = [check["detail"] for check in getattr(report, "checks", []) if check["found"]]
    for note in report.notes + [detail for detail in found if detail not in report.warnings]:
        print(f"Note: {note}")
    for warning in report.warnings:
        print(f"Warning: {warning}", file=sys.stderr)
    if report.passed is not None:
        print(f"The gate {'passed' if report.passed else 'failed'}.")
    if run is not None and run.out is not None:
        print(f"Report: {run.out / 'report.html'}")
    return int(report.passed is False)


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
    return _conclude(stockade.audit(model, data, threats(norm, eps), method=method, **options), run)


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
    from stockade.commands.auditing import default_norm

    threat = one_threat(norm or default_norm(method), eps)
    options = keywords(naming, reading, search, run)
    return _conclude(stockade.attack(model, data, threat, method=method, addons=addons, target=target, **options), run)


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
    return _conclude(report, run)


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
        addons: An add-on or model edit, such as awp, cutmix or smooth-at. Repeatable.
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
    return _conclude(stockade.train(model, data, threat, method=method, addons=addons, **options), run)


@app.command(sort_key=4.5)
def guard(
    *,
    model: str,
    data: Path,
    method: tuple[str, ...] = (),
    eps: str | None = None,
    norm: str = "linf",
    test_data: Path | None = None,
    false_alarms: float = 0.05,
    audited: int | None = None,
    minutes: float | None = None,
    outputs: Outputs | None = None,
    naming: ModelOptions | None = None,
    reading: DataOptions | None = None,
    run: RunOptions | None = None,
) -> int:
    """Put detectors and purifiers in front of a model, and audit what they are worth.

    Args:
        model: As for audit.
        data: Clean, labelled images for the guards to learn from.
        method: A guard from `stockade methods`, as in jpeg:quality=75, or file.py:Class. Repeatable, input side first.
        eps: The budget to fit and audit at. By default 8/255, or 0.3 for small grey images.
        norm: linf or l2.
        test_data: Images that the model was not trained on, for thresholds and audit. By default part of --data.
        false_alarms: The share of clean images that each detector may reject.
        audited: Images in the closing audit: by default 200, or 32 behind a slow guard. 0 skips it.
        minutes: A limit on that audit.
        outputs: What the model returns, in place of the guess.
    """
    require(run is not None and run.out is not None, "Give --out, the folder to save the model in.")
    options = keywords(naming, reading, run)
    options.update(test_data=test_data, false_alarms=false_alarms, audited=audited, minutes=minutes, outputs=outputs)
    threat = None if eps is None else one_threat(norm, eps)
    return _conclude(stockade.guard(model, data, threat, method=method, **options), run)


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
        minutes: A limit on the search. With many classes, the default scan drops some early to fit it.
        outputs: What the model returns, in place of the guess.
        tune: Search on a faster copy of the model.
    """
    options = keywords(naming, reading, run)
    options.update(references=references, fail_on_backdoor=fail_on_backdoor, minutes=minutes, outputs=outputs)
    return _conclude(stockade.scan(model, data, method=method, encoder=encoder, tune=tune, **options), run)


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
    return _conclude(stockade.repair(model, data, method=method, encoder=encoder, outputs=outputs, **options), run)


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
    return _conclude(stockade.screen(model, data, method=method, **options), run)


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
    return _conclude(stockade.plant(model, data, method=method, **options), run)


@app.command(sort_key=4.85)
def leak(
    *,
    model: str,
    data: Path,
    test_data: Path | None = None,
    method: str | None = None,
    start: str | None = None,
    naming: ModelOptions | None = None,
    reading: DataOptions | None = None,
    run: RunOptions | None = None,
) -> int:
    """How much does the model give away about its training images?

    Args:
        model: As for audit.
        data: The images that it learned from.
        test_data: Others from the same source. By default those that train held out.
        method: loss-membership (the default); lira or canary-audit, which train again; or file.py:Class.
        start: For those two: the model that this one was fine-tuned from.
    """
    options = keywords(naming, reading, run)
    return _conclude(stockade.leak(model, data, test_data=test_data, method=method, start=start, **options), run)


@app.command(sort_key=4.9)
def federate(
    *,
    data: Path,
    model: str | None = None,
    method: str | None = None,
    addons: Annotated[tuple[str, ...], Parameter(name="--with")] = (),
    attack: str | None = None,
    test_data: Path | None = None,
    federation: FederationOptions | None = None,
    naming: ModelOptions | None = None,
    reading: DataOptions | None = None,
    run: RunOptions | None = None,
) -> int:
    """Simulate training across clients, some of them hostile.

    Args:
        data: As for audit. It is divided among the clients.
        model: A built-in architecture, or any model to go on with. By default small-cnn.
        method: An aggregator from `stockade methods`, as in krum:multi=true, or file.py:Class.
        addons: baffle, to let clients vote on each new model.
        attack: sybil-backdoor or model-replacement. Without one, all clients are honest.
        test_data: Images to measure each round on. By default a tenth of the data.
    """
    options = keywords(federation, naming, reading, run)
    options.update(addons=addons, attack=attack, test_data=test_data)
    return _conclude(stockade.federate(model, data, method=method, **options), run)


@app.command(sort_key=5)
def compare(
    experiment: Path,
    /,
    *,
    out: Path | None = None,
    method: tuple[str, ...] = (),
    data: Path | None = None,
    test_data: Path | None = None,
    trust: tuple[Path, ...] = (),
    seed: int | None = None,
    device: str | None = None,
    resume: bool = False,
    force: bool = False,
) -> int:
    """Train and audit the methods in a TOML file, and give one table. Run it again to go on after an interruption.

    Args:
        experiment: The TOML file.
        out: The folder for the report, the models and their checkpoints. By default runs/NAME, after the file.
        method: One more row, such as file.py:Class. Repeatable.
        data: In place of the file's.
        test_data: In place of the file's.
        trust: A Python file that the TOML file may name. Repeatable.
        seed: In place of the file's seeds.
        device: cpu, cuda or cuda:N. By default a GPU, if there is one.
        resume: Replace a finished table, and train only the rows that are new or changed.
        force: Train every row again.
    """
    run = RunOptions(out=out or Path("runs", experiment.stem), force=force, device=device)
    options = keywords(run)
    options.update(seed=seed, resume=resume)
    report = stockade.compare(experiment, method=method, data=data, test_data=test_data, trust=trust, **options)
    if is_first_process():
        print(report.to_markdown(), end="\n\n")
    return _conclude(report, run)


@app.command(sort_key=6)
def demo(*, run: RunOptions | None = None) -> int:
    """Train, audit, harden and audit again, on a small built-in sample."""
    run = run or RunOptions()
    run = replace(run, out=run.out or Path("runs/demo"))
    return _conclude(stockade.demo(**keywords(run)), run)


@app.command(sort_key=7)
def methods(*, role: str | None = None, json: bool = False) -> None:
    """What methods are there?

    Args:
        role: List only this role.
        json: Print JSON, with each method's whole description.
    """
    entries = stockade.methods(role)
    if json:
        print(json_module.dumps(entries, indent=2))
        return
    for entry in entries:
        print(f"{entry['id']:<30}{entry['role']:<16}{entry['summary']}")
        if entry["options"]:
            print(f"{'':<46}{', '.join(f'{name}={value}' for name, value in entry['options'].items())}")
