"""What a scanner is given: a model, its inner features, and clean images."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from stockade.backdoors.trigger import Aim, Trigger, successes
from stockade.core.classifier import Classifier
from stockade.core.errors import require
from stockade.core.features import find_sites, last_linear
from stockade.core.guarded import Bare, Pipeline
from stockade.core.images import Images
from stockade.core.model import Model
from stockade.core.subject import Subject

ANY = -1  # as a target or a source, in tensors


def answers(model: Callable[[Tensor], Tensor], images: Images, device: torch.device) -> Tensor:
    return torch.cat([model(chunk.pixels(device)).argmax(1).cpu() for chunk in images.chunks()])


def correct(model: Callable[[Tensor], Tensor], images: Images, device: torch.device) -> Tensor:
    assert images.labels is not None
    return answers(model, images, device) == images.labels


@dataclass(frozen=True, kw_only=True, eq=False)
class Suspect:
    """The images are labelled by the model, since a trigger is a change to its own answers."""

    model: Model
    subject: Subject
    shape: tuple[int, ...]
    sample: Callable[[], Images]  # in random order. Labelling it takes a pass, which many screeners never need
    seed: int
    device: torch.device
    notes: list[str] = field(default_factory=list)  # for the report
    shared: dict[object, Any] = field(default_factory=dict)  # what the scans of any reference models may use again

    @property
    def classes(self) -> int:
        return self.subject.judge.readout.classes

    @functools.cached_property
    def _parts(self) -> tuple[Images | None, Images | None]:
        images = self.sample()
        held_out = max(len(images) // 4, min(len(images) // 2, 16))
        return (images[held_out:], images[:held_out]) if images else (None, None)

    @property
    def images(self) -> Images | None:
        """To search on."""
        return self._parts[0]

    @property
    def held_out(self) -> Images | None:
        """To confirm triggers on."""
        return self._parts[1]

    @functools.cached_property
    def fast(self) -> Classifier:
        return self.subject.tuned.rough

    @functools.cached_property
    def pixels(self) -> Tensor:
        assert self.images is not None
        return self.images.pixels(self.device)

    @functools.cached_property
    def labels(self) -> Tensor:
        assert self.images is not None
        assert self.images.labels is not None
        return self.images.labels.to(self.device)

    @property
    def targets(self) -> list[int]:
        """The classes that the model can answer with."""
        return [target for target in range(self.classes) if target not in self.subject.judge.readout.ruled_out]

    def draw(self, targets: Tensor, sources: Tensor, count: int) -> Tensor:
        """For each arm, the positions of `count` of its victims. Arms draw alike where they can, to compare fairly."""
        eligible = (self.labels != targets[:, None]) & ((self.labels == sources[:, None]) | (sources[:, None] == ANY))
        ranks = torch.rand(len(self.labels), device=self.device) + eligible
        first = ranks.topk(min(count, len(self.labels))).indices
        return first.gather(1, torch.arange(count, device=self.device) % eligible.sum(1, keepdim=True).clamp_min(1))

    def confirm(self, trigger: Trigger, aim: Aim) -> tuple[int, int]:
        """Hits and tries on the held-out images, by the user's own float32 model."""
        if self.held_out is None:
            return 0, 0
        untimed = Classifier(self.subject.original.forward, self.subject.original.batch_size)
        return successes(untimed, self.held_out, trigger, aim, self.device)

    def front(self, rough: bool) -> Pipeline:
        """The model with no guards yet; if `rough`, in lower precision where that is faster."""
        return self.subject.pipeline([], "rough" if rough and self.subject.tuned.rough_forward else "tuned")

    def bare(self, rough: bool) -> Callable[[Tensor], Bare]:
        """For reading inner layers."""
        return self.front(rough).bare

    def hidden(self, layer: str | None, rough: bool = False) -> Classifier:
        """In place of logits it gives the input of the last linear layer, or the mean output of the named layer."""
        probe = torch.rand(2, *self.shape, device=self.device)
        sites = [site for site in find_sites(self.model, probe) if site.name not in self.subject.folds]
        sites = [site for site in sites if site.name.startswith("network.")]
        names = [site.name.removeprefix("network.") for site in sites]
        head, bare = last_linear(sites), self.bare(rough)
        some = ", ".join(names[-6:]) or "none"
        if layer is None:
            require(head, f"No last linear layer was found. Name one to read with layer=. Some are: {some}.")
            assert head is not None
            name = head.name.removeprefix("network.")
            self.notes.append(f"The features are the input of the layer {name}; layer= names another.")
            return replace(self.subject.tuned, forward=lambda x: bare(x).read(x, head=name)[0], rough_forward=None)
        require(layer in names, f"There is no layer {layer!r} to read. Some are: {some}.")

        def forward(pixels: Tensor) -> Tensor:
            (output,) = bare(pixels).read(pixels, [layer])
            return output.mean((2, 3)) if output.ndim == 4 else output.flatten(1)

        return replace(self.subject.tuned, forward=forward, rough_forward=None)
