"""`mark`, and the marking at the end of `train`."""

import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Unpack

import torch
from torch import Tensor

from stockade.backdoors.suspect import correct
from stockade.commands.holding_out import distinct, shuffled
from stockade.commands.inputs import (
    ModelName,
    Naming,
    check_options,
    check_seed,
    check_threat,
    describe,
    frozen_copy,
    input_settings,
    open_images,
    open_model,
)
from stockade.commands.owners import accuracy_of, accused, divided, owner_of
from stockade.commands.trainee import describing
from stockade.core import catalogue
from stockade.core.borrowing import choose_device, isolated
from stockade.core.errors import InputError, require
from stockade.core.guarded import Guarded
from stockade.core.keys import Key
from stockade.core.model import Model
from stockade.core.ranks import require_one_process
from stockade.core.subject import Subject
from stockade.core.threats import Linf, Threat, threat_named
from stockade.extraction.dawn import Dawn
from stockade.extraction.oracle import Oracle
from stockade.files.folder import save_model
from stockade.files.keys import KEY_FILE, read_key, write_key
from stockade.guards.fitting import fit_guard
from stockade.guards.lesson import Lesson
from stockade.ownership.commitment import commitment_to
from stockade.ownership.evidence import Evidence
from stockade.ownership.roles import MARKS, Made, Mark, Owner, Secret
from stockade.reports.ownership import MarkReport
from stockade.reports.robustness import percent
from stockade.training.course import Course
from stockade.training.job import with_logits

_TOO_LATE = (
    "Copies taken before now do not carry this watermark. They can only be fingerprinted: run mark --method ipguard "
    "on the unmarked model."
)
_AUDIT_AGAIN = "Audit the marked model again."
_NEEDS_REFERENCES = (
    "This method has no null hypothesis that reaches p = 1e-6, so verify can rank a suspect but never says copy."
)


def mark(
    model: ModelName,
    data: object,
    threat: Threat | None = None,
    *,
    method: str | Mark | None = None,
    owner: str = "",
    test_data: object = None,
    seed: int = 0,
    device: str | torch.device | None = None,
    out: str | Path | None = None,
    force: bool = False,
    **naming: Unpack[Naming],
) -> MarkReport:
    """Mark a copy of a trained model. The results are `report.model`, `report.key` and `report.commitment`.

    Args:
        data: Images like those that it learned from, labelled or not.
        threat: What the model is robust to, and should stay so. By default that which `train` recorded.
        method: A watermark, a fingerprint or "dawn", by id or as an object. The default is "auto-mark".
        owner: Your name, for the commitment.
        test_data: Images to report accuracy on. By default a tenth of `data` is held out.
        seed: It drives training. The key comes from the operating system.
    """
    started, chosen = time.perf_counter(), resolve_mark(method or "auto-mark")
    require(isinstance(owner, str) and owner.isprintable(), f"The owner is a line of text, not {owner!r}.")
    threat = None if threat is None else check_threat(threat, ("linf", "l2"), "mark")
    check_options(naming, Naming)
    require_one_process("mark")
    MarkReport.check_destination(out, force)
    seed, device = check_seed(seed), choose_device(device)

    with isolated(seed, device):
        given = open_model(model, naming)
        require(not isinstance(given, Guarded), "The model has guards. Mark the bare one, and then guard the result.")
        bare = frozen_copy(given, device)
        images = open_images(data, naming, seed, bare.card, bare)
        settings, bare = input_settings(model, given, data, images, naming), describing(bare, images)
        holder = owner_of(bare, shuffled(distinct(images), seed), seed, device, threat or trained_against(bare))
        holder, held_out, labelled = divided(holder, bare, test_data)
        marking = make_mark(chosen, bare, holder, owner)
        models = (holder.view(with_logits(one, holder.probe)) for one in (bare, marking.model))
        before, after = (correct(one, held_out, device).double().mean().item() for one in models)
        if isinstance(chosen, Dawn):  # its wrong answers are given only to clients
            after = accuracy_of(Oracle.of(marking.model, device), held_out)

    name, measure, own = catalogue.id_of(chosen), "accuracy" if labelled else "agreement", marking.own
    finding = f"The model is fingerprinted by {name}, and unchanged."
    if marking.model.digest() != settings["weights_sha256"]:
        finding = f"The model is marked by {name}. Its {measure} went from {percent(before)} to {percent(after)}"
        finding += f" on {len(held_out):,} images."
    costly = f"The mark cost {100 * (before - after):.1f} points of accuracy. Give more images, or a lower rate=."
    seen = "The accuracies are of images from --data, which the model may know. Give new ones as --test-data."
    settings |= {"method": catalogue.spell(chosen), "owner": owner, "test_data": describe(test_data), "seed": seed}
    settings |= {"norm": holder.threat and holder.threat.norm, "eps": holder.threat and holder.threat.eps}
    report = MarkReport(
        command="mark",
        finding=finding,
        warnings=marking.doubts + [costly] * (labelled and test_data is not None and before - after > 0.01 + 1e-9),
        notes=[*given.card.notes, *images.notes, *marking.notes, *[seen] * (labelled and test_data is None)],
        settings=settings | {"device": str(device)},
        commitment=commitment_to(marking.secret),
        marked_sha256=marking.secret.weights_sha256,
        images=len(held_out),
        measure=measure,
        accuracy_before=before,
        accuracy_after=after,
        statistic=own.statistic if own else None,
        value=own.value if own else None,
        p_value=own.p_value if own else None,
        model=marking.model.cpu(),
        key=marking.secret,
        save_model=save_model,
        write_key=write_key,
    )
    report.warnings += [costly] * (labelled and test_data is None and before - after > 0.05)
    return report.conclude(started, out, force)


def resolve_mark(method: object) -> Any:
    name = method.partition(":")[0].strip().lower() if isinstance(method, str) else catalogue.id_of(method)
    require(
        name != "output-watermark",
        "output-watermark is for image-to-image models, in Python: stockade.ownership.outputs.OutputWatermark.",
    )
    if name == "dawn":
        return catalogue.resolve(method, "extraction-defence", Dawn)
    return catalogue.resolve(method, MARKS, Mark)


def marks_among(addons: Sequence[object]) -> tuple[Any, list[object]]:
    """The one mark that `train --with` names, if any, and the other add-ons."""

    def is_mark(addon: object) -> bool:
        if isinstance(addon, str):
            return addon.partition(":")[0].strip().lower() in catalogue.ids(MARKS)
        return isinstance(addon, Mark)

    marks = [resolve_mark(addon) for addon in addons if is_mark(addon)]
    require(len(marks) <= 1, "train takes one mark. Add others to its model with stockade mark.")
    return next(iter(marks), None), [addon for addon in addons if not is_mark(addon)]


def trained_against(model: Model) -> Threat | None:
    history = model.card.history
    threat = history.get("threat") if str(history.get("method")).partition(":")[0] != "standard" else None
    if not isinstance(threat, dict) or threat.get("norm") not in ("linf", "l2"):
        return None
    return threat_named(threat["norm"], str(threat.get("eps")))


@dataclass(frozen=True, eq=False)
class Marking:
    model: Model
    secret: Secret
    own: Evidence | None  # what verify finds on the marked model
    notes: list[str]
    doubts: list[str]


def make_mark(method: Any, bare: Model, owner: Owner, name: str = "", key: Key | None = None) -> Marking:
    """`bare` is the model as its user knows it, whose logits the owner's gives."""
    if isinstance(method, Dawn):
        return _with_dawn(method, bare, owner, name)
    key = key or Key.fresh()
    made, model, notes = method.make(owner, key), bare, list[str]()
    require(isinstance(made, Made), f"{catalogue.id_of(method)}.make must return a stockade.ownership.roles.Made.")
    if made.model is not None:
        # The folder is for release, so it does not tell a thief which mark to look for.
        model = Model(made.model.network, replace(bare.card, notes=()), made.model.edits[: len(bare.edits)])
        notes.append(_TOO_LATE)
        if owner.threat is not None:
            notes.append(f"The mark was taught under attack at {owner.threat}. {_AUDIT_AGAIN}")
        if "privacy" in bare.card.history:
            notes.append("The weights have changed, so the epsilon of private training no longer holds.")
    model = model.eval().requires_grad_()
    hashes: dict[str, Any] = {"weights_sha256": model.digest(), "unmarked_sha256": bare.digest()}
    secret = replace(Secret.of(method, key, owner, made), owner=name, **hashes)

    own = method.verify(accused(model, owner.device), secret)
    require(isinstance(own, Evidence), f"{catalogue.id_of(method)}.verify must return an Evidence.")
    keyed = own.null == "keyed-binomial"
    weak = f"Even the marked model is not found to be a copy, at p = {own.p_value or 1:.2g}."
    weak += " Raise steps=, or the number of triggers or bits."
    notes += [_NEEDS_REFERENCES] * (not keyed) + [_advice(secret)]
    return Marking(model, secret, own, owner.notes + notes, [weak] * (keyed and own.verdict != "copy"))


def mark_trained(method: Any, model: Model, course: Course, resumed: str | Path | None) -> Marking:
    """The last part of `train --with MARK`. It changes `model` in place, on every rank.

    No key exists until it is saved with the model, so a run may be killed at any point. Resuming a finished run
    takes up its key again.
    """

    def work() -> tuple[dict[str, Tensor], Secret, list[str], list[str]]:
        with isolated(course.seed, course.device):
            bare, key = frozen_copy(model, course.device), None
            if resumed is not None and (path := Path(resumed).expanduser() / KEY_FILE).is_file():
                with suppress(InputError):  # any other key is set aside on saving
                    earlier = read_key(path, None if catalogue.id_of(method) in catalogue.CATALOGUE else method)
                    key = earlier.key if (earlier.unmarked_sha256, earlier.method) == (bare.digest(), method) else None
            owner = owner_of(bare, course.images, course.seed, course.device, course.threat)
            done = make_mark(method, bare, owner, key=key)
        notes = [note for note in done.notes if note != _TOO_LATE and not note.endswith(_AUDIT_AGAIN)]
        return done.model.cpu().state_dict(), done.secret, notes, done.doubts

    weights, secret, notes, doubts = course.ranks.once(work)
    model.load_state_dict(weights)
    if course.store.folder and secret.weights_sha256 != secret.unmarked_sha256:
        notes.append("The checkpoint folder holds the weights from before marking. Keep it private, or delete it.")
    return Marking(model, secret, None, notes, doubts)


def _with_dawn(method: Dawn, bare: Model, owner: Owner, name: str) -> Marking:
    subject = Subject.prepare(bare, owner.images, owner.device, tuning=False)
    subject = subject.bare or subject
    lesson = Lesson(bare, subject, owner.images, subject.pipeline([], "tuned"), Linf(0), owner.seed, owner.device)
    guard = fit_guard(method, lesson, owner.images[:0], 0.05)
    model = Guarded(bare.network, replace(bare.card, notes=()), bare.edits, [guard], subject.judge.readout).eval()
    secret = replace(dawn_secret(model, owner.images.shape), owner=name)
    serving = "dawn marks answers and not weights: run stockade serve with --state, and give verify that folder."
    return Marking(model, secret, None, [*owner.notes, *lesson.notes, serving, _TOO_LATE, _advice(secret)], [])


def dawn_secret(model: Guarded, shape: tuple[int, ...]) -> Secret:
    guard = next(one for one in model.guards if isinstance(one.method, Dawn))
    hashes: dict[str, Any] = {"weights_sha256": model.digest(), "unmarked_sha256": model.unguarded().digest()}
    return Secret(
        method=guard.method, key=Key.of(guard.state.key), shape=shape, classes=model.readout.classes, **hashes
    )


def _advice(secret: Secret) -> str:
    return f"Keep the key private. Before any release, publish this with a date: {commitment_to(secret)}"
