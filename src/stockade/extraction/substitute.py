"""The network that a thief trains: a fresh one, or a pretrained encoder under a new head."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stockade.core.borrowing import copy_of, reseed
from stockade.core.classifier import Classifier
from stockade.core.images import Images
from stockade.core.model import Edit, Model
from stockade.core.subject import Subject
from stockade.extraction.copying import Loss, imitate
from stockade.extraction.oracle import remembered
from stockade.training.recipe import Recipe
from stockade.training.speed import Speed, choose_speed

_FEWEST_STEPS = 600  # an undertrained thief makes every defence look good


class Transferred(Edit):
    """Feeds an encoder the victim's images at its own size and scale, and puts a head on its features."""

    reads_logits = True

    def __init__(
        self,
        size: Sequence[int],
        channels: int,
        mean: Sequence[float],
        std: Sequence[float],
        features: int,
        classes: int,
    ) -> None:
        super().__init__()
        self.size, self.channels, self.scale = tuple(size), channels, (mean, std)
        layers = nn.BatchNorm1d(features, affine=False), nn.Linear(features, 256), nn.ReLU(), nn.Linear(256, classes)
        self.head: nn.Module = nn.Sequential(nn.Flatten(), *layers)

    def forward(self, run: Callable[[Tensor], Tensor], network: nn.Module, inputs: Tensor) -> Tensor:
        if inputs.shape[1] != self.channels:
            inputs = inputs.mean(1, keepdim=True).expand(-1, self.channels, -1, -1)
        mean, std = (inputs.new_tensor(values).view(-1, 1, 1) for values in self.scale)
        features = run(F.interpolate((inputs - mean) / std, self.size, mode="bilinear"))
        with torch.autocast(inputs.device.type, enabled=False):
            return self.head(features.float())


@dataclass(frozen=True, eq=False)
class Substitute:
    """Only a part learns: the head if the encoder is `frozen`, and else all. `read` gives that part's inputs."""

    start: Model  # never changed; with a `Transferred` edit if it is pretrained
    frozen: bool
    recipe: Recipe
    epochs: int | None  # by default the recipe's, or more for a small budget
    probe: Images
    device: torch.device
    memo: dict[object, Any] | None = None  # keeps a frozen encoder's features for later runs

    @functools.cached_property
    def _encoder(self) -> Classifier:
        encoder = self.whole(nn.Identity())
        return Subject.prepare(encoder, self.probe, self.device, outputs="logits").tuned

    @functools.cached_property
    def _speed(self) -> Speed:
        return Speed() if self.frozen else choose_speed(self.start, self.probe.pixels(self.device))

    def read(self, images: Images, exact: bool = False) -> Images:
        """With labels of 0, so that no true one can reach the thief. Figures need `exact` features."""
        blank = torch.zeros(len(images), dtype=torch.long)
        if not self.frozen:
            return replace(images, labels=blank)
        encoder: Callable[[Tensor], Tensor] = self._encoder if exact else self._encoder.rough
        if self.memo is not None:
            encoder = remembered(encoder, self.memo.setdefault((self.whole(nn.Identity()).digest(), exact), {}))
        features = torch.cat([encoder(chunk.pixels(self.device)).cpu() for chunk in images.chunks()])
        return Images.of(features[:, :, None, None], blank)

    def learn(self, inputs: Images, answers: Tensor, loss: Loss, seed: int) -> nn.Module:
        reseed(seed, self.device)
        part = copy_of(self.start.edits[-1].get_submodule("head") if self.frozen else self.start).requires_grad_()
        answered = max(int(answers.any(1).sum()), 1)  # refused queries make no steps
        least = math.ceil(_FEWEST_STEPS / math.ceil(answered / self.recipe.batch_size))
        recipe = replace(self.recipe, epochs=self.epochs or max(self.recipe.epochs, least))
        return imitate(part, inputs, answers, loss, recipe, self.device, seed, speed=self._speed).requires_grad_(False)

    def whole(self, part: nn.Module) -> Model:
        if not self.frozen:
            assert isinstance(part, Model)
            return part
        edit = copy_of(self.start.edits[-1])
        edit.head = part
        return Model(self.start.network, self.start.card, [*self.start.edits[:-1], edit]).eval()

    def classifier(self, part: nn.Module) -> Classifier:
        """The whole copy, tuned for an attack."""
        return Subject.prepare(self.whole(part), self.probe, self.device, outputs="logits").tuned

    def labels(self, part: nn.Module, inputs: Images) -> Tensor:
        model = Classifier(part, 4096) if self.frozen else self.classifier(part)
        return torch.cat([model(chunk.pixels(self.device)).argmax(1).cpu() for chunk in inputs.chunks()])
