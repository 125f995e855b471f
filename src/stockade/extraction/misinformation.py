"""Defences that give a thief wrong answers on purpose."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stockade.core.borrowing import copy_of
from stockade.core.errors import require, require_positive
from stockade.core.guarded import Context, State
from stockade.core.keys import Key
from stockade.core.model import Model
from stockade.core.problem import pick
from stockade.core.threats import TINY
from stockade.extraction.outliers import outliers, small_classifier
from stockade.guards.lesson import Lesson
from stockade.guards.model_changes import FINE_TUNING, Retrained
from stockade.training.batch import Batch
from stockade.training.objectives.one_step import Standard

_MOST_ENUMERATED = 10  # classes, for trying every subset of them


@dataclass(frozen=True, kw_only=True)
class _OutlierExposure(Standard):
    weight: float

    def score(self, model: nn.Module, batch: Batch, crafted: Tensor) -> Tensor:
        pool = batch.prepared["outliers"]
        own, other = model(torch.cat([crafted, pool[torch.randint(len(pool), (len(batch),))]])).split(len(batch))
        return batch.cross_entropy(own).mean() - self.weight * other.log_softmax(1).mean()


@dataclass(frozen=True, kw_only=True)
class _BeWrong(Standard):
    def score(self, model: nn.Module, batch: Batch, crafted: Tensor) -> Tensor:
        return -(1 - pick(model(crafted).softmax(1), batch.labels) + 1e-7).log().mean()


@dataclass(frozen=True, kw_only=True)
class AdaptiveMisinformation(Retrained):
    """Give wrong answers to queries that look unlike the training data. It changes some honest users' labels too.

    A copy f of the model is fine-tuned to be unsure of outliers, with weight `exposure`, and a network g learns to
    be wrong. The answer is (1 - a) f + a g, with a = sigmoid(nu * (tau - max f)). By default tau flags the share
    `flagged` of held-out images. Kariyappa and Qureshi 2020.
    """

    exposure: float = 1.0
    nu: float = 10_000.0
    tau: float | None = None
    flagged: float = 0.02
    takes_extra_data: ClassVar = True

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "exposure", "nu", "tau")
        require(0 < self.flagged < 1, f"adaptive-misinformation: flagged is a share, as in 0.02, not {self.flagged}.")

    @property
    def needs_held_out(self) -> bool:
        return self.tau is None

    def network(self, layout: dict[str, Any], model: Model) -> nn.ModuleDict:
        return nn.ModuleDict({"right": copy_of(model), "wrong": small_classifier(**layout)})

    def fit(self, lesson: Lesson) -> State:
        self.check(lesson)
        layout = {"channels": lesson.raw.shape[0], "classes": lesson.classes}
        net, prepared = self.network(layout, lesson.model), {"outliers": outliers(lesson)}
        exposing = _OutlierExposure(weight=self.exposure)
        lesson.train(net["right"], exposing, self.epochs, prepared=prepared, rate=0.005, **FINE_TUNING)
        lesson.train(net["wrong"], _BeWrong(), lesson.epochs_for(300))
        if self.tau is not None:
            return State(layout, net, tau=torch.tensor(self.tau))
        assert lesson.held_out is not None
        held_out = lesson.held_out.pixels(lesson.device)
        confidences = lesson.each(lambda part: net["right"](lesson.front.purified(part)).softmax(1).amax(1), held_out)
        # The switch takes a few times 1 / nu, and a sure model's confidences all lie that near to 1.
        return State(layout, net, tau=confidences.quantile(self.flagged).clamp_max(1 - 10 / self.nu))

    def mixed(self, right: Tensor, wrong: Tensor, tau: Tensor | float) -> Tensor:
        return right.lerp(wrong, (self.nu * (tau - right.amax(1, keepdim=True))).sigmoid())

    def classify(self, pixels: Tensor, context: Context) -> Tensor:
        right, wrong = (net(pixels).reshape(len(pixels), -1).softmax(1) for net in context.state.net.values())
        return self.mixed(right, wrong, context.state.tau).clamp_min(TINY).log()


@dataclass(frozen=True, kw_only=True)
class PredictionPoisoning:
    """Change each answer, by at most `budget` in L1, so that a thief's gradient turns as far as it can.

    A network with keyed, untrained weights stands for the thief. With p its answer, the gradient of its last layer
    for an answer v points along p - v. The answer moves towards the one-hot vector that turns this most or, with
    `keeps_label`, the best even spread over a set of classes that holds the label. Orekondy, Schiele and Fritz 2020.
    """

    budget: float = 0.5
    keeps_label: bool = False

    def __post_init__(self) -> None:
        require(0 <= self.budget <= 2, f"prediction-poisoning: budget must lie between 0 and 2, not {self.budget}.")

    def network(self, layout: dict[str, Any], model: Model | None) -> nn.Module:
        return small_classifier(**layout)

    def fit(self, lesson: Lesson) -> State:
        layout, key = {"channels": lesson.raw.shape[0], "classes": lesson.classes}, Key.fresh()
        thief = self.network(layout, None).requires_grad_(False)
        for name, weight in thief.named_parameters():
            weight.copy_(key.normal(name, *weight.shape) * (weight[0].numel() ** -0.5 if weight.ndim > 1 else 0))
        return State(layout, thief, key=key.tensor)

    def respond(self, pixels: Tensor, answers: Tensor, context: Context) -> Tensor:
        return self.poisoned(answers, context.state.net(pixels).softmax(1))

    def poisoned(self, answers: Tensor, guesses: Tensor) -> Tensor:
        if self.keeps_label:
            label = F.one_hot(answers.argmax(1), answers.shape[1]).to(answers)
            members = _best_set(answers, guesses, label)
            goal = (members / members.sum(1, keepdim=True) + 1e-5 * label) / (1 + 1e-5)
        else:
            goal = F.one_hot(turns(answers, guesses).argmax(1), answers.shape[1]).to(answers)
        distance = (goal - answers).abs().sum(1, keepdim=True).clamp_min(TINY)
        return answers.lerp(goal, (self.budget / distance).clamp_max(1))


def turns(answers: Tensor, guesses: Tensor, members: Tensor | None = None) -> Tensor:
    """2 - 2 cos(p - v, p - y) for each class, where v spreads evenly over that class and any `members`."""
    members = torch.zeros_like(answers) if members is None else members
    true = guesses - answers
    true_sums, guess_sums = ((members * part).sum(1, keepdim=True) + part for part in (true, guesses))
    return _turn(answers, guesses, true_sums, guess_sums, members.sum(1, keepdim=True) + 1)


def _turn(answers: Tensor, guesses: Tensor, true_sums: Tensor, guess_sums: Tensor, sizes: Tensor) -> Tensor:
    """From the sums of p - y and of p over each set, so that no vector is built for it."""
    true = guesses - answers
    product = (guesses * true).sum(1, keepdim=True) - true_sums / sizes
    squared = guesses.square().sum(1, keepdim=True) + (1 - 2 * guess_sums) / sizes
    return 2 - 2 * product / (squared.clamp_min(1e-12).sqrt() * true.norm(dim=1, keepdim=True).clamp_min(1e-12))


def _best_set(answers: Tensor, guesses: Tensor, label: Tensor) -> Tensor:
    classes = answers.shape[1]
    if classes <= _MOST_ENUMERATED:
        sets = (torch.arange(1, 2**classes)[:, None] >> torch.arange(classes) & 1).to(answers)
        scores = _turn(answers, guesses, (guesses - answers) @ sets.T, guesses @ sets.T, sets.sum(1))
        return sets[scores.masked_fill(label @ sets.T == 0, -1).argmax(1)]
    members, best = label.clone(), (turns(answers, guesses) * label).sum(1)
    for _ in range(classes - 1):
        score, chosen = turns(answers, guesses, members).masked_fill(members > 0, -1).max(1)
        if not (growing := score > best).any():
            break
        members[growing, chosen[growing]], best = 1, torch.where(growing, score, torch.inf)
    return members
