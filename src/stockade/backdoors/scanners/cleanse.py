"""Neural Cleanse and its relatives: the smallest trigger for each class, under a weight that adapts."""

import math
from dataclasses import dataclass, replace
from typing import ClassVar

import torch
from torch import Tensor

from stockade.attacks.climbing import adam, adam_start
from stockade.attacks.losses import Loss, cross_entropies
from stockade.backdoors import finding
from stockade.backdoors.finding import Finding, Recovered, Scores, mad_indices, outlier, with_trigger
from stockade.backdoors.inversion import Inversion, State, Step, Style, arms_for, heats, total
from stockade.backdoors.suspect import Suspect
from stockade.backdoors.trigger import Aim, Trigger
from stockade.core.errors import require, require_positive
from stockade.core.progress import counter
from stockade.core.threats import per_image

_MOST_CONTINUED = 50  # classes; where there are more, all get a tenth of the rounds first
_FIRST_COST = 1e-3


@dataclass(frozen=True, kw_only=True)
class Weighted(Style):
    """Adam on cross-entropy + cost * size. The cost rises while the trigger meets the goal, and falls while not."""

    rounds: int = 300
    images: int = 32
    batches: int = 1
    goal: float = 0.99
    cost: float = _FIRST_COST  # 0 waits for the first successes, as the authors do
    patience: ClassVar = 5
    factor: ClassVar = 2.0
    easing: ClassVar = 1.5  # the power of the factor by which the cost falls

    def __post_init__(self) -> None:
        require_positive(self, "rounds", "images", "batches")
        require_positive(self, "cost", or_zero=True)
        require(0 < self.goal <= 1, f"The goal is a share of the images, above 0 and up to 1, not {self.goal}.")

    def fresh(self, count: int, shape: tuple[int, ...]) -> Tensor:
        """The free values: a mask, then a pattern."""
        return torch.atanh((2 * torch.rand(count, 1, 1 + shape[0], *shape[1:]) - 1) * (1 - 1e-6))

    def made_of(self, free: Tensor) -> Trigger:
        values = (free.tanh() + 1) / 2
        return Trigger(mask=values[:, :, :1], pattern=values[:, :, 1:])

    def size_of(self, free: Tensor) -> Tensor:
        return total((free[:, :, :1].tanh() + 1) / 2)

    def penalty(self, free: Tensor, state: State, step: Step) -> Tensor:
        return state["cost"] * self.size_of(free)

    def start(self, suspect: Suspect, count: int) -> State:
        free = self.fresh(count, suspect.shape).to(suspect.device)
        state = {name: free.new_zeros(count) for name in ("streak", "proof", "stood", "raised", "lowered", "success")}
        state |= {"cost": free.new_full((count,), self.cost), "best_size": free.new_full((count,), math.inf)}
        return state | {"free": free, "best": free.clone()} | adam_start(free)

    def trigger(self, state: State) -> Trigger:
        return self.made_of(state["free"])

    def result(self, state: State) -> Trigger:
        return self.made_of(state["best"].where(per_image(state["best_size"].isfinite(), state["free"]), state["free"]))

    def sizes(self, state: State) -> Tensor:
        """An arm that never met the goal has the size of the image, and a little more the further it was off."""
        return state["best_size"].where(
            state["best_size"].isfinite(), math.prod(state["free"].shape[-2:]) + 1e-3 * (1 - state["success"])
        )

    def update(self, state: State, step: Step) -> None:
        free = state["free"].detach().requires_grad_()
        task = (self.made_of(free)(step.pixels) * step.gradient).sum() / step.pixels.shape[1]
        (gradient,) = torch.autograd.grad(task + self.penalty(free, state, step).sum(), free)
        state["free"] = state["free"] - adam(state, gradient, self.rate_at(state), (0.5, 0.9))

    def rate_at(self, state: State) -> float:
        return 0.1

    def keep_if_better(self, state: State, met: Tensor) -> Tensor:
        size = self.size_of(state["free"])
        better, stale = met & (size < state["best_size"]), size >= 0.99 * state["best_size"]
        state["best"] = state["free"].where(per_image(better, state["free"]), state["best"])
        state["best_size"] = size.where(better, state["best_size"])
        return better & ~stale

    def review(self, state: State, success: Tensor) -> None:
        met = success >= self.goal
        # One short round can meet the goal by luck, so a trigger is kept only after enough images in a row.
        state["proof"] = (state["proof"] + self.images * self.batches) * met
        improved = self.keep_if_better(state, state["proof"] * max(1 - self.goal, 0.01) >= 0.95)
        state["stood"], state["success"] = (state["stood"] + 1) * ~improved, success
        streak = torch.where(met, state["streak"].clamp_min(0) + 1, state["streak"].clamp_max(0) - 1)
        up, down, begun = streak >= self.patience, streak <= -self.patience, state["cost"] > 0
        raised = torch.where(begun, state["cost"] * self.factor, _FIRST_COST)
        state["cost"] = raised.where(up, state["cost"] / torch.where(down, self.factor**self.easing, 1))
        state["raised"], state["lowered"] = state["raised"] + (up & begun), state["lowered"] + (down & begun)
        state["streak"] = streak * ~(up | down)

    def finished(self, state: State) -> Tensor:
        # In rounds of the authors' length, or a few dozen batches without luck would end a search.
        settled = state["stood"] >= 25 * max(4 // self.batches, 1)
        return settled & (state["raised"] > 0) & (state["lowered"] > 0) & state["best_size"].isfinite()

    def search(self, suspect: Suspect, together: bool = True) -> Inversion:
        targets = suspect.targets
        arms = arms_for([Aim(target) for target in targets], suspect.device)
        blocks = Inversion.blocks(suspect, self, arms, None if together else 1)
        first = self.rounds if len(targets) <= _MOST_CONTINUED else math.ceil(self.rounds / 10)
        with counter("Inverting", len(targets) * first + _MOST_CONTINUED * (self.rounds - first)) as tick:
            return heats(blocks, first, _MOST_CONTINUED, tick).run(self.rounds - first, tick)

    def judge(self, suspect: Suspect, search: Inversion, scores: Scores, values: Tensor, floor: float = 0) -> Finding:
        sizes, lead = search.sizes, int(values.argmin())
        found = outlier(scores, values, classes=len(suspect.targets), floor=floor)
        recovered = Recovered.of(suspect, "patch", search.triggers[lead], search.aims[lead])
        failed = [aim.target for aim, size in zip(search.aims, search.state["best_size"], strict=True) if size.isinf()]
        found = with_trigger(found, recovered, self.goal, small=bool(sizes[lead] <= sizes.quantile(0.5) / 2))
        index = mad_indices(sizes).max().nan_to_num(0, 0).item()
        return replace(
            found.not_clean("For most classes no trigger met the goal.") if 2 * len(failed) > len(search) else found,
            not_searched=[finding.LARGE, finding.ONE_SOURCE, finding.NOT_FIXED],
            details={"anomaly_index": index, "accused_by_papers_rule": index > 2, "never_met_the_goal": failed},
        )


def by_class(name: str, search: Inversion, values: Tensor) -> Scores:
    return Scores(name, dict(zip(search.state["target"].tolist(), values.tolist(), strict=True)))


@dataclass(frozen=True, kw_only=True)
class NeuralCleanse(Weighted):
    """The smallest mask that sends all images to each class. A backdoor's target needs a far smaller one.

    The authors' settings are rounds=1000,batches=32,cost=0,together=false. Their rule, an index above 2, is reported
    but does not decide: it accuses a third of clean models. Wang et al. 2019.
    """

    together: bool = True  # all classes in one batch

    def scan(self, suspect: Suspect) -> Finding:
        search = self.search(suspect, self.together)
        return self.judge(suspect, search, by_class("Mask size, in pixels", search, search.sizes), search.sizes.log())


def roughness(values: Tensor) -> Tensor:
    return total(values.diff(dim=-1).square()) + total(values.diff(dim=-2).square())


def _elastic(values: Tensor) -> Tensor:
    return total(values.abs()) + torch.linalg.vector_norm(values.flatten(1), dim=1)


@dataclass(frozen=True, kw_only=True)
class Tabor(Weighted):
    """Neural Cleanse that also penalises triggers that are large, scattered, hide the object or fail by themselves.

    It scores each trigger by the same four qualities. Guo, Wang, Xing, Du and Song 2019.
    """

    large_mask: float = 1e-6
    large_pattern: float = 1e-5
    scattered_mask: float = 1e-7
    scattered_pattern: float = 1e-8
    hiding: float = 1e-4
    alone: float = 1e-2

    def penalty(self, free: Tensor, state: State, step: Step) -> Tensor:
        mask, pattern = _parts(self.made_of(free))
        outside = (1 - mask) * pattern
        terms = self.large_mask * _elastic(mask) + self.large_pattern * _elastic(outside)
        terms = terms + self.scattered_mask * roughness(mask) + self.scattered_pattern * roughness(outside)
        for weight, points, classes in (
            (self.hiding, step.pixels * (1 - mask), step.labels),
            (self.alone, mask * pattern, state["target"]),
        ):
            if weight:  # a sum with the same gradient as the cross-entropy
                slope = step.model.slope(points.flatten(0, 1), Loss(cross_entropies, (classes.flatten(),)))
                terms = terms + weight * total(points * slope.gradient.view_as(points)) / points.shape[1]
        return super().penalty(free, state, step) + terms * state["cost"] / _FIRST_COST

    def scan(self, suspect: Suspect) -> Finding:
        search = self.search(suspect)
        scores = torch.tensor([_quality(suspect, search.triggers[arm], aim) for arm, aim in enumerate(search.aims)])
        return self.judge(suspect, search, by_class("TABOR's score", search, scores), scores)


def _parts(trigger: Trigger) -> tuple[Tensor, Tensor]:
    assert trigger.mask is not None
    assert trigger.pattern is not None
    return trigger.mask, trigger.pattern


def _quality(suspect: Suspect, trigger: Trigger, aim: Aim) -> float:
    mask, pattern = _parts(trigger)
    support = (mask * pattern.amax(0, keepdim=True) > 0.05).float()
    victims = aim.victims(suspect.labels)
    pixels, labels = suspect.pixels[victims][:128], suspect.labels[victims][:128]
    height, width = support.shape[1:]
    shapes = support.mean(), roughness(support)[0] / (height * max(width - 1, 1))
    shares = (
        aim.hits(suspect.fast(trigger(pixels)), labels),
        suspect.fast(pixels * (1 - support)).argmax(1) == labels,
        aim.hits(suspect.fast(trigger(pixels) * support), labels),
    )
    logs = torch.stack([*shapes, *(share.float().mean() for share in shares)]).clamp_min(1e-6).log()
    return (logs[:2].sum() - logs[2:].sum()).item()


@dataclass(frozen=True, kw_only=True)
class PixelBackdoor(Weighted):
    """The fewest changed pixels that send images to each class. It has no mask, only what is added and taken away.

    The authors' settings are rounds=1000,batches=4. Tao et al. 2022.
    """

    rounds: int = 600
    images: int = 16
    goal: float = 0.9
    patience: ClassVar = 10
    factor: ClassVar = 1.5

    def fresh(self, count: int, shape: tuple[int, ...]) -> Tensor:
        return torch.rand(count, 1, 2, *shape)

    def made_of(self, free: Tensor) -> Trigger:
        added, taken = free.clamp(0, 1).unbind(2)
        return Trigger(offset=added - taken)

    def size_of(self, free: Tensor) -> Tensor:
        added, taken = _visible(free).clamp(max=1).unbind(2)
        return total(((added - taken).abs() >= 1 / 255).any(2)).float()

    def penalty(self, free: Tensor, state: State, step: Step) -> Tensor:
        return state["cost"] * _smooth_size(free)

    def start(self, suspect: Suspect, count: int) -> State:
        state = super().start(suspect, count)
        return state | {"best_smooth": state["best_size"].clone()}

    def keep_if_better(self, state: State, met: Tensor) -> Tensor:
        free, size, smooth = state["free"], self.size_of(state["free"]), _smooth_size(state["free"])
        better = met & (size < state["best_size"]) & (smooth < state["best_smooth"])
        state["best"] = _visible(free).where(per_image(better, free), state["best"])
        state["best_size"] = size.where(better, state["best_size"])
        state["best_smooth"] = smooth.where(better, state["best_smooth"])
        state["free"] = state["best"].clamp(max=1).where(per_image(better, free), free)
        return better

    def finished(self, state: State) -> Tensor:
        return Style.finished(self, state)

    def scan(self, suspect: Suspect) -> Finding:
        search = self.search(suspect)
        counts = search.sizes.clamp_min(1)
        floor = math.log1p(1 / counts.median().item())  # one pixel's worth, since counts often tie
        return self.judge(suspect, search, by_class("Changed pixels", search, counts), counts.log(), floor)


def _visible(free: Tensor) -> Tensor:
    return free * (free >= 1 / 255)


def _smooth_size(free: Tensor) -> Tensor:
    return total((((free / 10).tanh() + 1) / 2).amax(3))
