"""The reports of `train` and of the demo."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Self

from stockade.core.model import Model
from stockade.reports.checkup import CheckupReport
from stockade.reports.ownership import Keyed
from stockade.reports.report import NOT_JSON, Report, Writers
from stockade.reports.robustness import RobustnessReport
from stockade.training.loop import History


@dataclass(kw_only=True, repr=False, eq=False)
class TrainReport(Keyed):
    images_per_second: float
    training_seconds: float  # learning alone, with any helper networks, and over all resumptions
    epochs: list[dict[str, float]]
    kept_epoch: int | None
    validation_images: int = 0
    collapses: list[int]  # epochs
    stopped: str | None
    set_aside: list[int] | None  # by a method for doubtful data; indices into the whole input
    overlaps: bool = False  # whether audited images were among those learned from
    epsilon: float | None = None  # under differential privacy
    delta: float | None = None
    privacy: dict[str, Any] | None = None  # the whole guarantee, and how it was reached
    commitment: str | None = None  # to the key of any mark
    audit: RobustnessReport | None = None  # on held-out images; at eps 0 where there was no threat. An encoder has none
    model: Model = field(metadata=NOT_JSON)
    save_model: Callable[[Model, Path], None] = field(metadata=NOT_JSON)

    template: ClassVar = "train.html"
    signs_of_a_run: ClassVar = ("report.json", "checkpoint/job.pt")
    outputs: ClassVar = ("model",)

    @classmethod
    def of(cls, history: History, **rest: Any) -> Self:
        return cls(
            command="train",
            images_per_second=history.images_per_second,
            training_seconds=history.seconds + history.preparation,
            epochs=history.epochs,
            kept_epoch=history.kept,
            collapses=history.collapses,
            stopped=history.stopped,
            set_aside=history.set_aside,
            **rest,
        )

    def writers(self) -> Writers:
        return super().writers() | {"model": partial(self.save_model, self.model)}


@dataclass(kw_only=True, repr=False, eq=False)
class DemoReport(Report):
    before: RobustnessReport
    after: RobustnessReport
    checkup: CheckupReport  # of the hardened model
    hardening: TrainReport = field(metadata=NOT_JSON)

    template: ClassVar = "demo.html"
    outputs: ClassVar = ("model", "checkup")

    def lines(self) -> list[str]:
        return ["", f"Then the hardened model had a checkup. {self.checkup.finding}", *self.checkup.lines()]

    def writers(self) -> Writers:
        return self.hardening.writers() | {"checkup": self.checkup.write_into}
