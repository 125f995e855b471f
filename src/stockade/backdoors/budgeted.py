"""Trigger searches within a budget, which shrinks while the trigger works and grows while it fails.

They settle in about 60 batches, where a weighted size takes hundreds. Every batch is new to the trigger, so the
budget that they settle on is the size that it takes to mislead unseen images.
"""

import math
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from stockade.backdoors.inversion import State, Step, Style
from stockade.backdoors.suspect import Suspect
from stockade.backdoors.trigger import Trigger
from stockade.core.threats import TINY, per_image, shrink_to_sum, unit

LARGEST = 0.5


@dataclass(frozen=True, kw_only=True)
class Budgeted(Style):
    images: int = 8
    rounds: int = 60  # over which the steps shrink to a quarter
    goal: float = 0.8
    kind: ClassVar[str]
    measure: ClassVar[str]
    first_budget: ClassVar[float]

    def start(self, suspect: Suspect, count: int) -> State:
        zeros = torch.zeros(count, device=suspect.device)
        state = {"budget": zeros + self.first_budget, "most": zeros + LARGEST}
        state |= {"size": zeros, "loss": zeros, "scale": zeros}
        return state | self.fresh(count, suspect.shape, suspect.device)

    def fresh(self, count: int, shape: tuple[int, ...], device: torch.device) -> State:
        raise NotImplementedError

    def move(self, state: State, step: Step, pace: Tensor) -> None:
        raise NotImplementedError

    def update(self, state: State, step: Step) -> None:
        success, done = self.hits(state, step).float().mean(1), (state["rounds"] / self.rounds).clamp(max=1)
        goal, pace = (0.5 + done).clamp(max=self.goal), 1 - 0.75 * done
        weight = (1 / (state["rounds"] + 1)).clamp_min(0.15)
        # A trigger that falls short of the goal would have to be larger by about that much.
        for name, value in ("size", state["budget"].log() + goal - success), ("loss", step.loss):
            state[name] = state[name].lerp(value, weight)
        grown = state["budget"] * (0.6 * pace * (goal - success).clamp(max=0.3)).exp()
        state["budget"] = grown.minimum(state["most"])
        self.move(state, step, pace)

    def sizes(self, state: State) -> Tensor:
        return state["size"].exp()


def _steadied(state: State, name: str, gradient: Tensor) -> Tensor:
    """Momentum, in units of the gradient's usual size."""
    state[name] = 0.8 * state[name] - gradient / per_image(state["scale"], gradient)
    return state[name]


def _note_scale(state: State, gradient: Tensor) -> None:
    norms = gradient.flatten(1).norm(dim=1).clamp_min(1e-20)
    state["scale"] = norms.where(state["scale"] == 0, state["scale"].lerp(norms, 0.1))


@dataclass(frozen=True, kw_only=True)
class Patch(Budgeted):
    """Any pixels are replaced. The budget is the mask's mean."""

    kind: ClassVar = "patch"
    measure: ClassVar = "Share of the image that a patch must cover"
    first_budget: ClassVar = 0.06

    def fresh(self, count: int, shape: tuple[int, ...], device: torch.device) -> State:
        mask = torch.full((count, 1, 1, *shape[1:]), self.first_budget, device=device)
        pattern = torch.rand(count, 1, *shape, device=device)
        return {"mask": mask, "pattern": pattern, "mask_push": 0 * mask, "pattern_push": 0 * pattern}

    def trigger(self, state: State) -> Trigger:
        return Trigger(mask=state["mask"], pattern=state["pattern"])

    def move(self, state: State, step: Step, pace: Tensor) -> None:
        mask, pattern = state["mask"], state["pattern"]
        # Not weighted by the mask, so that a pixel has its best colour ready before the mask reaches it.
        on_pattern = step.gradient.sum(1, keepdim=True)
        on_mask = (on_pattern * pattern - (step.gradient * step.pixels).sum(1, keepdim=True)).sum(2, keepdim=True)
        _note_scale(state, on_pattern)
        turn = _steadied(state, "pattern_push", on_pattern).sign()
        state["pattern"] = pattern.addcmul(turn, per_image(0.3 * pace, turn)).clamp_(0, 1)

        push, pixels = _steadied(state, "mask_push", on_mask), state["budget"] * mask[0].numel()
        push = unit(push * ((mask < 1) | (push < 0)), 2)
        wanted = mask.addcmul(push, per_image(0.4 * pace * pixels.sqrt(), push)).clamp_min_(0).flatten(1)
        state["mask"] = shrink_to_sum(wanted, torch.ones_like(wanted), pixels).view_as(mask)


@dataclass(frozen=True, kw_only=True)
class Pattern(Budgeted):
    """A pattern is added to the whole image. The budget is its root mean square."""

    kind: ClassVar = "added pattern"
    measure: ClassVar = "Strength that an added pattern must have"
    first_budget: ClassVar = 0.05

    def fresh(self, count: int, shape: tuple[int, ...], device: torch.device) -> State:
        return {name: torch.zeros(count, 1, *shape, device=device) for name in ("offset", "push")}

    def trigger(self, state: State) -> Trigger:
        return Trigger(offset=state["offset"])

    def move(self, state: State, step: Step, pace: Tensor) -> None:
        offset, length = state["offset"], state["budget"] * math.sqrt(state["offset"][0].numel())
        stamped = step.pixels + offset
        free = ((stamped > 0) | (step.gradient < 0)) & ((stamped < 1) | (step.gradient > 0))
        gradient = (step.gradient * free).sum(1, keepdim=True)
        _note_scale(state, gradient)
        offset = offset.addcmul(unit(_steadied(state, "push", gradient), 2), per_image(0.3 * pace * length, offset))
        state["offset"] = offset * per_image(
            (length / offset.flatten(1).norm(dim=1).clamp_min(TINY)).clamp(max=1), offset
        )
