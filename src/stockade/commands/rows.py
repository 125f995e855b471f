"""The rows and columns of `compare`: checking one, and filling it in."""

import hashlib
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import torch

from stockade import zoo
from stockade.commands.auditing import attack, plan_attack
from stockade.commands.certification import Certificate, certify
from stockade.commands.training import combine, train
from stockade.core import catalogue
from stockade.core.errors import InputError, StockadeWarning, require
from stockade.core.model import Model
from stockade.core.threats import Threat, threat_named
from stockade.files.experiment import DATA_KEYS
from stockade.reports.training import TrainReport
from stockade.training.combination import Combination
from stockade.training.recipe import Recipe

ENCODER_KEYS = ("shadow", "shadow_limit", "references", "trusted", "target", "head", "head_epochs", "defences")


def as_options(settings: dict[str, Any]) -> dict[str, Any]:
    """A row's settings as a command takes them. The file's reader makes a list even of one size."""
    return settings | ({"size": settings["size"][0]} if len(settings.get("size", ())) == 1 else {})


def short_hash(key: str) -> str:
    return hashlib.sha256(key.encode()).hexdigest()[:8]


def check_paths(settings: dict[str, Any]) -> None:
    for key in DATA_KEYS:
        path = settings.get(key)
        require(not isinstance(path, str) or Path(path).exists(), f"There is no {path}. Check {key}.")


def own_threat(settings: dict[str, Any], shared: Threat) -> Threat:
    norm = settings.get("norm", shared.norm)
    require("eps" in settings or norm.lower() == shared.norm, f"With norm = {norm!r}, give an eps too.")
    return threat_named(norm, settings.get("eps", shared.eps))


def check_models(name: str, settings: dict[str, Any], bases: Sequence[str]) -> None:
    """A mistyped base should not wait to be found until the others have trained."""
    for model in filter(None, (settings.get("model"), *settings.get("teacher", ()))):
        require(
            model in bases or zoo.knows(model) or "/" in model or ".py:" in model or Path(model).exists(),
            f"{name}: there is no model {model!r}. The bases before it are: {', '.join(bases) or 'none'}.",
        )


@dataclass(frozen=True)
class Row:
    name: str
    plan: Combination
    threat: Threat | None  # a base may have none
    settings: dict[str, Any]  # the other options of `train`
    is_base: bool = False

    @classmethod
    def checked(cls, run: dict[str, Any], threat: Threat | None, number: int, is_base: bool = False) -> Row:
        method, addons = run.get("method"), run.get("with", ())
        try:
            Recipe(**{item.name: run[item.name] for item in fields(Recipe) if item.name in run})
            check_paths(run)
            misplaced = ", ".join(run.keys() & {"audited", "false_alarms", "substitute", "guard_data", *ENCODER_KEYS})
            require(not misplaced, f"{misplaced} is for rows with guards, queries or a shadow set.")
            threat, teachers = threat and own_threat(run, threat), len(run.get("teacher", ()))
            plan, _ = combine(
                method, addons, threat, extra_data="extra_data" in run, teachers=teachers, student="model" in run
            )
        except InputError as error:
            raise InputError(f"Run {run.get('name', number)}: {error}") from error
        parts = method if isinstance(method, str) else catalogue.id_of(plan.objective), *addons
        name = run.get("name") or " + ".join(part.rpartition(".py:")[2] for part in parts)
        rest = {key: value for key, value in run.items() if key not in ("name", "method", "with", "norm", "eps")}
        return cls(name, plan, threat, rest, is_base)


@dataclass(frozen=True)
class Column:
    """A named attack that every row is put to."""

    name: str
    method: str
    threat: Threat
    addons: Sequence[str] = ()

    @classmethod
    def checked(cls, entry: dict[str, Any], threat: Threat) -> Column:
        name = entry.get("name", entry["method"])
        try:
            column = cls(name, entry["method"], own_threat(entry, threat), entry.get("with", ()))
            plan_attack(column.method, column.addons, column.threat)
        except InputError as error:
            raise InputError(f"Attack {name}: {error}") from error
        return column


@dataclass(frozen=True)
class Trial:
    device: str | torch.device | None
    out: Path | None
    again: bool  # whether to set aside what an earlier call trained
    bases: dict[str, Model] = field(default_factory=dict)
    memo: dict[object, Any] = field(default_factory=dict)  # for `steal`

    def train(self, row: Row, seed: int) -> tuple[TrainReport, Path | None]:
        options = as_options(row.settings)
        folder = self.out and self.out / "runs" / f"{self._folder_name(row)}-seed{seed}"
        model, data = options.pop("model", None), options.pop("data")
        if model in self.bases:  # a base is whole
            options = {key: value for key, value in options.items() if key not in ("weights", "mean", "std")}
        options["teacher"] = [self.bases.get(name, name) for name in options.get("teacher", ())]
        options |= {"seed": seed, "device": self.device, "out": folder, "force": True}  # the folder is ours
        options |= {"method": row.plan.objective, "addons": row.plan.parts, "resume": bool(folder) and not self.again}
        with warnings.catch_warnings(action="ignore", category=StockadeWarning):
            return train(self.bases.get(model, model), data, row.threat, **options), folder

    def measure(self, row: Row, seed: int, columns: Sequence[Column]) -> dict[str, Any]:
        report, folder = self.train(row, seed)
        model, audit, threat = report.model, report.audit, row.threat
        assert audit is not None
        assert threat is not None
        common: dict[str, Any] = {"data": audit.tally.images, "seed": seed, "device": self.device}

        def survivors(column: Column) -> int:
            found = attack(model, threat=column.threat, method=column.method, addons=column.addons, **common)
            return found.robust_correct

        result: dict[str, Any] = {"clean_correct": audit.clean_correct, "robust_correct": audit.robust_correct}
        with warnings.catch_warnings(action="ignore", category=StockadeWarning):
            result["pgd_correct"] = survivors(Column("PGD-20", "pgd", threat))
            result["attacks"] = {column.name: survivors(column) for column in columns}
            if isinstance(prover := row.plan.objective, Certificate):
                proof = certify(model, threat=threat, method=prover, **common)
                result["certified_correct"] = proof.certified_correct
        return result | {
            "seed": seed,
            "images": audit.images,
            "seconds": report.training_seconds,
            "warnings": report.warnings,
            "model": report.settings["model"],
            "kept_epoch": report.kept_epoch,
            "folder": folder and f"runs/{folder.name}",
        }

    def _folder_name(self, row: Row) -> str:
        """A row whose settings, code or base change gets another folder, so an old result never stands in for it."""
        settings = sorted((key, value) for key, value in row.settings.items() if key not in ("data", "test_data"))
        named = row.settings.get("model"), *row.settings.get("teacher", ())
        digests = [self.bases[name].digest() for name in named if name in self.bases]
        code = [*map(catalogue.fingerprint, (row.plan.objective, *row.plan.parts))]
        key = repr((settings, code + digests, row.threat))
        if row.is_base:  # each has data of its own, so only its name tells it from another
            return f"base-{short_hash(key + row.name)}"
        return f"{catalogue.id_of(row.plan.objective)}-{short_hash(key)}"
