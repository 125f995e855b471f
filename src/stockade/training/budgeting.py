"""Fitting a run, and its network, to a number of minutes."""

import statistics
import time
from collections.abc import Callable
from dataclasses import replace

from torch import nn

from stockade.core.borrowing import copy_of
from stockade.core.threats import Linf
from stockade.training.course import Course
from stockade.training.feed import Feed
from stockade.training.learner import Learner

MOST_EPOCHS = 200
_AUDIT_GRADIENTS = 40  # for each image of the closing audit, roughly


def affordable_batches(model: nn.Module, course: Course, seconds: float, audited: int, patience: float) -> int:
    """How many batches fit into `seconds`, with their validation and the closing audit. Timing takes `patience`."""
    learner, feed = Learner(copy_of(model).train(), course), Feed(course)
    batch = feed[course.batches - 1]
    # Attacks that stop on success are cheap on an untrained model. Here none can succeed.
    labels, threat = learner.frozen()(batch.clean).argmax(1), course.threat or Linf(0)
    view = learner.frozen()
    gradient = _seconds(
        lambda: view.slope(batch.clean, batch.attack_loss).gradient.sum().item(), 0.1 * patience, course
    )
    gradient /= len(batch) * course.ranks.size

    def step() -> None:
        learner.updates = 0  # the rate is then next to nothing, or small
        learner.step(replace(feed[course.batches - 1], labels=labels, threat=type(threat)(threat.eps / 1000)))

    cost = _seconds(step, patience, course)
    if course.validation is not None:
        gradients = 1 + (0.6 * course.validation.rule.steps if course.threat else 0)
        cost += gradient * gradients * len(course.validation.images) / course.batches_per_epoch
    closing = min(gradient * audited * (_AUDIT_GRADIENTS if course.threat else 2), seconds / 4)
    return course.ranks.share(max(int(0.96 * (seconds - closing - 1.1 * patience) / cost), 1))


def _seconds(work: Callable[[], object], patience: float, course: Course) -> float:
    """The mean time of a call, after one to warm up."""
    work()
    timings = list[float]()
    while not timings or course.ranks.share(sum(timings) < patience):
        start = time.perf_counter()
        work()
        timings.append(time.perf_counter() - start)
    return statistics.mean(timings[len(timings) // 4 :])
