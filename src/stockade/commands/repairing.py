"""`repair`."""

import functools
import time
from dataclasses import replace
from pathlib import Path
from typing import Unpack

import torch
import torch.nn.functional as F

from stockade.backdoors.encoders.adapter import features_of
from stockade.backdoors.encoders.scanners import EncoderScan
from stockade.backdoors.finding import Finding
from stockade.backdoors.patient import Patient, Repair
from stockade.backdoors.scanners.default import AutoScan
from stockade.backdoors.suspect import answers, correct
from stockade.backdoors.trigger import successes
from stockade.commands.holding_out import shuffled, without_copies
from stockade.commands.inputs import ModelName, Naming, check_options, check_seed, describe, open_images
from stockade.commands.scanning import scan_report
from stockade.commands.suspects import Opened, as_suspect, choose_method, examined, open_suspect
from stockade.commands.trainee import check_changeable, describing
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
    encoder: bool = False,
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
        encoder: Repair the model's features, by default with "encoder-repair". As for `scan`, it may be implied.
        test_data: Images to report accuracy on. By default a fifth of `data` is held out.
        rescan: Whether to scan the result.
        fail_on_backdoor: Make `passed` false unless that scan's verdict is clean, and accuracy was kept.
        minutes: A limit on the whole. Each scan gets up to a third of it.
    """
    started, deadline = time.perf_counter(), Deadline.after(minutes)
    default = "clp" if data is None else "auto-repair"
    chosen, encoder = choose_method(method, "repair", Repair, model, naming, encoder, default)
    require(
        data is not None or not getattr(chosen, "needs_data", True),
        f"{catalogue.id_of(chosen)} needs clean images. Give --data{'' if encoder else ', or use clp'}.",
    )
    rescan = rescan and data is not None
    require(rescan or not fail_on_backdoor, "--fail-on-backdoor needs the closing scan, and so --data.")
    check_options(naming, Naming)
    RepairReport.check_destination(out, force)
    seed, device = check_seed(seed), choose_device(device)

    with isolated(seed, device):
        opened = open_suspect(model, data, naming, seed, device, outputs, most=_MOST_IMAGES, encoder=encoder)
        require(not opened.doubts, " ".join(opened.doubts))
        images, watched, held_out, unlearned, labelled, notes = _divided(opened, test_data)
        share = None if minutes is None else minutes / 3

        def scanned(other: Model | None = None) -> Finding:
            suspect = as_suspect(opened, Deadline.after(share), images if other is None else unlearned, other)
            reseed(seed, device)
            return examined(EncoderScan() if encoder else AutoScan(), suspect)

        before = functools.cache(scanned)
        patient = patient_of(opened, images, watched, Deadline(deadline.at - 60 * (share or 0) * rescan))
        patient = replace(patient, scan=before)
        repaired = restored(chosen.repair(patient), opened)
        late = patient.deadline.passed
        after = scanned(repaired) if rescan else None

        logits = [Classifier(with_logits(one, patient.probe), patient.batch_size) for one in (opened.model, repaired)]
        right = [correct(one, held_out, device) for one in logits] if held_out and not encoder else []
        right = _neighbours_kept(logits, held_out, device) if encoder else right
        found = before() if before.cache_info().currsize else None
        recovered = (
            [one for one in found.triggers if held_out and not encoder]
            if found and found.verdict == "backdoored"
            else []
        )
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
        "neighbours" if encoder else "accuracy" if labelled else "agreement",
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
    report.notes += ["The features have changed, so fit any head again."] * encoder
    report.passed = report.verdict == "clean" and not (late or report.harmed) if fail_on_backdoor else None
    return report.conclude(started, out, force)


def _neighbours_kept(encoders: list[Classifier], images: Images, device: torch.device) -> list[torch.Tensor]:
    """Whether each image's nearest neighbour by the first encoder is among its nearest hundredth, by each."""
    near = []
    for encoder in encoders:
        unit = F.normalize(features_of(encoder, images[:_MOST_HELD_OUT], device))
        near.append((unit @ unit.T).fill_diagonal_(-2).cpu())
    nearest = near[0].argmax(1, keepdim=True)
    return [(one > one.gather(1, nearest)).sum(1) <= max(len(one) // 100, 1) for one in near]


def patient_of(opened: Opened, images: Images, watched: Images, deadline: Deadline) -> Patient:
    check_changeable(opened.model)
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
        counted = None if opened.is_encoder else opened.model
        held_out = open_images(test_data, {"limit": 5 * _MOST_HELD_OUT}, opened.seed, card, counted)
        if not (labelled := held_out.labels is not None):
            held_out = replace(held_out, labels=answers(opened.subject.tuned, held_out, opened.device))
        images, notes, doubts = without_copies(images, held_out, "trusted", most=0.5)
        require(not doubts, "Most of --data is in --test-data too. Leave --test-data out, or give other images.")
    count = min(len(images) // 5, _MOST_HELD_OUT)
    unlearned = opened.images[: len(held_out) + count] if test_data is None else max(held_out, images[:count], key=len)
    return images[count:], images[:count], held_out, shuffled(unlearned, opened.seed), labelled, notes
