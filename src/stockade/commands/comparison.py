"""`compare`."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from stockade.commands.encoder_rows import EncoderRow
from stockade.commands.guard_rows import GuardRow
from stockade.commands.inputs import describe, listed
from stockade.commands.rows import Column, Row, Trial, check_models
from stockade.commands.theft_rows import TheftRow
from stockade.core.errors import DiskError, InputError, require
from stockade.core.ranks import current_ranks
from stockade.core.threats import threat_named
from stockade.files.experiment import read_experiment
from stockade.reports.comparison import ComparisonReport
from stockade.reports.encoder_table import EncoderTable
from stockade.reports.guard_table import GuardTable
from stockade.reports.theft_table import TheftTable

# The setting that marks each other kind of table, and its row and report. The first that a file has decides.
_TABLES: dict[str, Any] = {
    "shadow": (EncoderRow, EncoderTable),
    "queries": (TheftRow, TheftTable),
    "guards": (GuardRow, GuardTable),
}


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
    kind = next((key for key in _TABLES for settings in (shared, *read.runs) if key in settings), None)
    unattacked = kind in ("shadow", "queries")
    require(unattacked or "data" in shared, f'{experiment} names no data. Add data = "...", or give --data.')
    require(unattacked or "eps" in shared, f'{experiment} names no budget. Add one, as in eps = "8/255".')
    threat = None if unattacked else threat_named(shared.pop("norm", "linf"), shared.pop("eps"))
    seeds = shared.pop("seeds", [0])
    runs = [shared | own for own in (*read.runs, *({"method": one} for one in listed(method)))]
    require(runs, f"{experiment} has no rows. Add a [[run]] with a method.")
    own_seeds = [run.pop("seeds", seeds) for run in runs]
    for some in own_seeds:
        require(0 < len(some) == len(set(some)), f"{experiment}: seeds must list one or more different numbers.")

    # Everything is checked before the first row trains.
    bases = [Row.checked(base, threat, number, is_base=True) for number, base in enumerate(read.bases, 1)]
    require(
        kind != "guards" or (all("guards" in run for run in runs) and not read.attacks),
        f"{experiment}: rows with guards make a table of their own, without other rows or attacks.",
    )
    require(not (unattacked and read.attacks), f"{experiment}: a table of encoders or of thefts has no attacks.")
    form = _TABLES[kind] if kind else (Row, ComparisonReport)
    rows = [form[0].checked(run, threat, number) for number, run in enumerate(runs, 1)]
    columns = [Column.checked(entry, threat) for entry in read.attacks if threat]
    for plural, group in (("bases", bases), ("rows", rows), ("attacks", columns)):
        names = [one.name for one in group]
        for name in names:
            require(names.count(name) == 1, f"Two {plural} are called {name!r}. Give each a name of its own.")
    for number, model in enumerate([*bases, *rows]):
        check_models(model.name, model.settings, [base.name for base in bases[:number]])
    current_ranks().once(lambda: ComparisonReport.check_destination(out, force or resume))

    trial, notes, doubts = Trial(device, None if out is None else Path(out).expanduser(), force and not resume), [], []
    for base in bases:
        report, _ = trial.train(base, seed=0)
        trial.bases[base.name] = report.model
        notes.append(f"{base.name} was trained once, in {report.training_seconds:,.0f} s. {report.finding}")
        doubts += [f"{base.name}: {warning}" for warning in report.warnings]

    table = dict[str, list[dict[str, Any]]]()
    for row, some in zip(rows, own_seeds, strict=True):
        results = []
        for one in some if seed is None else seeds:
            try:
                results.append(trial.measure(row, one, columns) if isinstance(row, Row) else row.measure(trial, one))
            except DiskError:  # no fault of the row's, and its gap must not replace a whole table
                raise
            except InputError as error:
                if not table and not results:  # as a rule the data, which every row would stumble on
                    raise InputError(f"{row.name}: {error}") from error
                results.append({"seed": one, "error": str(error)})
        table[row.name] = results

    settings = {"experiment": str(experiment), "seeds": seeds}
    settings |= {"norm": threat.norm, "eps": threat.eps} if threat else {}
    settings |= {name: describe(value) if name.endswith("data") else value for name, value in shared.items()}
    settings["attacks"] = {column.name: f"{column.method} at {column.threat}" for column in columns}
    comparison: ComparisonReport = form[1].of(table, threat, {"model": "compared methods"} | settings)
    comparison.notes, comparison.warnings = notes, doubts + comparison.warnings
    return comparison.conclude(started, out, force=True)
