"""Objectives that get a many-step attack cheaply, by using work twice."""

import math
from dataclasses import dataclass, replace
from typing import ClassVar

import torch
from torch import Tensor, nn

from stockade.attacks.ascent import ascend, where_rows
from stockade.attacks.losses import Loss
from stockade.attacks.pgd import fixed_steps
from stockade.core.classifier import Classifier
from stockade.core.errors import InputError, require, require_positive
from stockade.core.features import capturing, up_to
from stockade.core.threats import Threat
from stockade.training.batch import Batch
from stockade.training.learner import Learner
from stockade.training.objectives.many_steps import AnyLoss
from stockade.training.objectives.one_step import Standard
from stockade.training.recipe import Recipe
from stockade.training.shifting import Shift

_LARGEST_STORE = 8 * 2**30  # bytes


@dataclass(frozen=True, kw_only=True)
class FreeAt(Standard):
    """Each batch is replayed, and every backward pass moves both the weights and the perturbation.

    The perturbation takes steps of the whole eps, and carries over to the next batch. Replays count as epochs.
    Shafahi et al. 2019.
    """

    replays: int = 8
    norms: ClassVar = ("linf", "l2")

    def __post_init__(self) -> None:
        require_positive(self, "replays")

    def step(self, learner: Learner, batch: Batch) -> Tensor:
        stored = batch.memory.get("offsets", batch.clean[:0])
        stored = batch.memory["offsets"] = torch.cat([stored, torch.zeros_like(batch.clean[len(stored) :])])
        offsets, threat, losses = stored[: len(batch)], batch.threat, []
        for _ in range(self.replays):
            points = (batch.clean + offsets).clamp_(0, 1).requires_grad_()
            losses.append(learner.learn(batch, points))
            assert points.grad is not None
            offsets.copy_(_within(threat, offsets + threat.eps * threat.direction(points.grad)))
        return torch.stack(losses).mean()


def _within(threat: Threat, offsets: Tensor) -> Tensor:
    """Offsets cut to the budget. They are not tied to an image, so the pixel range plays no part."""
    if threat.norm == "linf":
        return offsets.clamp(-threat.eps, threat.eps)
    return offsets.renorm(2, 0, threat.eps)


@dataclass(frozen=True, kw_only=True)
class Yopo(Standard):
    """You only propagate once: each full pass is followed by `inner` attack steps through the first layer alone.

    The weight gradients of all the `passes` are averaged for one update. The step is eps/4 by default.
    Zhang et al. 2019.
    """

    passes: int = 5
    inner: int = 3
    step_size: float | None = None
    norms: ClassVar = ("linf", "l2")
    recipe: ClassVar = Recipe(epochs=36, batch_size=256, rate=0.2, drops=(30 / 36, 34 / 36))

    def __post_init__(self) -> None:
        require_positive(self, "passes", "inner", "step_size")

    def step(self, learner: Learner, batch: Batch) -> Tensor:
        first = next((site.layer for site in learner.sites if isinstance(site.layer, nn.Conv2d | nn.Linear)), None)
        require(first is not None, "yopo needs a first convolution or linear layer that runs once. Use pgd-at.")
        assert first is not None
        front = Classifier(lambda pixels: up_to(learner.model, first, pixels).flatten(1), len(batch))
        points, rule = batch.threat.random_point(batch.clean, batch.noise), fixed_steps(self._size(batch))
        total = batch.clean.new_zeros(())
        for number in range(self.passes):
            with capturing([first]) as outputs:
                loss = learner.score(batch, points) / self.passes
            if not outputs[0].requires_grad:
                raise InputError("yopo needs the first layer's gradient, and that layer is frozen. Use pgd-at.")
            outputs[0].retain_grad()
            total += learner.backward(loss if number else loss + learner.penalty(batch))
            if number < self.passes - 1 and outputs[0].grad is not None:
                alignment = Loss(lambda features, slope: (features * slope).sum(1), (outputs[0].grad.flatten(1),))
                with learner.course.speed.applied(points.device):
                    points = ascend(front, batch, points, alignment, rule, self.inner, keep="last").point
        learner.update()
        learner.settle()
        return total

    def _size(self, batch: Batch) -> float:
        return self.step_size or batch.threat.eps / 4


@dataclass(frozen=True, kw_only=True)
class Atta(AnyLoss):
    """Each image's attack goes on from where it ended in the last epoch, and starts afresh every `reset` epochs.

    The step is eps/2 for one step, and otherwise eps/4. Zheng et al. 2020.
    """

    steps: int = 1
    reset: int = 10

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "reset")

    def craft(self, model: nn.Module, batch: Batch) -> Tensor:
        shift, eps = batch.shift or Shift.drawn(batch.clean, batch.noise, augment=False), batch.threat.eps
        channels, height, width = batch.clean.shape[1:]
        shape = batch.population, channels, height + 2 * shift.margin, width + 2 * shift.margin
        if "offsets" not in batch.memory:
            require(2 * math.prod(shape) <= _LARGEST_STORE, "atta's perturbations would take over 8 GiB. Use free-at.")
            batch.memory["offsets"] = batch.clean.new_zeros(shape, dtype=torch.half)
            batch.memory["laps"] = batch.labels.new_full(shape[:1], -1)
        frames, lap = batch.memory["offsets"][batch.positions], batch.epoch // self.reset
        grey = torch.full_like(frames, 0.5, dtype=torch.float32)
        fresh = batch.threat.random_point(grey, batch.noise) - grey if self.random_start else grey * 0
        frames = where_rows(batch.memory["laps"][batch.positions] == lap, frames, fresh.half())

        attack = replace(self.underlying(), step_size=self.step_size or eps / (2 if self.steps == 1 else 4) or None)
        points = attack.attack(batch.frozen(model), batch, start=batch.project(batch.clean + shift.read(frames)))
        batch.memory["offsets"][batch.positions] = shift.write(frames, (points - batch.clean).half())
        batch.memory["laps"][batch.positions] = lap
        return points
