"""The rows of `compare` that put guards in front of a model."""

import warnings
from dataclasses import dataclass
from typing import Any

from stockade.commands.guarding import check_guarding, guard
from stockade.commands.rows import Trial, as_options, check_paths, own_threat, short_hash
from stockade.core import catalogue
from stockade.core.errors import InputError, StockadeWarning, require
from stockade.core.threats import Threat
from stockade.files.data import read_images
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
    def checked(cls, entry: dict[str, Any], threat: Threat, number: int) -> "GuardRow":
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
        name, naming = (
            options.pop("model"),
            {key: options.pop(key, None) for key in ("weights", "mean", "std", "logits")},
        )
        model = trial.bases[name] if name in trial.bases else load(name, **naming)  # a base is whole
        # A row whose settings, code, model or data change gets another folder.
        data = [read_images(options[key], card=model.card).digest() for key in ("data", "test_data") if key in options]
        rest = sorted(
            (key, value) for key, value in self.settings.items() if key not in ("data", "test_data", "model", "weights")
        )
        key = repr((rest, [*map(catalogue.fingerprint, self.methods)], self.threat, model.digest(), data))
        place = f"runs/{catalogue.id_of(self.methods[0])}-{short_hash(key)}-seed{seed}"
        folder = trial.out and trial.out / place
        if folder and (folder / "report.json").is_file() and not trial.again:
            report = read_json(folder / "report.json")
        else:
            options |= {"method": self.methods, "seed": seed, "device": trial.device, "out": folder, "force": True}
            with warnings.catch_warnings(action="ignore", category=StockadeWarning):
                report = guard(model, options.pop("data"), self.threat, **options).to_dict()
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
            "folder": folder and place,
        }


_KEYS = {
    *("model", "weights", "mean", "std", "logits", "data", "test_data", "classes", "size", "first", "limit"),
    *("audited", "false_alarms", "minutes"),
}
