"""The log of dawn's marked queries in a server's state folder. Its format is described in docs/serving.md."""

import base64
import hashlib
import json
import os
import zlib
from collections import defaultdict
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
from torch import Tensor

from stockade.core.errors import InputError, require

EVIDENCE_FILE = "evidence.jsonl"


def read_evidence(state: str | Path) -> dict[str, tuple[Tensor, Tensor]]:
    """For each client, its distinct marked queries as uint8 NCHW images, and the wrong labels that it was given.

    The server may be running.
    """
    path, found = Path(state).expanduser() / EVIDENCE_FILE, defaultdict[str, dict[bytes, tuple[Any, int]]](dict)
    try:
        with path.open("rb") as file:
            for record, _ in _records(file, path):
                image = np.frombuffer(base64.b64decode(record["image"]), np.uint8).reshape(record["shape"])
                found[record["client"]].setdefault(_identity(record), (image, record["label"]))
        columns = {client: list(zip(*rows.values(), strict=True)) for client, rows in found.items()}
        return {
            client: (torch.from_numpy(np.stack(images)), torch.tensor(labels))
            for client, (images, labels) in columns.items()
        }
    except OSError as error:
        raise InputError(
            f"{path} could not be read: {error.strerror}. Give the --state folder of a server that ran dawn."
        ) from error
    except InputError:
        raise
    except (ValueError, TypeError, KeyError) as error:
        raise InputError(f"{path} is not one server's evidence. Copy it again.") from error


def _checksum(record: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(record, sort_keys=True).encode())


def _identity(record: dict[str, Any]) -> bytes:
    return hashlib.sha256(record["image"].encode()).digest()


def _records(file: BinaryIO, path: Path) -> Iterator[tuple[dict[str, Any], int]]:
    """Each record and its size. A last line without its end was torn by a crash, and its answer never left."""
    for number, line in enumerate(file, 1):
        if not line.endswith(b"\n"):
            return
        try:
            record = json.loads(line)
            intact = record.pop("crc32") == _checksum(record)
        except ValueError, KeyError, TypeError, AttributeError, RecursionError:
            intact = False
        require(intact, f"Line {number} of {path} is damaged. Restore the file, or delete that line.")
        yield record, len(line)


class EvidenceLog:
    """Appends to the log. `file` is open for reading and writing, by this process alone."""

    def __init__(self, file: BinaryIO, path: Path, model: str) -> None:
        self.file, self.model, self.size = file, model, 0
        self.known, self.unsaved = defaultdict[str, set[bytes]](set), bytearray()
        for record, size in _records(file, path):
            require(
                record["model"] == model,
                f"{path} holds the evidence of another model or another dawn key. Keep it, and give a new --state.",
            )
            self.known[record["client"]].add(_identity(record))
            self.size += size
        os.ftruncate(file.fileno(), self.size)

    def add(self, client: str, images: Tensor, labels: Tensor, most: int) -> bool:
        """Whether there was room for all that were new. Nothing is on disk until `save`."""
        known, now = self.known[client], datetime.now(UTC).isoformat(timespec="seconds")
        for image, label in zip(images.numpy(), labels.tolist(), strict=True):
            record = {"client": client, "time": now, "model": self.model, "label": label, "shape": image.shape}
            record["image"] = base64.b64encode(image.tobytes()).decode()
            if (identity := _identity(record)) not in known:
                if len(known) >= most:
                    return False
                known.add(identity)
                self.unsaved += json.dumps(record | {"crc32": _checksum(record)}).encode() + b"\n"
        return True

    def save(self) -> None:
        """After an OSError nothing is lost: the next call writes the same bytes to the same place."""
        if self.unsaved:
            written = 0
            while written < len(self.unsaved):
                written += os.pwrite(self.file.fileno(), self.unsaved[written:], self.size + written)
            os.fsync(self.file.fileno())
            self.size, self.unsaved = self.size + written, bytearray()
