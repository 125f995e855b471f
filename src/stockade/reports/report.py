"""What every report has, and writing one to a folder without ever harming an earlier result."""

import json
import os
import time
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, ClassVar, Self
from warnings import warn

from stockade.core.errors import DiskError, StockadeWarning, require
from stockade.core.ranks import current_ranks
from stockade.reports.staging import recover, staged
lazy from stockade.reports.pages import render

FORMAT = 1
Writers = dict[str, Callable[[Path], object] | None]  # None: this run has no such file, so an older one must go
NOT_JSON: dict[str, bool] = {"json": False}


@dataclass(kw_only=True, repr=False, eq=False)
class Report:
    """Its fields are the keys of report.json, apart from those marked NOT_JSON."""

    format: int = FORMAT
    command: str
    finding: str  # the result, in one sentence
    warnings: list[str] = field(default_factory=list)  # reasons to doubt the result
    notes: list[str] = field(default_factory=list)  # what was assumed, or done to the inputs
    seconds: float = 0.0
    settings: dict[str, Any]
    passed: bool | None = None  # whether the gate passed, if there was one

    template: ClassVar[str]
    outputs: ClassVar[tuple[str, ...]] = ()  # the names that `save` may write, besides the two reports
    signs_of_a_run: ClassVar[tuple[str, ...]] = ("report.json",)  # without one, such a folder is not ours to replace

    def __repr__(self) -> str:
        return f"<{self.command} report: {self.finding}>"

    def to_dict(self) -> dict[str, Any]:
        values = {item.name: getattr(self, item.name) for item in fields(self) if item.metadata.get("json", True)}
        return {name: value.to_dict() if isinstance(value, Report) else value for name, value in values.items()}

    def to_html(self) -> str:
        return render(self.template, self)

    def lines(self) -> list[str]:
        """What the command line prints under the finding."""
        return []

    def writers(self) -> Writers:
        return {}

    @classmethod
    def check_destination(cls, out: str | Path | None, force: bool) -> None:
        """Refuse, before the work starts, a folder that the result could not be saved in."""
        if out is None:
            return
        folder = Path(out).expanduser()
        nearest = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
        require(nearest.is_dir(), f"{nearest} is a file, and --out needs a folder. Choose another.")
        require(os.access(nearest, os.W_OK), f"{nearest} cannot be written to. Choose another --out.")
        try:
            recover(folder)
        except OSError as error:
            raise DiskError(f"An unfinished save in {folder} could not be cleared up: {error}.") from error
        taken = [name for name in ("report.json", "report.html", *cls.outputs) if os.path.lexists(folder / name)]
        require(force or not taken, f"{folder} already holds {', '.join(taken)}. Choose another --out, or add --force.")
        folders = [name for name in taken if (folder / name).is_dir()]
        require(
            not folders or any((folder / name).is_file() for name in cls.signs_of_a_run),
            f"{folder} holds a folder {', '.join(folders)} that is no earlier result. Choose another --out.",
        )
        require(
            "model" not in folders or not _holds_only_key(folder),
            f"{folder / 'model'} holds dawn's only key, which its evidence needs. Move it, or choose another --out.",
        )

    def conclude(self, started: float, out: str | Path | None, force: bool) -> Self:
        """The end of every command: stop the clock, save if asked to, and issue the warnings."""
        self.seconds = time.perf_counter() - started
        if out is not None:
            self.save(out, force=force)
        for warning in self.warnings:
            warn(warning, StockadeWarning, stacklevel=3)
        return self

    def save(self, out: str | Path, *, force: bool = False) -> Path:
        """Write report.json, report.html and the other results. Files of other names in the folder are left alone.

        Under `torchrun` only the first process writes.
        """
        return self._write(out, force) if current_ranks().leads else Path(out).expanduser()

    def _write(self, out: str | Path, force: bool) -> Path:
        self.check_destination(out, force)
        folder = Path(out).expanduser()
        try:
            with staged(folder, (*self.writers(), "report.html", "report.json")) as new:
                self.write_into(new)
        except OSError as error:
            raise DiskError(
                f"The result could not be saved in {folder}: {error.strerror or error}. "
                "Put that right, or choose another --out."
            ) from error
        return folder

    def write_into(self, folder: Path) -> None:
        """Without the precautions of `save`, for a report that is part of another."""
        folder.mkdir(exist_ok=True)
        for name, write in self.writers().items():
            if write is not None:
                write(folder / name)
        (folder / "report.html").write_text(self.to_html(), encoding="utf-8", errors="replace")
        text = json.dumps(self.to_dict(), indent=2, allow_nan=False, default=lambda number: number.item())
        (folder / "report.json").write_text(text + "\n", encoding="utf-8")


def _holds_only_key(folder: Path) -> bool:
    """Only `mark` saves dawn's key beside the model. After another command, a key file there is an earlier one."""

    def says(name: str, words: bytes) -> bool:
        return (folder / name).is_file() and words in (folder / name).read_bytes()

    copied = says("report.json", b'"command": "mark"') and (folder / "key.safetensors").exists()
    return says("model/stockade.json", b'"id": "dawn"') and not copied
