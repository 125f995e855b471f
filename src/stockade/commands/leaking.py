"""`leak`."""

import functools
import itertools
import time
from dataclasses import replace
from pathlib import Path
from typing import Any, Unpack

import torch
lazy from scipy.stats import chi2_contingency

from stockade.commands.holding_out import distinct, shuffled, without_copies
from stockade.commands.inputs import (
    ModelName,
    Naming,
    check_options,
    check_seed,
    describe,
    frozen_copy,
    input_settings,
    open_labelled,
    open_model,
)
from stockade.commands.retraining import Retrainer, as_trained
from stockade.core import catalogue
from stockade.core.borrowing import choose_device, isolated
from stockade.core.errors import require
from stockade.core.images import Images
from stockade.core.ranks import require_one_process
from stockade.core.subject import count_outputs
from stockade.privacy.guarantee import claim_of
from stockade.privacy.membership import Inquiry, Leakage, LeakTest
from stockade.reports.leakage import LeakReport

_FEWEST = 20


def leak(
    model: ModelName,
    data: object,
    *,
    test_data: object = None,
    method: str | LeakTest | None = None,
    start: ModelName | None = None,
    seed: int = 0,
    device: str | torch.device | None = None,
    out: str | Path | None = None,
    force: bool = False,
    **naming: Unpack[Naming],
) -> LeakReport:
    """How much does a model give away about its training images?

    Args:
        data: The images that it learned from.
        test_data: Others from the same source, prepared the same way. By default those that `train` held out.
        method: A leak test, by id or as an object. The default is "loss-membership".
        start: For a method that retrains: the model that this one was fine-tuned from.
    """
    started, test = time.perf_counter(), catalogue.resolve(method or "loss-membership", "leak-test", LeakTest)
    require_one_process("leak")
    check_options(naming, Naming)
    LeakReport.check_destination(out, force)
    seed, device = check_seed(seed), choose_device(device)

    with isolated(seed, device):
        given = open_model(model, naming)
        opened, claim = frozen_copy(given, device), claim_of(given)
        images = open_labelled(data, naming, seed, opened.card, opened)
        classes = max(count_outputs(opened, images[:2].pixels(device)), 2)
        settings = input_settings(model, given, data, images, naming) | {"test_data": describe(test_data)}
        members, others, notes, doubts = as_trained(opened, images, settings["data_sha256"])
        if test_data is not None:
            reading: Any = {key: naming.get(key) for key in ("classes", "size")}
            others = open_labelled(test_data, reading, seed, opened.card, opened)
            require(others.shape == members.shape, "--test-data must have the shape of --data. Give --size.")
        require(others, "leak needs images that the model never saw. Give --test-data.")
        others, more, overlap = without_copies(distinct(others), members, "test", most=0.5, originals="members")
        require(not overlap, "Most of --test-data is in --data too. Give images that the model never saw.")
        notes += more
        require(min(len(members), len(others)) >= _FEWEST, f"leak needs {_FEWEST} members, and {_FEWEST} other images.")
        doubts += _doubts_on_classes(members, others, classes)

        retrainer, seeds = Retrainer(opened, start, classes, device, notes), itertools.count(seed + 1)
        inquiry = Inquiry(
            model=opened,
            members=shuffled(members, seed),
            others=shuffled(others, seed),
            classes=classes,
            objective=functools.cache(retrainer.objective),
            retrain=lambda some, objective: retrainer.train(some, objective, next(seeds)),
            delta=claim["delta"] if claim else 1e-5,
            device=device,
        )
        found = test.measure(inquiry)
        require(isinstance(found, Leakage), f"{catalogue.id_of(test)}.measure must return a Leakage.")

    if claim is None and "privacy" in opened.card.history:
        doubts.append("The model was changed after its private training, so its epsilon no longer holds.")
    settings |= {"method": catalogue.spell(test), "start": describe(start), "seed": seed, "device": str(device)}
    if any(guard.has("respond") and not guard.decides for guard in getattr(opened, "guards", ())):
        notes.append("Guards that change only the confidences were left out, so clients may learn less than this.")
    notes = [*opened.card.notes, *images.notes, *dict.fromkeys(notes)]
    report = LeakReport.of(found, claim, inquiry.delta, settings=settings, notes=notes)
    return replace(report, warnings=report.warnings + doubts).conclude(started, out, force)


def _doubts_on_classes(members: Images, others: Images, classes: int) -> list[str]:
    """Some classes are easier than others, so a test could tell the two sets apart by class alone."""
    counts = torch.stack(
        [one.labels.bincount(minlength=classes) for one in (members, others) if one.labels is not None]
    )
    gaps = (counts[0] / len(members) - counts[1] / len(others)).abs()
    if gaps.sum() < 0.1 or chi2_contingency(counts[:, counts.any(0)].numpy()).pvalue > 1e-3:
        return []
    worst = int(gaps.argmax())
    return [
        f"The classes are not equally common in the two sets: {members.class_name(worst)} has {counts[0, worst]:,} of "
        f"{len(members):,} members and {counts[1, worst]:,} of {len(others):,} other images. That can look like a "
        "leak, or hide one. Give --test-data with the same mix of classes."
    ]
