"""`audit` and `attack`."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Unpack

import torch
from torch import Tensor

from stockade import zoo
from stockade.attacks.addons import AttackAddon
from stockade.auditing import findings
from stockade.auditing.adaptive import Adaptive
from stockade.auditing.autoattack import AutoAttack
from stockade.auditing.cam import Cam
from stockade.auditing.guard_figures import guard_figures
from stockade.auditing.search import Case, Search
from stockade.auditing.single import run_attack
from stockade.commands.examination import Examination, Options, examine
from stockade.commands.inputs import ModelName, check_gate, check_threat, class_index, describe, listed
from stockade.core import catalogue
from stockade.core.borrowing import borrowed
from stockade.core.errors import require
from stockade.core.images import Images
from stockade.core.outputs import Forward
from stockade.core.problem import Attack
from stockade.core.progress import Deadline
from stockade.core.subject import Subject
from stockade.core.threats import Threat, threat_named
from stockade.files.models import load
from stockade.reports.robustness import RobustnessReport, ignoring_figures, percent
from stockade.training.course import Course
from stockade.training.loop import fit
from stockade.training.objectives.one_step import Standard
from stockade.training.recipe import Recipe

_NORMS = ("linf", "l2", "l1")


def audit(
    model: ModelName,
    data: object,
    threat: Threat | Sequence[Threat],
    *,
    method: str | Search | None = None,
    min_robust: float | None = None,
    transfer_from: Sequence[ModelName] = (),
    addons: Sequence[str | Cam] = (),
    seed: int = 0,
    device: str | torch.device | None = None,
    **options: Unpack[Options],
) -> RobustnessReport:
    """How many images survive the strongest attack within this budget?

    Args:
        model: A module that takes NCHW pixels in [0, 1], or any name that `stockade.load` takes.
        data: `(images, labels)`, a Dataset, a DataLoader or a path.
        threat: Such as `Linf(8 / 255)`. Several of one norm give the accuracy curve.
        method: "adaptive" (the default) or "autoattack".
        min_robust: Sets `report.passed`: whether the search finished and left at least this share right.
        transfer_from: Other models for the same classes, whose gradients are tried too.
        addons: "cam" shows in the report where the model looks.
        **options: weights, mean, std, logits, outputs, classes, size, limit, first, batch_size, tune, minutes,
            png, out and force, as on the command line.
    """
    searcher = catalogue.resolve(method or "adaptive", "audit", Search)
    cams = [catalogue.resolve(addon, "report-addon", Cam) for addon in listed(addons)]
    given = threat if isinstance(threat, list | tuple) and threat else [threat]
    threats = sorted({check_threat(one, _NORMS, "audit") for one in given}, key=lambda one: -one.eps)
    require(len({one.norm for one in threats}) == 1, "A curve needs one norm. Audit each norm on its own.")
    check_gate(min_robust)
    adaptive, standard = isinstance(searcher, Adaptive), isinstance(searcher, AutoAttack)
    transfer_from = listed(transfer_from)
    require(not (standard and transfer_from), "autoattack is a fixed ensemble. Leave out --transfer-from.")

    with examine(model, data, seed, device, options) as examination, ExitStack() as stack:
        sources = [_transfer_source(name, examination, stack) for name in transfer_from]
        imitate = partial(_imitate, classes=examination.subject.judge.readout.classes, seed=examination.seed)

        def search(case: Case) -> None:
            case.transfer_sources, case.imitate = sources, imitate
            searcher.search(case)

        report, log = examination.run(threats, search, None, cam=next(iter(cams), None))
        if examination.subject.guards:
            unhurried = examination.subject.until(Deadline())
            report.guards = guard_figures(unhurried, report.tally, examination.device, examination.seed)

    subject = examination.subject
    report.settings |= {"method": catalogue.spell(searcher), "transfer_from": list(map(describe, transfer_from))}
    report.not_tried = findings.not_tried(threats[0])
    signs, classes, searched = log.signs, subject.judge.readout.classes, report.finished and bool(log.stages)
    survivors = report.curve[0]["robust_correct"] if threats[-1].eps else report.robust_correct
    if relabels := any(guard.has("respond") for guard in subject.guards):
        report.warnings.append(
            "A guard changes some labels on purpose. An attacker with many queries can look for those, and this "
            "search did not, so the figure may be too high and passes no gate. Audit the bare model."
        )
    if subject.guards and not adaptive:
        report.warnings.append("This method does not know the model's guards, so the figure may be far too high.")
    elif subject.guards and report.guards and report.finished:
        report.guards |= ignoring_figures(report, signs.broken_ignoring_guards)
        report.finding += f" An attack that ignores its guards leaves {percent(report.guards['ignoring_accuracy'])}."
        report.not_tried += findings.beyond_the_siege(signs)
    if adaptive and searched:
        report.checks += findings.adaptive_checks(signs)
        report.warnings += findings.adaptive_warnings(signs, survivors)
        report.not_tried += findings.skipped_by_adaptive(signs, classes) if survivors and not subject.guards else []
    if standard and searched and not (subject.judge.random or subject.guards):
        report.checks += (checks := findings.autoattack_checks(signs, report.images))
        report.warnings += [str(check["detail"]) for check in checks if check["found"]]
        report.comparable_with_robustbench = classes >= 4
    if min_robust is not None:
        trusted = report.finished and not findings.is_groundless(signs, survivors) and (adaptive or not subject.guards)
        report.min_robust, report.passed = (
            float(min_robust),
            bool(trusted and not relabels and report.robust_accuracy >= min_robust),
        )
    return report.conclude(*examination.ending)


def attack(
    model: ModelName,
    data: object,
    threat: Threat | None = None,
    *,
    method: str | Attack | None = None,
    addons: Sequence[str | AttackAddon | Cam] = (),
    target: int | str | None = None,
    seed: int = 0,
    device: str | torch.device | None = None,
    **options: Unpack[Options],
) -> RobustnessReport:
    """What does this one attack do? Unlike `audit`, it is no evidence of robustness.

    Args:
        threat: Minimum-norm attacks need none, or one without eps, such as `Linf()`, to choose the norm.
        method: An id from `stockade.methods()` with any options, or an object. The default is "apgd".
        addons: Any of "bpda", "eot" and "cam".
        target: The class to aim for, by index or name.
        **options: As for `audit`.
    """
    attacker, wrappers, cam, threat = plan_attack(method, addons, threat)
    name, needs_eps = catalogue.id_of(attacker), getattr(attacker, "needs_eps", True)

    with examine(model, data, seed, device, options) as examination:
        subject = examination.subject
        names, classes = examination.images.class_names, examination.subject.judge.readout.classes
        aim = None if target is None else class_index(target, names, classes)
        search = partial(run_attack, attack=attacker, addons=wrappers)
        before = replace(subject.judge.passes)
        report, _ = examination.run([threat], search, name, aim, cam)

    report.settings |= {"method": catalogue.spell(attacker), "addons": list(map(catalogue.spell, wrappers))}
    for stage in report.tried:
        stage["broken"] = report.clean_correct - report.robust_correct
    report.not_tried = [f"Any attack but {name}. Only an audit is evidence of robustness."]
    report.not_tried += findings.not_tried(threat) if threat.bounded else []
    if aim is not None:
        report.target = report.settings["target"] = aim
        report.target_hits = report.tally.count(report.tally.broken[0] & (report.tally.predictions == aim))
        aimed = f"it aimed at {examination.images.class_name(aim)}, and got that answer for {report.target_hits:,}"
        report.finding = f"{report.finding.removesuffix('.')}; {aimed}."
    if needs_eps and report.backward_passes > before.backward:
        report.checks += (checks := findings.attack_checks(before, subject.judge.passes))
        report.warnings += [str(check["detail"]) for check in checks if check["found"] and report.robust_correct]
    if subject.original.rejects and name not in ("logit-matching", "boundary-bisection"):
        report.warnings.append(
            f"{name} ignores the model's detectors, and what they reject does not count. Run an audit."
        )
    if subject.judge.random and "eot" not in map(catalogue.id_of, wrappers):
        report.warnings.append("The model is random, which misleads a plain attack. Add --with eot, or run an audit.")
    return report.conclude(*examination.ending)


def plan_attack(
    method: object, addons: object, threat: Threat | None
) -> tuple[Attack, list[AttackAddon], Cam | None, Threat]:
    """What to attack with, checked against the threat. It reads no model and no data."""
    attacker = catalogue.resolve(method or "apgd", "attack", Attack)
    parts = [catalogue.resolve(addon, "attack-addon or report-addon", object) for addon in listed(addons)]
    cam = next((part for part in parts if isinstance(part, Cam)), None)
    wrappers = [catalogue.resolve(part, "attack-addon", AttackAddon) for part in parts if not isinstance(part, Cam)]
    norms, needs_eps = getattr(attacker, "norms", _NORMS), getattr(attacker, "needs_eps", True)
    threat = check_threat(threat or threat_named(norms[0]), norms, catalogue.id_of(attacker), needs_eps)
    return attacker, wrappers, cam, threat


def default_norm(method: str) -> str:
    """The norm that an attack works in unless it is told another."""
    return getattr(catalogue.resolve(method, "attack", Attack), "norms", _NORMS)[0]


def _transfer_source(name: ModelName, examination: Examination, stack: ExitStack) -> Forward:
    module = stack.enter_context(borrowed(load(name), examination.device))
    source = Subject.prepare(module, examination.images, examination.device, tuning=False)
    classes = source.judge.readout.classes, examination.subject.judge.readout.classes
    require(classes[0] == classes[1], "--transfer-from has {} classes, and the model {}.".format(*classes))
    return source.original.forward


def _imitate(pixels: Tensor, labels: Tensor, *, classes: int, seed: int) -> Forward:
    """A small network trained on the model's own answers, as a source of gradients where the model has none."""
    channels, height, width = pixels.shape[1:]
    network = zoo.build("small-cnn", channels=channels, size=(height, width), classes=classes).to(pixels.device)
    images = Images.of(pixels.cpu().repeat(2, 1, 1, 1), labels.cpu().repeat(2))  # twice, since there may be only one
    recipe = Recipe(epochs=8, batch_size=32, rate=0.05, schedule="triangle")
    fit(
        network,
        Course(images=images, classes=classes, objective=Standard(), recipe=recipe, seed=seed, device=pixels.device),
    )
    return network.requires_grad_(False)
