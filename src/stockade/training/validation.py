"""Watching a run on held-out images: which epoch to keep, and whether robustness has collapsed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import ClassVar, Literal

import torch
from torch import Tensor, nn

from stockade.attacks.pgd import Pgd
from stockade.core.borrowing import copy_of
from stockade.core.classifier import Classifier
from stockade.core.errors import require_positive
from stockade.core.images import Images
from stockade.core.problem import Problem, indices
from stockade.core.statistics import wilson_interval
from stockade.core.threats import Linf
from stockade.training.course import Course
from stockade.training.roles import Addon
from stockade.training.speed import Frozen

Record = dict[str, float]  # what is known of one epoch


@dataclass(frozen=True, kw_only=True)
class EarlyStopping(Addon):
    """Return the epoch with the best accuracy under PGD on held-out images, against robust overfitting.

    Every run is validated, and by default keeps the last epoch within one standard error of the best. With this
    add-on the very best is kept, and with `patience` the run ends after that many epochs without a new best.
    Rice, Wong and Kolter 2020.
    """

    images: int = 1000
    steps: int = 10
    loss: Literal["ce", "margin"] = "ce"
    patience: int | None = None

    def __post_init__(self) -> None:
        require_positive(self, "images", "steps", "patience")


@dataclass(frozen=True, eq=False)
class Validation:
    images: Images
    rule: EarlyStopping
    strict: bool = False
    knows_task: bool = False  # whether the starting weights compete too

    DEFAULT_RULE: ClassVar = EarlyStopping(images=400, loss="margin")

    def is_worth_keeping(self, latest: Record, earlier: Sequence[Record]) -> bool:
        """A model that names one class only may score well under attack, and is kept only for want of another."""
        rivals = [record["score"] for record in earlier if not record["one_class"]]
        if latest["one_class"] or not rivals:
            return not rivals
        return latest["score"] > max(rivals) if self.strict else latest["score"] >= self._interval(max(rivals), 0.68)[0]

    def has_collapsed(self, latest: Record, earlier: Sequence[Record]) -> bool:
        """Whether the score lost 20 points or half its best, beyond noise, while clean accuracy lost far less."""
        best = max((record for record in earlier if not record["one_class"]), key=lambda r: r["score"], default=latest)
        fall, clean_fall = (best[name] - latest[name] for name in ("score", "clean_accuracy"))
        beyond_noise = self._interval(latest["score"], 0.95)[1] < self._interval(best["score"], 0.95)[0]
        return beyond_noise and fall > min(0.2, best["score"] / 2) and clean_fall < fall / 2

    def is_out_of_patience(self, epochs_since_best: int) -> bool:
        return self.rule.patience is not None and epochs_since_best >= self.rule.patience

    def _interval(self, rate: float, confidence: float) -> tuple[float, float]:
        return wilson_interval(rate * len(self.images), len(self.images), confidence)


class Validator:
    """It works on a model of its own, so the live one never notices."""

    def __init__(self, model: nn.Module, course: Course, validation: Validation) -> None:
        self.spare, self.course, self.validation = copy_of(model).eval(), course, validation
        self.frozen = Frozen(self.spare, course.images[:2].pixels(course.device), course.speed)

    def measure(self, weights: dict[str, Tensor]) -> Record:
        """`score` is what epochs are ranked by: accuracy under attack, unless the objective has another aim."""
        view, objective, rule = self._load(weights), self.course.objective, self.validation.rule
        labels, answers = self._each(lambda part: part.labels), self._each(lambda part: view(part.clean).argmax(1))
        record = {"clean_accuracy": (answers == labels).double().mean().item()}
        record["one_class"] = len(answers.unique()) == 1 < len(labels.unique())
        if self.course.threat is not None:
            record["robust_accuracy"] = self._under(Pgd(steps=rule.steps, loss=rule.loss), view)
        for method in (objective, *self.course.addons):
            if hasattr(method, "holds"):
                return record | {"score": self._each(partial(method.holds, self.spare)).double().mean().item()}
        aims_at_pgd = self.course.threat is not None and getattr(objective, "white_box", True)
        return record | {"score": record["robust_accuracy" if aims_at_pgd else "clean_accuracy"]}

    def accuracy_under(self, attack: Pgd | None, weights: dict[str, Tensor]) -> float:
        return self._under(attack, self._load(weights))

    def _load(self, weights: dict[str, Tensor]) -> Classifier:
        self.spare.load_state_dict(weights)
        return self.frozen()

    def _under(self, attack: Pgd | None, view: Classifier) -> float:
        def holds(part: Problem) -> Tensor:
            right = view(part.clean).argmax(1) == part.labels
            if attack is not None and len(rows := indices(right)):
                right[rows] = view(attack.perturb(view, part[rows])).argmax(1) == part.labels[rows]
            return right

        return self._each(holds).double().mean().item()

    def _each(self, work: Callable[[Problem], Tensor]) -> Tensor:
        """One result for each image, from all the ranks."""
        course, results = self.course, list[Tensor]()
        for chunk in self.validation.images[course.ranks.rank :: course.ranks.size].chunks():
            assert chunk.labels is not None
            pixels, labels = chunk.pixels(course.device), chunk.labels.to(course.device)
            results.append(work(Problem.of(pixels, labels, course.threat or Linf(0), seed=course.seed)).cpu())
        return torch.cat([part for parts in course.ranks.gather(results) for part in parts])
