"""The sum of clipped gradients, by the fastest way that is found to be right for the model."""

import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from stockade.core.borrowing import copy_of
from stockade.core.tuning import Anatomy, may_gain_from_bfloat16
from stockade.privacy.layerwise import Layerwise, Part, Rows
from stockade.privacy.probes import noise_images, stateless

_MOST_VALUES = 2**27  # of the gradients that are held at once


def clip_factors(squares: Tensor, clip: float) -> Tensor:
    """What brings each squared norm within the bound, with room for float32's rounding."""
    return (clip * (1 - 1e-5) / squares.sqrt()).clamp(max=1)


@dataclass(frozen=True, eq=False)
class Clipper:
    """It runs the model in eval mode. Whatever the precision of the passes, norms and sums are in float32."""

    model: nn.Module
    way: Literal["layerwise", "vmap", "one at a time"]
    size: int = 1  # records in a pass
    bfloat16: bool = False

    @property
    def weights(self) -> list[Tensor]:
        return [weight for weight in self.model.parameters() if weight.requires_grad]

    def total(self, chunks: Iterable[tuple[Tensor, Tensor]], clip: float) -> Tensor:
        """One flat vector. A chunk is up to `size` records, as records x copies x C x H x W, and their labels."""
        weights = self.weights
        total = weights[0].new_zeros(sum(sizes := [weight.numel() for weight in weights]))
        self.model.eval()
        with torch.autocast(total.device.type, enabled=False), stateless(self.model, total.device):
            for records, labels in chunks:
                parts, factors = self._clipped(records, labels, clip)
                for weight, piece in zip(weights, total.split(sizes), strict=True):
                    if id(weight) in parts:
                        piece += parts[id(weight)].weighted(factors).flatten()
                del parts
        return total

    def _clipped(self, records: Tensor, labels: Tensor, clip: float) -> tuple[dict[int, Part], Tensor]:
        count = len(records)
        if self.bfloat16 and count < self.size:  # with one shape, no record's rounding depends on who else was drawn
            rows = torch.arange(self.size, device=records.device) % count
            records, labels = records[rows], labels[rows]
        parts = self._gradients(records, labels)
        squares = torch.stack([part.squares() for part in parts.values()]).sum(0)
        if not (finite := squares[:count].isfinite()).all():  # such a record adds nothing, or NaN would give it away
            return (
                self._clipped(records[:count][finite], labels[:count][finite], clip) if finite.any() else ({}, finite)
            )
        return parts, F.pad(clip_factors(squares[:count], clip), (0, len(records) - count))

    def _gradients(self, records: Tensor, labels: Tensor) -> dict[int, Part]:
        """Of each record's mean loss over its copies."""
        weights, copies = self.weights, records.shape[1]
        if self.way == "layerwise":
            with (
                torch.autocast(records.device.type, torch.bfloat16, self.bfloat16),
                Layerwise(weights, len(records)) as mode,
            ):
                logits = self.model(records.flatten(0, 1))
            loss = F.cross_entropy(logits.float(), labels.repeat_interleave(copies), reduction="sum")
            return mode.gradients(loss / copies)
        named: dict[str, Tensor] = {name: one for name, one in self.model.named_parameters() if one.requires_grad}

        def loss_of(values: dict[str, Tensor], record: Tensor, label: Tensor) -> Tensor:
            return F.cross_entropy(torch.func.functional_call(self.model, values, (record,)), label.expand(copies))

        if self.way == "vmap":
            detached = {name: weight.detach() for name, weight in named.items()}
            with sdpa_kernel(SDPBackend.MATH):  # the fused forms of attention have no rule for vmap
                found = torch.vmap(torch.func.grad(loss_of), (None, 0, 0))(detached, records, labels).values()
            return {id(weight): Rows(rows) for weight, rows in zip(weights, found, strict=True)}
        single = torch.autograd.grad(loss_of(named, records[0], labels[0]), weights, materialize_grads=True)
        return {id(weight): Rows(one[None]) for weight, one in zip(weights, single, strict=True)}

    def of_batch(self, records: Tensor, labels: Tensor, clip: float) -> Tensor:
        return self.total(zip(records.split(self.size), labels.split(self.size), strict=True), clip)


def choose_clipper(model: nn.Module, shape: tuple[int, ...], copies: int, device: torch.device) -> Clipper:
    """It tries each way on noise, against one record at a time. So it also notices a model that mixes its rows."""
    trial, probe = copy_of(model).eval(), noise_images(shape, 3 * copies).pixels(device).unflatten(0, (copies, 3))
    probe = probe.transpose(0, 1)
    for weight in trial.parameters():  # a scale that starts at zero would hide the layers before it
        weight.data += 0.2 * torch.randn_like(weight) * weight.detach().square().mean().sqrt().clamp_min(0.05)
    alone, labels = Clipper(trial, "one at a time"), torch.tensor([0, 1, 0], device=device)
    expected = alone.of_batch(probe, labels, 1e-6)
    anatomy, sizes = Anatomy.of(trial, probe[:2, 0]), [weight.numel() for weight in alone.weights]
    size = max(anatomy.batch_size(probe[:, 0]) // copies, 1)

    def agrees(clipper: Clipper) -> bool:
        with suppress(Exception):  # any model may reject either way
            errors = (clipper.of_batch(probe, labels, 1e-6) - expected).split(sizes)
            pairs = zip(errors, expected.split(sizes), strict=True)
            return all(error.norm() <= 0.01 * right.norm() + 1e-5 * expected.norm() for error, right in pairs)
        return False

    if agrees(Clipper(trial, "layerwise", 3)):
        exact = Clipper(model, "layerwise", size)
        return _quicker(exact, probe[0].shape) if anatomy.heavy else exact
    size = min(size, _MOST_VALUES // sum(sizes))
    if size > 1 and agrees(Clipper(trial, "vmap", 3)):
        return Clipper(model, "vmap", size)
    return Clipper(model, "one at a time")


def _quicker(exact: Clipper, shape: tuple[int, ...]) -> Clipper:
    """The same in bfloat16, if that is faster and points about the same way."""
    device, rough = exact.weights[0].device, replace(exact, bfloat16=True)
    if not may_gain_from_bfloat16(device):
        return exact
    records, labels = torch.rand(exact.size, *shape, device=device), torch.arange(exact.size, device=device) % 2

    def tried(clipper: Clipper) -> tuple[float, Tensor]:
        clipper.of_batch(records, labels, 1)
        start, total = time.perf_counter(), clipper.of_batch(records, labels, 1).cpu()
        return time.perf_counter() - start, total

    with suppress(Exception):
        (slow, expected), (fast, found) = tried(exact), tried(rough)
        if fast < slow and F.cosine_similarity(found, expected, dim=0) > 0.9:
            return rough
    return exact
