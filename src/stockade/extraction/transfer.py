"""The test attack: train a substitute on a model's answers."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, Protocol, get_args, runtime_checkable

import torch
from torch import Tensor, nn

from stockade.attacks.carlini_wagner import first_crossing
from stockade.attacks.pgd import Bim
from stockade.core.classifier import Classifier
from stockade.core.errors import require, require_positive
from stockade.core.images import Images, collected, joined
from stockade.core.model import Model
from stockade.core.problem import Problem
from stockade.core.threats import L2, Linf
from stockade.extraction.copying import Loss
from stockade.extraction.oracle import Oracle
from stockade.extraction.substitute import Substitute, Transferred
from stockade.training.recipe import Recipe


@dataclass(frozen=True, eq=False)
class Heist:
    """All that a thief has. It holds neither the victim's weights nor any true label."""

    oracle: Oracle
    pool: Images  # in random order, and at least as many as the largest budget
    budgets: Iterable[int]  # rising
    substitute: Substitute
    seed: int


class Copy(NamedTuple):
    queries: int  # the answers that it learned from
    attacker: str
    part: nn.Module  # see `Substitute`


@runtime_checkable
class Extraction(Protocol):
    """The extraction role."""

    def copies(self, heist: Heist) -> Iterator[Copy]:
        """For each budget in turn, the copy of each attacker."""
        ...


@dataclass(frozen=True, kw_only=True)
class TransferExtraction:
    """Train a substitute, best a pretrained one, on the answers to unlabelled images.

    `loss` is mse, soft or hard, or several joined by +. The attacker who keeps only the labels, hard, always runs.
    With `queries` pgd or cw, half of the budget trains a first substitute, and the rest goes on images that were
    moved just across that substitute's boundary. A pretrained substitute gets a new head and sees images at `size`;
    unless `frozen` it is fine-tuned whole. A network that learns whole sees colour images shifted and mirrored, so
    give augment=false for signs, digits or text. After Zhang et al. 2023, whose recipe is VGG16, frozen=false,
    optimiser=sgd and rate=1e-4. The boundary queries are a reconstruction.
    """

    queries: Literal["random", "pgd", "cw"] = "random"
    loss: str = "mse"
    frozen: bool = True
    size: int | None = None
    epochs: int | None = None
    optimiser: Literal["sgd", "adam", "muon"] | None = None
    rate: float | None = None
    augment: bool | None = None

    def __post_init__(self) -> None:
        require_positive(self, "size", "epochs", "rate")
        known = get_args(Loss)
        require(set(self.losses) <= set(known), f"loss takes {', '.join(known)}, joined by +. Not {self.loss!r}.")

    @property
    def losses(self) -> list[Any]:
        return list(dict.fromkeys([*self.loss.lower().split("+"), "hard"]))

    def recipe(self, model: Model, pretrained: bool) -> Recipe:
        recipe = Recipe(batch_size=64, rate=0.05, schedule="triangle", peak=0.2)
        if pretrained and self.frozen:
            recipe = Recipe(epochs=10, optimiser="adam", rate=1e-3, drops=(), weight_decay=0, augment=False)
        elif pretrained:
            recipe = replace(recipe, epochs=10, optimiser="adam", rate=3e-4, weight_decay=0)
        elif any(isinstance(layer, nn.BatchNorm2d) for layer in model.modules()):
            recipe = replace(recipe, epochs=20, optimiser="muon", rate=0.1, weight_decay=0.01)
        require(self.optimiser in (None, recipe.optimiser) or self.rate, "With optimiser=, give a rate= that suits it.")
        if not (pretrained and self.frozen):
            recipe = replace(recipe, augment=self.augment)
        return replace(recipe, optimiser=self.optimiser or recipe.optimiser, rate=self.rate or recipe.rate)

    def most_queries(self, budgets: Sequence[int]) -> int:
        """For the whole curve. Each attacker crafts its own, so that the hard one never gains from a probability."""
        if self.queries == "random":
            return budgets[-1]
        return budgets[-1] // 2 + len(self.losses) * sum(budget - budget // 2 for budget in budgets)

    def copies(self, heist: Heist) -> Iterator[Copy]:
        substitute, inputs, answers = heist.substitute, None, torch.empty(0)
        for budget in heist.budgets:
            # A smaller budget's random queries are the first of a larger one's, so each is asked once.
            plain = budget if self.queries == "random" else budget // 2
            if len(more := heist.pool[len(answers) : plain]):
                inputs = substitute.read(more) if inputs is None else joined(inputs, substitute.read(more))
                answers = torch.cat([answers, heist.oracle.about(more)])
            assert inputs is not None
            for loss in self.losses:
                part = substitute.learn(inputs, answers, loss, heist.seed)
                if plain < budget:
                    crafted = self._crafted(substitute.classifier(part), heist.pool[plain:budget], substitute.device)
                    both = joined(inputs, substitute.read(crafted)), torch.cat([answers, heist.oracle.about(crafted)])
                    part = substitute.learn(*both, loss, heist.seed)
                yield Copy(budget, loss, part)

    def near_boundary(self, model: Classifier, pixels: Tensor) -> Tensor:
        labels = model(pixels).argmax(1)
        if self.queries == "pgd":
            return Bim(steps=10, step_size=2 / 255).perturb(model, Problem.of(pixels, labels, Linf(8 / 255)))
        return first_crossing(model.rough, Problem.of(pixels, labels, L2()), constant=1, steps=30)

    def _crafted(self, model: Classifier, images: Images, device: torch.device) -> Images:
        chunks = (self.near_boundary(model, chunk.pixels(device)).cpu() for chunk in images.chunks(2**21))
        return Images.of(collected(chunks, (len(images), *images.shape), torch.float32), None)

    def survey(self, model: Model, probe: Tensor) -> None:
        """`steal` adds the head, since only the victim knows its size."""

    def build(self, network: nn.Module, layout: dict[str, Any]) -> Transferred:
        return Transferred(**layout)


@dataclass(frozen=True, kw_only=True)
class AutoSteal(TransferExtraction):
    """The thief that got the best copies for the time: random queries, and the cross-entropy to the answers."""

    loss: str = "soft"
