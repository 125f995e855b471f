"""The report of `compare` for rows that plant a backdoor in an encoder."""

from collections import Counter
from dataclasses import dataclass
from statistics import mean
from typing import Any, ClassVar

from stockade.core.threats import Threat
from stockade.reports.comparison import ComparisonReport, markdown
from stockade.reports.robustness import percent

_COLUMNS = {
    "CA": ("clean", "accuracy"),
    "BA": ("backdoored", "accuracy"),
    "ASR": ("backdoored", "success"),
    "ASR-B": ("clean", "success"),
    "ASR, other classes": ("backdoored", "success_on_others"),
    "ASR-B, other classes": ("clean", "success_on_others"),
}


@dataclass(kw_only=True, repr=False, eq=False)
class EncoderTable(ComparisonReport):
    template: ClassVar = "encoder_table.html"

    @classmethod
    def finding_for(cls, rows: list[dict[str, Any]], threat: Threat | None) -> str:
        taken = sum(row["ASR"] >= 0.9 for row in rows if row["images"])
        return f"In {taken} of {len(rows)} settings, the trigger sends at least 90% of the images to its target."

    @classmethod
    def summarise(cls, name: str, runs: list[dict[str, Any]]) -> dict[str, Any]:
        done = [run for run in runs if "error" not in run]
        means = {title: mean(run[kind][key] for run in done) for title, (kind, key) in _COLUMNS.items() if done}
        return {"name": name, "images": done[0]["images"] if done else 0, "runs": runs} | means

    def cells(self) -> list[list[str]]:
        rows = (
            [row["name"], *(percent(row[title]) if row["images"] else "failed" for title in _COLUMNS)]
            for row in self.rows
        )
        return [["Setting", *_COLUMNS], *rows]

    def defence_cells(self) -> list[list[str]]:
        table = [["Setting", "Defence", "On the clean encoder", "On the backdoored one"]]
        for row in self.rows:
            done = [run["defences"] for run in row["runs"] if "error" not in run]
            for method in done[0] if done else ():
                outcomes = (_described([run[method][kind] for run in done]) for kind in ("clean", "backdoored"))
                table.append([row["name"], method.partition(":")[0], *outcomes])
        return table

    def to_markdown(self) -> str:
        return "\n\n".join(markdown(table) for table in (self.cells(), self.defence_cells()) if len(table) > 1)


def _described(outcomes: list[dict[str, Any]]) -> str:
    """Over the seeds."""
    if "verdict" in outcomes[0]:
        said = (one["verdict"] + ("" if one["target"] is None else f" (class {one['target']})") for one in outcomes)
        return ", ".join(text + f" x {count}" * (len(outcomes) > 1) for text, count in Counter(said).items())
    names = {"accuracy": "accuracy", "success": "ASR", "certified": "proved"}
    return ", ".join(
        f"{name} {percent(mean(one[key] for one in outcomes))}" for key, name in names.items() if key in outcomes[0]
    )
