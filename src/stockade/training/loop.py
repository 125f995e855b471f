"""The one training loop."""

import math
import time
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from torch import Tensor, nn

from stockade.core.borrowing import reseed
from stockade.core.errors import require
from stockade.core.progress import progress
from stockade.training.course import Course
from stockade.training.feed import Feed
from stockade.training.learner import Learner
from stockade.training.speed import Speed
from stockade.training.validation import Record, Validator

SAVE_EVERY = 20.0  # seconds; proportionally more where a checkpoint takes over a second


@dataclass
class History:
    batches: int = 0  # done so far
    images: int = 0  # learned from, replays included
    seconds: float = 0.0  # spent learning, over all the processes that took the run in turn
    preparation: float = 0.0  # seconds spent on helper networks
    losses: list[float] = field(default_factory=list)  # of the epoch under way
    epochs: list[Record] = field(default_factory=list)  # epoch 0 is the starting weights, if they knew the task
    kept: int | None = None  # the epoch whose weights are returned
    collapses: list[int] = field(default_factory=list)
    fell_back: int | None = None  # the epoch after which the objective gave way to its fallback
    stopped: str | None = None  # why the run ended early
    remedy: str | None = None  # if that was a failure
    set_aside: list[int] | None = None  # by an objective that sifts the images: their indices in the whole input

    @property
    def images_per_second(self) -> float:
        return self.images / self.seconds if self.seconds else 0.0


def fit(model: nn.Module, course: Course, description: str | None = "Training") -> History:
    """Train `model` in place, from the store's checkpoint if it has one. It is left in eval mode, at its best."""
    run, feed = _Run(model, course), Feed(course)
    history, due = run.history, time.monotonic() + SAVE_EVERY
    with progress(description, course.batches) as show:
        while history.batches < course.batches and not history.stopped:
            number, start = history.batches, time.perf_counter()
            # The fallback costs about twice as much, so under a time limit it takes every other batch.
            if history.fell_back and course.budget and number % 2:
                run.learner.updates += course.replays  # the schedule goes on
            else:
                reseed(course.seed_for("step", number, course.ranks.rank), course.device)
                batch = feed[number]
                history.losses.append(run.learner.step(batch))
                history.images += len(batch) * course.ranks.size * course.replays
            history.seconds += time.perf_counter() - start
            history.batches += 1

            epoch, diverged = number // course.batches_per_epoch + 1, not math.isfinite(sum(history.losses[-1:]))
            if course.until():
                history.stopped = "The run was ended early."
            ended = history.stopped or history.batches == course.batches
            if diverged or ended or history.batches % course.batches_per_epoch == 0:
                run.review(epoch)
            if course.store.folder and course.ranks.share(time.monotonic() > due):
                start = time.monotonic()
                run.save()
                due = time.monotonic() + SAVE_EVERY * max(1, time.monotonic() - start)
            show(history.batches, f"epoch {epoch} of {math.ceil(course.batches / course.batches_per_epoch)}")
    require(run.kept, "The loss became NaN or infinite in the first epoch. Lower --rate.")
    run.save()
    course.spent[course.store.prefix] = history.seconds
    model.load_state_dict(run.kept)
    Speed().lay_out(model)
    model.eval().zero_grad()
    return history


class _Run:
    """The state of the loop, and what happens to it between epochs."""

    def __init__(self, model: nn.Module, course: Course) -> None:
        self.course, self.learner = course, Learner(model.train(), course)
        self.validator = Validator(model, course, course.validation) if course.validation else None
        self.history, self.kept = History(), dict[str, Tensor]()
        if saved := course.store.read("state"):
            self.history, self.kept = History(**saved["history"]), saved["kept"]
            if saved["learner"]:
                self.learner.restore(saved["learner"])
            if self.history.fell_back:
                self._fall_back()
        elif course.validation and course.validation.knows_task:
            self.review(0)  # so that a trained model never comes back ruined
        self.saved = self.history.batches

    def save(self) -> None:
        if self.saved == self.history.batches:
            return
        self.saved = self.history.batches
        finished = self.history.stopped or self.history.batches == self.course.batches
        learner = None if finished else self.learner.state()
        self.course.store.write("state", {"history": asdict(self.history), "kept": self.kept, "learner": learner})

    def review(self, epoch: int) -> None:
        history, validation, weights = self.history, self.course.validation, self.learner.result()
        record: Record = {"epoch": epoch}
        if history.losses:
            record["loss"], history.losses = sum(history.losses) / len(history.losses), []
        if not (math.isfinite(record.get("loss", 0)) and all(w.isfinite().all() for w in self.learner.weights)):
            history.stopped = f"The loss became NaN or infinite in epoch {epoch}."
            history.remedy = "A lower --rate may help."
            return
        if "kept" in self.learner.memory:
            history.set_aside = self.course.images.indices[~self.learner.memory["kept"].cpu()].tolist()
        earlier = list(history.epochs)
        history.epochs.append(record)
        if validation is None or self.validator is None:
            history.kept, self.kept = epoch, weights
            return

        reseed(self.course.seed_for("validation", epoch), self.course.device)
        record |= self.validator.measure(weights)
        if validation.is_worth_keeping(record, earlier):
            history.kept, self.kept = epoch, weights
        objective: Any = self.learner.course.objective
        if validation.has_collapsed(record, earlier):
            history.collapses.append(epoch)
            if getattr(objective, "fallback", None):
                history.fell_back = epoch
                self.learner.model.load_state_dict(self.kept)
                self._fall_back()
            elif getattr(objective, "one_step", False):
                history.stopped = f"Robustness collapsed in epoch {epoch}, as single-step training can."
                history.remedy = "Use n-fgsm or pgd-at."
        elif validation.is_out_of_patience(epoch - (history.kept or 0)):
            history.stopped = f"Validation did not improve after epoch {history.kept}."
        if hasattr(objective, "after_epoch") and epoch:
            objective.after_epoch(self.learner, self.validator)

    def _fall_back(self) -> None:
        objective: Any = self.course.objective
        self.learner.course = replace(self.course, objective=objective.fallback)
