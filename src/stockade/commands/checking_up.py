"""`checkup`: every examination that the inputs allow, in one report."""

import math
import shlex
import time
import warnings
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, Unpack

import torch

from stockade.commands.auditing import audit
from stockade.commands.inputs import (
    ModelName,
    Naming,
    check_gate,
    check_options,
    check_seed,
    check_threat,
    describe,
    input_settings,
    listed,
    open_images,
    open_model,
    usual_threat,
)
from stockade.commands.leaking import leak
from stockade.commands.scanning import scan
from stockade.commands.screening import check_apart, root_of, screen
from stockade.commands.trainee import why_unchangeable
from stockade.core.borrowing import borrowed, choose_device, isolated
from stockade.core.errors import InputError, StockadeWarning, first_line, require
from stockade.core.guarded import Guarded
from stockade.core.numbers import format_eps
from stockade.core.outputs import OutputKind
from stockade.core.progress import Deadline, OutOfTime, cut_off
from stockade.core.ranks import require_one_process
from stockade.core.threats import Threat
from stockade.reports.checkup import CheckupReport
from stockade.reports.diagnoses import Diagnosis, Spelling, diagnose, unexamined
from stockade.reports.report import Report

# In running order, each with its weight in the time that is left. What one does not use passes to the next.
_SHARES = {"audit": 3, "scan": 4, "leak": 1, "screen": 2}


def checkup(
    model: ModelName,
    data: object,
    threat: Threat | None = None,
    *,
    train_data: object = None,
    min_robust: float | None = None,
    fail_on_backdoor: bool = False,
    minutes: float | None = None,
    outputs: OutputKind | None = None,
    seed: int = 0,
    device: str | torch.device | None = None,
    out: str | Path | None = None,
    force: bool = False,
    **naming: Unpack[Naming],
) -> CheckupReport:
    """Audit and scan a model and, given its training images, screen those and measure its leak.

    Args:
        data: Clean images that the model was not trained on. Without labels there is no audit.
        threat: By default Linf 8/255, or 0.3 for small grey images.
        train_data: The images that it learned from. `limit` and `first` do not apply to them.
        min_robust, fail_on_backdoor: The gates of `audit` and `scan`. `passed` needs each that is given.
        minutes: A limit on the whole. A part that does not fit is shown as unfinished.
    """
    started, deadline = time.perf_counter(), Deadline.after(minutes)
    require_one_process("checkup")
    check_options(naming, Naming)
    check_gate(min_robust)
    if threat is not None:
        check_threat(threat, ("linf", "l2", "l1"), "checkup")
    check_apart(out, data, train_data)
    CheckupReport.check_destination(out, force)
    seed, device = check_seed(seed), choose_device(device)

    # Read once, so that bad input is refused at the start, and no part decodes the images again.
    with isolated(seed, device):
        opened = open_model(model, naming)
        with borrowed(opened, device) as module:
            images = open_images(data, naming, seed, opened.card, module)
            whole: Naming = naming | {"limit": None, "first": None}
            learned = None if train_data is None else open_images(train_data, whole, seed, opened.card, module)
    require(min_robust is None or images.labels is not None, "--min-robust needs labels, and the data has none.")
    notes = [*opened.card.notes, *images.notes]
    if threat is None:
        threat = usual_threat(images)
        notes += [f"No --eps was given, so the audit took {threat}."] * (images.labels is not None)

    common: dict[str, Any] = {"seed": seed, "device": device}
    read: dict[str, Any] = common | {"outputs": outputs}
    root = root_of(train_data) if learned and learned.files else None
    jobs: dict[str, Callable[[float | None], Report]] = {
        "audit": lambda minutes: audit(opened, images, threat, min_robust=min_robust, minutes=minutes, **read),
        "scan": lambda minutes: scan(opened, images, fail_on_backdoor=fail_on_backdoor, minutes=minutes, **read),
        "leak": lambda _: leak(opened, learned, test_data=images, **common),
        "screen": lambda _: replace(screen(opened, learned, trusted=images, **read), root=root),
    }
    lacking = dict.fromkeys(["audit", "leak"] * (images.labels is None), "It needs labels for --data.")
    if learned is None:
        lacking |= dict.fromkeys(("leak", "screen"), "It needs the model's training images, as --train-data.")
    elif learned.labels is None:
        lacking["leak"] = "It needs labels for --train-data."

    spelling = replace(
        _spelling(model, data, train_data, threat, naming, outputs, out),
        trainable=not (isinstance(opened, Guarded) or why_unchangeable(opened)),
        data_labelled=images.labels is not None,
        train_data_labelled=learned is None or learned.labels is not None,
    )
    found = [unexamined(part, "skipped", why, spelling) for part, why in lacking.items()]
    reports: dict[str, Any] = dict.fromkeys(_SHARES)
    waiting = [part for part in _SHARES if part not in lacking]
    for number, part in enumerate(waiting):
        share = _SHARES[part] / sum(_SHARES[later] for later in waiting[number:])
        reports[part], diagnosis = _run(part, jobs[part], share * (deadline.at - time.monotonic()), spelling)
        found.append(diagnosis)

    settings = input_settings(model, opened, data, images, naming) | {"train_data": describe(train_data)}
    settings |= {"norm": threat.norm, "eps": threat.eps, "min_robust": min_robust, "fail_on_backdoor": fail_on_backdoor}
    settings |= {"minutes": minutes, "seed": seed, "device": str(device)}
    for report in filter(None, reports.values()):
        report.settings |= {name: settings[name] for name in ("model", "weights")}
    gated = ["audit"] * (min_robust is not None) + ["scan"] * fail_on_backdoor
    passed = all(reports[part] is not None and reports[part].passed for part in gated) if gated else None
    report = CheckupReport.of(found, settings=settings, notes=notes, passed=passed, **reports)
    return report.conclude(started, out, force)


def _run(
    part: str, job: Callable[[float | None], Report], seconds: float, spelling: Spelling
) -> tuple[Report | None, Diagnosis]:
    """No failure of one part, in the model or in stockade, keeps the others from running."""
    minutes = None if math.isinf(seconds) else max(seconds, 1e-3) / 60
    deadline = Deadline.after(minutes if part in ("leak", "screen") else None)  # the others stop by themselves
    try:
        with warnings.catch_warnings(action="ignore", category=StockadeWarning), cut_off(deadline):
            report = job(minutes)
    except Exception as error:
        if isinstance(error, OutOfTime) or deadline.passed:
            return None, unexamined(part, "unfinished", "Time ran out. Raise --minutes, or run it by itself.", spelling)
        cause = str(error) if isinstance(error, InputError) else f"It stopped with {first_line(error)}."
        return None, unexamined(part, "failed", cause, spelling)
    return report, diagnose(report, spelling)


def _spelling(
    model: ModelName,
    data: object,
    train_data: object,
    threat: Threat,
    naming: Naming,
    outputs: OutputKind | None,
    out: str | Path | None,
) -> Spelling:
    """What is held in memory has no name, so a word in capitals stands for it."""

    def word(value: object, stand_in: str) -> str:
        if not isinstance(value, str | Path):
            return stand_in
        text = str(Path(value).expanduser()) if str(value).startswith("~") else str(value)
        return shlex.quote(f"./{text}" if text.startswith("-") else text)

    def options(*names: str) -> str:
        words = []
        for name in names:
            value: Any = naming.get(name)
            if name in ("mean", "std", "size", "logits") and value is not None:
                parts = value.tolist() if hasattr(value, "tolist") else value
                words.append(f" --{name} {shlex.quote(','.join(map(str, listed(parts))))}")
            else:
                values = listed(value) if name == "guard" else [value] * (value is not None)
                words += [f" --{name} {word(one, name.upper())}" for one in values]
        return "".join(words)

    return Spelling(
        model=f"--model {word(model, 'MODEL')}{options('weights', 'mean', 'std', 'logits', 'guard')}",
        reading=options("classes", "size"),
        outputs=f" --outputs {outputs}" if outputs else "",
        data=word(data, "TEST-IMAGES"),
        train_data=word(train_data, "TRAINING-IMAGES"),
        threat=f"--eps {format_eps(threat.eps)}" + f" --norm {threat.norm}" * (threat.norm != "linf"),
        saved=lambda name: word(Path(out or "OUT", name), ""),
    )
