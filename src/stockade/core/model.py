"""A network together with all that is needed to feed it images and read its answer."""

import hashlib
import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from stockade.core.errors import InputError, require


@dataclass(frozen=True, kw_only=True)
class Framing:
    """How an image is brought to the model's size. It is applied once, on reading."""

    size: tuple[int, int]  # height, width
    crop: float | None = None  # keep the aspect ratio, then this central share of the image; None stretches it
    interpolation: str = "bilinear"  # the name of a Pillow filter, in lower case


@dataclass(frozen=True, kw_only=True)
class Card:
    """What is known about a network. None means unknown."""

    architecture: Mapping[str, Any] | None = None  # JSON; how to build the bare network again
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    channels: int | None = None
    framing: Framing | None = None
    class_names: tuple[str, ...] | None = None
    logits: str | None = None  # the key or position of the logits, where the network returns several tensors
    heads: tuple[str, ...] = ()  # layers that were rebuilt for another class count
    history: Mapping[str, Any] = field(default_factory=dict)  # JSON; how it was made
    notes: tuple[str, ...] = ()  # what loading assumed that a reviewer should know


class Edit(nn.Module):
    """A change to what a network computes. It holds its own weights, and leaves the network's code as it is."""

    record: dict[str, Any]  # JSON; how to build it again
    reads_logits = False  # so it needs one for each class, and is tied to their number

    def forward(self, run: Callable[[Tensor], Tensor], network: nn.Module, inputs: Tensor) -> Tensor:
        """`run` takes normalised inputs through `network`, with the earlier edits."""
        raise NotImplementedError


class Model(nn.Module):
    """Maps float32 NCHW pixels in [0, 1] to one tensor of class scores. `network` is the bare network."""

    mean: Tensor | None
    std: Tensor | None

    def __init__(self, network: nn.Module, card: Card | None = None, edits: Iterable[nn.Module] = ()) -> None:
        super().__init__()
        self.network, self.card = network, card or Card()
        self.edits = nn.ModuleList(edits)
        self.training = self.edits.training = getattr(network, "training", False)  # frozen TorchScript has no mode
        device = next(network.parameters(), torch.empty(0)).device
        for name, values in (("mean", self.card.mean), ("std", self.card.std)):
            buffer = None if values is None else torch.tensor(values, dtype=torch.float32, device=device).view(-1, 1, 1)
            self.register_buffer(name, buffer, persistent=False)

    def forward(self, pixels: Tensor) -> Tensor:
        run: Callable[[Tensor], Tensor] = self._scores
        for edit in self.edits:
            run = partial(edit, run, self.network)
        return run(self._normalised(pixels))

    @torch.no_grad()
    def rejects(self, pixels: Tensor) -> Tensor:
        """Whether each image is refused. Without guards none is, unless the network has a `rejects` of its own."""
        own = getattr(self.network, "rejects", lambda inputs: torch.zeros(len(inputs)))
        return torch.as_tensor(own(self._normalised(pixels)), device=pixels.device).reshape(len(pixels)).bool()

    def with_card(self, card: Card) -> Model:
        return Model(self.network, card, self.edits)

    def _normalised(self, pixels: Tensor) -> Tensor:
        for name, values in (("mean", self.mean), ("std", self.std)):
            if values is not None and len(values) not in (1, pixels.shape[1]):
                raise InputError(
                    f"{name} has {len(values)} values, but the images have {pixels.shape[1]} channel(s). "
                    "Give one value, or one for each channel."
                )
        # Some networks work in place. And one without weights does not tell on which device it runs.
        pixels = pixels.clone() if self.mean is None else pixels - self.mean.to(pixels.device)
        return pixels if self.std is None else pixels / self.std.to(pixels.device)

    def _scores(self, inputs: Tensor) -> Tensor:
        scores = find_scores(self.network(inputs), len(inputs), self.card.logits)
        return scores.float() if scores.dtype == torch.bfloat16 else scores  # losses need more digits

    def surrogates(self) -> list[Callable[[Tensor], Tensor]]:
        """An edit that hides gradients offers `surrogates()`: each maps the output to other logits to attack."""
        offers = [offer for edit in self.edits for offer in getattr(edit, "surrogates", list)()]
        return [partial(lambda offer, pixels: offer(self(pixels)), offer) for offer in offers]

    def digest(self) -> str:
        """SHA-256 of the bare network's state dict: each name and its bytes, in order of name. Then any edits."""
        return digest_of([getattr(edit, "record", None) for edit in self.edits], self.network, self.edits)


def digest_of(records: Iterable[object], *modules: nn.Module) -> str:
    digest = hashlib.sha256()
    for record in records:
        digest.update(json.dumps(record, sort_keys=True).encode())
    for name, value in (item for module in modules for item in sorted(module.state_dict().items())):
        if isinstance(value, Tensor):
            plain = value.dequantize() if value.is_quantized else value.to_dense()
            digest.update(name.encode())
            digest.update(plain.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def find_scores(output: Any, count: int, choice: str | None = None) -> Tensor:
    """The class scores of `count` images, out of a tensor, tuple, dict or output object."""
    if isinstance(output, Tensor):
        return output
    if isinstance(output, Mapping):
        parts = {str(key): value for key, value in output.items()}
    elif isinstance(output, tuple | list):
        parts = dict(zip(getattr(output, "_fields", map(str, range(len(output)))), output, strict=True))
    else:
        parts = dict(getattr(output, "__dict__", {}))
    if choice is not None and isinstance(parts.get(choice), Tensor) and parts[choice].shape[2:] == (1, 1):
        return parts[choice].flatten(1)
    candidates = {
        name: part
        for name, part in parts.items()
        if isinstance(part, Tensor) and part.is_floating_point() and part.ndim in (1, 2) and len(part) == count
    }
    require(candidates, f"The model returned a {type(output).__name__} without class scores. It must return logits.")
    if choice is None:
        choice = next(iter(candidates)) if len(candidates) == 1 else "logits"
    if choice not in candidates:
        listed = ", ".join(f"{name} (shape {tuple(part.shape)})" for name, part in candidates.items())
        raise InputError(f"Which output of the model holds the logits? Choose with --logits from: {listed}.")
    return candidates[choice]
