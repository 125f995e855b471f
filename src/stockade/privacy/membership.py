"""Telling from a model's answers whether it learned from an image."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, runtime_checkable

import torch
from torch import Tensor

from stockade.core.classifier import Classifier
from stockade.core.errors import require
from stockade.core.images import Images, joined
from stockade.core.model import Model
from stockade.core.problem import pick, without
from stockade.core.progress import counter
from stockade.core.subject import Subject


class Retrained(NamedTuple):
    model: Model
    learned: Tensor  # a bool for each image given, since a recipe may hold some out


@dataclass(frozen=True, kw_only=True, eq=False)
class Inquiry:
    """What a leak test is given. Both sets are in random order."""

    model: Model
    members: Images
    others: Images
    classes: int
    objective: Callable[[], Any]  # that trained the model
    retrain: Callable[[Images, Any], Retrained]  # a new model by the same recipe, with that objective or a changed one
    delta: float
    device: torch.device
    _tuned: dict[Model, Classifier] = field(default_factory=dict, init=False)

    def margins(self, model: Model, images: Images, mirrored: bool = False) -> Tensor:
        """The log-odds of each image's label. They rank as the loss does, and never saturate."""
        if model not in self._tuned:
            self._tuned.clear()  # so that shadow models do not pile up
            self._tuned[model] = Subject.prepare(model.to(self.device).eval(), images, self.device).tuned
        read, parts = self._tuned[model], []
        for chunk in images.chunks():
            assert chunk.labels is not None
            pixels = chunk.pixels(self.device)
            logits = read(pixels.flip(3) if mirrored else pixels).double().cpu()
            parts.append(pick(logits, chunk.labels) - without(logits, chunk.labels).logsumexp(1))
        require(all(part.isfinite().all() for part in parts), "The model gives NaN or infinite logits for some images.")
        return torch.cat(parts)


@dataclass(frozen=True, kw_only=True, eq=False)
class Leakage:
    members: Tensor  # scores; higher says member
    others: Tensor
    least_epsilon: float | None = None  # where the test has a bound of its own
    details: Mapping[str, Any] = field(default_factory=dict)  # JSON


@runtime_checkable
class LeakTest(Protocol):
    """The leak-test role."""

    def measure(self, inquiry: Inquiry) -> Leakage: ...


@dataclass(frozen=True, kw_only=True)
class LossMembership:
    """An image with a low loss is taken for a member. It trains nothing, and understates what a careful attacker finds.

    The paper's rule, a loss below the members' mean, gives `advantage`. Yeom, Giacomelli, Fredrikson and Jha 2018.
    """

    def measure(self, inquiry: Inquiry) -> Leakage:
        members, others = (inquiry.margins(inquiry.model, some) for some in (inquiry.members, inquiry.others))
        losses = [-torch.nn.functional.logsigmoid(margins) for margins in (members, others)]
        true, false = ((some < losses[0].mean()).double().mean().item() for some in losses)
        accuracy = {"advantage": true - false, "member_loss": losses[0].mean().item()}
        return Leakage(members=members, others=others, details=accuracy | {"other_loss": losses[1].mean().item()})


@dataclass(frozen=True, kw_only=True)
class Lira:
    """Train shadow models with and without each image, and ask which kind the model's confidence resembles.

    `offline` uses only those without it. Carlini, Chien, Nasr, Song, Terzis and Tramer 2022.
    """

    shadows: int = 16
    offline: bool = False

    def __post_init__(self) -> None:
        require(self.shadows >= 4 and self.shadows % 2 == 0, "lira needs an even number of shadows, at least 4.")

    def measure(self, inquiry: Inquiry) -> Leakage:
        pool = joined(inquiry.members, inquiry.others)
        views = (False, True) if pool.shape[0] > 1 else (False,)  # grey images are often digits or text
        inside = torch.rand(self.shadows, len(pool)).argsort(0) < self.shadows // 2

        def margins(model: Model) -> Tensor:
            return torch.stack([inquiry.margins(model, pool, mirrored) for mirrored in views], 1)

        shadows = []
        with counter("Training shadow models", self.shadows) as tick:
            for chosen in inside:
                model, learned = inquiry.retrain(pool[chosen], inquiry.objective())
                chosen[chosen.clone()] = learned
                shadows.append(margins(model))
                tick(1)
        scores = self.scores(margins(inquiry.model), torch.stack(shadows), inside)
        return Leakage(members=scores[: len(inquiry.members)], others=scores[len(inquiry.members) :])

    def scores(self, target: Tensor, shadows: Tensor, inside: Tensor) -> Tensor:
        """`shadows` is shadows x images x views, and `inside` says which shadow learned which image."""
        (high, high_spread), (low, low_spread) = (self._fitted(shadows, side) for side in (inside, ~inside))
        if self.offline:
            return ((target - low) / low_spread).mean(1)
        # An image that every shadow held out has no "in" side, and so gives no evidence.
        return (_density(target, high, high_spread) - _density(target, low, low_spread)).mean(1).nan_to_num()

    def _fitted(self, shadows: Tensor, side: Tensor) -> tuple[Tensor, Tensor]:
        values = shadows.where(side[:, :, None], torch.nan)
        centre = (values.nanmedian(0).values - (-values).nanmedian(0).values) / 2
        squares = (values - values.nanmean(0)).square()
        # With few shadows, one deviation for all images is the better estimate.
        return centre, (squares.nanmean(0) if self.shadows >= 64 else squares.nanmean()).sqrt().clamp_min(1e-6)


def _density(values: Tensor, centre: Tensor, spread: Tensor) -> Tensor:
    return -((values - centre) / spread).square() / 2 - spread.log()
