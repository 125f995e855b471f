"""PatchGuard: as a guard, and its certificate."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stockade.core.errors import require, require_positive
from stockade.core.guarded import Context, State
from stockade.core.pooling import Tap
from stockade.core.problem import without
from stockade.guards.lesson import Lesson
from stockade.training.logistic import fit_logistic

_BANDS = 4  # of each image, for the head to learn from


@dataclass(frozen=True)
class Windows:
    """The sets of cells that one patch can reach."""

    size: tuple[int, int]
    wraps: bool = False  # from the last column to the first

    def sums(self, grid: Tensor) -> Tensor:
        """Of ... x H x W evidence, within each window, as one flat last dimension."""
        grid = torch.cat([grid, grid[..., : self.size[1] - 1]], -1) if self.wraps else grid
        return grid.unfold(-2, self.size[0], 1).sum(-1).unfold(-1, self.size[1], 1).sum(-1).flatten(-2)

    def remainders(self, grid: Tensor) -> Tensor:
        """Each class's evidence, less its strongest window."""
        return grid.sum((-2, -1)) - self.sums(grid).amax(-1)

    def margins(self, grid: Tensor, labels: Tensor) -> Tensor:
        """Above 0, nothing that is written into one window can take the answer from the label."""
        height, width = grid.shape[-2:]
        cells = torch.eye(height * width, dtype=grid.dtype, device=grid.device).view(-1, height, width)
        spared = 1 - self.sums(cells).T.view(-1, height, width)
        low = self.remainders(grid[torch.arange(len(grid)), labels][:, None] * spared)
        high = (grid.sum((2, 3))[:, :, None] - self.sums(grid)).mT
        rivals = without(high.flatten(0, 1), labels.repeat_interleave(len(spared))).amax(1).view_as(low)
        return (low - rivals).amin(1)


@dataclass(frozen=True, kw_only=True)
class PatchGuard:
    """Against a square of at most `patch` pixels, with a proof: sum local evidence, less each class's best window.

    With `bands`, any model sees one band of columns at a time, through a new head. The `local` form is for a CNN with
    a small receptive field, such as a BagNet, whose own head reads each place. Xiang, Bhagoji, Sehwag and Mittal 2021.
    """

    patch: int = 5
    form: Literal["bands", "local"] = "bands"
    band: int = 4  # its width in pixels
    slow: ClassVar = True
    last: ClassVar = True
    finds: ClassVar = "patches"

    def __post_init__(self) -> None:
        require_positive(self, "patch", "band")

    def fit(self, lesson: Lesson) -> State:
        shape = list(lesson.raw.shape)
        require(self.patch < min(shape[1:]), f"patch-guard: a patch of {self.patch} would cover these images.")
        state = self._fit_bands(lesson) if self.form == "bands" else self._fit_local(lesson)
        state.layout["shape"] = shape
        return state

    def _fit_bands(self, lesson: Lesson) -> State:
        width = lesson.raw.shape[2]
        require(
            2 * (self.patch + self.band - 1) < width,
            f"patch-guard: such a patch reaches half of the {width} bands, so nothing could be proved. Lower band=.",
        )
        state = State({"head": lesson.head()})

        def read(pixels: Tensor, context: Context) -> Tensor:
            return self._band_features(pixels, torch.randint(width, (len(pixels),), device=pixels.device), context)

        features = torch.cat([lesson.measure(read, state, lesson.pixels) for _ in range(_BANDS)])
        head = nn.Linear(features.shape[1], lesson.classes).to(lesson.device)
        fit_logistic(head, features, lesson.labels.repeat(_BANDS))
        return state.add(weight=head.weight, bias=head.bias)

    def _band_features(self, pixels: Tensor, starts: Tensor, context: Context) -> Tensor:
        width = pixels.shape[3]
        kept = (torch.arange(width, device=pixels.device) - starts[:, None]) % width < self.band
        return context.model.read(pixels.where(kept[:, None, None], 0), head=context.state.layout["head"])[0]

    def _fit_local(self, lesson: Lesson) -> State:
        tap = lesson.tap
        require(
            tap.linear and tap.head,
            "patch-guard: form=local needs a network that ends in an average and one linear layer. Use form=bands.",
        )
        head: Any = lesson.model.get_submodule(tap.head or "")
        require(len(head.weight) == lesson.classes, "patch-guard: form=local needs one logit for each class.")
        state = State({"tap": tap.layer, "pooled": tap.pooled}, weight=head.weight.clone())
        state.add(bias=head.weight.new_zeros(lesson.classes) if head.bias is None else head.bias.clone())
        window = [self._reach(lesson, axis) for axis in (2, 3)]
        require(
            2 * math.prod(window) < math.prod(tap.shape[1:]),
            "patch-guard: one patch reaches half of this network's last map or more, so nothing could be proved. "
            "Use form=bands.",
        )
        state.layout["window"] = window
        return state

    @torch.no_grad()
    def _reach(self, lesson: Lesson, axis: int) -> int:
        """The most cells along an axis that a patch affects. NaN marks them whatever the weights; noise checks it."""
        image, widest = lesson.pixels[:1].repeat(3, 1, 1, 1), 1
        for start in range(image.shape[axis] - self.patch + 1):
            changed = image.clone()
            changed[1].narrow(axis - 1, start, self.patch).fill_(math.nan)
            changed[2].narrow(axis - 1, start, self.patch).uniform_()
            maps = lesson.tap.read(lesson.model, changed).map
            reached = ~torch.isclose(maps[1:], maps[:1], atol=1e-6)
            if len(cells := reached.movedim(axis, 0).flatten(1).any(1).nonzero()):
                widest = max(widest, int(cells.max() - cells.min()) + 1)
        return widest

    def windows(self, state: State) -> Windows:
        if self.form == "bands":
            return Windows((1, self.patch + self.band - 1), wraps=True)
        return Windows(tuple(state.layout["window"]))

    def evidence(self, pixels: Tensor, context: Context) -> Tensor:
        """N x classes x H x W, and never negative."""
        state = context.state
        require(list(pixels.shape[1:]) == state.layout["shape"], "patch-guard was fitted to images of another size.")
        if self.form == "local":
            tap = Tap(state.layout["tap"], (), state.layout["pooled"])
            maps = tap.read(context.model.module, pixels, context.model.forward).map[: len(pixels)].float()
            return F.conv2d(maps, state.weight[:, :, None, None], state.bias).relu()
        starts = torch.arange(pixels.shape[3], device=pixels.device)
        features = torch.stack([self._band_features(pixels, start.expand(len(pixels)), context) for start in starts], 1)
        return F.linear(features, state.weight, state.bias).softmax(2).mT[:, :, None]

    def classify(self, pixels: Tensor, context: Context) -> Tensor:
        return self.windows(context.state).remainders(self.evidence(pixels, context))

    @torch.no_grad()
    def proofs(self, pixels: Tensor, labels: Tensor, context: Context) -> tuple[Tensor, Tensor]:
        """Which images are right, and which are proved to stay so."""
        windows, grid = self.windows(context.state), self.evidence(pixels, context)
        remainders = windows.remainders(grid)
        rounding = 1e-5 * grid.sum((1, 2, 3))
        size = max(2**22 // grid[0, 0].numel() ** 2, 1)  # a margin takes a grid for each window
        parts = zip(grid.double().split(size), labels.split(size), strict=True)
        return remainders.argmax(1) == labels, torch.cat([windows.margins(*part) for part in parts]) > rounding
