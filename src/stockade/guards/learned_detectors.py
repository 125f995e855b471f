"""Detectors that are networks, trained on clean and attacked images."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stockade.attacks import losses
from stockade.attacks.ascent import Walk, ascend
from stockade.attacks.losses import Loss
from stockade.core.classifier import Classifier
from stockade.core.errors import require, require_positive
from stockade.core.guarded import Bare, Context, State
from stockade.core.model import Model
from stockade.core.problem import Problem
from stockade.core.threats import per_image
from stockade.guards.heads import Binary, labelled
from stockade.guards.lesson import Lesson, attacks_named
from stockade.guards.networks import WithDetail, verdict
from stockade.training.batch import Batch
from stockade.training.objectives.one_step import Standard


@dataclass(frozen=True, kw_only=True)
class BinaryDetector:
    """A small network tells attacked images from clean ones, by their pixels. Gong, Wang and Ku 2017."""

    attack: str = "fgsm+pgd"
    epochs: int = 10

    def __post_init__(self) -> None:
        require_positive(self, "epochs")
        attacks_named(self.attack)

    def network(self, layout: dict[str, Any], model: Model) -> nn.Module:
        return nn.Sequential(WithDetail(), verdict(2 * layout["channels"], (16, 32)))

    def fit(self, lesson: Lesson) -> State:
        examples, layout = lesson.examples(self.attack, in_8_bits=True), {"channels": lesson.raw.shape[0]}
        data = labelled([examples.clean], examples.attacked)
        return State(layout, lesson.train(self.network(layout, lesson.model), Binary(), self.epochs, data))

    def score(self, pixels: Tensor, context: Context) -> Tensor:
        return context.state.net(pixels)[:, 0]


def _head_scores(heads: Any, bare: Bare, layers: list[str], pixels: Tensor) -> Tensor:
    return torch.cat([head(maps) for head, maps in zip(heads, bare.read(pixels, layers), strict=True)], 1)


@dataclass(frozen=True, kw_only=True)
class _Dynamic(Standard):
    """Half of each batch is attacked afresh. A share m of each step hides from the detector as it now is."""

    bare: Bare
    layers: list[str]
    steps: int
    dynamic: bool

    def craft(self, model: nn.Module, batch: Batch) -> Tensor:
        part = batch[: len(batch) // 2]
        mix = per_image(part.noise.uniform() * self.dynamic, part.clean)
        return torch.cat([self.attacked(model, part, mix), batch.clean[len(part) :]])

    def attacked(self, heads: nn.Module, part: Problem, mix: Tensor) -> Tensor:
        detector = Classifier(lambda pixels: _head_scores(heads, self.bare, self.layers, pixels), len(part))
        hiding, threat = Loss(lambda scores: -scores.amax(1), ()), part.threat

        def rule(walk: Walk) -> Tensor:
            step = threat.direction(walk.gradient)
            if self.dynamic:
                step = step.lerp(threat.direction(detector.slope(walk.point, hiding).gradient), mix)
            return part.project(walk.point.add(step, alpha=1.25 * threat.eps / self.steps))

        victim = Classifier(self.bare.forward, len(part))
        points = ascend(victim, part, part.clean, losses.cross_entropy(part), rule, self.steps, keep="last").point
        return (points * 255).round() / 255

    def score(self, model: nn.Module, batch: Batch, crafted: Tensor) -> Tensor:
        scores = _head_scores(model, self.bare, self.layers, crafted)
        attacked = torch.arange(len(batch), device=scores.device) < len(batch) // 2
        return F.binary_cross_entropy_with_logits(scores, attacked[:, None].expand_as(scores).float())


@dataclass(frozen=True, kw_only=True)
class Cascade:
    """Small networks on the model's inner feature maps, by default one in the middle. The score is their highest.

    They learn from BIM examples of `steps` steps. With `dynamic`, those also hide from the detector as it learns.
    Metzen et al. 2017.
    """

    layers: str | None = None
    epochs: int | None = None
    steps: int = 3
    dynamic: bool = True

    def __post_init__(self) -> None:
        require_positive(self, "epochs", "steps")

    def network(self, layout: dict[str, Any], model: Model) -> nn.Module:
        return nn.ModuleList(verdict(width, (32, 64, 64)) for width in layout["widths"])

    def fit(self, lesson: Lesson) -> State:
        maps = [site for site in lesson.layers(self.layers, quietly=True) if len(site.shape) == 3]
        require(maps, "cascade needs a convolutional feature map, and found none. Name one with layers=.")
        maps = maps if self.layers else [maps[(len(maps) - 1) // 2]]
        layout: dict[str, Any] = {"layers": [site.name for site in maps], "widths": [site.shape[0] for site in maps]}
        lesson.notes.append(f"It reads {', '.join(layout['layers'])}; layers=a+b names others.")
        bare = lesson.subject.pipeline([], "rough").bare(lesson.pixels)
        objective = _Dynamic(bare=bare, layers=layout["layers"], steps=self.steps, dynamic=self.dynamic)
        return State(
            layout, lesson.train(self.network(layout, lesson.model), objective, self.epochs or lesson.epochs_for(150))
        )

    def score(self, pixels: Tensor, context: Context) -> Tensor:
        return _head_scores(context.state.net, context.model, context.state.layout["layers"], pixels).amax(1)
