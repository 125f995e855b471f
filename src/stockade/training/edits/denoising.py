"""Feature denoising."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, get_args

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stockade.core.errors import require
from stockade.core.features import rewriting, stage_ends
from stockade.core.model import Edit, Model
from stockade.training.edits import Layout, feature_maps

Kind = Literal["gaussian", "dot", "bilateral-gaussian", "bilateral-dot", "mean", "median"]


@dataclass(frozen=True, kw_only=True)
class FeatureDenoising:
    """After each stage, add a denoised copy of the features: h + BN(conv1x1(D(h))), which starts as h.

    `kind` chooses D: non-local means with Gaussian or dot-product weights, their 3 x 3 forms, or a 3 x 3 filter.
    `layers` names other places, joined by +. Xie et al. 2019.
    """

    kind: Kind = "gaussian"
    layers: str | None = None

    def __post_init__(self) -> None:
        require(self.kind in get_args(Kind), f"feature-denoising has no kind {self.kind!r}.")

    def survey(self, model: Model, probe: Tensor) -> Layout:
        maps = feature_maps(model, probe, "feature-denoising", self.layers)
        return {site.name: site.shape[0] for site in (maps if self.layers else stage_ends(maps)[-4:])}

    def build(self, network: nn.Module, layout: Layout) -> Edit:
        return Denoisers(layout, self.kind)


class Denoisers(Edit):
    def __init__(self, layout: Layout, kind: Kind) -> None:
        super().__init__()
        self.places, self.blocks = list(layout), nn.ModuleList(Denoiser(width, kind) for width in layout.values())

    def forward(self, run: Callable[[Tensor], Tensor], network: nn.Module, inputs: Tensor) -> Tensor:
        with rewriting(dict(zip(map(network.get_submodule, self.places), self.blocks, strict=True))):
            return run(inputs)


class Denoiser(nn.Module):
    def __init__(self, channels: int, kind: Kind) -> None:
        super().__init__()
        self.kind = kind
        if kind.endswith("gaussian"):
            self.query, self.key = (nn.Conv2d(channels, max(channels // 2, 1), 1) for _ in range(2))
        self.mix, self.norm = nn.Conv2d(channels, channels, 1, bias=False), nn.BatchNorm2d(channels)
        nn.init.zeros_(self.norm.weight)

    def forward(self, features: Tensor) -> Tensor:
        # With `alpha`, so that parseval does not take it for one of the network's own residual sums.
        return features.add(self.norm(self.mix(self.denoise(features))), alpha=1)

    def denoise(self, features: Tensor) -> Tensor:
        if self.kind in ("mean", "median"):
            near = _neighbours(features)
            return near.mean(0) if self.kind == "mean" else near.median(0).values
        if self.kind == "bilateral-dot":
            near = _neighbours(features)
            return ((features * near).sum(2, keepdim=True) * near).mean(0)
        if self.kind == "bilateral-gaussian":
            query = self.query(features)
            likeness = (query * _neighbours(self.key(features))).sum(2, keepdim=True) / query.shape[1] ** 0.5
            return (likeness.softmax(0) * _neighbours(features)).sum(0)

        values = features.flatten(2).mT
        if self.kind == "dot":  # in this order, no matrix of all pairs of positions is made
            denoised = values @ (values.mT @ values / values.shape[1])
        else:
            query, key = (layer(features).flatten(2).mT for layer in (self.query, self.key))
            denoised = (query @ key.mT / query.shape[2] ** 0.5).softmax(2).to(values.dtype) @ values
        return denoised.mT.unflatten(2, features.shape[2:])


def _neighbours(features: Tensor) -> Tensor:
    """The nine shifts of a map by up to one position, with its borders repeated."""
    padded, (height, width) = F.pad(features, (1, 1, 1, 1), "replicate"), features.shape[2:]
    return torch.stack([padded[..., top : top + height, left : left + width] for top in range(3) for left in range(3)])
