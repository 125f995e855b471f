"""APMSA: answering for an image that was moved to the decision boundary."""

import math
from dataclasses import dataclass
from typing import ClassVar, Literal

import torch
from torch import Tensor

from stockade.attacks.ascent import Walk
from stockade.attacks.climbing import adam_steps, climb
from stockade.attacks.losses import Loss, lead
from stockade.core.classifier import Classifier
from stockade.core.errors import require_positive
from stockade.core.guarded import Context, State
from stockade.core.keys import Key
from stockade.core.problem import indices, pick, without
from stockade.guards.lesson import Lesson

_MARGIN = 1e-3  # in logits, by which the label must lead
_RETREATS = (1 / 128, 1 / 32, 1 / 8, 1 / 2)  # shares of the way back to the query


@dataclass(frozen=True, kw_only=True)
class Apmsa:
    """Move each query to just inside the decision boundary, and answer for the moved image. Labels never change.

    With s the label, t another class and R the largest other logit, Adam lowers (Z_s - Z_t)+ + c1 (R - Z_t)+ +
    (R - Z_s)+ + c2 |f(x) - f(x')|_1. A step that crosses the boundary is bisected. t is the runner-up, or with
    `target=fixed` a keyed class for each s. Zhang, Peng, Gao, Zhang and Hong 2023; the losses are theirs, and the
    loop is a reconstruction. Confidences fall to about a half, so they mean nothing to honest users either.
    """

    c1: float = 2.0
    c2: float = 0.01
    steps: int = 50
    rate: float = 0.005
    bisections: int = 6
    target: Literal["runner-up", "fixed"] = "runner-up"
    keeps_label: ClassVar = True
    exact: ClassVar = True  # label and answer come from the original model; only the search runs on the tuned copy

    def __post_init__(self) -> None:
        require_positive(self, "steps", "rate")
        require_positive(self, "c1", "c2", "bisections", or_zero=True)

    def fit(self, lesson: Lesson) -> State:
        return State(key=Key.fresh().tensor) if self.target == "fixed" else State()

    def respond(self, pixels: Tensor, answers: Tensor, context: Context) -> Tensor:
        with torch.inference_mode(False), torch.no_grad():  # the search needs gradients, whatever the caller's mode
            pixels, answers = pixels.clone(), answers.clone()
            labels, rows = answers.argmax(1), torch.arange(len(pixels), device=pixels.device)
            search = Classifier(context.fast or context.behind, 2 * context.model.batch_size)
            moved = self.moved(search, pixels, answers, self._rivals(answers, context))
            # The search ran on a rougher copy. Where the model itself disagrees, go part of the way back.
            for share in (0, *_RETREATS):
                logits = Classifier(context.behind, context.model.batch_size)(moved[rows].lerp(pixels[rows], share))
                kept = lead(logits, labels[rows]) >= _MARGIN
                answers[rows[kept]], rows = logits[kept].softmax(1), rows[~kept]
                if not len(rows):
                    break
        return answers

    def loss(self, logits: Tensor, labels: Tensor, rivals: Tensor, answers: Tensor) -> Tensor:
        own, rival = pick(logits, labels), pick(logits, rivals)
        rest = without(without(logits, labels), rivals).max(1).values
        change = (answers - logits.softmax(1)).abs().sum(1)
        return (own - rival).relu() + self.c1 * (rest - rival).relu() + (rest - own).relu() + self.c2 * change

    def moved(self, model: Classifier, pixels: Tensor, answers: Tensor, rivals: Tensor) -> Tensor:
        """Each image's point of lowest loss, among those met on which the label still leads."""
        labels = answers.argmax(1)
        gain = Loss(lambda *given: -self.loss(*given), (labels, rivals, answers))
        best, highest = pixels.clone(), answers.new_full((len(pixels),), -math.inf)
        inside, beyond, crossed = pixels.clone(), pixels.clone(), torch.zeros_like(labels, dtype=torch.bool)

        def note(rows: Tensor, points: Tensor, logits: Tensor) -> Tensor:
            valid, gains = lead(logits, labels[rows]) >= _MARGIN, gain[rows](logits)
            better = valid & (gains > highest[rows])
            best[rows[better]], highest[rows[better]] = points[better], gains[better]
            inside[rows[valid]], beyond[rows[~valid]] = points[valid], points[~valid]
            crossed[rows] |= ~valid
            return ~valid

        def until(walk: Walk, rows: Tensor) -> Tensor:
            return note(rows, walk.point, walk.logits)

        climb(model, pixels, gain, adam_steps(self.rate), self.steps + 1, done=until)
        rows = indices(crossed)
        for _ in range(self.bisections if len(rows) else 0):
            middle = inside[rows].lerp(beyond[rows], 0.5)
            note(rows, middle, model(middle))
        return best

    def _rivals(self, answers: Tensor, context: Context) -> Tensor:
        labels, classes = answers.argmax(1), answers.shape[1]
        if self.target == "runner-up":
            return without(answers, labels).argmax(1)
        shifts = 1 + Key.of(context.state.key).integers("apmsa targets", classes - 1, classes).to(labels.device)
        return (labels + shifts[labels]) % classes
