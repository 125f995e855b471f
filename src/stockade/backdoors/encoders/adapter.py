"""Any model as an encoder, which answers with one vector of features for each image."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from stockade.core.borrowing import evaluating
from stockade.core.errors import require
from stockade.core.features import find_sites, last_linear
from stockade.core.images import Images
from stockade.core.model import Edit, Model
from stockade.training.edits import Layout, apply_edit

_LIBRARIES = ("stockade", "torchvision", "timm", "transformers")


class Headless(Edit):
    """The input of the head. Without one, the output: a map is averaged, and of tokens the first is taken."""

    def __init__(self, head: str | None) -> None:
        super().__init__()
        self.places = [] if head is None else [head]

    def forward(self, run: Callable[[Tensor], Tensor], network: nn.Module, inputs: Tensor) -> Tensor:
        if not self.places:
            output = run(inputs)
            return output.mean((2, 3)) if output.ndim == 4 else output[:, 0] if output.ndim == 3 else output
        taken: list[Tensor] = []
        with network.get_submodule(self.places[0]).register_forward_pre_hook(lambda _, got: taken.append(got[0])):
            run(inputs)
        return taken[0].float()


@dataclass(frozen=True, kw_only=True)
class Encoder:
    """Makes a model answer with its features. Every command that takes an encoder applies it.

    A published or built-in network, or one that stockade trained, loses its last linear layer. Any other is taken
    to return its features already.
    """

    def survey(self, model: Model, probe: Tensor) -> Layout:
        library = type(model.network).__module__.partition(".")[0]
        head = last_linear([site for site in find_sites(model, probe) if site.name.startswith("network.")])
        if head is None or not (library in _LIBRARIES or model.card.history or model.card.class_names):
            return {"head": None}
        answers: list[Tensor] = []
        with evaluating(model), torch.no_grad(), head.layer.register_forward_hook(lambda *got: answers.append(got[2])):
            output = model(probe)
        # A linear layer inside the last block is no head.
        is_head = output.shape == answers[0].shape and torch.equal(output.argmax(1), answers[0].argmax(1))
        return {"head": head.name.removeprefix("network.") if is_head and not _pools(model) else None}

    def build(self, network: nn.Module, layout: Layout) -> Edit:
        return Headless(layout["head"])


def _pools(model: Model) -> bool:
    return model.card.logits == "pooler_output"


def is_encoder(model: Model) -> bool:
    return bool(model.edits) and isinstance(model.edits[-1], Headless)


def as_encoder(model: Model, probe: Tensor) -> tuple[Model, list[str]]:
    """The same network, not a copy; and a note on where its features are read."""
    if is_encoder(model):
        return model, []
    require(
        not any(edit.reads_logits for edit in model.edits),
        "The model is an ensemble or has heads of its own, so it has no one vector of features. Give its encoder.",
    )
    card, network = model.card, model.network
    if type(network).__module__.startswith("transformers") and type(network).__name__.endswith("Model"):
        card = replace(card, logits=card.logits or "pooler_output")
    encoder = Model(network, card, model.edits)
    apply_edit(Encoder(), encoder, probe)
    encoder.card = replace(card, class_names=None)
    with evaluating(encoder), torch.no_grad():
        width = encoder(probe)[0].numel()
    require(width > 1, "The model gives one number for an image, and an encoder must give a vector.")
    places = getattr(encoder.edits[-1], "places", [])
    source = f"the input of its layer {places[0]}" if places else "its output"
    return encoder, [f"The model's {width:,} features are {source}."]


def features_of(encoder: Callable[[Tensor], Tensor], images: Images, device: torch.device) -> Tensor:
    return torch.cat([encoder(chunk.pixels(device)) for chunk in images.chunks()])
