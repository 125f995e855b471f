"""The model folder. Its format is described in docs/models.md, and every release must open every earlier one."""

import json
from collections.abc import Collection, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from torch import Tensor, nn
lazy from safetensors import SafetensorError
lazy from safetensors.torch import load_file, save_file

from stockade.core.borrowing import unwrapped
from stockade.core.errors import InputError, first_line, require
from stockade.core.guarded import Guarded
from stockade.core.model import Card, Framing, Model
from stockade.files.normalisation import per_channel
lazy from stockade.files.edits import restore_edits
lazy from stockade.files.guards import restore_guards

FORMAT = 1
CARD_FILE = "stockade.json"
WEIGHTS_FILE = "model.safetensors"
EDITS_FILE = "edits.safetensors"
GUARDS_FILE = "guards.safetensors"

_INTERPOLATIONS = ("nearest", "box", "bilinear", "hamming", "bicubic", "lanczos")
_SOURCES = ("stockade", "torchvision", "timm", "transformers", "python")


def save_model(model: Model, folder: Path) -> None:
    """Write `model` into `folder`, which must be new or empty."""
    card, network = model.card, unwrapped(model.network)
    files = {WEIGHTS_FILE: _tensors(network)} | ({EDITS_FILE: _tensors(model.edits)} if model.edits else {})
    record: dict[str, Any] = {
        "format": FORMAT,
        "architecture": card.architecture and dict(card.architecture),
        "preprocessing": {
            "channels": card.channels,
            "framing": card.framing and asdict(card.framing),
            "mean": card.mean,
            "std": card.std,
        },
        "class_names": card.class_names,
        "logits": card.logits,
        "history": dict(card.history),
    }
    optional: dict[str, Any] = {"heads": card.heads, "edits": [edit.record for edit in model.edits]}
    if isinstance(model, Guarded):
        files[GUARDS_FILE] = _tensors(model.guards)
        optional |= {"guards": [guard.record for guard in model.guards], "readout": asdict(model.readout)}
    record |= {key: value for key, value in optional.items() if value}
    text = json.dumps(record, indent=2, allow_nan=False) + "\n"
    _parse(json.loads(text))  # never write what could not be opened

    folder.mkdir(parents=True, exist_ok=True)
    require(not any(folder.iterdir()), f"{folder} is not empty. Save the model into a new folder.")
    for name, tensors in files.items():
        try:
            save_file(tensors, folder / name, metadata={"format": "pt"})
        except SafetensorError as error:  # which is how it reports a full disk
            raise OSError(str(error).rpartition("I/O error: ")[2]) from error
    (folder / CARD_FILE).write_text(text, encoding="utf-8")  # last, so that half a folder is no model folder
    for name, tensors in files.items():  # safetensors makes them private, whatever the umask
        secret = name == GUARDS_FILE and any(tensor.endswith(".state.key") for tensor in tensors)
        (folder / name).chmod(0o600 if secret else (folder / CARD_FILE).stat().st_mode)


def _tensors(module: nn.Module) -> dict[str, Tensor]:
    tensors = {}
    for name, value in module.state_dict().items():
        require(isinstance(value, Tensor), f"The network's state {name} is not a tensor. Keep it in a buffer.")
        # A copy, since safetensors takes neither tied nor channels-last tensors.
        tensors[name.replace("_orig_mod.", "")] = value.to("cpu", copy=True).contiguous()
    return tensors


def complete(folder: Path, network: nn.Module, card: Card, own_guards: Sequence[object]) -> Model:
    """The network with the folder's edits and guards. Its card must have been read, which checks their form."""
    record, edits = read_json(folder / CARD_FILE), nn.ModuleList()
    if record.get("edits"):
        edits = restore_edits(network, record["edits"], _read_tensors(folder / EDITS_FILE))
    model = Model(network, card, edits)
    if record.get("guards"):
        return restore_guards(model, record, _read_tensors(folder / GUARDS_FILE), own_guards)
    return model


def _read_tensors(path: Path) -> dict[str, Tensor]:
    try:
        state = load_file(path)
    except (OSError, SafetensorError) as error:
        raise InputError(f"{path} is missing or damaged. Copy the whole folder again.") from error
    require(all(value.isfinite().all() for value in state.values()), f"{path} holds NaN or infinite values.")
    return state


def is_model_folder(path: Path) -> bool:
    return (path / CARD_FILE).is_file()


def read_card(folder: Path) -> Card:
    record = read_json(folder / CARD_FILE)
    try:
        return _parse(record)
    except InputError as error:
        raise InputError(f"{folder / CARD_FILE}: {error}") from None


def read_json(path: Path) -> dict[str, Any]:
    try:
        record = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"{path} is not readable JSON ({first_line(error)}). Copy it again.") from error
    require(isinstance(record, dict), f"{path} must hold a JSON object. Copy it again.")
    return record


def _parse(record: dict[str, Any]) -> Card:
    version = record.get("format")
    _expect(_is_count(version), "format", "a whole number")
    require(version == FORMAT, f"it has format {version}, and this version reads {FORMAT}. Upgrade stockade.")
    heads, edits = record.get("heads", []), record.get("edits", [])
    _expect(isinstance(heads, list) and all(isinstance(name, str) for name in heads), "heads", "a list of strings")
    _expect(isinstance(edits, list) and len(edits) <= 8, "edits", "a list of at most 8")
    for edit in edits:
        _fields(edit, "an edit", ("id", "options", "layout"))
        _expect(isinstance(edit["id"], str) and isinstance(edit["options"], dict), "an edit", "an id with options")
        _expect(isinstance(edit["layout"], dict) and len(edit["layout"]) <= 256, "layout", "a short object")
    guards = record.get("guards", [])
    _expect(isinstance(guards, list) and len(guards) <= 16, "guards", "a list of at most 16")
    _expect(isinstance(record.get("readout"), dict) == bool(guards), "readout", "an object where there are guards")
    for guard in guards:
        _fields(guard, "a guard", ("id", "own", "options", "layout", "false_alarms"))
    record = {key: value for key, value in record.items() if key not in ("heads", "edits", "guards", "readout")}
    _fields(record, "the file", ("format", "architecture", "preprocessing", "class_names", "logits", "history"))
    preprocessing = _fields(record["preprocessing"], "preprocessing", ("channels", "framing", "mean", "std"))
    channels, names, logits = preprocessing["channels"], record["class_names"], record["logits"]
    _expect(channels is None or _is_count(channels), "channels", "a whole number above 0, or null")
    _expect(
        names is None or (isinstance(names, list) and names and all(isinstance(name, str) for name in names)),
        "class_names",
        "a list of strings, or null",
    )
    _expect(logits is None or isinstance(logits, str), "logits", "a string or null")
    _expect(isinstance(record["history"], dict), "history", "an object")
    return Card(
        architecture=None if record["architecture"] is None else _architecture(record["architecture"]),
        mean=per_channel("mean", preprocessing["mean"]),
        std=per_channel("std", preprocessing["std"]),
        channels=channels,
        framing=None if preprocessing["framing"] is None else parse_framing(preprocessing["framing"]),
        class_names=None if names is None else tuple(names),
        logits=logits,
        heads=tuple(heads),
        history=record["history"],
    )


def _architecture(record: Any) -> dict[str, Any]:
    """Only its form is checked here. Each source checks the name against its own list, before building anything."""
    has_config = isinstance(record, dict) and record.get("source") == "transformers"
    _fields(record, "architecture", ("source", "name", "config") if has_config else ("source", "name"))
    require(record["source"] in _SOURCES, f"the source {record['source']!r} is unknown. Upgrade stockade.")
    _expect(isinstance(record["name"], str) and record["name"].isprintable(), "name", "a line of text")
    _expect(isinstance(record.get("config", {}), dict), "config", "an object")
    return record


def parse_framing(record: Any) -> Framing:
    _fields(record, "framing", ("size", "crop", "interpolation"))
    size, crop, interpolation = record["size"], record["crop"], record["interpolation"]
    _expect(isinstance(size, list) and len(size) == 2 and all(map(_is_count, size)), "size", "[height, width]")
    _expect(crop is None or (type(crop) in (int, float) and 0 < crop <= 2), "crop", "above 0 and at most 2, or null")
    _expect(interpolation in _INTERPOLATIONS, "interpolation", f"one of {', '.join(_INTERPOLATIONS)}")
    return Framing(size=(size[0], size[1]), crop=crop, interpolation=interpolation)


def _fields(record: Any, name: str, keys: Collection[str]) -> dict[str, Any]:
    """An object with exactly these keys. An unknown one, from a later release, is never ignored."""
    _expect(isinstance(record, dict), name, "an object")
    unknown = ", ".join(repr(key) for key in record if key not in keys)
    require(not unknown, f"{name} has {unknown}, which this version does not know. Upgrade stockade.")
    _expect(len(record) == len(keys), name, f"an object with all of {', '.join(keys)}")
    return record


def _expect(condition: object, key: str, form: str) -> None:
    require(condition, f"{key} must be {form}. Correct it, or copy the folder again.")


def _is_count(value: object) -> bool:
    return type(value) is int and value > 0
