"""The default objective. docs/figures.md has the trials behind its settings."""

import math
from dataclasses import dataclass, replace
from typing import ClassVar

from torch import Tensor, nn

from stockade.attacks.ascent import Walk, ascend
from stockade.attacks.pgd import fixed_steps
from stockade.core.errors import require, require_positive
from stockade.training.batch import Batch
from stockade.training.course import Course
from stockade.training.objectives.one_step import noisy_start, step_from
from stockade.training.recipe import Recipe

_ONE_STEP_LIMITS = {"linf": 0.05, "l2": 0.02}  # for each pixel value; beyond them, one step misleads
# Networks, and the epochs that each must get to beat the one before.
_SMOOTH = {"silu-cnn": 0, "silu-cnn-32": 8, "silu-cnn-48": 25, "silu-cnn-64": 60, "preact-resnet18": 100}


@dataclass(frozen=True, kw_only=True)
class AutoAt:
    """The recipe that gave the most audited robustness for the time. It fits itself to the budget and the network.

    It trains at `overshoot` times eps. A small budget gets one step from strong noise, as in n-fgsm, and three if
    robustness collapses; a large one gets ten that shrink. The loss is (1 - p^q) / q, which gives up on hopeless
    images as q grows from 0 to `leniency` (Zhang and Sabuncu 2018). Fresh networks with batch norm learn by Muon.
    """

    steps: int | None = None
    overshoot: float = 1.15
    leniency: float = 0.5
    norms: ClassVar = ("linf", "l2")

    def __post_init__(self) -> None:
        require_positive(self, "steps", "overshoot")
        require(0 <= self.leniency <= 1, f"auto-at: leniency must lie between 0 and 1, not {self.leniency}.")

    @property
    def fallback(self) -> "AutoAt | None":
        return replace(self, steps=3) if self.steps == 1 else None

    def fitted(self, model: nn.Module, course: Course) -> Course:
        assert course.threat is not None
        norm, eps = course.threat.norm, course.threat.eps
        large = eps / (math.prod(course.images.shape) ** 0.5 if norm == "l2" else 1) > _ONE_STEP_LIMITS[norm]
        recipe = Recipe(epochs=10 if large else 30, schedule="triangle", peak=0.1, ramp=0.3 if large else None)
        # Orthogonal steps have a fixed size, which only a normalised layer can bear.
        if not course.pretrained and any(isinstance(layer, nn.BatchNorm2d) for layer in model.modules()):
            recipe = replace(recipe, optimiser="muon", weight_decay=0.01)
        elif not course.pretrained:
            recipe = replace(recipe, rate=0.05, peak=0.3)
        objective = replace(self, steps=self.steps or (10 if large else 1))
        return replace(course, objective=objective, recipe=recipe, networks=course.networks if large else _SMOOTH)

    def craft(self, model: nn.Module, batch: Batch) -> Tensor:
        view, eps, steps = batch.frozen(model), self.overshoot * batch.threat.eps, self.steps or 1
        batch = replace(batch, threat=type(batch.threat)(min(eps, 0.99) if batch.threat.norm == "linf" else eps))
        if steps == 1 and batch.threat.norm == "linf":
            start = noisy_start(batch, 1.5 * eps)
            return step_from(start, view.slope(start, batch.attack_loss).gradient, batch, eps)

        def rule(walk: Walk) -> Tensor:
            return fixed_steps(eps * min(3 / steps, 1.25) * (1 - walk.step / steps / 2))(walk)

        start = batch.threat.random_point(batch.clean, batch.noise)
        return ascend(view, batch, start, batch.attack_loss, rule, steps, keep="last").point

    def score(self, model: nn.Module, batch: Batch, crafted: Tensor) -> Tensor:
        loss, q = batch.cross_entropy(model(crafted)), self.leniency * min(2 * batch.done, 1)
        return ((-q * loss).expm1() / -q if q else loss).mean()
