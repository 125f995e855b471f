"""Adaptive tools. Each changes how the model looks to an attack, so it works with any attack."""

from dataclasses import dataclass, replace
from typing import Literal, Protocol, runtime_checkable

from stockade.attacks import losses, unmasking
from stockade.core.classifier import Classifier
from stockade.core.errors import require_positive
from stockade.core.problem import Problem


@runtime_checkable
class AttackAddon(Protocol):
    def wrap(self, model: Classifier, problem: Problem) -> Classifier: ...


@dataclass(frozen=True, kw_only=True)
class Bpda:
    """Get gradients past stages that have none, by treating them as the identity on the way back.

    `through` is "rounding" for `round` and its relatives anywhere in the model, or "preprocessing" for those and
    all else before the first learned layer. "auto" takes the second if the first leaves no gradient. For a
    stand-in of your own, wrap the stage in `stockade.attacks.unmasking.Approximated`. Athalye, Carlini and
    Wagner 2018.
    """

    through: Literal["auto", "rounding", "preprocessing"] = "auto"

    def wrap(self, model: Classifier, problem: Problem) -> Classifier:
        rounded = unmasking.straight_through(model)
        probe = problem[:8]
        if self.through == "rounding" or (
            self.through == "auto" and rounded.slope(probe.clean, losses.margin(probe)).gradient.any()
        ):
            return rounded
        return unmasking.bridged(model)


@dataclass(frozen=True, kw_only=True)
class Eot:
    """Attack a random model by the mean of its gradients, and of its logits, over fresh draws.

    Expectation over transformation: Athalye, Engstrom, Ilyas and Kwok 2018.
    """

    draws: int = 20

    def __post_init__(self) -> None:
        require_positive(self, "draws")

    def wrap(self, model: Classifier, problem: Problem) -> Classifier:
        return averaged(model, self.draws)


def averaged(model: Classifier, draws: int) -> Classifier:
    """A random model as the mean of several draws; any other as it is."""
    return replace(model, draws=draws) if model.random else model
