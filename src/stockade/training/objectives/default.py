"""The default objective. docs/figures.md has the trials behind its settings."""

import math
from dataclasses import dataclass, replace
from typing import ClassVar

from torch import Tensor, nn

from stockade.attacks.ascent import Walk, ascend
from stockade.attacks.pgd import fixed_steps
from stockade.core.errors import require, require_positive
from stockade.core.threats import noisy
from stockade.training.batch import Batch
from stockade.training.course import Course
from stockade.training.objectives.one_step import step_from
from stockade.training.recipe import Recipe

_ONE_STEP_LIMITS = {"linf": 0.05, "l2": 0.02}  # for each pixel value; beyond them, one step misleads
_MOST_REMEMBERED = 2**27  # values; beyond them, only the latest answer is used
# Networks, and the epochs that each must get to beat the one before.
_SMOOTH = {"silu-cnn": 0, "silu-cnn-32": 8, "silu-cnn-48": 25, "silu-cnn-64": 60, "preact-resnet18": 100}


def suits_muon(model: nn.Module, course: Course) -> bool:
    """Orthogonal steps have a fixed size, which only a normalised layer with nothing to lose can bear."""
    return not course.pretrained and any(isinstance(layer, nn.BatchNorm2d) for layer in model.modules())


@dataclass(frozen=True, kw_only=True)
class AutoAt:
    """The recipe that gave the most audited robustness for the time. It fits itself to the budget and the network.

    A small budget gets one step from noise at 1.25 eps, as in n-fgsm, or three if robustness collapses. Its labels
    give way, by a share that grows to `trust`, to the model's own past answers (Huang, Zhang and Zhang 2020).
    A large budget gets ten shrinking steps at 1.1 eps, and plain labels. Fresh networks with batch norm learn by Muon.
    """

    steps: int | None = None
    overshoot: float | None = None
    trust: float | None = None
    norms: ClassVar = ("linf", "l2")

    def __post_init__(self) -> None:
        require_positive(self, "steps", "overshoot")
        require(0 <= (self.trust or 0) < 1, f"auto-at: trust must be at least 0 and below 1, not {self.trust}.")

    @property
    def fallback(self) -> AutoAt | None:
        return replace(self, steps=3) if self.steps == 1 else None

    def fitted(self, model: nn.Module, course: Course) -> Course:
        assert course.threat is not None
        norm, eps = course.threat.norm, course.threat.eps
        large = eps / (math.prod(course.images.shape) ** 0.5 if norm == "l2" else 1) > _ONE_STEP_LIMITS[norm]
        recipe = Recipe(epochs=10 if large else 30, schedule="triangle", peak=0.1, ramp=0.3 if large else None)
        if suits_muon(model, course):
            recipe = replace(recipe, optimiser="muon", weight_decay=0.01)
        elif not course.pretrained:
            recipe = replace(recipe, rate=0.05, peak=0.3)
        usual = AutoAt(steps=10, overshoot=1.1, trust=0) if large else AutoAt(steps=1, overshoot=1.25, trust=0.7)
        objective = replace(self, **{name: value for name, value in vars(usual).items() if vars(self)[name] is None})
        return replace(course, objective=objective, recipe=recipe, networks=course.networks if large else _SMOOTH)

    def craft(self, model: nn.Module, batch: Batch) -> tuple[Tensor, Tensor]:
        """The attacked images, and their labels as a share for each class."""
        view, eps, steps = batch.frozen(model), (self.overshoot or 1) * batch.threat.eps, self.steps or 1
        batch = replace(batch, threat=type(batch.threat)(min(eps, 0.99) if batch.threat.norm == "linf" else eps))
        if steps == 1 and batch.threat.norm == "linf":
            start = noisy(batch.clean, batch.noise, eps)
            logits, _, gradient = view.slope(start, batch.attack_loss)
            return step_from(start, gradient, batch, eps), self._labels(batch, logits)

        seen: list[Tensor] = []

        def rule(walk: Walk) -> Tensor:
            seen.append(walk.logits)
            return fixed_steps(eps * min(3 / steps, 1.25) * (1 - walk.step / steps / 2))(walk)

        start = batch.threat.random_point(batch.clean, batch.noise)
        points = ascend(view, batch, start, batch.attack_loss, rule, steps, keep="last").point
        return points, self._labels(batch, seen[0])

    def _labels(self, batch: Batch, logits: Tensor) -> Tensor:
        """The attack's first pass sees nearly clean images, so the answers cost nothing. They are sharpened."""
        classes, answers = logits.shape[1], (2 * logits.float()).softmax(1)
        if self.trust and batch.mixed is None and batch.population * classes <= _MOST_REMEMBERED:
            if "answers" not in batch.memory:
                batch.memory["answers"] = answers.new_full((batch.population, classes), 1 / classes)
            past = batch.memory["answers"]
            answers = past[batch.positions] = past[batch.positions].lerp(answers, 0.3)
        return batch.shares(classes).lerp(answers, (self.trust or 0) * min(2 * batch.done, 1))

    def score(self, model: nn.Module, batch: Batch, crafted: tuple[Tensor, Tensor]) -> Tensor:
        points, labels = crafted
        return replace(batch, mixed=labels).cross_entropy(model(points)).mean()
