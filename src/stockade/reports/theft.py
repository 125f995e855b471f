"""The report of `steal`."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Self

from stockade.core.model import Model
from stockade.extraction.costs import Costs
from stockade.reports.report import NOT_JSON, Report, Writers
from stockade.reports.robustness import percent


@dataclass(kw_only=True, repr=False, eq=False)
class StealReport(Report):
    """The first figures are those of the stronger attacker at the largest budget. `curve` has all the others."""

    queries: int
    attacker: str
    accuracy: float | None  # null without labels
    accuracy_interval: tuple[float, float] | None
    agreement: float  # with the labels of the model without its guards
    agreement_interval: tuple[float, float]
    images: int  # held out, and never queried by the attacker
    victim_accuracy: float | None
    curve: list[dict[str, Any]]
    queries_sent: int  # by all the attackers together
    honest: dict[str, Any] | None  # what the guards cost honest users
    costs: Costs | None = field(metadata=NOT_JSON)
    model: Model = field(metadata=NOT_JSON)
    save_model: Callable[[Model, Path], None] = field(metadata=NOT_JSON)

    template: ClassVar = "steal.html"
    outputs: ClassVar = ("model",)

    @classmethod
    def of(cls, **values: Any) -> Self:
        report = cls(command="steal", finding="", **values)
        thief = "an attacker who keeps only the labels" if report.attacker == "hard" else "an attacker"
        report.finding = (
            f"With {report.queries:,} queries, {thief} gets a copy that agrees with the model on "
            f"{percent(report.agreement)} of new images."
        )
        if report.accuracy is not None and report.victim_accuracy is not None:
            rates = percent(report.accuracy), percent(report.victim_accuracy)
            report.finding += f" It gets {rates[0]} right, where the model gets {rates[1]}."
        return report

    def lines(self) -> list[str]:
        lines = [f"  {one['queries']:>7,} queries, {one['attacker']}: {one['agreement']:.1%}" for one in self.curve]
        return lines + ([honest_sentence(self.honest)] if self.honest else [])

    def writers(self) -> Writers:
        return {"model": partial(self.save_model, self.model)}


def honest_sentence(honest: dict[str, Any]) -> str:
    changed = round(honest["labels_changed"] * honest["images"])
    return (
        f"The guards changed the label of {changed:,} of {honest['images']:,} honest images, and moved the "
        f"probabilities by {honest['distortion']:.2f} on average, where 2 is the most."
    )
