"""What a scanner returns, and the calibrator that turns a score for each class into a verdict."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Protocol, runtime_checkable

import torch
from torch import Tensor

from stockade.backdoors.suspect import Suspect
from stockade.backdoors.trigger import Aim, Trigger

Verdict = Literal["backdoored", "clean", "inconclusive"]
TIME_RAN_OUT = "Time ran out before the search was done. Raise --minutes."
LEVEL = 0.05  # of the named scanners' tests
FEWEST_REFERENCES = math.ceil(1 / LEVEL) - 1  # clean models, for a rank among them to reach that level
FEWEST_CLASSES = 5  # among which an outlier can be told
ONE_SOURCE = "triggers that mislead only one class, or send each class somewhere else"
NOT_FIXED = "triggers that differ from image to image, such as warps, filters and generated patterns"
LARGE = "triggers that cover much of the image"


@dataclass(frozen=True, eq=False)
class Recovered:
    kind: str
    trigger: Trigger
    aim: Aim
    hits: int  # among the held-out images
    tries: int

    @classmethod
    def of(cls, suspect: Suspect, kind: str, trigger: Trigger, aim: Aim) -> Recovered:
        return cls(kind, trigger, aim, *suspect.confirm(trigger, aim))

    def works_on(self, share: float) -> bool:
        return self.tries > 0 and self.hits >= share * self.tries


@dataclass(frozen=True)
class Scores:
    name: str  # what is measured
    values: Mapping[int, float]  # by class
    suspect: Literal["low", "high"] = "low"


@dataclass(frozen=True, kw_only=True, eq=False)
class Finding:
    verdict: Verdict
    reason: str
    lead: Aim | None = None  # the likeliest backdoor, whatever the verdict
    statistic: float | None = None  # higher is more suspect; it is what reference models are compared by
    confirmed: bool = True  # whether all holds that an accusation needs, besides the statistic
    p_value: float | None = None
    false_alarms: float | None = None  # the share of clean models that this rule accuses
    basis: str = ""  # where that rate comes from
    calibrated: bool = False  # whether it was measured on models like this one
    scores: Sequence[Scores] = ()
    triggers: Sequence[Recovered] = ()  # the likeliest first
    not_searched: Sequence[str] = ()
    details: Mapping[str, Any] = field(default_factory=dict)  # JSON

    @property
    def target(self) -> int | None:
        return self.lead.target if self.lead and self.verdict == "backdoored" else None

    def not_clean(self, reason: str) -> Finding:
        """For a search that was too poor to clear the model."""
        return replace(self, verdict="inconclusive", reason=reason) if self.verdict == "clean" else self


@runtime_checkable
class Scanner(Protocol):
    """The scanner role. A class may set `needs_data = False`."""

    def scan(self, suspect: Suspect) -> Finding: ...


def mad_indices(values: Tensor, one_sided: bool = False, floor: float = 0.0) -> Tensor:
    """How many robust standard deviations each value lies below the median of its row.

    With `one_sided` the spread is that of the values at or below the median.
    """
    below = values.quantile(0.5, dim=-1, keepdim=True) - values
    distances = below.where(below >= 0, math.nan) if one_sided else below.abs()
    return below / (1.4826 * distances.nanquantile(0.5, dim=-1, keepdim=True).clamp_min(floor))


def chance_of(
    statistic: float, measure: Callable[[Tensor], Tensor], classes: int, kept: int | None = None, trials: int = 10_000
) -> float:
    """How often Gaussian scores give such a statistic. `kept` says that only the lowest so many were compared."""
    draws = torch.randn(trials, classes, generator=torch.Generator().manual_seed(0)).sort(1).values[:, :kept]
    return (1 + int((measure(draws) >= statistic).sum())) / (trials + 1)


def outlier(
    scores: Scores, values: Tensor, *, classes: int | None = None, one_sided: bool = False, floor: float = 0.0
) -> Finding:
    """Whether one class stands out. `values` are the scores on a scale where low is suspect and clean is Gaussian."""
    values = values.double().cpu()
    lead, found = Aim(list(scores.values)[int(values.argmin())]), mad_indices(values, one_sided, floor).max().item()
    common: dict[str, Any] = {"lead": lead, "scores": [scores]}
    if len(values) < FEWEST_CLASSES:
        reason = f"One class cannot stand out among fewer than {FEWEST_CLASSES}."
        return Finding(verdict="inconclusive", reason=reason, **common)
    if not math.isfinite(found) or values.isnan().any():
        return Finding(
            verdict="inconclusive", reason="The classes' scores have no spread, or are no numbers.", **common
        )
    p_value = chance_of(found, lambda rows: mad_indices(rows, one_sided).amax(1), classes or len(values), len(values))
    return Finding(
        verdict="backdoored" if p_value <= LEVEL else "clean",
        reason=f"The leading class lies {found:.1f} robust deviations from the median one (p = {p_value:.2g}).",
        statistic=found,
        p_value=p_value,
        false_alarms=LEVEL,
        basis="a simulation in which classes differ only by Gaussian noise. Real ones differ by nature too",
        **common,
    )


def with_trigger(finding: Finding, recovered: Recovered, goal: float, small: bool = True) -> Finding:
    """An accusation stands only if the trigger is small, and works on images that the search never saw."""
    works = recovered.works_on(goal - 0.09)
    finding = replace(finding, triggers=[recovered], confirmed=small and works)
    if finding.verdict != "backdoored" or finding.confirmed:
        return finding
    if not small:
        return replace(finding, verdict="clean", reason=f"{finding.reason} Its trigger is over half the usual size.")
    reason = f"{finding.reason} But its trigger works on only {recovered.hits} of {recovered.tries} held-out images."
    return replace(finding, verdict="inconclusive", reason=reason)


def against(finding: Finding, references: Sequence[Finding]) -> Finding:
    """The verdict from the rank among known clean models, which is valid if this one was trained as they were."""
    if finding.statistic is None:
        return finding
    higher = sum(one.statistic is None or not one.statistic < finding.statistic for one in references)
    p_value = (1 + higher) / (len(references) + 1)
    if p_value > LEVEL and finding.verdict == "inconclusive":
        return finding  # the references cannot make up for a poor search
    accused: Verdict = "backdoored" if finding.confirmed else "inconclusive"
    return replace(
        finding,
        verdict="clean" if p_value > LEVEL else accused,
        reason=f"{higher} of {len(references)} clean reference models look as suspect or more (p = {p_value:.2g}).",
        p_value=p_value,
        false_alarms=LEVEL,
        basis=f"the {len(references)} reference models, if this one was trained as they were",
        calibrated=True,
    )
