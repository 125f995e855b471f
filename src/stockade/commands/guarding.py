"""`guard`."""

import math
import time
import warnings
from collections.abc import Sequence
from dataclasses import replace
from numbers import Integral
from pathlib import Path
from typing import Any, Unpack

import torch

from stockade.commands.auditing import audit
from stockade.commands.holding_out import shuffled, split, without_copies
from stockade.commands.inputs import (
    ModelName,
    Naming,
    check_options,
    check_seed,
    check_threat,
    describe,
    frozen_copy,
    input_settings,
    listed,
    open_images,
    open_labelled,
    open_model,
    usual_threat,
    with_training_noise,
)
from stockade.commands.trainee import describing
from stockade.core import catalogue
from stockade.core.borrowing import choose_device, isolated
from stockade.core.errors import StockadeWarning, require
from stockade.core.guarded import Guarded
from stockade.core.images import Images
from stockade.core.outputs import OutputKind
from stockade.core.progress import Deadline
from stockade.core.ranks import require_one_process
from stockade.core.statistics import wilson_interval
from stockade.core.subject import Subject
from stockade.core.threats import Threat
from stockade.extraction.apmsa import Apmsa
from stockade.extraction.costs import Costs, is_against_theft
from stockade.files.folder import save_model
from stockade.guards.fitting import after, check_stack, fit_guard, is_calibrated, resolve_guard
from stockade.guards.lesson import Lesson
from stockade.reports.guarding import GuardReport
from stockade.reports.robustness import NEAR_CHANCE, percent
from stockade.reports.theft import honest_sentence

_DEFAULT = "mahalanobis"
_CHECKED, _CALIBRATING = 1000, 2000  # held-out images, at most
_MOST_VALUES = 2**26  # of the images to fit on, which are held in memory as floats


def guard(
    model: ModelName,
    data: object,
    threat: Threat | None = None,
    *,
    method: str | object | Sequence[object] | None = None,
    test_data: object = None,
    extra_data: object = None,
    false_alarms: float = 0.05,
    audited: int | None = None,
    minutes: float | None = None,
    outputs: OutputKind | None = None,
    seed: int = 0,
    device: str | torch.device | None = None,
    out: str | Path | None = None,
    force: bool = False,
    **naming: Unpack[Naming],
) -> GuardReport:
    """Put detectors, purifiers or defences against theft in front of a model. The result is `report.model`.

    Args:
        data: Clean, labelled images for the guards to learn from.
        threat: What they learn against and are audited at. By default Linf 8/255, or 0.3 for small grey images.
        method: A guard or several, input side first, by id or as objects. The default is "mahalanobis".
        test_data: Images that the model was not trained on, for thresholds and audit. By default part of `data`.
        extra_data: For adaptive-misinformation and bodame: images of other things, like those that a thief may send.
        false_alarms: The share of clean images that each detector may reject.
        audited: How many images the closing audit takes: by default 200, or 32 behind a slow guard, or none if
            all the guards are against theft. 0 skips it.
        minutes: A limit on that audit.
    """
    started, methods = time.perf_counter(), [resolve_guard(one) for one in listed(method) or [_DEFAULT]]
    check_guarding(methods, threat, false_alarms, audited)
    require(
        extra_data is None or any(hasattr(one, "takes_extra_data") for one in methods),
        "None of these guards uses --extra-data. Leave it out.",
    )
    against_theft = list(map(is_against_theft, methods))
    audited = 0 if audited is None and all(against_theft) else audited
    check_options(naming, Naming)
    Deadline.after(minutes)  # checks them
    require_one_process("guard")
    GuardReport.check_destination(out, force)
    seed, device = check_seed(seed), choose_device(device)

    with isolated(seed, device):
        opened = open_model(model, naming)
        require(
            not isinstance(opened, Guarded), "The model has guards already. Give the bare one, with all the guards."
        )
        bare = frozen_copy(opened, device)
        methods = [with_training_noise(one, bare) for one in methods]
        images = open_labelled(data, naming, seed, bare.card, bare)
        settings, bare = input_settings(model, opened, data, images, naming), describing(bare, images)
        given = (
            None
            if test_data is None
            else open_labelled(test_data, {"limit": _CHECKED + _CALIBRATING}, seed, bare.card, bare)
        )
        fitting, calibrating, checking, notes, doubts = _divided(images, given, methods, false_alarms, seed)
        if threat is None:
            threat = usual_threat(images)
            if audited != 0 or not all(against_theft):
                notes.append(f"No --eps was given, so the guards were fitted and audited at {threat}.")
        extra = None
        if extra_data is not None:
            extra = open_images(extra_data, {"limit": len(fitting)}, seed, replace(bare.card, class_names=None))

        subject = Subject.prepare(bare, checking, device, outputs=outputs)
        subject, guards = subject.bare or subject, []
        lesson = Lesson(bare, subject, fitting, subject.pipeline([], "tuned"), threat, seed, device, extra, calibrating)
        for one in methods:
            guards.append(fit_guard(one, lesson, calibrating, false_alarms))
            notes += [f"{catalogue.id_of(one)}: {note}" for note in lesson.notes]
            lesson = after(lesson, guards[-1])
        guarded = Guarded(bare.network, replace(bare.card, notes=()), bare.edits, guards, subject.judge.readout)
        slow = any(getattr(one, "slow", False) for one in methods)
        checked = checking[: _CHECKED // 4 if slow and not any(map(is_calibrated, methods)) else None]
        counts = _counts(guarded, subject, checked, device)
        costs = Costs.of(guarded, checked, device) if any(against_theft) else None
        learned = bare.card.history.get("data") == settings["data_sha256"] or counts["bare_correct"] >= 0.995 * len(
            checked
        )
        if len(calibrating) and given is None and learned:
            doubts.append(
                "The model may have been trained on these images. If so, new images will be flagged more often than "
                "was asked. Give others as --test-data."
            )

    closing, count = None, (32 if slow else 200) if audited is None else audited
    if count:
        with warnings.catch_warnings(action="ignore", category=StockadeWarning):
            closing = audit(guarded, checking[:count], threat, minutes=minutes, seed=seed, device=device)
        doubts += [warning for warning in closing.warnings if not warning.startswith(NEAR_CHANCE)]
    before, kept = (counts[name] / len(checked) for name in ("bare_correct", "clean_correct"))
    if kept < before - 0.1 - counts["rejected"] / len(checked) or before <= 1.5 / lesson.classes:
        doubts.append(
            f"Clean accuracy is {percent(before)} without the guards and {percent(kept)} with them. "
            "Check the model and the data, or give a learned guard more images and epochs."
        )
    settings |= {"method": list(map(catalogue.spell, methods)), "norm": threat.norm, "eps": threat.eps, "seed": seed}
    settings |= {"test_data": describe(test_data), "false_alarms": false_alarms, "device": str(device)}
    settings |= {"fitted_on": len(fitting), "calibrated_on": len(calibrating)}
    unaudited = (
        f"Behind its guards the model gets {percent(kept)} of {len(checked):,} images right. It was not audited."
    )
    finding, honest = closing.finding if closing else unaudited, costs.figures() if costs else None
    if honest:
        settings["extra_data"] = describe(extra_data)
        finding = honest_sentence(honest) + ("" if all(against_theft) and not closing else f" {finding}")
        if any(isinstance(one, Apmsa) for one in methods) and honest["unchanged"] > 0.05:
            doubts.append(
                f"apmsa gave the model's plain answer for {percent(honest['unchanged'])} of the images, as it does "
                "where it cannot reach the boundary. Raise its steps or rate, or add --method top-k after it."
            )
        notes.append("stockade steal measures what a thief can still get, and stockade serve runs any monitors.")
    report = GuardReport(
        command="guard",
        finding=finding,
        warnings=doubts,
        notes=[*opened.card.notes, *images.notes, *notes],
        settings=settings,
        images=len(checked),
        false_alarm_rate=counts["rejected"] / len(checked),
        false_alarm_interval=wilson_interval(counts["rejected"], len(checked)),
        audit=closing,
        honest=honest,
        costs=costs,
        model=guarded.cpu(),
        save_model=save_model,
        **counts,
    )
    return report.conclude(started, out, force)


def check_guarding(methods: Sequence[object], threat: Threat | None, false_alarms: float, audited: int | None) -> None:
    check_stack(methods)
    if threat is not None:
        check_threat(threat, ("linf", "l2"), "guard")
    require(
        0 < false_alarms <= 0.5,
        f"false-alarms is a share above 0 and up to 0.5, not {false_alarms}. For 5%, write 0.05.",
    )
    require(audited is None or (isinstance(audited, Integral) and audited >= 0), f"audited is a count, not {audited}.")


def _divided(
    images: Images, given: Images | None, methods: Sequence[object], false_alarms: float, seed: int
) -> tuple[Images, Images, Images, list[str], list[str]]:
    """Images to fit on, to set thresholds on and to check on, each in random order. Then notes and warnings."""
    learns = any(hasattr(one, "fit") for one in methods)
    calibrates = any(is_calibrated(one) or getattr(one, "needs_held_out", False) for one in methods)
    require(len(images) >= 8, f"guard needs at least 8 images, not {len(images)}.")
    if given is None:
        share = len(images) if not learns else len(images) // (2 if calibrates else 5)
        images, given = split(images, min(max(share, 2), _CHECKED + _CALIBRATING * calibrates), seed)
    notes, doubts = list[str](), list[str]()
    if learns:
        images, notes, doubts = without_copies(images, given, "guards'", most=0.5)
    held_out, images = (shuffled(part, seed) for part in (given, images if learns else given))
    count = min(len(held_out) * 2 // 3, _CALIBRATING) * calibrates
    least = math.ceil(1 / false_alarms)
    require(
        not calibrates or count >= least,
        f"A threshold for {false_alarms:g} false alarms needs {least:,} held-out images, and there are {count:,}. "
        "Give more images, or raise --false-alarms.",
    )
    if calibrates and (spread := 1.96 * math.sqrt(false_alarms * (1 - false_alarms) / count)) > 0.4 * false_alarms:
        doubts.append(f"With only {count:,} images to set it on, a false-alarm rate may be off by {spread:.1%}.")
    if len(images) > (most := max(_MOST_VALUES // math.prod(images.shape), 128)):
        notes += [f"The guards learned from {most:,} of the {len(images):,} images, to save memory."] * learns
    return images[:most], held_out[:count], held_out[count:][:_CHECKED], notes, doubts


def _counts(guarded: Guarded, bare: Subject, images: Images, device: torch.device) -> dict[str, Any]:
    totals = torch.zeros(3, dtype=torch.long)
    for chunk in images.chunks(2**20):
        assert chunk.labels is not None
        pixels = chunk.pixels(device)
        logits, rejected = (part.cpu() for part in guarded.answer(pixels))
        right = bare.judge.predict(pixels).cpu() == chunk.labels, (logits.argmax(1) == chunk.labels) & ~rejected
        totals += torch.stack([*right, rejected]).sum(1)
    return dict(zip(("bare_correct", "clean_correct", "rejected"), totals.tolist(), strict=True))
