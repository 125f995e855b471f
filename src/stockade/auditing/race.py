"""Many (image, wrong class) pairs climb a ladder of searches, and effort goes to those that can still arrive."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from stockade.attacks.ascent import Found
from stockade.attacks.losses import rival_margin
from stockade.auditing.climbs import Climb
from stockade.auditing.search import Case
from stockade.core.classifier import Classifier
from stockade.core.problem import indices, pick, without

RIVALS = 9  # wrong classes for each image, so that the cost does not grow with the class count
SAFETY = 1.6  # a pair is dropped only if it needs this many times the largest gain that any other has made
NEAR = 0.02  # and never if it is within this share of the scale


class Race:
    """The pruning rule is measured, never assumed.

    A sample of pairs, the scouts, climbs the whole ladder whatever its margins. What any pair has gained since a
    rung bounds what another can hope for from there: that is the rung's reach. Pairs within reach go on, their
    gains join the evidence, and if the reach grows, pairs that were dropped come back.
    """

    def __init__(self, case: Case, truth: Classifier, guide: Classifier, ladder: Sequence[Climb]) -> None:
        self.case, self.truth, self.guide, self.ladder = case, truth, guide, ladder
        rows = case.standing
        problem, points = case.problem[rows], case.found.point[rows]
        before, after = (
            without(logits, problem.labels) - pick(logits, problem.labels)[:, None]
            for logits in (guide(problem.clean), guide(points))
        )
        self.width = min(RIVALS, before.shape[1] - 1)
        rivals = torch.maximum(before, after).topk(self.width).indices
        self.images, self.rivals = rows.repeat_interleave(self.width), rivals.flatten()
        self.noise = case.problem.noise[self.images].fork(self.rivals)
        margins = after.gather(1, rivals).flatten()
        self.best = Found(case.found.point[self.images], margins, torch.zeros_like(margins, dtype=torch.bool))
        self.level = torch.zeros_like(self.images)  # rungs climbed
        self.history = margins.new_zeros(len(ladder) + 1, len(margins))  # each pair's margin on reaching each level
        self.history[0] = before.gather(1, rivals).flatten()

        gains = after.amax(1) - before.amax(1)
        self.scale = float(gains.clamp_min(0).median())  # what the budget typically buys, in logits
        self.stuck = rows[~(gains > 0)]  # no gradient step helped these, so their margins predict nothing

    @property
    def gap(self) -> Tensor:
        """How far each pair is from the boundary; infinite once its image is broken."""
        gap = -torch.maximum(self.best.loss, self.history[0])
        return gap.nan_to_num(0.0).masked_fill(self.case.found.solved[self.images], math.inf)

    def gains(self, level: int) -> Tensor:
        """What the pairs that went beyond a level have gained since."""
        return (self.best.loss - self.history[level])[self.level > level].nan_to_num(0.0, 0.0, 0.0)

    def reach(self, level: int) -> float:
        if (self.level == len(self.ladder)).sum() < 6:
            return math.inf
        return max(SAFETY * float(self.gains(level).max()), NEAR * self.scale)

    def scout(self, count: int) -> None:
        """Send pairs up the whole ladder: from near the boundary to far from it, at several ranks of rival."""
        by_gap = self.gap.view(-1, self.width)[:, 0].argsort(stable=True)
        turns = torch.arange(count, device=by_gap.device)
        scouts = by_gap[turns * len(by_gap) // count] * self.width + turns % min(3, self.width)
        wanted = torch.isin(self.images, self.stuck).index_fill_(0, scouts, True)
        for level in range(len(self.ladder)):
            # Pairs that are all but sure to be within reach go along, which saves a second round of small batches.
            # This guess, a fifth as far at each rung, only ever adds work early. It drops nothing.
            self._promote(level, wanted | (self.gap <= max(2 / 5**level, 0.05) * self.scale))

    def finish(self, pairs: Tensor) -> None:
        """Take these pairs to the top of the ladder, whatever their margins."""
        wanted = torch.zeros_like(self.best.solved).index_fill_(0, pairs, True)
        for level in range(len(self.ladder)):
            self._promote(level, wanted)

    def settle(self) -> None:
        """Promote pairs until none is within reach of its level."""
        while sum(self._promote(level, self.gap <= self.reach(level)) for level in range(len(self.ladder))):
            pass

    def _promote(self, level: int, wanted: Tensor) -> int:
        pairs = indices(wanted & (self.level == level) & self.gap.isfinite())
        self.climb(self.ladder[level], pairs)
        self.level[pairs] += 1
        self.history[level + 1, pairs] = self.best.loss[pairs]
        return len(pairs)

    def climb(self, climb: Climb, pairs: Tensor) -> None:
        case = self.case
        for block in case.blocks(pairs):
            with case.log.stage(climb.name, len(block)) as effort:
                problem = replace(case.problem[self.images[block]], noise=self.noise[block])
                loss = rival_margin(problem.labels, self.rivals[block])
                self.best.offer(climb.run(self.truth, self.guide, problem, loss, self.best.point[block]), block)
                standing = len(case.standing)
                for rank in (block % self.width).unique():  # one rank at a time, so that the images are distinct
                    ranked = block[block % self.width == rank]
                    case.found.offer(self.best[ranked], self.images[ranked])
                effort.broken += standing - len(case.standing)
