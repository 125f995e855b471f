"""`compare`."""

import hashlib
import time
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from stockade.commands.auditing import attack
from stockade.commands.certification import Certificate, certify
from stockade.commands.inputs import describe, listed
from stockade.commands.training import combine, train
from stockade.core import catalogue
from stockade.core.errors import InputError, StockadeWarning, require
from stockade.core.ranks import current_ranks
from stockade.core.threats import Threat, threat_named
from stockade.files.experiment import read_experiment
from stockade.reports.comparison import ComparisonReport, summarise
from stockade.training.combination import Combination
from stockade.training.recipe import Recipe


def compare(
    experiment: str | Path,
    *,
    method: str | object | Sequence[object] = (),
    data: object = None,
    test_data: object = None,
    trust: Sequence[str | Path] = (),
    seed: int | None = None,
    device: str | torch.device | None = None,
    out: str | Path | None = None,
    force: bool = False,
    resume: bool = False,
) -> ComparisonReport:
    """Train and audit every row of a TOML file. Called again after an interruption, it goes on where it was.

    Args:
        method: Further rows, such as an objective of your own, under the file's shared settings.
        data, test_data, seed: These replace the file's.
        trust: The Python files that the TOML file may name.
        force: Train every row again.
        resume: Replace a finished table, and train only the rows that are new or changed.
    """
    started, read = time.perf_counter(), read_experiment(experiment, listed(trust))
    given: dict[str, Any] = {"data": data, "test_data": test_data, "seeds": None if seed is None else [seed]}
    shared = read.shared | {name: value for name, value in given.items() if value is not None}
    require("data" in shared, f'{experiment} names no data. Add data = "...", or give --data.')
    require("eps" in shared, f'{experiment} names no budget. Add one, as in eps = "8/255".')
    threat, seeds = threat_named(shared.pop("norm", "linf"), shared.pop("eps")), shared.pop("seeds", [0])
    require(0 < len(seeds) == len(set(seeds)), f"{experiment}: seeds must list one or more different numbers.")
    runs = [shared | own for own in (*read.runs, *({"method": one} for one in listed(method)))]
    require(runs, f"{experiment} has no rows. Add a [[run]] with a method.")
    plans = [_checked(run, threat, number) for number, run in enumerate(runs, 1)]
    names: list[str] = [run.pop("name", None) or _name(run, plan) for run, plan in zip(runs, plans, strict=True)]
    for name in names:
        require(names.count(name) == 1, f"Two rows are called {name!r}. Give each a name of its own.")
    current_ranks().once(lambda: ComparisonReport.check_destination(out, force or resume))

    rows = list[dict[str, Any]]()
    for name, run, plan in zip(names, runs, plans, strict=True):
        results = []
        for one in seeds:
            folder = None if out is None else Path(out) / "runs" / f"{_folder_name(run, plan, threat)}-seed{one}"
            try:
                results.append(_measure(run, plan, threat, one, device, folder, force and not resume))
            except InputError as error:
                if not rows and not results:  # as a rule the data, which every row would stumble on
                    raise InputError(f"{name}: {error}") from error
                results.append({"seed": one, "error": str(error)})
        rows.append(summarise(name, results))

    settings = {"experiment": str(experiment), "norm": threat.norm, "eps": threat.eps, "seeds": seeds}
    settings |= {name: describe(value) if name.endswith("data") else value for name, value in shared.items()}
    return ComparisonReport.of(rows, threat, {"model": "compared methods"} | settings).conclude(
        started, out, force=True
    )


def _checked(run: dict[str, Any], threat: Threat, number: int) -> Combination:
    """Every row is checked before the first one trains."""
    try:
        Recipe(**{key: run[key] for key in ("epochs", "batch_size", "rate", "weight_decay", "schedule") if key in run})
        for key in ("data", "test_data", "extra_data"):
            require(
                not isinstance(run.get(key), str) or Path(run[key]).exists(),
                f"There is no {run.get(key)}. Check {key}.",
            )
        extras = {"extra_data": "extra_data" in run, "teachers": "teacher" in run}
        return combine(run.get("method"), run.get("with", ()), threat, **extras)[0]
    except InputError as error:
        raise InputError(f"Run {run.get('name', number)}: {error}") from error


def _name(run: dict[str, Any], plan: Combination) -> str:
    method = run.get("method")
    own = method if isinstance(method, str) else catalogue.id_of(plan.objective)
    return " + ".join(part.rpartition(".py:")[2] for part in (own, *run.get("with", ())))


def _folder_name(run: dict[str, Any], plan: Combination, threat: Threat) -> str:
    """A row whose settings or code change gets another folder, so an old result never stands in for it."""
    settings = {key: value for key, value in run.items() if key not in ("method", "with", "data", "test_data")}
    key = repr((sorted(settings.items()), [*map(catalogue.fingerprint, (plan.objective, *plan.parts))], threat))
    return f"{catalogue.id_of(plan.objective)}-{hashlib.sha256(key.encode()).hexdigest()[:8]}"


def _measure(
    run: dict[str, Any],
    plan: Combination,
    threat: Threat,
    seed: int,
    device: str | torch.device | None,
    folder: Path | None,
    again: bool,
) -> dict[str, Any]:
    options = {key: value for key, value in run.items() if key not in ("method", "with", "model", "data")}
    if len(options.get("size", ())) == 1:
        options["size"] = options["size"][0]
    common: dict[str, Any] = {"seed": seed, "device": device}
    with warnings.catch_warnings(action="ignore", category=StockadeWarning):
        report = train(
            run.get("model"),
            run["data"],
            threat,
            method=plan.objective,
            addons=plan.parts,
            out=folder,
            force=again,
            resume=folder is not None and not again,
            **options | common,
        )
        images, audit = report.audit.tally.images, report.audit
        result = {"clean_correct": audit.clean_correct, "robust_correct": audit.robust_correct}
        result["pgd_correct"] = attack(report.model, images, threat, method="pgd", **common).robust_correct
        if isinstance(plan.objective, Certificate):
            proof = certify(report.model, images, threat, method=plan.objective, **common)
            result["certified_correct"] = proof.certified_correct
    facts = {"seed": seed, "images": audit.images, "seconds": report.training_seconds, "warnings": report.warnings}
    return (
        result
        | facts
        | {
            "model": report.settings["model"],
            "kept_epoch": report.kept_epoch,
            "folder": folder and f"runs/{folder.name}",
        }
    )
