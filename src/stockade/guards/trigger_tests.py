"""Detectors of a backdoor's trigger in one input. They serve `screen` too, and do not look for adversarial noise."""

import math
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from stockade.core.classifier import Classifier
from stockade.core.errors import require, require_positive
from stockade.core.guarded import Context, State
from stockade.guards.lesson import Lesson

_FACTORS = 3, 5, 7, 9, 11


@dataclass(frozen=True, kw_only=True)
class Strip:
    """Add clean images to the input, one at a time. A trigger survives that, and keeps the answer sure.

    The score is minus the mean entropy. The overlays are saved with the guard. Gao, Xu, Wang et al. 2019.
    """

    overlays: int = 32  # the authors take 100
    slow: ClassVar = True
    finds: ClassVar = "triggers"

    def __post_init__(self) -> None:
        require_positive(self, "overlays")

    def fit(self, lesson: Lesson) -> State:
        return State(overlays=lesson.pixels[: self.overlays].clone())

    def score(self, pixels: Tensor, context: Context) -> Tensor:
        overlays = context.state.overlays[: 4 if context.searching else None]
        chances = torch.stack([context.model((pixels + one).clamp(0, 1)) for one in overlays]).log_softmax(2)
        return (chances.exp() * chances.clamp_min(-1e4)).sum(2).mean(0)


@dataclass(frozen=True, kw_only=True)
class ScaleUp:
    """Multiply the pixels by 3, 5, 7, 9 and 11. That ruins an ordinary image, and leaves many triggers working.

    The score is the share of those that keep the answer, standardised for that answer on clean images.
    Guo, Li, Chen et al. 2023.
    """

    finds: ClassVar = "triggers"

    def consistency(self, pixels: Tensor, context: Context) -> Tensor:
        said = context.model(pixels).argmax(1)
        kept = [context.model((factor * pixels.detach()).clamp(0, 1)).argmax(1) == said for factor in _FACTORS]
        return torch.stack(kept).float().mean(0)

    def fit(self, lesson: Lesson) -> State:
        pixels = lesson.pixels[: max(1000, 20 * lesson.classes)]
        shares, said = lesson.measure(self.consistency, State(), pixels), lesson.fast(pixels).argmax(1)
        if shares.mean() > 0.8:
            lesson.notes.append(
                "Clean images keep their answer when scaled, as binary ones do, so it will find little."
            )
        groups = (shares[said == label] if (said == label).sum() >= 10 else shares for label in range(lesson.classes))
        return State(usual=torch.stack([torch.stack([one.mean(), one.std(correction=0)]) for one in groups]))

    def score(self, pixels: Tensor, context: Context) -> Tensor:
        mean, spread = context.state.usual[context.model(pixels).argmax(1)].unbind(1)
        return (self.consistency(pixels, context) - mean) / spread.clamp_min(0.05)


@dataclass(frozen=True, kw_only=True)
class CognitiveDistillation:
    """Find the smallest part of the image that keeps the logits. Where there is a trigger, it needs few pixels.

    Adam minimises mean |f(x m + c (1 - m)) - f(x)| + alpha sum(m) + beta TV(m), with a new random colour c at each
    step. The score is -sum(m). Huang, Ma, Erfani and Bailey 2023.
    """

    steps: int = 100
    alpha: float = 0.01
    beta: float = 1
    slow: ClassVar = True
    finds: ClassVar = "triggers"

    def __post_init__(self) -> None:
        require_positive(self, "steps", "alpha")
        require(0 <= self.beta < math.inf, f"cognitive-distillation: beta must be 0 or more, not {self.beta}.")

    def masks(self, pixels: Tensor, context: Context) -> Tensor:
        model = Classifier(context.model.forward, context.model.batch_size)
        # The colours need be no secret, and a fixed series gives an image the same score every time.
        colours = torch.rand(self.steps, pixels.shape[1], 1, 1, generator=torch.Generator().manual_seed(0))
        with torch.inference_mode(False), torch.enable_grad():
            pixels = pixels.detach().clone()
            wanted, free = model(pixels), torch.ones_like(pixels[:, :1], requires_grad=True)
            optimiser = torch.optim.Adam([free], 0.1, betas=(0.1, 0.1))
            for colour in colours.to(pixels):
                mask = (free.tanh() + 1) / 2
                masked = torch.lerp(colour, pixels, mask)
                slope = model.slope(masked, lambda logits, rows: (logits - wanted[rows]).abs().mean(1)).gradient
                roughness = sum(mask.diff(dim=axis).square().sum() for axis in (2, 3)) / mask[0].numel()
                optimiser.zero_grad()
                ((masked * slope).sum() + self.alpha * mask.sum() + self.beta * roughness).backward()
                optimiser.step()
        return (free.detach().tanh() + 1) / 2

    def score(self, pixels: Tensor, context: Context) -> Tensor:
        return -self.masks(pixels, context).sum((1, 2, 3))
