"""The rows of `compare` that put guards in front of a model."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from stockade.commands.guarding import check_guarding, guard
from stockade.commands.rows import Trial, as_options, check_paths, own_threat, short_hash
from stockade.core import catalogue
from stockade.core.errors import InputError, StockadeWarning, require
from stockade.core.model import Model
from stockade.core.threats import Threat
from stockade.files.data import read_images
from stockade.files.experiment import DATA_KEYS
from stockade.files.folder import read_json
from stockade.files.models import load
from stockade.guards.fitting import resolve_guard


@dataclass(frozen=True)
class GuardRow:
    name: str
    methods: list[object]
    threat: Threat
    settings: dict[str, Any]  # the other options of `guard`

    @classmethod
    def checked(cls, entry: dict[str, Any], threat: Threat, number: int) -> GuardRow:
        name = entry.get("name") or " + ".join(text.rpartition(".py:")[2] for text in entry["guards"])
        rest = {key: value for key, value in entry.items() if key not in ("name", "guards", "norm", "eps")}
        try:
            unknown = ", ".join(sorted(rest.keys() - _KEYS))
            require(not unknown, f"A row with guards trains nothing, so it has no use for {unknown}.")
            require(entry["guards"] and "model" in rest, "It needs a model, and a guard for it.")
            require(rest.get("audited") != 0, "The table needs an audit, so audited must be above 0.")
            check_paths(rest)
            row = cls(name, list(map(resolve_guard, entry["guards"])), own_threat(entry, threat), rest)
            check_guarding(row.methods, row.threat, rest.get("false_alarms", 0.05), rest.get("audited"))
        except InputError as error:
            raise InputError(f"Run {entry.get('name', number)}: {error}") from error
        return row

    def measure(self, trial: Trial, seed: int) -> dict[str, Any]:
        options = as_options(self.settings)
        name, model = options["model"], opened_model(options, trial)

        def run(out: Path | None) -> dict[str, Any]:
            options.update(method=self.methods, seed=seed, device=trial.device, out=out, force=True)
            with warnings.catch_warnings(action="ignore", category=StockadeWarning):
                return guard(model, options.pop("data"), self.threat, **options).to_dict()

        report, place = kept_or_made(trial, self.methods, self.settings, model, self.threat, seed, run)
        audit = report["audit"]
        require(audit["finished"], "Its audit ran out of time. Raise minutes, or lower audited.")
        return {key: audit[key] for key in ("images", "clean_correct", "robust_correct")} | {
            "seed": seed,
            "ignoring_correct": audit["guards"]["ignoring_correct"],
            "added_milliseconds": audit["guards"]["added_milliseconds"],
            "false_alarm_rate": report["false_alarm_rate"] if audit["guards"]["detectors"] else None,
            "setting": f"{name.rpartition('/')[2]} at {self.threat}",
            "seconds": report["seconds"],
            "warnings": report["warnings"],
            "folder": place,
        }


def opened_model(options: dict[str, Any], trial: Trial) -> Model:
    """Takes the model's name, and what completes it, out of the options."""
    name, naming = options.pop("model"), {key: options.pop(key, None) for key in ("weights", "mean", "std", "logits")}
    return trial.bases[name] if name in trial.bases else load(name, **naming)  # a base is whole


def kept_or_made(
    trial: Trial,
    methods: list[object],
    settings: dict[str, Any],
    model: Model,
    threat: Threat | None,
    seed: int,
    run: Callable[[Path | None], dict[str, Any]],
) -> tuple[dict[str, Any], str | None]:
    """A row's report, and its place. A row whose settings, code, model or data change gets another folder."""
    if trial.out is None:
        return run(None), None
    card = replace(model.card, class_names=None)
    data = [read_images(settings[key], card=card).digest() for key in DATA_KEYS if key in settings]
    rest = sorted((key, value) for key, value in settings.items() if key not in (*DATA_KEYS, "model", "weights"))
    key = repr((rest, [*map(catalogue.fingerprint, methods)], threat, model.digest(), data))
    place = f"runs/{catalogue.id_of(methods[0])}-{short_hash(key)}-seed{seed}"
    kept = trial.out / place / "report.json"
    return read_json(kept) if kept.is_file() and not trial.again else run(kept.parent), place


_KEYS = {
    *("model", "weights", "mean", "std", "logits", "data", "test_data", "classes", "size", "first", "limit"),
    *("audited", "false_alarms", "minutes"),
}
