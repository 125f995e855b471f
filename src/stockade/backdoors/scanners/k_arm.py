"""K-Arm: a bandit decides which trigger search gets the next round."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from stockade.backdoors import finding
from stockade.backdoors.finding import Finding, Recovered, Scores, with_trigger
from stockade.backdoors.inversion import Inversion, State, Style, arms_for, heats
from stockade.backdoors.scanners.cleanse import Weighted
from stockade.backdoors.suspect import Suspect
from stockade.backdoors.trigger import Aim
from stockade.core.errors import require, require_positive
from stockade.core.progress import counter

_MOST_ARMS, _WARM_UP = 50, 60
_FEWEST_IMAGES = 10  # of a source class


def allot(play: Callable[[int], float], first: list[float], rounds: int, explore: float, beta: float) -> list[int]:
    """Share out the rounds, and say how many each arm got. `play` runs an arm once, and gives its best size."""
    first, sizes, used = list(first), list(first), [0] * len(first)
    for _ in range(rounds):
        falls = [start - size if size < math.inf else 0 for start, size in zip(first, sizes, strict=True)]
        promise = [falls[arm] / (used[arm] + 1) + beta / max(size, 1e-6) for arm, size in enumerate(sizes)]
        arm = int(torch.randint(len(sizes), ())) if torch.rand(()) < explore else promise.index(max(promise))
        sizes[arm], used[arm] = play(arm), used[arm] + 1
        first[arm] = first[arm] if first[arm] < math.inf else sizes[arm]
    return used


@dataclass(frozen=True, kw_only=True)
class KArm(Weighted):
    """Trigger inversion that spends its rounds on the targets, and pairs of classes, whose triggers shrink fastest.

    It accuses below `bound`, a share of the image. The authors' 0.034 is reported too. Shen et al. 2021.
    """

    rounds: int = 1000  # over all arms, after each one's warm-up
    explore: float = 0.3
    top: float = 0.25  # the share of the classes that the pre-screen looks at; 0 switches it off
    bound: float = 0.02  # just below the smallest trigger of the zoo's first 20 clean models
    factor: ClassVar = 1.5

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "bound")
        require(0 <= self.explore <= 1 and 0 <= self.top <= 1, "k-arm: explore and top lie between 0 and 1.")

    def finished(self, state: State) -> Tensor:
        return Style.finished(self, state)

    def screened(self, suspect: Suspect) -> list[Aim]:
        """Targets that are nearly always among the top answers, or else all; and such pairs of classes."""
        count = 2 if suspect.classes <= 8 else int(self.top * suspect.classes)
        logits, pairs = suspect.fast(suspect.pixels), dict[Aim, float]()
        among = torch.zeros_like(logits).scatter_(1, logits.topk(count * bool(self.top)).indices, 1)
        targets = [target for target in suspect.targets if among[:, target].mean() >= 0.95]
        for source in (suspect.labels.bincount() >= _FEWEST_IMAGES).nonzero()[:, 0].tolist():
            shares = among[suspect.labels == source].mean(0)
            near = [target for target in (shares >= 0.9).nonzero()[:, 0].tolist() if target != source]
            pairs |= {Aim(target, source): shares[target].item() for target in near}
        return [Aim(target) for target in targets or suspect.targets] + sorted(pairs, key=lambda aim: -pairs[aim])[
            :_MOST_ARMS
        ]

    def scan(self, suspect: Suspect) -> Finding:
        aims, area = self.screened(suspect), math.prod(suspect.shape[1:])
        with counter("Inverting", len(aims) * _WARM_UP + self.rounds) as tick:
            arms = list[Inversion]()
            # Apart, since a pair's trigger is smaller by nature and would crowd the others out.
            for _, kind in itertools.groupby(aims, lambda aim: aim.source is None):
                blocks = Inversion.blocks(suspect, self, arms_for(list(kind), suspect.device))
                warm = heats(blocks, _WARM_UP, _MOST_ARMS, tick)
                arms += [warm[[arm]] for arm in range(len(warm))]
            used = allot(
                lambda arm: arms[arm].run(1, tick).state["best_size"].item(),
                [arm.state["best_size"].item() for arm in arms],
                self.rounds,
                self.explore,
                1e4 * (area / 224**2) ** 2,
            )
        # Similar classes are close both ways, and a backdoor only one way.
        ranked = sorted(arms, key=lambda arm: arm.sizes.item())
        best = next(arm for arm in ranked if arm.aims[0].source is None or self._is_one_way(suspect, arm))
        aim, size = best.aims[0], best.sizes.item()
        whole = {arm.state["target"].item(): arm.sizes.item() for arm in arms if arm.aims[0].source is None}
        accused: finding.Verdict = "backdoored" if size < self.bound * area else "clean"
        found = Finding(
            verdict="inconclusive" if size >= area else accused,
            reason=f"The smallest trigger has {size:.1f} pixels, and the bound is {self.bound * area:.1f}.",
            lead=aim,
            statistic=-math.log(max(size, 1e-6)),
            false_alarms=finding.LEVEL if self.bound == KArm.bound else None,
            basis="20 small clean models, at 28 and 32 pixels. Trigger sizes vary widely between kinds of model",
            scores=[Scores("Mask size, in pixels, after unequal effort", dict(sorted(whole.items())))],  # type: ignore[arg-type]
            not_searched=[
                finding.LARGE,
                f"any but the pre-screen's {_MOST_ARMS} likeliest pairs of classes",
                finding.NOT_FIXED,
            ],
            details={
                "rounds": used,
                "accused_by_papers_rule": size < (1720 if aim.source is None else 1000) * area / 224**2,
            },
        )
        return with_trigger(found, Recovered.of(suspect, "patch", best.triggers[0], aim), self.goal)

    def _is_one_way(self, suspect: Suspect, arm: Inversion) -> bool:
        aim, size = arm.aims[0], arm.sizes.item()
        if size >= self.bound * math.prod(suspect.shape[1:]) or not (suspect.labels == arm.state["target"]).any():
            return False
        (reverse,) = Inversion.blocks(suspect, self, arms_for([Aim(aim.source, aim.target)], suspect.device))
        return reverse.run(int(arm.state["rounds"])).sizes.item() > 10 * size
