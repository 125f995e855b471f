"""The reports of `train` and of the demo."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import ClassVar

from stockade.core.model import Model
from stockade.reports.report import NOT_JSON, Report, Writers
from stockade.reports.robustness import RobustnessReport


@dataclass(kw_only=True, repr=False, eq=False)
class TrainReport(Report):
    images_per_second: float
    training_seconds: float  # learning alone, with any helper networks, and over all resumptions
    epochs: list[dict[str, float]]
    kept_epoch: int | None
    validation_images: int
    collapses: list[int]  # epochs
    stopped: str | None
    overlaps: bool  # whether audited images were among those learned from
    audit: RobustnessReport  # on held-out images; at eps 0 where there was no threat
    model: Model = field(metadata=NOT_JSON)
    save_model: Callable[[Model, Path], None] = field(metadata=NOT_JSON)

    template: ClassVar = "train.html"
    signs_of_a_run: ClassVar = ("report.json", "checkpoint/job.pt")
    outputs: ClassVar = ("model",)

    def writers(self) -> Writers:
        return {"model": partial(self.save_model, self.model)}


@dataclass(kw_only=True, repr=False, eq=False)
class DemoReport(Report):
    before: RobustnessReport
    after: RobustnessReport
    hardening: TrainReport = field(metadata=NOT_JSON)

    template: ClassVar = "demo.html"
    outputs: ClassVar = ("model",)

    def writers(self) -> Writers:
        return self.hardening.writers()
