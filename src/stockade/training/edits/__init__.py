"""Model edits: changes to what a network computes, made before training and saved in the model folder."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Protocol, runtime_checkable

import torch
from torch import Tensor, nn

from stockade.core import catalogue
from stockade.core.errors import require
from stockade.core.features import Site, convolutional, find_sites
from stockade.core.model import Edit, Model

Layout = dict[str, Any]  # what was learned of the network; as a rule, layers and their channel counts


@runtime_checkable
class ModelEdit(Protocol):
    """The model-edit role. Building is apart from surveying, so that a saved model opens without any image."""

    def survey(self, model: Model, probe: Tensor) -> Layout | None:
        """Where the edit goes, or None if these options ask for no edit."""
        ...

    def build(self, network: nn.Module, layout: Layout) -> Edit: ...


def apply_edit(method: ModelEdit, model: Model, probe: Tensor) -> None:
    """Add the edit to `model`, unless it has just that one already."""
    record = {"id": catalogue.id_of(method), "options": catalogue.options_of(method)}
    require(
        record["id"] in catalogue.CATALOGUE, "A model folder can hold only stockade's own edits. Edit your network."
    )
    for earlier in (edit.record for edit in model.modules() if isinstance(edit, Edit)):
        if earlier.get("id") == record["id"]:
            require(
                earlier["options"] == record["options"], f"The model has {record['id']} already, with other options."
            )
            return
    if (layout := method.survey(model, probe)) is not None:
        attach_edit(method, model, layout, probe.device)


def attach_edit(method: ModelEdit, model: Model, layout: Layout, device: torch.device) -> Edit:
    edit = method.build(model.network, layout).to(device).train(model.training)
    edit.record = {"id": catalogue.id_of(method), "options": catalogue.options_of(method), "layout": layout}
    model.edits.append(edit)
    return edit


def feature_maps(model: Model, probe: Tensor, name: str, layers: str | None) -> list[Site]:
    """The convolutional feature maps on the network's trunk, or those of the `layers` named with + between them."""
    maps = [
        site._replace(name=site.name.removeprefix("network."))
        for site in convolutional(model.network, find_sites(model, probe))
        if site.name.startswith("network.")
    ]
    if layers is None:
        chosen = [site for site in maps if site.on_trunk and site.shape[1:] != (1, 1)]
        require(chosen, f"{name} found no feature map that all of the network passes through. Name one with layers=.")
        return chosen
    known = {site.name: site for site in maps}
    for layer in layers.split("+"):
        require(layer in known, f"{name}: {layer!r} gives no feature map. Some that do: {', '.join(list(known)[-6:])}.")
    return [known[layer] for layer in layers.split("+")]


@contextmanager
def told_labels(model: nn.Module, labels: Tensor) -> Iterator[None]:
    """Let the edits that use the true classes in train mode see them."""
    listeners = [edit for edit in getattr(model, "edits", ()) if hasattr(edit, "labels")]
    try:
        for edit in listeners:
            edit.labels = labels
        yield
    finally:
        for edit in listeners:
            edit.labels = None
