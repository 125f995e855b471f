"""A model as its clients see it: images in, probabilities out."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from stockade.core.errors import require
from stockade.core.guarded import Guarded
from stockade.core.images import Images
from stockade.core.outputs import OutputKind
from stockade.core.subject import Subject

Answering = Callable[[Tensor], tuple[Tensor, Tensor]]


def remembered(read: Callable[[Tensor], Tensor], known: dict[bytes, Tensor]) -> Callable[[Tensor], Tensor]:
    """`read`, on the CPU, asked only about images that are not yet `known`."""

    def recall(pixels: Tensor) -> Tensor:
        names = list(Images.of(pixels.cpu(), None).hashes())
        if new := [row for row, name in enumerate(names) if name not in known]:
            known.update(zip((names[row] for row in new), read(pixels[new]).cpu(), strict=True))
        return torch.stack([known[name] for name in names])

    return recall


def answering(model: nn.Module, images: Images, device: torch.device, outputs: OutputKind | None = None) -> Answering:
    """A function from pixels to probabilities and rejections, on the tuned float32 copy of the model.

    The model must be in eval mode and on the device, and `images` are a few to probe it with.
    """
    subject = Subject.prepare(model, images, device, outputs=outputs)
    guards = model.stages if isinstance(model, Guarded) else subject.guards
    bare = subject.bare or subject
    exact = any(getattr(guard.method, "exact", False) for guard in guards)
    pipeline = replace(bare.pipeline(guards, "original" if exact else "tuned"), fast=bare.tuned.rough.forward)
    return lambda pixels: pipeline.serve(pixels.to(device))


@dataclass(eq=False)
class Oracle:
    """It counts queries, and gives neither gradients nor more than the budget. A rejected image gets zeros."""

    answer: Callable[[Tensor], Tensor]
    budget: int | None = None
    queries: int = 0

    @classmethod
    def of(
        cls, model: Any, device: torch.device, budget: int | None = None, outputs: OutputKind | None = None
    ) -> Oracle:
        """Of a model in eval mode on the device, or of anything else that has `probabilities`, such as a server."""
        if not isinstance(model, nn.Module):
            return cls(model.probabilities, budget)
        prepared: list[Answering] = []

        def answer(pixels: Tensor) -> Tensor:
            if not prepared:
                prepared.append(answering(model, Images.of(pixels.cpu(), None), device, outputs))
            probabilities, rejected = prepared[0](pixels)
            return probabilities.masked_fill(rejected[:, None], 0)

        return cls(answer, budget)

    @torch.no_grad()
    def __call__(self, pixels: Tensor) -> Tensor:
        wanted = self.queries + len(pixels)
        require(self.budget is None or wanted <= self.budget, f"The attack asked for over {self.budget} queries.")
        self.queries = wanted
        return self.answer(pixels.detach()).detach().cpu()

    def about(self, images: Images) -> Tensor:
        return torch.cat([self(chunk.pixels()) for chunk in images.chunks(2**21)])
