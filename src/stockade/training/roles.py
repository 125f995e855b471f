"""What the loop asks of an objective and of an add-on."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol, runtime_checkable

from torch import Tensor, nn

from stockade.core.model import Model
from stockade.training.batch import Batch
lazy from stockade.training.course import Course
lazy from stockade.training.learner import Learner


@runtime_checkable
class Objective(Protocol):
    """The objective role. Both calls find the model in train mode. See docs/training-methods.md for optional parts."""

    def craft(self, model: nn.Module, batch: Batch) -> Any:
        """What to learn from; as a rule, perturbed images. It leaves no gradient on the weights."""
        ...

    def score(self, model: nn.Module, batch: Batch, crafted: Any) -> Tensor:
        """The mean loss. It may be called twice with the same arguments."""
        ...


class Addon:
    """The training-addon role. A subclass overrides some of these, which are listed in the order they run."""

    def prepare(self, model: Model, course: Course) -> Course:
        """Once, before training."""
        return course

    def undecayed(self, learner: Learner) -> list[Tensor]:
        """Weights to spare from weight decay."""
        return []

    def transform(self, learner: Learner, batch: Batch) -> Batch:
        return batch

    @contextmanager
    def around_update(self, learner: Learner, batch: Batch, score: Callable[[], Tensor]) -> Iterator[None]:
        """Scoring and the optimiser's step happen inside."""
        yield

    def penalty(self, learner: Learner, batch: Batch) -> Tensor | float:
        return 0.0

    def after_update(self, learner: Learner) -> None:
        pass

    def result(self, learner: Learner) -> dict[str, Tensor] | None:
        """The weights to validate and return, if not the live ones."""
        return None
