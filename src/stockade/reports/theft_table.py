"""The report of `compare` for rows of `steal`."""

from dataclasses import dataclass
from statistics import mean
from typing import Any, ClassVar

from stockade.core.threats import Threat
from stockade.reports.comparison import ComparisonReport
from stockade.reports.robustness import percent


@dataclass(kw_only=True, repr=False, eq=False)
class TheftTable(ComparisonReport):
    template: ClassVar = "theft_table.html"

    @classmethod
    def finding_for(cls, rows: list[dict[str, Any]], threat: Threat | None) -> str:
        ends = {row["name"]: row["curve"][-1]["best"] for row in rows if row["images"]}
        low, high = min(ends, key=ends.__getitem__), max(ends, key=ends.__getitem__)
        return (
            f"At each row's largest budget, the stronger attacker's copy gets between {percent(ends[low])} right "
            f"({low}) and {percent(ends[high])} ({high})."
        )

    @classmethod
    def summarise(cls, name: str, runs: list[dict[str, Any]]) -> dict[str, Any]:
        done = [run for run in runs if "error" not in run]
        row: dict[str, Any] = {"name": name, "images": done[0]["images"] if done else 0, "runs": runs}
        points = [point for run in done for point in run["curve"]]
        row["curve"] = [
            _at(budget, [point for point in points if point["queries"] == budget])
            for budget in sorted({point["queries"] for point in points})
        ]
        if done:
            honest = [run["honest"] or {} for run in done]
            row["honest"] = {key: mean(one[key] for one in honest) for key in honest[0]}
        return row

    def cells(self) -> list[list[str]]:
        attackers = sorted({name for row in self.rows for point in row["curve"] for name in point["accuracy"]})
        costs = {
            "bare_accuracy": ("Bare accuracy", percent),
            "accuracy": ("Honest accuracy", percent),
            "labels_changed": ("Labels changed", percent),
            "distortion": ("Distortion", "{:.2f}".format),
            "milliseconds": ("ms", "{:.2f}".format),
        }
        table = [["Row", "Queries", *attackers, "Agreement", *(title for title, _ in costs.values())]]
        for row in self.rows:
            if not row["images"]:
                table.append([row["name"], *[""] * (len(table[0]) - 2), "failed"])
            for point in row["curve"]:
                copies = [_spread(point["accuracy"].get(name)) for name in attackers]
                honest = row["honest"] if point is row["curve"][-1] else {}
                paid = [show(honest[key]) if key in honest else "" for key, (_, show) in costs.items()]
                table.append([row["name"], f"{point['queries']:,}", *copies, percent(point["agreement"]), *paid])
        return table


def _at(budget: int, points: list[dict[str, Any]]) -> dict[str, Any]:
    """Each attacker's mean, lowest and highest accuracy over the seeds; and the stronger one's figures."""
    names = dict.fromkeys(point["attacker"] for point in points)
    rates = {name: [point["accuracy"] for point in points if point["attacker"] == name] for name in names}
    stronger = max(rates, key=lambda name: mean(rates[name]))
    return {
        "queries": budget,
        "accuracy": {name: (mean(values), min(values), max(values)) for name, values in rates.items()},
        "best": mean(rates[stronger]),
        "agreement": mean(point["agreement"] for point in points if point["attacker"] == stronger),
    }


def _spread(rates: tuple[float, float, float] | None) -> str:
    if rates is None:
        return ""
    middle, low, high = rates
    return percent(middle) + f" ({100 * low:.1f} to {100 * high:.1f})" * (low < high)
