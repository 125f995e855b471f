"""Building a model folder's edits again."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from stockade.core import catalogue
from stockade.core.errors import InputError, first_line, require
from stockade.training.edits import ModelEdit


def restore_edits(network: nn.Module, records: Sequence[Mapping[str, Any]], state: dict[str, Tensor]) -> nn.ModuleList:
    """Nobody vouches for a folder, so only catalogue ids are built, and with no memory but the saved tensors."""
    edits, layers = nn.ModuleList(), dict(network.named_modules())
    for record in records:
        name = record["id"]
        known = name in catalogue.CATALOGUE and issubclass(catalogue.method_class(name), ModelEdit)
        require(known, f"The model has an edit {name!r}, which this version does not know. Upgrade stockade.")
        try:
            method = catalogue.method_class(name)(**record["options"])
            require(
                (getattr(method, "members", 1) - 1) * _size(network.state_dict()) <= _size(state),
                f"The model's edit {name} lacks the weights of its members. Copy the folder again.",
            )
            with torch.device("meta"):
                edit = method.build(network, record["layout"])
        except InputError:
            raise
        except (TypeError, KeyError, ValueError, RuntimeError) as error:
            raise InputError(f"The model's edit {name} is not usable ({first_line(error)}). Copy it again.") from error
        for place in getattr(edit, "places", ()):
            require(
                place in layers, f"The edit {name} belongs after {place!r}, which this network lacks. Check --model."
            )
        edit.record = dict(record)
        edits.append(edit)
    try:
        edits.load_state_dict(state, assign=True)
    except RuntimeError as error:
        raise InputError("The tensors of the model's edits do not fit them. Copy the folder again.") from error
    return edits


def _size(state: Mapping[str, Tensor]) -> int:
    return sum(value.numel() for value in state.values())
