"""The report of `checkup`."""

from dataclasses import asdict, dataclass
from typing import Any, ClassVar, Self, get_args

from stockade.reports.backdoors import ScanReport
from stockade.reports.diagnoses import PARTS, Diagnosis, Status
from stockade.reports.leakage import LeakReport
from stockade.reports.report import Report, Writers
from stockade.reports.robustness import RobustnessReport
from stockade.reports.screening import ScreenReport


@dataclass(kw_only=True, repr=False, eq=False)
class CheckupReport(Report):
    """A part's report is None if it was skipped, failed or was cut off."""

    findings: list[dict[str, Any]]  # one for each part, the most serious first
    audit: RobustnessReport | None
    scan: ScanReport | None
    screen: ScreenReport | None
    leak: LeakReport | None

    template: ClassVar = "checkup.html"
    outputs: ClassVar = tuple(PARTS)

    @classmethod
    def of(cls, found: list[Diagnosis], **rest: Any) -> Self:
        found = sorted(found, key=lambda one: (get_args(Status).index(one.status), list(PARTS).index(one.part)))
        problems = [one for one in found if one.status == "problem"]
        unsettled = [one for one in found if one.status in ("failed", "unfinished", "doubtful")]
        clear = sum(one.status == "clear" for one in found)
        if problems:
            finding = f"The checkup found {len(problems)} problem{'s' * (len(problems) > 1)}."
        elif clear == len(found):
            finding = "The checkup found no problem."
        else:
            finding = f"The checkup found no problem, but only {clear} of its {len(found)} parts gave a clear result."
        finding += f" {len(unsettled)} gave no clear result." * bool(problems and unsettled)
        warnings = [f"{one.title}. {one.detail}" for one in unsettled if one.status != "doubtful"]
        return cls(command="checkup", finding=finding, findings=list(map(asdict, found)), warnings=warnings, **rest)

    def lines(self) -> list[str]:
        lines = []
        for one in self.findings:
            lines += ["", f"{one['status'].upper()}: {one['title']}."]
            lines += [f"  {text}" for text in (one["detail"], *one["warnings"], one["command"]) if text]
        return [*lines, ""]

    def writers(self) -> Writers:
        return {part: report.write_into if (report := getattr(self, part)) else None for part in PARTS}
