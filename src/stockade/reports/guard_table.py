"""The report of `compare` for rows of guards."""

from collections import Counter
from dataclasses import dataclass
from statistics import mean
from typing import Any, ClassVar

from stockade.core.threats import Threat
from stockade.reports.comparison import ComparisonReport
from stockade.reports.robustness import percent


@dataclass(kw_only=True, repr=False, eq=False)
class GuardTable(ComparisonReport):
    template: ClassVar = "guard_table.html"

    @classmethod
    def finding_for(cls, rows: list[dict[str, Any]], threat: Threat | None) -> str:
        seeming, real = (
            sum(row[f"{kind}_accuracy"] > 0.1 for row in rows if row["images"]) for kind in ("ignoring", "robust")
        )
        return (
            f"Of {len(rows)} guarded models, {seeming} keep over 10% of the images right against an attack that "
            f"ignores the guards, and {real} against one that knows them."
        )

    @classmethod
    def details(cls, row: dict[str, Any], done: list[dict[str, Any]]) -> dict[str, Any]:
        keys = "added_milliseconds", "false_alarm_rate"
        means = {key: None if done[0][key] is None else mean(run[key] for run in done) for key in keys}
        return means | {"setting": done[0]["setting"]}

    def cells(self) -> list[list[str]]:
        headings = "Guard, Images, Clean, Ignoring it, Adaptive, 95% interval, False alarms, Added ms, Seconds, Remarks"
        table = [headings.split(", ")]
        usual = Counter(row["setting"] for row in self.rows if row["images"]).most_common(1)[0][0]
        for row in self.rows:
            if not row["images"]:
                table.append([row["name"], *[""] * 8, "failed"])
                continue
            rates = [percent(row[f"{kind}_accuracy"]) for kind in ("clean", "ignoring", "robust")]
            rates.append(" to ".join(map(percent, row["robust_interval"])))
            rates.append("" if row["false_alarm_rate"] is None else percent(row["false_alarm_rate"]))
            costs = f"{row['added_milliseconds']:,.1f}", f"{row['seconds']:,.0f}"
            table.append(
                [row["name"], f"{row['images']:,}", *rates, *costs, row["setting"] * (row["setting"] != usual)]
            )
        return table
