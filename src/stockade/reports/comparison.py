"""The report of `compare`."""

import re
from dataclasses import dataclass
from statistics import mean
from typing import Any, ClassVar, Self

from stockade.core.statistics import wilson_interval
from stockade.core.text import printable
from stockade.core.threats import Threat
from stockade.reports.report import Report
from stockade.reports.robustness import percent, power

_MASKING = 0.08  # PGD overstates a sound defence too, but by less
_MARKUP = re.compile(r"[\\`*\[<|~$&]|(?<![^\W_])_|_(?![^\W_])")  # an underscore inside a word is no markup


@dataclass(kw_only=True, repr=False, eq=False)
class ComparisonReport(Report):
    rows: list[dict[str, Any]]

    template: ClassVar = "comparison.html"

    @classmethod
    def of(cls, results: dict[str, list[dict[str, Any]]], threat: Threat | None, settings: dict[str, Any]) -> Self:
        """`results` has, for each row, one for each seed."""
        rows = [cls.summarise(name, runs) for name, runs in results.items()]
        warnings = [
            f"{name}, seed {run['seed']}: {text}"
            for name, runs in results.items()
            for run in runs
            for text in run.get("warnings", [f"It failed. {run.get('error')}"])
        ]
        finding = cls.finding_for(rows, threat)
        return cls(command="compare", finding=finding, warnings=warnings, settings=settings, rows=rows)

    @classmethod
    def finding_for(cls, rows: list[dict[str, Any]], threat: Threat | None) -> str:
        assert threat is not None
        best = max((row for row in rows if row["images"]), key=lambda row: row["robust_accuracy"])
        close = [row for row in rows if row["images"] and row["robust_accuracy"] >= best["robust_interval"][0]]
        ties = f"; {len(close) - 1} more {'lies' if len(close) == 2 else 'lie'} within its interval" * (len(close) > 1)
        return (
            f"Against an attacker who may {power(threat)}, {best['name']} did best of {len(rows)}, "
            f"with at most {percent(best['robust_accuracy'])} right{ties}."
        )

    @classmethod
    def summarise(cls, name: str, runs: list[dict[str, Any]]) -> dict[str, Any]:
        """Means over the seeds that finished. The interval is that of one test set, since seeds may share it."""
        done = [run for run in runs if "error" not in run]
        row: dict[str, Any] = {"name": name, "images": done[0]["images"] if done else 0, "runs": runs}
        if not done:
            return row
        for kind in ("clean", "pgd", "ignoring", "robust", "certified"):
            if f"{kind}_correct" in done[0]:
                row[f"{kind}_accuracy"] = mean(run[f"{kind}_correct"] / run["images"] for run in done)
        row["robust_interval"] = wilson_interval(row["robust_accuracy"] * row["images"], row["images"])
        row["seconds"] = mean(run["seconds"] for run in done)
        return row | cls.details(row, done)

    @classmethod
    def details(cls, row: dict[str, Any], done: list[dict[str, Any]]) -> dict[str, Any]:
        """What only this kind of table has."""
        robust = [run["robust_correct"] / run["images"] for run in done]
        return {
            "attacks": {
                name: mean(run["attacks"][name] / run["images"] for run in done) for name in done[0]["attacks"]
            },
            "robust_range": (min(robust), max(robust)),
            "masks_gradients": row["pgd_accuracy"] - row["robust_accuracy"] > _MASKING,
        }

    def cells(self) -> list[list[str]]:
        """The table as text, headings first."""
        attacks = list(self.settings["attacks"])
        table = [["Method", "Clean", "PGD-20", *attacks, "Audited", "95% interval", "Seconds", "Remarks"]]
        networks = {run["model"] for row in self.rows for run in row["runs"] if "model" in run}
        for row in self.rows:
            if not row["images"]:
                table.append([row["name"], *[""] * (5 + len(attacks)), "failed"])
                continue
            rates = [percent(row[f"{name}_accuracy"]) for name in ("clean", "pgd", "robust")]
            rates[2:2] = [percent(row["attacks"][name]) for name in attacks]
            low, high = row["robust_range"]
            remarks = [f"seeds gave {percent(low)} to {percent(high)}"] * (len(row["runs"]) > 1)
            remarks += sorted({f"on {run['model']}" for run in row["runs"] if "model" in run and len(networks) > 1})
            remarks += ["PGD is misled"] * row["masks_gradients"]
            remarks += [f"{percent(row['certified_accuracy'])} proved"] if "certified_accuracy" in row else []
            interval = " to ".join(map(percent, row["robust_interval"]))
            table.append([row["name"], *rates, interval, f"{row['seconds']:,.0f}", "; ".join(remarks)])
        return table

    def to_markdown(self) -> str:
        return markdown(self.cells())


def markdown(cells: list[list[str]]) -> str:
    header, *rows = ([_MARKUP.sub(r"\\\g<0>", printable(cell)) for cell in row] for row in cells)
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))
