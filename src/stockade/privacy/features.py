"""A frozen network's features for private images, read once."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stockade.backdoors.encoders.adapter import Headless
from stockade.backdoors.encoders.probing import LinearProbe
from stockade.core.errors import require
from stockade.core.features import find_sites, last_linear
from stockade.core.images import Images, collected
from stockade.core.model import Model
from stockade.core.progress import counter
from stockade.core.subject import Subject
from stockade.privacy.probes import noise_images, stateless
from stockade.training.edits import attach_edit


def read_features(encoder: Model, images: Images, device: torch.device, length: float | None = None) -> Images:
    """As images of one pixel. Each depends on its own image alone, and has that `length` if one is given."""
    probe = noise_images(images.shape)
    with stateless(encoder.eval(), device), torch.no_grad():
        encoder(probe[:3].pixels(device))
    read = Subject.prepare(encoder, probe, device, outputs="logits").tuned
    together, alone = read(probe[:4].pixels(device))[:2], read(probe[:2].pixels(device))
    require(
        (together - alone).norm() <= 1e-3 * alone.norm(),
        "The network's features depend on the rest of the batch. Give one that has frozen statistics.",
    )

    with counter("Reading features", len(images)) as tick, stateless(encoder, device):

        def features(chunk: Images) -> Tensor:
            values = read(chunk.pixels(device)).nan_to_num(0, 0, 0)
            tick(len(chunk))
            return (values if length is None else length * F.normalize(values))[:, :, None, None]

        store = collected(map(features, images.chunks(2**20)), (len(images), alone.shape[1], 1, 1), torch.float32)
    return Images.of(store, images.labels)


def lone_head(model: Model, probe: Tensor) -> tuple[Model, nn.Linear] | None:
    """The rest of the model and its last linear layer, if that alone is to learn."""
    head = last_linear([site for site in find_sites(model, probe) if site.name.startswith("network.")])
    learning = {id(weight) for weight in model.parameters() if weight.requires_grad}
    if head is None or learning != set(map(id, head.layer.parameters())):
        return None
    assert isinstance(head.layer, nn.Linear)
    trunk = Model(model.network, model.card, [*model.edits, Headless(head.name.removeprefix("network."))]).eval()
    with torch.no_grad():
        return (trunk, head.layer) if torch.allclose(head.layer(trunk(probe)), model(probe), atol=1e-5) else None


def new_head(encoder: Model, width: int, classes: int, device: torch.device) -> nn.Linear:
    """Make the encoder a classifier. Its head reads features of length 1, and starts at zero."""
    head = attach_edit(LinearProbe(), encoder, {"features": width, "classes": classes}, device).head
    assert isinstance(head, nn.Linear)
    for weight in head.parameters():
        nn.init.zeros_(weight)
    return head
