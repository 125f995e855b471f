"""The report of `guard`."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

from stockade.core.guarded import Guarded
from stockade.core.model import Model
from stockade.extraction.costs import Costs
from stockade.reports.report import NOT_JSON, Report, Writers
from stockade.reports.robustness import RobustnessReport


@dataclass(kw_only=True, repr=False, eq=False)
class GuardReport(Report):
    """The counts are of held-out images that played no part in fitting or in setting thresholds. Each got one draw."""

    images: int
    bare_correct: int
    clean_correct: int  # right, and not rejected
    rejected: int
    false_alarm_rate: float
    false_alarm_interval: tuple[float, float]
    audit: RobustnessReport | None
    honest: dict[str, Any] | None  # behind guards against theft: how the answers changed
    costs: Costs | None = field(metadata=NOT_JSON)
    model: Guarded = field(metadata=NOT_JSON)
    save_model: Callable[[Model, Path], None] = field(metadata=NOT_JSON)

    template: ClassVar = "guard.html"
    outputs: ClassVar = ("model",)

    def writers(self) -> Writers:
        return {"model": partial(self.save_model, self.model)}
