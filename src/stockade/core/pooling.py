"""A network's last feature map and its pooled vector, and the class activation maps that follow from them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from stockade.core.borrowing import evaluating
from stockade.core.errors import require
from stockade.core.features import Site, capturing, convolutional, find_sites, is_on_trunk
from stockade.core.problem import pick


class Features(NamedTuple):
    output: Tensor
    map: Tensor  # N x C x H x W
    vector: Tensor  # what the classifier makes of the map; as a rule its spatial mean


class _PoolingWatcher(TorchFunctionMode):
    """Remembers the last map that was averaged over space. No hook sees it where a network pools by a function."""

    map: Tensor | None = None
    mean: Tensor

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        pools = getattr(func, "__name__", "") in ("mean", "avg_pool2d", "adaptive_avg_pool2d")
        if pools and args and args[0].ndim == 4 and result.shape[:2] == args[0].shape[:2] and result[0, 0].numel() == 1:
            self.map, self.mean = args[0], result
        return result


@dataclass(frozen=True)
class Tap:
    """Where the features are. Layers are named as in `named_modules`, so it serves any copy of the model."""

    layer: str  # the layer that gives the map, or the last one before the pooling
    shape: tuple[int, ...]
    pooled: bool = False  # the map is caught as it enters global average pooling
    head: str | None = None  # the last linear layer, if the vector is its input
    linear: bool = False  # the logits are the head's answer to the map's mean
    early: bool = False  # attention blocks follow, so the map is only a transformer's patch embedding

    def __str__(self) -> str:
        place, size = self.layer.removeprefix("network."), " x ".join(map(str, self.shape))
        return f"the {size} map {'that is pooled after' if self.pooled else 'of'} the layer {place}"

    @classmethod
    def find(cls, model: nn.Module, probe: Tensor, layer: str | None = None, spatial: bool = False) -> Tap:
        """The map that enters global average pooling, or else the last that all of the network passes through.

        With `spatial`, a map of one cell is passed over.
        """
        sites = find_sites(model, probe)
        maps = convolutional(model, sites)
        heads = [site.name for site in sites if isinstance(site.layer, nn.Linear) and site.on_trunk]
        if layer is None:
            tap = _unnamed(model, probe, sites, heads[-1] if heads else None, spatial)
        else:
            known = {site.name.removeprefix("network."): site for site in maps}
            hint = f"Some that do: {', '.join(list(known)[-6:])}." if known else "No layer does."
            require(layer in known, f"The layer {layer!r} gives no convolutional feature map. {hint}")
            tap = cls(known[layer].name, known[layer].shape)
        if heads and _is_linear(model, probe, tap, heads[-1]):
            return replace(tap, head=heads[-1], linear=True)
        return tap

    def read(self, model: nn.Module, pixels: Tensor, forward: Callable[[Tensor], Tensor] | None = None) -> Features:
        """One pass, with gradients if they are on. `forward` is another way of running `model`."""
        forward = forward or model
        if self.pooled:
            with _PoolingWatcher() as watcher:
                output = forward(pixels)
            assert watcher.map is not None
            return Features(output, watcher.map, watcher.map.mean((2, 3), dtype=torch.float32))
        if self.head is None or self.linear:
            with capturing([model.get_submodule(self.layer)]) as maps:
                output = forward(pixels)
            return Features(output, maps[0], maps[0].mean((2, 3), dtype=torch.float32))
        taken: list[Tensor] = []
        with model.get_submodule(self.head).register_forward_pre_hook(lambda _, inputs: taken.append(inputs[0])):
            features = replace(self, head=None).read(model, pixels, forward)
        return features._replace(vector=taken[0].flatten(1).float())


def _unnamed(model: nn.Module, probe: Tensor, sites: list[Site], head: str | None, spatial: bool) -> Tap:
    with evaluating(model), torch.enable_grad(), _PoolingWatcher() as watcher:
        source = probe.detach().requires_grad_().clone()
        output = model(source.clone())
    # Neither a convolutional head's class scores nor a pooling layer's enlargement is a map of features.
    maps = [
        site
        for site in convolutional(model, sites)
        if (head or site.shape[0] != output[0].numel()) and not isinstance(site.layer, nn.AdaptiveAvgPool2d)
    ]
    # Attention blocks pool too, but beside the trunk.
    if watcher.map is not None and is_on_trunk(watcher.mean.grad_fn, source.grad_fn, output.grad_fn):
        alike = [site for site in maps if site.shape == watcher.map.shape[1:]]
        if alike and not (spatial and alike[-1].shape[1:] == (1, 1)):
            return Tap(alike[-1].name, alike[-1].shape, pooled=True)
    trunk = [site for site in maps if site.on_trunk and site.shape[1:] != (1, 1)]
    require(trunk, "No convolutional feature map was found that all of the network passes through. Name a layer=.")
    later = sites[sites.index(trunk[-1]) :]
    early = any(isinstance(site.layer, nn.Linear) and len(site.takes) > 1 for site in later)
    return Tap(trunk[-1].name, trunk[-1].shape, head=head, early=early)


@torch.no_grad()
def _is_linear(model: nn.Module, probe: Tensor, tap: Tap, head: str) -> bool:
    taken: list[Tensor] = []
    with evaluating(model), model.get_submodule(head).register_forward_pre_hook(lambda _, got: taken.append(got[0])):
        features = tap.read(model, probe.clone())
    mean = features.map.mean((2, 3))
    fits = taken[0].shape == mean.shape and len(_weight(model, head)) > 1
    return fits and torch.allclose(taken[0], mean, rtol=1e-3, atol=1e-5) and not getattr(model, "edits", ())


def _weight(model: nn.Module, head: str) -> Any:
    return model.get_submodule(head).weight  # no parameter, if the layer is pruned or normalised


def activation_maps(
    model: nn.Module, tap: Tap, pixels: Tensor, classes: Tensor | int, forward: Callable[[Tensor], Tensor] | None = None
) -> Tensor:
    """N x K x h x w raw maps, for N x K `classes` or each image's K likeliest. `model` must be in eval mode.

    Where the tap is linear they are CAM, sum_c W[k, c] F[c]; elsewhere Grad-CAM, ReLU(sum_c mean(dz_k / dF[c]) F[c]).
    """
    with torch.inference_mode(False), torch.set_grad_enabled(not tap.linear):
        logits, maps, _ = tap.read(model, pixels.detach().clone().requires_grad_(not tap.linear).clone(), forward)
        if isinstance(classes, int):
            classes = logits.topk(min(classes, logits.shape[1])).indices
        if tap.linear and tap.head is not None:
            weights = _weight(model, tap.head)[classes]
        else:
            slopes = (torch.autograd.grad(pick(logits, k).sum(), maps, retain_graph=True)[0] for k in classes.T)
            weights = torch.stack([slope.mean((2, 3)) for slope in slopes], 1)
    # `forward` may have doubled a lone image.
    raw = torch.einsum("nkc,nchw->nkhw", *(part[: len(pixels)].detach().float() for part in (weights, maps)))
    return raw if tap.linear else raw.relu()


def stretched(maps: Tensor, size: tuple[int, ...]) -> Tensor:
    """Each map at the image's size, and scaled to [0, 1]. A constant one becomes 0."""
    maps = F.interpolate(maps, size, mode="bilinear")
    low, high = maps.amin((2, 3), keepdim=True), maps.amax((2, 3), keepdim=True)
    varies = high - low > 1e-5 * high.abs()  # resizing rounds
    return (maps - low) / torch.where(varies, high - low, torch.inf)
