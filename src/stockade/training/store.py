"""The checkpoint folder: named values, each of which is there whole or not at all."""

import io
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from stockade.core.errors import DiskError, InputError, first_line, require
from stockade.core.ranks import Ranks

FORMAT = 1


@dataclass(frozen=True)
class Store:
    """Only the first rank touches the disk, so machines need share none. Without a folder, nothing is kept."""

    folder: Path | None = None
    ranks: Ranks = field(default_factory=Ranks)
    prefix: str = ""

    def inside(self, name: str) -> Store:
        return replace(self, prefix=f"{self.prefix}{name}.")

    def read(self, name: str) -> Any:
        """The value, with its tensors on the CPU, or None."""
        return self.ranks.once(lambda: self._read(name)) if self.folder else None

    def write(self, name: str, value: object) -> None:
        if self.folder:
            self.ranks.once(lambda: self._write(name, value))

    def once(self, name: str, work: Callable[[], Any]) -> Any:
        """The saved value. If there is none, every rank does the work, and the first one's result is saved."""
        value = self.read(name)
        if value is None:
            value = self.ranks.share(work())
            self.write(name, value)
        return value

    def has_progress(self) -> bool:
        """A run that was refused, or killed before its first checkpoint, has none and leaves the folder free."""
        folder = self.folder
        return folder is not None and self.ranks.once(
            lambda: (folder / "job.pt").exists() and any(folder.glob("*state.stockade.pt"))
        )

    def clear(self) -> None:
        if self.folder and self.ranks.leads:
            # Without the job the rest is never used, so a kill at any point leaves no mixture of two runs.
            for file in (self.folder / "job.pt", *self.folder.glob("*.stockade.pt")):
                file.unlink(missing_ok=True)

    def _path(self, name: str) -> Path:
        assert self.folder is not None
        return self.folder / ("job.pt" if self.prefix + name == "job" else f"{self.prefix}{name}.stockade.pt")

    def _read(self, name: str) -> Any:
        if not (path := self._path(name)).exists():
            return None
        try:
            saved = torch.load(path, map_location="cpu", weights_only=True)
            version, value = saved["format"], saved["value"]
        except Exception as error:  # a damaged file can raise almost anything
            reason = first_line(error).partition(":")[0]
            raise InputError(f"{path} is no whole checkpoint ({reason}). Copy it again, or start over.") from error
        require(version == FORMAT, f"{path} has format {version}, and this version reads {FORMAT}. Upgrade stockade.")
        return value

    def _write(self, name: str, value: object) -> None:
        path, partial, content = self._path(name), self._path("partial"), io.BytesIO()
        torch.save({"format": FORMAT, "value": value}, content)  # given a file, it would hide the cause of an error
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with partial.open("wb") as file:
                file.write(content.getbuffer())
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        except OSError as error:
            with suppress(OSError):
                partial.unlink()
            raise DiskError(
                f"A checkpoint could not be saved in {path.parent}: {error.strerror or error}. "
                "Any earlier one is intact; put that right, and add --resume."
            ) from error
