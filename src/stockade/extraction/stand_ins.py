"""Defences that answer from new heads on the model's frozen features."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stockade.core.classifier import with_gradient_of
from stockade.core.errors import require, require_positive
from stockade.core.guarded import Context, State
from stockade.core.keys import Key, as_bytes
from stockade.core.model import Model
from stockade.extraction.outliers import outliers
from stockade.guards.lesson import Lesson
from stockade.training.batch import Batch
from stockade.training.objectives.one_step import Standard

Seen = tuple[Tensor, Tensor]  # standardised features with a 1 appended, and the model's logits
_MOST_SIMULATED, _MOST_CLASSES, _MOST_HALVINGS = 2000, 200, 20


def _read(pixels: Tensor, context: Context) -> Seen:
    (hidden,) = context.model.read(pixels, head=context.state.layout["head"])
    features = (hidden.flatten(1) - context.state.centre) / context.state.spread
    return F.pad(features, (0, 1), value=1), context.model(pixels)


def _standardising(lesson: Lesson) -> State:
    state = State({"head": lesson.head()}, centre=torch.zeros(()), spread=torch.ones(()))
    hidden = _read_all(lesson, state, lesson.pixels)[0][:, :-1]
    # One scale for all, which makes the mean length 1, so that the same rates suit any width.
    return state.add(centre=hidden.mean(0), spread=hidden.var(0).sum().sqrt().clamp_min(1e-9))


def _read_all(lesson: Lesson, state: State, pixels: Tensor) -> Seen:
    both = lesson.measure(lambda part, context: torch.cat(_read(part, context), 1), state, pixels)
    return both[:, : -lesson.classes], both[:, -lesson.classes :]


def _distance(first: Tensor, second: Tensor) -> Tensor:
    return (first.softmax(1) - second.softmax(1)).square().sum(1).mean()


@dataclass(frozen=True, kw_only=True)
class Bodame:
    """Serve a stand-in head that stays near the model on honest data, and misleads a copy trained on its answers.

    With D the mean squared distance of probabilities, it raises D(thief, model) + mu * ln(limit - D(stand-in, model)),
    differentiating through the thief's `inner_steps` of SGD. A step is at most `rate` long, and is halved until it
    gains. The limit is on the mean, so single labels can change. A reconstruction of Mori, Nitanda and Takeda 2021.
    """

    limit: float = 0.01
    mu: float = 0.01
    steps: int = 100
    rate: float = 1.0
    inner_steps: int = 20
    inner_rate: float = 5.0
    last: ClassVar = True
    takes_extra_data: ClassVar = True

    def __post_init__(self) -> None:
        require_positive(self, "limit", "mu", "steps", "rate", "inner_steps", "inner_rate")

    def fit(self, lesson: Lesson) -> State:
        state = _standardising(lesson)
        honest, queries = (_read_all(lesson, state, one[:_MOST_SIMULATED]) for one in (lesson.pixels, outliers(lesson)))
        return state.add(change=self.solve(honest, queries))

    def classify(self, pixels: Tensor, context: Context) -> Tensor:
        features, logits = _read(pixels, context)
        return logits + features @ context.state.change

    def thief(self, change: Tensor, queries: Seen, start: Tensor) -> Tensor:
        """The head that the simulated thief ends with, as a differentiable function of `change`."""
        features, logits = queries
        answers, head = (logits + features @ change).softmax(1), start
        rate = self.inner_rate / features.square().sum(1).mean()
        for _ in range(self.inner_steps):  # the gradient of the cross-entropy, written out
            head = head - rate * features.T @ ((features @ head).softmax(1) - answers) / len(features)
        return head

    def slack(self, change: Tensor, honest: Seen) -> Tensor:
        return self.limit - _distance(honest[1] + honest[0] @ change, honest[1])

    def objective(self, change: Tensor, honest: Seen, queries: Seen, start: Tensor) -> Tensor:
        misled = _distance(honest[0] @ self.thief(change, queries, start), honest[1])
        return misled + self.mu * self.slack(change, honest).log()

    def solve(self, honest: Seen, queries: Seen) -> Tensor:
        """What to add to the model's own head."""
        change, length = 1e-3 * torch.randn(honest[0].shape[1], honest[1].shape[1]).to(honest[0]), self.rate
        while not self.slack(change, honest) > 0:
            change = change / 2
        for _ in range(self.steps):
            start = 0.01 * torch.randn_like(change)
            with torch.enable_grad():
                value = self.objective(point := change.clone().requires_grad_(), honest, queries, start)
                (gradient,) = torch.autograd.grad(value, point)
            for _ in range(_MOST_HALVINGS):
                # Beyond the limit the objective is NaN, which is no gain.
                if (
                    self.objective(trial := change + length * gradient / gradient.norm(), honest, queries, start)
                    > value
                ):
                    change, length = trial, min(2 * length, self.rate)
                    break
                length /= 2
            else:
                break
        return change


class _Heads(nn.Linear):
    """From features, to the logits of each head: N x heads x classes."""

    def __init__(self, features: int, classes: int) -> None:
        super().__init__(features, classes * classes, bias=False)
        self.classes = classes

    def forward(self, features: Tensor) -> Tensor:
        return super().forward(features.flatten(1)).unflatten(1, (self.classes, self.classes))


@dataclass(frozen=True, kw_only=True)
class _EachWrongOnOne(Standard):
    def score(self, model: nn.Module, batch: Batch, crafted: Tensor) -> Tensor:
        return F.cross_entropy(model(crafted).mT, batch.prepared["taught"][batch.labels])


@dataclass(frozen=True, kw_only=True)
class FuzzyOutput:
    """Train a head for each class that is wrong on just that class. They vote, and one of them colours the answer.

    The answer is 0.55 on the vote's winner, plus 0.45 of the softened answer of a head that the query's keyed hash
    picks. It needs 3 to 200 classes. Inspired by Gong, Jiang, Zhan and Song 2020, and no reproduction of it.
    """

    temperature: float = 4.0
    epochs: int = 5
    last: ClassVar = True

    def __post_init__(self) -> None:
        require_positive(self, "temperature", "epochs")

    def network(self, layout: dict[str, Any], model: Model | None) -> nn.Module:
        return _Heads(layout["features"], layout["classes"])

    def fit(self, lesson: Lesson) -> State:
        classes, key = lesson.classes, Key.fresh()
        require(3 <= classes <= _MOST_CLASSES, f"fuzzy-output needs 3 to {_MOST_CLASSES} classes, not {classes}.")
        state = _standardising(lesson)
        features, logits = _read_all(lesson, state, lesson.pixels)
        state.layout |= {"features": features.shape[1], "classes": classes}
        # For an image of each class (a row), what each head (a column) is taught.
        shifts = (1 + key.integers("wrong classes", classes - 1, classes)).diag()
        prepared = {"taught": ((torch.arange(classes)[:, None] + shifts) % classes).to(lesson.device)}
        heads, epochs = self.network(state.layout, None), max(self.epochs, lesson.epochs_for(600))
        state.net = lesson.train(heads, _EachWrongOnOne(), epochs, (features, logits.argmax(1)), prepared, rate=0.3)
        return state.add(key=key.tensor)

    def classify(self, pixels: Tensor, context: Context) -> Tensor:
        features, logits = _read(pixels, context)
        heads, classes, key = context.state.net(features.detach()), logits.shape[1], Key.of(context.state.key)
        votes = F.one_hot(heads.argmax(2), classes).sum(1) + 0.5 * F.one_hot(logits.argmax(1), classes)
        picks = [int.from_bytes(key.sign("head", image)) % classes for image in as_bytes(pixels)]
        colour = (heads[range(len(pixels)), picks] / self.temperature).softmax(1)
        answers = 0.55 * F.one_hot(votes.argmax(1), classes) + 0.45 * colour
        return with_gradient_of(answers.clamp_min(1e-30).log(), logits.log_softmax(1))
