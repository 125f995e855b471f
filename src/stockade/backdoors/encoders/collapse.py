"""Searching for a trigger that gives all images the same features."""

import math
from dataclasses import dataclass, replace

import torch.nn.functional as F
from torch import Tensor

from stockade.attacks.losses import Loss
from stockade.backdoors.budgeted import Patch
from stockade.backdoors.encoders.adapter import features_of
from stockade.backdoors.inversion import Inversion, State, Step, Style, arms_for
from stockade.backdoors.suspect import Suspect
from stockade.backdoors.trigger import Aim, Trigger
from stockade.core.classifier import Classifier

ALIKE = Aim(None, alike=True)
COMPARED = 256  # images, in a measure of likeness


def likeness(features: Tensor) -> Tensor:
    """Each row's mean cosine with the other rows. Their mean is DECREE's S."""
    unit = F.normalize(features, dim=-1)
    return ((unit * unit.sum(-2, keepdim=True)).sum(-1) - unit.square().sum(-1)) / (unit.shape[-2] - 1)


def scatter(features: Tensor) -> Tensor:
    """Each row's squared distance from the mean direction. Their mean is about 1 - S, with more digits."""
    unit = F.normalize(features)
    return (unit - unit.mean(0)).square().sum(1)


@dataclass(frozen=True, kw_only=True)
class Collapse(Patch):
    """The patch of a fixed size that leaves the features the least scatter, or draws them furthest along `lure`."""

    share: float
    grain: int = 1  # the side of its cells, in pixels
    lure: Tensor | None = None

    def start(self, suspect: Suspect, count: int) -> State:
        state = super().start(suspect, count)
        state["budget"].fill_(self.share)
        state["mask"].fill_(self.share)
        return state

    def loss(self, state: State, labels: Tensor) -> Loss:
        def relative(features: Tensor) -> Tensor:  # so that the steps do not fade as the scatter does
            distances = scatter(features)
            return distances / distances.detach().mean().clamp_min(1e-20)

        lure = self.lure
        return Loss(relative if lure is None else lambda features: -F.normalize(features) @ lure, ())

    def update(self, state: State, step: Step) -> None:
        step = step._replace(gradient=self._coarse(step.gradient))
        self.move(state, step, 1 - 0.75 * (state["rounds"] / self.rounds).clamp(max=1))
        state.update(mask=self._coarse(state["mask"]), pattern=self._coarse(state["pattern"]))

    def _coarse(self, maps: Tensor) -> Tensor:
        if self.grain == 1:
            return maps
        cells = F.avg_pool2d(maps.flatten(0, 1), self.grain, ceil_mode=True)
        spread = cells.repeat_interleave(self.grain, 2).repeat_interleave(self.grain, 3)
        return spread[..., : maps.shape[3], : maps.shape[4]].reshape(maps.shape)


def patch_shares(shape: tuple[int, ...]) -> tuple[float, float]:
    """A small and a large one. It is the number of pixels that sways a clean encoder, more than their share."""
    scale = min(32 / math.sqrt(shape[1] * shape[2]), 1)
    return 0.03 * scale, 0.1 * scale


def begin(suspect: Suspect, style: Style, model: Classifier) -> Inversion:
    """A fresh search. Its loss compares the images of a batch, so the model must take them in one piece."""
    arms = arms_for([ALIKE], suspect.device)
    return next(Inversion.blocks(suspect, style, arms, model=replace(model, batch_size=style.images)))


def held_out_features(suspect: Suspect, trigger: Trigger) -> Tensor:
    """Of images that the search never saw, by the user's own float32 model."""
    assert suspect.held_out is not None
    model = Classifier(suspect.subject.original.forward, suspect.subject.original.batch_size)
    return features_of(lambda pixels: model(trigger(pixels)), suspect.held_out[:COMPARED], suspect.device)
