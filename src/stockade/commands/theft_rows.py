"""The rows of `compare` that steal a model, behind guards or not."""

import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stockade.commands.guard_rows import kept_or_made, opened_model
from stockade.commands.guarding import guard
from stockade.commands.rows import Trial, as_options, check_models, check_paths
from stockade.commands.stealing import check_queries, steal
from stockade.core import catalogue
from stockade.core.errors import InputError, StockadeWarning, require
from stockade.extraction.transfer import Extraction
from stockade.guards.fitting import check_stack, resolve_guard

_KEYS = {
    *("model", "weights", "mean", "std", "logits", "data", "test_data", "classes", "size", "first", "limit"),
    *("queries", "substitute", "guard_data", "extra_data"),
}


@dataclass(frozen=True)
class TheftRow:
    name: str
    attack: Extraction
    guards: list[object]
    settings: dict[str, Any]  # the other options of `steal`, and the data of `guard`

    @classmethod
    def checked(cls, entry: dict[str, Any], threat: None, number: int) -> TheftRow:
        rest = {key: value for key, value in entry.items() if key not in ("name", "method", "guards")}
        try:
            unknown = ", ".join(sorted(rest.keys() - _KEYS))
            require(not unknown, f"A row with queries has no use for {unknown}.")
            require({"model", "data"} <= rest.keys(), "It needs a model, and the attacker's pool as data.")
            guards = list(map(resolve_guard, entry.get("guards", ())))
            require(not guards or "guard_data" in rest, "Its guards need labelled images to learn from: guard_data.")
            check_stack(guards)
            check_paths(rest)
            check_queries(rest.get("queries"))
            check_models("substitute", {"model": rest.get("substitute")}, ())
            attack = catalogue.resolve(entry.get("method", "auto-steal"), "extraction", Extraction)
        except InputError as error:
            raise InputError(f"Run {entry.get('name', number)}: {error}") from error
        return cls(entry.get("name") or " + ".join(entry.get("guards", ["no defence"])), attack, guards, rest)

    def measure(self, trial: Trial, seed: int) -> dict[str, Any]:
        options = as_options(self.settings)
        model = opened_model(options, trial)
        own, extra = options.pop("guard_data", None), options.pop("extra_data", None)

        def run(out: Path | None) -> dict[str, Any]:
            common: dict[str, Any] = {"seed": seed, "device": trial.device}
            victim = model
            with warnings.catch_warnings(action="ignore", category=StockadeWarning):
                if self.guards:
                    learning: dict[str, Any] = {key: options.get(key) for key in ("classes", "size")} | common
                    wanted = extra if any(hasattr(one, "takes_extra_data") for one in self.guards) else None
                    victim = guard(model, own, method=self.guards, extra_data=wanted, audited=0, **learning).model
                report = steal(victim, method=self.attack, memo=trial.memo, out=out, force=True, **options, **common)
            require(report.accuracy is not None, "The table needs labelled images. Give test_data.")
            return report.to_dict()

        report, place = kept_or_made(trial, [self.attack, *self.guards], self.settings, model, None, seed, run)
        keys = "images", "curve", "honest", "seconds", "warnings"
        return {key: report[key] for key in keys} | {"seed": seed, "folder": place}
