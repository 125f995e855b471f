"""What the private methods have in common, and the claim that a model folder carries."""

from collections.abc import Sequence
from dataclasses import dataclass
from decimal import ROUND_CEILING, Context
from typing import Any, ClassVar, NamedTuple

from stockade.core.model import Model
from stockade.training.course import Course
from stockade.training.loop import History
from stockade.training.objectives.one_step import Standard
from stockade.training.recipe import Recipe


class Release(NamedTuple):
    """Nothing in it is computed from the private images."""

    guarantee: dict[str, Any]  # JSON, with at least epsilon, delta, neighbours and images
    history: History
    recipe: Recipe | None = None
    notes: Sequence[str] = ()


@dataclass(frozen=True, kw_only=True)
class Private(Standard):
    """The private-objective role."""

    epsilon: float = 1
    network: ClassVar = "linear"  # where no model is given

    @property
    def takes_encoder(self) -> bool:
        return True

    def release(self, model: Model, course: Course, changes: dict[str, Any]) -> Release:
        """Train `model` in place on the course's images. `changes` are the user's, to the recipe."""
        raise NotImplementedError


def rounded_up(epsilon: float) -> str:
    """To three digits, and never less than is claimed."""
    return f"{float(Context(3, ROUND_CEILING).create_decimal(repr(float(epsilon)))):g}"


def claim_of(model: Model) -> dict[str, Any] | None:
    """The guarantee, unless the model was changed after it was given."""
    claim = model.card.history.get("privacy")
    return claim if isinstance(claim, dict) and claim.get("weights_sha256") == model.digest() else None
