"""The key file. Its format is described in docs/ownership.md, and every release must open every earlier one."""

import hmac
import json
import math
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor
lazy from safetensors import SafetensorError, safe_open
lazy from safetensors.torch import save

from stockade.core import catalogue
from stockade.core.errors import InputError, first_line, require
from stockade.core.keys import Key
from stockade.ownership.commitment import FORMAT, commitment_to, record_of
from stockade.ownership.roles import MARKS, Secret

KEY_FILE = "key.safetensors"
_MOST = 1_000_000  # of any count, so that no key file can ask for endless work


def write_key(secret: Secret, path: str | Path) -> None:
    """Only its owner can ever read the file, and an existing one is never replaced."""
    tensors = {f"mark.{name}": one.clone().contiguous() for name, one in secret.tensors.items()}
    metadata = {
        "format": str(FORMAT),
        "record": secret.record or record_of(secret),
        "commitment": commitment_to(secret),
    }
    content = save(tensors | {"key": secret.key.tensor}, metadata)
    try:
        with open(Path(path).expanduser(), "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
    except FileExistsError as error:
        raise InputError(f"{path} exists, and a key is never replaced. Choose another name.") from error


def read_key(path: str | Path, own: object = None) -> Secret:
    """Nobody vouches for a key file, so only catalogue ids are built. The user's `own` mark comes from the call."""
    path = Path(path).expanduser()
    path = path / KEY_FILE if path.is_dir() else path
    require(path.is_file(), f"There is no key file {path}. Give the {KEY_FILE} that mark wrote.")
    try:
        with safe_open(path, "pt") as file:
            metadata, tensors = file.metadata() or {}, {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (OSError, SafetensorError) as error:
        raise InputError(f"{path} is no readable key file ({first_line(error)}). Copy it again.") from error
    require(
        {"record", "commitment"} <= metadata.keys() and "key" in tensors, f"{path} is no key file. Give {KEY_FILE}."
    )
    version = metadata.get("format")
    require(
        version == str(FORMAT), f"{path} has format {version!r}, and this version reads {FORMAT}. Upgrade stockade."
    )

    changed = f"{path} does not match its commitment, so it was changed or damaged. Restore it from a backup."
    try:
        key, text = Key.of(tensors.pop("key")), metadata["record"]
        signed = commitment_to(Secret(method=None, key=key, shape=(), classes=0, record=text))
        require(hmac.compare_digest(signed, metadata["commitment"]), changed)
        record = json.loads(text)
        secret = _secret(record, key, {name.removeprefix("mark."): one for name, one in tensors.items()}, own)
        require(json.loads(record_of(secret))["tensors"] == record["tensors"], changed)
    except InputError:
        raise
    except (TypeError, KeyError, ValueError, AttributeError, RecursionError) as error:
        raise InputError(f"{path} is not usable ({first_line(error)}). Restore it, or upgrade stockade.") from error
    return replace(secret, record=text)


def _secret(record: dict[str, Any], key: Key, tensors: dict[str, Tensor], own: object) -> Secret:
    name, options, shape = record["method"], record["options"], tuple(record["shape"])
    counts = [
        *shape,
        record["classes"],
        *(n for n in (*options.values(), *record["layout"].values()) if type(n) is int),
    ]
    if len(shape) != 3 or not all(type(n) is int and 0 <= n <= _MOST for n in counts) or math.prod(shape) > 2**26:
        raise ValueError("a size is out of range")
    if record["own"]:
        require(
            own is not None and catalogue.id_of(own) == name,
            f"The key is of a mark {name!r} defined in Python, and a key never makes code run. "
            f"Name the code yourself: --method file.py:{name}",
        )
        given = {option: catalogue.options_of(own).get(option) for option in options}
        require(given == options, f"The mark was made with the options {options}. Give the same.")
    else:
        known = [*catalogue.ids(f"{MARKS} or picture-watermark"), "dawn"]
        require(name in known, f"The key is of a mark {name!r} that is unknown. Upgrade stockade.")
        require(own is None, f"The key says how {name} was set. Leave out --method.")
    return Secret(
        method=own or catalogue.method_class(name)(**options),
        key=key,
        shape=shape,
        tensors=tensors,
        **{field: record[field] for field in ("classes", "layout", "owner", "weights_sha256", "unmarked_sha256")},
    )
