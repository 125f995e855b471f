"""What each part of a checkup found, in plain words, with the command that comes next."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from stockade.backdoors.finding import TIME_RAN_OUT
from stockade.reports.backdoors import ScanReport
from stockade.reports.leakage import LeakReport
from stockade.reports.report import Report
from stockade.reports.robustness import NEAR_CHANCE, RobustnessReport, percent
from stockade.reports.screening import ScreenReport

# Both from the most serious to the least.
Status = Literal["problem", "failed", "unfinished", "doubtful", "skipped", "clear"]
PARTS = {"scan": "backdoor scan", "screen": "screening of the training images", "audit": "audit", "leak": "leak test"}
_LEAKY = 0.55  # an AUC that matters, where 0.5 is chance


@dataclass(frozen=True)
class Diagnosis:
    part: str
    status: Status
    title: str
    detail: str
    command: str | None = None  # what fixes a problem, or else examines the part again
    warnings: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Spelling:
    """The checkup's inputs, quoted for a shell."""

    model: str
    reading: str
    outputs: str
    data: str
    train_data: str
    threat: str
    saved: Callable[[str], str]  # the path of a file in the checkup's folder
    trainable: bool = True  # whether `train` can start from the model
    data_labelled: bool = True
    train_data_labelled: bool = True

    def training(self, data: str | None = None, fine_tune: bool = False) -> str:
        """The start of a `train` command, by default on the training images."""
        start = f" {self.model}" * (fine_tune and self.trainable)
        data = data or (self.train_data if self.train_data_labelled else "LABELLED-TRAINING-IMAGES")
        scoring = f" --test-data {self.data}" * self.data_labelled
        return f"stockade train{start} --data {data}{scoring}{self.reading}"

    def again(self, part: str) -> str:
        inputs = {
            "audit": f"--data {self.data} {self.threat}{self.outputs}",
            "scan": f"--data {self.data}{self.outputs}",
            "screen": f"--data {self.train_data} --trusted {self.data}{self.outputs}",
            "leak": f"--data {self.train_data} --test-data {self.data}",
        }
        return f"stockade {part} {self.model} {inputs[part]}{self.reading} --out runs/{part}"


def unexamined(part: str, status: Status, cause: str, spelling: Spelling) -> Diagnosis:
    ending = {"skipped": "was not run", "unfinished": "did not finish", "failed": "failed"}[status]
    return Diagnosis(part, status, f"The {PARTS[part]} {ending}", cause, spelling.again(part))


def diagnose(report: Report, spelling: Spelling) -> Diagnosis:
    """A part with a warning is never clear."""
    status, title, fix = _READINGS[report.command](report, spelling)
    status = "doubtful" if status == "clear" and report.warnings else status
    command = fix or (None if status in ("clear", "problem") else spelling.again(report.command))
    return Diagnosis(report.command, status, title, report.finding, command, report.warnings)


Reading = tuple[Status, str, str | None]


def _robustness(report: RobustnessReport, said: Spelling) -> Reading:
    if any(warning.startswith(NEAR_CHANCE) for warning in report.warnings):
        return "doubtful", "The model does little better than guessing, even with no attack", None
    # An unfinished search only makes a low figure more certain.
    fragile = report.robust_correct < report.clean_correct / 2
    if fragile or (report.finished and report.robust_accuracy < (report.min_robust or 0)):
        title = "Small changes to an image fool the model" if fragile else "The model is less robust than the gate asks"
        fix = f"{said.training(fine_tune=True)} {said.threat} --out runs/hardened"
        return "problem", title, None if report.norm == "l1" else fix  # no training method has an L1 form
    if not report.finished:
        return "unfinished", "The audit did not finish", None
    return "clear", f"{percent(report.robust_accuracy)} of the images stay right under attack", None


def _backdoor(report: ScanReport, said: Spelling) -> Reading:
    if report.verdict == "backdoored":
        inputs = f"{said.model} --data {said.data}{said.reading}{said.outputs}"
        return "problem", "The model holds a backdoor", f"stockade repair {inputs} --out runs/repaired"
    if report.verdict == "clean":
        return "clear", "No backdoor was found", None
    if report.reason == TIME_RAN_OUT:
        return "unfinished", "The backdoor scan did not finish", None
    return "doubtful", "The backdoor scan is inconclusive", None


def _poison(report: ScreenReport, said: Spelling) -> Reading:
    if not report.flagged:
        return "clear", "No poisoned training images were found", None
    kept = said.saved("screen/keep.csv" if report.root else "screen/keep.npz")
    fix = f"{said.training(kept)} --out runs/retrained"
    title = f"{len(report.flagged):,} training images look poisoned"
    return "problem", title, None if report.kept.labels is None else fix


def _leak(report: LeakReport, said: Spelling) -> Reading:
    """Chance alone moves the AUC by its standard error under the Mann-Whitney null, so three of those are allowed."""
    error = ((report.members + report.others + 1) / (12 * report.members * report.others)) ** 0.5
    if report.auc > max(_LEAKY, 0.5 + 3 * error) or report.epsilon_lower_bound > (report.claimed_epsilon or 1):
        fix = f"{said.training()} --method dp-sgd:epsilon=3 --out runs/private"
        return "problem", "The model gives away which images it learned from", fix
    if report.auc > _LEAKY:
        return "doubtful", "There are too few images to tell a leak from chance", None
    return "clear", "A simple test found little leak of the training images", None


_READINGS: dict[str, Callable[..., Reading]] = {
    "audit": _robustness,
    "scan": _backdoor,
    "screen": _poison,
    "leak": _leak,
}
