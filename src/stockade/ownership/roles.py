"""What marks and removals are given, and what they give back."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, ClassVar, Protocol, runtime_checkable

import torch
from torch import Tensor, nn

from stockade.backdoors.suspect import correct
from stockade.backdoors.workshop import Workshop
from stockade.core.features import Site, stage_ends
from stockade.core.images import Images
from stockade.core.keys import Key, in_8_bits
from stockade.core.model import Model
from stockade.core.threats import Threat
from stockade.extraction.oracle import Oracle
from stockade.ownership.evidence import Evidence

MARKS = "watermark or fingerprint"


@dataclass(frozen=True, kw_only=True, eq=False)
class Owner(Workshop):
    """Whoever marks a model. The images always have labels: the model's own answers, unless `labelled`."""

    labelled: bool = True
    threat: Threat | None = None  # that the model is robust to, and should stay so

    activity: ClassVar = "Marking"

    @property
    def hidden_layers(self) -> list[Site]:
        """The end of each stage, from the first layer that has weights to just before the last."""
        learned = [number for number, site in enumerate(self.sites) if isinstance(site.layer, nn.Conv2d | nn.Linear)]
        return stage_ends(self.sites[learned[0] : learned[-1]]) if learned else []

    def sample(self, key: Key, count: int, label: int | None = None) -> Images:
        """Up to `count` of the images, or of those with this label."""
        images = self.images if label is None else self.images[labels_of(self.images) == label]
        return images[key.order("sample", len(images))[:count]]

    def well_known(self, key: Key, count: int) -> Images:
        """Those of a sample that the model gets right."""
        some = self.sample(key, count)
        return some[correct(self.view(self.model), some, self.device)]

    def carrier(self, key: Key) -> int:
        """A class that the key draws from those with at least half the mean number of images."""
        sizes = labels_of(self.images).bincount()
        common = (2 * sizes >= sizes[sizes > 0].float().mean()).nonzero().squeeze(1)
        return int(common[key.integers("class", len(common), 1)])


def labels_of(images: Images) -> Tensor:
    assert images.labels is not None
    return images.labels


def eight_bit(pixels: Tensor) -> Tensor:
    """Queries are stored and sent in 8 bits, so a server that takes picture files sees the very same."""
    return in_8_bits(pixels.detach().cpu())


@dataclass(frozen=True, kw_only=True, eq=False)
class Made:
    """A marked model, and what verifying needs besides the key. A fingerprint leaves the model as it is."""

    model: Model | None = None
    tensors: dict[str, Tensor] = field(default_factory=dict)
    layout: dict[str, Any] = field(default_factory=dict)  # JSON


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Secret:
    """The content of a key file. The commitment covers all of it."""

    method: Any
    key: Key
    shape: tuple[int, ...]  # of an image
    classes: int
    tensors: dict[str, Tensor] = field(default_factory=dict)
    layout: dict[str, Any] = field(default_factory=dict)
    owner: str = ""
    weights_sha256: str = ""  # of the marked model
    unmarked_sha256: str = ""
    record: str | None = None  # as read from a file, where a later release of the method might spell it otherwise

    @classmethod
    def of(cls, method: Any, key: Key, owner: Owner, made: Made) -> Secret:
        shape, classes = owner.images.shape, owner.classes
        return cls(method=method, key=key, shape=shape, classes=classes, tensors=made.tensors, layout=made.layout)


@dataclass(frozen=True, eq=False)
class Accused:
    """A model that may be a copy."""

    ask: Oracle
    model: Model | None  # without guards, and in eval mode. None behind a URL
    device: torch.device

    def labels(self, images: Tensor) -> Tensor:
        """For 8-bit images. It is -1 where the suspect gives no answer."""
        best = self.ask.about(Images.of(images, None)).max(1)
        return best.indices.where(best.values > 0, -1)

    def layer(self, name: str) -> nn.Module | None:
        return None if self.model is None else dict(self.model.named_modules()).get(name)


@runtime_checkable
class Mark(Protocol):
    """The watermark and fingerprint roles.

    A class may set `white_box = True` if it needs the suspect's weights, and may have `weigh(evidence, references)`
    to draw more from the reference models' evidence than a rank.
    """

    def make(self, owner: Owner, key: Key) -> Made: ...

    def verify(self, suspect: Accused, secret: Secret) -> Evidence: ...


@dataclass(frozen=True, kw_only=True, eq=False)
class Thief(Owner):
    """He has the model and images of his own, and knows the method but never the key."""

    method: Any
    ask: Oracle  # the model behind any guards

    activity: ClassVar = "Removing the mark"


@dataclass(frozen=True, eq=False)
class Attempt:
    name: str
    model: Model
    rival: Secret | None = None  # a mark of the thief's own


@runtime_checkable
class Removal(Protocol):
    """The removal role. A class may set `needs_data = False`; the thief's images may then be empty."""

    def remove(self, thief: Thief) -> Iterator[Attempt]:
        """A changed copy for each setting that the thief tries."""
        ...
