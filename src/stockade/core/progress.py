"""Progress bars for long work, and its time limit."""

import math
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

lazy from rich.console import Console
lazy from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn
lazy from torch.nn.modules.module import register_module_forward_pre_hook

from stockade.core.errors import require


def is_first_process() -> bool:
    """Under `torchrun`, only one process speaks."""
    return "TORCHELASTIC_RUN_ID" not in os.environ or os.environ.get("RANK") == "0"


@contextmanager
def progress(description: str | None, total: float) -> Iterator[Callable[..., None]]:
    """Yield a function that takes the amount done, and any detail. Silent unless standard error is a terminal."""
    if description is None or not sys.stderr.isatty() or not is_first_process():
        yield lambda done, detail="": None
        return

    columns = SpinnerColumn(), *Progress.get_default_columns()[:3], TimeElapsedColumn()
    details = TextColumn("{task.fields[detail]}", markup=False)
    with Progress(*columns, details, console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(description, total=total, detail="")
        yield lambda done, detail="": bar.update(task, completed=done, detail=detail)


@contextmanager
def counter(description: str, total: float) -> Iterator[Callable[[int], None]]:
    """As `progress`, but the function takes the amount just done."""
    with progress(description, total) as show:
        done = 0

        def tick(amount: int) -> None:
            nonlocal done
            done += amount
            show(done)

        yield tick


class OutOfTime(Exception):
    """The time given with `minutes` is used up."""


@dataclass(frozen=True)
class Deadline:
    at: float = math.inf

    @classmethod
    def after(cls, minutes: float | None) -> Deadline:
        if minutes is None:
            return cls()
        require(minutes > 0, f"minutes must be above 0, not {minutes}.")
        return cls(time.monotonic() + 60 * minutes)

    @property
    def passed(self) -> bool:
        return time.monotonic() > self.at

    def check(self) -> None:
        if self.passed:
            raise OutOfTime


@contextmanager
def cut_off(deadline: Deadline) -> Iterator[None]:
    """For work with no limit of its own: after the deadline, any layer that this thread runs raises OutOfTime."""
    thread = threading.get_ident()

    def check(*_: object) -> None:
        if threading.get_ident() == thread:
            deadline.check()

    with nullcontext() if math.isinf(deadline.at) else register_module_forward_pre_hook(check):
        yield
