"""The role of an audit method, and the state that every one of them works on."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol, runtime_checkable

import torch
from torch import Tensor

from stockade.attacks.ascent import Found, confirm, where_rows
from stockade.auditing.logbook import Logbook
from stockade.core.classifier import Classifier
from stockade.core.outputs import Forward
from stockade.core.problem import Problem, indices
from stockade.core.subject import Subject


@dataclass(eq=False)
class Case:
    """Some correctly classified images under attack. `found` is valid at any moment, should time run out."""

    subject: Subject
    problem: Problem
    log: Logbook
    transfer_sources: Sequence[Forward] = ()  # other models, given by the user
    imitate: Callable[[Tensor, Tensor], Forward] | None = None  # trains a stand-in on images and their classes
    largest: bool = True  # whether the report describes this budget
    found: Found = field(init=False)

    def __post_init__(self) -> None:
        self.found = Found.nothing(self.problem.clean)

    @property
    def standing(self) -> Tensor:
        """The rows not yet broken."""
        return indices(~self.found.solved)

    @property
    def handful(self) -> int:
        """How many of the images nearest the boundary a costly search is tried on, to learn what it can gain."""
        return min(max(len(self.standing) // 4, 8), 32)

    def sample(self) -> Tensor:
        """A few unbroken rows for a self-check."""
        standing = self.standing
        return standing[:: max(1, len(standing) // min(max(len(standing) // 16, 8), 24))]

    def attempt(self, stage: str, rows: Tensor, search: Callable[[Tensor], Found]) -> Tensor:
        """Run `search` on these distinct rows, keep what it improves, and return the margins that it reached."""
        margins = [self.problem.clean.new_zeros(0)]
        for block in self.blocks(rows):
            with self.log.stage(stage, len(block)) as effort:
                found = search(block)
                effort.broken += int((found.solved & ~self.found.solved[block]).sum())
                self.found.offer(found, block)
            margins.append(found.loss)
        return torch.cat(margins)

    def blocks(self, rows: Tensor) -> tuple[Tensor, ...]:
        """Whole batches, few enough that the search's own tensors stay in cache."""
        batch, image = self.subject.tuned.batch_size, self.problem.clean[0]
        values = 2**20 if image.is_cpu else 2**26
        return rows.split(batch * max(1, values // (batch * image.numel()))) if len(rows) else ()


def score(model: Classifier, problem: Problem, points: Tensor) -> Found:
    """Points from anywhere, with their margins on `model`. One that is beyond the budget counts as the clean image."""
    points = where_rows(problem.threat.contains(problem.clean, points), points, problem.clean)
    logits = model(points)
    solved = problem.solved(logits)
    if model.random:
        solved = confirm(model, problem, points, solved)
    return Found(points, problem.margin(logits), solved)


@runtime_checkable
class Search(Protocol):
    """The audit role."""

    def search(self, case: Case) -> None:
        """Put into `case.found` the most harmful point for each image."""
        ...
