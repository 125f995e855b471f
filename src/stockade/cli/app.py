"""The program, and how a command ends."""

import sys

from cyclopts import App, Parameter

import stockade
from stockade.cli.options import RunOptions
from stockade.core.progress import is_first_process
from stockade.core.text import printable
lazy from stockade.reports.report import Report

app = App(
    name="stockade",
    help=stockade.__doc__,
    version=stockade.__version__,
    help_format="plaintext",
    default_parameter=Parameter(negative=()),
    suppress_keyboard_interrupt=False,
)


def conclude(report: Report, run: RunOptions | None) -> int:
    if not is_first_process():
        return 0  # torchrun would kill the first one before it had spoken
    found = [check["detail"] for check in getattr(report, "checks", []) if check["found"]]
    notes = report.notes + [detail for detail in found if detail not in report.warnings]
    for line in (report.finding, *report.lines(), *(f"Note: {note}" for note in notes)):
        print(printable(line))
    for warning in report.warnings:
        print(f"Warning: {printable(warning)}", file=sys.stderr)
    if report.passed is not None:
        print(f"The gate {'passed' if report.passed else 'failed'}.")
    if run is not None and run.out is not None:
        print(f"Report: {run.out / 'report.html'}")
    return int(report.passed is False)
