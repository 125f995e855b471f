"""White-box marks: keyed bits in the signs of a keyed projection of weights or activations."""

from dataclasses import dataclass, replace
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stockade.core.errors import require, require_positive
from stockade.core.features import last_linear
from stockade.core.images import Images
from stockade.core.keys import Key
from stockade.core.model import Model
from stockade.ownership.embedding import Embedded, Keeping
from stockade.ownership.evidence import Evidence, keyed_binomial, matching, untested
from stockade.ownership.hidden import class_centres, inputs_of, last_hidden
from stockade.ownership.roles import Accused, Made, Owner, Secret, eight_bit
from stockade.training.batch import Batch

_STATISTIC = "bit error rate"
_OTHER_NETWORK = "The suspect has no layer of the marked one's name and size, so this mark cannot be read from it."


@dataclass(frozen=True, eq=False)
class Message:
    projection: Tensor
    bits: Tensor

    @classmethod
    def of(cls, key: Key, count: int, width: int, device: torch.device | str = "cpu") -> Message:
        return cls(key.normal("projection", count, width).to(device), key.integers("bits", 2, count).to(device))

    def loss(self, carrier: Tensor) -> Tensor:
        projected = (self.projection * carrier.float()).sum(1)  # a matrix product would run in bfloat16
        return F.binary_cross_entropy_with_logits(projected, self.bits.float(), reduction="sum")

    def read(self, carrier: Tensor) -> Evidence:
        bits = (self.projection @ carrier.detach().to(self.projection) >= 0).long()
        found = keyed_binomial(matching(bits, self.bits, _STATISTIC), 1 / 2)
        return replace(found, value=1 - found.likeness, lower_is_copy=True)


def mean_filter(layer: nn.Module) -> Tensor:
    assert isinstance(layer, nn.Conv2d | nn.Linear)
    return layer.weight.mean(0).flatten()


@dataclass(frozen=True, kw_only=True)
class Uchida(Embedded):
    """Keyed bits in the mean filter w of one layer. Reading them takes the suspect's weights.

    The loss gains `weight` * BCE(sigmoid(X w), b), summed over the bits, for a keyed normal matrix X. By default
    there are 256 `bits`, or 64 in a small network, and the `layer` is the first with twice that many inputs.
    Permuting its input channels erases the mark. Uchida, Nagai, Sakazawa and Satoh 2017.
    """

    bits: int | None = None
    layer: str | None = None
    weight: float = 0.01
    steps: int = 300
    rate: float = 0.01
    white_box: ClassVar = True

    def __post_init__(self) -> None:
        require_positive(self, "bits", "weight", "steps", "rate")

    def place(self, owner: Owner) -> tuple[str, int, int]:
        """The layer's name, the length of its mean filter, and the number of bits."""
        hosts = [site for site in owner.sites if isinstance(site.layer, nn.Conv2d | nn.Linear)]
        require(hosts, "uchida needs a convolution or a linear layer. Use auto-mark.")
        if self.layer is None:  # a thief's first step is to replace the head
            widths = {site.name: len(mean_filter(site.layer)) for site in hosts[:-1] or hosts}
        else:
            widths = {s.name: len(mean_filter(s.layer)) for s in hosts if s.name == f"network.{self.layer}"}
            known = ", ".join(site.name.removeprefix("network.") for site in hosts)
            require(widths, f"uchida: there is no layer {self.layer!r} with weights. Choose from: {known}.")
        widest = max(widths, key=widths.__getitem__)
        bits = self.bits or (256 if widths[widest] >= 512 else 64)
        name = next((name for name, width in widths.items() if width >= 2 * bits), widest)
        require(widths[name] >= bits, f"uchida: the layer has room for {widths[name]} bits, not {bits}. Lower bits=.")
        return name, widths[name], bits

    def make(self, owner: Owner, key: Key) -> Made:
        name, width, bits = self.place(owner)
        message = Message.of(key, bits, width, owner.device)
        model = self.taught(
            _InWeights(owner, message, name, self.weight),
            lambda model: message.read(mean_filter(model.get_submodule(name))).value == 0,
        )
        return Made(model=model, layout={"layer": name, "width": width, "bits": bits})

    def verify(self, suspect: Accused, secret: Secret) -> Evidence:
        layer, width = suspect.layer(secret.layout["layer"]), secret.layout["width"]
        if not isinstance(layer, nn.Conv2d | nn.Linear) or len(mean_filter(layer)) != width:
            return untested(_STATISTIC, _OTHER_NETWORK)
        return Message.of(secret.key, secret.layout["bits"], width).read(mean_filter(layer))


@dataclass(frozen=True, eq=False)
class _InWeights(Keeping):
    message: Message
    layer: str
    weight: float

    def mark_loss(self, model: nn.Module, batch: Batch) -> Tensor:
        return self.weight * self.message.loss(mean_filter(model.get_submodule(self.layer)))


@dataclass(frozen=True, kw_only=True)
class DeepSigns(Embedded):
    """Keyed bits in one class's mean activation, at the last hidden layer. Reading them takes the suspect's weights.

    Each class has a learned centre. The loss gains `clustering` * (distance to the own centre - separation of the
    centres) + `weight` * BCE(sigmoid(centre A), b). Here each pair's separation is capped at its starting value, and
    the BCE also takes the mean over the key `images`, which is what is read. Permuting neurons erases the mark.
    Rouhani, Chen and Koushanfar 2019.
    """

    bits: int = 32
    images: int = 100
    clustering: float = 0.01
    weight: float = 0.01
    steps: int = 300
    white_box: ClassVar = True

    def __post_init__(self) -> None:
        require_positive(self, "bits", "images", "clustering", "weight", "steps", "rate")

    def place(self, owner: Owner) -> tuple[str, int, int]:
        """The head's name, the width of its input, and the number of bits."""
        head = last_linear(owner.sites)
        require(head and len(owner.sites) > 2, "deepsigns needs a hidden layer before a linear head. Use auto-mark.")
        assert head is not None
        (width,) = head.takes
        require(width >= self.bits, f"deepsigns: the layer has room for {width} bits, not {self.bits}. Lower bits=.")
        return head.name, width, self.bits

    def make(self, owner: Owner, key: Key) -> Made:
        (head, width, bits), carrier = self.place(owner), owner.carrier(key)
        shown = Images.of(eight_bit(owner.sample(key, self.images, carrier).pixels()), None)
        message, centres = (
            Message.of(key, bits, width, owner.device),
            class_centres(owner, head, key),
        )

        def learned(model: Model) -> bool:
            return message.read(last_hidden(model, head, shown, owner.device).mean(0)).value == 0

        model = self.taught(_InActivations(owner, self, message, head, centres, carrier, shown), learned)
        return Made(model=model, tensors={"images": eight_bit(shown.pixels())}, layout={"head": head, "width": width})

    def verify(self, suspect: Accused, secret: Secret) -> Evidence:
        head, width = secret.layout["head"], secret.layout["width"]
        if suspect.model is None or getattr(suspect.layer(head), "in_features", None) != width:
            return untested(_STATISTIC, _OTHER_NETWORK)
        hidden = last_hidden(suspect.model, head, Images.of(secret.tensors["images"], None), suspect.device)
        return Message.of(secret.key, self.bits, width).read(hidden.mean(0))


@dataclass(frozen=True, eq=False)
class _InActivations(Keeping):
    method: DeepSigns
    message: Message
    head: str
    start: Tensor  # of the centres
    carrier: int
    shown: Images

    def score(self, model: nn.Module, batch: Batch, crafted: tuple[Tensor, Tensor]) -> Tensor:
        (pixels, wanted), method = crafted, self.method
        shown = self.shown[torch.randperm(len(self.shown))[:8]].pixels(pixels.device)
        with inputs_of(model.get_submodule(self.head)) as seen:
            task = self.task_loss(model(torch.cat([pixels, shown]))[: len(pixels)], wanted)
        hidden, carried = seen[0].split([len(pixels), len(shown)])

        centres = batch.memory.get("centres", self.start).clone().requires_grad_()
        separation = torch.minimum(torch.pdist(centres), torch.pdist(self.start)).square().mean()
        spread = (hidden - centres[batch.labels]).square().sum(1).mean()
        bits = self.message.loss(centres[self.carrier]) + self.message.loss(carried.mean(0))
        # For each neuron, or in a wide layer the spread would drown the task.
        loss = method.clustering * (spread - separation) / hidden.shape[1] + method.weight * bits
        (slope,) = torch.autograd.grad(loss, centres, retain_graph=True)
        batch.memory["centres"] = centres.detach() - 0.1 * slope
        return task + loss
