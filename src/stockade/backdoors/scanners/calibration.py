"""How the default scan weighs its evidence, and the bounds that a zoo of clean models puts on it."""

import functools
import json
import math
from dataclasses import dataclass
from importlib import resources
from statistics import NormalDist
from typing import Any

import torch
from torch import Tensor

from stockade.backdoors.finding import FEWEST_CLASSES, Finding, Recovered, Verdict
from stockade.backdoors.suspect import Suspect

FALSE_ALARMS = 0.01
_STRANGER = 1.3  # how far past the bound a model must be, if the zoo has none like it


@functools.cache
def zoo() -> dict[str, Any]:
    """Written by benchmarks/scan_zoo.py."""
    return json.loads(resources.files(__package__).joinpath("calibration.json").read_text(encoding="utf-8"))


def _standing_out(values: Tensor, floor: float) -> Tensor:
    """Distance below the median in robust deviations, which are kept in bounds: ten classes give a poor estimate."""
    below = values.quantile(0.5) - values
    return below / (floor + (1.4826 * below.abs().quantile(0.5)).clamp(max=0.6))


@dataclass(frozen=True, eq=False)
class Evidence:
    """Each tensor has a value for each class that was searched."""

    patch: Tensor
    pattern: Tensor
    swing: Tensor
    growth: Tensor
    aimless: float  # the patch that only has to mislead

    @functools.cached_property
    def by_kind(self) -> Tensor:
        natural = self.swing.log()
        patch, pattern = self.patch.log() + 1.5 * natural, self.pattern.log() + natural
        joint = 0.7 * patch + 0.3 * pattern - 0.5 * self.growth
        return torch.stack([_standing_out(patch, 0.4), _standing_out(pattern, 0.3), _standing_out(joint, 0.35)])

    @property
    def suspicion(self) -> Tensor:
        """Scaled to ten classes, since the highest of many values is higher by chance."""
        tails = (NormalDist().inv_cdf(1 - FALSE_ALARMS / count) for count in (10, max(len(self.patch), 10)))
        return self.by_kind.amax(0) * next(tails) / next(tails)

    @property
    def statistics(self) -> dict[str, float]:
        return {"targeted": self.suspicion.max().item(), "aimless": math.log(self.patch.min().item() / self.aimless)}

    @property
    def excess(self) -> dict[str, float]:
        """Each statistic's place: 0 is a typical clean model's, and 1 the bound."""
        known = zoo()["statistics"]
        return {
            name: (value - known[name]["mean"]) / (known[name]["bound"] - known[name]["mean"])
            for name, value in self.statistics.items()
        }

    @property
    def points_nowhere(self) -> bool:
        return self.excess["aimless"] >= 1

    @property
    def is_crowded(self) -> bool:
        """Whether four classes are about equally suspect, which one trigger does not explain."""
        first, *others = self.suspicion.sort(descending=True).values[:4].tolist()
        return not self.points_nowhere and len(others) == 3 and others[-1] > 0.75 * first

    @property
    def leaders(self) -> list[int]:
        """The most suspect class, and up to two more that pass the bound: one trigger can help several classes."""
        first, *others = self.suspicion.argsort(descending=True)[:3].tolist()
        return [first, *(arm for arm in others if self.suspicion[arm] >= zoo()["statistics"]["targeted"]["bound"])]

    def ordered[Search](self, arm: int, patches: Search, patterns: Search) -> list[Search]:
        """The kind with the stronger evidence first."""
        return [patches, patterns] if self.by_kind[0, arm] >= self.by_kind[1, arm] else [patterns, patches]

    def to_json(self) -> dict[str, Any]:
        values = {name: getattr(self, name) for name in ("patch", "pattern", "swing", "growth")}
        return {name: value.tolist() for name, value in values.items()} | {"aimless": self.aimless}


def strangeness(suspect: Suspect, usual_settings: bool) -> str | None:
    """How this scan differs from those of the zoo, if it does."""
    sides, classes = zoo()["sides"], zoo()["classes"]
    if not all(sides[0] <= side <= sides[1] for side in suspect.shape[1:]):
        return f"images of {sides[0]} to {sides[1]} pixels"
    if not classes[0] <= suspect.classes <= classes[1]:
        return f"{classes[0]} to {classes[1]} classes"
    if len(suspect.labels) < zoo()["fewest_images"]:
        return f"at least {zoo()['fewest_images']} images to search on"
    return None if usual_settings else "the default settings"


def decide(evidence: Evidence, suspect: Suspect, classes: int, trigger: Recovered, usual_settings: bool) -> Finding:
    excess, strange = max(evidence.excess.values()), strangeness(suspect, usual_settings)
    strange = strange or ("a full search of every class" if len(evidence.patch) < classes else None)
    confirmed = trigger.works_on(0.75) and trigger.tries >= 10
    works = f"works on {trigger.hits:,} of {trigger.tries:,} held-out images"
    verdict: Verdict = "inconclusive"
    if not all(map(math.isfinite, evidence.excess.values())):
        return Finding(verdict=verdict, reason="The model's answers were not all numbers, so there is no evidence.")
    if excess >= zoo()["doubtful"] and evidence.is_crowded:
        reason = "Several classes have unusually small triggers, as in a model that has barely learned the others."
    elif excess >= (_STRANGER if strange else 1) and confirmed:
        verdict, reason = "backdoored", f"Its trigger is far smaller than clean models allow, and {works}."
    elif excess >= zoo()["doubtful"]:
        reason = f"One trigger is unusually small, and {works}, but a few clean models have such a one too."
        reason = reason if confirmed else f"One trigger is unusually small, but {works}: too few to confirm it."
    elif len(evidence.patch) < classes:
        reason = f"No class stands out, but only {len(evidence.patch):,} of {classes:,} were searched in full."
    elif classes < FEWEST_CLASSES:
        reason = f"No class stands out, but among fewer than {FEWEST_CLASSES} a backdoored one seldom would."
    elif min(suspect.shape[1:]) < zoo()["sides"][0]:
        reason = "No class stands out, but in images this small every class has a trigger as small as a backdoor's."
    else:
        verdict, reason = "clean", "No class has a trigger that stands out from the others'."
    basis = zoo()["basis"]
    return Finding(
        verdict=verdict,
        reason=reason,
        statistic=excess,
        confirmed=confirmed,
        false_alarms=None if strange else FALSE_ALARMS,
        basis=f"{basis}. That holds for {strange}, so this scan used a stricter bound" if strange else basis,
        calibrated=strange is None,
    )
