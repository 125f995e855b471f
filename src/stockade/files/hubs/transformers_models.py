"""Hugging Face names and `save_pretrained` folders.

The configuration and the weights are read here and handed to transformers as values. Given the folder itself, it
would follow the folder's pointers to adapters, kernels and other repositories.
"""

import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from stockade.core.errors import InputError, import_extra, require
from stockade.core.model import Card, Framing
from stockade.files.checkpoints import Checkpoint, read_checkpoint
from stockade.files.folder import read_json
from stockade.files.hubs import blaming, no_head, unknown_name
from stockade.files.hubs.image_processors import describe_processor

# Settings that choose code or files, and those that the card or the weights hold instead.
_DROPPED_SETTINGS = re.compile(
    r"_.*|.*_implementation|use_kernels|kernel_config|fusion_config|transformers_weights|name_or_path|custom_pipelines"
    r"|architectures|id2label|label2id|num_labels|problem_type|dtype|torch_dtype"
)
_OWN_FACTORY = "If you trust it, build it in a Python file and name that: --model file.py:factory."


def describe(name: str) -> Card:
    transformers = import_extra("transformers", "transformers")
    config_file = _fetch(name, "config.json")
    if config_file is None:
        raise InputError(f"{name} has no config.json, so it is no transformers model. Check the name.")
    config = read_json(config_file)
    require(
        "model_type" in config,
        f"{name} is no transformers model: its config.json has no model_type. "
        "For timm weights, use --model timm/NAME --weights FILE.",
    )
    with _quiet(), blaming(f"The configuration of {name} is not usable", "Save or download the model again."):
        settings, classes = _vetted(config), _classifier_classes(config)
        class_name = next((choice for choice in config.get("architectures") or () if choice in classes), classes[0])
        if _fetch(name, "preprocessor_config.json") or _fetch(name, "processor_config.json"):
            card = describe_processor(transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False))
        else:
            card = _describe_without_processor(name, config)
        return replace(
            card,
            architecture={"source": "transformers", "name": class_name, "config": settings},
            channels=config.get("num_channels", 3),
            class_names=_class_names(config),
        )


def pretrained(name: str, card: Card, new_classes: int | None) -> nn.Module:
    assert card.architecture is not None
    checkpoint = _published_weights(name)
    classes = checkpoint.head_size()
    if classes is not None and card.class_names is not None:
        require(
            classes == len(card.class_names),
            f"{name} names {len(card.class_names)} classes, but its head has {classes}. Correct its id2label.",
        )
    return restore(card.architecture, checkpoint, new_classes)


def restore(architecture: Mapping[str, Any], checkpoint: Checkpoint, new_classes: int | None = None) -> nn.Module:
    transformers = import_extra("transformers", "transformers")
    settings, known = _vetted(architecture["config"]), _classifier_classes(architecture["config"])
    if architecture["name"] not in known:
        raise unknown_name("transformers", architecture["name"], known)
    trained_classes = checkpoint.head_size()
    if not (trained_classes or new_classes):
        raise no_head(checkpoint.origin)

    with _quiet(), blaming(f"transformers could not build {architecture['name']}", "Check its configuration."):
        kind = getattr(transformers, architecture["name"])
        config = kind.config_class.from_dict(settings | {"num_labels": trained_classes or new_classes})
        # Unlike load_state_dict, this knows what earlier releases of transformers called each weight.
        network, report = kind.from_pretrained(
            None,
            config=config,
            state_dict=dict(checkpoint.state),
            dtype=torch.float32,
            ignore_mismatched_sizes=True,  # reported below, by name
            output_loading_info=True,
        )
    if report["mismatched_keys"]:
        name, given, wanted = min(report["mismatched_keys"])
        raise checkpoint.misfit(f"{name} has the shape {tuple(given)}, not {tuple(wanted)}")
    if trained_classes:
        checkpoint.require_match(report["missing_keys"], report["unexpected_keys"])
    else:  # the head is new, and what pretraining had in its place is left over
        checkpoint.require_match(
            [name for name in report["missing_keys"] if name.startswith(kind.base_model_prefix)], []
        )
    return network


def _vetted(config: Mapping[str, Any]) -> dict[str, Any]:
    """`config` without anything that could make transformers import, fetch or open something."""
    for key, need in (("auto_map", "its own code"), ("quantization_config", "a quantisation library")):
        require(not config.get(key), f"This model needs {need}, which a configuration may not start. {_OWN_FACTORY}")
    require(
        not str(config.get("model_type")).startswith("timm"),
        f"This model wraps a timm model, which its configuration could fetch from anywhere. {_OWN_FACTORY}",
    )
    return {
        key: _vetted(value) if isinstance(value, Mapping) else value
        for key, value in config.items()
        if not _DROPPED_SETTINGS.fullmatch(key)
    }


def _classifier_classes(config: Mapping[str, Any]) -> tuple[str, ...]:
    auto = import_extra("transformers.models.auto.modeling_auto", "transformers")
    known, kind = auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES, str(config.get("model_type"))
    require(kind in known, f"transformers has no image classifier of the type {kind!r}. Name another model.")
    return (known[kind],) if isinstance(known[kind], str) else tuple(known[kind])


def _class_names(config: Mapping[str, Any]) -> tuple[str, ...] | None:
    labels = config.get("id2label") or {}
    names = tuple(str(labels[str(index)]) for index in range(len(labels)))
    return None if all(re.fullmatch(r"LABEL_\d+", name) for name in names) else names


def _describe_without_processor(name: str, config: Mapping[str, Any]) -> Card:
    missing = f"{name} has no preprocessor_config.json, so its preprocessing is unknown."
    size = config.get("image_size")
    if size is None:
        return Card(notes=(missing,))
    height, width = (size, size) if isinstance(size, int) else size
    note = f"{missing} Images of another size are stretched to the {height} x {width} of its config.json."
    return Card(framing=Framing(size=(height, width)), notes=(note,))


def _published_weights(name: str) -> Checkpoint:
    for file in ("model.safetensors", "pytorch_model.bin"):
        if path := _fetch(name, file):
            return Checkpoint(read_checkpoint(path).state, name)
        if index := _fetch(name, f"{file}.index.json"):
            with blaming(f"{index} lists no shards", "Save or download the model again."):
                shards = sorted({str(shard) for shard in read_json(index)["weight_map"].values()})
            state: dict[str, torch.Tensor] = {}
            for shard in shards:
                path = _fetch(name, shard) if Path(shard).name == shard else None
                if path is None:
                    raise InputError(f"{name} lacks its shard {shard!r}. Save or download the model again.")
                state |= read_checkpoint(path).state
            return Checkpoint(state, name)
    raise InputError(f"{name} has neither model.safetensors nor pytorch_model.bin. Give its weights with --weights.")


def _fetch(name: str, file: str) -> Path | None:
    """A file of a local folder or of a repository on the Hub. None if it has no such file."""
    if Path(name).is_dir():
        return Path(name, file) if Path(name, file).is_file() else None
    hub = import_extra("huggingface_hub", "transformers")
    fix = "Check the path or the name, and the connection."
    with blaming(f"{name} is no folder here, and its {file} could not be fetched from Hugging Face", fix):
        try:
            return Path(hub.hf_hub_download(name, file))
        except hub.errors.RemoteEntryNotFoundError:
            return None
        except hub.errors.LocalEntryNotFoundError:
            # Offline, only a file that the Hub was seen to lack may count as absent.
            if hub.try_to_load_from_cache(name, file) is None:
                raise
            return None


@contextmanager
def _quiet() -> Iterator[None]:
    """Silence transformers' warnings, which stockade's own checks replace, and its bars off a terminal."""
    logging = import_extra("transformers.utils.logging", "transformers")
    verbosity, hide_bars = logging.get_verbosity(), logging.is_progress_bar_enabled() and not sys.stderr.isatty()
    logging.set_verbosity_error()
    if hide_bars:
        logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if hide_bars:
            logging.enable_progress_bar()
