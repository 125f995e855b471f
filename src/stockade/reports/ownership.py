"""The reports of `mark` and `verify`."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, ClassVar

from stockade.core.errors import InputError
from stockade.core.model import Model
from stockade.ownership.commitment import commitment_to
from stockade.ownership.evidence import Evidence, Verdict
from stockade.ownership.roles import Secret
from stockade.reports.report import NOT_JSON, Report, Writers

KEY_FILES = ("key.safetensors", "commitment.txt")


def keep_earlier_key(folder: Path) -> list[str]:
    """A key is the only proof about the models that were released with it, so not even --force deletes one."""
    if not os.path.lexists(folder / KEY_FILES[0]):
        return []
    names = ([folder / f"earlier-{number}-{name}" for name in KEY_FILES] for number in count(1))
    free = next(paths for paths in names if not any(map(os.path.lexists, paths)))
    try:
        for name, path in zip(KEY_FILES, free, strict=True):
            if os.path.lexists(folder / name):
                path.hardlink_to(folder / name)  # not moved, so that a save which fails leaves it in place
    except OSError as error:
        raise InputError(f"The earlier key in {folder} could not be set aside: {error.strerror}.") from error
    return [f"The earlier key was kept as {free[0].name}. Models that were marked with it still need it."]


@dataclass(kw_only=True, repr=False, eq=False)
class Keyed(Report):
    """A report that may have a key beside its model."""

    key: Secret | None = field(default=None, metadata=NOT_JSON)
    write_key: Callable[[Secret, Path], None] | None = field(default=None, metadata=NOT_JSON)

    def writers(self) -> Writers:
        if self.key is None or self.write_key is None:
            return {}
        line = commitment_to(self.key) + "\n"
        return {KEY_FILES[0]: partial(self.write_key, self.key), KEY_FILES[1]: lambda path: path.write_text(line)}

    def _write(self, out: str | Path, force: bool) -> Path:
        self.check_destination(out, force)
        folder = Path(out).expanduser()
        published = folder / KEY_FILES[1]
        same = self.key and published.is_file() and published.read_bytes().strip() == commitment_to(self.key).encode()
        if self.key is not None and not (same and self._holds_own_key(folder)):
            self.notes += keep_earlier_key(folder)
        return super()._write(out, force)

    def _holds_own_key(self, folder: Path) -> bool:
        path = folder / KEY_FILES[0]
        return self.key is not None and path.is_file() and self.key.key.secret in path.read_bytes()


@dataclass(kw_only=True, repr=False, eq=False)
class MarkReport(Keyed):
    commitment: str
    marked_sha256: str
    images: int  # that the accuracies are of
    measure: str  # "accuracy", or without labels "agreement" with the unmarked model
    accuracy_before: float
    accuracy_after: float
    statistic: str | None  # what verify finds on the marked model itself
    value: float | None
    p_value: float | None
    model: Model = field(metadata=NOT_JSON)
    save_model: Callable[[Model, Path], None] = field(metadata=NOT_JSON)

    template: ClassVar = "mark.html"
    outputs: ClassVar = ("model", *KEY_FILES)

    def writers(self) -> Writers:
        return super().writers() | {"model": partial(self.save_model, self.model)}


def outcome(evidence: Evidence) -> dict[str, Any]:
    return {"verdict": evidence.verdict, "p_value": evidence.p_value, "value": evidence.value}


def verdict_in_words(evidence: Evidence) -> str:
    if evidence.value is None:
        return f"Inconclusive. {evidence.reason}"
    measured = f"The {evidence.statistic} is {evidence.value:.3g}"
    measured += "." if evidence.p_value is None else f", which gives p = {evidence.p_value:.2g}."
    if evidence.verdict == "copy":
        return f"The model is a copy of yours. {measured}"
    if evidence.verdict == "independent":
        return f"The model shows no trace of yours: it is independent, or the trace was removed. {measured}"
    refusals = f" The suspect refused {evidence.refused:.0%} of the queries." * bool(evidence.refused)
    return f"Inconclusive. {measured} {evidence.reason}{refusals}"


@dataclass(kw_only=True, repr=False, eq=False)
class VerifyReport(Report):
    """After a removal, the figures are of the attempt that is best for the thief."""

    verdict: Verdict
    p_value: float | None
    null: str | None  # its name
    null_hypothesis: str | None  # in words
    level: float
    statistic: str
    value: float | None
    details: dict[str, Any]
    queries: int  # to the suspect, as it was given
    commitment: str | None
    owner: str
    references: list[dict[str, Any]]
    accuracy: float | None
    accuracy_before: float | None = None  # the removal
    measure: str | None
    images: int
    removed: bool | None = None  # whether an attempt defeated the test, at a cost of at most 5 points
    attempts: list[dict[str, Any]] = field(default_factory=list)

    template: ClassVar = "verify.html"
