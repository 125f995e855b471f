"""`repair`."""

import functools
import time
from dataclasses import replace
from pathlib import Path
from typing import Unpack

import torch

from stockade.backdoors.finding import Finding
from stockade.backdoors.patient import Patient, Repair
from stockade.backdoors.scanners.default import AutoScan
from stockade.backdoors.suspect import answers, correct
from stockade.backdoors.trigger import successes
from stockade.commands.holding_out import shuffled, without_copies
from stockade.commands.inputs import ModelName, Naming, check_options, check_seed, describe, open_images
from stockade.commands.scanning import scan_report
from stockade.commands.suspects import Opened, as_suspect, examined, open_suspect
from stockade.commands.trainee import describing
from stockade.core import catalogue
from stockade.core.borrowing import choose_device, isolated, reseed
from stockade.core.classifier import Classifier
from stockade.core.errors import require
from stockade.core.images import Images
from stockade.core.model import Model
from stockade.core.outputs import OutputKind
from stockade.core.progress import Deadline
from stockade.files.folder import save_model
from stockade.reports.backdoors import RepairReport
from stockade.training.job import with_logits

_MOST_IMAGES, _FEWEST_IMAGES = 20_000, 50
_MOST_HELD_OUT = 2000


def repair(
    model: ModelName,
    data: object = None,
    *,
    method: str | Repair | None = None,
    test_data: object = None,
    rescan: bool = True,
    fail_on_backdoor: bool = False,
    minutes: float | None = None,
    outputs: OutputKind | None = None,
    seed: int = 0,
    device: str | torch.device | None = None,
    out: str | Path | None = None,
    force: bool = False,
    **naming: Unpack[Naming],
) -> RepairReport:
    """Remove a backdoor from a copy of a model, and scan that again. The result is `report.model`.

    Args:
        data: Clean images that you trust, labelled or not.
        method: A repair, by id or as an object. The default is "auto-repair", or "clp" without data.
        test_data: Images to report accuracy on. By default a fifth of `data` is held out.
        rescan: Whether to scan the result.
        fail_on_backdoor: Make `passed` false unless that scan's verdict is clean, and accuracy was kept.
        minutes: A limit on the whole. Each scan gets up to a third of it.
    """
    started, deadline = time.perf_counter(), Deadline.after(minutes)
    chosen = catalogue.resolve(method or ("clp" if data is None else "auto-repair"), "repair", Repair)
    require(
        data is not None or not getattr(chosen, "needs_data", True),
        f"{catalogue.id_of(chosen)} needs clean images. Give --data, or use clp.",
    )
    rescan = rescan and data is not None
    require(rescan or not fail_on_backdoor, "--fail-on-backdoor needs the closing scan, and so --data.")
    check_options(naming, Naming)
    RepairReport.check_destination(out, force)
    seed, device = check_seed(seed), choose_device(device)

    with isolated(seed, device):
        opened = open_suspect(model, data, naming, seed, device, outputs, most=_MOST_IMAGES)
        require(not opened.doubts, " ".join(opened.doubts))
        images, watched, held_out, unlearned, labelled, notes = _divided(opened, test_data)
        share = None if minutes is None else minutes / 3

        def scanned(other: Model | None = None) -> Finding:
            suspect = as_suspect(opened, Deadline.after(share), images if other is None else unlearned, other)
            reseed(seed, device)
            return examined(AutoScan(), suspect)

        before = functools.cache(scanned)
        patient = patient_of(opened, images, watched, Deadline(deadline.at - 60 * (share or 0) * rescan))
        patient = replace(patient, scan=before)
        repaired = restored(chosen.repair(patient), opened)
        late = patient.deadline.passed
        after = scanned(repaired) if rescan else None

        logits = [Classifier(with_logits(one, patient.probe), patient.batch_size) for one in (opened.model, repaired)]
        right = [correct(one, held_out, device) for one in logits] if held_out else []
        found = before() if before.cache_info().currsize else None
        recovered = [one for one in found.triggers if held_out] if found and found.verdict == "backdoored" else []
        tried = [[successes(one, held_out, old.trigger, old.aim, device) for one in logits] for old in recovered]

    settings = opened.settings | {
        "method": catalogue.spell(chosen),
        "test_data": describe(test_data),
        "minutes": minutes,
    }
    history = {"repair": settings["method"], "repaired_from": settings["weights_sha256"], "seed": seed}
    repaired.card = replace(repaired.card, history={**repaired.card.history, **history}, notes=())
    example = images[:1].pixels()[0] if images else None
    report = RepairReport.of(
        right,
        labelled,
        None if found is None else scan_report(found, opened, example),
        None if after is None else scan_report(after, opened, example),
        [
            {"kind": old.kind, "before": a[0], "after": b[0], "images": a[1]}
            for old, (a, b) in zip(recovered, tried, strict=True)
        ],
        model=repaired.cpu(),
        save_model=save_model,
        settings=settings,
        notes=opened.notes + notes + patient.notes,
    )
    report.warnings += ["Time ran out before the repair was done. Raise --minutes."] * late
    report.warnings += ["The saved model has no guards. Run guard on it again."] * opened.guarded
    report.passed = report.verdict == "clean" and not (late or report.harmed) if fail_on_backdoor else None
    return report.conclude(started, out, force)


def patient_of(opened: Opened, images: Images, watched: Images, deadline: Deadline) -> Patient:
    require(
        not any(isinstance(layer, torch.jit.ScriptModule) for layer in opened.model.modules()),
        "A TorchScript model cannot be changed. Give its Python class and its weights.",
    )
    probe = images[:8].pixels(opened.device) if images else torch.rand(8, *images.shape, device=opened.device)
    return Patient(
        model=with_logits(opened.model, probe, opened.subject.judge.readout),
        images=images,
        watched=watched,
        probe=probe[:2],
        suspect=as_suspect(opened, Deadline(), images),
        classes=opened.classes,
        batch_size=opened.subject.original.batch_size,
        seed=opened.seed,
        device=opened.device,
        deadline=deadline,
    )


def restored(changed: Model, opened: Opened) -> Model:
    """The changed weights in a model that ends as the user's does."""
    require(isinstance(changed, Model), "A repair must return the model that it changed.")
    model = Model(changed.network, opened.model.card, changed.edits[: len(opened.model.edits)])
    return describing(model.eval().requires_grad_(), opened.images)


def _divided(opened: Opened, test_data: object) -> tuple[Images, Images, Images, Images, bool, list[str]]:
    """Images to learn from, to choose settings on, to report on, and for the closing scan, which are never the first.

    Then whether those to report on have true labels, and notes.
    """
    images, labelled, notes = opened.images, opened.labelled, list[str]()
    require(not 0 < len(images) < _FEWEST_IMAGES, f"A repair needs {_FEWEST_IMAGES} images, and got {len(images)}.")
    if test_data is None:
        count = min(len(images) // 5, _MOST_HELD_OUT)
        images, held_out = images[count:], images[:count]
    else:
        card = describing(opened.model, images).card
        held_out = open_images(test_data, {"limit": 5 * _MOST_HELD_OUT}, opened.seed, card, opened.model)
        if not (labelled := held_out.labels is not None):
            held_out = replace(held_out, labels=answers(opened.subject.tuned, held_out, opened.device))
        images, notes, doubts = without_copies(images, held_out, "trusted", most=0.5)
        require(not doubts, "Most of --data is in --test-data too. Leave --test-data out, or give other images.")
    count = min(len(images) // 5, _MOST_HELD_OUT)
    unlearned = opened.images[: len(held_out) + count] if test_data is None else max(held_out, images[:count], key=len)
    return images[count:], images[:count], held_out, shuffled(unlearned, opened.seed), labelled, notes
