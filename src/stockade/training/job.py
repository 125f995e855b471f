"""All that surrounds the loop: edits, speed, helper networks and the time limit. Each outcome is saved once."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from typing import Any

import torch
from torch import Tensor, nn

from stockade.core.borrowing import copy_of, evaluating, reseed
from stockade.core.errors import require
from stockade.core.guarded import Guarded
from stockade.core.model import Edit, Model
from stockade.core.outputs import Readout
from stockade.training.budgeting import MOST_EPOCHS, affordable_batches
from stockade.training.combination import Combination
from stockade.training.course import Course
from stockade.training.edits import apply_edit
from stockade.training.loop import History, fit
from stockade.training.speed import Speed, choose_speed


def choose_network(build: Callable[[str], Model], method: Combination, course: Course, seconds: float | None) -> str:
    """The largest built-in network that can still be trained for long enough. With no limit, a small one."""
    chosen, *larger = course.networks
    if seconds is None:
        return larger[0] if course.threat else chosen
    for name in larger:
        model = build(name)
        _edit(model, method, course)
        trial = replace(course, speed=course.ranks.share(_tune(model, course)))
        trial = replace(trial, teacher_speeds=course.ranks.share(_tune_teachers(course)))
        batches = affordable_batches(model, trial, seconds, 0, patience=min(seconds / 1000, 1))
        if batches * course.replays < course.networks[name] * course.batches_per_epoch:
            break
        chosen = name
    return chosen


def run_job(
    model: Model, method: Combination, course: Course, seconds: float | None, epochs_given: bool, audited: int
) -> tuple[History, Course]:
    """Edit and train `model` in place. The history's seconds include those of any helper networks."""
    if hasattr(course.objective, "run"):
        return course.objective.run(model, course), course
    started, store = time.perf_counter(), course.store
    reseed(course.seed_for("edits"), course.device)
    probe = course.images[:2].pixels(course.device)
    _edit(model, method, course)
    with giving_logits(model, course):
        if hasattr(course.objective, "check"):
            course.objective.check(model, probe)
        plan = store.once("speed", lambda: (asdict(_tune(model, course)), torch.get_num_threads()))
        with _threads(plan[1]):
            course, preparing = replace(course, speed=Speed(**plan[0])), time.perf_counter()
            for number, part in enumerate((*course.addons, course.objective)):
                reseed(course.seed_for("prepare", number), course.device)
                course = part.prepare(model, course) if hasattr(part, "prepare") else course
            if course.teachers:
                speeds = store.once("teacher-speeds", lambda: list(map(asdict, _tune_teachers(course))))
                course = replace(course, teacher_speeds=tuple(Speed(**speed) for speed in speeds))
            # After a resumption, the side runs' own clocks know more than this one.
            prepared = store.once(
                "preparation", lambda: max(time.perf_counter() - preparing, sum(course.spent.values()))
            )
            if seconds is not None:
                left = seconds - (preparing - started)
                budget = store.once(
                    "budget", lambda: affordable_batches(model, course, left, audited, min(left / 100, 10))
                )
                most = (
                    course.batches
                    if epochs_given
                    else math.ceil(MOST_EPOCHS * course.batches_per_epoch / course.replays)
                )
                course = replace(course, budget=min(budget, most))
            history = fit(model, course)
    return replace(history, preparation=prepared), course


def _edit(model: Model, method: Combination, course: Course) -> None:
    for edit in method.edits:
        apply_edit(edit, model, course.images[:2].pixels(course.device))


def _tune_teachers(course: Course) -> tuple[Speed, ...]:
    return tuple(_tune(copy_of(teacher).requires_grad_(), course) for teacher in course.teachers)


def _tune(model: nn.Module, course: Course) -> Speed:
    probe = course.images[: min(course.recipe.batch_size, 64)].pixels(course.device)
    return choose_speed(model, probe, getattr(course.objective, "exact", False))


@contextmanager
def _threads(count: int) -> Iterator[None]:
    """Sums are split by thread, so a resumed run needs as many as it began with."""
    before = torch.get_num_threads()
    try:
        torch.set_num_threads(count)
        yield
    finally:
        torch.set_num_threads(before)


class _Unsquashed(Edit):
    def __init__(self, readout: Readout) -> None:
        super().__init__()
        self.readout, self.record = readout, {}

    def forward(self, run: Callable[[Tensor], Tensor], network: nn.Module, inputs: Tensor) -> Tensor:
        return self.readout.logits(run, inputs)


def with_logits(model: Model, probe: Tensor, readout: Readout | None = None) -> Model:
    """The same network, giving one logit for each class whatever it ends in."""
    if isinstance(model, Guarded):
        return model
    with evaluating(model), torch.no_grad():
        readout = readout or Readout.detect(model, probe)
    if readout.kind in ("logits", "log-softmax") and readout.outputs > 1:
        return model
    return Model(model.network, model.card, [*model.edits, _Unsquashed(readout)])


@contextmanager
def giving_logits(model: Model, course: Course) -> Iterator[None]:
    own: Any = model.edits
    model.edits = with_logits(model, course.images[:8].pixels(course.device)).edits
    try:
        require(
            model.edits is own or not (hasattr(course.objective, "holds") or any(edit.reads_logits for edit in own)),
            "cas, dverge and ibp need one logit for each class. Remove the model's last softmax or sigmoid.",
        )
        yield
    finally:
        model.edits = own
