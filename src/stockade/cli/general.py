"""The commands that span jobs."""

import json as json_module
from dataclasses import replace
from pathlib import Path

import stockade
from stockade.cli.app import app, conclude
from stockade.cli.options import (
    DataOptions,
    ModelOptions,
    Outputs,
    RunOptions,
    keywords,
    one_threat,
)
from stockade.core.errors import require
from stockade.core.progress import is_first_process
lazy from stockade.commands.listing import methods_as_markdown


@app.command(sort_key=0)
def checkup(
    *,
    model: str,
    data: Path,
    train_data: Path | None = None,
    eps: str | None = None,
    norm: str = "linf",
    min_robust: float | None = None,
    fail_on_backdoor: bool = False,
    minutes: float | None = None,
    outputs: Outputs | None = None,
    naming: ModelOptions | None = None,
    reading: DataOptions | None = None,
    run: RunOptions | None = None,
) -> int:
    """What can an attacker do to this model? All that applies, in one report.

    Args:
        model: A model folder, file.py:factory, torchvision/NAME, timm/NAME, or a Hugging Face name or folder.
        data: Clean images that it was not trained on: class folders, a CSV of paths and labels, Parquet or .npz.
        train_data: The images that it learned from, to screen them for poison and to measure the leak.
        eps: The audit's budget. By default 8/255, or 0.3 for small grey images.
        norm: linf, l2 or l1.
        min_robust: Exit with status 1 unless at least this share of the images survives the audit.
        fail_on_backdoor: Exit with status 1 unless the scan's verdict is clean.
        minutes: A limit on the whole. A part that does not fit is shown as unfinished.
        outputs: What the model returns, in place of the guess.
    """
    require(eps is not None or norm.lower() == "linf", f"With --norm {norm}, give --eps too.")
    threat, options = None if eps is None else one_threat(norm, eps), keywords(naming, reading, run)
    options.update(min_robust=min_robust, fail_on_backdoor=fail_on_backdoor, minutes=minutes, outputs=outputs)
    return conclude(stockade.checkup(model, data, threat, train_data=train_data, **options), run)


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
    return conclude(report, run)


@app.command(sort_key=6)
def demo(*, run: RunOptions | None = None) -> int:
    """Train, audit and harden a model on a small built-in sample, and give it a checkup."""
    run = run or RunOptions()
    run = replace(run, out=run.out or Path("runs/demo"))
    return conclude(stockade.demo(**keywords(run)), run)


@app.command(sort_key=7)
def methods(*, role: str | None = None, json: bool = False, markdown: bool = False) -> None:
    """What methods are there?

    Args:
        role: List only this role.
        json: Print JSON, with each method's whole description.
        markdown: Print the manual's method reference.
    """
    require(not (json and markdown), "Give --json or --markdown, not both.")
    if markdown:
        print(methods_as_markdown(role))
        return
    entries = stockade.methods(role)
    if json:
        print(json_module.dumps(entries, indent=2))
        return
    for entry in entries:
        print(f"{entry['id']:<30}{entry['role']:<20}{entry['summary']}")
        if entry["options"]:
            print(f"{'':<50}{', '.join(f'{name}={value}' for name, value in entry['options'].items())}")
