"""Building a model folder's guards again."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from stockade.core import catalogue
from stockade.core.errors import InputError, first_line, require
from stockade.core.guarded import Guard, Guarded, State
from stockade.core.model import Model
from stockade.core.outputs import Readout
from stockade.guards.fitting import ROLES, check_stack, plain_options, resolve_guard


def restore_guards(
    model: Model, record: Mapping[str, Any], tensors: dict[str, Tensor], own: Sequence[object]
) -> Guarded:
    """Nobody vouches for a folder, so only catalogue ids are built. The user's `own` guards come from the call."""
    given = list(map(resolve_guard, own))
    try:
        guards = nn.ModuleList()
        for number, entry in enumerate(record["guards"]):
            method, prefix = _method(entry, given), f"{number}.state."
            with torch.device("meta"):
                net = method.network(entry["layout"], model) if hasattr(method, "network") else None
            names = (name.removeprefix(prefix) for name in tensors if name.startswith(prefix))
            kept = {name: tensors[prefix + name] for name in names if "." not in name}
            guards.append(Guard(method, State(entry["layout"], net, **kept), dict(entry)))
        guards.load_state_dict(tensors, assign=True)
        readout = Readout(**record["readout"] | {"ruled_out": tuple(record["readout"]["ruled_out"])})
    except InputError:
        raise
    except (TypeError, KeyError, IndexError, ValueError, RuntimeError) as error:
        raise InputError(f"The model's guards are not usable ({first_line(error)}). Copy the folder again.") from error
    stack: list[Any] = list(guards.requires_grad_(False))
    check_stack([guard.method for guard in stack])
    return Guarded(model.network, model.card, model.edits, stack, readout)


def _method(entry: Mapping[str, Any], given: list[Any]) -> Any:
    name = entry["id"]
    if not entry["own"]:
        require(name in catalogue.ids(ROLES), f"The model has a guard {name!r} that is unknown. Upgrade stockade.")
        return catalogue.method_class(name)(**entry["options"])
    matches = [method for method in given if catalogue.id_of(method) == name]
    require(
        matches,
        f"The model has a guard {name!r} defined in Python, and a folder never makes code run. "
        f"Name the code yourself, with the same options: --guard file.py:{name}",
    )
    same = [method for method in matches if plain_options(method) == entry["options"]]
    require(same, f"The guard {name} was fitted with the options {entry['options']}. Give the same, or fit it again.")
    return same[0]
