"""What a reader needs to know about guards besides the audited accuracy: their cost, and what the detectors catch."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
lazy from sklearn.metrics import auc, roc_curve

from stockade.attacks.against_detectors import bisect
from stockade.attacks.ascent import Found, best_of
from stockade.attacks.carlini_wagner import CarliniWagner
from stockade.attacks.deepfool import DeepFool
from stockade.attacks.pgd import Fgsm
from stockade.auditing.search import score
from stockade.auditing.siege import IGNORING
from stockade.core.classifier import Classifier
from stockade.core.guarded import Guard
from stockade.core.problem import Attack, Problem
from stockade.core.subject import Subject
from stockade.core.tally import Tally
from stockade.core.threats import L2

_SAMPLE = 64  # images behind each curve, at most


@dataclass(frozen=True)
class _ShortCarliniWagner:
    """Short runs with ever larger steps. They overshoot the boundary, where a full run would end, so it comes back."""

    needs_eps = False

    def perturb(self, model: Classifier, problem: Problem) -> Tensor:
        def run(number: int, rows: Tensor) -> Found:
            attack = CarliniWagner(steps=40, rounds=1, first_constant=10**number, rate=0.004 * 8**number)
            return score(model, problem[rows], attack.perturb(model, problem[rows]))

        return bisect(problem, best_of(problem, 3, run).point, lambda points: problem.solved(model(points)), 8)


# The last two ignore the budget, and look for the smallest change in L2.
_ATTACKS: dict[str, Attack] = {
    "fgsm": Fgsm(),
    "pgd": IGNORING,
    "deepfool": DeepFool(classes=3, steps=20),
    "carlini-wagner": _ShortCarliniWagner(),
}


def guard_figures(subject: Subject, tally: Tally, device: torch.device, seed: int) -> dict[str, Any]:
    assert subject.bare is not None
    positions = tally.examined.nonzero().squeeze(1)
    sample = tally.images[positions[:: -(-len(positions) // _SAMPLE)]]
    assert sample.labels is not None
    clean, labels = sample.pixels(device), sample.labels.to(device)
    timed = clean[: subject.original.batch_size]
    bare, guarded = (_milliseconds(one.judge.predict, timed) for one in (subject.bare, subject))
    figures: dict[str, Any] = {
        "stack": [guard.record["id"] for guard in subject.guards],
        "bare_milliseconds": bare,
        "added_milliseconds": max(guarded - bare, 0.0),
        "detectors": [],
        "set_tests": [],
    }
    if not any(guard.has("score") or guard.has("p_value") for guard in subject.guards):
        return figures

    attacked = _attacked(subject.bare, Problem.of(clean, labels, tally.threats[0], seed=seed))
    if len(shown := tally.shown_positions(_SAMPLE)):
        attacked["adaptive"] = tally.examples(shown).to(device)
    pipeline, sets = subject.bare.pipeline(subject.guards, "original"), {"clean": clean} | attacked
    excesses = {name: pipeline.answer(pixels)[1].cpu() for name, pixels in sets.items()}
    tests = {name: pipeline.p_values(pixels) for name, pixels in sets.items() if len(pixels) > 1}
    for number, guard in enumerate(guard for guard in subject.guards if guard.has("score")):
        scores = {name: columns[:, number] for name, columns in excesses.items()}
        figures["detectors"].append(_detector(guard, scores.pop("clean"), scores))
    for number, guard in enumerate(guard for guard in subject.guards if guard.has("p_value")):
        figures["set_tests"].append({"name": guard.record["id"], "p_values": {k: p[number] for k, p in tests.items()}})
    return figures


def _milliseconds(work: Callable[[Tensor], Tensor], pixels: Tensor) -> float:
    """For each image of a batch; the best of a few tries."""
    timings = list[float]()
    while len(timings) < 5 and sum(timings) < 0.5:
        start = time.perf_counter()
        work(pixels).sum().item()  # waits for a GPU
        timings.append(time.perf_counter() - start)
    return 1000 * min(timings) / len(pixels)


def _attacked(bare: Subject, problem: Problem) -> dict[str, Tensor]:
    """The examples that fool the bare model, made from the images that it gets right."""
    problem = problem[bare.original(problem.clean).argmax(1) == problem.labels]
    sets = {}
    for name, attack in _ATTACKS.items() if len(problem) else ():
        budgeted = getattr(attack, "needs_eps", True)
        if budgeted and (not problem.threat.eps or (problem.threat.norm, name) == ("l1", "fgsm")):
            continue
        points = attack.perturb(bare.tuned, problem if budgeted else Problem.of(problem.clean, problem.labels, L2()))
        if (fooled := bare.original(points).argmax(1) != problem.labels).any():
            sets[name] = points[fooled]
    return sets


def _detector(guard: Guard, clean: Tensor, attacked: dict[str, Tensor]) -> dict[str, Any]:
    fitted, curves = getattr(guard.method, "attack", "").split("+"), []
    for name, scores in attacked.items():
        false, true, _ = roc_curve([0] * len(clean) + [1] * len(scores), torch.cat([clean, scores]).numpy())
        curves.append(
            {
                "attack": name,
                "fitted_on": name in fitted,
                "examples": len(scores),
                "auc": float(auc(false, true)),
                "detection_rate": (scores > 0).double().mean().item(),
                "roc": [false.round(4).tolist(), true.round(4).tolist()],
            }
        )
    return {
        "name": guard.record["id"],
        "false_alarms_asked": guard.record.get("false_alarms"),
        "false_alarms": (clean > 0).double().mean().item(),
        "clean_images": len(clean),
        "attacks": curves,
    }
