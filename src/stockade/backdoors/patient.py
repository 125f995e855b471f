"""What a repair is given: a model, trusted images, and the training loop."""

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import ClassVar, Protocol, runtime_checkable

from torch import nn

from stockade.backdoors.finding import Finding
from stockade.backdoors.suspect import Suspect
from stockade.backdoors.workshop import Workshop
from stockade.core.images import Images
from stockade.core.model import Model


@dataclass(frozen=True, kw_only=True, eq=False)
class Patient(Workshop):
    """It knows no true trigger, so a repair can tune itself only on what a defender has."""

    watched: Images  # to choose settings on
    scan: Callable[[], Finding] = lambda: Finding(verdict="inconclusive", reason="")  # the default scan of `model`
    suspect: Suspect  # the same model and images, for a search

    activity: ClassVar = "Repairing"

    def accuracy(self, model: nn.Module, images: Images | None = None) -> float:
        return super().accuracy(model, images or self.watched)

    @functools.cached_property
    def baseline(self) -> float:
        return self.accuracy(self.model)

    def boldest[Setting](
        self, name: str, settings: Iterable[Setting], make: Callable[[Setting], Model], cost: float
    ) -> Model:
        """The model from the first setting that loses at most `cost` of accuracy, or else an unchanged one."""
        for setting in settings:
            if self.accuracy(model := make(setting)) >= self.baseline - cost - 1e-6:
                self.notes.append(f"The {name} is {setting:g}: the boldest that costs at most {100 * cost:g} points.")
                return model
        self.notes.append(f"Every {name} costs over {100 * cost:g} points of accuracy, so the model is unchanged.")
        return self.copy()


@runtime_checkable
class Repair(Protocol):
    """The repair role. A class may set `needs_data = False`; its patient's images are then empty."""

    def repair(self, patient: Patient) -> Model:
        """A changed `patient.copy()`."""
        ...
