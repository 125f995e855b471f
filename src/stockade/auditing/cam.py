"""Where the model looks, before and after an attack."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from stockade.core.outputs import Forward
from stockade.core.pooling import Tap, activation_maps
from stockade.core.tally import Tally


class Heat(NamedTuple):
    """Raw maps for the images that a report shows, each for the class that the model answered."""

    kind: str
    place: str
    indices: Tensor  # in the whole input
    clean: Tensor  # N x h x w
    attacked: Tensor


@dataclass(frozen=True, kw_only=True)
class Cam:
    """Show in the report which parts of the clean and the attacked image drove the answer.

    CAM where the network ends in global average pooling and one linear layer, and otherwise Grad-CAM, at the last
    feature map or at `layer`. Zhou et al. 2016; Selvaraju et al. 2017.
    """

    layer: str | None = None

    def explain(self, model: nn.Module, logits: Forward, tap: Tap, tally: Tally, device: torch.device) -> Heat | None:
        if not len(positions := tally.shown_positions()):
            return None
        originals = tally.images[positions]
        pairs = (originals.pixels(), tally.labels), (tally.examples(positions), tally.predictions.clamp_min(0))
        clean, attacked = (
            activation_maps(model, tap, pixels.to(device), classes[positions, None].to(device), logits)[:, 0].cpu()
            for pixels, classes in pairs
        )
        return Heat("CAM" if tap.linear else "Grad-CAM", str(tap), originals.indices, clean, attacked)
