"""Objectives that use several networks. They defend against examples made on other models, not against an audit."""

import math
import random
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from stockade import zoo
from stockade.attacks.ascent import Walk, ascend
from stockade.attacks.losses import Loss
from stockade.core.borrowing import copy_of, reseed
from stockade.core.classifier import Classifier
from stockade.core.errors import require, require_positive
from stockade.core.features import find_sites, up_to
from stockade.core.model import Edit, Model, find_scores
from stockade.core.problem import pick
from stockade.core.threats import unit
from stockade.training.batch import Batch
from stockade.training.course import Course
from stockade.training.edits import Layout
from stockade.training.objectives.many_steps import Iterative
from stockade.training.objectives.one_step import FgsmAt, step_from
from stockade.training.recipe import Recipe
from stockade.training.side_runs import train_plainly


@dataclass(frozen=True, kw_only=True)
class EnsembleAt(FgsmAt):
    """FGSM examples from frozen, separately trained models as well as from the live one.

    The sources are the teachers if any are given, or else the built-in `sources`, trained first for `epochs`.
    Tramer et al. 2018.
    """

    sources: str = "small-cnn-24+wrn-10-1"
    epochs: int | None = None
    one_step: ClassVar = False
    white_box: ClassVar = False
    teacher: ClassVar = "any"

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "epochs")
        require(
            all(map(zoo.knows, self.sources.split("+"))),
            f"ensemble-at: sources are built-in architectures joined by +, not {self.sources!r}. Or use --teacher.",
        )

    def prepare(self, model: Model, course: Course) -> Course:
        teachers, (channels, height, width) = list(course.teachers), course.images.shape
        for number, name in enumerate(() if teachers else self.sources.split("+")):
            reseed(course.seed_for("source", number), course.device)
            source = zoo.build(name, channels=channels, size=(height, width), classes=course.classes).to(course.device)
            speed = replace(course.speed, channels_last=True)
            train_plainly(source, replace(course, speed=speed, pretrained=False), f"source-{number}", self.epochs)
            teachers.append(source.requires_grad_(False))
        return replace(course, teachers=tuple(teachers))

    def craft(self, model: nn.Module, batch: Batch) -> Tensor:
        choice = int(torch.randint(len(batch.teachers) + 1, ()))
        source = batch.teachers[choice] if choice < len(batch.teachers) else batch.frozen(model)
        own_answer = Loss(lambda logits: -pick(logits.log_softmax(1), logits.argmax(1)), ())
        return step_from(batch.clean, source.slope(batch.clean, own_answer).gradient, batch, batch.threat.eps)


class Ensemble(Edit):
    """Further networks beside the model's own. The output is the logarithm of their mean probabilities."""

    reads_logits = True

    def __init__(self, network: nn.Module, members: int, logits: str | None) -> None:
        super().__init__()
        self.logits = logits
        self.others = nn.ModuleList(copy_of(network) for _ in range(members - 1))

    def forward(self, run: Any, network: nn.Module, inputs: Tensor) -> Tensor:
        scores = [
            run(inputs.clone()),
            *(find_scores(other(inputs.clone()), len(inputs), self.logits) for other in self.others),
        ]
        return torch.stack(scores).float().log_softmax(2).logsumexp(0) - math.log(len(scores))


@dataclass(frozen=True, kw_only=True)
class Dverge:
    """An ensemble whose members learn not to share weaknesses. The paper's eps is 0.07.

    For each member, an image is perturbed until one layer takes it for another image, and the other members learn
    its true label. They start from `epochs` of ordinary training. `adversarial` adds each member's own pgd-at loss.
    Yang et al. 2020.
    """

    members: int = 3
    steps: int = 10
    epochs: int | None = None
    adversarial: bool = False
    norms: ClassVar = ("linf",)
    recipe: ClassVar = Recipe()

    def __post_init__(self) -> None:
        require(2 <= self.members <= 16, f"dverge needs between 2 and 16 members, not {self.members}.")
        require_positive(self, "steps", "epochs")

    @property
    def white_box(self) -> bool:
        return self.adversarial

    def survey(self, model: Model, probe: Tensor) -> Layout:
        require(not model.edits, "dverge copies the bare network, so it cannot take an edited model or an ensemble.")
        return {"logits": model.card.logits}

    def build(self, network: nn.Module, layout: Layout) -> Edit:
        return Ensemble(network, self.members, layout["logits"])

    def prepare(self, model: Model, course: Course) -> Course:
        for number, member in enumerate(_members(model)):
            train_plainly(member, course, f"member-{number}", self.epochs)
        return course

    def craft(self, model: nn.Module, batch: Batch) -> list[tuple[Tensor, Tensor | None]]:
        members = _members(model)
        name = self._layer(members[0], batch)
        # Batches come shuffled, so a neighbour is an independent image.
        distilled = [
            self.distil(member, member.get_submodule(name), batch, batch.clean.roll(1, 0)) for member in members
        ]
        own = [Iterative().attack(batch.live(member), batch) if self.adversarial else None for member in members]
        return list(zip(distilled, own, strict=True))

    def _layer(self, member: Model, batch: Batch) -> str:
        """One for each epoch, from among those that come before a ReLU."""
        sites = find_sites(member, batch.clean[:2])
        norms = [site.name for site in sites if isinstance(site.layer, nn.BatchNorm2d | nn.GroupNorm | nn.LayerNorm)]
        names = norms or [site.name for site in sites if isinstance(site.layer, nn.Conv2d | nn.Linear)]
        return random.Random(batch.epoch).choice(names)

    def distil(self, member: nn.Module, layer: nn.Module, batch: Batch, others: Tensor) -> Tensor:
        """The points near the batch whose features are nearest to those of `others`."""
        view = Classifier(lambda pixels: up_to(member, layer, pixels).flatten(1).float(), len(batch))
        nearness = Loss(lambda features, aim: -(features - aim).square().mean(1), (view(others),))

        def rule(walk: Walk) -> Tensor:
            momentum = walk.memory["momentum"] = walk.memory.get("momentum", 0) + unit(walk.gradient, 1)
            return batch.project(walk.point.add(momentum.sign(), alpha=batch.threat.eps / self.steps))

        return ascend(view, batch, batch.clean, nearness, rule, self.steps, keep="last").point

    def score(self, model: nn.Module, batch: Batch, crafted: list[tuple[Tensor, Tensor | None]]) -> Tensor:
        """The sum of the members' losses, which gives each one just its own gradient."""
        losses = [
            batch.cross_entropy(member(points)).mean()
            for number, member in enumerate(_members(model))
            for source, (distilled, own) in enumerate(crafted)
            if (points := own if source == number else distilled) is not None
        ]
        return torch.stack(losses).sum()


def _members(model: Any) -> list[Model]:
    ensemble = next(edit for edit in model.edits if isinstance(edit, Ensemble))
    return [Model(network, model.card) for network in (model.network, *ensemble.others)]
